"""Converts a request of the Vercel AI SDK's client to a run.

Only the last message is read. The history that precedes it is untrusted, and the stored
conversation is replayed instead.
"""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from fastapi import HTTPException

from foveate.agent import Agent
from foveate.core.attachments import File, MediaRef
from foveate.core.entries import RunStarted
from foveate.core.errors import RunStateError
from foveate.core.messages import Content, RunStatus, ToolResult
from foveate.run.stream import RunStream
from foveate.serve.ui_stream import USER_MESSAGE_ID_KEY, USER_MESSAGE_ID_SUFFIX
from foveate.store import RunStore

CHAT_ID_PATTERN = r"^[A-Za-z0-9_.:@-]{1,255}$"


class _Approval(msgspec.Struct):
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    approval: _Approval | None = None
    output: Any = None
    error_text: str = ""


class _Message(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(min_length=1, max_length=300)]
    role: Literal["user", "assistant"]
    parts: list[_Part]


class _Body(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=CHAT_ID_PATTERN)]
    messages: Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"


class ChatRequest(msgspec.Struct):
    """The parts of a request body that are used."""

    conversation_id: str
    message: _Message
    is_regeneration: bool


def parse_request(data: bytes) -> ChatRequest:
    """Decode a body, or raise `HTTPException` with status 422."""
    try:
        body = msgspec.json.decode(data, type=_Body)
        message = msgspec.json.decode(body.messages[-1], type=_Message)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(422, f"The chat request is invalid: {str(error)[:200]}") from None
    return ChatRequest(body.id, message, body.trigger == "regenerate-message")


async def create_stream(agent: Agent, request: ChatRequest, tenant_id: str | None) -> RunStream:
    """Return the stream of a new turn or, for an assistant message, of the paused last turn."""
    if request.message.role == "assistant":
        return await _answer_pending_calls(agent, request, tenant_id)
    replaced_id, stored_parts = await _find_turn(agent.store, request, tenant_id)

    def start_turn() -> RunStream:
        is_stored = request.is_regeneration and stored_parts
        return agent.stream(
            stored_parts if is_stored else _convert_parts(request.message.parts, stored_parts),
            conversation_id=request.conversation_id,
            replaces_run_id=replaced_id,
            tenant_id=tenant_id,
            metadata={USER_MESSAGE_ID_KEY: request.message.id},
        )

    return await asyncio.to_thread(start_turn)  # Decoding base64 would block the event loop.


async def _find_turn(
    store: RunStore, request: ChatRequest, tenant_id: str | None
) -> tuple[str | None, list[Content]]:
    """Return the id and the input of the latest run that this user message started, if any."""
    message_id, conversation_id = request.message.id, request.conversation_id
    runs = await store.list_runs(
        tenant_id=tenant_id,
        conversation_id=conversation_id,
        metadata={USER_MESSAGE_ID_KEY: message_id},
        limit=1,
    )
    if not runs and not message_id.endswith(USER_MESSAGE_ID_SUFFIX):
        return None, []
    run_id = runs[0].run_id if runs else message_id.removesuffix(USER_MESSAGE_ID_SUFFIX)
    [event] = await store.read_events(run_id, limit=1, tenant_id=tenant_id)
    parts = event.entry.input.parts if isinstance(event.entry, RunStarted) else ()
    return run_id, [part for part in parts if isinstance(part, str | MediaRef)]


def _convert_parts(parts: Sequence[_Part], stored_parts: Sequence[Content]) -> list[Content]:
    """An edited message refers to its earlier attachments by their URLs on this server."""
    refs = {part.sha256: part for part in stored_parts if isinstance(part, MediaRef)}
    contents: list[Content] = []
    for part in parts:
        if part.type == "text":
            contents.append(part.text)
        elif part.type == "file" and part.url.startswith("data:"):
            contents.append(File.from_base64(part.url, name=part.filename))
        elif part.type == "file":
            ref = refs.get(part.url.rpartition("/")[2])
            contents.append(ref or File.from_url(part.url, name=part.filename))
    return contents


async def _answer_pending_calls(
    agent: Agent, request: ChatRequest, tenant_id: str | None
) -> RunStream:
    turn = await agent.store.journal.find_last_turn(tenant_id, request.conversation_id)
    if not (turn and turn.run_id == request.message.id and turn.status.waiting):
        raise RunStateError("This message is not waiting for an answer. Reload the conversation.")
    run_id, parts = turn.run_id, {part.tool_call_id: part for part in request.message.parts}
    pending = (await agent.get_result(run_id, tenant_id=tenant_id)).pending
    answers = [(call, parts[call.id]) for call in pending if call.id in parts]
    if turn.status is RunStatus.WAITING_APPROVAL:
        approvals = {call.id: part.approval for call, part in answers if part.approval}
        decisions = {id: a.approved for id, a in approvals.items() if a.approved is not None}
        reason = " ".join(a.reason for a in approvals.values() if a.reason and not a.approved)
        return agent.submit_approval_stream(
            run_id, decisions, reason=reason or None, tenant_id=tenant_id
        )
    results = [
        ToolResult(call.name, call.id, part.output)
        if part.state == "output-available"
        else ToolResult(call.name, call.id, part.error_text, success=False)
        for call, part in answers
        if part.state in ("output-available", "output-error")
    ]
    if turn.status is RunStatus.WAITING_CLIENT_TOOL:
        return agent.submit_tool_results_stream(run_id, results, tenant_id=tenant_id)
    if not (results and isinstance(results[0].payload, str)):
        raise ValueError("The output of a human tool must be a string.")
    return agent.submit_input_stream(
        run_id, results[0].payload, call_id=results[0].call_id, tenant_id=tenant_id
    )
