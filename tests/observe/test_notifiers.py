import asyncio
import io

from rich.console import Console

from foveate import (
    PII,
    Agent,
    ConsoleNotifier,
    DropPolicy,
    Image,
    MediaPolicy,
    MockLLM,
    ToolCall,
    tool,
)
from foveate.llm import AnthropicProvider, Reply
from tests.guardrails.helpers import GREEN_PNG, RedPixelGuardrail, make_square
from tests.support.fake_server import FakeServer, ScriptedReply


async def test_notifiers_receive_every_stream_event_and_cannot_fail_the_run(caplog):
    sync_events, async_events = [], []

    async def record_async(event):
        await asyncio.sleep(0)
        async_events.append(event)

    def raise_error(event):
        raise ValueError("private words")

    stream = Agent(
        MockLLM(["a b"]), notifiers=[raise_error, sync_events.append, record_async]
    ).stream("Go.")
    assert [event async for event in stream] == sync_events == async_events
    assert stream.result.answer == "a b" and sync_events[-1].last
    assert "A notifier raised ValueError" in caplog.text and "private" not in caplog.text


async def test_drops_rejections_scan_results_and_purges_are_stored_events():
    screenshots = [make_square(colour) for colour in ("blue", "red", "white", "black", "grey")]

    def take_screenshot():
        return Image.from_bytes(screenshots.pop(0))

    def is_white(part):
        return part.open().getpixel((0, 0)) == (255, 255, 255)

    def choose_reply(request):
        return (
            ScriptedReply(calls=[("take_screenshot", {})])
            if screenshots and request.tools
            else "ok"
        )

    events = []
    with FakeServer(choose_reply, rejects=is_white) as server:
        async with Agent(
            AnthropicProvider("claude-sonnet-4-6", api_key="k", base_url=server.url),
            tools=[take_screenshot],
            guardrails=[RedPixelGuardrail()],
            media=MediaPolicy(drop=DropPolicy(keep_recent=1, interval=1)),
            notifiers=[events.append],
        ) as agent:
            first = await agent.run(Image.from_bytes(GREEN_PNG))
            await agent.blobs.purge(first.messages[0].media[0].sha256)
            await agent.run("Again.", runs=[first.run_id])
    stored = [event for event in events if event.seq is not None]
    reasons = {event.entry.reason for event in stored if event.type == "shown"}
    assert reasons == {None, "dropped", "rejected", "guardrail", "purged"}
    assert {"verdict", "rejected"} < {event.type for event in stored}
    assert "iVBOR" not in repr(events) and "PNG\\r" not in repr(events)


async def test_console_notifier_prints_one_sanitized_line_per_event():
    @tool(approval=True)
    def fetch(url: str) -> str:
        return "[bold]Hi[/bold]\x1b[2J\n12345678 ended   success" + "x" * 5000

    console = Console(file=(output := io.StringIO()), force_terminal=False)
    agent = Agent(
        MockLLM([ToolCall("fetch", {"url": "a"}), "Done."]),
        tools=[fetch],
        guardrails=[PII("warn")],
        notifiers=[ConsoleNotifier(console)],
    )
    paused = await agent.run(["For jane@example.com", Image.from_bytes(GREEN_PNG)])
    await agent.submit_approval(paused.run_id, True)
    lines = output.getvalue().splitlines()
    assert [line.split()[1] for line in lines] == [
        *("run", "warn", "notice", "request", "call", "paused"),
        *("run", "result", "request", "reply", "ended"),
    ]
    assert all(line.startswith(paused.run_id[-8:]) and len(line) < 220 for line in lines)
    assert paused.messages[0].media[0].id in lines[0]
    assert "[bold]Hi" in lines[7] and "\x1b" not in lines[7]


async def test_console_notifier_prints_the_cause_of_an_incomplete_answer():
    console = Console(file=(output := io.StringIO()), force_terminal=False)
    model = MockLLM([Reply(("The total is 1,2",), "max_tokens")])
    await Agent(model, notifiers=[ConsoleNotifier(console)]).run("Sum it.")
    assert [line.split(maxsplit=2)[1:] for line in output.getvalue().splitlines()[-3:]] == [
        ["reply", "The total is 1,2"],
        ["notice", "The answer was truncated at max_tokens."],
        ["ended", "incomplete: The answer is incomplete: the stop reason is max_tokens."],
    ]
