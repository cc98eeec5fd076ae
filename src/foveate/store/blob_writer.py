"""Makes blobs durable no later than the journal entries that reference them.

Without a `BlobStore`, the bytes are written in the entries' transaction. With one, each object is
added to the deletion queue with a delay, then uploaded, then removed from the queue by that
transaction. After a crash at any point the database therefore has a row for every object, so that
garbage collection or a purge can delete it.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foveate.store.blob_client import BlobClient
from foveate.store.blob_stores import BlobKey
from foveate.store.database import Database, sanitize_column_text
from foveate.store.deletion_queue import Generations, delete_blobs, enqueue_unused_uploads
from foveate.store.drivers import Connection

_UPLOAD_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes to store: an original attachment, or content derived from one.

    Attributes:
        original_sha256: The digest of the original. For an original, it equals `sha256`.
        sha256: The digest of `data`.
        media_type: The media type of `data`.
        data: The bytes.
        hook_version: For an original that an ingest hook processed, the `ingest_hook_version`.
    """

    original_sha256: str
    sha256: str
    media_type: str
    data: bytes = field(repr=False)
    hook_version: str | None = None


class CacheEntry(NamedTuple):
    """A cached conversion or scan result. It references derived blobs and contains no content.

    Attributes:
        original_sha256: The digest of the original that the result belongs to.
        key: The cache key.
        value: The encoded result.
    """

    original_sha256: str
    key: str
    value: bytes


class UploadRequiredError(Exception):
    """A blob was deleted between `upload_blobs` and `insert_rows`, and must be uploaded again."""


class BlobWriter:
    """Writes blobs and cache entries.

    Attributes:
        corrupt_blobs: The `(tenant, original_sha256, sha256)` of each blob that failed
            verification. The next write of such a blob replaces the stored copy.
    """

    def __init__(self, database: Database, blob_client: BlobClient) -> None:
        self._database, self._blob_client = database, blob_client
        self.corrupt_blobs: set[tuple[str, str, str]] = set()

    async def upload_blobs(self, tenant: str, blobs: Sequence[Blob]) -> Generations:
        """Upload the blobs that are neither stored nor purged, and return their generations."""
        if not (self._blob_client.is_configured and blobs):
            return {}
        await self._blob_client.require_binding()

        def register_uploads(db: Connection) -> Generations:
            purged_rows = db.execute_in_batches(
                "SELECT root FROM foveate_roots"
                " WHERE tenant = ? AND purged_at IS NOT NULL AND root IN (...)",
                (tenant,),
                list({blob.original_sha256 for blob in blobs}),
            )
            unpurged = [blob for blob in blobs if (blob.original_sha256,) not in purged_rows]
            generations = {
                (blob.original_sha256, blob.sha256): os.urandom(12).hex()
                for blob in self._find_unstored(db, tenant, unpurged)
            }
            deadline = db.now + _UPLOAD_TIMEOUT_SECONDS
            db.execute_many(
                "INSERT INTO foveate_trash VALUES (?, ?, ?, ?, ?)",
                [(generation, tenant, *key, deadline) for key, generation in generations.items()],
            )
            return generations

        generations = await self._database.write(register_uploads)
        await self._blob_client.put_objects(
            [
                (BlobKey.from_tenant(tenant, blob.sha256, generation), blob.data, blob.media_type)
                for blob in blobs
                if (generation := generations.get((blob.original_sha256, blob.sha256)))
            ]
        )
        return generations

    def insert_rows(
        self,
        db: Connection,
        tenant: str,
        run_id: str,
        referenced_originals: set[str],
        blobs: Sequence[Blob],
        cache_entries: Sequence[CacheEntry],
        generations: Generations,
    ) -> bool:
        """Insert references, blobs and cache entries in the transaction that appends entries.

        Returns:
            Whether any object was queued for deletion.

        Raises:
            UploadRequiredError: A blob is not stored and has no usable upload in `generations`.
        """
        originals = referenced_originals.union(
            (blob.original_sha256 for blob in blobs),
            (entry.original_sha256 for entry in cache_entries),
        )
        if not originals:
            return False
        live_originals = _reference_originals(db, tenant, run_id, originals)
        live_blobs = [blob for blob in blobs if blob.original_sha256 in live_originals]
        unused_uploads, replaced_corrupt_blob = dict(generations), False
        dequeue = "DELETE FROM foveate_trash WHERE generation = ? AND due_at > 0 RETURNING 1"
        for blob in self._find_unstored(db, tenant, live_blobs):
            generation = unused_uploads.pop((blob.original_sha256, blob.sha256), None)
            if self._blob_client.is_configured and not db.execute(dequeue, generation):
                raise UploadRequiredError
            db.require_free_space(0 if generation else len(blob.data))
            if (tenant, blob.original_sha256, blob.sha256) in self.corrupt_blobs:
                delete_blobs(db, tenant, blob.original_sha256, blob.sha256)
                replaced_corrupt_blob = True
            db.execute(
                "INSERT INTO foveate_blobs VALUES (?, ?, ?, ?, ?, ?, ?)",
                *(tenant, blob.sha256, blob.original_sha256, blob.media_type, len(blob.data)),
                *(generation, None if generation else blob.data),
            )
        if hooked := [blob for blob in live_blobs if blob.hook_version]:
            db.execute_many(
                "UPDATE foveate_roots SET hook_version = ? WHERE tenant = ? AND root = ?",
                [(sanitize_column_text(b.hook_version or ""), tenant, b.sha256) for b in hooked],
            )
        if cache_entries:
            db.execute_many(
                "INSERT INTO foveate_memos VALUES (?, ?, ?, ?)"
                " ON CONFLICT (tenant, root, key) DO UPDATE SET value = excluded.value",
                [(tenant, *e) for e in cache_entries if e.original_sha256 in live_originals],
            )
        enqueue_unused_uploads(tenant, unused_uploads, db)
        return bool(unused_uploads) or replaced_corrupt_blob

    def _find_unstored(self, db: Connection, tenant: str, blobs: Sequence[Blob]) -> list[Blob]:
        """Return the blobs that have no intact stored copy."""
        rows = db.execute_in_batches(
            "SELECT tenant, root, sha256 FROM foveate_blobs WHERE tenant = ? AND root IN (...)",
            (tenant,),
            list({blob.original_sha256 for blob in blobs}),
        )
        intact = set(rows) - self.corrupt_blobs
        return [blob for blob in blobs if (tenant, blob.original_sha256, blob.sha256) not in intact]


def _reference_originals(db: Connection, tenant: str, run_id: str, originals: set[str]) -> set[str]:
    """Record that `run_id` references `originals`, and return those that are not purged."""
    live_originals = set()
    # The upsert locks each row against garbage collection and purges. Sorting prevents deadlock.
    for original_sha256 in sorted(originals):
        [(purged_at,)] = db.execute(
            "INSERT INTO foveate_roots (tenant, root, used_at) VALUES (?, ?, ?)"
            " ON CONFLICT (tenant, root) DO UPDATE SET used_at = excluded.used_at"
            " RETURNING purged_at",
            *(tenant, original_sha256, db.now),
        )
        db.execute(
            "INSERT INTO foveate_refs VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            *(tenant, original_sha256, run_id),
        )
        if purged_at is None:
            live_originals.add(original_sha256)
    return live_originals
