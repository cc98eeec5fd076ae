"""The `before_tool`, `tool_result_transform`, `before_model`, `loop` and ingest hooks."""

import pytest
from msgspec.structs import replace

from foveate import (
    Agent,
    ChatMessage,
    Image,
    MediaPolicy,
    MockLLM,
    RunStateError,
    ToolDecision,
    ToolOutput,
    tool,
)
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
    make_screenshot_tool,
)


@pytest.mark.parametrize(
    ("make_decision", "expected_success", "expected_text"),
    [
        (lambda: None, True, "Captured."),
        (ToolDecision.allow, True, "Captured."),
        (lambda: ToolDecision.deny("Not now."), False, "Not now."),
        (lambda: ToolDecision.substitute({"cached": 1}), True, '{"cached":1}'),
        (lambda: 1 / 0, False, "denied"),
        (lambda: "yes", False, "denied"),
    ],
)
async def test_before_tool_decision_determines_the_tool_result(
    make_decision, expected_success, expected_text
):
    llm = MockLLM([make_call("shoot", n=1), "done"])
    agent = Agent(llm, tools=[make_screenshot_tool()], before_tool=lambda context: make_decision())
    await agent.run("Go.")
    [(success, text)] = get_tool_results(llm.requests[1])
    assert success == expected_success
    assert expected_text in text
    assert bool(get_media(llm.requests[1])) == (expected_text == "Captured.")


async def test_before_tool_receives_attachments_and_runs_once_across_a_pause():
    received_parts = []

    def send(image: Image):
        return "sent"

    async def require_review(context):
        received_parts.append(context.parts)
        context.params.clear()
        return ToolDecision.require_approval("The image is sent to a third party.")

    llm = MockLLM([lambda request: make_call("send", image=get_media(request)[0].id), "done"])
    agent = Agent(llm, tools=[send], before_tool=require_review)
    paused = await agent.run(make_image())
    await agent.submit_approval(paused.run_id, True)
    assert received_parts == [paused.messages[0].media]
    assert get_tool_results(llm.requests[1]) == [(True, "sent")]


async def test_before_tool_cannot_override_a_declared_approval():
    pay = tool(approval=True, name="pay")(lambda: "paid")
    agent = Agent(
        MockLLM([make_call("pay")]), tools=[pay], before_tool=lambda c: ToolDecision.allow()
    )
    assert (await agent.run("Go.")).status == "waiting_approval"


async def test_transform_replaces_the_result_before_it_is_stored():
    def transform_result(context):
        if context.params["n"] == 2:
            raise ValueError("No.")
        return ToolOutput("Swapped.", parts=[make_image(9)])

    llm = MockLLM([[make_call("shoot", n=1), make_call("shoot", n=2)], "done"])
    result = await Agent(
        llm, tools=[make_screenshot_tool()], tool_result_transform=transform_result
    ).run("Go.")
    assert [success for success, _ in get_tool_results(llm.requests[1])] == [True, False]
    assert [part.data for part in get_media(llm.requests[1])] == [make_png(9)]
    assert "Captured" not in repr(result.messages)


async def test_before_model_edits_one_request_and_not_the_journal():
    def append_reminder(messages):
        return [*messages, ChatMessage.user(f"Reminder {len(messages)}.")]

    llm = MockLLM([make_call("shoot", n=1), "done"])
    result = await Agent(llm, tools=[make_screenshot_tool()], before_model=append_reminder).run(
        ["Go.", make_image()]
    )
    assert get_text(llm.requests[1]).count("Reminder") == 1
    assert get_text(llm.requests[1]).endswith("Reminder 3.")
    assert len(get_media(llm.requests[1])) == 2
    assert "Reminder" not in repr(result.messages)


async def test_before_model_receives_a_context_only_if_it_requires_one():
    received = []

    async def record_context(messages, context):
        received.append((context.deps, context.metadata, context.tenant_id))

    agent = Agent(MockLLM(["one", "two"]), before_model=record_context)
    await agent.with_options(deps=7).run("Go.", metadata={"user": 1}, tenant_id="t")
    await agent.with_options(before_model=lambda _, value=3: received.append(value)).run("Go.")
    assert received == [(7, {"user": 1}, "t"), 3]


async def test_before_model_cannot_remove_an_attachment():
    def keep_text_only(messages):
        return [replace(message, parts=(message.text,)) for message in messages]

    with pytest.raises(TypeError):
        await Agent(llm := MockLLM(["unused"]), before_model=keep_text_only).run(
            ["Go.", make_image()]
        )
    assert llm.calls_made == 0


async def test_custom_loop_is_journalled_and_restarts_after_a_pause():
    async def write_then_check(run):
        while not (run.answered and any(m.text == "Check it." for m in run.messages)):
            await run.call_tools()
            if run.answered:
                await run.say("Check it.")
            await run.ask_model()

    ask = tool(target="human", name="ask")(lambda: None)
    agent = Agent(
        MockLLM(["first version", make_call("ask"), "final"]), tools=[ask], loop=write_then_check
    )
    paused = await agent.run("Write.")
    result = await agent.submit_input(paused.run_id, "Fine.")
    assert [m.text for m in result.messages] == [
        "Write.",
        "first version",
        "Check it.",
        "",
        "Fine.",
        "final",
    ]


async def test_custom_loop_cannot_suppress_a_limit_or_skip_open_calls():
    async def ignore_errors(run):
        while True:
            try:
                await run.ask_model()
            except Exception:
                continue

    agent = Agent(llm := MockLLM(lambda request: "more"), loop=ignore_errors, max_iterations=3)
    assert ((await agent.run("Go.")).status, llm.calls_made) == ("max_iterations", 3)

    async def skip_tool_calls(run):
        await run.ask_model()
        await run.ask_model()

    with pytest.raises(RunStateError):
        await Agent(
            MockLLM([make_call("shoot", n=1)]), tools=[make_screenshot_tool()], loop=skip_tool_calls
        ).run("Go.")


async def test_ingest_hook_replaces_bytes_before_they_are_stored():
    origins = []

    def replace_user_file(request):
        origins.append((request.origin, request.tool_name))
        return make_png(7) if request.origin == "user" else None

    llm = MockLLM([make_call("shoot", n=1), "done"])
    policy = MediaPolicy(ingest_hook=replace_user_file, ingest_hook_version="v1")
    agent = Agent(llm, tools=[make_screenshot_tool()], media=policy)
    result = await agent.run(Image.from_bytes(b"a custom format"))
    assert origins == [("user", None), ("tool", "shoot")]
    assert await agent.blobs.read(result.messages[0].media[0]) == make_png(7)
    assert (await agent.store.read_events(result.run_id))[0].entry.hook_version == "v1"
