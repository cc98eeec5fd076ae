"""Calls a `BlobStore` with deadlines, after checking that it belongs to this database.

Deleting an absent object succeeds, so an erasure in the wrong bucket would appear to succeed. The
first use therefore writes a marker object, whose random name the database records.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from foveate.core.errors import StoreError
from foveate.store.blob_stores import MARKER_SCOPE, BlobKey, BlobStore
from foveate.store.database import Database
from foveate.store.drivers import Connection, Row

T = TypeVar("T")
MAX_CONCURRENT_CALLS = 16
_BASE_TIMEOUT_SECONDS = 20.0
_MIN_BYTES_PER_SECOND = 250_000
_MARKER_CONTENT = b"A foveate database stores its attachments here. Do not delete this object.\n"


class BlobClient:
    """The only caller of the `BlobStore`. Every failure is raised as `StoreError`."""

    def __init__(self, database: Database, blob_store: BlobStore | None) -> None:
        self._database, self._blob_store = database, blob_store
        self._is_verified = False

    @property
    def is_configured(self) -> bool:
        """Whether there is a blob store. Without one, bytes are stored in the database."""
        return self._blob_store is not None

    async def put_objects(self, objects: Sequence[tuple[BlobKey, bytes, str]]) -> None:
        """Store each `(key, data, media_type)`."""
        for start in range(0, len(objects), MAX_CONCURRENT_CALLS):
            batch, store = objects[start : start + MAX_CONCURRENT_CALLS], await self._get_store()
            size = sum(len(data) for _, data, _ in batch)  # The calls share the bandwidth.
            calls = (
                _call_with_timeout(store.put(k, data, media_type=t), size) for k, data, t in batch
            )
            for error in await asyncio.gather(*calls, return_exceptions=True):
                if error:
                    raise error

    async def get_object(self, key: BlobKey, size: int) -> bytes | None:
        """Return the bytes of an object of about `size` bytes, or None if it does not exist."""
        return await _call_with_timeout((await self._get_store()).get(key), size)

    async def delete_objects(self, keys: Sequence[BlobKey]) -> dict[BlobKey, BaseException]:
        """Delete `keys` concurrently, and return the error of each deletion that failed."""
        store = await self._get_store()
        calls = (_call_with_timeout(store.delete(key)) for key in keys)
        results = await asyncio.gather(*calls, return_exceptions=True)
        return {key: error for key, error in zip(keys, results, strict=True) if error}

    async def require_binding(self) -> None:
        """Call `verify_binding`, unless it has already succeeded."""
        if not self._is_verified:
            await self.verify_binding()

    async def verify_binding(self) -> None:
        """Raise `StoreError` unless the blob store responds and is this database's."""
        if (store := self._blob_store) is None:
            return
        marker, samples = await self._database.read(_select_binding)
        if marker is None and (not samples or await _contains_any(store, samples)):
            marker = await self.bind_store(replace=False)
        if marker is None or await _call_with_timeout(store.get(_make_marker_key(marker))) is None:
            raise StoreError(
                "This database's attachments are not in this blob store. Pass the blob store that "
                "they were written to. If that one is lost or was replaced on purpose, run "
                "`foveate db bind` with the new one.",
                reason="wrong_blob_store",
            )
        self._is_verified = True

    async def bind_store(self, *, replace: bool) -> str:
        """Write a marker, and return the one that the database records."""
        store, marker = self._require_store(), os.urandom(12).hex()
        await _call_with_timeout(
            store.put(_make_marker_key(marker), _MARKER_CONTENT, media_type="text/plain")
        )
        value = "?" if replace else "coalesce(blob_store_marker, ?)"

        def record_marker(db: Connection) -> str:
            statement = f"UPDATE foveate_store SET blob_store_marker = {value}"
            return str(db.execute(f"{statement} RETURNING blob_store_marker", marker)[0][0])

        if (recorded := await self._database.write(record_marker)) != marker:
            await _call_with_timeout(
                store.delete(_make_marker_key(marker))
            )  # Another caller was first.
        return recorded

    async def _get_store(self) -> BlobStore:
        await self.require_binding()
        return self._require_store()

    def _require_store(self) -> BlobStore:
        if self._blob_store is None:
            raise StoreError(
                "The bytes are in a blob store, but none is configured. "
                "Pass the same blob_store that they were written to.",
                reason="blob_store_required",
            )
        return self._blob_store


def _make_marker_key(marker: str) -> BlobKey:
    return BlobKey(MARKER_SCOPE, hashlib.sha256(_MARKER_CONTENT).hexdigest(), marker)


def _select_binding(db: Connection) -> tuple[str | None, list[Row]]:
    """Return the marker or, for a store from version 1, a sample of its objects."""
    query = "SELECT blob_store_marker FROM foveate_store"
    if marker := db.execute(query)[0][0]:
        return marker, []
    samples = db.execute(
        "SELECT tenant, sha256, generation, size FROM foveate_blobs WHERE generation IS NOT NULL"
        " UNION ALL SELECT tenant, sha256, generation, 0 FROM foveate_trash WHERE due_at = 0"
        f" LIMIT {MAX_CONCURRENT_CALLS}"
    )
    # Another process may have bound the store and uploaded these objects meanwhile.
    return db.execute(query)[0][0], samples


async def _contains_any(store: BlobStore, samples: list[Row]) -> bool:
    for *key, size in sorted(samples, key=lambda row: row[-1]):
        if await _call_with_timeout(store.get(BlobKey.from_tenant(*key)), size) is not None:
            return True
    return False


async def _call_with_timeout(call: Awaitable[T], size: int = 0) -> T:
    timeout_seconds = _BASE_TIMEOUT_SECONDS + size / _MIN_BYTES_PER_SECOND
    try:
        async with asyncio.timeout(timeout_seconds) as timeout:
            return await call
    except Exception as error:
        # The original message may contain a path, an address or a signed query string.
        cause = f"no response in {timeout_seconds:.0f} s" if timeout.expired() else None
        raise StoreError(
            f"The blob store failed ({cause or type(error).__name__}). "
            "Check that it is reachable, and that the credentials and bucket are correct. "
            "An http:// endpoint must be allowed, for example with AWS_ALLOW_HTTP=true."
        ) from None
