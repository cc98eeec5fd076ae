"""The `@tool` decorator, and the two types in an agent's `tools`: `Tool` and `ToolSource`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self, overload, runtime_checkable

from foveate.concurrency.calls import call_function
from foveate.core.request import ToolSpec
from foveate.tools.context import ToolCallContext, ToolTarget
from foveate.tools.signature import Signature

DEFAULT_SEQUENCE = "default"


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A function that a model can call. Create one with `@tool`.

    Attributes:
        spec: The name, description and JSON schema that the model receives.
        function: The implementation. It receives the validated arguments as keywords, or only the
            `ToolCallContext` if `signature` is None.
        signature: Validates the model's arguments and resolves attachment ids.
        target: Where the tool executes: "server", "client" or "human".
        idempotent: Whether the tool may run again after a crash left its outcome unknown.
        approval: Whether each call waits for `submit_approval`.
        timeout_seconds: The time limit for one call, or None for no limit.
        origin: With "mcp", an unusable attachment in the result becomes a placeholder and the
            call still succeeds.
        has_remote_description: Whether the description came from another party, such as an A2A
            agent's card.
        sequence: The calls of one reply whose tools have the same value execute in order, and
            stop at the first failure. With None, calls execute concurrently.

    Raises:
        ValueError: The name or `target` is invalid.
    """

    spec: ToolSpec
    function: Callable[..., Any]
    signature: Signature | None = None
    target: ToolTarget = "server"
    idempotent: bool = False
    approval: bool = False
    timeout_seconds: float | None = 120
    origin: Literal["tool", "mcp"] = "tool"
    has_remote_description: bool = False
    sequence: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ValueError(
                "A tool name must have 1 to 64 characters from A-Z, a-z, 0-9, _ and -, "
                f"got {self.name!r}."
            )
        if self.target not in ("server", "client", "human"):
            raise ValueError(f"target must be 'server', 'client' or 'human', got {self.target!r}.")

    @property
    def name(self) -> str:
        """The name by which the model calls the tool."""
        return self.spec.name

    @property
    def is_remote(self) -> bool:
        """Whether another party wrote the description, which guardrails then scan."""
        return self.origin == "mcp" or self.has_remote_description

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the undecorated function directly, for example from a unit test."""
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Bind a decorated method to `instance`."""
        if instance is None or self.signature is None:
            return self
        return replace(self, function=self.function.__get__(instance, owner))

    async def invoke(self, context: ToolCallContext) -> Any:
        """Validate the arguments of a call and execute the function.

        Args:
            context: The call, whose `params` are the model's arguments.

        Returns:
            The function's return value.

        Raises:
            InvalidArgumentsError: The arguments do not match the schema.
        """
        if self.signature is None:
            return await call_function(self.function, context)
        return await call_function(self.function, **await self.signature.bind_arguments(context))


@runtime_checkable
class ToolSource(Protocol):
    """Provides tools that are known only after connecting, such as those of an MCP server."""

    async def list_tools(self) -> Sequence[Tool]:
        """Return the current tools. The agent calls this whenever a run starts or resumes."""

    async def aclose(self) -> None:
        """Close the connections and subprocesses that this source has opened."""


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    target: ToolTarget = "server",
    idempotent: bool = False,
    approval: bool = False,
    timeout_seconds: float | None = 120,
    *,
    name: str | None = None,
    sequential: bool = False,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    target: Any = "server",
    idempotent: bool = False,
    approval: bool = False,
    timeout_seconds: float | None = 120,
    *,
    name: str | None = None,
    sequential: bool = False,
) -> Any:
    """Decorate a sync or async function as a tool. Both `@tool` and `@tool(...)` are valid.

    The function's type hints and docstring become the schema and description for the model.

    Args:
        target: Where the tool executes. "server" calls the function. "client" and "human" pause
            the run until the result is submitted.
        idempotent: Whether the tool may run again after a crash left its outcome unknown.
        approval: Whether each call waits for `submit_approval`.
        timeout_seconds: The time limit after which a call fails, or None for no limit. A sync
            function cannot be interrupted: its thread continues, and its result is discarded.
        name: The name by which the model calls the tool. The default is the function's name.
        sequential: Whether the tool shares state with the other sequential tools. Their calls
            execute in the model's order, and those after a failed call are not executed.

    Returns:
        A decorator that returns a `Tool`, or the `Tool` itself when used as `@tool`.

    Raises:
        TypeError: The function has a positional-only or variadic parameter.
        ValueError: `name` or `target` is invalid.
    """
    if callable(target):
        return tool(
            "server", idempotent, approval, timeout_seconds, name=name, sequential=sequential
        )(target)

    def make_tool(function: Callable[..., Any]) -> Tool:
        signature = Signature(function)
        return Tool(
            spec=ToolSpec(name or signature.name, signature.description, signature.schema),
            function=function,
            signature=signature,
            target=target,
            idempotent=idempotent,
            approval=approval,
            timeout_seconds=timeout_seconds,
            sequence=DEFAULT_SEQUENCE if sequential else None,
        )

    return make_tool
