"""What the messages do not determine about a request, so that it can be rebuilt from the journal.

These types are stored, under the rules of `core/entries.py`. Each value is stored only when it
changes. Events omit them, because clients may read events and must not learn the prompt.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from foveate.core.messages import Message


class Mask(Struct, frozen=True, array_like=True):
    """`text` replaces the characters from `start` to `end`, which are not stored here."""

    start: int
    end: int
    text: str


TurnMasks = dict[int, tuple[Mask, ...]]
"""The masks of one turn, by the ordinal of the text that they apply to."""


def apply_masks(text: str, masks: Iterable[Mask]) -> str:
    """`masks` must be in order and must not overlap."""
    chunks, position = [], 0
    for mask in masks:
        chunks += [text[position : mask.start], mask.text]
        position = mask.end
    return "".join(chunks) + text[position:]


class Prompt(Struct, frozen=True, omit_defaults=True):
    """The system prompt, including the instructions of MCP servers."""

    text: str
    masks: tuple[Mask, ...] = ()


class Declarations(Struct, frozen=True, omit_defaults=True):
    """The tools and the output schema, as JSON data."""

    tools: list[dict[str, Any]] = []
    output_schema: dict[str, Any] | None = None


class BuildOptions(Struct, frozen=True, omit_defaults=True):
    """The settings on which the text of the turns depends."""

    text_bytes: int
    """The request's capacity for text, which determines truncation."""
    can_look: bool = False
    has_computer: bool = False
    has_text_guardrails: bool = False


class RequestDetails(Struct, omit_defaults=True):
    """All of the details or, in an entry, those that differ from the previous request's."""

    prompt: Prompt | None = None
    declarations: Declarations | None = None
    options: BuildOptions | None = None
    masks: dict[str, TurnMasks] = {}
    """By turn key."""

    def find_changes(self, previous: "RequestDetails") -> "RequestDetails | None":
        changes = RequestDetails(
            None if self.prompt == previous.prompt else self.prompt,
            None if self.declarations == previous.declarations else self.declarations,
            None if self.options == previous.options else self.options,
            {key: m for key, m in self.masks.items() if m != previous.masks.get(key, {})},
        )
        return None if changes == RequestDetails() else changes

    def apply_changes(self, changes: "RequestDetails") -> None:
        self.prompt = changes.prompt or self.prompt
        self.declarations = changes.declarations or self.declarations
        self.options = changes.options or self.options
        self.masks |= changes.masks


EditItem = Message | tuple[int, int]
"""A new message, or a range in the conversation followed by the previous edited list."""


def encode_edits(edited: Sequence[Message], known: Sequence[Message]) -> tuple[EditItem, ...]:
    """Refer to the messages of `known`, so that a repeated edit is stored once."""
    indexes_by_id: dict[str, list[int]] = {}
    for index, message in enumerate(known):
        indexes_by_id.setdefault(message.id, []).append(index)
    items: list[EditItem] = []
    for message in edited:
        matches = [i for i in indexes_by_id.get(message.id, ()) if known[i] == message]
        if items and isinstance(last := items[-1], tuple) and last[1] in matches:
            items[-1] = last[0], last[1] + 1
        else:
            items.append((matches[-1], matches[-1] + 1) if matches else message)
    return tuple(items)


def decode_edits(items: Iterable[EditItem], known: Sequence[Message]) -> list[Message]:
    return [
        message
        for item in items
        for message in (known[item[0] : item[1]] if isinstance(item, tuple) else [item])
    ]
