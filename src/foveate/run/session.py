"""One run's connection to the store: its state, its staged writes and its lease."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foveate.attachments.access import AccessControl
from foveate.attachments.blob_session import BlobSession
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.core.entries import Entry, RunResumed, RunStarted
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.state import ConversationState, RunState
from foveate.guardrails.redaction import Redactor
from foveate.request.builder import RequestBuilder, RequestSnapshot
from foveate.run.budget import BudgetTracker
from foveate.run.config import AgentCaches, AgentConfig
from foveate.run.control import TaskControl
from foveate.run.conversation_cache import CachedConversation
from foveate.run.event_dispatch import EventCallback, EventEmitter
from foveate.run.journal_writer import JournalWriter
from foveate.store.conversations import LastTurn
from foveate.store.journal import RunCreation, RunSettings, RunVersion, make_run_not_found_error


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class ParentRun:
    """The parts of an executing run that its sub-agents inherit or report to."""

    run_id: str
    tenant_id: str | None
    depth: int
    """1 for a top-level run."""
    config: AgentConfig
    caches: AgentCaches
    control: TaskControl
    state: ConversationState
    entries: EntryBuffer
    budget: BudgetTracker
    redactor: Redactor
    access: AccessControl
    parent: "ParentRun | None"

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of the top-level run."""
        return self.parent.metadata if self.parent else self.state.run.started.metadata


class RunSession:
    """Can load, acquire and end a run. It needs no provider or tools, unlike `RunContext`."""

    def __init__(
        self,
        config: AgentConfig,
        caches: AgentCaches,
        run_id: str,
        tenant_id: str | None,
        on_event: EventCallback,
        control: TaskControl,
        parent: ParentRun | None,
    ) -> None:
        self.config, self.caches, self.control, self.parent = config, caches, control, parent
        self.run_id, self.tenant_id = run_id, tenant_id
        self._journal, blobs = config.store.journal, config.store.blobs
        self.state = ConversationState()
        self.entries = EntryBuffer(self.state)
        self.emitter = EventEmitter(run_id, tenant_id, on_event)
        self.purge_tracker = PurgeTracker(blobs, tenant_id)
        self.blob_session = BlobSession(blobs, tenant_id, self.purge_tracker, caches.base64)
        self.writer = JournalWriter(
            journal=self._journal,
            run_id=run_id,
            tenant_id=tenant_id,
            entries=self.entries,
            blob_session=self.blob_session,
            emitter=self.emitter,
            lease_seconds=config.lease_seconds,
            interrupt=control.interrupt,
        )
        self.missing_run_ids: list[str] = []
        """The runs that were to be replayed and are not in the store."""
        self.last_turn: LastTurn | None = None
        """The conversation's last turn, as of the time when this new turn read it."""
        self.request_snapshot: RequestSnapshot | None = None
        """The turns that the previous run built, if `state` came from the cache."""
        self.builder: RequestBuilder | None = None
        self._loaded_entry_count = 0
        self._last_chain: tuple[str, ...] = ()
        """The last replayed run, preceded by the runs that it replays itself."""
        self._purge_count: int | None = None
        """The store's count before `state` was loaded. None if `state` cannot be cached."""

    @property
    def run(self) -> RunState:
        return self.state.run

    async def find_entries(self, run_id: str) -> list[Entry] | None:
        return (await self._journal.load_entries(self.tenant_id, [run_id])).get(run_id)

    async def read_entries(self, run_id: str) -> list[Entry]:
        if (entries := await self.find_entries(run_id)) is None:
            raise make_run_not_found_error(run_id)
        return entries

    async def replay_runs(self, run_ids: Sequence[str]) -> None:
        """Apply the entries of earlier runs to `state`."""
        if run_ids:
            await self.replay_through(run_ids[-1], tuple(run_ids))

    async def replay_through(
        self, last_run_id: str, run_ids: tuple[str, ...] | None = None
    ) -> tuple[str, ...]:
        """Replay `run_ids`, which by default are `last_run_id` and the runs that it replays."""
        version = await self._journal.read_version(self.tenant_id, last_run_id)
        self._purge_count = version.purge_count
        if cached := self._take_cached(last_run_id, version):
            self._last_chain = (*cached.state.run.started.runs, last_run_id)
            if run_ids in (None, self._last_chain):
                self._adopt_cached(cached)
                self._require_finished_for_caching()
                return self._last_chain
        else:
            earlier_ids = await self._journal.load_chain(self.tenant_id, last_run_id)
            self._last_chain = (*earlier_ids, last_run_id)
        run_ids = run_ids or self._last_chain
        journals = await self._journal.load_entries(self.tenant_id, run_ids, expand_runs=False)
        self.missing_run_ids = [run_id for run_id in run_ids if run_id not in journals]
        for run_id in filter(journals.__contains__, run_ids):
            for entry in journals[run_id]:
                self.state.apply(entry)
            self._require_finished_for_caching()
        return run_ids

    async def require_deleted_runs(self) -> None:
        """Raise `RunNotFoundError` if one of `missing_run_ids` never existed for this tenant."""
        if self.missing_run_ids:
            await self._journal.require_deleted(self.tenant_id, self.missing_run_ids)

    async def load_run(self, *, replay: bool = True) -> None:
        """Apply this run's stored entries to `state`, after those of the runs that it replays."""
        if replay and self.caches.conversations.get((self.tenant_id, self.run_id)):
            version = await self._journal.read_version(self.tenant_id, self.run_id)
            if cached := self._take_cached(self.run_id, version):
                self._adopt_cached(cached)
                self._loaded_entry_count, _, self._purge_count = version
                return
        entries = await self.read_entries(self.run_id)
        if replay and isinstance(entries[0], RunStarted):
            await self.replay_runs(entries[0].runs)
        for entry in entries:
            self.state.apply(entry)
        self._loaded_entry_count = len(entries)
        if self.missing_run_ids:
            self._purge_count = None

    async def create_run(self) -> bool:
        """Store a new run with the buffered entries. Return False if its id already exists."""
        runs, config = self.run.started.runs, self.config
        settings = RunSettings(config.prompt, config.provider_name)
        extends_chain = len(runs) > 1 and runs == self._last_chain
        return await self.writer.create_run(RunCreation(settings, extends_chain, self.last_turn))

    def update_caches(self) -> None:
        """Cache what the next command needs. `state` must not be used afterwards."""
        if not self.writer.has_acquired_lease:
            return
        key, ended = (self.tenant_id, self.run_id), self.run.ended
        if ended and not ended.resumable:
            self.caches.run_providers.pop(key)
        if self.writer.is_closed and not self.entries.entries and self._purge_count is not None:
            version = RunVersion(*self.writer.last_commit, self._purge_count)
            snapshot = self.builder.create_snapshot() if self.builder else None
            self.caches.conversations.put(key, CachedConversation(self.state, version, snapshot))

    def _take_cached(self, run_id: str, version: RunVersion) -> CachedConversation | None:
        cached = self.caches.conversations.pop((self.tenant_id, run_id))
        return cached if cached and cached.version == version else None

    def _adopt_cached(self, cached: CachedConversation) -> None:
        self.state = self.entries.state = cached.state
        self.request_snapshot = cached.request

    def _require_finished_for_caching(self) -> None:
        """An unfinished earlier run can change without changing the version of this one."""
        if not self.run.status.finished:
            self._purge_count = None

    async def acquire_lease(self, *, as_last_turn: bool = False) -> None:
        """Acquire the loaded run. Raise `RunBusyError` if it has an owner or has changed."""
        resumed = RunResumed(self.config.name, self.run.started.parent_run_id)
        await self.writer.acquire_lease(self._loaded_entry_count, resumed, as_last_turn)
        await self.writer.commit_or_halt()

    async def has_dependent_runs(self) -> bool:
        """Return whether a later turn replays this run."""
        return await self._journal.has_dependent_runs(self.tenant_id, self.run_id)

    async def request_cancel(self) -> None:
        """Ask the run's current owner to cancel it."""
        await self._journal.request_cancel(self.tenant_id, self.run_id)
