# /// script
# requires-python = ">=3.11"
# dependencies = ["aiohttp", "pillow"]
# ///
"""Benchmark foveate and comparable libraries on the same workloads. See README.md."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samples import write_samples
from workloads import WORKLOADS

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
CACHE_DIRECTORY = Path(os.environ.get("YARDSTICK_CACHE", Path.home() / ".cache" / "yardstick"))
DRIVER_PACKAGES = {
    "floor": ["aiohttp", "msgspec", "pillow", "pybase64"],
    "dendrux": ["dendrux[anthropic]==0.4.1"],
    "toolnexus": ["toolnexus==0.21.0"],
    "pydantic_ai": ["pydantic-ai-slim[anthropic]==2.85.0"],
    "langgraph": ["langchain==1.7.1", "langchain-anthropic", "langgraph-checkpoint-sqlite"],
}
SKIPPED = {("dendrux", "chat")}  # This combination needs several minutes.
COLUMNS = ["cpu_s", "wall_s", "rss_mb", "stall_ms", "disk_mb", "wire_mb"]


def install_driver(name: str, project: Path) -> Path:
    venv = CACHE_DIRECTORY / "venvs" / name
    packages = DRIVER_PACKAGES.get(name) or ["--reinstall-package", "foveate", str(project)]
    if not venv.exists():
        subprocess.run(["uv", "venv", "-q", "-p", sys.executable, venv], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--compile", "-p", venv, *packages], check=True)
    return venv / "bin" / "python"


def read_stats(url: str) -> dict:
    with urllib.request.urlopen(f"{url}/stats") as reply:
        return json.load(reply)


@contextmanager
def start_fake_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-B", SCRIPT_DIRECTORY / "fake_server.py", str(port)]
    )
    try:
        for _ in range(100):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def measure_in_subprocess(python: Path, name: str, workload: str, url: str, samples: Path) -> dict:
    job = WORKLOADS[workload]
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as state_directory:
        command = [
            python,
            "-B",
            SCRIPT_DIRECTORY / "workloads.py",
            name,
            workload,
            url,
            samples,
            state_directory,
        ]
        started = time.perf_counter()
        output = subprocess.run(
            command, stdout=subprocess.PIPE, check=True, cwd=state_directory
        ).stdout
        elapsed = time.perf_counter() - started
    row = json.loads(output.splitlines()[-1]) | read_stats(url)
    if row["images"] != job.images or (job.images and row["min_long_side"] < 1200):
        raise SystemExit(f"{name} on {workload}: the model did not receive every image: {row}")
    return row | {"wall_s": elapsed} if job.cold else row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--project",
        type=Path,
        default=SCRIPT_DIRECTORY.parents[1],
        help="the foveate checkout to measure",
    )
    parser.add_argument("--drivers", default=",".join(["foveate", *DRIVER_PACKAGES]))
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the medians to this file")
    args = parser.parse_args()

    workloads = args.workloads.split(",")
    jobs = [WORKLOADS[workload] for workload in workloads]
    samples = CACHE_DIRECTORY / f"samples{args.seed}"
    write_samples(
        samples,
        args.seed,
        screenshots=max(
            job.runs * job.steps * (job.tool == "screenshot" and not job.retina) for job in jobs
        ),
        retina_screenshots=max(job.runs * job.steps * job.retina for job in jobs),
        photos=max(job.runs * job.photo for job in jobs),
    )
    pythons = {name: install_driver(name, args.project) for name in args.drivers.split(",")}
    medians: dict[str, dict] = {}
    with start_fake_server() as url:
        for workload in workloads:
            names = [name for name in pythons if (name, workload) not in SKIPPED]
            rounds = [
                {
                    name: measure_in_subprocess(pythons[name], name, workload, url, samples)
                    for name in names
                }
                for _ in range(args.repeats)
            ]
            medians[workload] = {
                name: {c: statistics.median(rows[name][c] for rows in rounds) for c in COLUMNS}
                for name in names
            }
            print(f"\n{workload:<12}" + "".join(f"{column:>10}" for column in COLUMNS))
            for name, row in medians[workload].items():
                print(f"{name:<12}" + "".join(f"{row[c]:>10.3f}" for c in COLUMNS), flush=True)
    if args.json:
        args.json.write_text(json.dumps(medians, indent=1))


if __name__ == "__main__":
    main()
