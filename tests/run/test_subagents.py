"""Agents that are used as tools of other agents."""

import asyncio

import pytest

from foveate import Agent, Budget, MockLLM, ProviderError, RunStateError, ToolResult, tool
from tests.support.fixtures import (
    get_media,
    get_tool_results,
    make_call,
    make_image,
    make_png,
    make_screenshot_tool,
)


def make_parent_agent(child_script, child_tools=(), parent_script=None, **options):
    """Return a parent agent with one sub-agent, the parent's model and the sub-agent's model."""
    child = MockLLM(child_script)
    parent = MockLLM(parent_script or [make_call("scout", task="Go."), "done"])
    scout = Agent(child, name="scout", tools=child_tools).as_tool()
    return Agent(parent, tools=[scout], **options), parent, child


async def test_attachments_pass_in_both_directions_and_usage_is_summed():
    def delegate_image(request):
        return make_call("scout", task="Compare.", attachments=[get_media(request)[0].id])

    agent, parent, child = make_parent_agent(
        [make_call("shoot", n=2), "Same."], [make_screenshot_tool()], [delegate_image, "done"]
    )
    result = await agent.run(["Check.", make_image(1)], tenant_id="t")
    assert [part.data for part in get_media(child.requests[0])] == [make_png(1)]
    assert [part.data for part in get_media(parent.requests[1])] == [make_png(1), make_png(2)]
    assert len(result.usage_records) == 4
    [child_run] = await agent.store.list_runs(parent_run_id=result.run_id, tenant_id="t")
    assert (child_run.agent, child_run.status) == ("scout", "success")


async def test_child_pauses_reach_the_parent_and_survive_a_restart(tmp_path):
    pay = tool(approval=True, name="pay")(lambda: "paid")
    capture = tool(target="client", name="capture")(lambda: None)
    tools, database_url = [pay, capture], f"sqlite:///{tmp_path}/a.db"
    agent, _, _ = make_parent_agent(
        [[make_call("pay"), make_call("capture")]], tools, database_url=database_url
    )
    paused = await agent.run("Go.")
    assert (paused.status, paused.pending[0].name) == ("waiting_approval", "pay")
    agent, _, child = make_parent_agent(["Seen."], tools, ["done"], database_url=database_url)
    paused = await agent.submit_approval(paused.run_id, True)
    answer = ToolResult("capture", paused.pending[0].id, "Here.", [make_image()])
    assert (await agent.submit_tool_results(paused.run_id, [answer])).answer == "done"
    assert [success for success, _ in get_tool_results(child.requests[0])] == [True, True]
    assert len(get_media(child.requests[0])) == 1


async def test_cancel_reaches_running_and_paused_children():
    started = asyncio.Event()

    @tool
    async def work():
        started.set()
        await asyncio.Event().wait()

    for child_tool in (work, tool(target="human", name="work")(lambda: None)):
        agent, _, _ = make_parent_agent([make_call("work")], [child_tool])
        task = asyncio.create_task(agent.run("Go.", run_id="r"))
        await (started.wait() if child_tool is work else task)
        await agent.cancel("r")
        await task
        assert [run.status for run in await agent.store.list_runs()] == ["cancelled"] * 2


async def test_child_error_fails_only_the_tool_call():
    agent, parent, _ = make_parent_agent([ProviderError("Down.")])
    assert (await agent.run("Go.")).answer == "done"
    assert get_tool_results(parent.requests[1]) == [(False, "Down.")]


async def test_parent_budget_stops_the_child():
    agent, _, child = make_parent_agent(
        lambda r: make_call("shoot", n=1), [make_screenshot_tool()], budget=Budget(max_tokens=5000)
    )
    assert (await agent.run("Go.")).status == "budget_exceeded"
    assert child.calls_made < 6


async def test_input_that_the_child_does_not_support_produces_a_notice():
    ask = tool(target="human", name="ask")(lambda: None)
    child = MockLLM([make_call("ask"), "Done without the image."], image_support="no")
    scout = Agent(child, name="scout", tools=[ask]).as_tool()
    agent = Agent(MockLLM([make_call("scout", task="Go."), "done"]), tools=[scout])
    paused = await agent.run("Go.")
    [child_run] = await agent.store.list_runs(parent_run_id=paused.run_id)
    with pytest.raises(RunStateError):
        await agent.submit_input(child_run.run_id, "Submitted directly to the child.")
    result = await agent.submit_input(paused.run_id, ["This.", make_image()])
    assert [notice.code for notice in result.notices] == ["unsupported"]
    assert [run.status for run in await agent.store.list_runs()] == ["success"] * 2
