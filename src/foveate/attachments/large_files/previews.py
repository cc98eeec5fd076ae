"""Replaces a large attachment with a preview, if the model has a tool that reaches the rest."""

from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from foveate.attachments.large_files.derived_data import DerivedData
from foveate.attachments.large_files.page_texts import PageTextService
from foveate.attachments.large_files.table_queries import TableService
from foveate.attachments.renditions import RenditionService
from foveate.core.attachments import MediaRef, Selection
from foveate.core.errors import InvalidMediaError, MissingExtraError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import (
    RenderConstraints,
    Rendition,
    RenditionChange,
    RenditionSet,
    estimate_text_tokens,
)
from foveate.media.converters.text_pages import split_pages
from foveate.media.document_content import FilePages
from foveate.media.tables import is_table

# A preview is resent with every request, so it is about 1,200 tokens.
_MAX_OUTLINE_BYTES, _MAX_TEXT_BYTES = 1600, 3000
_MAX_TITLE_CHARS = 80


@dataclass(frozen=True, slots=True)
class FileTools:
    """The built-in tools that an agent has, and whether its output type has citations."""

    can_look: bool = False
    can_search: bool = False
    can_query: bool = False
    has_citations: bool = False


NO_FILE_TOOLS = FileTools()


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class PreviewService:
    tools: FileTools
    max_inline_tokens: int
    derived: DerivedData
    pages: PageTextService
    tables: TableService
    renditions: RenditionService

    def get_cache_suffix(self, ref: MediaRef) -> str:
        """Return what distinguishes this agent's previews, or "" if `ref` is never previewed."""
        is_reachable = self.tools.can_search or (self.tools.can_query and is_table(ref.media_type))
        if not is_reachable or ref.selection or ref.kind not in ("pdf", "document"):
            return ""
        flags = (self.tools.can_look, self.tools.can_search, self.tools.can_query)
        return f":preview:{self.max_inline_tokens}:{''.join(str(int(flag)) for flag in flags)}"

    async def get_renditions(
        self, ref: MediaRef, constraints: RenderConstraints, *, skip_cache: bool = False
    ) -> RenditionSet:
        """Return the input of `shorten_renditions`, which is empty if a preview is certain."""
        if await self._is_oversized_pdf(ref, constraints):
            return RenditionSet((), omitted="every page")
        return await self.renditions.get_renditions(ref, constraints, skip_cache=skip_cache)

    async def _is_oversized_pdf(self, ref: MediaRef, constraints: RenderConstraints) -> bool:
        """Decide from the page texts, which a preview needs, that no representation can fit."""
        if ref.kind != "pdf" or not constraints.fit or not self.get_cache_suffix(ref):
            return False
        max_tokens = min(self.max_inline_tokens, constraints.max_tokens or self.max_inline_tokens)
        if (ref.pages or 0) * constraints.profile.page_tokens <= max_tokens:
            return False
        texts = (await self.pages.get_pages(ref)).texts
        # Further pages are embedded files, whose problems only a conversion reports.
        text_size = sum(len(text or "") for text in texts)
        return len(texts) == ref.pages and estimate_text_tokens(text_size) > max_tokens

    async def shorten_renditions(
        self, ref: MediaRef, converted: RenditionSet, constraints: RenderConstraints
    ) -> RenditionSet:
        """Return a preview if `converted` is too large or incomplete, and otherwise itself."""
        if not self.get_cache_suffix(ref):
            return converted
        tokens = sum(r.estimate_tokens(constraints.profile) for r in converted.renditions)
        if tokens <= self.max_inline_tokens and not converted.omitted:
            return converted
        if self.tools.can_query and is_table(ref.media_type):
            # A workbook can have no rows, and is then previewed as a document.
            with suppress(InvalidMediaError, MissingExtraError):
                text = await self.tables.describe_tables(ref)
                renditions = [self.derived.stage_text(ref, text, "preview")]
                remedy = "Call query_table to compute over all rows."
                return _make_preview(renditions, converted, remedy)
        if not self.tools.can_search:
            return converted
        pages = await self.pages.get_pages(ref)
        renditions = self._stage_first_pages(ref, pages)
        if pages.scan_pages[:1] == [1] and constraints.profile.vision != "no":
            first_page = replace(ref, selection=Selection(pages=(1,)))
            renditions += (await self.renditions.get_renditions(first_page, constraints)).renditions
        remedy = f"It has {len(pages.texts):,} pages. Call search_file to find a passage"
        remedy += ", and look with text_only to read a page." if self.tools.can_look else "."
        return _make_preview(renditions, converted, remedy)

    def _stage_first_pages(self, ref: MediaRef, pages: FilePages) -> list[Rendition]:
        renditions, remaining_bytes = [], _MAX_TEXT_BYTES
        if outline := _format_outline(pages.outline):
            renditions.append(self.derived.stage_text(ref, outline, "outline"))
        for number, text in enumerate(pages.texts, 1):
            if not text or not text.strip():
                continue
            start, *rest = split_pages(text, remaining_bytes)
            label = f"{'start of ' * bool(rest)}page {number} of {len(pages.texts)}"
            renditions.append(self.derived.stage_text(ref, start.decode(), label))
            remaining_bytes -= len(start) + _MAX_TEXT_BYTES // 10  # Each page also has a frame.
            if rest or remaining_bytes < _MAX_TEXT_BYTES // 3:
                break
        return renditions


def _make_preview(
    renditions: list[Rendition], converted: RenditionSet, remedy: str
) -> RenditionSet:
    message = f"The file is large, so only a preview was sent. {remedy}"
    # A guessed encoding and unconverted content affect the tools' results too.
    changes = [change for change in converted.changes if change.notifies_model]
    changes.append(RenditionChange(NoticeCode.PREVIEW, message, notifies_model=True))
    return RenditionSet(tuple(renditions), tuple(changes))


def _format_outline(outline: list[tuple[int, str, int]]) -> str:
    """Omit the deepest levels until the outline fits, and then entries at equal intervals."""
    entries = [
        (depth, f"{' ' * depth}{_truncate_title(title)}: page {number}")
        for depth, title, number in outline
    ]
    while True:
        text = "\n".join(line for _, line in entries)
        if len(text.encode()) <= _MAX_OUTLINE_BYTES:
            return text + "\n(Some headings are omitted.)" * (len(entries) < len(outline))
        max_depth = max(depth for depth, _ in entries)
        upper_levels = [entry for entry in entries if entry[0] < max_depth]
        entries = upper_levels if len(upper_levels) > 2 else entries[::2]


def _truncate_title(title: str) -> str:
    # A word is never cut, because a guardrail would not match half of an address.
    return title if len(title) <= _MAX_TITLE_CHARS else title[:_MAX_TITLE_CHARS].rpartition(" ")[0]
