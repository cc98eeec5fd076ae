"""Leases: the exclusive, expiring right to append to a run, and its background renewal."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from foveate.concurrency.cancellation import shield_until_done
from foveate.concurrency.forking import reset_after_fork
from foveate.core.entries import (
    Entry,
    RunEnded,
    RunStarted,
    encode_entry,
    get_media_refs,
    get_status_after,
)
from foveate.core.errors import RunBusyError, StoreError
from foveate.core.messages import RunStatus
from foveate.store.blob_writer import Blob, BlobWriter, CacheEntry, UploadRequiredError
from foveate.store.database import CANCELLATION_GRACE_SECONDS, Database, Transaction
from foveate.store.deletion_queue import DeletionQueue, Generations
from foveate.store.drivers import Connection, Row
from foveate.store.eviction import evict_oldest
from foveate.store.lineage import COPYING_ENTRIES, erase_copies, has_deleted_source, lock_copies
from foveate.store.run_summaries import RunSummary, insert_summary, update_summary

_WHERE_OWNED = "WHERE tenant = ? AND run_id = ? AND token = ?"
# This also bounds the delay of a cancellation while the owner waits for a model or a tool.
_POLL_INTERVAL_SECONDS = 1.0
_CLEANUP_GRACE_SECONDS = 1.0


class CommitReceipt(NamedTuple):
    """The result of `Lease.append`.

    Attributes:
        first_seq: The sequence number of the first appended entry.
        at: The Unix time of the transaction.
        cancel_requested: Whether any process has requested cancellation of the run.
        purges: The store's purge counter, which increases with each purge or tenant erasure.
    """

    first_seq: int
    at: float
    cancel_requested: bool
    purges: int


class RunExistsError(Exception):
    """Aborts the transaction that creates a run when its id is already in use."""


@dataclass(slots=True, eq=False)
class LeaseState:
    """The state that a `Lease` shares with the `LeaseRenewer` thread.

    Attributes:
        tenant: The value of the run's `tenant` column.
        run_id: The leased run.
        duration_seconds: How long the lease remains valid after each renewal.
        interrupt: Called on the renewal thread with the reason "cancel" or "lost".
        token: The fencing token. Acquiring a lease replaces it, and every write checks it.
        renewed_at: The `time.monotonic()` of the latest renewal.
        is_releasing: Whether a commit that releases the lease has begun.
    """

    tenant: str
    run_id: str
    duration_seconds: float
    interrupt: Callable[[str], None]
    token: str = field(default_factory=lambda: os.urandom(8).hex())
    renewed_at: float = field(default_factory=time.monotonic)
    is_releasing: bool = False

    @property
    def run_key(self) -> tuple[str, str]:
        """The primary key of the run."""
        return self.tenant, self.run_id

    @property
    def owner_key(self) -> tuple[str, str, str]:
        """The primary key of the run, followed by the fencing token."""
        return self.tenant, self.run_id, self.token

    @property
    def renewal_interval(self) -> float:
        """The number of seconds between renewals."""
        return self.duration_seconds / 4


class LeaseRenewer:
    """Renews leases on a thread, so that a tool that blocks the event loop does not lose its run.

    Attributes:
        unreleased_tokens: The tokens whose release failed during a database outage, by run key.
            This process can acquire those runs again without waiting for their leases to expire.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reset_process_state()
        reset_after_fork(self, LeaseRenewer._reset_process_state)

    def _reset_process_state(self) -> None:
        self.unreleased_tokens: dict[tuple[str, str], str] = {}
        self._leases: set[LeaseState] = set()
        self._condition = threading.Condition()
        self._poll_interval: float | None = None  # None while the thread is not running.

    def start_renewing(self, lease: LeaseState) -> None:
        """Renew `lease` periodically, and poll its run for cancellation or a new owner."""
        with self._condition:
            self._leases.add(lease)
            self._extend_retries(lease)
            if self._poll_interval is None:
                self._poll_interval = _POLL_INTERVAL_SECONDS
                threading.Thread(target=self._run_loop, name="foveate-leases", daemon=True).start()
            if lease.renewal_interval < self._poll_interval:
                self._poll_interval = lease.renewal_interval
                self._condition.notify()

    def stop_renewing(self, lease: LeaseState) -> None:
        """Stop renewing and polling `lease`."""
        with self._condition:
            self._leases.discard(lease)

    def _extend_retries(self, lease: LeaseState) -> None:
        expires_at = lease.renewed_at + lease.duration_seconds
        self._database.lease_expires_at = max(self._database.lease_expires_at, expires_at)

    def _run_loop(self) -> None:
        while leases := self._wait_for_next_poll():
            # During a database outage no other process can acquire the lease either.
            # The executor raises RuntimeError while the interpreter is shutting down.
            with suppress(StoreError, RuntimeError):
                now = time.monotonic()
                due = [lease for lease in leases if now - lease.renewed_at > lease.renewal_interval]
                run_transaction = self._database.run_lease_transaction
                if due:
                    for lease in run_transaction(partial(_renew_leases, due), write=True):
                        lease.renewed_at = now
                        self._extend_retries(lease)
                interrupts = run_transaction(partial(_find_interrupts, leases), write=False)
                for lease, reason in interrupts:
                    if lease in self._leases and not lease.is_releasing:
                        lease.interrupt(reason)

    def _wait_for_next_poll(self) -> list[LeaseState]:
        with self._condition:
            self._condition.wait(self._poll_interval)
            if not self._leases:
                self._poll_interval = None
            return sorted(self._leases, key=lambda lease: lease.owner_key)


class Lease:
    """The right to append to one run. The commit that pauses or ends the run also releases it."""

    def __init__(
        self,
        state: LeaseState,
        database: Database,
        blob_writer: BlobWriter,
        deletion_queue: DeletionQueue,
        renewer: LeaseRenewer,
        summary: RunSummary,
    ) -> None:
        self._state, self._database, self._renewer = state, database, renewer
        self._blob_writer, self._deletion_queue = blob_writer, deletion_queue
        self._referenced_originals: set[str] = set()
        self._summary = summary

    async def append(
        self,
        entries: Sequence[Entry],
        blobs: Sequence[Blob] = (),
        cache_entries: Sequence[CacheEntry] = (),
        before_append: Transaction[None] | None = None,
    ) -> CommitReceipt:
        """Commit entries, blobs and cache entries atomically, deferring task cancellation.

        With nothing to write, this only checks the lease and reads the run's state.

        Args:
            entries: The journal entries to append.
            blobs: The blobs that the entries or cache entries reference.
            cache_entries: The conversion and scan results to store.
            before_append: Runs first, in the same transaction.

        Returns:
            The position and time of the commit, and the run's cancellation flag.

        Raises:
            RunBusyError: Another process took over or deleted the run.
            StoreError: The database or the blob store failed.
        """
        state, database, blob_writer = self._state, self._database, self._blob_writer
        if not (entries or blobs or cache_entries):
            return await database.read(self._read_receipt)
        status = next(filter(None, map(get_status_after, reversed(entries))), None)
        releases_lease = status not in (None, RunStatus.RUNNING)
        new_originals = {ref.sha256 for entry in entries for ref in get_media_refs(entry)}
        new_originals -= self._referenced_originals

        has_copy = any(type(entry) in COPYING_ENTRIES for entry in entries)
        started = next((entry for entry in entries if isinstance(entry, RunStarted)), None)
        encoded_entries = [encode_entry(entry) for entry in entries]
        run_summary = self._summary.add_entries(entries)
        attempts: list[CommitReceipt] = []

        def append_entries(db: Connection) -> tuple[CommitReceipt, bool]:
            if receipt := self._find_committed(db, attempts):
                return receipt, True
            if has_copy:
                lock_copies(db)
            try:
                if before_append:
                    before_append(db)
            except RunExistsError:  # The insert waited for the commit of an earlier attempt.
                if receipt := self._find_committed(db, attempts):
                    return receipt, True
                raise
            # The run's row is locked last, so that a wait for another lock does not block renewal.
            has_deletions = blob_writer.insert_rows(
                db, *state.run_key, new_originals, blobs, cache_entries, generations
            )
            is_unchanged = started and not releases_lease  # A new run's row is already running.
            receipt = self._insert_entries(db, encoded_entries, None if is_unchanged else status)
            if has_copy and has_deleted_source(db, *state.run_key):
                erase_copies(db, state.tenant, [state.run_id], receipt.first_seq)
            if status:
                entry_count = receipt.first_seq + len(entries) - 1
                if started:
                    insert_summary(db, state.run_key, started, run_summary, entry_count)
                else:
                    update_summary(db, state.run_key, status, run_summary, entry_count)
            if releases_lease and isinstance(end := entries[-1], RunEnded) and not end.resumable:
                statement = "DELETE FROM foveate_settings WHERE tenant = ? AND run_id = ?"
                db.execute(statement, *state.run_key)
            if database.kind == "memory" and (blobs or releases_lease):
                has_deletions |= evict_oldest(db, state.run_key)
            if entries:
                attempts.append(receipt)
            return receipt, has_deletions

        while True:
            generations = await self._upload_blobs(blobs) if blobs else {}
            # This commit sets `token` to NULL, which `LeaseRenewer` would report as a lost lease.
            state.is_releasing = releases_lease
            try:
                receipt, has_deletions = await database.write(append_entries, shield=True)
                break
            except (UploadRequiredError, RunExistsError, RunBusyError) as error:
                await _attempt_cleanup(
                    self._deletion_queue.discard_uploads(state.tenant, generations)
                )
                if not isinstance(error, UploadRequiredError):
                    raise
        if releases_lease:
            self._renewer.stop_renewing(state)
        self._referenced_originals |= new_originals
        self._summary = run_summary
        blob_writer.corrupt_blobs -= {
            (state.tenant, blob.original_sha256, blob.sha256) for blob in blobs
        }
        if has_deletions:
            condition = "due_at = 0 AND tenant = ?"
            await _attempt_cleanup(self._deletion_queue.delete_objects(condition, state.tenant))
        return receipt

    async def release(self) -> None:
        """Release the lease, so that the run can be resumed without waiting for it to expire."""
        state = self._state
        self._renewer.stop_renewing(state)
        statement = f"UPDATE foveate_runs SET token = NULL, expires_at = 0 {_WHERE_OWNED}"
        # The release is attempted once, because the lease expires anyway.
        self._renewer.unreleased_tokens[state.run_key] = state.token
        with suppress(StoreError):
            await asyncio.wrap_future(
                self._database.start_write(lambda db: db.execute(statement, *state.owner_key))
            )
            self._renewer.unreleased_tokens.pop(state.run_key, None)

    async def _upload_blobs(self, blobs: Sequence[Blob]) -> Generations:
        upload = self._blob_writer.upload_blobs(self._state.tenant, blobs)
        try:
            return await shield_until_done(upload, grace_seconds=CANCELLATION_GRACE_SECONDS)
        except TimeoutError:
            raise StoreError(
                f"An upload was abandoned {CANCELLATION_GRACE_SECONDS:g} s after its run was "
                "interrupted. Check the blob store, and resume the run."
            ) from None

    def _insert_entries(
        self, db: Connection, encoded_entries: list[bytes], status: RunStatus | None
    ) -> CommitReceipt:
        """Renew the lease or, if `status` pauses or ends the run, release it."""
        state = self._state
        assignments, expires_at = "", db.now + state.duration_seconds
        if status is RunStatus.RUNNING:
            assignments = ", status = 'running'"
        elif status:
            assignments, expires_at = f", status = '{status.value}', token = NULL", 0
        rows = db.execute(
            "UPDATE foveate_runs SET length = length + ?, updated_at = ?, expires_at = ?"
            f"{assignments} {_WHERE_OWNED}"
            " RETURNING length, cancel, (SELECT purges FROM foveate_store)",
            *(len(encoded_entries), db.now, expires_at, *state.owner_key),
        )
        length, cancel, purge_count = _require_owned_row(rows)
        first_seq = length - len(encoded_entries) + 1
        db.execute_many(
            "INSERT INTO foveate_entries VALUES (?, ?, ?, ?, ?)",
            [(*state.run_key, seq, db.now, e) for seq, e in enumerate(encoded_entries, first_seq)],
        )
        return CommitReceipt(first_seq, db.now, bool(cancel), purge_count)

    def _find_committed(
        self, db: Connection, attempts: list[CommitReceipt]
    ) -> CommitReceipt | None:
        """Return the earlier attempt that committed although its acknowledgement was lost."""
        if not attempts or self._database.kind != "postgres":
            return None
        # The lock waits for an attempt that the server is still committing.
        key, where = self._state.run_key, "WHERE tenant = ? AND run_id = ?"
        db.execute(f"SELECT 1 FROM foveate_runs {where} FOR NO KEY UPDATE", *key)
        query = f"SELECT 1 FROM foveate_entries {where} AND seq = ? AND at = ?"
        return next((r for r in attempts if db.execute(query, *key, r.first_seq, r.at)), None)

    def _read_receipt(self, db: Connection) -> CommitReceipt:
        rows = db.execute(
            "SELECT length, cancel, (SELECT purges FROM foveate_store)"
            f" FROM foveate_runs {_WHERE_OWNED}",
            *self._state.owner_key,
        )
        length, cancel, purge_count = _require_owned_row(rows)
        return CommitReceipt(length + 1, db.now, bool(cancel), purge_count)


def _require_owned_row(rows: list[Row]) -> Row:
    if not rows:
        raise RunBusyError(
            "This process has lost the run's lease: another process took over or deleted the run."
        )
    return rows[0]


async def _attempt_cleanup(cleanup: Coroutine[Any, Any, object]) -> None:
    with suppress(StoreError, TimeoutError):  # Garbage collection deletes whatever remains.
        await shield_until_done(cleanup, grace_seconds=_CLEANUP_GRACE_SECONDS)


def _renew_leases(leases: list[LeaseState], db: Connection) -> list[LeaseState]:
    """Return the renewed leases. A locked row is skipped, so that it cannot delay the others."""
    statement = (
        "UPDATE foveate_runs SET expires_at = ? WHERE (tenant, run_id) IN (SELECT tenant, run_id"
        f" FROM foveate_runs {_WHERE_OWNED}{db.format_row_lock('NO KEY UPDATE SKIP LOCKED')})"
        " RETURNING 1"
    )
    return [
        lease
        for lease in leases
        if db.execute(statement, db.now + lease.duration_seconds, *lease.owner_key)
    ]


def _find_interrupts(leases: list[LeaseState], db: Connection) -> list[tuple[LeaseState, str]]:
    """Return each lease that was lost or whose run was cancelled, with the reason."""
    query = "SELECT token, cancel FROM foveate_runs WHERE tenant = ? AND run_id IN (...)"
    cancel_by_token: dict[str, int] = {}
    for tenant in {lease.tenant for lease in leases}:
        run_ids = [lease.run_id for lease in leases if lease.tenant == tenant]
        cancel_by_token.update(db.execute_in_batches(query, (tenant,), run_ids))
    return [
        (lease, "cancel" if lease.token in cancel_by_token else "lost")
        for lease in leases
        if cancel_by_token.get(lease.token, True)
    ]
