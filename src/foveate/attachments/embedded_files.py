"""Moves the base64 files in a tool's text to attachments, whose metadata is then removed."""

import asyncio
from collections.abc import Sequence

from foveate.core.attachments import Attachment
from foveate.core.messages import Content
from foveate.media.base64_files import replace_embedded_files

# A fetched web page can embed hundreds of icons.
MAX_EMBEDDED_FILES = 20
_MAX_INLINE_CHARS = 100_000


async def split_embedded_files(
    contents: Sequence[Content],
) -> tuple[tuple[Content, ...], tuple[Attachment, ...]]:
    """Return `contents` with a marker in place of each embedded file, and the distinct files."""
    numbers: dict[bytes, int] = {}

    def make_marker(data: bytes) -> str:
        if not data:
            return "[invalid base64]"
        if data not in numbers and len(numbers) >= MAX_EMBEDDED_FILES:
            return f"[embedded file omitted: a result can embed {MAX_EMBEDDED_FILES}]"
        return f"[embedded file {numbers.setdefault(data, len(numbers) + 1)}]"

    async def replace_files(text: str) -> str:
        if len(text) <= _MAX_INLINE_CHARS:
            return replace_embedded_files(text, make_marker)
        return await asyncio.to_thread(replace_embedded_files, text, make_marker)

    replaced = [await replace_files(item) if isinstance(item, str) else item for item in contents]
    files = (Attachment(data, name=f"embedded file {number}") for data, number in numbers.items())
    return tuple(replaced), tuple(files)
