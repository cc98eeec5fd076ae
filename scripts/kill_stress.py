"""Kill workers at random while they compete for the same runs, then verify the store.

    python scripts/kill_stress.py sqlite
    python scripts/kill_stress.py postgres+s3 --kills 50

It starts its own servers. `tests/store/scenario.py` defines the run and its invariants.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.store import scenario
from tests.store.common import NO_GRACE_PERIOD, execute_sql
from tests.support.services import KINDS, Backend, wait_until

TENANT = "stress"
WORKER_COUNT = 3


def run_worker(backend, audit_log):
    """Resume abandoned runs, and compete with the other workers for the next new run."""

    async def execute_runs():
        agent = scenario.build_agent(backend, audit_log, lease_seconds=0.5)
        store = agent.store
        while True:
            abandoned = await store.list_runs(tenant_id=TENANT, abandoned=True)
            newest = await store.count_runs(tenant_id=TENANT, agent="agent")
            for run_id in [*(run.run_id for run in abandoned), f"r{newest}"]:
                await scenario.complete_run(agent, run_id, TENANT)
            await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)

    asyncio.run(execute_runs())


def kill_at_random(backend, audit_log, kills, rng):
    def start_worker():
        worker = scenario.process_context.Process(
            target=run_worker, args=(backend, audit_log), daemon=True
        )
        worker.start()
        return worker

    def kill_worker(worker):
        assert worker.is_alive(), "A worker exited before it was killed."
        worker.kill()
        worker.join()

    workers = [start_worker() for _ in range(WORKER_COUNT)]
    for _ in range(kills):
        # Wait for the audit log to grow instead of for a delay, so that each kill interrupts work.
        target_size = audit_log.stat().st_size + 100 * rng.randint(1, 30)
        wait_until(lambda target_size=target_size: audit_log.stat().st_size > target_size)
        kill_worker(workers.pop(rng.randrange(WORKER_COUNT)))
        workers.append(start_worker())
    for worker in workers:
        kill_worker(worker)


async def main(kind, kills, seed, directory):
    backend, audit_log = await Backend.create(kind, directory), directory / "audit.log"
    audit_log.touch()
    kill_at_random(backend, audit_log, kills, random.Random(seed))
    async with scenario.build_agent(backend, audit_log) as agent:
        store = agent.store
        await scenario.assert_invariants(store, audit_log, TENANT)
        runs = await store.list_runs(tenant_id=TENANT, agent="agent", limit=10**6)
        for run in runs:
            while not await scenario.complete_run(agent, run.run_id, TENANT):
                await asyncio.sleep(0.1)
        entries = await scenario.assert_invariants(store, audit_log, TENANT)
        assert await store.count_runs(tenant_id=TENANT, status="success") == 2 * len(runs)
    stored = [entry for (entry,) in execute_sql(backend, "SELECT entry FROM foveate_entries")]
    unknown_count = sum(b"outcome is unknown" in entry for entry in stored)
    # Each run and its child resume once after the pause. Other resumes are takeovers.
    takeovers = sum(b'"run_resumed"' in entry for entry in stored) - 2 * len(runs)
    payment_count = len(scenario.read_records(audit_log, "paid"))
    print(
        f"Survived {kills} kills on {kind}: {len(runs)} runs, {entries} entries, {takeovers}"
        f" takeovers, {payment_count} payments, {unknown_count} of unknown outcome."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("store", choices=KINDS[1:])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(
            main(arguments.store, arguments.kills, arguments.seed, Path(temporary_directory))
        )
