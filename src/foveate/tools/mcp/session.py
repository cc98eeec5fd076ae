"""One subprocess or HTTP session of an MCP server, implemented with the official SDK.

Each session runs in its own task on the background event loop, so it outlives the task and the
event loop that first used it.
"""

import asyncio
import contextvars
import functools
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from foveate.concurrency.background_loop import add_exit_callback
from foveate.core.attachments import MAX_FILE_BYTES
from foveate.core.optional_imports import require_extra
from foveate.core.sanitize import make_printable, scrub_error_text
from foveate.tools.mcp.results import repair_result
from foveate.tools.mcp.tool_list import repair_tool_list

# True in the tasks that use the SDK for an `MCPServer`. The thread cannot identify those tasks,
# because the application's async tools share the background loop under `run_sync`.
scrub_sdk_logs = contextvars.ContextVar("scrub_sdk_logs", default=False)
_open_sessions: set["MCPSession"] = set()


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class TransportConfig:
    """The transport options of an `MCPServer`. The repr omits them, since they contain secrets."""

    command: list[str]
    env: dict[str, str]
    cwd: str | None
    show_stderr: bool
    url: str
    headers: dict[str, str]
    auth: Any


class MCPSession:
    """A session that starts connecting on construction and cannot be reopened.

    Args:
        config: How to start or reach the server.
        on_tools_changed: Called when the server reports that its tool list has changed.

    Attributes:
        client: The SDK client, or None until the handshake completes.
        http_error_status: The status of the most recent POST request, if that request failed.
        authorization: The Authorization header of that request, which errors must not contain.
        task: The task that owns the transport.
    """

    def __init__(self, config: TransportConfig, on_tools_changed: Callable[[], None]) -> None:
        import anyio

        self.client: Any = None
        self.http_error_status: int | None = None
        self.authorization = ""
        self._config = config
        self._error: Exception = EOFError()
        self._handshake_finished = asyncio.Event()
        # The SDK shields its shutdown from anyio cancellation, but not from `Task.cancel()`.
        self._cancel_scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._run(on_tools_changed), context=contextvars.Context())
        _open_sessions.add(self)

    @property
    def is_open(self) -> bool:
        """Whether the handshake has completed and the session has not been stopped."""
        return self.client is not None and not self._cancel_scope.cancel_called

    def stop(self) -> None:
        """Start shutting the session down, without waiting."""
        self._cancel_scope.cancel()

    async def close(self) -> None:
        """Shut the session down, and wait until its transport has closed."""
        self.stop()
        await asyncio.wait([self.task])

    async def wait_until_open(self) -> Any:
        """Return the SDK client after the handshake, or raise the error that prevented it."""
        await self._handshake_finished.wait()
        if self.client is None:
            raise self._error
        return self.client

    async def refresh_server_info(self) -> None:
        """Update the instructions and capabilities of a stateless server, which has no session."""
        from mcp.types import DiscoverResult

        if (sdk_session := self.client.session).discover_result is not None:
            result = await sdk_session.send_discover(sdk_session.protocol_version)
            sdk_session.adopt(DiscoverResult.model_validate(result))

    async def _run(self, on_tools_changed: Callable[[], None]) -> None:
        from mcp import Client

        async def on_message(message: Any) -> None:
            if getattr(message, "method", None) == "notifications/tools/list_changed":
                on_tools_changed()

        scrub_sdk_logs.set(True)
        try:
            with self._cancel_scope:
                # A result that does not match its output schema is still useful to a model.
                async with Client(
                    self._open_transport(), message_handler=on_message, validate_tool_results=False
                ) as self.client:
                    self._handshake_finished.set()
                    # A stateless server sends change notifications only to a subscriber. Other
                    # servers reject the subscription, and notify `on_message` instead.
                    with suppress(Exception):
                        async with self.client.listen(tools_list_changed=True) as changes:
                            async for _ in changes:
                                on_tools_changed()
                    await asyncio.Future()
        except Exception as error:
            self._error = error
        finally:
            self.stop()
            self._handshake_finished.set()
            _open_sessions.discard(self)

    @asynccontextmanager
    async def _open_transport(self) -> AsyncIterator[Any]:
        """Wrap the SDK's transport to repair results and to stop the session at end of stream."""
        import anyio

        async def relay_messages() -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for item in incoming:
                    result = getattr(getattr(item, "message", None), "result", None)
                    repair_result(result)
                    repair_tool_list(result)
                    await sender.send(item)
            self.stop()

        async with AsyncExitStack() as stack:
            open_streams = self._open_http if self._config.url else self._open_stdio
            incoming, outgoing = await stack.enter_async_context(open_streams(stack))
            sender, receiver = anyio.create_memory_object_stream[Any]()
            group = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(group.cancel_scope.cancel)
            group.start_soon(relay_messages)
            yield stack.enter_context(receiver), outgoing

    def _open_http(self, stack: AsyncExitStack) -> Any:
        import anyio
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self.authorization = response.request.headers.get("Authorization", "")
                self.http_error_status = None if response.is_success else response.status_code

        async def close_client() -> None:
            with anyio.CancelScope(shield=True):
                await http_client.aclose()

        http_client = httpx2.AsyncClient(
            headers=self._config.headers,
            auth=self._config.auth,
            timeout=None,
            event_hooks={"response": [record_status]},
        )
        stack.push_async_callback(close_client)
        return streamable_http_client(
            self._config.url,
            http_client=http_client,
            # Base64 adds a third to a file's size, and some servers send each file twice.
            max_sse_event_size=3 * MAX_FILE_BYTES,
            keep_open_on_network_error=True,
        )

    def _open_stdio(self, stack: AsyncExitStack) -> Any:
        from mcp import StdioServerParameters, stdio_client

        def drain_stderr() -> None:
            with open(read_fd, encoding="utf-8", errors="replace") as stderr:
                while line := stderr.readline(2**16):
                    if config.show_stderr:
                        sys.stderr.write(make_printable(line))

        config = self._config
        read_fd, write_fd = os.pipe()
        threading.Thread(target=drain_stderr, daemon=True).start()
        program, *args = config.command
        server = StdioServerParameters(command=program, args=args, env=config.env, cwd=config.cwd)
        return stdio_client(server, errlog=stack.enter_context(open(write_fd, "w")))


@functools.cache
def import_sdk() -> None:
    """Import the MCP SDK, and install the filter on its loggers."""
    with require_extra("mcp", "An MCPServer"):
        import httpcore2  # noqa: F401 (The import registers its loggers.)
        import mcp  # noqa: F401
    for name in list(logging.root.manager.loggerDict):
        if name == "client" or name.split(".")[0] in ("mcp", "httpx2", "httpcore2"):
            logging.getLogger(name).addFilter(_filter_sdk_log)


def _filter_sdk_log(record: logging.LogRecord) -> bool:
    """Reduce an `MCPServer`'s SDK logs, which contain messages and URLs, to scrubbed warnings."""
    if not scrub_sdk_logs.get():
        return True
    record.msg, record.args = make_printable(scrub_error_text(str(record.msg)[:2000]))[:200], ()
    record.exc_info = None
    return record.levelno >= logging.WARNING


async def _close_open_sessions() -> None:
    # A forked process inherits its parent's sessions, which belong to another event loop.
    loop = asyncio.get_running_loop()
    sessions = [session for session in _open_sessions if session.task.get_loop() is loop]
    await asyncio.gather(*(session.close() for session in sessions))


add_exit_callback(_close_open_sessions)
