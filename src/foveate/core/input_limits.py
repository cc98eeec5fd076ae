"""The stated limits on text and metadata, which are stored in the journal itself."""

from collections.abc import Iterable, Mapping
from typing import Any

from foveate.core.errors import MediaLimitError

MAX_MESSAGE_TEXT_BYTES = 8 * 2**20
"""For one message or tool result. It is about twice the largest context window."""
MAX_METADATA_BYTES = 2**20
MAX_METADATA_DEPTH = 32


def check_text_size(parts: Iterable[object], description: str) -> None:
    texts = [part for part in parts if isinstance(part, str)]
    # Encoding is skipped if the character count settles the question.
    size = sum(map(len, texts))
    if size <= MAX_MESSAGE_TEXT_BYTES < 4 * size:
        size = sum(len(text.encode(errors="replace")) for text in texts)
    if size > MAX_MESSAGE_TEXT_BYTES:
        raise MediaLimitError(
            f"{description} has at least {size:,} bytes of text; the limit is "
            f"{MAX_MESSAGE_TEXT_BYTES:,}. Pass the text as an attachment instead.",
            scope="text_bytes",
            limit=MAX_MESSAGE_TEXT_BYTES,
            actual=size,
        )


def check_metadata_depth(metadata: Mapping[str, Any]) -> None:
    """Check level by level, because a recursive walk would overflow the stack."""
    level: dict[int, Any] = {id(metadata): metadata}
    for _ in range(MAX_METADATA_DEPTH):
        children = (
            c for v in level.values() for c in (v.values() if isinstance(v, Mapping) else v)
        )
        level = {id(c): c for c in children if isinstance(c, Mapping | list | tuple)}
        if not level:
            return
    raise MediaLimitError(
        f"metadata is nested more than {MAX_METADATA_DEPTH} levels deep. Flatten it.",
        scope="metadata_depth",
        limit=MAX_METADATA_DEPTH,
    )


def check_metadata_size(size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise MediaLimitError(
            f"metadata has {size:,} bytes as JSON; the limit is {MAX_METADATA_BYTES:,}.",
            scope="metadata_bytes",
            limit=MAX_METADATA_BYTES,
            actual=size,
        )
