"""Time the viewer's run list over HTTP, on a store of 100,000 runs.

    python -m benchmarks.viewer sqlite
    python -m benchmarks.viewer postgres

The journals are synthetic, and the migration builds their summaries. An input has about 150
characters and an answer about 600. Of every 10 runs, 4 stand alone, 4 are the turns of one
conversation and 2 are sub-agent runs. The newest 50 runs have 200 steps each, and the others 2.
"""

import asyncio
import hashlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from foveate import RunStore
from foveate.core import entries as e
from foveate.core.messages import Message, RunStatus
from foveate.core.usage import Usage, UsageRecord
from foveate.store.drivers import get_driver
from foveate.store.runs import hash_metadata_items
from tests.support.browser import TOKEN
from tests.support.services import Backend

RUN_COUNT, LONG_RUN_COUNT, START_TIME = 100_000, 50, 1.78e9
MODEL = "claude-sonnet-4-5"  # Its rates change above 200,000 input tokens.


def make_run_id(number):
    return hashlib.sha256(str(number).encode()).hexdigest()[:32]


QUERIES = {
    "50 runs of 200 steps": {},
    "A middle page": {"offset": 25_000},
    "Text, no match": {"q": "the absent phrase"},
    "Text, one match": {"q": "ticket 51234:"},
    "Text, every run matches": {"q": "ticket"},
    "A run id": {"q": make_run_id(77_777)},
    "Status": {"status": "success"},
    "Agent and model": {"agent": "support", "model": "sonnet"},
    "Tenant": {"tenant": "big"},
    "Metadata": {"metadata": "user=42"},
    "Date": {"started_from": START_TIME + 1000, "started_before": START_TIME + 50_000},
}


def make_journal(number, rng, words):
    is_long = number >= RUN_COUNT - LONG_RUN_COUNT
    position = 0 if is_long else number % 10
    text = f"Ticket {number}: " + " ".join(rng.choices(words, k=22))
    started = e.RunStarted(
        "support",
        f"anthropic:{MODEL}",
        Message("user", (text,)),
        metadata={"user": number % 10_000},
        conversation_id=make_run_id(-(number // 10)) if 4 <= position < 8 else None,
        parent_run_id=make_run_id(number - position + 7) if position >= 8 else None,
    )
    request = e.RequestSummary("", "anthropic", MODEL, 0)
    entries = [started]
    for step in range(step_count := 200 if is_long else 2):
        usage = Usage(900 + step, 80, cache_read_input_tokens=1500 * step)
        record = UsageRecord("anthropic", MODEL, START_TIME + number + 5 * step, usage)
        reply = " ".join(rng.choices(words, k=100)) if step == step_count - 1 else "Searching."
        entries.append(e.ModelReplied(Message("assistant", (reply,)), "end_turn", record, request))
    return [*entries, e.RunEnded(RunStatus.SUCCESS)]


async def populate_store(backend):
    await (store := RunStore(backend.url)).open()
    rng, runs, entries = random.Random(0), [], []
    words = Path(__file__).parents[1].joinpath("docs/storage.md").read_text("utf-8").split()
    for number in range(RUN_COUNT):
        journal, at = make_journal(number, rng, words), START_TIME + number
        key = "big" if number // 10 % 2 else f"t{number // 10 % 1000}", make_run_id(number)
        started = journal[0]
        columns = started.agent, started.model, started.parent_run_id, started.conversation_id
        runs.append(
            (*key, len(journal), at, at, *columns, *hash_metadata_items(started.metadata), b"{}")
        )
        entries += [(*key, seq, at, e.encode_entry(entry)) for seq, entry in enumerate(journal, 1)]
    with closing(get_driver(backend.url)[1]()) as db:
        db.begin_transaction(True)
        db.execute_many(
            "INSERT INTO foveate_runs (tenant, run_id, length, started_at, updated_at, agent,"
            " model, parent_run_id, conversation_id, tags, metadata, status, expires_at, cancel)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'success', 0, 0)",
            runs,
        )
        db.execute_many("INSERT INTO foveate_entries VALUES (?, ?, ?, ?, ?)", entries)
        db.execute("DROP TABLE foveate_summaries")
        db.execute("COMMIT")
        start = time.perf_counter()
        await store.migrate()
        print(f"The migration took {time.perf_counter() - start:.0f} s.")
        if backend.kind == "postgres":
            db.execute("VACUUM ANALYZE")  # Autovacuum would do this.
    await store.aclose()


@contextmanager
def start_viewer(database_url):
    """Run `foveate ui`, and yield its base URL."""
    command = [sys.executable, "-m", "foveate", "ui", "--port=0", f"--database={database_url}"]
    environment = os.environ | {"FOVEATE_UI_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().partition("#")[0]
        finally:
            process.terminate()


def get_server_cpu_seconds():
    """Return the CPU time of the viewer and of Postgres, including its workers that have exited."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def measure_requests(database_url):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with start_viewer(database_url) as url:
        async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as http:
            await http.get("")  # A browser loads the page before it requests the list.

            async def print_row(name, params, repeat_count=5):
                durations, cpu_start = [], get_server_cpu_seconds()
                for _ in range(repeat_count):
                    start = time.perf_counter()
                    page = await (await http.get("api/runs", params=params)).json()
                    durations.append(1000 * (time.perf_counter() - start))
                cpu = 1000 * (get_server_cpu_seconds() - cpu_start) / repeat_count
                median, matches = statistics.median(durations), page["run_count"] if page else 0
                print(f"| {name} | {matches:,} | {median:.0f} | {min(durations):.0f} | {cpu:.0f} |")
                return page

            print("| Request | Matches | Median, ms | Best, ms | CPU, ms |\n" + "|---" * 5 + "|")
            page = await print_row("The first request", {}, 1)
            for name, params in QUERIES.items():
                await print_row(name, params)
            await print_row("An idle poll", {"version": page["version"]})


async def main(kind, directory):
    backend = await Backend.create(kind, directory)
    await populate_store(backend)
    await measure_requests(backend.url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(main(sys.argv[1], Path(temporary_directory)))
