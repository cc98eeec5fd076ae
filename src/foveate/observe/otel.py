"""A notifier that creates OpenTelemetry spans following the GenAI semantic conventions.

Dashboards query span event names and attribute keys, so each one is a string literal here and is
never derived from a Python name.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from foveate.core import entries
from foveate.core.attachments import MediaRef
from foveate.core.events import RunEvent
from foveate.core.messages import Message, ToolCall, make_child_run_id
from foveate.core.optional_imports import require_extra
from foveate.core.usage import Usage

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

# The vendors whose name differs from the conventions' value of `gen_ai.provider.name`.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "x-ai": "x_ai",
}
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_call",
}


@dataclass(slots=True)
class _RunTrace:
    """The open spans of one run, and the data that is added to them later."""

    span: "Span"
    chat_span: "Span | None" = None
    chat_profile_key: str = ""
    tool_spans: dict[str, "Span"] = field(default_factory=dict)
    calls: dict[str, ToolCall] = field(default_factory=dict)
    usage: Usage | None = None


class OpenTelemetryNotifier:
    """A notifier that traces runs.

    One `invoke_agent` span lasts from each start or resume to the next pause or end. It contains a
    `chat` span for each model request and an `execute_tool` span for each tool call.

    Args:
        tracer: Creates the spans. Defaults to a tracer from the global tracer provider.
        include_messages: Record the input, replies and tool results, as text and attachment ids.
        include_tool_params: Record the arguments of each tool call.

    Raises:
        MissingExtraError: The `otel` extra is not installed.
    """

    def __init__(
        self,
        tracer: "Tracer | None" = None,
        *,
        include_messages: bool = False,
        include_tool_params: bool = False,
    ) -> None:
        with require_extra("otel", "OpenTelemetryNotifier"):
            from opentelemetry import trace
        self._trace = trace
        self._tracer = tracer or trace.get_tracer("foveate")
        self._include_messages = include_messages
        self._include_tool_params = include_tool_params
        self._runs: dict[tuple[str | None, str], _RunTrace] = {}

    def __call__(self, event: RunEvent) -> None:
        """Start, update or end the spans that `event` affects."""
        key, time_ns = (event.tenant_id, event.run_id), int(event.at * 1e9)
        if isinstance(event.entry, entries.RunStarted | entries.RunResumed):
            self._end_run(key, time_ns, "interrupted")
            self._runs[key] = self._start_run(event, event.entry, time_ns)
        elif event.last:
            ended = (
                event.entry
                if isinstance(event.entry, entries.RunPaused | entries.RunEnded)
                else None
            )
            self._end_run(key, time_ns, ended.status.value if ended else "interrupted")
        elif run := self._runs.get(key):
            self._record_event(run, event, time_ns)

    def _start_run(
        self, event: RunEvent, entry: entries.RunStarted | entries.RunResumed, time_ns: int
    ) -> _RunTrace:
        parent_span, parent_id = None, entry.parent_run_id or ""
        if parent := self._runs.get((event.tenant_id, parent_id)):
            calling_spans = (
                span
                for call_id, span in parent.tool_spans.items()
                if make_child_run_id(parent_id, call_id) == event.run_id
            )
            parent_span = next(calling_spans, parent.span)
        attributes = {"gen_ai.agent.name": entry.agent, "foveate.run.id": event.run_id}
        span = self._start_span("invoke_agent", entry.agent, parent_span, time_ns, attributes)
        if self._include_messages and isinstance(entry, entries.RunStarted):
            span.set_attribute(
                "gen_ai.input.messages", _encode_json([self._serialize_message(entry.input)])
            )
        return _RunTrace(span)

    def _record_event(self, run: _RunTrace, event: RunEvent, time_ns: int) -> None:
        match entry := event.entry:
            case entries.RequestSummary():
                if run.chat_span:
                    # A rejected request is rebuilt for the same model, and a fallback changes it.
                    is_fallback = entry.profile != run.chat_profile_key
                    error_type = "unavailable" if is_fallback else "refused"
                    self._end_span(run.chat_span, time_ns, error_type)
                run.chat_profile_key = entry.profile
                provider = {"gen_ai.provider.name": _PROVIDER_NAMES.get(entry.vendor, entry.vendor)}
                model = provider | {"gen_ai.request.model": entry.model}
                run.span.set_attributes(model)
                sizes = {
                    "foveate.attachments.count": entry.attachments,
                    "foveate.attachments.bytes": entry.media_bytes,
                    "foveate.images.count": entry.images,
                    "foveate.images.estimated_tokens": entry.estimated_image_tokens,
                    "foveate.estimated_tokens": entry.estimated_tokens,
                }
                run.chat_span = self._start_span(
                    "chat", entry.model, run.span, time_ns, model | sizes
                )
            case entries.ModelReplied():
                self._record_reply(run, entry, time_ns)
            case entries.ToolStarted():
                self._get_or_start_tool_span(run, entry.call_id, entry.name, time_ns)
            case entries.ToolFinished(message=message):
                span = self._get_or_start_tool_span(run, message.call_id, message.name, time_ns)
                span.set_attribute("foveate.attachments.count", len(message.media))
                if self._include_messages:
                    span.set_attribute("gen_ai.tool.call.result", message.text)
                self._end_span(span, time_ns, None if message.success else "tool_error")
                del run.tool_spans[message.call_id]
            case None if event.type == "retry":
                (run.chat_span or run.span).add_event("foveate.retry", {}, time_ns)
            case _ if span_event := _build_span_event(event):
                name, attributes = span_event
                run.span.add_event(name, _omit_none(attributes), time_ns)

    def _record_reply(self, run: _RunTrace, entry: entries.ModelReplied, time_ns: int) -> None:
        run.calls = {call.id: call for call in entry.message.calls}
        if usage := entry.usage_record.usage:
            run.usage = (run.usage or Usage()) + usage
        if chat := run.chat_span:
            reason = _FINISH_REASONS.get(entry.stop_reason, entry.stop_reason)
            chat.set_attributes(
                _build_usage_attributes(usage) | {"gen_ai.response.finish_reasons": [reason]}
            )
            if self._include_messages:
                message = self._serialize_message(entry.message) | {"finish_reason": reason}
                chat.set_attribute("gen_ai.output.messages", _encode_json([message]))
            chat.end(time_ns)
            run.chat_span = None

    def _get_or_start_tool_span(
        self, run: _RunTrace, call_id: str, name: str, time_ns: int
    ) -> "Span":
        """Return the call's span. A denied or external call has no `ToolStarted` to create it."""
        if call_id not in run.tool_spans:
            attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
            if self._include_tool_params and call_id in run.calls:
                attributes["gen_ai.tool.call.arguments"] = _encode_json(run.calls[call_id].params)
            run.tool_spans[call_id] = self._start_span(
                "execute_tool", name, run.span, time_ns, attributes
            )
        return run.tool_spans[call_id]

    def _end_run(self, key: tuple[str | None, str], time_ns: int, status: str) -> None:
        if run := self._runs.pop(key, None):
            error_type = None if status == "success" or status.startswith("waiting") else status
            for span in filter(None, [run.chat_span, *run.tool_spans.values()]):
                self._end_span(span, time_ns, error_type)
            run.span.set_attributes(
                _build_usage_attributes(run.usage) | {"foveate.run.status": status}
            )
            self._end_span(run.span, time_ns, error_type)

    def _start_span(
        self,
        operation: str,
        target_name: str,
        parent: "Span | None",
        time_ns: int,
        attributes: dict[str, Any],
    ) -> "Span":
        kinds = self._trace.SpanKind
        return self._tracer.start_span(
            f"{operation} {target_name}".strip(),
            context=self._trace.set_span_in_context(parent) if parent else None,
            kind=kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            attributes=_omit_none(attributes) | {"gen_ai.operation.name": operation},
            start_time=time_ns,
        )

    def _end_span(self, span: "Span", time_ns: int, error_type: str | None) -> None:
        if error_type:
            span.set_attribute("error.type", error_type)
            span.set_status(self._trace.StatusCode.ERROR)
        span.end(time_ns)

    def _serialize_message(self, message: Message) -> dict[str, Any]:
        parts: list[dict[str, Any]] = []
        for part in message.parts:
            if isinstance(part, str):
                parts.append({"type": "text", "content": part})
            elif isinstance(part, MediaRef):
                file = {"modality": part.kind, "mime_type": part.media_type, "file_id": part.id}
                parts.append({"type": "file"} | file)
            elif isinstance(part, ToolCall):
                arguments = {"arguments": part.params} if self._include_tool_params else {}
                parts.append({"type": "tool_call", "id": part.id, "name": part.name} | arguments)
        return {"role": message.role, "parts": parts}


def _build_span_event(event: RunEvent) -> tuple[str, dict[str, Any]] | None:
    """Return the name and attributes of the span event for `event`, if it has one.

    The attributes contain only ids and codes, never text from a user, a tool or a model.
    """
    match entry := event.entry:
        case entries.AttachmentResolved() if entry.reason:
            return "foveate.shown", {"media_id": entry.ref.id, "reason": entry.reason}
        case entries.NoticeAdded():
            return "foveate.notice", {"media_id": entry.notice.media_id, "code": entry.notice.code}
        case entries.ContentRejected():
            return "foveate.rejected", {"subject": entry.content_id}
        case entries.ProfileOverridden():
            return "foveate.learned", {"field": entry.profile_field}
        case entries.ScanResult():
            return "foveate.verdict", {
                "subject": entry.content_id,
                "guardrail": entry.guardrail,
                "action": entry.action,
                "entities": entry.entities,
            }
        case entries.ToolDecided():
            return "foveate.tool_decided", {"call_id": entry.call_id, "decision": entry.decision}
        case entries.HistorySummarised():
            return "foveate.summarised", {"messages": entry.covers}
    return None


def _build_usage_attributes(usage: Usage | None) -> dict[str, Any]:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.total_input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation_input_tokens,
    }


def _omit_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
