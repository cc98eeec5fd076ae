"""Defines the workloads. As a script, measures one driver on one workload in this process.

Usage: python workloads.py DRIVER WORKLOAD BASE_URL SAMPLES_DIR STATE_DIR
"""

import asyncio
import importlib
import json
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    tool: str  # "screenshot" returns an image, "lookup" returns text
    steps: int  # tool calls in each run
    runs: int = 1
    concurrency: int = 1
    photo: bool = False  # each run starts with a 12 MP photo in the user's message
    cold: bool = False  # time the whole process, imports included
    retina: bool = False  # screenshots are 2560x1600
    chat: bool = False  # the runs are consecutive turns of one conversation

    @property
    def images(self) -> int:
        return self.runs * (self.steps * (self.tool == "screenshot") + self.photo)


WORKLOADS = {
    "screens": Workload("screenshot", steps=40, runs=2),
    "crowd": Workload("screenshot", steps=6, runs=40, concurrency=40),
    "photo": Workload("lookup", steps=4, runs=6, photo=True),
    "text": Workload("lookup", steps=50, runs=4),
    "cold": Workload("screenshot", steps=1, cold=True),
    "retina": Workload("screenshot", steps=15, runs=2, retina=True),
    "chat": Workload("lookup", steps=0, runs=300, chat=True),
}


async def record_loop_stalls(stalls: list[float]) -> None:
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        stalls.append(time.perf_counter() - before - 0.005)


def list_descendants(pid: str = "self") -> list[str]:
    children = [
        child
        for task in Path(f"/proc/{pid}/task").glob("*/children")
        for child in task.read_text().split()
    ]
    return children + [descendant for child in children for descendant in list_descendants(child)]


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its worker processes, running or exited."""
    stats = (
        Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        for pid in list_descendants()
    )
    ticks = sum(int(field) for stat in stats for field in stat[11:15])
    times = os.times()
    return (
        time.process_time()
        + times.children_user
        + times.children_system
        + ticks / os.sysconf("SC_CLK_TCK")
    )


def get_peak_rss_mb() -> float:
    """Return the summed peak memory of this process and of its running worker processes."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in ["self", *list_descendants()])
    return (
        sum(int(size) for status in statuses for size in re.findall(r"VmHWM:\s+(\d+)", status))
        / 1024
    )


async def measure_workload(
    name: str, job: Workload, url: str, samples: Path, state_directory: Path
) -> dict:
    driver = importlib.import_module(f"drivers.{name}_driver")
    stalls = [0.0]
    conversation: list = []  # The driver stores its message history or run ids here.
    semaphore = asyncio.Semaphore(job.concurrency)

    def read_screenshot(index: int) -> bytes:
        return (samples / f"{'retina' if job.retina else 'shot'}{index}.png").read_bytes()

    async with driver.open_agent(url, state_directory, read_screenshot) as run:

        async def execute_run(number: int) -> None:
            async with semaphore:
                photo = (samples / f"photo{number}.jpg").read_bytes() if job.photo else None
                script = f"TOOL={job.tool} STEPS={job.steps} FIRST={number * job.steps}"
                script += f" Turn {number}." * 30 * job.chat
                if (
                    answer := await run(script, photo, conversation if job.chat else None)
                ) != "done":
                    raise SystemExit(f"{name} answered {answer!r}")

        cpu, wall = 0.0, time.perf_counter()
        if not job.cold:
            await run("TOOL=lookup STEPS=2 FIRST=0", None, None)
            cpu, wall = get_cpu_seconds(), time.perf_counter()
        watcher = asyncio.create_task(record_loop_stalls(stalls))
        await asyncio.gather(*(execute_run(number) for number in range(job.runs)))
        cpu, wall, rss_mb = get_cpu_seconds() - cpu, time.perf_counter() - wall, get_peak_rss_mb()
        watcher.cancel()
    return {
        "cpu_s": cpu,
        "wall_s": wall,
        "rss_mb": rss_mb,
        "stall_ms": max(stalls) * 1000,
        "disk_mb": sum(f.stat().st_size for f in state_directory.rglob("*") if f.is_file()) / 1e6,
    }


if __name__ == "__main__":
    name, workload, url, samples, state_directory = sys.argv[1:]
    job = measure_workload(name, WORKLOADS[workload], url, Path(samples), Path(state_directory))
    print(json.dumps(asyncio.run(job)))
