"""Which runs derive from which: the table `foveate_lineage`, and the erasure of copied text.

A run derives from the runs that it replays or retries. An edge that a longer path implies is not
stored, so each turn of a conversation adds one row however many runs it replays.
"""

from collections.abc import Sequence

import msgspec

from foveate.core.entries import Entry, HistorySummarised, MessagesEdited, encode_entry
from foveate.store.drivers import Connection
from foveate.store.run_chains import select_chain

# These entries can contain the text of earlier runs. Each is mapped to its erased form.
COPYING_ENTRIES: dict[type, Entry] = {
    HistorySummarised: HistorySummarised("", 0, "", ""),
    MessagesEdited: MessagesEdited(),
}
_INSERT_EDGE = "INSERT INTO foveate_lineage VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


class RunSources(msgspec.Struct):
    """The fields of `RunStarted` that name other runs. Decoding it skips the messages."""

    runs: tuple[str, ...] = ()
    retry_of: str | None = None

    @property
    def run_ids(self) -> tuple[str, ...]:
        return (*self.runs, self.retry_of) if self.retry_of else self.runs


def select_sources(db: Connection, tenant: str, run_id: str) -> RunSources | None:
    """Return the runs that `run_id` derives from directly, or None if it does not exist."""
    query = "SELECT entry FROM foveate_entries WHERE tenant = ? AND run_id = ? AND seq = 1"
    for (entry,) in db.execute(query, tenant, run_id):
        try:
            return msgspec.json.decode(entry, type=RunSources)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return RunSources()  # A corrupt run must not prevent a migration or an erasure.
    return None


def link_run(db: Connection, tenant: str, run_id: str, source_ids: Sequence[str]) -> None:
    """Make `run_id` reachable from each existing run in `source_ids`."""
    reachable: set[str] = set()
    # The lock makes a concurrent `unlink_run` wait for the new edge.
    lock = "SELECT 1 FROM foveate_runs WHERE tenant = ? AND run_id = ?"
    lock += db.format_row_lock("KEY SHARE")
    for source_id in reversed(source_ids):
        if source_id not in reachable and db.execute(lock, tenant, source_id):
            db.execute(_INSERT_EDGE, tenant, source_id, run_id)
            if len(source_ids) > 1:
                reachable.update((select_sources(db, tenant, source_id) or RunSources()).run_ids)


def unlink_run(db: Connection, tenant: str, run_id: str) -> None:
    """Remove the edges of a deleted run, and connect its sources to the runs derived from it."""
    delete = "DELETE FROM foveate_lineage WHERE tenant = ? AND {} = ? RETURNING {}"
    sources = db.execute(delete.format("run_id", "source_id"), tenant, run_id)
    derived = db.execute(delete.format("source_id", "run_id"), tenant, run_id)
    db.execute_many(_INSERT_EDGE, [(tenant, *s, *d) for s in sources for d in derived])


def find_derived_runs(db: Connection, tenant: str, run_ids: Sequence[str]) -> set[str]:
    """Return the runs that derive from any of `run_ids`, directly or through other runs."""
    query = "SELECT run_id FROM foveate_lineage WHERE tenant = ? AND source_id IN (...)"
    derived: set[str] = set()
    while run_ids:
        rows = db.execute_in_batches(query, (tenant,), run_ids)
        run_ids = list({run_id for (run_id,) in rows} - derived)
        derived.update(run_ids)
    return derived


def lock_copies(db: Connection) -> None:
    """Serialise the transactions that delete a run with those that append a copy of its text."""
    db.execute("SELECT 1 FROM foveate_store" + db.format_row_lock("UPDATE"))


def has_deleted_source(db: Connection, tenant: str, run_id: str) -> bool:
    """Return whether a run that `run_id` loaded was deleted, even if its id was then reused."""
    stored_sources = select_sources(db, tenant, run_id) or RunSources()
    return bool(
        db.execute_in_batches(
            "SELECT 1 FROM foveate_deleted_runs LEFT JOIN foveate_runs r USING (tenant, run_id)"
            " WHERE tenant = ? AND (r.started_at IS NULL OR r.started_at >"
            "  (SELECT started_at FROM foveate_runs WHERE tenant = ? AND run_id = ?))"
            " AND run_id IN (...)",
            (tenant, tenant, run_id),
            [*select_chain(db, tenant, run_id), *stored_sources.run_ids],
        )
    )


def erase_copies(db: Connection, tenant: str, run_ids: Sequence[str], first_seq: int = 1) -> None:
    """Replace each summary and hook edit with an empty one, so that `seq` remains contiguous."""
    for entry in COPYING_ENTRIES.values():
        prefix, erased = f'{{"type":"{entry.type}"'.encode(), encode_entry(entry)
        db.execute_in_batches(
            "UPDATE foveate_entries SET entry = ? WHERE tenant = ? AND seq >= ?"
            f" AND substr(entry, 1, {len(prefix)}) = ? AND entry <> ? AND run_id IN (...)",
            (erased, tenant, first_seq, prefix, erased),
            run_ids,
        )


def insert_tombstone(db: Connection, tenant: str, run_id: str) -> None:
    """Record that `run_id` existed. The row contains nothing but the id."""
    statement = "INSERT INTO foveate_deleted_runs VALUES (?, ?) ON CONFLICT DO NOTHING"
    db.execute(statement, tenant, run_id)


def build_lineage(db: Connection) -> None:
    """Link the runs of a version 1 store, and complete its earlier deletions."""
    run_keys = set(db.execute("SELECT tenant, run_id FROM foveate_runs"))
    affected_ids: dict[str, list[str]] = {}
    for tenant, run_id in sorted(run_keys):
        source_ids = (select_sources(db, tenant, run_id) or RunSources()).run_ids
        link_run(db, tenant, run_id, source_ids)
        if deleted_ids := [source for source in source_ids if (tenant, source) not in run_keys]:
            affected_ids.setdefault(tenant, []).append(run_id)
            for deleted_id in deleted_ids:
                insert_tombstone(db, tenant, deleted_id)
    for tenant, run_ids in affected_ids.items():
        erase_copies(db, tenant, sorted(find_derived_runs(db, tenant, run_ids).union(run_ids)))
