"""`A2AAgent`, which exposes a remote Agent2Agent (A2A) agent as a tool."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from foveate.core.attachments import MAX_FILE_BYTES, ExportedAttachment, File, check_size
from foveate.core.errors import FoveateError
from foveate.core.messages import ToolOutput
from foveate.core.optional_imports import require_extra
from foveate.core.request import ToolSpec
from foveate.tools.context import ToolCallContext
from foveate.tools.tool import Tool, tool

if TYPE_CHECKING:
    from a2a.client import Client
    from a2a.types import AgentCard, Message, Part, Task


class A2AAgentError(FoveateError):
    """A remote A2A agent could not be reached, or rejected the request."""


def convert_parts(parts: Iterable["Part"]) -> list[str | File]:
    """Convert A2A message parts to text and files.

    A URL part is not fetched here. The run that ingests the file fetches it under its `UrlPolicy`.
    """
    from google.protobuf.json_format import MessageToDict

    contents: list[str | File] = []
    for part in parts:
        name = part.filename or None
        if part.HasField("raw"):
            contents.append(File(part.raw, type_hint=part.media_type or None, name=name))
        elif part.HasField("url"):
            contents.append(File.from_url(part.url, name=name))
        elif part.HasField("data"):
            data = _restore_integers(MessageToDict(part.data))
            contents.append(msgspec.json.encode(data).decode())
        elif not part.HasField("text"):
            contents.append("[A part of an unknown kind is left out.]")
        elif part.text.strip():
            contents.append(part.text)
    return contents


def _restore_integers(value: Any) -> Any:
    """Undo protobuf's conversion of integers to floats, which would turn order 42 into 42.0."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class A2AAgent:
    """A remote A2A agent, for an agent's `tools` list.

    The model calls the tool with a task and, optionally, the ids of attachments to send.

    Args:
        name: The name of the tool.
        url: The remote agent's base URL. Its agent card is under `/.well-known/` from this URL.
        headers: HTTP headers to send with each request.
        description: The description of the tool. The default comes from the agent card.
        approval: Whether each call waits for `submit_approval`.
        timeout_seconds: The time limit for one call. On timeout the call fails and the remote
            task is cancelled.

    Raises:
        ValueError: `url` is not an HTTP URL, or `name` is not a valid tool name.
    """

    def __init__(
        self,
        name: str,
        *,
        url: str,
        headers: Mapping[str, str] | None = None,
        description: str | None = None,
        approval: bool = False,
        timeout_seconds: float = 300,
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError("url must start with http:// or https://.")
        self.name, self._url, self._headers = name, url, dict(headers or {})
        self._description = description
        make_tool = tool(name=name, approval=approval, timeout_seconds=timeout_seconds)
        self._tool = make_tool(self._send_task)

    def __repr__(self) -> str:
        return f"<A2AAgent {self.name}>"

    async def list_tools(self) -> Sequence[Tool]:
        """Return the one tool that calls the remote agent.

        Raises:
            A2AAgentError: There is no `description`, and the agent card could not be fetched.
            MissingExtraError: There is no `description`, and the `a2a` extra is not installed.
        """
        if self._description is None:
            async with self._connect() as (card, _):
                descriptions = [card.description, *(skill.description for skill in card.skills)]
            self._description = "\n".join(dict.fromkeys(descriptions))[:2000]
        spec = ToolSpec(self.name, self._description, self._tool.spec.parameters)
        return [replace(self._tool, spec=spec, has_remote_description=True)]

    async def aclose(self) -> None:
        """Do nothing, because each call opens and closes its own connection."""

    async def _send_task(
        self,
        task: str,
        attachments: list[File] | None = None,
        context_id: str | None = None,
        task_id: str | None = None,
        *,
        context: ToolCallContext,
    ) -> ToolOutput:
        """
        Args:
            task: All that it needs to know, since it sees nothing else of this conversation.
            attachments: The ids of attachments to pass on.
            context_id: From an earlier result, to continue that conversation.
            task_id: From a result whose state is input_required, to answer its question.
        """
        async with self._connect() as (_, client):
            from a2a.types import Message, Role, SendMessageRequest

            message = Message(
                message_id=uuid.uuid4().hex,
                role=Role.ROLE_USER,
                context_id=context_id,
                task_id=task_id,
            )
            message.parts.add(text=task)
            changes = []
            for ref in (file.ref for file in attachments or () if file.ref):
                exported = await context.attachments.export_attachment(ref.id)
                _add_attachment(message, exported)
                changes += [f"{ref.id}: {change}" for change in exported.changes]
            request = SendMessageRequest(message=message)
            (reply,) = [event async for event in client.send_message(request)]
            if reply.HasField("message"):
                output = _make_output("completed", reply.message, reply.message.parts)
            else:
                output = await _wait_for_task(client, reply.task)
        return replace(output, result=output.result | {"notices": changes}) if changes else output

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple["AgentCard", "Client"]]:
        with require_extra("a2a", "Calling an A2A agent"):
            import httpx
            from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, ClientFactory
            from a2a.utils.errors import A2AError

        # The constructor reads the CA certificates from disk, so it runs in a thread.
        http = await asyncio.to_thread(
            httpx.AsyncClient,
            headers={**self._headers, "Accept-Encoding": "identity"},
            timeout=httpx.Timeout(self._tool.timeout_seconds, connect=10),
            event_hooks={
                "request": [self._require_same_origin],
                "response": [_limit_response_size],
            },
        )
        try:
            async with http:
                card = await A2ACardResolver(http, self._url).get_agent_card(None, {"timeout": 30})
                config = ClientConfig(
                    streaming=False,
                    polling=True,
                    httpx_client=http,
                    supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
                )
                yield card, ClientFactory(config).create(card)
            return
        except A2AClientError as error:
            # The SDK's message contains the URL, so report only the status or the error type.
            cause = error.__cause__ or error
            response = getattr(cause, "response", None)
            reason = f"HTTP {response.status_code}" if response else type(cause).__name__
            problem = f"failed ({reason}). Check its url and headers, and that it is running."
        except A2AError as error:
            problem = f"rejected the request: {str(error)[:500]}"
        raise A2AAgentError(f"The A2A agent {self.name!r} {problem}")

    async def _require_same_origin(self, request: Any) -> None:
        """Reject a request whose origin differs from that of `url`.

        The agent card specifies the endpoint, so it could direct headers and files to any host.
        """
        base_url = type(request.url)(self._url)
        if (request.url.scheme, request.url.netloc) != (base_url.scheme, base_url.netloc):
            raise A2AAgentError(
                f"The card of the A2A agent {self.name!r} names another scheme, host or port. "
                "If you trust that origin, pass it as url."
            )


def _add_attachment(message: "Message", exported: ExportedAttachment) -> None:
    for part in exported.parts:
        if isinstance(part, str):
            message.parts.add(text=part)
        else:
            message.parts.add(raw=part.data, media_type=part.media_type, filename=part.name)


async def _limit_response_size(response: Any) -> None:
    """Limit the body to `MAX_FILE_BYTES`, since the SDK reads a body of any size into memory."""
    iter_unlimited = response.aiter_bytes

    async def iter_limited() -> AsyncIterator[bytes]:
        size = 0
        async for chunk in iter_unlimited():
            check_size(size := size + len(chunk), None, MAX_FILE_BYTES)
            yield chunk

    response.aiter_bytes = iter_limited


async def _wait_for_task(client: "Client", task: "Task") -> ToolOutput:
    """Poll `task` until it finishes or needs input. Cancellation also cancels the remote task."""
    from a2a.types import CancelTaskRequest, GetTaskRequest, TaskState

    delay = 0.05
    try:
        while task.status.state in (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING):
            await asyncio.sleep(delay := min(delay * 1.5, 2))
            task = await client.get_task(GetTaskRequest(id=task.id))
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(client.cancel_task(CancelTaskRequest(id=task.id)), 5)
        raise
    state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    parts = [part for artifact in task.artifacts for part in artifact.parts]
    return _make_output(state, task, [*parts, *task.status.message.parts], task_id=task.id)


def _make_output(
    state: str, source: "Task | Message", parts: Iterable["Part"], **ids: str
) -> ToolOutput:
    contents = convert_parts(parts)
    text = "\n".join(content for content in contents if isinstance(content, str))
    return ToolOutput(
        {"state": state, "answer": text, "context_id": source.context_id, **ids},
        parts=[content for content in contents if isinstance(content, File)],
        success=state in ("completed", "input_required"),
    )
