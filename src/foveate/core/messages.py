"""The vendor-neutral conversation: stored messages, and the input types that callers supply."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

from msgspec import Struct

from foveate.core.attachments import Attachment, MediaRef, Origin

Content = str | Attachment | MediaRef
UserInput = Content | Sequence[Content]
StopReason = Literal[
    "end_turn",
    "tool_use",
    "max_tokens",
    "stop_sequence",
    "content_filter",
    "refusal",
    "pause_turn",
    "other",
]
INCOMPLETE_STOP_REASONS = ("max_tokens", "content_filter", "refusal", "pause_turn", "other")
"""A run whose last reply has one of these ends as `incomplete`."""
DECLINED_STOP_REASONS = ("refusal", "content_filter")
"""The model, or its vendor's content filter, declined to answer."""


class RunStatus(StrEnum):
    """The status of a run. Each member equals its lowercase string."""

    RUNNING = "running"
    WAITING_CLIENT_TOOL = "waiting_client_tool"
    WAITING_HUMAN_INPUT = "waiting_human_input"
    WAITING_APPROVAL = "waiting_approval"
    SUCCESS = "success"
    INCOMPLETE = "incomplete"
    MAX_ITERATIONS = "max_iterations"
    BUDGET_EXCEEDED = "budget_exceeded"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"
    ERROR = "error"

    @property
    def waiting(self) -> bool:
        """Whether the run is paused until something is submitted."""
        return self.startswith("waiting")

    @property
    def finished(self) -> bool:
        """Whether the run has ended, successfully or not."""
        return self is not RunStatus.RUNNING and not self.waiting


ANSWERED_STATUSES = (RunStatus.SUCCESS, RunStatus.INCOMPLETE)
"""The statuses in which the text of a run's last reply is its answer."""


class ToolCall(Struct, frozen=True, omit_defaults=True, tag="call"):
    """The model's request to run a tool.

    Attributes:
        name: The tool's name.
        params: The arguments, as JSON data.
        id: The vendor's id. If it is empty or already used, the run assigns a unique one.
        error: Why the arguments could not be parsed. Such a call fails without being executed.
        safety_checks: The vendor's warnings about a computer action. Such a call needs approval.
        screenshot_size: For a computer action, the size of the image that its coordinates refer to.
        native: A computer action as the vendor wrote it, for replay to the same model.
    """

    name: str
    params: dict[str, Any] = {}
    id: str = ""
    error: str | None = None
    safety_checks: tuple[str, ...] = ()
    screenshot_size: tuple[int, int] | None = None
    native: dict[str, Any] | None = None


class Reasoning(Struct, frozen=True, omit_defaults=True, tag="reasoning"):
    """A thinking block, signature or other state that is replayed only to the model that issued it.

    Attributes:
        text: The readable reasoning, if the vendor returns any.
        data: JSON data that only the codec which decoded it interprets.
    """

    text: str = ""
    data: Any = None


class ServerToolCall(Struct, frozen=True, omit_defaults=True, tag="server_call"):
    """A call of a tool that the vendor executed on its own servers.

    Attributes:
        name: "web_search", "web_fetch", "code_execution", or the vendor's name for another tool.
        params: The arguments, in the vendor's own terms.
        id: The vendor's id, which the result repeats.
        data: The vendor's block, for replay to the same model.
        container: The id of the vendor's code sandbox, if the reply used one.
    """

    name: str
    params: dict[str, Any] = {}
    id: str = ""
    data: Any = None
    container: str = ""


class ServerToolResult(Struct, frozen=True, omit_defaults=True, tag="server_result"):
    """The result of a `ServerToolCall`. After `pause_turn`, it is in the next reply.

    Attributes:
        name: The tool's name.
        call_id: The id of the call.
        text: The readable content, which other models receive.
        success: Whether the call succeeded.
        file_ids: The ids of its files, which follow it in the message. An unusable file has "".
        embeds_files: Whether the vendor's block contained the files instead of referring to them.
        data: The vendor's block without any file's bytes, for replay to the same model.
        container: The id of the vendor's code sandbox, if the reply used one.
    """

    name: str
    call_id: str = ""
    text: str = ""
    success: bool = True
    file_ids: tuple[str, ...] = ()
    embeds_files: bool = False
    data: Any = None
    container: str = ""


class SourceCitation(Struct, frozen=True, omit_defaults=True, tag="source_citation"):
    """A source that the vendor reports for the span `answer[start:end]`.

    Attributes:
        start: The index of the span's first character in the message's text.
        end: The index after its last character.
        url: The source's URL, if it has one.
        title: The source's title or file name.
        cited_text: The passage of the source, if the vendor quotes it.
        data: The vendor's citation, for replay to the same model.
    """

    start: int
    end: int
    url: str | None = None
    title: str | None = None
    cited_text: str | None = None
    data: Any = None


ServerPart = ServerToolCall | ServerToolResult | SourceCitation
Part = str | MediaRef | ToolCall | Reasoning | ServerPart


class Message(Struct, frozen=True, omit_defaults=True):
    """One stored message.

    Attributes:
        role: "user", "assistant" or "tool".
        parts: Text, attachment references, tool calls, reasoning and server tool parts, in order.
        id: Unique within the conversation.
        origin: Where the message's attachments came from.
        call_id: In a tool message, the id of the call that it answers.
        name: In a tool message, the tool's name.
        success: In a tool message, whether the call succeeded.
        issuer: In a reply with vendor-specific parts, the `Profile.key` of the model that wrote it.
        prefix: In a message with reasoning, a digest of the request that the reasoning is bound to.
        masked: The values in this message that a model received only as placeholders, mapped to
            their entity types.
        approved: In a tool message, whether a person approved the call's safety checks.
    """

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    id: str = ""
    origin: Origin = "user"
    call_id: str = ""
    name: str = ""
    success: bool = True
    issuer: str = ""
    prefix: str = ""
    masked: dict[str, str] = {}
    approved: bool = False

    @property
    def text(self) -> str:
        """The text parts, joined."""
        separator = "" if self.role == "assistant" else "\n"
        return separator.join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> tuple[MediaRef, ...]:
        """The attachment references."""
        return tuple(part for part in self.parts if isinstance(part, MediaRef))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The tool calls."""
        return tuple(part for part in self.parts if isinstance(part, ToolCall))


def generate_id() -> str:
    return os.urandom(8).hex()


def make_child_run_id(run_id: str, call_id: str) -> str:
    """Derive a sub-agent's run id from its parent's call, so that a resume finds the same run."""
    return hashlib.sha256(f"{run_id}/{call_id}".encode()).hexdigest()[:32]


def to_contents(user_input: UserInput) -> tuple[Content, ...]:
    """Normalise one part or a list of parts to a tuple, and reject any other type."""
    items = tuple(user_input) if isinstance(user_input, list | tuple) else (user_input,)
    contents = tuple(item for item in items if isinstance(item, Content))
    if len(contents) < len(items):
        type_name = next(type(item).__name__ for item in items if not isinstance(item, Content))
        raise TypeError(
            f"A message must contain only text and attachments, got {type_name}. "
            "Wrap a file in attach(), and pass earlier turns as history= or runs=."
        )
    return contents


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """An earlier turn that the application stores itself and passes in `history=`.

    Attributes:
        role: "user" or "assistant".
        parts: Text and, in a user message, attachments.

    Raises:
        ValueError: If `role` is invalid, or an assistant message contains an attachment.
        TypeError: If a part is neither text nor an attachment.
    """

    role: Literal["user", "assistant"]
    parts: tuple[Content, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", to_contents(self.parts))
        if self.role not in ("user", "assistant"):
            raise ValueError(f"role must be 'user' or 'assistant', got {self.role!r}.")
        if self.role == "assistant" and not all(isinstance(part, str) for part in self.parts):
            raise ValueError("An assistant ChatMessage must contain text only.")

    @classmethod
    def user(cls, content: UserInput) -> Self:
        """Create a user message.

        Args:
            content: Text, an attachment, or a list of both.

        Returns:
            The message.
        """
        return cls("user", to_contents(content))

    @classmethod
    def assistant(cls, text: str) -> Self:
        """Create an assistant message.

        Args:
            text: The assistant's answer.

        Returns:
            The message.
        """
        return cls("assistant", to_contents(text))


@dataclass(frozen=True, slots=True)
class ContextBlock:
    """Text that is sent with one run, and is not replayed in later turns.

    Attributes:
        content: The text.
        kind: A label that the model receives with the text.
        placement: "dynamic" sends it just before the run's input. "stable" sends it at the start
            of the conversation, where the vendor can cache it.
        source: A label for where the text came from, which the model receives.
        metadata: For the application's own use. It is neither sent nor stored.

    Raises:
        TypeError: If `content` is not a string.
        ValueError: If `placement` is invalid.
    """

    content: str
    kind: str = "context"
    placement: Literal["dynamic", "stable"] = "dynamic"
    source: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.content, str):
            raise TypeError(
                f"A ContextBlock must contain text only, got {type(self.content).__name__}. "
                "Put attachments in the message."
            )
        if self.placement not in ("dynamic", "stable"):
            raise ValueError(f"placement must be 'dynamic' or 'stable', got {self.placement!r}.")


@dataclass(frozen=True, slots=True)
class ToolOutput:
    """A tool's return value, when it includes attachments or reports a failure.

    Attributes:
        result: Text or JSON-serialisable data.
        parts: Attachments, which the model receives after `result`.
        success: False marks the call as failed.
    """

    result: Any = None
    parts: Sequence[Attachment | MediaRef] = ()
    success: bool = True


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result of a client tool's call, for `Agent.submit_tool_results`.

    Attributes:
        name: The tool's name.
        call_id: The id of the pending call.
        payload: Text or JSON-serialisable data.
        parts: Attachments, which the model receives after `payload`.
        success: False marks the call as failed.
    """

    name: str
    call_id: str
    payload: Any = ""
    parts: Sequence[Attachment | MediaRef] = ()
    success: bool = True
