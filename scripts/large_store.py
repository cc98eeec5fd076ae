"""Time common operations on a store of 100,000 runs, each with an attachment.

    python scripts/large_store.py sqlite
    python scripts/large_store.py postgres

One real run is copied by SQL. Half of the copies belong to one tenant, and the rest to 500 others.
"""

import asyncio
import hashlib
import sys
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from foveate import Agent, MockLLM
from foveate.store.drivers import get_driver
from foveate.store.runs import hash_metadata_items
from tests.support.fixtures import make_image
from tests.support.services import Backend

RUN_COUNT = 100_000
LARGE_TENANT = {"tenant_id": "big"}


def make_sha256(n):
    return hashlib.sha256(str(n).encode()).hexdigest()


def populate_store(backend):
    def make_row(n):
        tenant = "big" if n % 2 == 0 else f"t{n % 1000}"
        status = {0: "waiting_approval", 2: "running"}.get(n % 5000, "success")
        return (
            tenant,
            f"r{n}",
            status,
            1e9 + n,
            make_sha256(n),
            hash_metadata_items({"user": n % 10_000})[0],
        )

    with closing(get_driver(backend.url)[1]()) as db:
        db.begin_transaction(True)
        db.execute("CREATE TEMP TABLE c (t TEXT, id TEXT, s TEXT, at FLOAT8, sha TEXT, tag TEXT)")
        db.execute_many(
            "INSERT INTO c VALUES (?, ?, ?, ?, ?, ?)", [make_row(n) for n in range(RUN_COUNT)]
        )
        for table, columns in {
            "runs": "id, s, length, token, 0, 0, c.at, c.at, agent, model, NULL, tag, metadata,"
            " 0, NULL, NULL",
            "entries": "id, seq, c.at, entry",
            "roots": "sha, c.at, NULL, NULL, NULL",
            "refs": "sha, id",
            "blobs": "sha, sha, media_type, size, NULL, substr(data, 1, 200)",
        }.items():
            name = f"foveate_{table}"
            db.execute(f"INSERT INTO {name} SELECT t, {columns} FROM c, {name} WHERE tenant = ''")
        db.execute("COMMIT")
        if backend.kind == "postgres":
            db.execute("ANALYZE")  # Autovacuum would do this. SQLite has no equivalent.


async def main(kind, directory):
    backend = await Backend.create(kind, directory)
    agent = Agent(MockLLM(lambda request: "ok"), **backend.settings)
    store, blobs = agent.store, agent.blobs
    await agent.run(["Hi", make_image()])
    populate_store(backend)
    operations = {
        "list a tenant": lambda n: store.list_runs(**LARGE_TENANT),
        "list all tenants": lambda n: store.list_runs(all_tenants=True),
        "list a rare status": lambda n: store.list_runs(status="waiting_approval", **LARGE_TENANT),
        "list a common status": lambda n: store.list_runs(status="success", tenant_id=f"t{n}1"),
        "list abandoned": lambda n: store.list_runs(abandoned=True, **LARGE_TENANT),
        "list abandoned, all tenants": lambda n: store.list_runs(abandoned=True, all_tenants=True),
        "list children": lambda n: store.list_runs(parent_run_id="r2", **LARGE_TENANT),
        "list by time": lambda n: store.list_runs(started_before=1e9 + 5000, **LARGE_TENANT),
        "list an absent agent": lambda n: store.list_runs(agent="other", **LARGE_TENANT),
        "list by metadata": lambda n: store.list_runs(metadata={"user": 42}, **LARGE_TENANT),
        "count a tenant": lambda n: store.count_runs(**LARGE_TENANT),
        "read events": lambda n: store.read_events("r4", **LARGE_TENANT),
        "find media": lambda n: store.media_info("r4", make_sha256(4), **LARGE_TENANT),
        "a whole new run": lambda n: agent.run(["Hi", make_image(n)], **LARGE_TENANT),
        "delete a run": lambda n: store.delete_run(f"r{n}0", **LARGE_TENANT),
        "purge": lambda n: blobs.purge(f"img_{make_sha256(n * 1000)[:12]}", **LARGE_TENANT),
        "collect": lambda n: blobs.collect_garbage(older_than=timedelta(0)),
        "erase a tenant of 100 runs": lambda n: store.erase_tenant(f"t{n}3"),
    }
    for name, operation in operations.items():
        durations_ms = []
        for n in range(1, 16):
            start = time.perf_counter()
            await operation(n)
            durations_ms.append(1000 * (time.perf_counter() - start))
        print(
            f"{name:30} median {sorted(durations_ms)[7]:7.1f} ms, worst {max(durations_ms):7.1f} ms"
        )
    await agent.aclose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(main(sys.argv[1], Path(temporary_directory)))
