"""Stores a run's `runs` list in constant space when it extends the list of an earlier run.

If the column `previous_run_id` is set, the stored list starts with that run, and the runs that it
replays are implied. Readers always receive the complete list.
"""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from foveate.core.entries import Entry, RunStarted, decode_entry, encode_entry
from foveate.core.errors import StoreError
from foveate.store.drivers import Connection

# The subqueries force primary key lookups, whatever the planner's statistics are.
_SELECT_CHAIN = """
WITH RECURSIVE chain (run_id, depth) AS (
    SELECT CAST(? AS TEXT), 0
    UNION ALL
    SELECT (SELECT previous_run_id FROM foveate_runs WHERE tenant = ? AND run_id = chain.run_id),
        depth + 1
    FROM chain WHERE run_id IS NOT NULL)
SELECT (SELECT entry FROM foveate_entries WHERE tenant = ? AND run_id = chain.run_id AND seq = 1)
FROM chain ORDER BY depth DESC"""
_WHERE_FIRST_ENTRY = "WHERE tenant = ? AND run_id = ? AND seq = 1"


class _StoredRuns(msgspec.Struct):
    runs: tuple[str, ...] = ()


def select_chain(db: Connection, tenant: str, run_id: str) -> tuple[str, ...]:
    """Return the ids of the runs that `run_id` replays, including any that were deleted."""
    rows = db.execute(_SELECT_CHAIN, run_id, tenant, tenant)
    return tuple(id for (entry,) in rows if entry for id in _decode_runs(entry))


def expand_entry(db: Connection, tenant: str, run_id: str, entry: Entry) -> Entry:
    """Return a `RunStarted` with its complete `runs`, and any other entry unchanged."""
    if isinstance(entry, RunStarted) and entry.runs:
        return replace(entry, runs=select_chain(db, tenant, run_id))
    return entry


def shorten_entries(entries: Sequence[Entry]) -> list[Entry]:
    """Return `entries` as they are stored for a run that has a `previous_run_id`."""
    return [replace(e, runs=e.runs[-1:]) if isinstance(e, RunStarted) else e for e in entries]


def detach_run(db: Connection, tenant: str, run_id: str) -> None:
    """Before `run_id` is deleted, copy its stored list into each run that extends it."""
    where = "WHERE tenant = ? AND run_id = ?"
    lock = db.format_row_lock("UPDATE")
    rows = db.execute(f"SELECT previous_run_id FROM foveate_runs {where}{lock}", tenant, run_id)
    select_entry = f"SELECT entry FROM foveate_entries {_WHERE_FIRST_ENTRY}"
    for (next_id,) in rows and db.execute(
        "UPDATE foveate_runs SET previous_run_id = ? WHERE tenant = ? AND previous_run_id = ?"
        " RETURNING run_id",
        *(rows[0][0], tenant, run_id),
    ):
        [(deleted,)], [(stored,)] = (db.execute(select_entry, tenant, i) for i in (run_id, next_id))
        try:
            started = decode_entry(stored)
        except StoreError:
            continue  # A corrupt run must not prevent an erasure.
        if isinstance(started, RunStarted):
            entry = encode_entry(replace(started, runs=(*_decode_runs(deleted), *started.runs)))
            update = f"UPDATE foveate_entries SET entry = ? {_WHERE_FIRST_ENTRY}"
            db.execute(update, entry, tenant, next_id)


def _decode_runs(entry: bytes) -> tuple[str, ...]:
    try:
        return msgspec.json.decode(entry, type=_StoredRuns).runs
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ()
