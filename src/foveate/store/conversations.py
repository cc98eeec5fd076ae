"""Conversations: named sequences of runs, and the SQL that appends, selects and deletes them.

A conversation's row names its last run. The current branch is that run and the runs it replays.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from foveate.core.entries import RunStarted, decode_entry
from foveate.core.errors import ConversationNotFoundError, RunBusyError, RunNotFoundError
from foveate.core.messages import Message, RunStatus, ToolCall
from foveate.core.state import ConversationState
from foveate.core.usage import Usage, UsageRecord
from foveate.observe.cost import calculate_total_cost, sum_usage
from foveate.store.database import sanitize_column_text
from foveate.store.drivers import Connection
from foveate.store.run_chains import select_chain

_WHERE_KEY = "WHERE tenant = ? AND conversation_id = ?"


@dataclass(frozen=True, kw_only=True)
class ConversationInfo:
    """The summary of a stored conversation.

    Attributes:
        conversation_id: The conversation's id, which is unique within its tenant.
        tenant_id: The tenant that owns the conversation.
        last_run_id: The last turn of the current branch.
        started_at: The Unix time at which the first turn started.
        updated_at: The Unix time at which the latest turn started.
        metadata: The metadata of the turn that created the conversation.
    """

    conversation_id: str
    tenant_id: str | None
    last_run_id: str
    started_at: float
    updated_at: float
    metadata: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ConversationTurn:
    """One run of a conversation.

    Attributes:
        run_id: The run's id.
        status: The run's status.
        messages: The run's input and every later message.
        pending: The calls that a paused run is waiting for.
        metadata: The run's metadata.
    """

    run_id: str
    status: RunStatus
    messages: list[Message]
    pending: list[ToolCall]
    metadata: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Conversation(ConversationInfo):
    """A `ConversationInfo` with the contents of one branch.

    Attributes:
        turns: The branch's runs, oldest first.
        messages: The branch's messages, oldest first.
        usage_records: The usage of every request, including those of replaced turns.
    """

    turns: list[ConversationTurn] = field(repr=False)
    messages: list[Message] = field(repr=False)
    usage_records: list[UsageRecord] = field(repr=False)

    @cached_property
    def usage(self) -> Usage:
        """The total tokens of `usage_records`."""
        return sum_usage(self.usage_records)

    @cached_property
    def cost_usd(self) -> float | None:
        """The total cost of `usage_records`, or None if any request has no known price."""
        return calculate_total_cost(self.usage_records)

    def to_dict(self) -> dict[str, Any]:
        """Serialise the conversation.

        Returns:
            JSON-compatible data: the summary's fields, `turns`, `messages`, `usage` and `cost_usd`.
        """
        names = [*ConversationInfo.__annotations__, "messages", "cost_usd"]
        turns = [{"run_id": turn.run_id, "status": turn.status.value} for turn in self.turns]
        fields = {name: msgspec.to_builtins(getattr(self, name)) for name in names}
        return fields | {"turns": turns, "usage": msgspec.structs.asdict(self.usage)}


class LastTurn(NamedTuple):
    """A conversation's last run. A new turn is stored only if this is unchanged."""

    run_id: str
    status: RunStatus
    entry_count: int
    lease_expires_at: float


def select_last_turn(
    db: Connection, tenant: str, conversation_id: str, *, lock: bool = False
) -> LastTurn | None:
    """Return None if the conversation does not exist."""
    lock_clause = db.format_row_lock("NO KEY UPDATE") if lock else ""
    query = f"SELECT last_run_id FROM foveate_conversations {_WHERE_KEY}{lock_clause}"
    for (run_id,) in db.execute(query, tenant, conversation_id):
        for status, length, expires_at in db.execute(
            "SELECT status, length, expires_at FROM foveate_runs WHERE tenant = ? AND run_id = ?"
            + lock_clause,
            *(tenant, run_id),
        ):
            return LastTurn(run_id, RunStatus(status), length, expires_at)
    return None


def append_turn(
    db: Connection,
    tenant: str,
    run_id: str,
    started: RunStarted,
    tags: str,
    expected: LastTurn | None,
) -> None:
    """Make `run_id` the last turn, or raise `RunBusyError` if that is no longer `expected`."""
    key = tenant, started.conversation_id or ""
    rows = []
    if expected is None:
        rows = db.execute(
            "INSERT INTO foveate_conversations VALUES (?, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT DO NOTHING RETURNING 1",
            *(*key, run_id, db.now, db.now, tags, msgspec.json.encode(started.metadata)),
        )
    elif select_last_turn(db, *key, lock=True) == expected:
        rows = db.execute(
            f"UPDATE foveate_conversations SET last_run_id = ?, updated_at = ? {_WHERE_KEY}"
            " RETURNING 1",
            *(run_id, db.now, *key),
        )
    if not rows:
        raise RunBusyError(
            f"Another caller changed the conversation {key[1]!r} first. "
            "Send the message again when that turn has ended."
        )


def is_superseded(db: Connection, tenant: str, run_id: str) -> bool:
    """Return whether `run_id` belongs to a conversation that ends with another run."""
    query = (
        "SELECT 1 FROM foveate_runs JOIN foveate_conversations USING (tenant, conversation_id)"
        " WHERE tenant = ? AND run_id = ? AND last_run_id <> run_id"
    )
    return bool(db.execute(query, tenant, run_id))


def remove_turn(db: Connection, tenant: str, run_id: str) -> None:
    """Before `run_id` is deleted, end its conversation at an earlier turn, or delete it."""
    for (conversation_id,) in db.execute(
        "SELECT conversation_id FROM foveate_conversations WHERE tenant = ? AND last_run_id = ?"
        " AND conversation_id ="
        " (SELECT conversation_id FROM foveate_runs WHERE tenant = ? AND run_id = ?)"
        + db.format_row_lock("UPDATE"),
        *(tenant, run_id, tenant, run_id),
    ):
        key = tenant, conversation_id
        if not (others := [id for id in select_run_ids(db, *key) if id != run_id]):
            db.execute(f"DELETE FROM foveate_conversations {_WHERE_KEY}", *key)
            continue
        existing = set(others)
        earlier = (id for id in reversed(select_chain(db, tenant, run_id)) if id in existing)
        statement = f"UPDATE foveate_conversations SET last_run_id = ? {_WHERE_KEY}"
        db.execute(statement, next(earlier, others[0]), *key)


def select_run_ids(db: Connection, tenant: str, conversation_id: str) -> list[str]:
    """Return the runs of every branch, newest first."""
    query = f"SELECT run_id FROM foveate_runs {_WHERE_KEY} ORDER BY started_at DESC"
    return [run_id for (run_id,) in db.execute(query, tenant, conversation_id)]


def select_infos(db: Connection, condition: str, *parameters: object) -> list[ConversationInfo]:
    """Return the conversations that match the SQL `condition`."""
    return [
        ConversationInfo(
            conversation_id=conversation_id,
            tenant_id=tenant or None,
            last_run_id=last_run_id,
            started_at=started_at,
            updated_at=updated_at,
            metadata=msgspec.json.decode(metadata),
        )
        for conversation_id, tenant, last_run_id, started_at, updated_at, metadata in db.execute(
            "SELECT conversation_id, tenant, last_run_id, started_at, updated_at, metadata"
            f" FROM foveate_conversations WHERE {condition}",
            *parameters,
        )
    ]


def select_info(db: Connection, tenant: str, conversation_id: str) -> ConversationInfo:
    """Return one conversation's summary, or raise `ConversationNotFoundError`."""
    key = tenant, sanitize_column_text(conversation_id)
    for info in select_infos(db, "tenant = ? AND conversation_id = ?", *key):
        return info
    raise ConversationNotFoundError(
        f"There is no conversation {conversation_id[:255]!r} for this tenant."
    )


def select_conversation(
    db: Connection, tenant: str, conversation_id: str, last_run_id: str | None
) -> Conversation:
    """Fold the branch that ends at `last_run_id`, or else the current branch."""
    info = select_info(db, tenant, conversation_id)
    own_ids = select_run_ids(db, tenant, info.conversation_id)
    if (last_run_id := last_run_id or info.last_run_id) not in own_ids:
        raise make_turn_not_found_error(conversation_id, last_run_id)
    branch = [*select_chain(db, tenant, last_run_id), last_run_id]
    journals: dict[str, list[bytes]] = {}
    for run_id, entry in db.execute_in_batches(
        "SELECT run_id, entry FROM foveate_entries WHERE tenant = ? AND run_id IN (...)"
        " ORDER BY run_id, seq",
        (tenant,),
        list({*branch, *own_ids}),
    ):
        journals.setdefault(run_id, []).append(entry)
    state, turns, usage_records = ConversationState(), [], []
    for run_id in filter(journals.__contains__, branch):
        for entry in journals.pop(run_id):
            state.apply(decode_entry(entry))
        run = state.run
        usage_records += run.usage_records
        turns.append(
            ConversationTurn(
                run_id=run_id,
                status=run.status,
                messages=run.messages,
                pending=[pending.call for pending in run.pending],
                metadata=run.started.metadata,
            )
        )
    for entries in journals.values():
        usage_records += ConversationState(map(decode_entry, entries)).run.usage_records
    fields: Mapping[str, Any] = vars(info)
    return Conversation(**fields, turns=turns, messages=state.messages, usage_records=usage_records)


def delete_row(db: Connection, tenant: str, conversation_id: str) -> list[str]:
    """Delete a conversation's row, and return its runs, newest first, for the caller to delete."""
    key = tenant, select_info(db, tenant, conversation_id).conversation_id
    db.execute(f"DELETE FROM foveate_conversations {_WHERE_KEY}", *key)
    return select_run_ids(db, *key)


def make_turn_not_found_error(conversation_id: str, run_id: str) -> RunNotFoundError:
    """Build the error for a `run_id` that belongs to no branch of the conversation."""
    return RunNotFoundError(f"The conversation {conversation_id!r} has no run {run_id[:255]!r}.")
