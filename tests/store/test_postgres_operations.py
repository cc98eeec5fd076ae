"""Restarts, lost acknowledgements, locks and poolers, on a real Postgres server."""

import asyncio
import itertools

import pytest

from foveate import Agent, MockLLM, RunBusyError, StoreError, tool
from foveate.store import database
from foveate.store.drivers import PostgresConnection
from tests.store.common import BlockingTool, execute_sql, on_backends, read_referenced_blobs
from tests.support import services
from tests.support.fixtures import get_tool_results, make_call, make_image, make_png
from tests.support.services import Backend

pytestmark = pytest.mark.slow


def call_wait_once(request):
    results = get_tool_results(request)
    return results[-1][1] if results else make_call("wait")


@pytest.fixture(scope="module")
def private_server():
    with services.postgres() as server:
        yield server


async def test_restart_loses_no_tool_result(private_server, tmp_path):
    backend = await Backend.create("postgres", tmp_path, database=private_server)
    barrier, released = asyncio.Barrier(21), asyncio.Event()

    @tool()
    async def wait():
        await barrier.wait()
        await released.wait()
        return "waited"

    async with Agent(MockLLM(call_wait_once), tools=[wait], **backend.settings) as agent:
        await agent.create_run("Go.", run_id="queued")
        tasks = [asyncio.create_task(agent.run("Go.")) for _ in range(20)]
        await barrier.wait()
        private_server.stop()
        released.set()
        count = asyncio.create_task(agent.store.count_runs())
        cancellation = asyncio.create_task(agent.cancel("queued"))
        with pytest.raises(StoreError):
            await agent.store.check_health()
        await asyncio.sleep(0.9)
        await asyncio.to_thread(private_server.start)
        assert [result.answer for result in await asyncio.gather(*tasks)] == 20 * ["waited"]
        assert (await count, (await cancellation).status) == (21, "cancelled")
        await agent.store.check_health()


async def test_outage_longer_than_lease_raises_and_run_resumes(
    private_server, tmp_path, monkeypatch
):
    monkeypatch.setitem(database._RETRY_SECONDS, "unreachable", 0)
    backend = await Backend.create("postgres", tmp_path, database=private_server)
    blocker = BlockingTool()
    options = {"tools": [blocker.tool], "lease_seconds": 1, **backend.settings}
    async with Agent(MockLLM(call_wait_once), **options) as agent:
        task = asyncio.create_task(agent.run("Go.", run_id="r"))
        await blocker.entered.wait()
        private_server.stop()
        blocker.released.set()
        with pytest.raises(StoreError, match=r"(?i)connection"):
            await task
        private_server.start()
        assert "outcome is unknown" in (await agent.resume("r")).answer


@on_backends("postgres", "postgres+s3")
@pytest.mark.parametrize("is_committed", [True, False])
async def test_commit_without_acknowledgement_is_applied_once(
    make_agent, backend, monkeypatch, is_committed
):
    """The connection breaks at every other commit of a write, just after it or just before it."""
    should_break, calls = itertools.cycle([True, False]), []

    def execute(db, statement, *parameters, execute=PostgresConnection.execute):
        has_written = statement == "COMMIT" and execute(db, "SELECT txid_current_if_assigned()")
        if has_written and has_written != [(None,)] and next(should_break):
            if is_committed:
                execute(db, statement)
            execute(db, "SELECT pg_terminate_backend(pg_backend_pid())")
        return execute(db, statement, *parameters)

    @tool()
    def wait():
        calls.append(1)
        return make_image(1)

    async def run_and_list_events(run_id):
        await agent.create_run(["Go.", make_image()], run_id=run_id, tenant_id=run_id)
        assert (await agent.resume(run_id, tenant_id=run_id)).status == "success"
        return [event.type for event in await agent.store.read_events(run_id, tenant_id=run_id)]

    agent = make_agent(call_wait_once, tools=[wait])
    expected = await run_and_list_events("a")
    monkeypatch.setattr(PostgresConnection, "execute", execute)
    assert await run_and_list_events("b") == expected
    assert len(calls) == 2
    blobs = await read_referenced_blobs(agent.store, "b", "b")
    assert set(blobs.values()) == {make_png(), make_png(1)}
    assert await agent.blobs.purge(next(iter(blobs)), tenant_id="b")
    await agent.store.delete_run("b", tenant_id="b")


async def test_transaction_pooler_needs_no_setting(tmp_path):
    with services.pgbouncer(services.get_shared_server(services.postgres)) as pooler:
        backend, blocker = (
            await Backend.create("postgres", tmp_path, database=pooler),
            BlockingTool(),
        )
        blocker.released.set()
        async with Agent(
            MockLLM(call_wait_once), tools=[blocker.tool], **backend.settings
        ) as agent:
            results = await asyncio.gather(*(agent.run([make_image(n % 5)]) for n in range(50)))
            assert {result.answer for result in results} == {"waited"}
            assert await agent.store.erase_tenant(None)


@on_backends("postgres")
async def test_locked_table_delays_only_the_runs_that_need_it(make_agent, backend):
    import psycopg

    blocker = BlockingTool()
    agent = make_agent(call_wait_once, tools=[blocker.tool], lease_seconds=2)
    healthy = asyncio.create_task(agent.run("Go.", run_id="healthy"))
    await blocker.entered.wait()
    with psycopg.connect(backend.url) as locker:
        locker.execute("LOCK foveate_blobs IN SHARE MODE")
        uploads = [asyncio.create_task(agent.run([make_image(n)])) for n in range(20)]
        while not execute_sql(backend, "SELECT 1 FROM pg_locks WHERE NOT granted"):
            await asyncio.sleep(0.05)
        await asyncio.sleep(3)
        with pytest.raises(RunBusyError):
            await make_agent(tools=[blocker.tool]).resume("healthy")
        await agent.store.check_health()
        blocker.released.set()
        assert (await healthy).answer == "waited"
        assert not any(task.done() for task in uploads)
    assert {result.answer for result in await asyncio.gather(*uploads)} == {"waited"}
