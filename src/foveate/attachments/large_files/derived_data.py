"""Builds data from an attachment once, and stores it as a blob that is purged with the original."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from foveate.attachments.blob_session import BlobSession
from foveate.concurrency.lru_cache import LruCache
from foveate.core.attachments import MediaRef, Selection
from foveate.core.errors import BlobIntegrityError, BlobNotFoundError, MediaLimitError
from foveate.core.renditions import CONVERTER_VERSION, Rendition, RenditionSet, get_result_key

_BINARY_TYPE = "application/octet-stream"


DerivedCache = LruCache[tuple[str, str], bytes]


class DerivedData:
    """`cache` shares data between sessions that have no store."""

    def __init__(self, blob_session: BlobSession, cache: DerivedCache | None = None) -> None:
        self._session, self._cache = blob_session, cache
        self._locks: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._limit_errors: dict[tuple[str, str], MediaLimitError] = {}

    async def get_or_build(
        self, ref: MediaRef, name: str, inputs: object, build: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        """Return the data `name` of `ref`. `inputs` is whatever else determines its content."""
        session, sha256 = self._session, ref.sha256
        identity = repr((CONVERTER_VERSION, ref.media_type, ref.encoding, inputs))
        key = f"{name}:{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

        async def build_once() -> bytes:
            # Repeating a build that timed out would double the wait for the same error.
            if earlier_error := self._limit_errors.get((sha256, key)):
                raise earlier_error
            try:
                return await build()
            except MediaLimitError as error:
                self._limit_errors[sha256, key] = error
                raise

        async with self._locks[sha256, key]:
            if self._cache is not None:
                self._cache.put(
                    (sha256, key), data := self._cache.get((sha256, key)) or await build_once()
                )
                return data
            if cached := await session.get_cached(sha256, key, Rendition):
                with suppress(BlobNotFoundError, BlobIntegrityError):
                    return await session.read_blob(sha256, cached.sha256)
            data = await build_once()
            derived = session.stage_derived(sha256, "text", _BINARY_TYPE, data)
            session.stage_cache_entry(sha256, key, derived)
            return data

    def stage_text(self, ref: MediaRef, text: str, label: str) -> Rendition:
        data = text.encode(errors="replace")
        rendition = self._session.stage_derived(ref.sha256, "text", "text/plain", data)
        return replace(rendition, label=label)

    def stage_result(self, ref: MediaRef, text: str, label: str) -> MediaRef:
        """Return a reference that is sent as `text`, so that the journal never contains it."""
        rendition = self.stage_text(ref, text, label)
        key = get_result_key(rendition.sha256)
        self._session.stage_cache_entry(ref.sha256, key, RenditionSet((rendition,)))
        return replace(ref, selection=Selection(result=rendition.sha256))
