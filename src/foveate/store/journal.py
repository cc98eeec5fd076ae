"""Creates runs, leases them and loads their entries. Only a `Lease` can append to a run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from foveate.core.entries import Entry, RunStarted, decode_entry
from foveate.core.errors import RunBusyError, RunNotFoundError
from foveate.store.blob_writer import Blob, BlobWriter, CacheEntry
from foveate.store.conversations import LastTurn, append_turn, is_superseded, select_last_turn
from foveate.store.database import Database, encode_tenant, sanitize_column_text, validate_id
from foveate.store.deletion_queue import DeletionQueue
from foveate.store.drivers import Connection
from foveate.store.leases import CommitReceipt, Lease, LeaseRenewer, LeaseState, RunExistsError
from foveate.store.lineage import RunSources, find_derived_runs, link_run, select_sources
from foveate.store.run_chains import expand_entry, select_chain, shorten_entries
from foveate.store.run_summaries import RunSummary, select_summary
from foveate.store.runs import hash_metadata_items


class RunSettings(msgspec.Struct, frozen=True):
    """What a run began with. It is outside the journal, which clients may read, and is deleted
    when the run can no longer be continued.

    Attributes:
        prompt: The system prompt.
        provider_name: The model's name, if the provider was given as one.
    """

    prompt: str
    provider_name: str | None = None


class RunCreation(NamedTuple):
    """What `Journal.create_run` stores or checks besides the entries.

    Attributes:
        settings: The prompt and model to continue the run with.
        extends_chain: Whether the last replayed run itself replays exactly the other ones.
        last_turn: The last turn that the run's conversation must still have.
    """

    settings: RunSettings | None = None
    extends_chain: bool = False
    last_turn: LastTurn | None = None


class RunVersion(NamedTuple):
    """Changes when a run is written or recreated, an earlier run is deleted, or a file purged."""

    entry_count: int
    updated_at: float
    purge_count: int


class Journal:
    """The interface through which an executing run reads and writes the store."""

    def __init__(
        self, database: Database, blob_writer: BlobWriter, deletion_queue: DeletionQueue
    ) -> None:
        self._database, self._renewer = database, LeaseRenewer(database)
        self._blob_writer, self._deletion_queue = blob_writer, deletion_queue

    async def create_run(
        self,
        tenant_id: str | None,
        run_id: str,
        entries: Sequence[Entry],
        blobs: Sequence[Blob],
        cache_entries: Sequence[CacheEntry],
        *,
        lease_seconds: float,
        interrupt: Callable[[str], None],
        creation: RunCreation | None = None,
    ) -> tuple[Lease, CommitReceipt] | None:
        """Create a run, lease it and commit its first entries, all in one transaction.

        Args:
            tenant_id: The tenant that owns the run.
            run_id: The id of the new run.
            entries: The first entries, which must include a `RunStarted`.
            blobs: The blobs that the entries or cache entries reference.
            cache_entries: The conversion and scan results to store.
            lease_seconds: How long the lease remains valid after each renewal.
            interrupt: Called on another thread with the reason "cancel" or "lost".
            creation: The run's settings, and its relation to earlier runs.

        Returns:
            The lease and the commit receipt, or None if `run_id` already exists.

        Raises:
            ValueError: `run_id` or `tenant_id` is not a valid id.
            RunBusyError: Another caller has changed the run's conversation.
        """
        validate_id("run_id", run_id)
        started = next(entry for entry in entries if isinstance(entry, RunStarted))
        state = LeaseState(encode_tenant(tenant_id), run_id, lease_seconds, interrupt)
        settings, extends_chain, last_turn = creation or RunCreation()
        previous_run_id = started.runs[-1] if extends_chain else None
        tags = " ".join(hash_metadata_items(started.metadata))

        def insert_run(db: Connection) -> None:
            lock = "SELECT 1 FROM foveate_runs WHERE tenant = ? AND run_id = ?"
            lock += db.format_row_lock("KEY SHARE")
            if previous_run_id and not db.execute(lock, state.tenant, previous_run_id):
                raise RunBusyError("The previous turn was just deleted. Send the message again.")
            db.require_free_space(0)
            if not db.execute(
                "INSERT INTO foveate_runs (tenant, run_id, token, started_at, updated_at, agent,"
                " model, parent_run_id, tags, metadata, queued, previous_run_id, conversation_id,"
                " status, length, expires_at, cancel)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'running', 0, 0, 0)"
                " ON CONFLICT DO NOTHING RETURNING 1",
                *(*state.owner_key, db.now, db.now),
                sanitize_column_text(started.agent),
                sanitize_column_text(started.model),
                started.parent_run_id,
                tags,
                msgspec.json.encode(started.metadata),
                int(started.queued),
                previous_run_id,
                started.conversation_id,
            ):
                raise RunExistsError
            if started.conversation_id is not None:
                append_turn(db, *state.run_key, started, tags, last_turn)
            if settings:
                statement = "INSERT INTO foveate_settings VALUES (?, ?, ?)"
                db.execute(statement, *state.run_key, msgspec.json.encode(settings))
            stored_runs = started.runs[-1:] if extends_chain else started.runs
            link_run(db, *state.run_key, RunSources(stored_runs, started.retry_of).run_ids)

        entries = shorten_entries(entries) if extends_chain else entries
        lease = self._make_lease(state, RunSummary())
        try:
            receipt = await lease.append(entries, blobs, cache_entries, insert_run)
        except RunExistsError:
            return None
        self._renewer.start_renewing(state)
        return lease, receipt

    async def acquire_lease(
        self,
        tenant_id: str | None,
        run_id: str,
        *,
        length: int,
        lease_seconds: float,
        interrupt: Callable[[str], None],
        as_last_turn: bool = False,
    ) -> Lease:
        """Lease an existing run that has no live owner.

        Args:
            tenant_id: The tenant that owns the run.
            run_id: The run to lease.
            length: The number of entries that the caller has loaded.
            lease_seconds: How long the lease remains valid after each renewal.
            interrupt: Called on another thread with the reason "cancel" or "lost".
            as_last_turn: Require that the run's conversation, if it has one, still ends with it.

        Returns:
            The lease, which is renewed until it is released.

        Raises:
            RunNotFoundError: The tenant has no such run.
            RunBusyError: The run is leased, or no longer has exactly `length` entries.
        """
        state = LeaseState(encode_tenant(tenant_id), run_id, lease_seconds, interrupt)
        unreleased_token = self._renewer.unreleased_tokens.get(state.run_key)

        def claim_run(db: Connection) -> RunSummary:
            # A cancellation request applies until the run ends, and not to its continuation.
            # `state.token` matches if this transaction is retried after it has committed.
            if db.execute(
                "UPDATE foveate_runs SET token = ?, expires_at = ?, cancel ="
                " CASE WHEN status = 'running' OR status LIKE ? THEN cancel ELSE 0 END"
                " WHERE tenant = ? AND run_id = ?"
                " AND length = ? AND (expires_at < ? OR token IN (?, ?)) RETURNING 1",
                *(state.token, db.now + lease_seconds, "waiting%", *state.run_key),
                *(length, db.now, unreleased_token, state.token),
            ):
                if as_last_turn and is_superseded(db, *state.run_key):
                    raise RunBusyError("Another caller has started a later turn.", run_id=run_id)
                return select_summary(db, state.run_key, length)
            query = "SELECT expires_at FROM foveate_runs WHERE tenant = ? AND run_id = ?"
            if not (rows := db.execute(query, *state.run_key)):
                raise make_run_not_found_error(run_id)
            message = "Another caller is executing this run."
            if retry_after := max(0.0, rows[0][0] - db.now):
                message += f" If it has crashed, its lease expires in {retry_after + 0.5:.0f} s."
            raise RunBusyError(message, run_id=run_id, retry_after=retry_after)

        summary = await self._database.write(claim_run, shield=True)
        self._renewer.unreleased_tokens.pop(state.run_key, None)
        self._renewer.start_renewing(state)
        return self._make_lease(state, summary)

    async def has_dependent_runs(self, tenant_id: str | None, run_id: str) -> bool:
        """Return whether a later run replays `run_id`, or has replaced it in a conversation."""

        def find_dependent(db: Connection) -> bool:
            tenant = encode_tenant(tenant_id)
            if is_superseded(db, tenant, run_id):
                return True
            derived_ids = find_derived_runs(db, tenant, [run_id])
            sources = (select_sources(db, tenant, derived_id) for derived_id in derived_ids)
            return any(source and run_id in source.runs for source in sources)

        return await self._database.read(find_dependent)

    async def find_last_turn(self, tenant_id: str | None, conversation_id: str) -> LastTurn | None:
        """Return a conversation's last run, or None if the conversation does not exist."""
        validate_id("conversation_id", conversation_id)
        key = encode_tenant(tenant_id), conversation_id
        return await self._database.read(lambda db: select_last_turn(db, *key))

    async def find_settings(self, tenant_id: str | None, run_id: str) -> RunSettings | None:
        """Return the prompt and model that a run began with, if it can be continued."""
        query = "SELECT settings FROM foveate_settings WHERE tenant = ? AND run_id = ?"
        tenant = encode_tenant(tenant_id)
        rows = await self._database.read(lambda db: db.execute(query, tenant, run_id))
        return msgspec.json.decode(rows[0][0], type=RunSettings) if rows else None

    async def read_version(self, tenant_id: str | None, run_id: str) -> RunVersion:
        """Return a run's version. A run that does not exist has no entries."""
        query = (
            "SELECT coalesce(length, 0), coalesce(updated_at, 0), purges FROM foveate_store"
            " LEFT JOIN foveate_runs ON tenant = ? AND run_id = ?"
        )
        key = encode_tenant(tenant_id), sanitize_column_text(run_id)
        [row] = await self._database.read(lambda db: db.execute(query, *key))
        return RunVersion(*row)

    async def load_chain(self, tenant_id: str | None, run_id: str) -> tuple[str, ...]:
        """Return the ids of the runs that `run_id` replays."""
        key = encode_tenant(tenant_id), sanitize_column_text(run_id)
        return await self._database.read(lambda db: select_chain(db, *key))

    async def require_deleted(self, tenant_id: str | None, run_ids: Sequence[str]) -> None:
        """Raise `RunNotFoundError` unless each of the missing `run_ids` was erased on request."""
        query = "SELECT run_id FROM foveate_deleted_runs WHERE tenant = ? AND run_id IN (...)"
        tenant, stored_ids = encode_tenant(tenant_id), list(map(sanitize_column_text, run_ids))
        rows = await self._database.read(
            lambda db: db.execute_in_batches(query, (tenant,), stored_ids)
        )
        for run_id in set(run_ids).difference(run_id for (run_id,) in rows):
            raise make_run_not_found_error(run_id)

    async def request_cancel(self, tenant_id: str | None, run_id: str) -> None:
        """Set the run's cancellation flag, which its owner reads at each commit and poll."""
        statement = (
            "UPDATE foveate_runs SET cancel = 1 WHERE tenant = ? AND run_id = ? AND cancel = 0"
        )
        await self._database.write(
            lambda db: db.execute(statement, encode_tenant(tenant_id), run_id)
        )

    async def load_entries(
        self, tenant_id: str | None, run_ids: Sequence[str], *, expand_runs: bool = True
    ) -> dict[str, list[Entry]]:
        """Return the entries of each run in `run_ids`, omitting the runs that do not exist.

        Without `expand_runs`, which costs a query for each run, `RunStarted.runs` is incomplete.
        """

        def select_entries(db: Connection) -> dict[str, list[Entry]]:
            entries_by_run: dict[str, list[Entry]] = {}
            for run_id, entry in db.execute_in_batches(
                "SELECT run_id, entry FROM foveate_entries WHERE tenant = ? AND run_id IN (...)"
                " ORDER BY run_id, seq",
                (encode_tenant(tenant_id),),
                [sanitize_column_text(run_id) for run_id in run_ids],
            ):
                entries_by_run.setdefault(run_id, []).append(decode_entry(entry))
            for run_id, entries in entries_by_run.items() if expand_runs else ():
                entries[0] = expand_entry(db, encode_tenant(tenant_id), run_id, entries[0])
            return entries_by_run

        return await self._database.read(select_entries)

    def _make_lease(self, state: LeaseState, summary: RunSummary) -> Lease:
        return Lease(
            state, self._database, self._blob_writer, self._deletion_queue, self._renewer, summary
        )


def make_run_not_found_error(run_id: str) -> RunNotFoundError:
    """Build the error for a `run_id` that does not exist in the caller's tenant."""
    return RunNotFoundError(f"There is no run {run_id[:255]!r} for this tenant.")
