"""Reads, purges and garbage-collects stored attachments."""

import asyncio
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Literal, NamedTuple

from foveate.core.attachments import MEDIA_ID, MediaRef
from foveate.core.errors import BlobIntegrityError, BlobNotFoundError, StoreError
from foveate.store.blob_client import BlobClient
from foveate.store.blob_stores import BlobKey
from foveate.store.blob_writer import BlobWriter
from foveate.store.database import Database, encode_tenant, sanitize_column_text
from foveate.store.deletion_queue import DeletionQueue, delete_blobs
from foveate.store.drivers import Connection, Row
from foveate.store.lineage import find_derived_runs
from foveate.store.reclamation import SpaceReclaimer

# The originals deleted per transaction. On SQLite, every other write waits for that transaction.
_DELETE_BATCH_SIZE = 32
_COLLECTED_RETENTION_SECONDS = 24 * 3600
_IS_UNREFERENCED = (
    "NOT EXISTS (SELECT 1 FROM foveate_refs f"
    " WHERE f.tenant = foveate_roots.tenant AND f.root = foveate_roots.root)"
)


@dataclass(frozen=True, slots=True)
class BlobInfo:
    """The description of a stored or purged blob.

    Attributes:
        sha256: The digest of the blob.
        original_sha256: The digest of the original that the blob was derived from. For an
            original, it equals `sha256`.
        media_type: The blob's media type, or "" after a purge.
        size: The size in bytes, or 0 after a purge.
        state: "live" or "purged".
        reason: The `reason` that was passed to `Blobs.purge`.
        ingest_hook_version: The version of the ingest hook that most recently produced the
            original, or None if no hook did.
    """

    sha256: str
    original_sha256: str
    media_type: str
    size: int
    state: Literal["live", "purged"] = "live"
    reason: str | None = None
    ingest_hook_version: str | None = None


@dataclass(frozen=True, slots=True)
class GcResult:
    """The result of `Blobs.collect_garbage`.

    Attributes:
        deleted_blobs: The number of deleted blobs, including derived ones.
        bytes_freed: Their total size.
        failed_blobs: The number of blobs that could not be deleted. They are not in the other
            totals, and the next collection tries them again.
    """

    deleted_blobs: int
    bytes_freed: int
    failed_blobs: int = 0


class OriginalLookup(NamedTuple):
    """The result of `Blobs.lookup_original`.

    Attributes:
        purged: Whether the original was purged.
        cache_entries: The values of the original's cache entries, by cache key.
    """

    purged: bool
    cache_entries: dict[str, bytes]


class Blobs:
    """The stored attachments, available as `Agent.blobs` and `RunStore.blobs`."""

    def __init__(
        self,
        database: Database,
        blob_client: BlobClient,
        blob_writer: BlobWriter,
        deletion_queue: DeletionQueue,
        reclaimer: SpaceReclaimer,
    ) -> None:
        self._database, self._blob_client, self._reclaimer = database, blob_client, reclaimer
        self._blob_writer, self._deletion_queue = blob_writer, deletion_queue

    async def read(self, media: MediaRef | str, *, tenant_id: str | None = None) -> bytes:
        """Read an original attachment.

        Args:
            media: A `MediaRef`, an original's sha256, or an id such as `img_0a1b2c3d4e5f`.
            tenant_id: The tenant that owns the attachment.

        Returns:
            The bytes, verified against their sha256.

        Raises:
            BlobNotFoundError: The tenant has no such attachment, or it was deleted.
            BlobIntegrityError: The stored bytes are corrupt.
        """
        sha256 = await self._resolve_sha256(tenant_id, media)
        return await self.read_blob(tenant_id, sha256, sha256)

    async def info(self, media: MediaRef | str, *, tenant_id: str | None = None) -> BlobInfo:
        """Describe an original attachment, even after it has been purged.

        Args:
            media: A `MediaRef`, an original's sha256, or an attachment id.
            tenant_id: The tenant that owns the attachment.

        Returns:
            The attachment's media type, size and state.

        Raises:
            BlobNotFoundError: The tenant has no such attachment.
        """
        sha256 = await self._resolve_sha256(tenant_id, media)
        tenant = encode_tenant(tenant_id)
        return await self._database.read(lambda db: select_blob_info(db, tenant, sha256, sha256))

    async def references(self, media: MediaRef | str, *, tenant_id: str | None = None) -> list[str]:
        """List the runs that contain an attachment, and the runs that derive from those.

        A run that replayed or retried such a run, even through other runs, may quote the file.

        Args:
            media: A `MediaRef`, an original's sha256, or an attachment id.
            tenant_id: The tenant that owns the attachment.

        Returns:
            The run ids, sorted.

        Raises:
            BlobNotFoundError: `media` is an id that does not identify exactly one attachment.
        """
        sha256 = await self._resolve_sha256(tenant_id, media)
        tenant = encode_tenant(tenant_id)
        query = "SELECT run_id FROM foveate_refs WHERE tenant = ? AND root = ?"

        def select_references(db: Connection) -> list[str]:
            run_ids = [run_id for (run_id,) in db.execute(query, tenant, sha256)]
            return sorted(find_derived_runs(db, tenant, run_ids).union(run_ids))

        return await self._database.read(select_references)

    async def purge(
        self, media: MediaRef | str, *, reason: str | None = None, tenant_id: str | None = None
    ) -> bool:
        """Erase an original and everything derived from it, and reject it if it is attached again.

        Args:
            media: A `MediaRef`, an original's sha256, or an attachment id.
            reason: Recorded in the tombstone, and returned as `BlobInfo.reason`.
            tenant_id: The tenant that owns the attachment.

        Returns:
            True, or False if the bytes had already been purged or collected.

        Raises:
            BlobNotFoundError: The tenant has no such attachment. Nothing was changed.
            StoreError: The erasure is incomplete. Call this method again.
        """
        tenant, sha256 = encode_tenant(tenant_id), await self._resolve_sha256(tenant_id, media)
        await self._blob_client.verify_binding()
        condition, erased = "tenant = ? AND root = ?", False

        def purge_original(db: Connection) -> None:
            nonlocal erased  # A retry after a lost acknowledgement finds nothing to erase.
            if not db.execute(
                f"SELECT 1 FROM foveate_roots WHERE {condition}"
                f" UNION ALL SELECT 1 FROM foveate_trash WHERE {condition}"
                " UNION ALL SELECT 1 FROM foveate_collected WHERE tenant = ? AND digest = ?",
                *(tenant, sha256, tenant, sha256, tenant, _hash_collected(sha256)),
            ):
                raise BlobNotFoundError(
                    f"This tenant has no attachment {sha256[:12]}, so nothing was purged. Check "
                    "tenant_id, unless garbage collection deleted the attachment long ago."
                )
            db.execute(
                "INSERT INTO foveate_roots VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT (tenant, root)"
                " DO UPDATE SET used_at = excluded.used_at,"
                " purged_at = coalesce(foveate_roots.purged_at, excluded.purged_at),"
                " reason = coalesce(foveate_roots.reason, excluded.reason)",
                *(tenant, sha256, db.now, db.now, reason and sanitize_column_text(reason)),
            )
            db.execute("UPDATE foveate_store SET purges = purges + 1")
            erased |= bool(delete_blobs(db, tenant, sha256))

        await self._reclaimer.write_deletion(purge_original)
        await self._deletion_queue.erase_objects(condition, tenant, sha256)
        await self._reclaimer.complete_erasure()
        return erased

    async def collect_garbage(
        self, *, older_than: timedelta = timedelta(hours=24), limit: int | None = None
    ) -> GcResult:
        """Delete the originals that no run references, and their derived blobs, in all tenants.

        It is safe to call while runs are executing, and to interrupt at any point.

        Args:
            older_than: The grace period. An original that was used more recently is retained.
            limit: The maximum number of originals to delete. By default there is no limit.

        Returns:
            The number and total size of the deleted blobs, and the number of failures.

        Raises:
            StoreError: The blob store is down, or is not this database's.
            ValueError: `older_than` or `limit` is negative.
        """
        if (grace_seconds := older_than.total_seconds()) < 0:
            raise ValueError(f"older_than must not be negative, got {grace_seconds:g} seconds.")
        if (limit or 0) < 0:
            raise ValueError(f"limit must not be negative, got {limit}.")
        query = (
            "SELECT tenant, root, used_at FROM foveate_roots"
            f" WHERE purged_at IS NULL AND used_at <= ? AND {_IS_UNREFERENCED}"
        )
        rows = await self._database.read(lambda db: db.execute(query, db.now - grace_seconds))
        await self._blob_client.verify_binding()
        deleted = await self._delete_originals(rows[:limit])

        def expire_records(db: Connection) -> None:
            db.execute("UPDATE foveate_trash SET due_at = 0 WHERE abs(due_at) < ?", db.now)
            oldest = db.now - _COLLECTED_RETENTION_SECONDS
            db.execute("DELETE FROM foveate_collected WHERE collected_at < ?", oldest)

        await self._reclaimer.write_deletion(expire_records)
        failed = {key.generation for key in await self._deletion_queue.delete_objects()}
        await self._reclaimer.complete_erasure()
        sizes = [size for size, generation in deleted if generation not in failed]
        return GcResult(len(sizes), sum(sizes), len(failed))

    async def erase_tenant(self, tenant: str) -> bool:
        """Erase a tenant's blobs and tombstones, after `RunStore.erase_tenant` deletes its runs.

        Args:
            tenant: The value of the `tenant` column.

        Returns:
            Whether there was anything to erase.
        """
        query = "SELECT tenant, root, used_at FROM foveate_roots WHERE tenant = ?"
        rows = await self._database.read(lambda db: db.execute(query, tenant))
        await self._delete_originals(rows)

        def invalidate_uploads(db: Connection) -> bool:
            db.execute("DELETE FROM foveate_collected WHERE tenant = ?", tenant)
            db.execute("UPDATE foveate_store SET purges = purges + 1")
            statement = "UPDATE foveate_trash SET due_at = -abs(due_at) WHERE tenant = ?"
            return bool(db.execute(f"{statement} RETURNING 1", tenant))

        has_objects = await self._reclaimer.write_deletion(invalidate_uploads)
        await self._deletion_queue.erase_objects("tenant = ?", tenant)
        return has_objects or bool(rows)

    async def read_blob(self, tenant_id: str | None, original_sha256: str, sha256: str) -> bytes:
        """Read an original or a derived blob.

        Args:
            tenant_id: The tenant that owns the blob.
            original_sha256: The digest of the original.
            sha256: The digest of the blob, which equals `original_sha256` for the original.

        Returns:
            The bytes, verified against `sha256`.

        Raises:
            BlobNotFoundError: The blob does not exist.
            BlobIntegrityError: The stored bytes are corrupt.
        """
        tenant = encode_tenant(tenant_id)
        key = (tenant, original_sha256, sha256)
        query = (
            "SELECT size, generation, data FROM foveate_blobs"
            " WHERE tenant = ? AND root = ? AND sha256 = ?"
        )
        if not (rows := await self._database.read(lambda db: db.execute(query, *key))):
            raise _make_not_found_error(original_sha256)
        [(size, generation, data)] = rows
        if generation:
            object_key = BlobKey.from_tenant(tenant, sha256, generation)
            data = await self._blob_client.get_object(object_key, size)
        if (
            data is not None
            and (await asyncio.to_thread(hashlib.sha256, data)).hexdigest() == sha256
        ):
            self._blob_writer.corrupt_blobs.discard(key)
            return bytes(data)
        self._blob_writer.corrupt_blobs.add(key)
        if data is None:
            raise _make_not_found_error(original_sha256)
        raise BlobIntegrityError(
            f"The stored bytes of attachment {original_sha256[:12]} do not match their sha256. "
            "Restore them from a backup, or attach the file again.",
            check="sha256" if len(data) == size else "length",
        )

    async def lookup_original(self, tenant_id: str | None, original_sha256: str) -> OriginalLookup:
        """Read an original's purge state and cache entries.

        Cache entries reference derived blobs, so none is returned for an unreferenced original,
        which garbage collection may delete at any moment.

        Args:
            tenant_id: The tenant that owns the original.
            original_sha256: The digest of the original.

        Returns:
            Whether the original was purged, and its cache entries.
        """
        rows = await self._database.read(
            lambda db: db.execute(
                f"SELECT purged_at, key, value, {_IS_UNREFERENCED} FROM foveate_roots"
                " LEFT JOIN foveate_memos USING (tenant, root) WHERE tenant = ? AND root = ?",
                *(encode_tenant(tenant_id), original_sha256),
            )
        )
        cached = {key: value for _, key, value, unreferenced in rows if key and not unreferenced}
        return OriginalLookup(bool(rows) and rows[0][0] is not None, cached)

    async def find_unavailable(
        self, tenant_id: str | None, originals: Sequence[str]
    ) -> tuple[int, dict[str, str]]:
        """Find the originals whose bytes are no longer stored.

        Args:
            tenant_id: The tenant that owns the originals.
            originals: The digests to check.

        Returns:
            The store's purge counter, and "purged" or "missing" for each unavailable digest.
        """

        def select_unavailable(db: Connection) -> tuple[int, dict[str, str]]:
            # The counter is read first, so that it is never newer than the rows below.
            [(purge_count,)] = db.execute("SELECT purges FROM foveate_store")
            unavailable = dict.fromkeys(originals, "missing")
            for sha256, purged_at, is_stored in db.execute_in_batches(
                "SELECT root, purged_at, EXISTS (SELECT 1 FROM foveate_blobs b"
                "  WHERE b.tenant = r.tenant AND b.root = r.root AND b.sha256 = r.root)"
                " FROM foveate_roots r WHERE tenant = ? AND root IN (...)",
                (encode_tenant(tenant_id),),
                originals,
            ):
                if purged_at is not None:
                    unavailable[sha256] = "purged"
                elif is_stored:
                    del unavailable[sha256]
            return purge_count, unavailable

        return await self._database.read(select_unavailable)

    async def _resolve_sha256(self, tenant_id: str | None, media: MediaRef | str) -> str:
        identifier = media.sha256 if isinstance(media, MediaRef) else media.strip().lower()
        if re.fullmatch("[0-9a-f]{64}", identifier):
            return identifier
        if not MEDIA_ID.fullmatch(identifier):
            raise BlobNotFoundError(
                "media must be a MediaRef, a sha256, or an attachment id such as img_0a1b2c3d4e5f."
            )
        tenant, prefix = encode_tenant(tenant_id), identifier[4:]
        query = "SELECT root FROM foveate_roots WHERE tenant = ? AND root BETWEEN ? AND ?"
        bounds = prefix.ljust(64, "0"), prefix.ljust(64, "f")
        rows = await self._database.read(lambda db: db.execute(query, tenant, *bounds))
        if len(rows) > 1:
            raise BlobNotFoundError(
                f"{len(rows)} attachments have the id {identifier}. Pass the full sha256."
            )
        if not rows:
            raise _make_not_found_error(prefix)
        return str(rows[0][0])

    async def _delete_originals(self, rows: list[Row], size: int = _DELETE_BATCH_SIZE) -> list[Row]:
        deleted = []
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            try:
                transaction = partial(_delete_unused_originals, batch)
                deleted += await self._reclaimer.write_deletion(transaction)
            except StoreError as error:
                if error.reason != "disk_full" or len(batch) == 1:
                    raise
                deleted += await self._delete_originals(batch, 1)  # Each needs less space.
        return deleted


def _hash_collected(original_sha256: str) -> str:
    return hashlib.sha256(original_sha256.encode()).hexdigest()[:16]


def _delete_unused_originals(rows: list[Row], db: Connection) -> list[Row]:
    """Delete the originals in `rows` that are still unused. See `delete_blobs` for the result."""
    deleted = []
    for tenant, original_sha256, used_at in sorted(rows):
        # A run that referenced the original after `rows` was selected has changed `used_at`.
        if db.execute(
            "DELETE FROM foveate_roots WHERE tenant = ? AND root = ? AND used_at = ?"
            f" AND {_IS_UNREFERENCED} RETURNING 1",
            *(tenant, original_sha256, used_at),
        ):
            deleted += delete_blobs(db, tenant, original_sha256)
            db.execute(
                "INSERT INTO foveate_collected VALUES (?, ?, ?) ON CONFLICT (tenant, digest)"
                " DO UPDATE SET collected_at = excluded.collected_at",
                *(tenant, _hash_collected(original_sha256), db.now),
            )
    return deleted


def select_blob_info(db: Connection, tenant: str, original_sha256: str, sha256: str) -> BlobInfo:
    """Describe a blob or its tombstone, or raise `BlobNotFoundError` if neither exists."""
    for media_type, size, hook_version in db.execute(
        "SELECT media_type, size, hook_version FROM foveate_blobs JOIN foveate_roots"
        " USING (tenant, root) WHERE tenant = ? AND root = ? AND sha256 = ?",
        *(tenant, original_sha256, sha256),
    ):
        return BlobInfo(sha256, original_sha256, media_type, size, ingest_hook_version=hook_version)
    for (reason,) in db.execute(
        "SELECT reason FROM foveate_roots WHERE tenant = ? AND root = ? AND purged_at IS NOT NULL",
        *(tenant, original_sha256),
    ):
        return BlobInfo(sha256, original_sha256, "", 0, "purged", reason)
    raise _make_not_found_error(original_sha256)


def _make_not_found_error(sha256: str) -> BlobNotFoundError:
    return BlobNotFoundError(
        f"This tenant has no attachment {sha256[:12]}, or it has been deleted."
    )
