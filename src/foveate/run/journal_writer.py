"""Commits one run's entries and blobs, and emits each entry only after its commit."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foveate.attachments.blob_session import BlobSession, StagedWrites
from foveate.concurrency.cancellation import raise_if_cancelled
from foveate.core.entries import AttachmentResolved, Entry, RunEnded, RunPaused, RunResumed
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.messages import RunStatus
from foveate.request.builder import RequestBuilder
from foveate.run.control import RunHalted
from foveate.run.event_dispatch import EventEmitter
from foveate.store import CommitReceipt, Lease
from foveate.store.journal import Journal, RunCreation

# A commit this recent has already reported any purge or cancellation.
_MAX_RECEIPT_AGE_SECONDS = 0.02


class JournalWriter:
    """Writes what has been added to `entries` and staged in `blob_session`, in one transaction.

    Attributes:
        is_closed: Whether a pause or an end has been committed, which also releases the lease.
        last_commit: The `seq` and time of the last committed entry.
    """

    def __init__(
        self,
        *,
        journal: Journal,
        run_id: str,
        tenant_id: str | None,
        entries: EntryBuffer,
        blob_session: BlobSession,
        emitter: EventEmitter,
        lease_seconds: float,
        interrupt: Callable[[str], None],
    ) -> None:
        self._journal, self._run_id, self._tenant_id = journal, run_id, tenant_id
        self._buffer, self._blob_session, self._emitter = entries, blob_session, emitter
        self._lease_seconds, self._interrupt = lease_seconds, interrupt
        self.is_closed = False
        self.last_commit = (0, 0.0)
        self._lease: Lease | None = None
        self._cancel_requested = False
        self._lock = asyncio.Lock()
        self._committed_at = 0.0
        self._write_error: Exception | None = None

    @property
    def has_acquired_lease(self) -> bool:
        return self._lease is not None

    @property
    def has_uncommitted_entries(self) -> bool:
        return bool(self._buffer.entries)

    @contextmanager
    def collect_entries(self, builder: RequestBuilder) -> Iterator[None]:
        """Include in the next commit the entries that `builder` produces within the block."""
        try:
            yield
        finally:
            self._buffer.entries += builder.drain_entries()

    async def create_run(self, creation: RunCreation) -> bool:
        """Store a new run with the buffered entries. Return False if its id already exists."""
        entries, writes = list(self._buffer.entries), self._blob_session.get_staged_writes()
        if created := await self._journal.create_run(
            self._tenant_id,
            self._run_id,
            entries,
            *writes,
            lease_seconds=self._lease_seconds,
            interrupt=self._interrupt,
            creation=creation,
        ):
            self._lease, receipt = created
            self._record_commit(entries, writes, receipt)
        await raise_if_cancelled()
        return self.has_acquired_lease

    async def acquire_lease(
        self, entry_count: int, resumed: RunResumed, as_last_turn: bool
    ) -> None:
        """Acquire an existing run, provided that its journal still has `entry_count` entries."""
        self._lease = await self._journal.acquire_lease(
            self._tenant_id,
            self._run_id,
            length=entry_count,
            as_last_turn=as_last_turn,
            lease_seconds=self._lease_seconds,
            interrupt=self._interrupt,
        )
        # In the journal it precedes the submitted entries, which were buffered for validation.
        self._buffer.add(resumed)
        self._buffer.entries.insert(0, self._buffer.entries.pop())
        await raise_if_cancelled()

    async def release_lease(self) -> None:
        """Let another owner resume an unfinished run immediately."""
        if self._lease and not self.is_closed:
            await self._lease.release()
            self._emitter.emit_progress("run_interrupted")

    async def commit(self, *entries: Entry) -> None:
        for entry in entries:
            self._buffer.add(entry)
        await self._append_buffered()
        await raise_if_cancelled()
        if self._write_error:
            raise self._write_error

    async def commit_or_halt(self, *entries: Entry) -> None:
        """Commit, and then halt the run if another process has requested its cancellation."""
        await self.commit(*entries)
        self._halt_if_cancel_requested()

    async def commit_before_request(self) -> None:
        """Persist new decisions and detect purges and cancellation, if a commit is needed.

        An entry that only lists renditions can be recomputed, so it waits for the reply's commit.
        """
        has_decisions = any(
            not (isinstance(entry, AttachmentResolved) and entry.rendition_set)
            for entry in self._buffer.entries
        )
        if has_decisions or time.monotonic() - self._committed_at > _MAX_RECEIPT_AGE_SECONDS:
            await self.commit()
        self._halt_if_cancel_requested()

    def _halt_if_cancel_requested(self) -> None:
        if self._cancel_requested:
            raise RunHalted(RunStatus.CANCELLED)

    async def _append_buffered(self) -> None:
        async with self._lock:
            # After a failed write the state is ahead of the journal, so nothing may be appended.
            if self._lease is None or self._write_error or self.is_closed:
                return
            entries, writes = list(self._buffer.entries), self._blob_session.get_staged_writes()
            try:
                receipt = await self._lease.append(entries, *writes)
            except Exception as error:
                self._write_error = error
                return
            self._record_commit(entries, writes, receipt)

    def _record_commit(
        self, entries: list[Entry], writes: StagedWrites, receipt: CommitReceipt
    ) -> None:
        self._blob_session.record_commit(writes, receipt.purges)
        del self._buffer.entries[: len(entries)]
        self._committed_at = time.monotonic()
        self._cancel_requested |= receipt.cancel_requested
        for seq, entry in enumerate(entries, receipt.first_seq):
            self.last_commit = seq, receipt.at
            self.is_closed = isinstance(entry, RunPaused | RunEnded)
            self._emitter.emit_entry(entry, receipt.at, seq)
