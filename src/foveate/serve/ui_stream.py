"""Converts runs to the Vercel AI SDK's UI message stream, and to its stored `UIMessage` form."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from foveate.core import entries as e
from foveate.core.attachments import MediaRef
from foveate.core.events import RunEvent
from foveate.core.messages import Message, Reasoning, RunStatus, ToolCall
from foveate.serve.responses import UNEXPECTED_ERROR_MESSAGE
from foveate.store import ConversationTurn

Chunk = dict[str, Any]
MediaUrlBuilder = Callable[[str, MediaRef], str]
"""Returns the URL of an attachment, given the id of a run that references it."""

USER_MESSAGE_ID_KEY = "ui_message_id"
"""The key in a run's metadata of the id that the client gave to the run's input."""
USER_MESSAGE_ID_SUFFIX = ":input"
"""Appended to the id of a run that another interface started, to identify its input."""

_FINISH_REASONS = {
    "max_tokens": "length",
    "refusal": "content-filter",
    "content_filter": "content-filter",
}


class ChunkEncoder:
    """Encodes one run as one assistant message, whose id is the run's id.

    It must receive the run's events from the first, even if the client already has some of them.
    """

    def __init__(self, run_id: str, build_media_url: MediaUrlBuilder) -> None:
        self._run_id, self._build_media_url = run_id, build_media_url
        self._part_count = 0
        self._open_part_type: str | None = None
        self._streamed_types: set[str] = set()
        self._is_step_open = self._is_reply_open = False
        self._unsent_calls: dict[str, ToolCall] = {}
        self._rejected_ids: set[str] = set()
        self._stop_reason = ""
        self._stop: e.RunPaused | e.RunEnded | None = None

    def encode_event(self, event: RunEvent) -> Iterator[Chunk]:
        """Yield the chunks for `event`, which may be none."""
        if event.type in ("text_delta", "reasoning_delta"):
            yield from self._encode_delta(event.type.removesuffix("_delta"), event.text)
        elif event.type == "retry" and self._streamed_types:
            # The protocol cannot retract text, so this part marks the step's text as discarded.
            yield from self._close_part()
            yield {"type": "data-retry", "data": {"reason": event.text}}
            self._streamed_types.clear()
            self._is_reply_open = False
        match entry := event.entry:
            case e.ModelReplied():
                self._stop_reason = entry.stop_reason
                yield from self._encode_reply(entry.message)
            case e.ToolStarted():
                yield from self._emit_call(entry.call_id)
            case e.ToolFinished() | e.ResultSubmitted():
                yield from self._encode_result(entry.message)
            case e.ToolDecided(call_id=call_id, decision="reject"):
                self._rejected_ids.add(call_id)
                yield {"type": "tool-output-denied", "toolCallId": call_id}
            case e.ToolDecided(call_id=call_id, decision="approve") if "/" in call_id:
                # The result of a sub-agent's call is in the sub-agent's journal.
                yield {"type": "tool-output-available", "toolCallId": call_id, "output": None}
            case e.NoticeAdded(notice=notice):
                data = {"code": notice.code, "message": notice.message, "mediaId": notice.media_id}
                yield {"type": "data-notice", "data": data, "transient": True}
            case e.RunPaused():
                self._stop = entry
                yield from self._encode_pending(entry)
            case e.RunResumed():
                self._stop = None
            case e.RunEnded():
                self._stop = entry
                if entry.partial and "text" not in self._streamed_types:
                    yield from self._encode_delta("text", entry.partial)
                yield from self._close_part()
                self._streamed_types.clear()
                self._is_reply_open = False

    def encode_end(self) -> Iterator[Chunk]:
        """Yield the chunks that follow the last event."""
        yield from self._close_part()
        stop = self._stop
        if isinstance(stop, e.RunPaused) and stop.status is not RunStatus.WAITING_APPROVAL:
            # This chunk makes the client execute the tool, so a replayed pause must not send it.
            for pending in stop.pending:
                yield _make_input_chunk(pending.call) | {"providerExecuted": False}
        if self._is_step_open:
            yield {"type": "finish-step"}
        if stop is None:
            yield {"type": "error", "errorText": "The run was interrupted. Reconnect to continue."}
            return
        metadata = {"status": stop.status.value}
        if isinstance(stop, e.RunPaused):
            yield {"type": "finish", "finishReason": "tool-calls", "messageMetadata": metadata}
        elif stop.status in (RunStatus.SUCCESS, RunStatus.INCOMPLETE, RunStatus.CANCELLED):
            default = "stop" if stop.status is RunStatus.SUCCESS else "other"
            reason = _FINISH_REASONS.get(self._stop_reason, default)
            yield {"type": "finish", "finishReason": reason, "messageMetadata": metadata}
        else:
            # The text of an exception from the application's code is not safe to send.
            is_safe = stop.status is not RunStatus.ERROR or stop.error_record
            yield {"type": "message-metadata", "messageMetadata": metadata}
            yield {
                "type": "error",
                "errorText": (is_safe and stop.error) or UNEXPECTED_ERROR_MESSAGE,
            }

    def _open_reply(self) -> Iterator[Chunk]:
        if not self._is_reply_open:
            self._is_reply_open = True
            yield from self._start_step()

    def _start_step(self) -> Iterator[Chunk]:
        if self._is_step_open:
            yield {"type": "finish-step"}
        self._is_step_open = True
        yield {"type": "start-step"}

    def _close_part(self) -> Iterator[Chunk]:
        if part_type := self._open_part_type:
            self._open_part_type = None
            yield {"type": f"{part_type}-end", "id": str(self._part_count)}

    def _encode_delta(self, part_type: str, text: str) -> Iterator[Chunk]:
        yield from self._open_reply()
        if part_type != self._open_part_type:
            yield from self._close_part()
            self._open_part_type, self._part_count = part_type, self._part_count + 1
            yield {"type": f"{part_type}-start", "id": str(self._part_count)}
        self._streamed_types.add(part_type)
        yield {"type": f"{part_type}-delta", "id": str(self._part_count), "delta": text}

    def _encode_reply(self, message: Message) -> Iterator[Chunk]:
        yield from self._open_reply()
        streamed_types = set(self._streamed_types)
        for part in message.parts:
            if isinstance(part, Reasoning) and part.text and "reasoning" not in streamed_types:
                yield from self._encode_delta("reasoning", part.text)
            elif isinstance(part, str) and part and "text" not in streamed_types:
                yield from self._encode_delta("text", part)
        yield from self._close_part()
        yield from self._encode_files(message)
        self._streamed_types.clear()
        self._is_reply_open = False
        self._unsent_calls = {call.id: call for call in message.calls}

    def _emit_call(self, call_id: str) -> Iterator[Chunk]:
        """Calls are sent late, because an open call stops a client from submitting answers."""
        if call := self._unsent_calls.pop(call_id, None):
            yield _make_input_chunk(call)

    def _encode_pending(self, paused: e.RunPaused) -> Iterator[Chunk]:
        if any("/" in pending.call.id for pending in paused.pending):
            yield from self._start_step()  # The call of the sub-agent itself remains open.
        for pending in paused.pending:
            self._unsent_calls.pop(call_id := pending.call.id, None)
            yield _make_input_chunk(pending.call)
            if paused.status is RunStatus.WAITING_APPROVAL:
                yield {
                    "type": "tool-approval-request",
                    "approvalId": call_id,
                    "toolCallId": call_id,
                }

    def _encode_result(self, message: Message) -> Iterator[Chunk]:
        yield from self._emit_call(message.call_id)
        if message.call_id not in self._rejected_ids:
            state, fields = _format_result(message)
            yield {"type": f"tool-{state}", "toolCallId": message.call_id, **fields}
            yield from self._encode_files(message)

    def _encode_files(self, message: Message) -> Iterator[Chunk]:
        for part in _make_file_parts(self._run_id, message, self._build_media_url):
            del part["filename"]  # The chunk has no such field.
            yield part


def convert_turns(turns: Sequence[ConversationTurn], build_url: MediaUrlBuilder) -> list[Chunk]:
    """Return a user message and an assistant message for each turn."""
    messages: list[Chunk] = []
    for turn in turns:
        user_id = turn.metadata.get(USER_MESSAGE_ID_KEY, turn.run_id + USER_MESSAGE_ID_SUFFIX)
        user_parts = [
            _make_file_part(turn.run_id, part, build_url)
            if isinstance(part, MediaRef)
            else {"type": "text", "text": part}
            for part in turn.messages[0].parts
        ]
        messages.append({"id": user_id, "role": "user", "parts": user_parts})
        if parts := _convert_replies(turn, build_url):
            fields = {"parts": parts, "metadata": {"status": turn.status.value}}
            messages.append({"id": turn.run_id, "role": "assistant", **fields})
    return messages


def _convert_replies(turn: ConversationTurn, build_url: MediaUrlBuilder) -> list[Chunk]:
    parts: list[Chunk] = []
    results = {message.call_id: message for message in turn.messages if message.role == "tool"}
    for reply in (message for message in turn.messages if message.role == "assistant"):
        parts.append({"type": "step-start"})
        for part in reply.parts:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part, "state": "done"})
            elif isinstance(part, Reasoning) and part.text:
                parts.append({"type": "reasoning", "text": part.text, "state": "done"})
            elif isinstance(part, MediaRef):
                parts.append(_make_file_part(turn.run_id, part, build_url))
            elif isinstance(part, ToolCall) and (result := results.get(part.id)):
                state, fields = _format_result(result)
                parts.append(_make_tool_part(part) | {"state": state, **fields})
                parts += _make_file_parts(turn.run_id, result, build_url)
            elif isinstance(part, ToolCall) and any(
                call.id.startswith(f"{part.id}/") for call in turn.pending
            ):
                parts.append(_make_tool_part(part))
    if any("/" in call.id for call in turn.pending):
        parts.append({"type": "step-start"})
    for call in turn.pending:
        if turn.status is RunStatus.WAITING_APPROVAL:
            fields = {"state": "approval-requested", "approval": {"id": call.id}}
        else:
            fields = {"providerExecuted": False}
        parts.append(_make_tool_part(call) | fields)
    return parts


def _make_input_chunk(call: ToolCall) -> Chunk:
    fields = {"toolCallId": call.id, "toolName": call.name, "input": call.params}
    return {"type": "tool-input-available", **fields, "providerExecuted": True}


def _make_tool_part(call: ToolCall) -> Chunk:
    fields = {"toolCallId": call.id, "state": "input-available", "input": call.params}
    return {"type": f"tool-{call.name}", **fields, "providerExecuted": True}


def _format_result(message: Message) -> tuple[str, Chunk]:
    if not message.success:
        return "output-error", {"errorText": message.text}
    if message.text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return "output-available", {"output": json.loads(message.text)}
    return "output-available", {"output": message.text}


def _make_file_parts(run_id: str, message: Message, build_url: MediaUrlBuilder) -> list[Chunk]:
    """Return the files that a model or a server's tool produced. `look` only repeats a file."""
    if message.name == "look" or message.origin in ("user", "client_tool"):
        return []
    return [_make_file_part(run_id, ref, build_url) for ref in message.media]


def _make_file_part(run_id: str, ref: MediaRef, build_url: MediaUrlBuilder) -> Chunk:
    fields = {"url": build_url(run_id, ref), "mediaType": ref.media_type}
    return {"type": "file", **fields, "filename": ref.name or ref.id}
