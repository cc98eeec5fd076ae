"""Pausing, submitting results, cancelling and resuming."""

import asyncio

import pytest

from foveate import (
    Agent,
    Image,
    InvalidMediaError,
    InvalidToolResultError,
    MockLLM,
    RunBusyError,
    RunStateError,
    ToolCallContext,
    ToolResult,
    UnsupportedModalityError,
    tool,
)
from foveate.llm import Delta
from tests.support.fixtures import get_media, get_tool_results, make_call, make_image, make_png


@tool(target="client")
def capture(selector: str): ...


@tool(target="human")
def ask(question: str): ...


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


async def test_client_tool_pauses_and_another_agent_accepts_the_result(database_url):
    paused = await Agent(
        MockLLM([make_call("capture", selector="#a")]), tools=[capture], database_url=database_url
    ).run("Go.")
    [pending] = paused.pending
    assert (paused.status, pending.params) == ("waiting_client_tool", {"selector": "#a"})
    other_agent = Agent(llm := MockLLM(["done"]), tools=[capture], database_url=database_url)
    assert (await other_agent.resume(paused.run_id)).pending == [pending]

    def submit_image(data, call_id=pending.id):
        result = ToolResult("capture", call_id, {"ok": True}, [Image.from_bytes(data)])
        return other_agent.submit_tool_results(paused.run_id, [result])

    with pytest.raises(InvalidMediaError):
        await submit_image(make_png()[:200])
    with pytest.raises(InvalidToolResultError):
        await submit_image(make_png(), "another")
    assert (await submit_image(make_png())).answer == "done"
    assert [part.data for part in get_media(llm.requests[0])] == [make_png()]
    with pytest.raises(RunStateError):
        await submit_image(make_png())


async def test_unsupported_human_input_leaves_the_run_paused():
    llm = MockLLM([make_call("ask", question="Which?"), "done"], image_support="no")
    agent = Agent(llm, tools=[ask])
    paused = await agent.run("Go.")
    with pytest.raises(UnsupportedModalityError):
        await agent.submit_input(paused.run_id, ["This.", make_image()])
    assert (await agent.store.get_run(paused.run_id)).status == "waiting_human_input"
    assert (await agent.submit_input(paused.run_id, "The red one.")).answer == "done"
    assert get_tool_results(llm.requests[1]) == [(True, "The red one.")]


async def test_approval_pause_precedes_client_tool_pause():
    executed = []

    @tool(approval=True)
    def pay(amount: int):
        executed.append(amount)

    def run_unapproved():
        executed.append("unapproved")

    calls = [
        make_call("pay", amount=1),
        make_call("pay", amount=2),
        make_call("capture", selector=""),
        make_call("run_unapproved"),
    ]
    agent = Agent(llm := MockLLM([calls, "done"]), tools=[pay, capture, run_unapproved])
    paused = await agent.run("Go.")
    first_call, second_call = paused.pending
    assert (paused.status, executed) == ("waiting_approval", ["unapproved"])
    with pytest.raises(InvalidToolResultError):
        await agent.submit_approval(paused.run_id, "no")
    paused = await agent.submit_approval(
        paused.run_id, {first_call.id: True, second_call.id: False}, reason="Too expensive."
    )
    assert (paused.status, executed) == ("waiting_client_tool", ["unapproved", 1])
    await agent.submit_tool_results(paused.run_id, [ToolResult("capture", paused.pending[0].id)])
    assert get_tool_results(llm.requests[1])[1] == (
        False,
        "The call was not approved. Too expensive.",
    )
    assert executed == ["unapproved", 1]


class BlockingTool:
    """A tool whose first call sets `started` and then blocks. Later calls return immediately."""

    def __init__(self, **options):
        self.started, self.idempotency_keys = asyncio.Event(), []

        @tool(**options)
        async def work(context: ToolCallContext):
            self.idempotency_keys.append(context.idempotency_key)
            if len(self.idempotency_keys) == 1:
                self.started.set()
                await asyncio.Event().wait()
            return "finished"

        self.tool = work


@pytest.mark.parametrize("method", ["cancel", "other agent", "task", "close stream"])
async def test_cancel_closes_each_open_call_once(database_url, method):
    blocking, llm = (
        BlockingTool(),
        MockLLM([[make_call("work"), make_call("capture", selector="")], "next"]),
    )
    agent = Agent(llm, tools=[blocking.tool, capture], database_url=database_url)
    if method == "close stream":
        async for event in agent.stream("Go.", run_id="r"):
            if event.type == "tool_started":
                break
        assert [e async for e in agent.store.follow_events("r")][-1].last
    else:
        task = asyncio.create_task(agent.run("Go.", run_id="r"))
        await blocking.started.wait()
        if method == "task":
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        else:
            cancelling_agent = (
                agent if method == "cancel" else Agent(MockLLM([]), database_url=database_url)
            )
            assert (await cancelling_agent.cancel("r")).status == (await task).status == "cancelled"
    events = await agent.store.read_events("r")
    assert [event.type for event in events].count("tool_result") == 2
    assert events[-1].entry.status == "cancelled"
    assert (await agent.run("Next.", runs=["r"])).answer == "next"
    assert get_tool_results(llm.requests[-1]) == [(False, "cancelled; may have taken effect")] * 2


async def test_cancel_at_any_time_leaves_no_run_unfinished(database_url):
    def choose_reply(request):
        return "done" if get_tool_results(request) else make_call("sleep_briefly")

    async def sleep_briefly():
        await asyncio.sleep(0.002)

    agent = Agent(MockLLM(choose_reply), tools=[sleep_briefly], database_url=database_url)
    for delay_steps in range(60):
        task = asyncio.create_task(agent.run(["Go.", make_image()]))
        await asyncio.sleep(delay_steps * 0.0003)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result().answer == "done"
    assert {run.status for run in await agent.store.list_runs(limit=99)} <= {"cancelled", "success"}


async def test_cancelled_run_retains_the_streamed_text():
    class StalledLLM(MockLLM):
        async def stream(self, request):
            yield Delta("text_delta", "Half a")
            await asyncio.Event().wait()

    async with Agent(StalledLLM([])).stream("Go.") as stream:
        while (await anext(stream)).type != "text_delta":
            pass
    assert (stream.result.status, stream.result.answer) == ("cancelled", "Half a")


async def test_cancel_ends_a_paused_run_and_ignores_a_finished_one():
    agent = Agent(MockLLM([make_call("ask", question="?"), "done"]), tools=[ask])
    paused, done = await agent.run("Go."), await agent.run("Go.")
    assert (await agent.cancel(paused.run_id)).status == "cancelled"
    assert (await agent.cancel(done.run_id)).status == "success"


@pytest.mark.parametrize("idempotent", [False, True])
async def test_closing_an_agent_leaves_its_run_resumable(database_url, idempotent):
    blocking = BlockingTool(idempotent=idempotent)
    first = Agent(MockLLM([make_call("work")]), tools=[blocking.tool], database_url=database_url)
    second = Agent(llm := MockLLM(["done"]), tools=[blocking.tool], database_url=database_url)
    task = asyncio.create_task(first.run("Go.", run_id="r"))
    await blocking.started.wait()
    with pytest.raises(RunBusyError):
        await second.resume("r")
    await first.aclose()
    with pytest.raises(RunBusyError):
        await task
    assert (await second.resume("r")).answer == "done"
    [(success, text)] = get_tool_results(llm.requests[0])
    assert success == idempotent == ("unknown" not in text)
    assert blocking.idempotency_keys == blocking.idempotency_keys[:1] * (1 + idempotent)


async def test_tool_that_suppresses_cancellation_does_not_continue_the_run():
    started = asyncio.Event()

    async def open_page():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            raise ConnectionError("The browser disconnected.")

    agent = Agent(llm := MockLLM([make_call("open_page"), "unused"]), tools=[open_page])
    task = asyncio.create_task(agent.run("Go.", run_id="r"))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert ((await agent.store.get_run("r")).status, llm.calls_made) == ("cancelled", 1)


async def test_started_call_has_unknown_outcome_after_its_tool_is_removed(database_url):
    blocking = BlockingTool()
    first = Agent(MockLLM([make_call("work")]), tools=[blocking.tool], database_url=database_url)
    task = asyncio.create_task(first.run("Go.", run_id="r"))
    await blocking.started.wait()
    await first.aclose()
    await asyncio.gather(task, return_exceptions=True)
    await Agent(llm := MockLLM(["done"]), database_url=database_url).resume("r")
    assert "outcome is unknown" in get_tool_results(llm.requests[0])[0][1]


async def test_replaying_a_paused_run_reports_its_open_call():
    agent = Agent(llm := MockLLM([make_call("ask", question="?"), "ok"]), tools=[ask])
    result = await agent.run("Meanwhile.", runs=(await agent.run("Go.")).runs)
    assert "no result yet" in get_tool_results(llm.requests[1])[0][1]
    assert [notice.code for notice in result.notices] == ["open_call"]


async def test_retry_reports_a_deleted_earlier_run_and_the_conversation_continues():
    agent = Agent(MockLLM(lambda request: "ok"))
    first = await agent.run("One.")
    second = await agent.run("Two.", runs=first.runs)
    await agent.store.delete_run(first.run_id)
    retried = await agent.retry(second.run_id)
    assert [notice.code for notice in retried.notices] == ["run_deleted"]
    assert (await agent.run("Three.", runs=retried.runs)).answer == "ok"
