"""The built-in `look` tool, which sends an attachment, a region or pages to the model again.

The tool's docstring is part of every request, so rewording it invalidates prompt caches.
"""

from typing import Annotated

from msgspec.structs import replace
from pydantic import Field

from foveate.core.attachments import Selection
from foveate.core.messages import ToolOutput
from foveate.tools.context import ToolCallContext
from foveate.tools.signature import InvalidArgumentsError
from foveate.tools.tool import tool


@tool(idempotent=True)
async def look(
    id: str,
    region: Annotated[list[float], Field(min_length=4, max_length=4)] | None = None,
    pages: Annotated[list[int], Field(max_length=2000)] | None = None,
    text_only: bool = False,
    *,
    context: ToolCallContext,
) -> ToolOutput:
    """Show an attachment again, zoom into part of it, or show other pages.

    Args:
        id: The attachment's id, from its label or placeholder.
        region: [left, top, right, bottom] as fractions of the whole image or page, from 0 to 1.
            It is cropped from the original at full resolution.
        pages: Page numbers, counted from 1.
        text_only: Return a page's text without its image, which costs far less.
    """
    ref = await context.attachments.resolve_ref(id)
    box = None
    if region:
        left, top, right, bottom = region
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise InvalidArgumentsError(
                "region is [left, top, right, bottom] in fractions from 0 to 1."
            )
        box = (left, top, right, bottom)
    text_only = text_only and not box and ref.kind in ("pdf", "document")
    selection = Selection(box, tuple(dict.fromkeys(pages or ())) or None, text_only)
    is_whole_file = selection == Selection()
    return ToolOutput(
        parts=[replace(ref, selection=None if is_whole_file else selection, detail=None)]
    )
