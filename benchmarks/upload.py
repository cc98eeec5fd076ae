"""Measures the bytes and the wall time of the `screens` job, with and without `incremental=True`.

    python -m benchmarks.upload [--mbits 20] [--steps 40]

The job is two runs of 40 steps, each of which returns a 1280x800 screenshot. A loopback proxy
counts every byte from the client, including headers and frames, and limits the upload rate. The
two full replays run at the same time, each with its own link and processes, because they spend
minutes waiting for the link.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.harness import print_header, print_row, start_fake_server
from benchmarks.yardstick.samples import write_samples
from foveate import Agent, Image, ToolOutput, tool
from foveate.llm import resolve_provider

MODELS = "anthropic:claude-sonnet-4-6", "openai-responses:gpt-5.4"
RUN_COUNT = 2


class ThrottledLink:
    """A TCP proxy to `port` whose connections share one upload rate."""

    def __init__(self, port, bytes_per_second):
        self.port, self.bytes_per_second = port, bytes_per_second
        self.uploaded_bytes, self.busy_until = 0, 0.0

    async def forward_connection(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(
            self.copy_stream(client_reader, server_writer, is_upload=True),
            self.copy_stream(server_reader, client_writer, is_upload=False),
            return_exceptions=True,
        )

    async def copy_stream(self, reader, writer, is_upload):
        try:
            while chunk := await reader.read(2**18):
                if is_upload:
                    self.uploaded_bytes += len(chunk)
                    now = time.monotonic()
                    # The tolerance keeps a late timer from lowering the rate of a long upload.
                    start = self.busy_until if now - self.busy_until < 0.005 else now
                    self.busy_until = start + len(chunk) / self.bytes_per_second
                    await asyncio.sleep(self.busy_until - now)
                writer.write(chunk)
                await writer.drain()
        finally:
            writer.close()


async def measure_job(model, incremental, directory, options):
    @tool()
    async def screenshot(n: int) -> ToolOutput:
        """Capture the page."""
        data = (directory / f"shot{n}.png").read_bytes()
        return ToolOutput("Captured.", parts=[Image.from_bytes(data)])

    link = ThrottledLink(urlsplit(os.environ["ANTHROPIC_BASE_URL"]).port, options.mbits * 1e6 / 8)
    proxy = await asyncio.start_server(link.forward_connection, "127.0.0.1", 0, limit=2**20)
    base_url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    provider = resolve_provider(model, base_url=base_url, incremental=incremental)
    database_url = f"sqlite:///{directory}/{os.getpid()}.db"
    async with Agent(
        provider, tools=[screenshot], max_iterations=options.steps + 1, database_url=database_url
    ) as agent:
        start = time.perf_counter()
        for index in range(RUN_COUNT):
            result = await agent.run(
                f"CALL screenshot {options.steps} FROM {index * options.steps}"
            )
            assert result.answer == "done", result
        return {"megabytes": link.uploaded_bytes / 1e6, "seconds": time.perf_counter() - start}


async def run_job_process(*job):
    arguments = "-m", "benchmarks.upload", *sys.argv[1:], "--job", json.dumps(job)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
    )
    return json.loads((await process.communicate())[0])


async def compare_jobs(directory):
    # The incremental jobs run one at a time, since their wall time includes CPU time.
    incremental = [await run_job_process(model, True, directory) for model in MODELS]
    full = await asyncio.gather(*(run_job_process(model, False, directory) for model in MODELS))
    print_header("Model", "Full MB", "Incremental MB", "Ratio", "Full s", "Incremental s", "Ratio")
    for model, before, after in zip(MODELS, full, incremental, strict=True):
        cells = [(before[key], after[key], before[key] / after[key]) for key in before]
        print_row(model, *(f"{value:.1f}" for values in cells for value in values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mbits", type=float, default=20, help="the upload rate in Mbit/s")
    parser.add_argument("--steps", type=int, default=40, help="the screenshots in each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        model, incremental, directory = options.job
        with start_fake_server():
            print(
                json.dumps(asyncio.run(measure_job(model, incremental, Path(directory), options)))
            )
    else:
        with tempfile.TemporaryDirectory() as directory:
            write_samples(Path(directory), options.seed, RUN_COUNT * options.steps, 0, 0)
            asyncio.run(compare_jobs(directory))
