"""`success` means a complete answer to the complete input."""

import pydantic
import pytest

from foveate import (
    Agent,
    ChatMessage,
    Compaction,
    MediaNotSeenError,
    MockLLM,
    OutputError,
    ProviderError,
    ToolCall,
    Usage,
    look,
)
from foveate.llm import Delta, Refusal, Reply
from tests.support.fixtures import get_text, get_tool_results, make_call, make_image

SENTENCE = "The supplier shall deliver every ordered item, in good condition, within ten days. "


class Total(pydantic.BaseModel):
    total: int


def make_long_history(turn_count=6):
    return [
        make_message(f"Turn {number}. " + SENTENCE * 8)
        for number in range(turn_count)
        for make_message in (ChatMessage.user, ChatMessage.assistant)
    ]


@pytest.mark.parametrize("output_type", [None, Total])
@pytest.mark.parametrize("stop_reason", ["max_tokens", "refusal", "content_filter", "other"])
async def test_unfinished_reply_ends_the_run_as_incomplete(stop_reason, output_type):
    model = MockLLM([Reply(("The total is 1,2",), stop_reason), '{"total": 1200}'])
    agent = Agent(model, output_type=output_type)
    result = await agent.run("Sum it.")
    assert (result.status, result.stop_reason) == ("incomplete", stop_reason)
    assert (result.answer, result.output) == ("The total is 1,2", None)
    assert stop_reason in result.error
    expected_code = "truncated" if stop_reason in ("max_tokens", "other") else "declined"
    assert [notice.code for notice in result.notices] == [expected_code]
    assert (await agent.run("Go on.", runs=result.runs)).status == "success"


async def ask_twice(run):
    await run.ask_model()
    await run.ask_model()


@pytest.mark.parametrize(
    ("options", "last_stop_reason", "status", "codes"),
    [
        ({"loop": ask_twice}, "pause_turn", "incomplete", ["truncated"]),
        ({"loop": ask_twice}, "end_turn", "success", []),
        ({"max_iterations": 2}, "pause_turn", "max_iterations", []),
    ],
)
async def test_turn_that_stays_paused_is_reported(options, last_stop_reason, status, codes):
    model = MockLLM([Reply(("Searching.",), "pause_turn"), Reply(("More.",), last_stop_reason)])
    result = await Agent(model, **options).run("Find it.")
    assert (result.status, [notice.code for notice in result.notices]) == (status, codes)


async def test_incomplete_sub_agent_is_a_failed_call():
    child = Agent(MockLLM([Reply(("The total is 1,2",), "max_tokens")]), name="child")
    model = MockLLM([make_call("child", task="Sum it."), "Done."])
    await Agent(model, tools=[child.as_tool()]).run("Go.")
    [(success, text)] = get_tool_results(model.requests[-1])
    assert not success and "incomplete" in text and "partial answer was: The total is 1,2" in text


async def test_truncated_summary_is_written_again_with_minimal_reasoning():
    writer = MockLLM([Reply(("They agreed to",), "max_tokens"), *["They agreed on ten days."] * 9])
    model = MockLLM(["Done."])
    agent = Agent(model, compaction=Compaction(1500, writer))
    await agent.run("Go.", history=make_long_history())
    assert "They agreed on ten days." in get_text(model.requests[0])
    assert all(r.minimal_reasoning and r.max_tokens > 4000 for r in writer.requests)


@pytest.mark.parametrize("context_window", [None, 1500])
async def test_truncated_summary_is_never_stored(context_window):
    writer = MockLLM(lambda request: Reply(("They agreed to",), "max_tokens"))
    model = MockLLM(["Done."], context_window=context_window)
    agent = Agent(model, compaction=Compaction(1500, writer))
    result = await agent.run("Go.", history=make_long_history())
    sent = get_text(model.requests[0])
    assert "They agreed to" not in sent and [n.code for n in result.notices] == ["unsummarised"]
    assert ("Turn 0." in sent) == (context_window is None)


async def test_summary_models_window_does_not_become_the_main_models():
    def summarise(request):
        if len(get_text(request)) > 4000:
            return ProviderError(
                "Too long.", status_code=400, refusal=Refusal("context_window", 1000)
            )
        return "Ten days."

    model = MockLLM(lambda request: "Done.", context_window=200_000)
    agent = Agent(model, compaction=Compaction(4000, MockLLM(summarise, model="small")))
    result = await agent.run("Go.", history=make_long_history(14))
    events = await agent.store.read_events(result.run_id)
    assert {event.entry.profile for event in events if event.type == "learned"} == {"mock:small"}
    assert "Ten days." in get_text(model.requests[0])


async def test_limit_stated_in_one_tenants_run_does_not_apply_to_another_tenant():
    rejection = ProviderError("No.", status_code=400, refusal=Refusal("modality", modality="image"))
    model = MockLLM([rejection, "Done."])
    agent = Agent(model)
    with pytest.raises(ValueError, match="image"):
        await agent.run(make_image(), tenant_id="first")
    assert (await agent.run(make_image(), tenant_id="second")).answer == "Done."
    assert model.requests[-1].turns[0].media


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-6", "openai:gpt-4.1"])
@pytest.mark.parametrize("setting", ["prompt", "tool", "second turn"])
async def test_discarded_image_is_detected_beside_other_input(model, setting, vendor):
    server = vendor()
    options = {"prompt": {"prompt": SENTENCE * 7}, "tool": {"tools": [look]}}.get(setting, {})
    async with Agent(model, **options) as agent:
        runs = (await agent.run(SENTENCE * 200)).runs if setting == "second turn" else []
        message = ["What is this?", make_image(size=(1280, 800))]
        assert (await agent.run(message, runs=runs)).status == "success"
        server.limits.drops_images = True
        message[1] = make_image(1, size=(1280, 800))
        runs = (await agent.run(SENTENCE * 200)).runs if setting == "second turn" else []
        with pytest.raises(MediaNotSeenError):
            await agent.run(message, runs=runs)


def make_truncating_model():
    def answer(request):
        return Reply(("Done.",), usage=Usage(min(4096, len(get_text(request)) // 4 + 9), 2))

    return MockLLM(answer)


async def test_input_that_the_server_truncates_raises():
    model = make_truncating_model()
    agent = Agent(model)
    with pytest.raises(ProviderError, match="truncated it") as caught:
        await agent.run(SENTENCE * 3000)
    assert model.calls_made == 1
    follow_up = await agent.run("Be brief.", runs=[caught.value.run_id])
    assert follow_up.status == "success" and len(get_text(model.requests[-1])) < 4 * 4096


async def test_history_that_the_server_truncates_is_summarised_for_its_window():
    model = make_truncating_model()
    result = await Agent(model).run("Go.", history=make_long_history(40))
    assert (result.status, [n.code for n in result.notices]) == ("success", ["compacted"])
    assert all(len(get_text(request)) < 4 * 4096 for request in model.requests[1:])


async def test_rejection_in_mid_stream_emits_retry():
    class RejectingOnce(MockLLM):
        async def stream(self, request):
            if len(request.turns[-1].media) > 1:
                yield Delta("text_delta", "Discarded")
                raise ProviderError("Too many.", refusal=Refusal("image_count", 1))
            async for event in super().stream(request):
                yield event

    def capture():
        return [make_image(1), make_image(2)]

    text = ""
    stream = Agent(RejectingOnce([ToolCall("capture"), "Kept"]), tools=[capture]).stream("Go.")
    async for event in stream:
        text = "" if event.type == "retry" else text + event.text * (event.type == "text_delta")
    assert text == stream.result.answer == "Kept"


async def test_say_does_not_consume_structured_output_corrections():
    async def ask_three_times(run):
        for _ in range(3):
            await run.say("Again.")
            while not run.answered:
                await run.ask_model()

    script = ["not JSON", "not JSON", '{"total": 1}'] * 3
    result = await Agent(MockLLM(script), output_type=Total, loop=ask_three_times).run("Go.")
    assert result.output == Total(total=1)
    with pytest.raises(OutputError):
        await Agent(MockLLM(["not JSON"] * 3), output_type=Total).run("Go.")
