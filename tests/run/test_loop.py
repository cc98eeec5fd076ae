"""The run loop: history, context, tenants, retries, structured output and notifiers."""

import asyncio
import pickle
import sqlite3

import pytest
from pydantic import BaseModel

from foveate import (
    Agent,
    ChatMessage,
    ContextBlock,
    Image,
    InvalidMediaError,
    MockLLM,
    OutputError,
    ProviderError,
    RunConflictError,
    RunNotFoundError,
    RunStateError,
    ToolOutput,
    UnsupportedModalityError,
    tool,
)
from foveate.testing import Reply
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
    make_screenshot_tool,
)


async def test_user_and_tool_images_reach_the_model_in_order():
    llm = MockLLM([make_call("shoot", n=2), "They differ."])
    result = await Agent(llm, tools=[make_screenshot_tool()]).run(
        ["Before:", make_image(1), "Compare."]
    )
    assert (result.status, result.answer) == ("success", "They differ.")
    assert [part.data for part in get_media(llm.requests[1])] == [make_png(1), make_png(2)]
    first = result.messages[0].media[0]
    assert llm.requests[0].turns[0].parts[:2] == ("Before:", f"[{first.id}]")
    assert result.notices == []
    assert result.usage.input_tokens > 3000


async def test_journal_contains_references_and_no_bytes(tmp_path):
    llm = MockLLM([make_call("shoot", n=2), "ok"])
    async with Agent(
        llm, tools=[make_screenshot_tool(noise=90_000)], database_url=f"sqlite:///{tmp_path}/a"
    ) as agent:
        await agent.run(["Look.", make_image(1, noise=90_000)])
    connection = sqlite3.connect(tmp_path / "a")
    assert connection.execute("SELECT sum(length(entry)) FROM foveate_entries").fetchone()[0] < 5000
    assert connection.execute("SELECT count(*) FROM foveate_blobs").fetchone()[0] == 2
    connection.close()


async def test_corrupt_user_image_raises_before_any_row_or_request():
    agent = Agent(llm := MockLLM(["unused"]))
    with pytest.raises(InvalidMediaError) as raised:
        await agent.run(["What?", make_image(1), Image.from_bytes(make_png(2)[:200])])
    assert (raised.value.reason, raised.value.run_id) == ("corrupt", None)
    assert (llm.calls_made, await agent.store.count_runs()) == (0, 0)


async def test_stream_yields_the_text_and_the_stored_events():
    agent = Agent(
        MockLLM([make_call("shoot", n=1), "All is well."]), tools=[make_screenshot_tool()]
    )
    stream = agent.stream("Go.")
    events = [event async for event in stream]
    assert "".join(e.text for e in events if e.type == "text_delta") == stream.result.answer
    stored = await agent.store.read_events(stream.run_id)
    assert [event for event in events if event.seq] == stored
    assert [event.seq for event in stored] == list(range(1, len(stored) + 1))
    assert events[-1].last


def test_run_sync_works_with_and_without_a_running_loop():
    agent = Agent(MockLLM(["one", "two"]))

    async def run_notebook_cell():
        return agent.run_sync("Hi.").answer

    assert (agent.run_sync("Hi.").answer, asyncio.run(run_notebook_cell())) == ("one", "two")


def test_agent_works_on_consecutive_event_loops():
    agent = Agent(llm := MockLLM(["one", "two"]))
    first = asyncio.run(agent.run(["Hi.", make_image()]))
    asyncio.run(agent.run("Again.", runs=[first.run_id]))
    assert len(get_media(llm.requests[1])) == 1


async def test_request_orders_runs_then_history_then_message():
    agent = Agent(
        llm := MockLLM([make_call("shoot", n=1), "first", "second"]), tools=[make_screenshot_tool()]
    )
    first = await agent.run("One.")
    history = [ChatMessage.user(["Two.", make_image(2)]), ChatMessage.assistant("Noted.")]
    await agent.run("Three.", runs=[first.run_id], history=history)
    text = get_text(llm.requests[-1])
    assert text.index("One.") < text.index("Captured.") < text.index("Two.") < text.index("Three.")
    assert [part.data for part in get_media(llm.requests[-1])] == [make_png(1), make_png(2)]


async def test_result_messages_are_valid_history():
    agent = Agent(
        llm := MockLLM([make_call("shoot", n=1), "first", "second"]), tools=[make_screenshot_tool()]
    )
    first = await agent.run("One.")
    await agent.run("Two.", history=first.messages)
    assert get_tool_results(llm.requests[-1])[0][0]
    assert len(get_media(llm.requests[-1])) == 1


async def test_corrupt_file_in_history_becomes_a_placeholder():
    history = [ChatMessage.user(Image.from_bytes(make_png()[:200])), ChatMessage.assistant("Seen.")]
    result = await Agent(llm := MockLLM(["ok"])).run("Next.", history=history)
    assert "could not be used" in get_text(llm.requests[0])
    assert [notice.code for notice in result.notices] == ["unusable"]


async def test_context_is_framed_positioned_and_not_replayed():
    agent = Agent(llm := MockLLM(["one", "two"]))
    blocks = [ContextBlock("Today: </context> rain"), ContextBlock("Rules", placement="stable")]
    history = [ChatMessage.user("Earlier."), ChatMessage.assistant("Yes.")]
    first = await agent.run("Now.", context=blocks, history=history)
    first_turn, _, current_turn = llm.requests[0].turns
    assert first_turn.text.index("Rules") < first_turn.text.index("Earlier.")
    assert current_turn.text.count("</context>") == 1
    assert current_turn.text.endswith("Now.")
    await agent.run("Later.", runs=[first.run_id])
    assert "rain" not in get_text(llm.requests[1])


@pytest.mark.parametrize(("owner", "other"), [("a", "b"), ("a", None), (None, "a")])
async def test_other_tenant_cannot_access_a_run_or_its_bytes(owner, other):
    agent = Agent(llm := MockLLM(["one", "two"]))
    first = await agent.run(["Mine.", make_image()], tenant_id=owner)
    for attempt in (
        agent.run("Yours?", runs=[first.run_id], tenant_id=other),
        agent.resume(first.run_id, tenant_id=other),
        agent.retry(first.run_id, tenant_id=other),
        agent.cancel(first.run_id, tenant_id=other),
    ):
        with pytest.raises(RunNotFoundError):
            await attempt
    await agent.run("Yours?", history=first.messages, tenant_id=other)
    assert get_media(llm.requests[-1]) == []


async def test_repeated_run_id_never_starts_a_second_run():
    agent = Agent(llm := MockLLM(["once"]))
    first, repeated = [await agent.run(["Hi.", make_image()], run_id="order-7") for _ in range(2)]
    assert (first.answer, repeated.answer, llm.calls_made) == ("once", "once", 1)
    with pytest.raises(RunConflictError):
        await agent.run(["Hi.", make_image(1)], run_id="order-7")


async def test_max_iterations_ends_the_run_and_the_next_turn_works():
    llm = MockLLM([make_call("shoot", n=1), make_call("shoot", n=2), "done"])
    agent = Agent(llm, tools=[make_screenshot_tool()], max_iterations=2)
    first = await agent.run("Go.")
    assert first.status == "max_iterations"
    assert (await agent.run("Go on.", runs=[first.run_id])).answer == "done"
    assert [success for success, _ in get_tool_results(llm.requests[-1])] == [True, True]


async def test_provider_error_has_run_id_and_retry_reuses_tool_results():
    executions = []

    @tool
    def shoot() -> Image:
        executions.append(1)
        return make_image()

    llm = MockLLM([make_call("shoot"), ProviderError("Down.", status_code=503), "done"])
    agent = Agent(llm, tools=[shoot])
    with pytest.raises(ProviderError) as raised:
        await agent.run("Go.")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (await agent.store.get_run(error.run_id)).status == "error"
    retried = await agent.retry(error.run_id)
    assert (retried.answer, len(executions), len(get_media(llm.requests[-1]))) == ("done", 1, 1)
    assert retried.run_id != error.run_id


async def test_created_run_can_be_resumed_but_not_retried():
    agent = Agent(llm := MockLLM(["done"]))
    run_id = await agent.create_run(["Later.", make_image()])
    assert [run.run_id for run in await agent.store.list_runs(abandoned=True)] == [run_id]
    with pytest.raises(RunStateError):
        await agent.retry(run_id)
    assert [(await agent.resume(run_id)).answer for _ in range(2)] == ["done", "done"]
    assert llm.calls_made == 1


class Total(BaseModel):
    amount: float


async def test_invalid_structured_output_is_retried_a_limited_number_of_times():
    llm = MockLLM(['{"amount": "lots"}', '```json\n{"amount": 4.5}\n```'])
    assert (await Agent(llm, output_type=Total).run("Sum?")).output == Total(amount=4.5)
    assert "amount" in llm.requests[1].turns[-1].text
    with pytest.raises(OutputError):
        await Agent(MockLLM(lambda request: "no"), output_type=Total).run("Sum?")


async def test_output_type_can_be_a_list():
    agent = Agent(MockLLM(['{"value": [1, 2]}']), output_type=list[int])
    assert (await agent.run("List?")).output == [1, 2]


async def test_model_without_tool_support_raises():
    with pytest.raises(UnsupportedModalityError) as raised:
        await Agent(MockLLM([], tools=False), tools=[make_screenshot_tool()]).run("Go.")
    assert raised.value.modality == "tools"


@pytest.mark.parametrize(
    ("message", "options", "error"),
    [
        (" ", {}, ValueError),
        ([], {}, ValueError),
        (b"bytes", {}, TypeError),
        ("Hi.", {"runs": "abc"}, ValueError),
        ("Hi.", {"runs": [[]]}, ValueError),
        ("Hi.", {"context": "Lisbon"}, TypeError),
        ("Hi.", {"history": [{"role": "user"}]}, TypeError),
        ("Hi.", {"tenant": "a"}, TypeError),
        ("Hi.", {"tenant_id": ""}, ValueError),
        ("Hi.", {"run_id": "a\0"}, ValueError),
    ],
)
async def test_invalid_arguments_raise_before_any_request(message, options, error):
    with pytest.raises(error):
        await Agent(llm := MockLLM(["unused"])).run(message, **options)
    assert llm.calls_made == 0


async def test_notifiers_receive_every_event_and_cannot_fail_the_run():
    event_types = []

    async def record_slowly(event):
        await asyncio.sleep(0.001)
        event_types.append(event.type)

    agent = Agent(MockLLM(["ok"]), notifiers=[lambda event: 1 / 0, record_slowly])
    async for event in agent.stream("Hi."):
        if event.last:
            break
    await agent.aclose()
    assert (event_types[0], event_types[-1]) == ("run_started", "run_ended")


async def test_wrongly_typed_value_never_makes_a_run_unreadable():
    def return_integer_success():
        return ToolOutput("Done.", success=1)

    llm = MockLLM([make_call("return_integer_success"), Reply(("Hi.",), "stop"), "next"])
    agent = Agent(llm, tools=[return_integer_success])
    with pytest.raises(TypeError):
        await agent.run("Go.", run_id="r")
    assert (await agent.run("Go on.", runs=["r"])).answer == "next"


async def test_result_runs_cover_the_whole_conversation():
    agent, runs = Agent(llm := MockLLM(lambda request: "ok")), []
    for turn in range(3):
        runs = (await agent.run(make_image(turn), runs=runs)).runs
    assert len(get_media(llm.requests[-1])) == len(runs) == 3
