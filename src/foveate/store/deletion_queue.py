"""The durable queue of objects to delete from the blob store, in the table `foveate_trash`.

`due_at` is 0 for an object that can be deleted now. A positive value is the deadline of an upload
in progress. A negative value is the negated deadline of an upload that must not be committed.
"""

from contextlib import suppress
from functools import partial

from foveate.core.errors import StoreError
from foveate.store.blob_client import MAX_CONCURRENT_CALLS, BlobClient
from foveate.store.blob_stores import BlobKey
from foveate.store.database import Database
from foveate.store.drivers import Connection, Row

Generations = dict[tuple[str, str], str]
"""The generation of each uploaded object, keyed by `(original_sha256, sha256)`."""

_DELETE_BATCH_SIZE = 30 * MAX_CONCURRENT_CALLS


class DeletionQueue:
    """Deletes queued objects from the blob store."""

    def __init__(self, database: Database, blob_client: BlobClient) -> None:
        self._database, self._blob_client = database, blob_client

    async def delete_objects(
        self, condition: str = "due_at = 0", *parameters: object
    ) -> dict[BlobKey, BaseException]:
        """Delete the queued objects that match the SQL `condition`, and return the failures.

        An object stays queued if its deletion fails, or if its upload may still be in progress.
        """
        query = f"SELECT tenant, sha256, generation FROM foveate_trash WHERE {condition}"
        rows = await self._database.read(lambda db: db.execute(query, *parameters))
        keys = [BlobKey.from_tenant(*row) for row in rows]
        failures: dict[BlobKey, BaseException] = {}
        for start in range(0, len(keys), _DELETE_BATCH_SIZE):
            failures |= await self._delete_batch(keys[start : start + _DELETE_BATCH_SIZE])
        return failures

    async def erase_objects(self, condition: str, *parameters: object) -> None:
        """Like `delete_objects`, but raise `StoreError` afterwards if any deletion failed."""
        if failures := await self.delete_objects(condition, *parameters):
            raise StoreError(
                f"The erasure is incomplete: {len(failures)} of its objects could not be deleted. "
                f"{next(iter(failures.values()))} Then repeat the erasure."
            )

    async def discard_uploads(self, tenant: str, generations: Generations) -> None:
        """Delete the objects uploaded for a transaction that is known not to have committed."""
        if generations:
            with suppress(StoreError):  # Garbage collection deletes whatever remains.
                await self._database.write(partial(enqueue_unused_uploads, tenant, generations))
                await self.delete_objects()

    async def _delete_batch(self, keys: list[BlobKey]) -> dict[BlobKey, BaseException]:
        failures: dict[BlobKey, BaseException] = {}
        for start in range(0, len(keys), MAX_CONCURRENT_CALLS):
            batch = keys[start : start + MAX_CONCURRENT_CALLS]
            failures |= (errors := await self._blob_client.delete_objects(batch))
            if len(errors) == MAX_CONCURRENT_CALLS:  # Stop if the whole blob store is down.
                await self._blob_client.verify_binding()
        statement = "DELETE FROM foveate_trash WHERE due_at = 0 AND generation IN (...)"
        generations = [key.generation for key in keys if key not in failures]
        await self._database.write(lambda db: db.execute_in_batches(statement, (), generations))
        return failures


def enqueue_unused_uploads(tenant: str, generations: Generations, db: Connection) -> None:
    """Queue the objects in `generations` for immediate deletion, unless a blob uses them."""
    for key, generation in generations.items():
        db.execute(
            "INSERT INTO foveate_trash SELECT ?, ?, ?, ?, 0 WHERE NOT EXISTS (SELECT 1"
            "  FROM foveate_blobs WHERE tenant = ? AND root = ? AND sha256 = ? AND generation = ?)"
            " ON CONFLICT (generation) DO UPDATE SET due_at = 0",
            *(generation, tenant, *key, tenant, *key, generation),
        )


def delete_blobs(
    db: Connection, tenant: str, original_sha256: str, sha256: str | None = None
) -> list[Row]:
    """Delete blob rows, queue their objects for deletion, and return their size and generation.

    With `sha256`, only that blob is deleted. Without it, the original, every blob derived from
    it and its cache entries are deleted.
    """
    condition, parameters = "tenant = ? AND root = ?", [tenant, original_sha256]
    if sha256:
        condition, parameters = f"{condition} AND sha256 = ?", [*parameters, sha256]
    else:
        db.execute(f"DELETE FROM foveate_memos WHERE {condition}", *parameters)
    db.execute(
        "INSERT INTO foveate_trash SELECT generation, tenant, root, sha256, 0 FROM foveate_blobs"
        f" WHERE {condition} AND generation IS NOT NULL",
        *parameters,
    )
    statement = f"DELETE FROM foveate_blobs WHERE {condition} RETURNING size, generation"
    return db.execute(statement, *parameters)
