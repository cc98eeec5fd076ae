"""Prepares the server tool parts of a reply for the model that issued them, or for another."""

import msgspec
from msgspec.structs import replace

from foveate.core.attachments import MediaRef
from foveate.core.messages import (
    Message,
    Part,
    ServerPart,
    ServerToolCall,
    ServerToolResult,
    SourceCitation,
)
from foveate.core.sanitize import quote_attribute, wrap_in_frame


def format_server_part(part: ServerToolCall | ServerToolResult) -> str:
    if isinstance(part, ServerToolCall):
        params = msgspec.json.encode(part.params).decode()
        return f"\n[I called the tool {quote_attribute(part.name)} with {params}]\n"
    lines = ["" if part.success else "The call failed.", part.text, *part.file_ids]
    text = "\n".join(filter(None, lines))
    return f"\n{wrap_in_frame('tool_output', text, tool=part.name)}\n" if text else ""


def format_sources(message: Message) -> str:
    citations = (part for part in message.parts if isinstance(part, SourceCitation))
    sources = dict.fromkeys(" ".join(filter(None, (c.title, c.url))) for c in citations)
    text = "\n".join(filter(None, sources))
    return f"\n{wrap_in_frame('context', text, kind='sources')}" if text else ""


def adapt_reply(message: Message, profile_key: str) -> Message:
    """Return `message` with text instead of its server parts, unless this model issued them.

    If a tool's files then have to be sent in a user turn, the result has the origin "tool".
    """
    if not (message.issuer and any(isinstance(part, ServerPart) for part in message.parts)):
        return message
    parts: list[Part] = []
    if message.issuer == profile_key:
        # A block that only refers to files in the vendor's store needs no bytes.
        remote_ids = list_file_ids(message, embedded=False) - list_file_ids(message, embedded=True)
        parts += [p for p in message.parts if not isinstance(p, MediaRef) or p.id not in remote_ids]
    else:
        for part in message.parts:
            if isinstance(part, ServerToolCall | ServerToolResult):
                parts.append(format_server_part(part))
            elif not isinstance(part, SourceCitation):
                parts.append(part)
        # Vendors require the text of a reply to precede its tool calls.
        parts = sorted([*parts, format_sources(message)], key=message.calls.__contains__)
        if any(isinstance(part, ServerToolResult) and part.file_ids for part in message.parts):
            message = replace(message, origin="tool")
    return replace(message, parts=tuple(parts))


def list_file_ids(message: Message, *, embedded: bool) -> set[str]:
    results = (part for part in message.parts if isinstance(part, ServerToolResult))
    return {id for result in results if result.embeds_files == embedded for id in result.file_ids}
