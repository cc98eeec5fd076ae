"""Writes `foveate_summaries`: each run's searchable text, group and totals.

The table is derived from the journals. A run's row is written whenever its status changes, and a
reader adds the entries that follow `entry_count`, so no step has to update it.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import msgspec
from msgspec.structs import replace

from foveate.core import entries as e
from foveate.core.errors import StoreError
from foveate.core.failures import FailureFinder
from foveate.core.messages import ANSWERED_STATUSES, Message, RunStatus
from foveate.core.usage import UsageRecord
from foveate.store.drivers import Connection, Row

CONVERSATION_PREFIX = "conversation:"
"""The start of a conversation's `group_id`. Any other group is named after its first run."""
MAX_SEARCHED_LENGTH = 2000
"""The number of characters of the input, and of the answer, that a search reads."""
_PREVIEW_LENGTH = 200
_WHERE_KEY = "WHERE tenant = ? AND run_id = ?"
_INSERT_ROW = f"""
INSERT INTO foveate_summaries
SELECT tenant, run_id, ?, status, started_at, updated_at, tags, ?, ?, ?, ?, ?, ?
FROM foveate_runs {_WHERE_KEY}"""
_UPDATE_ROW = (
    "UPDATE foveate_summaries SET status = ?, updated_at = ?, answer_text = ?, entry_count = ?,"
    f" summary = ? {_WHERE_KEY}"
)


class RunSummary(msgspec.Struct):
    """A fold over a run's entries. It is stored as JSON, so its field names must not change.

    Attributes:
        input: The start of the input's text.
        answer: The start of the answer, or of the error if the run ended without an answer.
        reply: The searched part of the latest reply, until the run ends.
        step_count: The number of model replies.
        failure_count: The number of failures that `FailureFinder` found.
        has_request_error: The state of that `FailureFinder`.
        usage_records: The usage of every request, including those of sub-agents.
    """

    input: str = ""
    answer: str = ""
    reply: str = ""
    step_count: int = 0
    failure_count: int = 0
    has_request_error: bool = False
    usage_records: list[UsageRecord] = []

    def add_entries(self, entries: Iterable[e.Entry]) -> Self:
        """Return the summary after `entries`. This one is unchanged, in case the commit fails."""
        result = replace(self, usage_records=list(self.usage_records))
        finder = FailureFinder(self.has_request_error)
        for entry in entries:
            result.failure_count += len(finder.find_failures(entry))
            match entry:
                case e.ModelReplied():
                    result.step_count += 1
                    result.reply = entry.message.text[:MAX_SEARCHED_LENGTH]
                    result.usage_records.append(entry.usage_record)
                case e.UsageRecorded():
                    result.usage_records.append(entry.usage_record)
                case e.RunStarted():
                    result.input = entry.input.text.lstrip()[:_PREVIEW_LENGTH]
                case e.RunResumed():
                    result.answer = ""
                case e.RunEnded():
                    answer = result.reply if entry.status in ANSWERED_STATUSES else entry.partial
                    result.answer = (answer or entry.error or "")[:MAX_SEARCHED_LENGTH]
                    result.reply = ""
        result.has_request_error = finder.has_request_error
        return result


_decode_summary = msgspec.json.Decoder(RunSummary).decode


def normalize_text(text: str) -> str:
    """Fold case and whitespace, and replace NUL, which Postgres rejects."""
    return " ".join(text.casefold().split()).replace("\0", "\ufffd")


def insert_summary(
    db: Connection,
    run_key: tuple[str, str],
    started: e.RunStarted,
    summary: RunSummary,
    entry_count: int,
) -> None:
    """Insert the row of a run that is in `foveate_runs` and has `entry_count` entries."""
    tenant, run_id = run_key
    # A run joins the group of the source run if that group's id matches the pattern.
    source_id, pattern, group_id = None, "%", f"run:{run_id}"
    if started.parent_run_id is not None:
        source_id = started.parent_run_id
    elif started.conversation_id is not None:
        group_id = CONVERSATION_PREFIX + started.conversation_id
    elif started.runs:
        # Replaying a conversation's turn does not make a run a turn of that conversation.
        source_id, pattern = started.runs[-1].replace("\0", "\ufffd"), "run:%"
    if source_id is not None:
        query = f"SELECT group_id FROM foveate_summaries {_WHERE_KEY} AND group_id LIKE ?"
        [(group_id,)] = db.execute(query, tenant, source_id, pattern) or [(group_id,)]
    texts = run_id, started.conversation_id or "", started.input.text[:MAX_SEARCHED_LENGTH]
    db.execute(
        _INSERT_ROW,
        group_id,
        *(normalize_text(started.agent), normalize_text(started.model)),
        "\n".join(map(normalize_text, texts)),  # No normalised query contains the separator.
        *_encode_columns(summary, entry_count),
        *run_key,
    )


def update_summary(
    db: Connection,
    run_key: tuple[str, str],
    status: RunStatus,
    summary: RunSummary,
    entry_count: int,
) -> None:
    """Store the status and the summary of a run that has `entry_count` entries."""
    db.execute(_UPDATE_ROW, status.value, db.now, *_encode_columns(summary, entry_count), *run_key)


def complete_summary(
    db: Connection, run_key: Row, stored: bytes, summarised_count: int, entry_count: int
) -> RunSummary:
    """Decode a summary of `summarised_count` entries, and add any later ones."""
    summary = _decode_summary(stored)
    if summarised_count < entry_count:
        return summary.add_entries(_select_entries(db, run_key, summarised_count))
    return summary


def select_summary(db: Connection, run_key: tuple[str, str], entry_count: int) -> RunSummary:
    """Return the current summary of a run that has `entry_count` entries."""
    query = f"SELECT summary, entry_count FROM foveate_summaries {_WHERE_KEY}"
    for stored, summarised_count in db.execute(query, *run_key):
        return complete_summary(db, run_key, stored, summarised_count, entry_count)
    return RunSummary()


def build_summaries(db: Connection) -> None:
    """Fill the empty table from the journals, oldest run first so that its group exists."""
    for tenant, run_id, agent, model, entry_count in db.execute(
        "SELECT tenant, run_id, agent, model, length FROM foveate_runs"
        " ORDER BY started_at, parent_run_id IS NOT NULL"
    ):
        entries = _select_entries(db, (tenant, run_id), 0)
        started = next(
            (entry for entry in entries if isinstance(entry, e.RunStarted)),
            e.RunStarted(agent, model, Message("user", ())),
        )
        summary = RunSummary().add_entries(entries)
        insert_summary(db, (tenant, run_id), started, summary, entry_count)


def _encode_columns(summary: RunSummary, entry_count: int) -> tuple[str, int, bytes]:
    """Return the values of `answer_text`, `entry_count` and `summary`."""
    stored = replace(summary, answer=summary.answer.lstrip()[:_PREVIEW_LENGTH])
    return normalize_text(summary.answer), entry_count, msgspec.json.encode(stored)


def _select_entries(db: Connection, run_key: Row, after_seq: int) -> list[e.Entry]:
    query = f"SELECT entry FROM foveate_entries {_WHERE_KEY} AND seq > ? ORDER BY seq"
    entries = []
    for (stored,) in db.execute(query, *run_key, after_seq):
        with suppress(StoreError):  # A corrupt run must not prevent a migration or a listing.
            entries.append(e.decode_entry(stored))
    return entries
