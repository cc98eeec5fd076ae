"""Checks the citations of a structured answer against the text of the cited pages."""

import asyncio
from typing import Any

from foveate.attachments.large_files.page_texts import PageTextService
from foveate.attachments.resolver import AttachmentResolver
from foveate.core.citations import Citation, iter_citations
from foveate.core.entries import CitationCheck
from foveate.core.errors import FoveateError, OutputError, StoreError
from foveate.media.search.revisions import accept_insertions, get_current_text
from foveate.media.search.tokens import find_quote


class CitationChecker:
    def __init__(self, resolver: AttachmentResolver, pages: PageTextService) -> None:
        self._resolver, self._pages = resolver, pages

    async def check_citations(self, output: Any) -> tuple[CitationCheck, ...]:
        """Return a result for each citation in `output`, or raise `OutputError` for a mismatch."""
        checks, problems = [], []
        texts_by_id: dict[str, list[str | None]] = {}
        for number, citation in enumerate(iter_citations(output), 1):
            try:
                checks.append(await self._check_citation(citation, texts_by_id))
            except LookupError as error:
                problems.append(f"Citation {number}: {error}")
        if problems:
            raise OutputError(" ".join(problems))
        return tuple(checks)

    async def _check_citation(
        self, citation: Citation, texts_by_id: dict[str, list[str | None]]
    ) -> CitationCheck:
        ref, page = await self._resolver.resolve_ref(citation.media_id), citation.page
        try:
            if ref.id not in texts_by_id:
                texts_by_id[ref.id] = (await self._pages.get_pages(ref)).texts
        except FoveateError as error:
            if isinstance(error, StoreError):
                raise
            return CitationCheck(ref.id, page, is_verified=False)
        texts = texts_by_id[ref.id]
        is_valid_page = 0 < page <= len(texts)
        if is_valid_page and not (texts[page - 1] or "").strip():
            return CitationCheck(ref.id, page, is_verified=False)
        if is_valid_page and await asyncio.to_thread(_is_in_current_text, texts, citation):
            return CitationCheck(ref.id, page, is_verified=True)
        found_page = await asyncio.to_thread(find_quote, texts, citation.quote, page)
        if found_page == page:
            # The quote includes struck-out text. A question can be about it, so it is no error.
            return CitationCheck(ref.id, page, is_verified=False)
        if found_page:
            raise LookupError(f"The quote is on page {found_page} of {ref.id}, not on page {page}.")
        if not is_valid_page:
            raise LookupError(f"page must be from 1 to {len(texts)} for {ref.id}, got {page}.")
        raise LookupError(
            f"The quote is not on page {page} of {ref.id}. Copy consecutive words of one page."
        )


def _is_in_current_text(texts: list[str | None], citation: Citation) -> bool:
    current_text = get_current_text(texts, citation.page)
    return find_quote([current_text], accept_insertions(citation.quote), 1) is not None
