import asyncio
import threading
import time
from contextlib import closing

import pytest

from foveate import InMemoryBlobStore, RunBusyError, tool
from foveate.store import drivers, leases
from tests.store.common import (
    BlockingTool,
    execute_sql,
    on_backends,
    on_databases,
    on_durable_backends,
)
from tests.support.fixtures import get_tool_results, make_call, make_image, make_screenshot_tool
from tests.support.services import wait_until


@pytest.fixture(autouse=True)
def fast_polling(monkeypatch):
    monkeypatch.setattr(leases, "_POLL_INTERVAL_SECONDS", 0.05)


async def test_continued_run_ignores_earlier_cancel_flag_and_earlier_end(make_agent):
    blocker = BlockingTool()
    agent = make_agent([make_call("wait"), "ok"], tools=[blocker.tool])
    task = asyncio.create_task(agent.run("Hi", run_id="r"))
    await blocker.entered.wait()
    task.cancel()
    await asyncio.wait([task])
    await agent.store.journal.request_cancel(None, "r")
    assert (await agent.run("Hi", run_id="r")).answer == "ok"
    types = [event.type async for event in agent.store.follow_events("r")]
    assert types.count("run_ended") == 2


async def test_queued_filter_separates_runs_created_for_a_worker(make_agent):
    agent = make_agent()
    await agent.create_run("Hi", run_id="queued")
    await agent.run("Hi", run_id="direct")
    for queued, run_id in ((True, "queued"), (False, "direct")):
        [run] = await agent.store.list_runs(queued=queued)
        assert (run.run_id, run.queued) == (run_id, queued)


async def test_second_caller_is_rejected_until_lease_is_released(make_agent):
    blocker = BlockingTool()
    agent = make_agent([make_call("wait"), "ok"], tools=[blocker.tool])
    stream = agent.stream("Hi", run_id="r")
    task = asyncio.create_task(stream.drain())
    await blocker.entered.wait()
    with pytest.raises(RunBusyError) as raised:
        await agent.resume("r")
    assert 0 < raised.value.retry_after <= 30
    assert await agent.store.list_runs(abandoned=True) == []
    await stream.suspend()
    with pytest.raises(RunBusyError):
        await task
    assert (await agent.store.get_run("r")).abandoned
    assert (await agent.resume("r")).answer == "ok"


@on_databases
async def test_lease_is_renewed_while_tool_blocks_event_loop(make_agent, backend, monkeypatch):
    monkeypatch.setattr(leases.LeaseState, "renewal_interval", 0.05)
    other_agent, outcomes = make_agent(), []

    def try_resume():
        try:
            outcomes.append(asyncio.run(other_agent.resume("r")))
        except RunBusyError:
            outcomes.append("busy")

    @tool()
    async def block_loop() -> str:
        # Expire the lease. Only the renewal thread can extend it while the event loop is blocked.
        execute_sql(backend, "UPDATE foveate_runs SET expires_at = 1")
        wait_until(lambda: execute_sql(backend, "SELECT 1 FROM foveate_runs WHERE expires_at > 1"))
        (thread := threading.Thread(target=try_resume)).start()
        thread.join()
        return "done"

    result = await make_agent([make_call("block_loop"), "ok"], tools=[block_loop]).run(
        "Hi", run_id="r"
    )
    assert (result.answer, outcomes) == ("ok", ["busy"])


@on_durable_backends
async def test_owner_that_lost_its_lease_cannot_append(make_agent, backend, monkeypatch):
    # Without renewal, the first owner behaves like a frozen process.
    monkeypatch.setattr(leases.LeaseRenewer, "start_renewing", lambda self, lease: None)
    blocker = BlockingTool()

    @tool()
    async def wait():
        await blocker.tool.function()
        return make_image()

    stale_task = asyncio.create_task(
        make_agent([make_call("wait")], tools=[wait]).run("Hi", run_id="r")
    )
    await blocker.entered.wait()
    execute_sql(backend, "UPDATE foveate_runs SET expires_at = 1")
    second_blocker = BlockingTool()
    new_owner = make_agent([make_call("wait"), "ok"], tools=[second_blocker.tool])
    takeover = asyncio.create_task(new_owner.resume("r"))
    await second_blocker.entered.wait()
    before = await new_owner.store.read_events("r")
    blocker.released.set()
    with pytest.raises(RunBusyError, match="lost the run"):
        await stale_task
    assert await new_owner.store.read_events("r") == before
    assert not (await new_owner.store.get_run("r")).abandoned
    assert execute_sql(backend, "SELECT * FROM foveate_blobs") == [] and not backend.read_objects()
    second_blocker.released.set()
    assert (await takeover).answer == "ok"
    assert "outcome is unknown" in get_tool_results(new_owner.provider.requests[0])[0][1]


@on_backends("sqlite")
async def test_subagent_lease_is_no_longer_than_parent_lease(make_agent, backend):
    blocker = BlockingTool()
    child = make_agent([make_call("wait"), "ok"], tools=[blocker.tool], name="child").as_tool()
    agent = make_agent([make_call("child", task="Go."), "ok"], tools=[child], lease_seconds=5)
    task = asyncio.create_task(agent.run("Hi", run_id="r"))
    await blocker.entered.wait()
    [(expires_at,)] = execute_sql(
        backend, "SELECT expires_at FROM foveate_runs WHERE parent_run_id = 'r'"
    )
    assert 0 < expires_at <= time.time() + 5
    blocker.released.set()
    await task


@on_databases
async def test_owner_cancels_its_tool_after_takeover(make_agent, backend):
    blocker = BlockingTool()
    task = asyncio.create_task(make_agent([make_call("wait")], tools=[blocker.tool]).run("Hi"))
    await blocker.entered.wait()
    execute_sql(backend, "UPDATE foveate_runs SET token = 'another'")
    with pytest.raises(RunBusyError):
        await task


@on_databases
async def test_cancel_reaches_owner_in_another_store(make_agent):
    blocker = BlockingTool()
    task = asyncio.create_task(
        make_agent([make_call("wait")], tools=[blocker.tool]).run("Hi", run_id="r")
    )
    await blocker.entered.wait()
    assert (await make_agent().cancel("r")).status == (await task).status == "cancelled"


@on_backends("sqlite")
async def test_abandoned_filter_lists_parent_but_not_subagent(make_agent):
    blocker = BlockingTool()
    child = make_agent([make_call("wait")], tools=[blocker.tool], name="child").as_tool()
    agent = make_agent([make_call("child", task="Go.")], tools=[child])
    task = asyncio.create_task(agent.run("Hi", run_id="r"))
    await blocker.entered.wait()
    await agent.aclose()
    with pytest.raises(RunBusyError):
        await task
    assert await agent.store.count_runs(status="running") == 2
    assert [run.run_id for run in await agent.store.list_runs(abandoned=True)] == ["r"]


async def test_failed_write_does_not_fail_others_in_group_commit(make_agent):
    agent = make_agent()
    attempts = (agent.run("Hi", run_id=f"r{n % 10}") for n in range(40))
    for outcome in await asyncio.gather(*attempts, return_exceptions=True):
        assert isinstance(outcome, RunBusyError) or outcome.answer == "ok"
    assert await agent.store.count_runs(status="success") == agent.provider.calls_made == 10


@on_backends("postgres")
async def test_frozen_transaction_times_out_and_unlocks_its_run(make_agent, backend, monkeypatch):
    agent = make_agent()
    await agent.create_run("Hi", run_id="r")
    with closing(drivers.PostgresConnection(backend.url)) as frozen:
        with monkeypatch.context() as patch:
            patch.setattr(drivers, "_LOCK_TIMEOUT_SECONDS", 1)
            frozen.begin_transaction(True)
        frozen.execute("UPDATE foveate_runs SET updated_at = 0")
        assert (await agent.resume("r")).answer == "ok"


@on_backends("postgres")
async def test_deadlocked_transaction_is_retried(make_agent):
    agent, first_locks_barrier, attempts = make_agent(), threading.Barrier(2), []
    for run_id in "ab":
        await agent.run("Hi", run_id=run_id)

    def lock_runs(first, second_id):
        def update_runs(db):
            attempts.append(first)
            db.execute("UPDATE foveate_runs SET updated_at = 0 WHERE run_id = ?", first)
            if attempts.count(first) == 1:
                first_locks_barrier.wait()
            db.execute("UPDATE foveate_runs SET updated_at = 0 WHERE run_id = ?", second_id)

        return agent.store._database.write(update_runs)

    await asyncio.gather(lock_runs("a", "b"), lock_runs("b", "a"))
    assert len(attempts) >= 3


@on_backends("sqlite")
@pytest.mark.parametrize("upload_count", [1, 2])
async def test_cancel_during_upload_waits_for_commit(make_agent, upload_count):
    class CancellingBlobStore(InMemoryBlobStore):
        async def put(self, key, data, *, media_type):
            await super().put(key, data, media_type=media_type)
            if len(self.objects) == upload_count:
                stream.interrupt("cancel")
                await asyncio.sleep(0.01)

    script = [make_call("shoot", n=2), "ok"]
    agent = make_agent(
        script, tools=[make_screenshot_tool()], blob_store=(objects := CancellingBlobStore())
    )
    result = await (stream := agent.stream(make_image(1))).drain()
    stored = await agent.resume(result.run_id)
    assert (stored.status, stored.messages) == ("cancelled", result.messages)
    assert (
        len(objects.objects)
        == sum(len(message.media) for message in stored.messages)
        == upload_count
    )
