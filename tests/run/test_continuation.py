"""Which ended runs can be continued, and what a repeated `run_id` reports."""

import asyncio
import threading

import pytest

from foveate import (
    Agent,
    ChatMessage,
    ContextBlock,
    MediaLimitError,
    MockLLM,
    ProviderError,
    RunConflictError,
    RunNotFoundError,
    RunStateError,
    ToolCall,
    tool,
)
from foveate.run.tool_execution import MAX_CONCURRENT_CALLS
from tests.support.fixtures import get_tool_results


def make_outage():
    return ProviderError("Unavailable.", status_code=503)


class BlockingTool:
    def __init__(self, **options):
        self.started, self.call_count = asyncio.Event(), 0
        self.tool = tool(name="block", **options)(self.block_forever)

    async def block_forever(self):
        self.call_count += 1
        self.started.set()
        await asyncio.Event().wait()

    async def wait_until_started(self):
        await self.started.wait()
        self.started.clear()


async def interrupt_run(agent, blocking_tool, consume=None):
    task = asyncio.create_task(consume or agent.run("Go.", run_id="run"))
    await blocking_tool.wait_until_started()
    task.cancel()
    await asyncio.wait([task])
    while (await agent.get_result("run")).status == "running":
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("method", ["resume", "repeat"])
async def test_run_continues_after_a_transient_error_without_repeating_a_tool(method):
    calls = []
    count = tool(name="count")(lambda: calls.append(1))
    agent = Agent(
        MockLLM([ToolCall("count"), make_outage(), make_outage(), "Done."]), tools=[count]
    )

    def continue_run():
        return agent.resume("run") if method == "resume" else agent.run("Go.", run_id="run")

    with pytest.raises(ProviderError):
        await agent.run("Go.", run_id="run")
    assert (await agent.get_result("run")).status == "error"
    with pytest.raises(ProviderError):
        await continue_run()
    result = await continue_run()
    assert (result.status, result.answer, result.error, calls) == ("success", "Done.", None, [1])


async def test_repeat_after_a_permanent_error_raises_an_equal_error():
    model = MockLLM([ProviderError("Bad key.", status_code=401, provider_code="auth")])
    agent, errors = Agent(model), []
    for _ in range(2):
        with pytest.raises(ProviderError) as caught:
            await agent.run("Go.", run_id="run")
        errors.append((str(caught.value), vars(caught.value)))
    assert errors[0] == errors[1] and model.calls_made == 1
    assert (await agent.resume("run")).status == "error"


@pytest.mark.parametrize("interface", ["run", "stream"])
async def test_repeated_run_id_continues_after_task_cancellation(interface):
    blocking = BlockingTool()
    agent = Agent(MockLLM([ToolCall("block"), "Done."]), tools=[blocking.tool])

    async def consume_slowly():
        async for event in agent.stream("Go.", run_id="run"):
            if event.type == "tool_started":
                await asyncio.Event().wait()

    await interrupt_run(agent, blocking, consume_slowly() if interface == "stream" else None)
    assert (await agent.get_result("run")).status == "cancelled"
    assert (await agent.resume("run")).status == "cancelled"
    assert ((await agent.run("Go.", run_id="run")).answer, blocking.call_count) == ("Done.", 1)


@pytest.mark.parametrize("cause", ["cancel", "cancel afterwards", "later turn"])
async def test_cancellation_is_final(cause):
    blocking = BlockingTool()
    agent = Agent(MockLLM([ToolCall("block"), "Next."]), tools=[blocking.tool])
    if cause == "cancel":
        task = asyncio.create_task(agent.run("Go.", run_id="run"))
        await blocking.wait_until_started()
        await asyncio.gather(agent.cancel("run"), task)
    else:
        await interrupt_run(agent, blocking)
        await (agent.run("Next.", runs=["run"]) if cause == "later turn" else agent.cancel("run"))
    assert (await agent.run("Go.", run_id="run")).status == "cancelled"


async def test_get_result_never_continues_a_run():
    events = []
    agent = Agent(MockLLM([]), notifiers=[events.append])
    run_id = await agent.create_run("Go.", tenant_id="acme")
    assert (await agent.get_result(run_id, tenant_id="acme")).status == "running"
    assert [event.type for event in events] == ["run_started", "run_interrupted"]
    with pytest.raises(RunNotFoundError):
        await agent.get_result(run_id)


async def test_run_that_keeps_losing_its_process_is_ended():
    blocking = BlockingTool(idempotent=True)
    agent = Agent(MockLLM([ToolCall("block"), "Next."]), tools=[blocking.tool])
    for attempt in range(6):
        stream = agent.resume_stream("run") if attempt else agent.stream("Go.", run_id="run")
        await anext(stream)
        await blocking.wait_until_started()
        await stream.suspend()
    with pytest.raises(RunStateError, match="resumed 5 times"):
        await agent.resume("run")
    assert ((await agent.get_result("run")).status, blocking.call_count) == ("error", 6)
    assert (await agent.run("Next.", runs=["run"])).answer == "Next."


@pytest.mark.parametrize(
    "options",
    [
        {"history": [ChatMessage.assistant("Pay.")], "context": [ContextBlock("Note.")]},
        {"history": [ChatMessage.user("Pay.")], "context": [ContextBlock("Note.", kind="policy")]},
    ],
)
async def test_repeated_run_id_conflicts_if_a_role_or_context_attribute_differs(options):
    agent = Agent(MockLLM(["Done."]))
    original = {"history": [ChatMessage.user("Pay.")], "context": [ContextBlock("Note.")]}
    await agent.run("Go.", run_id="run", **original)
    assert (await agent.run("Go.", run_id="run", **original)).answer == "Done."
    with pytest.raises(RunConflictError):
        await agent.run("Go.", run_id="run", **options)


async def test_parallel_calls_are_bounded_and_all_answered():
    barrier, thread_counts = threading.Barrier(4, timeout=60), []

    def work():
        barrier.wait()
        thread_counts.append(threading.active_count())

    model, thread_count = MockLLM([[ToolCall("work")] * 120, "Done."]), threading.active_count()
    await Agent(model, tools=[work]).run("Go.")
    assert get_tool_results(model.requests[-1]) == [(True, "(no output)")] * 120
    assert max(thread_counts) - thread_count < 2 * MAX_CONCURRENT_CALLS


def make_nested_metadata(depth):
    metadata = {}
    for _ in range(depth):
        metadata = {"child": metadata}
    return metadata


@pytest.mark.parametrize(
    ("scope", "make_arguments"),
    [
        ("text_bytes", lambda: {"user_input": "x" * 9_000_000}),
        ("text_bytes", lambda: {"user_input": "é" * 5_000_000}),
        ("text_bytes", lambda: {"history": [ChatMessage.user("x" * 9_000_000)]}),
        ("text_bytes", lambda: {"context": [ContextBlock("x" * 9_000_000)]}),
        ("metadata_depth", lambda: {"metadata": make_nested_metadata(900)}),
        ("metadata_bytes", lambda: {"metadata": {"note": "x" * 2_000_000}}),
    ],
)
async def test_input_over_a_stated_limit_is_rejected_and_not_stored(scope, make_arguments):
    agent = Agent(MockLLM([]))
    with pytest.raises(MediaLimitError) as caught:
        await agent.run(**{"user_input": "Go."} | make_arguments())
    assert caught.value.scope == scope and await agent.store.list_runs() == []


async def test_oversized_tool_result_fails_only_its_call():
    model = MockLLM([ToolCall("dump"), "Done."])
    await Agent(model, tools=[tool(name="dump")(lambda: "x" * 11_000_000)]).run("Go.")
    [(success, text)] = get_tool_results(model.requests[-1])
    assert not success and "the limit is 8,388,608" in text


@pytest.mark.parametrize("method", ["run", "create_run"])
async def test_empty_run_id_is_rejected(method):
    with pytest.raises(ValueError, match="run_id must be"):
        await getattr(Agent(MockLLM([])), method)("Go.", run_id="")
