import asyncio
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from foveate import Agent, InMemoryBlobStore, MockLLM, ObjectBlobStore, StoreError, tool
from foveate.store import blob_client
from foveate.store.blob_stores import MARKER_SCOPE
from foveate.store.drivers import SQLiteConnection
from tests.store.common import (
    contains_fragment,
    dump_storage,
    execute_sql,
    on_backends,
    read_referenced_blobs,
)
from tests.support import ROOT, find_program, services
from tests.support.fixtures import get_media, make_call, make_image
from tests.support.services import Backend


@on_backends("sqlite")
async def test_full_disk_raises_store_error_and_run_resumes(make_agent, monkeypatch):
    """Past `max_page_count`, SQLite fails exactly as it does when the disk is full."""

    def begin_transaction(db, write, begin_transaction=SQLiteConnection.begin_transaction):
        db.execute(f"PRAGMA max_page_count = {max_pages[0]}")
        begin_transaction(db, write)

    @tool(idempotent=True)
    def shoot():
        return make_image(size=(600, 600), noise=900_000)

    max_pages = [100]
    monkeypatch.setattr(SQLiteConnection, "begin_transaction", begin_transaction)
    agent = make_agent([make_call("shoot"), "ok"], tools=[shoot])
    with pytest.raises(StoreError, match="disk is full") as raised:
        await agent.run("Go.")
    max_pages[0] = 10**6
    assert (await agent.resume(raised.value.run_id)).answer == "ok"
    assert len(get_media(agent.provider.requests[-1])) == 1


@pytest.mark.slow
async def test_deletion_on_full_disk_frees_space(tmp_path):
    """The subprocess mounts a 6 MB tmpfs in a mount namespace of its own."""
    unshare = [find_program("unshare"), "-rm"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    script = 'mount -t tmpfs -o size=6m tmpfs "$1" && "$0" -m tests.store.full_disk "$1"'
    subprocess.run([*unshare, "sh", "-c", script, sys.executable, tmp_path], cwd=ROOT, check=True)


@on_backends("sqlite")
@pytest.mark.parametrize("is_version1_file", [False, True])
async def test_file_shrinks_after_erasure(make_agent, backend, is_version1_file):
    agent, path = make_agent(), Path(backend.url.removeprefix("sqlite:///"))
    await agent.run([make_image(size=(600, 600), noise=900_000)])
    await agent.aclose()
    if is_version1_file:
        with closing(sqlite3.connect(path)) as db:
            db.executescript("PRAGMA auto_vacuum=NONE; VACUUM")
    await agent.store.erase_tenant(None)
    if is_version1_file:
        assert path.stat().st_size > 900_000
        await agent.store.vacuum_database()
    assert path.stat().st_size < 200_000


@pytest.mark.slow
@on_backends("sqlite")
async def test_reader_snapshot_delays_erasure_but_not_other_runs(make_agent, backend):
    agent, secret = make_agent(), "The combination is 7391-zebra-5062."
    await agent.run(secret, run_id="r")
    with closing(sqlite3.connect(backend.url.removeprefix("sqlite:///"))) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM foveate_entries").fetchall()
        deletion = asyncio.create_task(agent.store.delete_run("r"))
        await asyncio.sleep(0.1)
        for other in (agent, make_agent()):
            assert (await other.run("Hi")).answer == "ok"
        assert not deletion.done()
        with pytest.raises(StoreError, match="pending") as raised:
            await deletion
        assert raised.value.reason == "erasure_pending"
        assert contains_fragment(dump_storage(backend), secret.encode())
    services.wait_until(lambda: not contains_fragment(dump_storage(backend), secret.encode()))


@pytest.mark.slow
@on_backends("sqlite+directory")
@pytest.mark.parametrize("stop", ["wait_for", "cancel", "aclose"])
async def test_cancellation_returns_while_blob_store_hangs(make_agent, backend, stop):
    """The upload's own deadline is 20 s, so only cancellation can end it within the timeout."""
    bucket = services.get_shared_server(services.s3)
    blob_store = ObjectBlobStore(f"s3://{bucket.bucket}/{stop}", **bucket.options)
    paused, stack = asyncio.Event(), ExitStack()

    @tool(idempotent=True)
    async def shoot():
        if not paused.is_set():
            stack.enter_context(bucket.pause())
            paused.set()
        return make_image(1)

    agent = make_agent([make_call("shoot"), "ok"], tools=[shoot], blob_store=blob_store)
    with stack:
        task = asyncio.create_task(agent.run(["Go.", make_image()], run_id="r"))
        await paused.wait()
        while not execute_sql(backend, "SELECT 1 FROM foveate_trash"):
            await asyncio.sleep(0.02)
        async with asyncio.timeout(15):
            if stop == "wait_for":
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(task, 0.01)
            else:
                await (agent.cancel("r") if stop == "cancel" else agent.aclose())
            await asyncio.gather(task, return_exceptions=True)
    expected = "cancelled" if stop == "cancel" else "success"
    assert (await agent.resume("r")).status == expected


@on_backends("memory")
async def test_health_check_raises_while_blob_store_hangs(make_agent, monkeypatch):
    class HangingBlobStore(InMemoryBlobStore):
        async def get(self, key):
            await asyncio.Event().wait()

    monkeypatch.setattr("foveate.store.run_store._HEALTH_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(StoreError, match="did not respond"):
        await make_agent(blob_store=HangingBlobStore()).store.check_health()


@on_backends("sqlite")
async def test_blob_store_deadline_scales_with_size(make_agent, monkeypatch):
    class SlowBlobStore(InMemoryBlobStore):
        async def put(self, key, data, *, media_type):
            await asyncio.sleep(0 if key.tenant_scope == MARKER_SCOPE else 0.3)
            await super().put(key, data, media_type=media_type)

    monkeypatch.setattr(blob_client, "_BASE_TIMEOUT_SECONDS", 0.01)
    agent = make_agent(blob_store=SlowBlobStore())
    with pytest.raises(StoreError, match="no response in"):
        await agent.run([make_image()])
    assert (await agent.run([make_image(size=(600, 600), noise=900_000)])).answer == "ok"


@pytest.mark.slow
async def test_blob_store_outage_raises_store_error_and_run_resumes(tmp_path):
    bucket, screenshots = services.get_shared_server(services.s3), []
    backend = await Backend.create("sqlite+s3", tmp_path)
    backend.blob_options = bucket.options | {"retry_config": {"max_retries": 1}}

    @tool(idempotent=True)
    def shoot():
        if not screenshots:
            bucket.stop()
        screenshots.append(make_image(1))
        return screenshots[-1]

    def build_agent(*script):
        return Agent(MockLLM(script), tools=[shoot], **backend.settings)

    await build_agent("ok").run(["Hi", make_image()], run_id="earlier")
    try:
        with pytest.raises(StoreError, match="The blob store failed") as raised:
            await build_agent(make_call("shoot")).run("Go.", run_id="r")
        assert "127.0.0.1" not in str(raised.value)
        # An unreachable blob raises, instead of being treated as missing.
        with pytest.raises(StoreError, match="The blob store failed"):
            await build_agent().run("Again.", runs=["earlier"], run_id="later")
        with pytest.raises(StoreError, match="The blob store failed"):
            await build_agent().run(["Hi", make_image(2)], run_id="never")
    finally:
        bucket.start()
    for run_id in ("r", "later"):
        assert (await (resuming_agent := build_agent("ok")).resume(run_id)).answer == "ok"
        assert len(get_media(resuming_agent.provider.requests[0])) == 1
    assert len(await read_referenced_blobs(resuming_agent.store, "r")) == 1
    assert execute_sql(backend, "SELECT 1 FROM foveate_runs WHERE run_id = 'never'") == []


@pytest.mark.slow
async def test_wrong_secret_key_raises_without_quoting_it(tmp_path):
    backend = await Backend.create("sqlite+s3", tmp_path)
    backend.blob_options = backend.blob_options | {"secret_access_key": "mistyped"}
    with pytest.raises(StoreError, match="PermissionDenied") as raised:
        await Agent(MockLLM([]), **backend.settings).run(["Hi", make_image()])
    assert "mistyped" not in str(raised.value)
