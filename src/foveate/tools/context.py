"""The per-call values that tools and tool hooks receive and return."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, Self, cast

from typing_extensions import TypeVar

from foveate.core.attachments import Attachment, ExportedAttachment, MediaRef
from foveate.core.messages import ToolOutput

ToolTarget = Literal["server", "client", "human"]
Deps = TypeVar("Deps", default=Any, covariant=True)


class AttachmentAccess(Protocol):
    """Resolves attachment ids within one conversation. Tools have no other access by id."""

    async def resolve_ref(self, id: str) -> MediaRef:
        """Return the reference of the attachment `id`.

        Raises:
            LookupError: The attachment is unknown, purged or blocked by a guardrail. The message
                is written for the model.
        """

    async def load_attachment(self, id: str) -> Attachment:
        """Return the attachment `id` with its original bytes.

        Raises:
            LookupError: The attachment is unknown, purged or blocked by a guardrail.
        """

    async def export_attachment(self, id: str) -> ExportedAttachment:
        """Return the attachment `id` without metadata, scanned and masked, for a third party.

        Raises:
            LookupError: The attachment is unknown, purged or blocked by a guardrail.
        """

    async def search_attachments(self, query: str, id: str | None, limit: int) -> ToolOutput:
        """Implement the `search_file` tool."""

    async def query_attachment(self, id: str, sql: str) -> ToolOutput:
        """Implement the `query_table` tool."""

    def fit_image_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the largest size within `width` and `height` that the model receives unchanged."""

    def to_original(self, id: str, x: float, y: float) -> tuple[int, int]:
        """Implement `ToolCallContext.to_original`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCallContext(Generic[Deps]):
    """Describes one tool call.

    The `before_tool` hook receives this object, and so does a tool parameter annotated with this
    type. That parameter is hidden from the model.

    Attributes:
        run_id: The id of the run that made the call.
        call_id: The id of the call within the run.
        tool_name: The name of the tool.
        params: The arguments from the model.
        target: Where the tool executes: "server", "client" or "human".
        tenant_id: The tenant that owns the run.
        iteration: The iteration of the agent loop that made the call.
        parts: The attachments whose ids appear as complete string values in `params`.
        attachments: Resolves the ids of this conversation's attachments.
        screenshot_size: For a computer action, the size of the image that its coordinates refer to.
        deps: The agent's `deps`, whose type is the parameter in `ToolCallContext[Deps]`.
        metadata: The run's metadata. In a sub-agent, that of the top-level run.
    """

    run_id: str
    call_id: str
    tool_name: str
    params: dict[str, Any]
    target: ToolTarget
    tenant_id: str | None
    iteration: int
    parts: tuple[MediaRef, ...]
    attachments: AttachmentAccess = field(repr=False)
    screenshot_size: tuple[int, int] | None = None
    deps: Deps = field(default=cast(Any, None), repr=False)
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def idempotency_key(self) -> str:
        """A key that is unique to this call and identical for every attempt to execute it."""
        call = repr((self.tenant_id, self.run_id, self.call_id))
        return hashlib.sha256(call.encode()).hexdigest()[:32]

    def to_original(self, id: str, x: float, y: float) -> tuple[int, int]:
        """Map a point from the image that the model received to the original image.

        Args:
            id: The id of the image.
            x: The horizontal coordinate in the image that the model received.
            y: The vertical coordinate in the image that the model received.

        Returns:
            The `(x, y)` pixel coordinates in the original, after its orientation is applied.
        """
        return self.attachments.to_original(id, x, y)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolResultContext(Generic[Deps]):
    """The argument of the `tool_result_transform` hook, whose return value replaces `result`.

    Attributes:
        tool_name: The name of the tool.
        call_id: The id of the call within the run.
        params: The arguments from the model.
        result: The value that the tool returned.
        tenant_id: The tenant that owns the run.
        deps: The agent's `deps`.
        metadata: The run's metadata. In a sub-agent, that of the top-level run.
    """

    tool_name: str
    call_id: str
    params: dict[str, Any]
    result: Any
    tenant_id: str | None
    deps: Deps = field(default=cast(Any, None), repr=False)
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ToolDecision:
    """The return value of the `before_tool` hook. Returning None is equivalent to `allow()`.

    Attributes:
        action: How to handle the call.
        reason: The explanation for "deny" or "require_approval".
        result: The tool result for "substitute".
    """

    action: Literal["allow", "deny", "require_approval", "substitute"]
    reason: str | None = None
    result: Any = None

    @classmethod
    def allow(cls) -> Self:
        """Allow the call. A tool declared with `approval=True` still waits for approval."""
        return cls("allow")

    @classmethod
    def deny(cls, reason: str | None = None) -> Self:
        """Fail the call without executing the tool.

        Args:
            reason: An explanation for the model.
        """
        return cls("deny", reason)

    @classmethod
    def require_approval(cls, reason: str | None = None) -> Self:
        """Pause the run until `submit_approval` approves or denies the call.

        Args:
            reason: An explanation for the approver.
        """
        return cls("require_approval", reason)

    @classmethod
    def substitute(cls, result: Any) -> Self:
        """Complete the call without executing the tool.

        Args:
            result: The result for the model, which may be a `ToolOutput`.
        """
        return cls("substitute", result=result)
