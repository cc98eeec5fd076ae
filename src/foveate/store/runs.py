"""The SQL that filters, selects and deletes run rows."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

import msgspec
from msgspec import Struct

from foveate.core.messages import RunStatus
from foveate.core.sanitize import replace_surrogates_in_json
from foveate.store.conversations import remove_turn
from foveate.store.database import encode_tenant, sanitize_column_text
from foveate.store.drivers import Connection
from foveate.store.lineage import unlink_run
from foveate.store.run_chains import detach_run

_IS_ABANDONED = "status = 'running' AND parent_run_id IS NULL AND expires_at < ?"


class RunInfo(Struct, frozen=True):
    """The summary of a stored run.

    Attributes:
        run_id: The run's id, which is unique within its tenant.
        tenant_id: The tenant that owns the run.
        agent: The name of the agent that started the run.
        model: The model that the run started with.
        status: The run's current status.
        parent_run_id: For a sub-agent's run, the id of the run that called it.
        started_at: The Unix time at which the run was created.
        updated_at: The Unix time of the latest commit.
        entries: The number of journal entries.
        metadata: The metadata that the run was started with.
        abandoned: Whether the status is `running` but no process has a valid lease, so that the
            run needs a call to `resume`.
        queued: Whether `Agent.create_run` stored the run for a worker to execute.
        conversation_id: The conversation of which the run is a turn.
    """

    run_id: str
    tenant_id: str | None
    agent: str
    model: str
    status: RunStatus
    parent_run_id: str | None
    started_at: float
    updated_at: float
    entries: int
    metadata: dict[str, Any]
    abandoned: bool
    queued: bool = False
    conversation_id: str | None = None


class RunFilters(TypedDict, total=False):
    """The filters of `RunStore.list_runs` and `count_runs`. A run must match all of them.

    Attributes:
        tenant_id: The tenant to search. None, the default, is a tenant of its own.
        all_tenants: Search every tenant instead of `tenant_id`.
        status: The run's status.
        agent: The name of the run's agent.
        parent_run_id: Select the sub-agent runs of this run.
        conversation_id: Select this conversation's turns, including the replaced ones.
        started_after: An exclusive lower bound on `started_at`.
        started_before: An exclusive upper bound on `started_at`.
        metadata: Items that the run's metadata must contain.
        abandoned: Select the runs that need `resume`. Sub-agent runs are excluded, because
            resuming the parent also resumes them.
        queued: True selects only the runs that were queued for a worker, and False excludes them.
    """

    tenant_id: str | None
    all_tenants: bool
    status: RunStatus | str | None
    agent: str | None
    parent_run_id: str | None
    conversation_id: str | None
    started_after: datetime | float | None
    started_before: datetime | float | None
    metadata: Mapping[str, Any] | None
    abandoned: bool
    queued: bool | None


def build_condition(filters: RunFilters, now: float) -> tuple[str, list[object]]:
    """Translate `filters` into an SQL condition and its parameters."""
    if unknown := filters.keys() - RunFilters.__annotations__.keys():
        raise TypeError(
            f"Unknown filter: {', '.join(sorted(unknown))}. "
            f"The filters are {', '.join(RunFilters.__annotations__)}."
        )
    tenant = None if filters.get("all_tenants") else encode_tenant(filters.get("tenant_id"))
    status, queued = filters.get("status"), filters.get("queued")
    metadata = replace_surrogates_in_json(dict(filters.get("metadata") or {}))
    clauses: list[tuple[str, object]] = [
        ("tenant = ?", tenant),
        ("status = ?", status and RunStatus(status).value),
        ("agent = ?", filters.get("agent")),
        ("parent_run_id = ?", filters.get("parent_run_id")),
        ("conversation_id = ?", filters.get("conversation_id")),
        ("started_at > ?", filters.get("started_after")),
        ("started_at < ?", filters.get("started_before")),
        ("queued = ?", None if queued is None else int(queued)),
        (_IS_ABANDONED, now if filters.get("abandoned") else None),
        *(("tags LIKE ?", f"%{digest}%") for digest in hash_metadata_items(metadata)),
    ]
    clauses = [(clause, value) for clause, value in clauses if value is not None]
    condition = " AND ".join(clause for clause, _ in clauses) or "TRUE"
    return condition, [_encode_parameter(value) for _, value in clauses]


def hash_metadata_items(metadata: Mapping[str, Any]) -> list[str]:
    """Return a digest of each item, so that one `LIKE` clause filters on both databases."""
    items = (msgspec.json.encode(item, order="sorted") for item in metadata.items())
    return [hashlib.sha256(item).hexdigest()[:20] for item in items]


def select_runs(db: Connection, condition: str, *parameters: object) -> list[RunInfo]:
    """Return the runs that match the SQL `condition`."""
    rows = db.execute(
        "SELECT run_id, nullif(tenant, ''), agent, model, status, parent_run_id, started_at,"
        " updated_at, length, metadata, expires_at, queued, conversation_id"
        f" FROM foveate_runs WHERE {condition}",
        *parameters,
    )
    runs = []
    for *columns, metadata, expires_at, queued, conversation_id in rows:
        fields = dict(zip(RunInfo.__struct_fields__, columns, strict=False))
        fields["metadata"] = msgspec.json.decode(metadata)
        fields["abandoned"] = fields["status"] == "running" and expires_at < db.now
        fields["queued"], fields["conversation_id"] = bool(queued), conversation_id
        runs.append(msgspec.convert(fields, RunInfo))
    return runs


def delete_run(db: Connection, tenant: str, run_id: str) -> None:
    """Delete one run's row, entries, summary, attachment references and lineage."""
    remove_turn(db, tenant, run_id)
    detach_run(db, tenant, run_id)
    # The counter invalidates the cached state of the later runs, in every process.
    db.execute(
        "UPDATE foveate_store SET purges = purges + 1"
        " WHERE EXISTS (SELECT 1 FROM foveate_lineage WHERE tenant = ? AND source_id = ?)",
        *(tenant, run_id),
    )
    for table in ("runs", "entries", "refs", "settings", "summaries"):
        db.execute(f"DELETE FROM foveate_{table} WHERE tenant = ? AND run_id = ?", tenant, run_id)
    unlink_run(db, tenant, run_id)


def _encode_parameter(value: object) -> object:
    if isinstance(value, datetime):
        return value.timestamp()
    return sanitize_column_text(value) if isinstance(value, str) else value
