"""The response decoding that all API formats share: bytes to deltas and one `Reply`.

This module performs no I/O. The result does not depend on chunk boundaries, and the only exception
that a decoder raises is `AttemptError`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import convert
from msgspec.structs import asdict

from foveate.core.attachments import Attachment
from foveate.core.errors import FoveateError
from foveate.core.messages import (
    Reasoning,
    ServerPart,
    ServerToolCall,
    ServerToolResult,
    StopReason,
    ToolCall,
)
from foveate.core.notices import Notice, NoticeCode
from foveate.core.request import Delta, Reply, ServerToolFiles
from foveate.core.request import ReplyPart as ReplyPart
from foveate.core.sanitize import quote_attribute, replace_surrogates, replace_surrogates_in_json
from foveate.core.usage import Usage
from foveate.llm.codecs.framing import Framing, TextFraming, decode_json
from foveate.llm.codecs.framing import JsonObject as JsonObject
from foveate.llm.error_classification import AttemptError, classify_error

MAX_REPLY_BYTES = 128 * 2**20
_MALFORMED_RESPONSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    FoveateError,
)
_TRUNCATED_ARGUMENTS_ERROR = (
    "The arguments were cut off by the output limit. Call again with shorter arguments."
)
_INVALID_ARGUMENTS_ERROR = "The arguments were not a valid JSON object."
# Gateways pass on the upstream vendor's value, so one table covers every API format.
_VENDOR_STOP_REASONS: dict[StopReason, str] = {
    "end_turn": "end_turn stop eos eos_token end endoftext complete completed finished normal",
    "tool_use": "tool_use tool_call tool_calls function_call",
    "stop_sequence": "stop_sequence",
    "pause_turn": "pause_turn",
    "max_tokens": "max_tokens max_output_tokens length model_length model_context_window_exceeded "
    "continuation",
    "refusal": "refusal",
    "content_filter": "content_filter content_filtered guardrail_intervened safety recitation "
    "blocklist spii prohibited_content image_safety image_recitation image_prohibited_content "
    "language escalation model_armor pup_limited_disabled",
}
_STOP_REASONS = {
    name: reason for reason, names in _VENDOR_STOP_REASONS.items() for name in names.split()
}


class Decoder(ABC):
    """An incremental parser for one successful HTTP response. Call `feed`, then `close`.

    Args:
        framing: The parser that splits the body into events. The default is `TextFraming`.

    Attributes:
        done: Whether the terminal event has arrived, so that the caller can stop reading.
    """

    def __init__(self, framing: Framing | None = None) -> None:
        self.done = False
        self._framing: Framing | None = framing or TextFraming()
        self._byte_count = 0
        self._deltas: list[Delta] = []
        self._has_emitted_text = False
        self._unknown_block_types: dict[str, None] = {}

    @abstractmethod
    def handle_event(self, event: JsonObject) -> None:
        """Process one parsed stream event."""

    def handle_body(self, body: JsonObject) -> None:
        """Process the parsed body of a non-streaming response."""
        self.handle_event(body)

    @abstractmethod
    def finish_reply(self) -> Reply | None:
        """Return the accumulated reply, or None if the response is incomplete."""

    def get_raw_reply(self) -> JsonObject:
        """After `close`, return the reply in the API's own form, if the server can store it."""
        return {}

    def take_continuation_fields(self) -> JsonObject | None:
        """Return the body fields of a request that continues this response, if it needs one."""
        return None

    def report_unknown_block(self, block_type: object) -> None:
        """Record a content block that the reply omits, so that the caller receives a notice."""
        self._unknown_block_types[quote_attribute(str(block_type)[:60])] = None

    def emit_text(self, text: str | None) -> None:
        """Queue a `text_delta` unless `text` is empty."""
        if text:
            self._has_emitted_text = True
            self._deltas.append(Delta("text_delta", replace_surrogates(text)))

    def emit_reasoning(self, text: str | None) -> None:
        """Queue a `reasoning_delta` unless `text` is empty."""
        if text:
            self._deltas.append(Delta("reasoning_delta", replace_surrogates(text)))

    def emit_server_part(self, part: ReplyPart) -> None:
        """Queue a `server_tool` delta if `part` is a server tool's call or result."""
        part = _sanitize_part(part.result if isinstance(part, ServerToolFiles) else part)
        if isinstance(part, ServerToolCall | ServerToolResult):
            self._deltas.append(Delta("server_tool", "", part))

    def feed(self, chunk: bytes) -> list[Delta]:
        """Parse the next chunk of the response body.

        Args:
            chunk: Any number of bytes. It may end in the middle of an event.

        Returns:
            The deltas of the events that `chunk` completes.

        Raises:
            AttemptError: The body is malformed, contains an error, or exceeds `MAX_REPLY_BYTES`.
        """
        self._byte_count += len(chunk)
        if self._byte_count > MAX_REPLY_BYTES:
            raise AttemptError(
                f"the response exceeds the limit of {MAX_REPLY_BYTES:,} bytes.", transient=False
            )
        assert self._framing is not None
        _call_parser(self._handle_objects, self._framing, self._framing.feed(chunk))
        deltas, self._deltas = self._deltas, []
        return deltas

    def start_continuation(self) -> JsonObject | None:
        """End the current response body, and prepare for another if the reply continues in one.

        Returns:
            The fields to add to the body of the next request, or None if the reply has ended.

        Raises:
            AttemptError: The body is malformed or contains an error.
        """
        framing = self._framing
        _call_parser(self._close_framing)
        if (fields := self.take_continuation_fields()) and framing:
            self._framing = type(framing)()
        return fields

    def close(self) -> list[Delta | Reply]:
        """Finish parsing at the end of the response body.

        Returns:
            The remaining deltas, followed by the reply.

        Raises:
            AttemptError: The body is malformed, contains an error, or is incomplete.
        """
        reply: Reply = _call_parser(self._finish_parsing)
        return [*self._deltas, reply]

    def build_reply(
        self,
        parts: Iterable[ReplyPart],
        stop_reason: StopReason,
        usage: Usage | None,
        cost: float | None = None,
    ) -> Reply:
        """Build a `Reply` with storable parts and a stop reason that is the same for all formats.

        Args:
            parts: The decoded parts. Empty text is dropped, and lone surrogates are replaced.
            stop_reason: The stop reason. "end_turn" and "tool_use" are corrected to match `parts`.
            usage: The token counts, if the server reported them.
            cost: The cost in US dollars, if the server reported it.

        Returns:
            The reply. A final tool call that `max_tokens` truncated has its `error` set.

        Raises:
            AttemptError: The reply has no content other than unknown blocks.
        """
        parts = [_sanitize_part(part) for part in parts if part]
        if stop_reason == "max_tokens" and parts and isinstance(last := parts[-1], ToolCall):
            # Discard the arguments even if they parse: arguments that have not started decode as
            # {}, and some servers close the braces of truncated JSON.
            parts[-1] = ToolCall(last.name, {}, last.id, _TRUNCATED_ARGUMENTS_ERROR)
        if stop_reason in ("end_turn", "tool_use"):
            has_calls = any(isinstance(part, ToolCall) for part in parts)
            stop_reason = "tool_use" if has_calls else "end_turn"
        if not self._unknown_block_types:
            return Reply(tuple(parts), stop_reason, usage, cost)
        block_types = ", ".join(list(self._unknown_block_types)[:10])
        if stop_reason == "end_turn" and not any(map(_is_visible_content, parts)):
            raise AttemptError(
                f"the reply contains only content of the unsupported type {block_types}. Remove "
                "the tool or option that produces it from extra_body.",
                code="unknown_content",
                transient=False,
            )
        message = f"The answer omits the model's content of the unsupported type {block_types}."
        notices = (Notice(NoticeCode.UNKNOWN_CONTENT, message),)
        return Reply(tuple(parts), stop_reason, usage, cost, notices)

    def _handle_objects(self, framing: Framing, objects: Iterable[JsonObject]) -> None:
        for item in objects:
            if not framing.is_stream:
                self.handle_body(_raise_if_error(item))
            elif not self.done:
                self.handle_event(_raise_if_error(item))
        self.done = self.done or framing.has_end_marker

    def _close_framing(self) -> None:
        if framing := self._framing:
            self._framing = None
            self._handle_objects(framing, framing.close())

    def _finish_parsing(self) -> Reply:
        self._close_framing()
        if (reply := self.finish_reply()) is None:
            raise AttemptError("the response ended before the answer was complete.", transient=True)
        if not self._has_emitted_text:
            self.emit_text(reply.text)
        return reply


def _sanitize_part(part: ReplyPart) -> ReplyPart:
    if isinstance(part, Reasoning):
        return Reasoning(replace_surrogates(part.text), replace_surrogates_in_json(part.data))
    if isinstance(part, str):
        return replace_surrogates(part)
    if isinstance(part, ServerToolFiles):
        return ServerToolFiles(_sanitize_struct(part.result), part.files)
    is_vendor_data = isinstance(part, ServerPart) or (isinstance(part, ToolCall) and part.native)
    return _sanitize_struct(part) if is_vendor_data else part


def _sanitize_struct(part: Any) -> Any:
    """Also check the field types, since a value of the wrong type could not be stored."""
    return convert(replace_surrogates_in_json(asdict(part)), type(part))


def _is_visible_content(part: ReplyPart) -> bool:
    return bool(part.strip()) if isinstance(part, str) else isinstance(part, ToolCall | Attachment)


def _call_parser(parse: Callable[..., Any], *args: Any) -> Any:
    """Convert the errors of `parse` to `AttemptError`, so that codecs can assume valid input."""
    try:
        return parse(*args)
    except AttemptError:  # AttemptError is a FoveateError, so the next clause would match it.
        raise
    except _MALFORMED_RESPONSE_ERRORS:
        pass
    # Raise outside the except block, because a JSON error references the whole document.
    raise AttemptError(
        "the response is truncated or is not in the expected API format.", transient=True
    )


def _raise_if_error(body: JsonObject) -> JsonObject:
    if body.get("error") or "error" in (body.get("type"), body.get("object")):
        raise classify_error(body)
    return body


def normalize_stop_reason(vendor_reason: str) -> StopReason:
    """Return the `StopReason` for any vendor's value, or "other" if the value is unknown."""
    return _STOP_REASONS.get(vendor_reason.lower(), "other")


def build_tool_call(name: str, arguments: Any, call_id: str | None) -> ToolCall:
    """Build a `ToolCall` from a model's output.

    Args:
        name: The tool name.
        arguments: The arguments as a dict or as JSON text.
        call_id: The vendor's call id, if it sent one.

    Returns:
        The call. If `arguments` is not a JSON object, `params` is empty and `error` is set.
    """
    name, call_id = replace_surrogates(name), replace_surrogates(call_id or "")
    try:
        if isinstance(arguments, str):
            arguments = decode_json(arguments) if arguments.strip() else None
        if arguments is None or isinstance(arguments, dict):
            return ToolCall(name, replace_surrogates_in_json(arguments or {}), call_id)
    except (ValueError, RecursionError):
        pass
    return ToolCall(name, {}, call_id, _INVALID_ARGUMENTS_ERROR)


def build_usage(total_input: Any, output: Any, **details: Any) -> Usage | None:
    """Build a `Usage` from a response's unvalidated token counts.

    Args:
        total_input: Input tokens, including those read from or written to the prompt cache.
        output: Output tokens, including reasoning.
        **details: The other attributes of `Usage`.

    Returns:
        The usage, or None if the server reported no input and no output tokens.

    Raises:
        ValueError: A count is not a number from 0 to 2**40.
    """
    counts = {}
    for name, count in {"input_tokens": total_input, "output_tokens": output, **details}.items():
        if count and not (isinstance(count, int | float) and 0 <= count < 2**40):
            raise ValueError
        counts[name] = int(count or 0)
    # Servers that do not count tokens report zeros.
    if not total_input and not output:
        return None
    cached = counts.get("cache_read_input_tokens", 0) + counts.get("cache_creation_input_tokens", 0)
    return Usage(**counts | {"input_tokens": max(0, counts["input_tokens"] - cached)})
