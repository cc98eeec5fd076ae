"""Reads and stages the blobs and cache entries of one conversation."""

import hashlib
from typing import Literal, NamedTuple, TypeVar

import msgspec
import pybase64

from foveate.attachments.purge_tracker import PurgeTracker
from foveate.concurrency.lru_cache import LruCache
from foveate.core.attachments import MediaRef
from foveate.core.errors import BlobNotFoundError
from foveate.core.renditions import Rendition
from foveate.store import Blob, Blobs, CacheEntry

T = TypeVar("T")

Base64Cache = LruCache[tuple[str | None, str, str], bytes]
"""Encoded blobs by tenant, original and hash, so that a chat's next turn does not reread them."""

DECRYPTED_CACHE_KEY = "unlocked"
_BASE64_CACHE_BYTES = 64 * 2**20


def create_base64_cache() -> Base64Cache:
    return LruCache(_BASE64_CACHE_BYTES, len)


class StagedWrites(NamedTuple):
    blobs: list[Blob]
    cache_entries: list[CacheEntry]


class BlobSession:
    """A view of the blob store plus the writes that are staged for the next commit.

    The session never writes to the store. Without a store, it contains only what was staged.
    """

    def __init__(
        self,
        blobs: Blobs | None,
        tenant_id: str | None,
        purge_tracker: PurgeTracker,
        base64_cache: Base64Cache,
    ) -> None:
        self._blobs, self._tenant_id = blobs, tenant_id
        self.purge_tracker, self._base64_cache = purge_tracker, base64_cache
        self._cached_values: dict[str, dict[str, bytes]] = {}
        self._buffered_data: dict[str, bytes] = {}
        self._staged_blobs: dict[tuple[str, str], Blob] = {}
        self._staged_cache_entries: list[CacheEntry] = []

    def stage_blob(
        self,
        original_sha256: str,
        sha256: str,
        media_type: str,
        data: bytes,
        hook_version: str | None = None,
    ) -> None:
        staged = self._staged_blobs.get((original_sha256, sha256))
        hook_version = hook_version or (staged.hook_version if staged else None)
        blob = Blob(original_sha256, sha256, media_type, data, hook_version)
        self._staged_blobs[original_sha256, sha256] = blob
        self._buffered_data[sha256] = data
        if sha256 == original_sha256:
            self.purge_tracker.record_staged_original(sha256)

    def stage_derived(
        self, original_sha256: str, kind: Literal["pdf", "text"], media_type: str, data: bytes
    ) -> Rendition:
        sha256 = hashlib.sha256(data).hexdigest()
        self.stage_blob(original_sha256, sha256, media_type, data)
        return Rendition(kind, sha256, media_type, len(data))

    def stage_cache_entry(self, original_sha256: str, key: str, value: object) -> None:
        """Record the result of converting or scanning an original, for later runs to reuse."""
        encoded = msgspec.json.encode(value)
        self._staged_cache_entries.append(CacheEntry(original_sha256, key, encoded))
        self._cached_values.setdefault(original_sha256, {})[key] = encoded

    def get_staged_writes(self) -> StagedWrites:
        return StagedWrites(list(self._staged_blobs.values()), list(self._staged_cache_entries))

    def record_commit(self, writes: StagedWrites, purge_count: int) -> None:
        for blob in writes.blobs:
            self._staged_blobs.pop((blob.original_sha256, blob.sha256), None)
        del self._staged_cache_entries[: len(writes.cache_entries)]
        originals = (blob.sha256 for blob in writes.blobs if blob.sha256 == blob.original_sha256)
        self.purge_tracker.record_commit(originals, purge_count)

    def release_committed_data(self) -> None:
        """Free the raw bytes of committed blobs. A built request needs only their base64."""
        self._buffered_data = {blob.sha256: blob.data for blob in self._staged_blobs.values()}

    async def load_cache_entries(self, original_sha256: str) -> dict[str, bytes]:
        """Return an original's encoded cache entries. The same query detects a purge."""
        if original_sha256 not in self._cached_values:
            stored: dict[str, bytes] = {}
            if self._blobs:
                is_purged, stored = await self._blobs.lookup_original(
                    self._tenant_id, original_sha256
                )
                if is_purged:
                    self.purge_tracker.record_purged(original_sha256)
            staged = self._cached_values.get(original_sha256, {})
            self._cached_values[original_sha256] = stored | staged
        return self._cached_values[original_sha256]

    async def get_cached(self, original_sha256: str, key: str, value_type: type[T]) -> T | None:
        encoded = (await self.load_cache_entries(original_sha256)).get(key)
        return None if encoded is None else msgspec.json.decode(encoded, type=value_type)

    async def read_blob(self, original_sha256: str, sha256: str) -> bytes:
        if sha256 in self._buffered_data:
            return self._buffered_data[sha256]
        if self._blobs is None:
            raise BlobNotFoundError(
                f"The attachment {original_sha256[:12]} is a stored reference, and there is no "
                "store to read it from. Pass the file itself."
            )
        return await self._blobs.read_blob(self._tenant_id, original_sha256, sha256)

    async def read_text(self, original_sha256: str, sha256: str) -> str:
        return (await self.read_blob(original_sha256, sha256)).decode()

    async def read_source(self, ref: MediaRef) -> bytes:
        """Return the original or, for an encrypted PDF, its decrypted copy."""
        if not ref.locked:
            return await self.read_blob(ref.sha256, ref.sha256)
        decrypted = await self.get_cached(ref.sha256, DECRYPTED_CACHE_KEY, Rendition)
        if decrypted is None:
            raise BlobNotFoundError(f"The decrypted copy of {ref.id} is not stored.")
        return await self.read_blob(ref.sha256, decrypted.sha256)

    async def read_base64(self, original_sha256: str, sha256: str) -> bytes:
        if sha256 in self._buffered_data:
            return pybase64.b64encode(self._buffered_data[sha256])
        key = (self._tenant_id, original_sha256, sha256)
        if (encoded := self._base64_cache.get(key)) is None:
            encoded = pybase64.b64encode(await self.read_blob(original_sha256, sha256))
            self._base64_cache.put(key, encoded)
        return encoded
