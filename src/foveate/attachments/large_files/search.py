"""Searches a conversation's attachments."""

import asyncio
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from foveate.attachments.descriptions import DescriptionService
from foveate.attachments.large_files.derived_data import DerivedData
from foveate.attachments.large_files.page_texts import PageTextService
from foveate.attachments.scanner import AttachmentScanner
from foveate.core.attachments import MediaRef
from foveate.core.errors import FoveateError, StoreError
from foveate.core.messages import ToolOutput
from foveate.core.sanitize import quote_attribute
from foveate.guardrails.pseudonyms import Pseudonymizer
from foveate.guardrails.redaction import Redactor
from foveate.media.ocr import is_ocr_installed
from foveate.media.rendition_builder import format_page_list
from foveate.media.search.index import build_index, search_pages, select_passages

# OCR takes about a second for each image, and a screenshot loop has hundreds.
_MAX_IMAGES = 20
_MAX_NOTE_CHARS = 300


class _Match(NamedTuple):
    ref: MediaRef
    location: str
    text: str
    is_exact: bool


class SearchService:
    def __init__(
        self,
        *,
        pages: PageTextService,
        derived: DerivedData,
        descriptions: DescriptionService | None,
        scanner: AttachmentScanner,
        redactor: Redactor,
    ) -> None:
        self._pages, self._derived, self._descriptions = pages, derived, descriptions
        self._scanner, self._redactor = scanner, redactor

    async def search_files(self, refs: Sequence[MediaRef], query: str, limit: int) -> ToolOutput:
        """Return one part for each file that has a match, and say what was not searched."""
        matches: list[_Match] = []
        notes: list[str] = []
        if skipped := [ref for ref in refs if ref.kind == "image"][:-_MAX_IMAGES]:
            notes.append(
                f"Not searched: the {len(skipped)} oldest images. Pass an id to search one."
            )
        for ref in (ref for ref in refs if ref not in skipped):
            try:
                file_matches, omission = await self._search_file(ref, query, limit)
            except FoveateError as error:
                if isinstance(error, StoreError):
                    raise
                file_matches, omission = [], str(error)
            matches += file_matches
            notes += [f"Not searched in {ref.id}: {omission[:_MAX_NOTE_CHARS]}"] * bool(omission)
        parts = await self._stage_snippets(matches, query, limit)
        summary = f"Matches: {min(limit, len(matches))}."
        return ToolOutput("\n".join([summary, *notes]), parts)

    async def _search_file(self, ref: MediaRef, query: str, limit: int) -> tuple[list[_Match], str]:
        if ref.kind in ("audio", "video"):
            occurrence = self._scanner.find_first_occurrence(ref)
            service = self._descriptions
            if not (transcript := service and await service.read_transcript(occurrence)):
                return [], "it has no transcript."
            database = await asyncio.to_thread(build_index, [transcript])
            found = await asyncio.to_thread(search_pages, database, query, limit)
            return [_Match(ref, "transcript", m.text, m.is_exact) for m in found], ""
        index, matches = await self._pages.get_index(ref), []
        for match in await asyncio.to_thread(search_pages, index.database, query, limit):
            details = [f"page {match.number}"]
            position = bisect_right(index.members, match.number, key=lambda member: member[0])
            if position:
                details.append(f"in {quote_attribute(index.members[position - 1][1])}")
            details += ["read by OCR"] * (match.number in index.scan_pages)
            matches.append(_Match(ref, ", ".join(details), match.text, match.is_exact))
        if not index.unsearched_pages:
            return matches, ""
        cause = " (OCR is not installed)" if index.scan_pages and not is_ocr_installed() else ""
        return matches, f"pages without text{cause}: {format_page_list(index.unsearched_pages)}."

    async def _stage_snippets(
        self, matches: list[_Match], query: str, limit: int
    ) -> list[MediaRef]:
        pseudonymizer = Pseudonymizer(self._redactor.text_guardrails)
        texts = [await pseudonymizer.hide_text(match.text) for match in matches]
        query = pseudonymizer.hide_known_values(query, self._redactor.list_used_values())
        passages = await asyncio.to_thread(select_passages, texts, query)
        ranked = list(zip(matches, texts, passages, strict=True))
        # Page scores depend on each file's own statistics, so files are merged by passage score.
        if len({match.ref for match in matches}) > 1:
            ranked.sort(key=lambda item: (item[0].is_exact, item[2].score), reverse=True)
        lines_by_ref: dict[MediaRef, list[str]] = {}
        for rank, (match, text, (start, end, _)) in enumerate(ranked[:limit], 1):
            snippet = (
                "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))
            )
            heading = f"{rank}. {match.ref.id}, {match.location}{', exact' * match.is_exact}"
            lines_by_ref.setdefault(match.ref, []).append(f"{heading}: {snippet}")
        return [
            self._derived.stage_result(
                ref, await pseudonymizer.restore_detectable("\n".join(lines)), "search results"
            )
            for ref, lines in lines_by_ref.items()
        ]
