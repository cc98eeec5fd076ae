"""Provides the text of an attachment's pages, and its search index."""

import asyncio
from typing import NamedTuple

import msgspec

from foveate.attachments.blob_session import BlobSession
from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.large_files.derived_data import DerivedData
from foveate.core.attachments import MediaRef
from foveate.media.converters.text_pages import get_page_bytes
from foveate.media.document_content import FilePages
from foveate.media.ocr import is_ocr_installed
from foveate.media.search.index import build_index
from foveate.media.search.pages import extract_pages, recognize_pages

MAX_OCR_PAGES = 300
# Each call has its own time limit.
_OCR_PAGES_PER_CALL = 10


class SearchIndex(NamedTuple):
    """The database of `media.search.index`, and the pages that it lacks."""

    database: memoryview
    unsearched_pages: list[int]
    scan_pages: list[int]
    members: list[tuple[int, str]]


class PageTextService:
    def __init__(
        self,
        blob_session: BlobSession,
        derived: DerivedData,
        runner: ConversionRunner,
        model: ModelConstraints,
    ) -> None:
        self._session, self._derived = blob_session, derived
        self._runner, self._model = runner, model

    async def get_pages(self, ref: MediaRef) -> FilePages:
        """Return the text that the file itself contains, without OCR."""
        constraints = self._model.current

        async def encode_pages() -> bytes:
            data = await self._session.read_source(ref)
            pages = await self._runner.run_function(ref, extract_pages, data, ref, constraints)
            return msgspec.msgpack.encode(pages)

        data = await self._derived.get_or_build(
            ref, "pages", get_page_bytes(constraints), encode_pages
        )
        return await asyncio.to_thread(msgspec.msgpack.decode, data, type=FilePages)

    async def get_index(self, ref: MediaRef) -> SearchIndex:
        inputs = get_page_bytes(self._model.current), is_ocr_installed()
        data = await self._derived.get_or_build(
            ref, "index", inputs, lambda: self._build_index(ref)
        )
        return msgspec.msgpack.decode(data, type=SearchIndex)

    async def _build_index(self, ref: MediaRef) -> bytes:
        pages = await self.get_pages(ref)
        numbers = pages.scan_pages[:MAX_OCR_PAGES] if is_ocr_installed() else []
        data = await self._session.read_source(ref) if numbers else b""
        for start in range(0, len(numbers), _OCR_PAGES_PER_CALL):
            batch = numbers[start : start + _OCR_PAGES_PER_CALL]
            arguments = data, ref, self._model.current, batch
            recognized = await self._runner.run_in_worker(ref, recognize_pages, *arguments)
            for number, text in recognized.items():
                pages.texts[number - 1] = text
        database = await self._runner.run_in_worker(ref, build_index, pages.texts)
        unsearched = [number for number, text in enumerate(pages.texts, 1) if text is None]
        index = SearchIndex(memoryview(database), unsearched, pages.scan_pages, pages.members)
        return msgspec.msgpack.encode(index)
