"""`RunStore.search`, and the table of summaries that it reads."""

import asyncio

import pytest

from foveate import Agent, MockLLM, RunStore, SchemaOutOfDateError, ToolResult, attach, tool
from foveate.core.messages import RunStatus
from foveate.store import SchemaStatus
from foveate.store.run_search import RunQuery
from foveate.store.run_summaries import MAX_SEARCHED_LENGTH
from tests.store.common import BlockingTool, capture, dump_storage, execute_sql, on_databases
from tests.support.fixtures import make_call

pytestmark = on_databases


@tool()
def fail():
    raise ValueError("No such order.")


async def search(store, limit=50, offset=0, **conditions):
    return await store.search.find_runs(RunQuery(**conditions), limit=limit, offset=offset)


async def find_ids(store, **conditions):
    page = await search(store, **conditions)
    run_ids = [run.info.run_id for group in page.groups for run in group.runs if run.is_match]
    assert page.run_count == len(run_ids)
    return sorted(run_ids)


async def get_summary(store, run_id):
    [group] = (await search(store, run_id=run_id)).groups
    return group.runs[-1].summary


async def test_text_ignores_case_and_has_no_special_characters(make_agent):
    agent = make_agent(lambda request: "ΟΔΌΣ found" if "Straße" in request.turns[-1].text else "ok")
    inputs = [
        "Große\n Straße",
        "100%",
        "a_b",
        'it\'s "x"',
        "nul\0byte",
        "a*c",
        "[x]?",
        "c:\\d",
        "abc",
    ]
    for index, text in enumerate(inputs):
        await agent.run(text, run_id=f"R{index}")
    queries = {"GROSSE strasse": 0, "οδός": 0, "%": 1, "_": 2, "'s \"": 3, "l\0b": 4, "\0": 4}
    for text, index in (queries | {"*": 5, "[x]": 6, "?": 6, "\\": 7, "r8": 8}).items():
        assert await find_ids(agent.store, text=text) == [f"R{index}"], text
    for text in ("absent", "r8 abc", "abc ok", "\ud800x"):
        assert await find_ids(agent.store, text=text) == []


async def test_only_the_start_of_long_text_is_searched(make_agent):
    padding = "." * (MAX_SEARCHED_LENGTH - 3)
    agent = make_agent([f"{padding}outside"])
    await agent.run(f"{padding}inside", run_id="r")
    for text, expected in {"ins": ["r"], "out": ["r"], "insi": [], "outs": []}.items():
        assert await find_ids(agent.store, text=text) == expected


async def test_conditions_combine(make_agent):
    billing, support = (
        make_agent(name="Billing"),
        make_agent([make_call("capture")], tools=[capture]),
    )
    await billing.run("Hi", run_id="a", tenant_id="acme", metadata={"user": 7, "plan": "pro"})
    await billing.run("Hi", run_id="b", metadata={"user": "7"})
    await support.run("Hi", run_id="c")
    store = billing.store
    middle = await store.get_run("b")
    for conditions, expected in [
        ({"agent": "bill"}, "ab"),
        ({"agent": "bill", "tenant": ""}, "b"),
        ({"tenant": "acme"}, "a"),
        ({"model": middle.model[:4].upper()}, "abc"),
        ({"model": "absent"}, ""),
        ({"status": RunStatus.WAITING_CLIENT_TOOL}, "c"),
        ({"metadata": {"user": [7, "7"]}}, "ab"),
        ({"metadata": {"user": [7, "7"], "plan": ["pro"]}}, "a"),
        ({"started_from": middle.started_at}, "bc"),
        ({"started_before": middle.started_at}, "a"),
    ]:
        assert await find_ids(store, **conditions) == list(expected), conditions


async def test_totals_follow_a_run_across_a_pause_and_a_crash(make_agent):
    blocking = BlockingTool()
    tools = [fail, capture, blocking.tool]
    agent = make_agent([*map(make_call, ("fail", "capture", "wait")), "Done."], tools=tools)
    store, versions = agent.store, [await agent.store.search.read_version()]

    async def assert_totals(status, step_count, failure_count, answer=""):
        summary = await get_summary(store, "r")
        actual = summary.step_count, len(summary.usage_records), summary.failure_count
        assert (*actual, summary.answer) == (step_count, step_count, failure_count, answer)
        assert await find_ids(store, status=RunStatus(status)) == ["r"]
        versions.append(await store.search.read_version())
        assert versions[-1] not in versions[:-1]

    [pending] = (await agent.run("Go.", run_id="r")).pending
    await assert_totals("waiting_client_tool", 2, 1)
    assert await store.search.read_version() == versions[-1]
    stream = agent.submit_tool_results_stream("r", [ToolResult("capture", pending.id, "ok")])
    while getattr((await anext(stream)).entry, "name", "") != "wait":
        pass
    await asyncio.wait_for(blocking.entered.wait(), 60)
    await assert_totals("running", 3, 1)
    await stream.suspend()
    await assert_totals("running", 3, 1)
    await agent.resume("r")  # The interrupted call fails, because its outcome is unknown.
    await assert_totals("success", 4, 2, "Done.")


async def test_runs_are_grouped_and_paged(make_agent):
    scout = Agent(MockLLM(lambda request: "Nest."), name="scout")
    script = ["ok", make_call("scout", task="Find the owl."), *["ok"] * 20]
    agent = make_agent(script, tools=[scout.as_tool(description="Search.")])
    store, chain = agent.store, []
    for index in range(5):
        await agent.run(f"Turn {index}", run_id=f"t{index}", conversation_id="chat")
    for index in range(4):
        await agent.run("Link", run_id=f"c{index}", runs=chain[-2:])
        chain.append(f"c{index}")
    await agent.run("Aside", run_id="aside", runs=["t0"])
    await agent.run("Other", run_id="t0", conversation_id="chat", tenant_id="acme")
    [child] = await store.list_runs(parent_run_id="t1", limit=None)

    def get_rows(page):
        return [(r.info.run_id, r.depth, r.is_match) for g in page.groups for r in g.runs]

    page = await search(store)
    assert (page.run_count, page.item_count) == (12, 4)
    groups = [(g.conversation_id, g.match_count, len(g.runs)) for g in page.groups]
    assert groups == [("chat", 1, 1), (None, 1, 1), (None, 4, 3), ("chat", 6, 3)]
    assert get_rows(await search(store, text="owl")) == [("t1", 0, False), (child.run_id, 1, True)]
    assert await find_ids(store, text="turn 2") == ["t2"]
    last_page = await search(store, limit=3, offset=99)
    assert (last_page.offset, last_page.groups) == (3, page.groups[3:])

    scope = {"tenant": "", "group_id": page.groups[3].group_id, "limit": 2}
    assert [get_rows(await search(store, offset=n, **scope)) for n in (0, 2, 99)] == [
        [("t0", 0, True), ("t1", 0, True)],
        [("t1", 0, False), (child.run_id, 1, True), ("t2", 0, True)],
        [("t3", 0, True), ("t4", 0, True)],
    ]
    assert await store.search.find_tenants("t0") == ["", "acme"]


async def test_database_without_summaries_is_completed_from_its_journals(make_agent, backend):
    agent = make_agent([make_call("fail"), "First.", "Second.", "Third."], tools=[fail])
    await agent.run("One", run_id="a", metadata={"user": 7})
    await agent.run("Two", run_id="b", runs=["a"])
    await agent.run("Three", conversation_id="chat")
    expected = await search(agent.store)
    execute_sql(backend, "DROP TABLE foveate_summaries")
    store = RunStore(backend.url)
    assert await store.schema_status() == SchemaStatus(1, 2)
    if backend.kind == "postgres":
        with pytest.raises(SchemaOutOfDateError, match="foveate db migrate"):
            await store.open()
        await store.migrate()
    async with store:
        assert await search(store) == expected
        assert await find_ids(store, text="first", metadata={"user": [7]}) == ["a"]


async def test_corrupt_run_does_not_prevent_the_migration(make_agent, backend):
    agent = make_agent()
    await agent.run("Hi", run_id="r")
    execute_sql(backend, "UPDATE foveate_entries SET entry = ? WHERE seq = 1", b"{")
    execute_sql(backend, "DROP TABLE foveate_summaries")
    await agent.store.migrate()
    assert await find_ids(agent.store, text="ok") == ["r"]


@pytest.mark.parametrize("scope", ["run", "conversation", "tenant"])
async def test_deletion_erases_searchable_text(make_agent, backend, scope):
    agent = make_agent(["Wombat answer", "ok"])
    store, ids = agent.store, {"run_id": "r", "conversation_id": "r", "tenant_id": "acme"}
    await agent.run(["Quokka input", attach(b"Numbat file", name="numbat.txt")], **ids)
    await agent.run("Retained")
    assert "numbat" not in str(execute_sql(backend, "SELECT * FROM foveate_summaries")).lower()
    assert b"quokka input" in dump_storage(backend)
    version = await store.search.read_version()
    if scope == "tenant":
        await store.erase_tenant("acme")
    else:
        await getattr(store, f"delete_{scope}")("r", tenant_id="acme")
    dump = dump_storage(backend).lower()
    assert b"quokka" not in dump and b"wombat" not in dump and b"retained" in dump
    assert await store.search.read_version() != version
