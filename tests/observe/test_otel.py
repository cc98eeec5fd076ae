"""Checks the spans that the OpenTelemetry SDK exports."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from foveate import (
    Agent,
    Image,
    MockLLM,
    OpenTelemetryNotifier,
    ProviderError,
    ToolCall,
    estimate_image_tokens,
    tool,
)
from foveate.core import entries
from foveate.core.notices import Notice, NoticeCode
from foveate.core.usage import Usage
from foveate.llm import AnthropicProvider, FallbackProvider
from tests.guardrails.helpers import GREEN_PNG, RedPixelGuardrail, make_square
from tests.observe.tracing import SpanRecorder
from tests.support.fake_server import FakeServer, ScriptedReply


@pytest.fixture
def tracing():
    return SpanRecorder()


def take_screenshot(page: str):
    return ["private result", Image.from_bytes(make_square("red"))]


def get_span_tree(spans):
    names = {span.context.span_id: span.name for span in spans}
    return [(span.name, span.parent and names[span.parent.span_id]) for span in spans]


async def test_run_produces_a_span_tree_in_the_genai_conventions(tracing):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

    with FakeServer(
        [ScriptedReply(calls=[("take_screenshot", {"page": "private page"})]), "private answer"]
    ) as server:
        async with Agent(
            AnthropicProvider("claude-sonnet-4-6", api_key="k", base_url=server.url),
            name="reader",
            tools=[take_screenshot],
            guardrails=[RedPixelGuardrail()],
            notifiers=[OpenTelemetryNotifier(tracing.tracer)],
        ) as agent:
            with tracing.tracer.start_as_current_span("request"):
                result = await agent.run(["private question", Image.from_bytes(GREEN_PNG)])
    assert get_span_tree(tracing.spans) == [
        ("chat claude-sonnet-4-6", "invoke_agent reader"),
        ("execute_tool take_screenshot", "invoke_agent reader"),
        ("chat claude-sonnet-4-6", "invoke_agent reader"),
        ("invoke_agent reader", "request"),
        ("request", None),
    ]
    chat, call, _, run, _ = tracing.spans
    [ref] = result.messages[0].media
    estimate = estimate_image_tokens(ref, provider_family="anthropic", model="claude-sonnet-4-6")
    assert dict(chat.attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "anthropic"),
        ("gen_ai.usage.input_tokens", server.requests[0].input_tokens),
        ("gen_ai.response.finish_reasons", ("tool_call",)),
        ("foveate.images.count", 1),
        ("foveate.images.estimated_tokens", estimate),
    }
    assert call.attributes["foveate.attachments.count"] == 1
    assert run.attributes["gen_ai.usage.output_tokens"] == result.usage.output_tokens
    assert {"foveate.verdict", "foveate.shown"} <= {event.name for event in run.events}
    used_keys = {
        name for span in tracing.spans for name in span.attributes if name.startswith("gen_ai")
    }
    assert used_keys <= {name for name in vars(conventions).values() if isinstance(name, str)}
    assert "private" not in tracing.text
    for span in (chat, call):
        assert run.start_time <= span.start_time <= span.end_time <= run.end_time


@pytest.mark.parametrize(
    ("vendor", "expected"),
    [
        ("bedrock", "AWS_BEDROCK"),
        ("azure", "AZURE_AI_OPENAI"),
        ("google", "GCP_GEMINI"),
        ("vertex", "GCP_VERTEX_AI"),
        ("mistral", "MISTRAL_AI"),
        ("x-ai", "X_AI"),
        ("groq", "GROQ"),
    ],
)
async def test_provider_name_and_reasoning_tokens_follow_the_conventions(tracing, vendor, expected):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

    events, notifier = [], OpenTelemetryNotifier(tracing.tracer)
    await Agent(MockLLM(["ok"]), notifiers=[events.append]).run("Go.")
    for event in events:
        if isinstance(entry := event.entry, entries.RequestSummary):
            entry = replace(entry, vendor=vendor)
        elif isinstance(entry, entries.ModelReplied):
            usage = Usage(output_tokens=9, reasoning_tokens=7)
            entry = replace(entry, usage_record=replace(entry.usage_record, usage=usage))
        notifier(replace(event, entry=entry))
    assert len(tracing.spans) == 2
    for span in tracing.spans:
        name = span.attributes[conventions.GEN_AI_PROVIDER_NAME]
        assert name == conventions.GenAiProviderNameValues[expected].value
        assert span.attributes[conventions.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS] == 7


async def test_span_event_names_and_attribute_keys_are_stable(tracing):
    events = []
    result = await Agent(MockLLM(["ok"]), notifiers=[events.append]).run(
        Image.from_bytes(GREEN_PNG)
    )
    ref = result.messages[0].media[0]
    cases = [
        (
            entries.AttachmentResolved("p", "m:0", ref, reason="dropped"),
            "foveate.shown",
            {"media_id": ref.id, "reason": "dropped"},
        ),
        (
            entries.NoticeAdded(Notice(NoticeCode.SCALED, "private", ref.id)),
            "foveate.notice",
            {"media_id": ref.id, "code": "scaled"},
        ),
        (entries.ContentRejected("p", "abc", "private"), "foveate.rejected", {"subject": "abc"}),
        (entries.ProfileOverridden("p", "pdf", False), "foveate.learned", {"field": "pdf"}),
        (
            entries.ScanResult("abc", "pii@1", "warn", ("EMAIL",)),
            "foveate.verdict",
            {"subject": "abc", "guardrail": "pii@1", "action": "warn", "entities": ("EMAIL",)},
        ),
        (
            entries.ToolDecided("c1", "allow"),
            "foveate.tool_decided",
            {"call_id": "c1", "decision": "allow"},
        ),
        (entries.HistorySummarised("p", 3, "d", "private"), "foveate.summarised", {"messages": 3}),
        (None, "foveate.retry", {}),
    ]
    notifier = OpenTelemetryNotifier(tracing.tracer)
    notifier(events[0])
    for entry, _, _ in cases:
        notifier(replace(events[0], type=entry.type if entry else "retry", entry=entry))
    notifier(events[-1])
    [span] = tracing.spans
    actual = [(event.name, dict(event.attributes)) for event in span.events]
    assert actual == [(name, attributes) for _, name, attributes in cases]


async def test_messages_are_recorded_on_request_with_attachments_as_ids(tracing):
    notifier = OpenTelemetryNotifier(
        tracing.tracer, include_messages=True, include_tool_params=True
    )
    model = MockLLM([ToolCall("take_screenshot", {"page": "home"}), "Done."])
    result = await Agent(model, tools=[take_screenshot], notifiers=[notifier]).run(
        Image.from_bytes(GREEN_PNG)
    )
    _, call, chat, run = (span.attributes for span in tracing.spans)
    [[part]] = (message["parts"] for message in json.loads(run["gen_ai.input.messages"]))
    assert part["file_id"] == result.messages[0].media[0].id
    assert call["gen_ai.tool.call.arguments"] == '{"page":"home"}'
    assert call["gen_ai.tool.call.result"] == "private result"
    assert "Done." in chat["gen_ai.output.messages"]


async def test_sub_agent_span_is_a_child_of_its_tool_span(tracing):
    child = Agent(MockLLM(lambda request: "ok"), name="child").as_tool("delegate")
    model = MockLLM([[ToolCall("delegate", {"task": task}) for task in "ab"], "ok"])
    await Agent(model, tools=[child], notifiers=[OpenTelemetryNotifier(tracing.tracer)]).run("Go.")
    calls = {s.context.span_id for s in tracing.spans if s.name == "execute_tool delegate"}
    parent_ids = {s.parent.span_id for s in tracing.spans if s.name == "invoke_agent child"}
    assert len(calls) == 2 and parent_ids == calls


async def test_pause_ends_the_span_and_failure_sets_its_error_type(tracing):
    @tool(approval=True)
    def raise_error():
        raise OSError

    model = MockLLM([ToolCall("raise_error"), ProviderError("Down.")])
    agent = Agent(model, tools=[raise_error], notifiers=[OpenTelemetryNotifier(tracing.tracer)])
    paused = await agent.run("Go.")
    with pytest.raises(ProviderError):
        await agent.submit_approval(paused.run_id, True)
    assert [(s.name, s.status.is_ok, s.attributes.get("error.type")) for s in tracing.spans] == [
        ("chat mock", True, None),
        ("invoke_agent agent", True, None),
        ("execute_tool raise_error", False, "tool_error"),
        ("chat mock", False, "error"),
        ("invoke_agent agent", False, "error"),
    ]


@pytest.mark.parametrize("status", ["cancelled", "interrupted"])
async def test_stopped_run_leaves_no_open_span(tracing, status):
    async def wait_forever():
        await asyncio.Future()

    notifier = OpenTelemetryNotifier(tracing.tracer)
    stream = Agent(
        MockLLM([ToolCall("wait_forever")]), tools=[wait_forever], notifiers=[notifier]
    ).stream("Go.")
    async for event in stream:
        if event.type == "tool_started":
            await (stream.aclose() if status == "cancelled" else stream.suspend())
            break
    assert [span.name.split()[0] for span in tracing.spans] == (
        ["chat", "execute_tool", "invoke_agent"]
    )
    assert tracing.spans[-1].attributes["foveate.run.status"] == status


async def test_outage_before_a_fallback_is_not_reported_as_a_refusal(tracing):
    primary = MockLLM([ProviderError("Unavailable.", status_code=503)], model="primary")
    chain = FallbackProvider([primary, MockLLM(["Done."], model="backup")])
    await Agent(chain, notifiers=[OpenTelemetryNotifier(tracing.tracer)]).run("Go.")
    error_types = [(span.name, span.attributes.get("error.type")) for span in tracing.spans]
    assert error_types[:2] == [("chat primary", "unavailable"), ("chat backup", None)]
