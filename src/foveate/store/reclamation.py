"""Removes deleted content from SQLite's files, without blocking the runs that are writing."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import TypeVar

from foveate.concurrency.forking import reset_after_fork
from foveate.core.errors import StoreError
from foveate.store.database import Database, Transaction
from foveate.store.drivers import Connection, SQLiteConnection

T = TypeVar("T")
_CHECKPOINT_TIMEOUT_SECONDS = 3.0
_CHECKPOINT_INTERVAL_SECONDS = 0.1
_BACKGROUND_INTERVAL_SECONDS = 1.0
_PAGES_PER_TRANSACTION = 256


class SpaceReclaimer:
    """Shrinks the file and truncates the write-ahead log, which retains deleted pages."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._timer: threading.Timer | None = None
        reset_after_fork(self, SpaceReclaimer._forget_timer)

    async def write_deletion(self, transaction: Transaction[T]) -> T:
        """Run a write that deletes data. If the disk is full, reclaim space and try once more."""
        try:
            return await self._database.write(transaction)
        except StoreError as error:
            if error.reason != "disk_full":
                raise
        await self.complete_erasure()
        return await self._database.write(transaction)

    async def complete_erasure(self) -> None:
        """Call after a deletion has committed.

        Raises:
            StoreError: A reader's snapshot still contains the deleted content, with the reason
                "erasure_pending". The truncation is then retried in the background.
        """
        if self._database.kind != "sqlite":
            return
        start = self._database.start_maintenance
        # On a full disk, shrinking or truncating may each need the space that the other frees.
        for _ in range(2):
            with suppress(StoreError):
                while await asyncio.wrap_future(start(_release_free_pages)):
                    pass
                break
            await asyncio.wrap_future(start(SQLiteConnection.truncate_wal))
        deadline = time.monotonic() + _CHECKPOINT_TIMEOUT_SECONDS
        while not await asyncio.wrap_future(start(SQLiteConnection.truncate_wal)):
            if time.monotonic() > deadline:
                self._schedule_truncation()
                raise StoreError(
                    "The data is deleted, but its erasure from the disk is pending: another "
                    "connection, such as a backup, is reading an older snapshot. It completes when "
                    "that reader ends if this store is still open, or else at the next erasure or "
                    "garbage collection.",
                    reason="erasure_pending",
                )
            await asyncio.sleep(_CHECKPOINT_INTERVAL_SECONDS)

    async def rebuild_file(self) -> None:
        """Rewrite the SQLite file without free pages, and let it shrink from now on."""
        if self._database.kind == "sqlite":
            await asyncio.wrap_future(self._database.start_maintenance(_vacuum_file))
            await self.complete_erasure()

    def cancel_retries(self) -> None:
        """Stop the background truncation."""
        if timer := self._timer:
            timer.cancel()
        self._forget_timer()

    def _forget_timer(self) -> None:
        self._timer = None

    def _schedule_truncation(self) -> None:
        self.cancel_retries()
        self._timer = timer = threading.Timer(_BACKGROUND_INTERVAL_SECONDS, self._retry_truncation)
        timer.daemon = True
        timer.start()

    def _retry_truncation(self) -> None:
        # The executor raises RuntimeError while the interpreter is shutting down.
        with suppress(StoreError, RuntimeError):
            is_done = self._database.start_maintenance(SQLiteConnection.truncate_wal).result()
            if not is_done and self._timer:
                self._schedule_truncation()


def _release_free_pages(db: SQLiteConnection) -> bool:
    return db.release_free_pages(_PAGES_PER_TRANSACTION)


def _vacuum_file(db: Connection) -> None:
    db.execute("PRAGMA auto_vacuum=INCREMENTAL")
    db.execute("VACUUM")
