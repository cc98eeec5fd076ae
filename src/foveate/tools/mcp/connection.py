"""Maintains a working session with one MCP server, and describes its failures."""

import asyncio
import os
import time
from typing import Any

from foveate.concurrency.calls import call_function
from foveate.concurrency.forking import reset_after_fork
from foveate.core.errors import FoveateError
from foveate.core.messages import ToolOutput
from foveate.core.sanitize import scrub_error_text
from foveate.tools.mcp.results import convert_result
from foveate.tools.mcp.session import MCPSession, TransportConfig, import_sdk, scrub_sdk_logs

_HEALTH_CHECK_TIMEOUT_SECONDS = 10
# After a timeout, runs start with the previous tool list for this long instead of waiting again.
_REFRESH_BACKOFF_SECONDS = 30
_MIN_SECRET_LENGTH = 8


class MCPServerError(FoveateError):
    """An MCP server could not be started or reached, or does not have a requested tool.

    Attributes:
        server: The `name` of the `MCPServer`.
    """

    server: str


class MCPConnection:
    """Opens an `MCPSession` on demand, and replaces the session when it stops responding.

    Call every coroutine method through `run_in_background`.

    Attributes:
        tool_definitions: The server's most recent tool list, or None before it first connects.
        instructions: The instructions that the server sent most recently.
    """

    def __init__(
        self, name: str, config: TransportConfig, connect_timeout: float, call_timeout: float
    ) -> None:
        self.tool_definitions: list[Any] | None = None
        self.instructions = ""
        self._name, self._config = name, config
        self._connect_timeout, self._call_timeout = connect_timeout, call_timeout
        self.reset()
        reset_after_fork(self, MCPConnection.reset)

    def reset(self) -> None:
        """Discard the session without closing it, as a forked child must: the parent owns it."""
        self._session: MCPSession | None = None
        self._lock = asyncio.Lock()
        self._tools_changed = self._needs_health_check = False
        self._active_call_count = 0
        self._next_refresh_time = 0.0

    @property
    def has_session(self) -> bool:
        """Whether a session was ever started. That session may have ended."""
        return self._session is not None

    async def refresh_tools(self) -> None:
        """Update `tool_definitions` and `instructions`, reconnecting if the server has restarted.

        Raises:
            MCPServerError: The server could not be started or reached.
        """
        if self.tool_definitions is not None and time.monotonic() < self._next_refresh_time:
            return
        scrub_sdk_logs.set(True)
        session = self._session
        # A subprocess's exit ends its session, but an HTTP server restarts without any signal.
        if session and session.is_open and (self._config.url or self._tools_changed):
            try:
                await self._refetch_tools(session)
            except TimeoutError:
                self._next_refresh_time = time.monotonic() + _REFRESH_BACKOFF_SECONDS
                return
            except Exception:
                if not self._active_call_count:
                    session.stop()
        await self.ensure_connected()

    async def ensure_connected(self) -> Any:
        """Return the SDK client of an open session, starting a new session if necessary.

        Raises:
            MCPServerError: The server could not be started or reached.
        """
        scrub_sdk_logs.set(True)
        async with self._lock:
            session = self._session
            if session and session.is_open and self._needs_health_check:
                # Reconnecting discards the server's state, such as a browser's pages. After a
                # failed call, reuse the session if the server still lists its tools.
                try:
                    await self._refetch_tools(session)
                except Exception:
                    session.stop()
            if session and session.is_open:
                return session.client
            # The import is slow, and `run_sync` shares this event loop, so it runs in a thread.
            await call_function(import_sdk)
            await self.close()
            self._session = session = MCPSession(self._config, self._mark_tools_changed)
            try:
                async with asyncio.timeout(self._connect_timeout):
                    await self._fetch_tools(await session.wait_until_open())
                return session.client
            except asyncio.CancelledError:
                session.stop()
                raise
            except Exception as error:
                if isinstance(error, TimeoutError):
                    self._next_refresh_time = time.monotonic() + _REFRESH_BACKOFF_SECONDS
                problem = self._describe_connect_error(error, session.http_error_status)
            await self.close()
        # Raised outside the `except` block, so that the SDK's error is not its `__context__`.
        message = f"Cannot connect to the MCP server {self._name!r}: {problem}"
        raise MCPServerError(message, server=self._name)

    async def call_tool(self, name: str, params: dict[str, Any], retry: bool = True) -> ToolOutput:
        """Call one of the server's tools.

        Args:
            name: The server's name for the tool.
            params: The arguments of the call.
            retry: Whether to repeat the call once if the server no longer has the session.

        Returns:
            The converted result, or an unsuccessful output that describes the failure.

        Raises:
            MCPServerError: The server could not be started or reached.
        """
        client = await self.ensure_connected()
        from mcp.shared import exceptions

        self._active_call_count += 1
        try:
            result = await asyncio.wait_for(client.call_tool(name, params), self._call_timeout)
        except BaseException as error:
            self._needs_health_check = True
            match error:
                case exceptions.SessionNotFoundError() if retry:
                    # The server has restarted and rejected the call without executing it.
                    return await self.call_tool(name, params, retry=False)
                case TimeoutError():
                    problem = f"timed out after {self._call_timeout:g} s. The call may have run."
                case exceptions.ConnectionClosedError():
                    problem = "disconnected. The call may have run. The next one will reconnect."
                case exceptions.MCPError():
                    problem = f"returned an error: {self._scrub_secrets(error.message)}"
                case Exception():
                    problem = f"returned an invalid response ({type(error).__name__})."
                case _:
                    raise
            return ToolOutput(f"The MCP server {self._name!r} {problem}", success=False)
        finally:
            self._active_call_count -= 1
        return convert_result(result.model_dump(by_alias=True, exclude_unset=True))

    async def close(self) -> None:
        """End the current session, and wait for its subprocess or HTTP client to close."""
        if self._session:
            await self._session.close()

    def schedule_close(self) -> None:
        """Start closing the current session without waiting. This method is thread-safe."""
        if session := self._session:
            session.task.get_loop().call_soon_threadsafe(session.stop)

    async def _refetch_tools(self, session: MCPSession) -> None:
        async with asyncio.timeout(min(self._call_timeout, _HEALTH_CHECK_TIMEOUT_SECONDS)):
            await session.refresh_server_info()
            await self._fetch_tools(session.client)

    async def _fetch_tools(self, client: Any) -> None:
        definitions, cursor = [], None
        self._tools_changed = self._needs_health_check = False
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursor, cache_mode="bypass")
            definitions += page.tools
            if not (cursor := page.next_cursor):
                break
        self.tool_definitions, self.instructions = definitions, client.instructions or ""

    def _mark_tools_changed(self) -> None:
        self._tools_changed = True

    def _describe_connect_error(self, error: Exception, status: int | None) -> str:
        """Describe `error` without its message, which may contain a path, a URL or a header."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        remedy = "Check its command, or pass show_stderr=True to see what it prints."
        if self._config.url:
            remedy = "Check that it is running, and its url, headers and auth."
        if isinstance(error, TimeoutError):
            return f"it exceeded the connect_timeout of {self._connect_timeout:g} s. {remedy}"
        if status:
            return f"it returned HTTP {status}. {remedy}"
        if isinstance(error, OSError) and self._config.command:
            program = os.path.basename(self._config.command[0])[:100]
            return f"cannot run {program!r} ({error.strerror}). Check its command and cwd."
        return f"the handshake failed ({type(error.__cause__ or error).__name__}). {remedy}"

    def _scrub_secrets(self, text: str) -> str:
        values = [*self._config.env.values(), *self._config.headers.values()]
        values += [self._session.authorization] if self._session else []
        for token in (token for value in values for token in value.split()):
            if len(token) >= _MIN_SECRET_LENGTH:
                text = text.replace(token, "...")
        return scrub_error_text(text[:2000])
