import asyncio

from foveate import Agent, MockLLM, ToolCall, ToolDecision, tool


def make_typist(typed, **options):
    @tool(sequential=True, **options)
    async def type_text(text: str) -> str:
        if text == "fail":
            raise ValueError("no focus")
        for character in text:
            typed.append(character)
            await asyncio.sleep(0)
        return "typed"

    return type_text


def make_model(*texts):
    return MockLLM([[ToolCall("type_text", {"text": text}) for text in texts], "Done."])


def list_results(result):
    return [(m.success, m.text) for m in result.messages if m.role == "tool"]


async def test_calls_execute_in_order():
    typed = []
    await Agent(make_model("abc", "def", "ghi"), tools=[make_typist(typed)]).run("Type.")
    assert "".join(typed) == "abcdefghi"


async def test_calls_after_a_failure_are_not_executed():
    typed = []
    result = await Agent(make_model("a", "fail", "b"), tools=[make_typist(typed)]).run("Type.")
    assert typed == ["a"]
    assert list_results(result)[2] == (False, "Not executed: an earlier call in this turn failed.")


async def test_other_tools_execute_concurrently_with_a_sequence():
    event = asyncio.Event()

    @tool(sequential=True)
    async def wait_for_event() -> None:
        await event.wait()

    @tool
    async def set_event() -> None:
        event.set()

    model = MockLLM([[ToolCall("wait_for_event"), ToolCall("set_event")], "Done."])
    result = await Agent(model, tools=[wait_for_event, set_event]).run("Go.")
    assert [success for success, _ in list_results(result)] == [True, True]


async def test_a_call_that_awaits_approval_blocks_later_calls():
    typed = []

    def decide(context):
        return ToolDecision.require_approval() if context.params["text"] == "b" else None

    agent = Agent(make_model("a", "b", "c"), tools=[make_typist(typed)], before_tool=decide)
    paused = await agent.run("Type.")
    assert typed == ["a"]
    await agent.submit_approval(paused.run_id, approved=True)
    assert typed == ["a", "b", "c"]


async def test_consecutive_approvals_share_a_pause():
    typed = []
    agent = Agent(make_model("a", "b"), tools=[make_typist(typed, approval=True)])
    paused = await agent.run("Type.")
    assert len(paused.pending) == 2
    await agent.submit_approval(paused.run_id, approved=True)
    assert typed == ["a", "b"]
