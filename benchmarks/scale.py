"""Measures ten times the usual load, with the fake server, SQLite and the default media policy.

python -m benchmarks.scale [measure_long_run measure_concurrent_runs]
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import (
    CLAUDE,
    format_ms,
    get_rss_mb,
    make_screenshot_factory,
    print_header,
    print_row,
    run_cases,
    start_fake_server,
)
from foveate import Agent, Image


def make_screenshot_tool(directory, size, count, samples=None):
    """Write the images to disk first, so that creating them adds no measured time or memory."""
    for n, data in enumerate(map(make_screenshot_factory(size), range(count))):
        Path(directory, f"{n}.png").write_bytes(data)

    async def take_screenshot(n: int) -> Image:
        if samples is not None:
            samples.append((time.process_time(), get_rss_mb()))
        return Image.from_bytes(Path(directory, f"{n}.png").read_bytes())

    return take_screenshot


async def measure_long_run():
    with start_fake_server(), tempfile.TemporaryDirectory() as directory:
        tools = [make_screenshot_tool(directory, (1280, 800), 501, samples := [])]
        url = f"sqlite:///{directory}/a"
        async with Agent(CLAUDE, tools=tools, max_iterations=502, database_url=url) as agent:
            assert (await agent.run("CALL take_screenshot 501")).answer == "done"
            repeated = (await agent.run("PREFIXES")).answer
    print_header("1280x800 screenshots, steps", "CPU ms per step", "Median MB", "Peak MB")
    for start in range(0, 500, 100):
        memory = [used for _, used in samples[start : start + 100]]
        cpu = (samples[start + 100][0] - samples[start][0]) / 100
        print_row(
            f"{start + 1} to {start + 100}",
            format_ms(cpu),
            f"{statistics.median(memory):.0f}",
            f"{max(memory):.0f}",
        )
    print(f"\n{repeated} of requests repeated the previous request's prefix.")


async def measure_concurrent_runs():
    print_header("Concurrent runs, 6 screenshots each", "CPU ms per run", "Peak MB")
    for runs in (20, 200):
        with start_fake_server(), tempfile.TemporaryDirectory() as directory:
            tools = [make_screenshot_tool(directory, (1280, 800), runs * 6, samples := [])]
            async with Agent(CLAUDE, tools=tools, database_url=f"sqlite:///{directory}/a") as agent:
                start_cpu = time.process_time()
                pending_runs = (
                    agent.run(f"CALL take_screenshot 6 FROM {6 * n}") for n in range(runs)
                )
                assert {result.answer for result in await asyncio.gather(*pending_runs)} == {"done"}
                cpu = time.process_time() - start_cpu
        print_row(runs, format_ms(cpu / runs), f"{max(used for _, used in samples):.0f}")


if __name__ == "__main__":
    run_cases([measure_long_run, measure_concurrent_runs])
