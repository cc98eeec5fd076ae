"""The provider contract: the request that a provider receives, and the events that it yields."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import pybase64
from msgspec import Struct

from foveate.core.attachments import Attachment, Detail
from foveate.core.errors import ProviderError
from foveate.core.messages import (
    Reasoning,
    ServerPart,
    ServerToolCall,
    ServerToolResult,
    StopReason,
    ToolCall,
)
from foveate.core.notices import Notice
from foveate.core.profile import Profile
from foveate.core.usage import Usage


class Media(Struct, frozen=True):
    """One rendition of an attachment, in a format that the model's profile accepts.

    Attributes:
        kind: "image", "pdf", "audio" or "video".
        media_type: The rendition's type, which may differ from the original's.
        base64: The encoded bytes. Every API format needs base64, so the raw bytes are not retained.
        id: The id of the attachment that it was derived from.
        sha256: The hash of the decoded bytes.
        name: The attachment's file name.
        detail: The image detail that the caller requested.
        width: An image's width in pixels.
        height: An image's height in pixels.
    """

    kind: Literal["image", "pdf", "audio", "video"]
    media_type: str
    base64: bytes
    id: str
    sha256: str = ""
    name: str | None = None
    detail: Detail | None = None
    width: int = 0
    height: int = 0

    @property
    def data(self) -> bytes:
        """The decoded bytes."""
        return pybase64.b64decode(self.base64)

    def __repr__(self) -> str:
        return f"<Media {self.id} {self.media_type} {len(self.base64) * 3 // 4:,} bytes>"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("id", self.id), ("media_type", self.media_type)]


class Outcome(Struct, frozen=True):
    """The result of one tool call, as the model receives it.

    Attributes:
        call_id: The id of the call.
        name: The tool's name.
        success: Whether the call succeeded.
        parts: At least one part. Each `Media` follows its text label.
        call: The call, if it is a computer action.
    """

    call_id: str
    name: str
    success: bool
    parts: tuple[str | Media, ...]
    call: ToolCall | None = None


class ServerBlock(Struct, frozen=True):
    """A server tool's call, result or citation, on its way back to the model that issued it.

    Attributes:
        data: The `data` of the part.
        text: The same content as text, for an API format that cannot replay `data`.
        files: For each file that the block embeds, its rendition or the text that replaces it.
        container: The id of the vendor's code sandbox, unless it has expired.
    """

    data: Any
    text: str = ""
    files: tuple[str | Media, ...] = ()
    container: str = ""


@dataclass(slots=True, eq=False)
class Turn:
    """One turn, as the model receives it. No turn is empty, and no text in it is blank.

    Consecutive turns may have the same role, and a user turn may follow a tool turn.

    Attributes:
        role: "user", "assistant" or "tool".
        parts: In a user turn, text and `Media`. In an assistant turn, text, tool calls, and the
            reasoning and server blocks that this model issued. In a tool turn, one `Outcome` for
            each call of the preceding turn, in the same order.
        encoded: A cache for the provider's encoding of this turn. Each request reuses the same
            `Turn` object until its content changes.
        encoded_prefix: A cache for the provider's encoding of all the turns before this one.
    """

    role: Literal["user", "assistant", "tool"]
    parts: tuple[str | Media | ToolCall | Reasoning | Outcome | ServerBlock, ...]
    encoded: Any = field(default=None, init=False, repr=False)
    encoded_prefix: Any = field(default=None, init=False, repr=False)

    @property
    def contents(self) -> list[str | Media]:
        """The text and media, including those inside tool results."""
        contents: list[str | Media] = []
        for part in self.parts:
            if isinstance(part, str | Media):
                contents.append(part)
            elif isinstance(part, Outcome):
                contents += part.parts
            elif isinstance(part, ServerBlock):
                contents += part.files
        return contents

    @property
    def text(self) -> str:
        """The text in `contents`, joined by newlines."""
        return "\n".join(part for part in self.contents if isinstance(part, str))

    @property
    def media(self) -> list[Media]:
        """The media in `contents`."""
        return [part for part in self.contents if isinstance(part, Media)]


class ToolSpec(Struct, frozen=True):
    """A tool's declaration to the model.

    Attributes:
        name: The name by which the model calls it.
        description: What it does.
        parameters: The JSON schema of its arguments.
    """

    name: str
    description: str
    parameters: dict[str, Any]


class NativeToolSpec(ToolSpec, frozen=True):
    """A tool that is declared as the vendor's own: the computer, or a server tool.

    A provider without a computer-use tool treats the computer as an ordinary function. A provider
    receives a server tool only if its `supports_server_tool(spec, request)` method returns true.

    Attributes:
        screenshot_size: For the computer, the width and height of its screenshots.
        action_types: For the computer, the actions that it supports.
    """

    screenshot_size: tuple[int, int] = (0, 0)
    action_types: tuple[str, ...] = ()

    @property
    def is_server_tool(self) -> bool:
        """Whether the vendor executes it."""
        return not self.action_types


class Request(Struct, frozen=True):
    """One vendor-neutral request.

    Attributes:
        turns: The conversation.
        system: The system prompt.
        tools: The tools that the model may call.
        output_schema: The JSON schema of the answer, which is always an object. The provider
            adapts it to its vendor's rules.
        max_tokens: An output limit below the provider's own, set for probes and summaries.
        minimal_reasoning: Whether to use the lowest reasoning effort that the model accepts.
    """

    turns: Sequence[Turn]
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    max_tokens: int | None = None
    minimal_reasoning: bool = False


class Delta(Struct, frozen=True):
    """An increment of a streamed reply.

    Attributes:
        type: "text_delta", "reasoning_delta", "server_tool", or "retry", which invalidates all
            earlier deltas.
        text: The new text, or the reason for the retry.
        part: For "server_tool", a call or result that the reply will also contain.
    """

    type: Literal["text_delta", "reasoning_delta", "server_tool", "retry"]
    text: str
    part: ServerToolCall | ServerToolResult | None = None


class ServerToolFiles(Struct, frozen=True):
    """A server tool's result in a reply, with the files that the run has yet to store."""

    result: ServerToolResult
    files: tuple[Attachment, ...]


ReplyPart = str | ToolCall | Reasoning | Attachment | ServerPart | ServerToolFiles


class Reply(Struct, frozen=True):
    """A complete reply. A stream that ends without one has failed.

    Attributes:
        parts: Text, tool calls, reasoning, generated files and server tool parts, in order.
        stop_reason: Why the model stopped.
        usage: The token counts, if the vendor reported them.
        cost_usd: The cost, if the vendor reported it.
        notices: What the provider omitted from the request or could not decode in the reply.
    """

    parts: tuple[ReplyPart, ...]
    stop_reason: StopReason = "end_turn"
    usage: Usage | None = None
    cost_usd: float | None = None
    notices: tuple[Notice, ...] = ()

    @property
    def text(self) -> str:
        """The text parts, concatenated."""
        return "".join(part for part in self.parts if isinstance(part, str))


class Provider(Protocol):
    """The interface of a model endpoint. It receives only what its profile declares."""

    async def profile(self) -> Profile:
        """Describe the model.

        Returns:
            The model's capabilities and limits.
        """

    def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Send one request.

        Args:
            request: The conversation, tools and output schema.

        Yields:
            Any number of `Delta` objects, and then one `Reply`.

        Raises:
            ProviderError: If the request failed.
        """


async def request_reply(provider: Provider, request: Request) -> Reply:
    """Send `request`, discard the deltas and return the reply."""
    async with aclosing(provider.stream(request)) as events:
        replies = [event async for event in events if isinstance(event, Reply)]
    if not replies:
        raise ProviderError("The provider's stream ended without a reply.")
    return replies[-1]
