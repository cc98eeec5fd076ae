"""`RunStore`, which lists, reads and deletes runs with or without an agent."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Any, Self, Unpack

from foveate.core.entries import decode_entry
from foveate.core.errors import (
    BlobNotFoundError,
    ConversationNotFoundError,
    RunNotFoundError,
    SchemaOutOfDateError,
    StoreError,
)
from foveate.core.events import RunEvent
from foveate.core.messages import RunStatus
from foveate.store import conversations, lineage, schema
from foveate.store.blob_client import BlobClient
from foveate.store.blob_stores import BlobStore
from foveate.store.blob_writer import BlobWriter
from foveate.store.blobs import BlobInfo, Blobs, select_blob_info
from foveate.store.conversations import Conversation, ConversationInfo
from foveate.store.database import Database, Transaction, encode_tenant, sanitize_column_text
from foveate.store.deletion_queue import DeletionQueue
from foveate.store.drivers import Connection
from foveate.store.journal import Journal, make_run_not_found_error
from foveate.store.reclamation import SpaceReclaimer
from foveate.store.run_chains import expand_entry
from foveate.store.run_search import RunSearch
from foveate.store.runs import RunFilters, RunInfo, build_condition, delete_run, select_runs

_POLL_INTERVAL_SECONDS = 0.1
_HEALTH_TIMEOUT_SECONDS = 3
_EVENT_PAGE_SIZE = 500
_MAX_SQL_INTEGER = 2**31 - 1
_RESTART_GRACE_PERIOD = (
    "UPDATE foveate_roots SET used_at = ? WHERE tenant = ?"
    " AND root IN (SELECT root FROM foveate_refs WHERE tenant = ? AND run_id = ?)"
)


class RunStore:
    """The database of runs and attachments. It connects on first use, and again after `aclose`.

    Any method raises `StoreError` if the database or the blob store fails.

    Args:
        database_url: A `sqlite:///` or `postgresql://` URL. By default the store is in memory.
        blob_store: Where to store attachment bytes. By default they are stored in the database.

    Attributes:
        blobs: Reads, purges and garbage-collects attachments.
        journal: The interface through which an agent writes runs.
        search: The interface through which the viewer searches runs.

    Raises:
        ValueError: `database_url` is not a valid database URL.
    """

    def __init__(
        self, database_url: str | None = None, *, blob_store: BlobStore | None = None
    ) -> None:
        self._database = database = Database(database_url)
        self._blob_client = blob_client = BlobClient(database, blob_store)
        self._reclaimer = SpaceReclaimer(database)
        blob_writer = BlobWriter(database, blob_client)
        deletion_queue = DeletionQueue(database, blob_client)
        self.journal = Journal(database, blob_writer, deletion_queue)
        self.search = RunSearch(database)
        self.blobs = Blobs(database, blob_client, blob_writer, deletion_queue, self._reclaimer)

    @property
    def durable(self) -> bool:
        """Whether the runs persist after this process exits."""
        return self._database.kind != "memory"

    async def open(self) -> None:
        """Connect now instead of on first use.

        Raises:
            StoreError: The database cannot be opened.
            SchemaOutOfDateError: The schema version differs from that of this release.
        """
        await self._database.read(lambda db: None)

    async def check_health(self) -> None:
        """Check that the database and the blob store are usable.

        Raises:
            StoreError: Either one failed or did not respond within 3 seconds, the schema is not
                current, or the blob store is not this database's.
        """
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
                await self._database.check_connection()
                await self._blob_client.verify_binding()
        except SchemaOutOfDateError as error:
            raise StoreError(str(error)) from None
        except TimeoutError:
            raise StoreError(
                f"The store did not respond within {_HEALTH_TIMEOUT_SECONDS} s."
            ) from None

    async def aclose(self) -> None:
        """Close the database connections. An in-memory store retains its contents."""
        self._reclaimer.cancel_retries()
        await self._database.close()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def migrate(self) -> schema.SchemaStatus:
        """Create the tables or upgrade them, in one transaction.

        Returns:
            The schema status after the migration.

        Raises:
            SchemaOutOfDateError: A newer release has already migrated the database.
        """
        return await self._database.run_schema_transaction(schema.migrate, write=True)

    async def schema_status(self) -> schema.SchemaStatus:
        """Return the database's schema version and the version that this release requires."""
        return await self._database.run_schema_transaction(schema.get_status, write=False)

    async def bind_blob_store(self) -> None:
        """Make the configured blob store this database's, in place of one that is lost.

        Objects that remain in the previous blob store can no longer be read or erased.

        Raises:
            StoreError: No blob store is configured, or it cannot be written.
        """
        await self.open()
        await self._blob_client.bind_store(replace=True)

    async def vacuum_database(self) -> None:
        """Rebuild a SQLite file, so that it shrinks now and after every later erasure.

        Only a file that was created with schema version 1 needs it. It blocks all writers, and
        needs free space of up to twice the size of the data. On other databases it does nothing.
        """
        await self.open()
        await self._reclaimer.rebuild_file()

    async def list_runs(
        self, *, limit: int | None = 50, offset: int = 0, **filters: Unpack[RunFilters]
    ) -> list[RunInfo]:
        """List runs, newest first.

        Args:
            limit: The maximum number of runs to return, or None for all of them.
            offset: The number of matching runs to skip.
            **filters: `tenant_id`, `all_tenants`, `status`, `agent`, `parent_run_id`,
                `conversation_id`, `started_after`, `started_before`, `metadata`, `abandoned` and
                `queued`. See `RunFilters`.

        Returns:
            The runs that match every filter.

        Raises:
            TypeError: A filter name is unknown.
            ValueError: `status` or `tenant_id` is invalid.
        """

        def select_page(db: Connection) -> list[RunInfo]:
            condition, parameters = build_condition(filters, db.now)
            page = f"{condition} ORDER BY started_at DESC, run_id LIMIT ? OFFSET ?"
            return select_runs(db, page, *parameters, _clamp_count(limit), _clamp_count(offset))

        return await self._database.read(select_page)

    async def count_runs(self, **filters: Unpack[RunFilters]) -> int:
        """Count runs.

        Args:
            **filters: The same filters as for `list_runs`.

        Returns:
            The number of runs that match every filter.
        """

        def select_count(db: Connection) -> int:
            condition, parameters = build_condition(filters, db.now)
            query = f"SELECT count(*) FROM foveate_runs WHERE {condition}"
            return int(db.execute(query, *parameters)[0][0])

        return await self._database.read(select_count)

    async def get_run(self, run_id: str, *, tenant_id: str | None = None) -> RunInfo:
        """Read the summary of one run.

        Args:
            run_id: The run's id.
            tenant_id: The tenant that owns the run.

        Returns:
            The run's summary.

        Raises:
            RunNotFoundError: The tenant has no such run.
        """
        return await self._database.read(lambda db: _select_run(db, tenant_id, run_id))

    async def list_conversations(
        self,
        *,
        tenant_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> list[ConversationInfo]:
        """List a tenant's conversations, with the most recently continued first.

        Args:
            tenant_id: The tenant that owns the conversations.
            metadata: Items that a conversation's metadata must contain.
            limit: The maximum number of conversations to return.
            offset: The number of matching conversations to skip.

        Returns:
            The summaries of the matching conversations.
        """
        condition, parameters = build_condition({"tenant_id": tenant_id, "metadata": metadata}, 0)
        page = f"{condition} ORDER BY updated_at DESC, conversation_id LIMIT ? OFFSET ?"
        parameters += [_clamp_count(limit), _clamp_count(offset)]
        return await self._database.read(
            lambda db: conversations.select_infos(db, page, *parameters)
        )

    async def get_conversation(
        self, conversation_id: str, *, last_run_id: str | None = None, tenant_id: str | None = None
    ) -> Conversation:
        """Read a conversation's messages, usage and cost.

        Args:
            conversation_id: The conversation's id.
            last_run_id: Read the branch that ends at this run instead of the current branch.
            tenant_id: The tenant that owns the conversation.

        Returns:
            The conversation.

        Raises:
            ConversationNotFoundError: The tenant has no such conversation.
            RunNotFoundError: `last_run_id` is not one of its runs.
        """
        key = encode_tenant(tenant_id), conversation_id, last_run_id
        return await self._database.read(lambda db: conversations.select_conversation(db, *key))

    async def read_events(
        self, run_id: str, *, after: int = 0, limit: int | None = None, tenant_id: str | None = None
    ) -> list[RunEvent]:
        """Read a run's stored events.

        Args:
            run_id: The run's id.
            after: Return only events with a greater `seq`. The first event has `seq` 1.
            limit: The maximum number of events. By default all are returned.
            tenant_id: The tenant that owns the run.

        Returns:
            The events, in order of `seq`.

        Raises:
            RunNotFoundError: The tenant has no such run.
        """
        select = partial(_select_events, tenant_id, run_id, after, limit)
        _, events = await self._database.read(select)
        return events

    async def follow_events(
        self, run_id: str, *, after: int = 0, tenant_id: str | None = None
    ) -> AsyncGenerator[RunEvent, None]:
        """Stream a run's stored events and then its new ones, until it pauses or ends.

        Args:
            run_id: The run's id.
            after: Yield only events with a greater `seq`.
            tenant_id: The tenant that owns the run.

        Yields:
            The events, in order of `seq`. If the run is abandoned, the stream ends with a
            `run_interrupted` event.

        Raises:
            RunNotFoundError: The tenant has no such run.
        """
        while True:
            run, events = await self._database.read(
                partial(_select_events, tenant_id, run_id, after, _EVENT_PAGE_SIZE)
            )
            for event in events:
                yield event
                after = event.seq or after
            if events and after < run.entries:
                continue
            if run.abandoned:
                yield RunEvent("run_interrupted", run_id, run.updated_at, tenant_id=tenant_id)
            if run.abandoned or run.status is not RunStatus.RUNNING:
                return
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def read_media(self, run_id: str, sha256: str, *, tenant_id: str | None = None) -> bytes:
        """Read an original that a run references, or a blob derived from such an original.

        Args:
            run_id: The run's id.
            sha256: The digest of the blob.
            tenant_id: The tenant that owns the run.

        Returns:
            The bytes, verified against `sha256`.

        Raises:
            RunNotFoundError: The tenant has no such run.
            BlobNotFoundError: The run does not reference the blob, or the blob was deleted.
            BlobIntegrityError: The stored bytes are corrupt.
        """
        info = await self.media_info(run_id, sha256, tenant_id=tenant_id)
        return await self.blobs.read_blob(tenant_id, info.original_sha256, info.sha256)

    async def media_info(
        self, run_id: str, sha256: str, *, tenant_id: str | None = None
    ) -> BlobInfo:
        """Describe an original that a run references, or a blob derived from such an original.

        Args:
            run_id: The run's id.
            sha256: The digest of the blob.
            tenant_id: The tenant that owns the run.

        Returns:
            The blob's media type, size and state.

        Raises:
            RunNotFoundError: The tenant has no such run.
            BlobNotFoundError: The run does not reference the blob, or the blob no longer exists.
        """
        tenant, sha256 = encode_tenant(tenant_id), sanitize_column_text(sha256)

        def select_info(db: Connection) -> BlobInfo:
            run = _select_run(db, tenant_id, run_id)
            source_rows = db.execute(
                "SELECT root FROM foveate_blobs WHERE tenant = ? AND sha256 = ? AND sha256 <> root",
                *(tenant, sha256),
            )
            for (original_sha256,) in db.execute_in_batches(
                "SELECT root FROM foveate_refs WHERE tenant = ? AND run_id = ? AND root IN (...)",
                (tenant, run.run_id),
                [sha256, *(source for (source,) in source_rows)],
            ):
                return select_blob_info(db, tenant, original_sha256, sha256)
            raise BlobNotFoundError("This run has no such attachment, or it has been deleted.")

        return await self._database.read(select_info)

    async def delete_run(self, run_id: str, *, tenant_id: str | None = None) -> None:
        """Erase a run and its sub-agents' runs, and the copies of its text in later runs.

        A conversation that lists the run in `runs` continues without it, with a notice.
        `Blobs.collect_garbage` later deletes the attachments that no other run references.

        Args:
            run_id: The run's id.
            tenant_id: The tenant that owns the run.

        Raises:
            RunNotFoundError: The tenant has no such run.
            StoreError: The erasure is incomplete or pending. Call this method again.
        """
        await self._delete_runs(tenant_id, lambda db: [_select_run(db, tenant_id, run_id).run_id])

    async def delete_conversation(
        self, conversation_id: str, *, tenant_id: str | None = None
    ) -> None:
        """Erase a conversation and the runs of all its branches, as `delete_run` does.

        Args:
            conversation_id: The conversation's id.
            tenant_id: The tenant that owns the conversation.

        Raises:
            ConversationNotFoundError: The tenant has no such conversation.
        """
        key = encode_tenant(tenant_id), conversation_id
        await self._delete_runs(tenant_id, lambda db: conversations.delete_row(db, *key))

    async def _delete_runs(self, tenant_id: str | None, select_ids: Transaction[list[str]]) -> None:
        tenant = encode_tenant(tenant_id)
        children_query = "SELECT run_id FROM foveate_runs WHERE tenant = ? AND parent_run_id = ?"

        has_selected = False

        def delete_run_tree(db: Connection) -> None:
            nonlocal has_selected
            lineage.lock_copies(db)
            run_ids, has_selected = select_ids(db), True
            derived_ids = lineage.find_derived_runs(db, tenant, run_ids)
            for current_id in run_ids:
                db.execute(_RESTART_GRACE_PERIOD, db.now, tenant, tenant, current_id)
                children = [child for (child,) in db.execute(children_query, tenant, current_id)]
                derived_ids |= lineage.find_derived_runs(db, tenant, children)
                delete_run(db, tenant, current_id)
                lineage.insert_tombstone(db, tenant, current_id)
                run_ids += children
            lineage.erase_copies(db, tenant, sorted(derived_ids))

        try:
            await self._reclaimer.write_deletion(delete_run_tree)
        except (RunNotFoundError, ConversationNotFoundError):
            if not has_selected:  # Otherwise an attempt committed without an acknowledgement.
                await self._reclaimer.complete_erasure()  # An earlier call may be pending.
                raise
        await self._reclaimer.complete_erasure()

    async def erase_tenant(self, tenant_id: str | None) -> bool:
        """Erase all of a tenant's runs and attachments.

        Args:
            tenant_id: The tenant to erase.

        Returns:
            Whether there was anything to erase.

        Raises:
            StoreError: The erasure is incomplete. Call this method again.
        """
        tenant, erased = encode_tenant(tenant_id), False

        def delete_run_batch(db: Connection) -> bool:
            nonlocal erased
            query = "SELECT run_id FROM foveate_runs WHERE tenant = ? ORDER BY run_id LIMIT 100"
            if not (rows := db.execute(query, tenant)):
                statement = "DELETE FROM foveate_deleted_runs WHERE tenant = ? RETURNING 1"
                erased |= bool(db.execute(statement, tenant))
                return False
            for (run_id,) in rows:
                delete_run(db, tenant, run_id)
            erased = True
            return True

        await self._blob_client.verify_binding()
        while await self._reclaimer.write_deletion(delete_run_batch):
            pass
        erased |= await self.blobs.erase_tenant(tenant)
        await self._reclaimer.complete_erasure()
        return erased


def _clamp_count(count: int | None) -> int:
    return _MAX_SQL_INTEGER if count is None else max(0, min(count, _MAX_SQL_INTEGER))


def _select_run(db: Connection, tenant_id: str | None, run_id: str) -> RunInfo:
    key = encode_tenant(tenant_id), sanitize_column_text(run_id)
    for run in select_runs(db, "tenant = ? AND run_id = ?", *key):
        return run
    raise make_run_not_found_error(run_id)


def _select_events(
    tenant_id: str | None, run_id: str, after: int, limit: int | None, db: Connection
) -> tuple[RunInfo, list[RunEvent]]:
    run = _select_run(db, tenant_id, run_id)
    rows = db.execute(
        "SELECT seq, at, entry FROM foveate_entries WHERE tenant = ? AND run_id = ? AND seq > ?"
        " ORDER BY seq LIMIT ?",
        *(encode_tenant(tenant_id), run.run_id, _clamp_count(after), _clamp_count(limit)),
    )
    expand = partial(expand_entry, db, encode_tenant(tenant_id), run.run_id)
    return run, [
        RunEvent.from_entry(expand(decode_entry(entry)), run_id, at, seq, tenant_id)
        for seq, at, entry in rows
    ]
