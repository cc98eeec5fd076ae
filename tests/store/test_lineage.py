"""Erasure reaches the runs that replayed a file or summarised a deleted run."""

import asyncio

import pytest

from foveate import Compaction, MockLLM, RunNotFoundError
from foveate.core.entries import HistorySummarised
from tests.store.common import contains_fragment, dump_storage, execute_sql, on_databases
from tests.support.fixtures import get_text, make_image

SECRET = "Passport X4471-9920-QZ of Jo Vex."
FILLER = "Many words. " * 150


def write_summary(request):
    return SECRET if SECRET in get_text(request) else "In short."


async def list_summaries(store, run_id):
    events = await store.read_events(run_id)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    return [event.entry.text for event in events if isinstance(event.entry, HistorySummarised)]


@on_databases
async def test_references_include_replaying_runs_with_one_row_per_turn(make_agent, backend):
    agent = make_agent()
    result = await agent.run([make_image()], run_id="r0")
    [ref] = result.messages[0].media
    for n in range(1, 6):
        result = await agent.run("More.", runs=result.runs, run_id=f"r{n}")
    await agent.run("Hi", run_id="unrelated")
    await agent.run("Both.", runs=["r0", "unrelated"], run_id="r6")
    assert len(execute_sql(backend, "SELECT * FROM foveate_lineage")) == 7
    await agent.store.delete_run("r2")
    await agent.run("The id is reused.", run_id="r2")
    assert await agent.blobs.references(ref) == ["r0", "r1", "r3", "r4", "r5", "r6"]
    assert await agent.store.journal.has_dependent_runs(None, "r1")
    assert not await agent.store.journal.has_dependent_runs(None, "r2")


@on_databases
async def test_deleting_run_erases_later_summaries_and_conversation_continues(make_agent, backend):
    agent = make_agent(compaction=Compaction(600, MockLLM(write_summary)))
    result = await agent.run(SECRET + FILLER, run_id="r0")
    for n in range(1, 5):
        result = await agent.run(FILLER, runs=result.runs, run_id=f"r{n}")
    retried = await agent.retry("r4")
    for run_id in ("r3", "r4", retried.run_id):
        assert SECRET in await list_summaries(agent.store, run_id)

    await agent.store.delete_run("r0")
    assert not contains_fragment(dump_storage(backend), SECRET.encode())
    assert set(await list_summaries(agent.store, "r4")) == {""}
    result = await agent.run(FILLER, runs=result.runs)
    assert "run_deleted" in [notice.code for notice in result.notices]
    assert SECRET not in get_text(agent.provider.requests[-1])
    assert await list_summaries(agent.store, result.run_id) == ["In short."]
    assert "r0" not in result.runs

    for runs, tenant_id in ((["r1", "never"], None), (["r0"], "other")):
        with pytest.raises(RunNotFoundError):
            await agent.run("Hi", runs=runs, tenant_id=tenant_id)
    await agent.store.erase_tenant(None)
    with pytest.raises(RunNotFoundError):
        await agent.run("Hi", runs=["r0"])


@on_databases
async def test_live_run_does_not_store_summary_of_deleted_run(make_agent, backend):
    class DeletingLLM(MockLLM):
        async def stream(self, request):
            if not deleted.is_set():
                await agent.store.delete_run("r0")
                deleted.set()
            async for item in super().stream(request):
                yield item

    deleted = asyncio.Event()
    result = await make_agent().run(SECRET + FILLER * 2, run_id="r0")
    for _ in range(2):  # The later turns store only the previous turn's id.
        result = await make_agent().run("Hi", runs=result.runs)
    agent = make_agent(compaction=Compaction(600, DeletingLLM(write_summary)))
    assert (await agent.run(FILLER, runs=result.runs, run_id="r1")).answer == "ok"
    assert await list_summaries(agent.store, "r1") == [""]
    assert not contains_fragment(dump_storage(backend), SECRET.encode())
