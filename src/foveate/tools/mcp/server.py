"""`MCPServer`, the tool source that exposes the tools of one MCP server to an agent."""

import functools
import hashlib
import os
import re
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from foveate.concurrency.background_loop import run_in_background
from foveate.core.errors import FoveateError
from foveate.core.messages import ToolOutput
from foveate.core.optional_imports import require_extra
from foveate.core.request import ToolSpec
from foveate.tools.context import ToolCallContext
from foveate.tools.mcp.connection import MCPConnection, MCPServerError
from foveate.tools.mcp.session import TransportConfig
from foveate.tools.mcp.tool_list import is_visible_to_model
from foveate.tools.tool import Tool

if TYPE_CHECKING:
    import httpx2


class MCPServer:
    """An MCP server, for an agent's `tools` list.

    The connection opens on first use and reopens after it is lost.

    Args:
        name: The prefix of the tool names. The model calls each tool as `<name>__<tool>`.
        command: The program and arguments of a server that uses the stdio transport.
        url: The endpoint of a server that uses the streamable HTTP transport.
        env: Environment variables for `command`, in addition to the few that the subprocess
            inherits, such as PATH and HOME.
        cwd: The working directory for `command`.
        headers: HTTP headers to send with each request to `url`.
        auth: An `httpx2.Auth` for `url`, such as an OAuth flow from `mcp.client.oauth`.
        connect_timeout: The time limit in seconds for connecting and listing the tools.
        call_timeout: The time limit in seconds for one tool call.
        tools: The tools to expose, by the server's names for them. The default is all tools.
        approval: The tools whose calls wait for `submit_approval`, or True for all tools.
        idempotent: The tools that may run again after a crash, or True for all tools. Their
            calls execute concurrently, and all others in order. The server's own annotations are
            not trusted.
        show_stderr: Whether to copy the subprocess's stderr to this process's stderr, with
            control characters replaced.

    Raises:
        TypeError: `command`, `tools`, `approval` or `idempotent` is a string, or `auth` is not an
            `httpx2.Auth`.
        ValueError: `name` is empty, there is not exactly one of `command` and `url`, `url` is not
            an HTTP URL, an option belongs to the other transport, or a timeout is not positive.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        auth: "httpx2.Auth | None" = None,
        connect_timeout: float = 30,
        call_timeout: float = 120,
        tools: Collection[str] | None = None,
        approval: bool | Collection[str] = False,
        idempotent: bool | Collection[str] = False,
        show_stderr: bool = False,
    ) -> None:
        lists = {"command": command, "tools": tools, "approval": approval, "idempotent": idempotent}
        for parameter, value in lists.items():
            if isinstance(value, str):
                raise TypeError(f"{parameter} must be a list of strings, got a single string.")
        if not name:
            raise ValueError(f"name must be a non-empty string, got {name!r}.")
        if bool(command) == bool(url):
            raise ValueError(
                f"Pass exactly one of command and url, got {'both' if url else 'neither'}."
            )
        if url and not url.lower().startswith(("http://", "https://")):
            raise ValueError("url must start with http:// or https://.")
        if url and (env or cwd):
            raise ValueError("env and cwd apply only to command, and cannot be used with url.")
        if command and (headers or auth is not None):
            raise ValueError("headers and auth apply only to url, and cannot be used with command.")
        if auth is not None:
            _validate_auth(auth)
        timeouts = {"connect_timeout": connect_timeout, "call_timeout": call_timeout}
        for parameter, seconds in timeouts.items():
            if seconds <= 0:
                raise ValueError(f"{parameter} must be greater than 0, got {seconds}.")
        self.name = name
        self._allowed_tools, self._approval, self._idempotent = tools, approval, idempotent
        config = TransportConfig(
            command=[os.fspath(argument) for argument in command or ()],
            env=dict(env or {}),
            cwd=os.fspath(cwd) if cwd else None,
            url=url or "",
            headers=dict(headers or {}),
            auth=auth,
            show_stderr=show_stderr,
        )
        self._connection = MCPConnection(name, config, connect_timeout, call_timeout)
        self._definitions: list[Any] | None = None
        self._tools: Sequence[Tool] = ()
        weakref.finalize(self, self._connection.schedule_close)

    @property
    def instructions(self) -> str:
        """The server's usage instructions for a model, or "". `list_tools` updates the value."""
        return self._connection.instructions

    def __repr__(self) -> str:
        return f"<MCPServer {self.name}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the subprocess or end the HTTP session. A later tool call reconnects."""
        if self._connection.has_session:
            await run_in_background(self._connection.close())

    async def list_tools(self) -> Sequence[Tool]:
        """List the server's tools, connecting first if necessary.

        Returns:
            The exposed tools. If a server that connected earlier is unavailable, they are the
            tools that it listed last.

        Raises:
            MCPServerError: The server has never connected and cannot connect now, or `tools`,
                `approval` or `idempotent` names a tool that the server does not have.
            MissingExtraError: The `mcp` extra is not installed.
        """
        connection = self._connection
        try:
            await run_in_background(connection.refresh_tools())
        except MCPServerError:
            # If the server connected before, only calls to its tools fail, not every run.
            if connection.tool_definitions is None:
                raise
        if (definitions := connection.tool_definitions or []) != self._definitions:
            self._tools, self._definitions = self._build_tools(definitions), definitions
        return self._tools

    def _build_tools(self, definitions: list[Any]) -> Sequence[Tool]:
        by_name = {definition.name: definition for definition in definitions}
        selections = {
            "tools": self._allowed_tools,
            "approval": self._approval,
            "idempotent": self._idempotent,
        }
        for parameter, selection in selections.items():
            # A misspelled name in `approval` would let the real tool run without approval.
            if isinstance(selection, Collection) and (unknown := set(selection) - set(by_name)):
                raise MCPServerError(
                    f"The MCP server {self.name!r} has no tool {min(unknown)!r}, which is listed "
                    f"in {parameter}. The available tools are {sorted(by_name)}.",
                    server=self.name,
                )
        names = make_tool_names(self.name, by_name)
        return tuple(
            Tool(
                spec=ToolSpec(names[name], tool.description or tool.title or "", tool.input_schema),
                function=functools.partial(self._call_tool, name),
                idempotent=_is_selected(name, self._idempotent),
                approval=_is_selected(name, self._approval),
                timeout_seconds=None,  # MCPConnection applies connect_timeout and call_timeout.
                origin="mcp",
                sequence=None if _is_selected(name, self._idempotent) else f"mcp:{self.name}",
            )
            for name, tool in by_name.items()
            if is_visible_to_model(tool)
            and (self._allowed_tools is None or name in self._allowed_tools)
        )

    async def _call_tool(self, name: str, context: ToolCallContext) -> ToolOutput:
        try:
            return await run_in_background(self._connection.call_tool(name, context.params))
        except FoveateError as error:
            return ToolOutput(str(error), success=False)


def make_tool_names(server_name: str, tool_names: Collection[str]) -> dict[str, str]:
    """Map a server's tool names to unique prefixed names that every vendor accepts.

    The result does not depend on the order of `tool_names`.
    """
    invalid = re.compile(r"^(?=[0-9-])|[^A-Za-z0-9_-]")
    names = {tool: invalid.sub("_", f"{server_name}__{tool}") for tool in tool_names}
    name_counts = Counter(names.values())
    for tool, name in names.items():
        if len(name) > 64 or (name_counts[name] > 1 and not name.endswith(f"__{tool}")):
            digest = hashlib.sha256(ascii((server_name, tool)).encode()).hexdigest()
            names[tool] = f"{name[:55]}_{digest[:8]}"
    return names


def _validate_auth(auth: object) -> None:
    with require_extra("mcp", "An MCPServer"):
        import httpx2
    if not isinstance(auth, httpx2.Auth):
        raise TypeError(
            f"auth must be an httpx2.Auth, got {type(auth).__name__}. Pass a token in headers."
        )


def _is_selected(name: str, selection: bool | Collection[str]) -> bool:
    return selection if isinstance(selection, bool) else name in selection
