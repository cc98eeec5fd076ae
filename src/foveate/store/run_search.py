"""Searches the runs of every tenant, and groups the matches by conversation, chain and parent."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from msgspec import Struct

from foveate.core.messages import RunStatus
from foveate.core.sanitize import replace_surrogates, replace_surrogates_in_json
from foveate.store.database import Database, sanitize_column_text
from foveate.store.drivers import Connection, Row
from foveate.store.run_summaries import (
    CONVERSATION_PREFIX,
    RunSummary,
    complete_summary,
    normalize_text,
)
from foveate.store.runs import RunInfo, hash_metadata_items, select_runs

_RunKey = tuple[str, str]
_Condition = tuple[str, list[object]]
_RUNS_PER_GROUP = 3
_WHERE_GROUP = "WHERE tenant = ? AND group_id = ?"
# On Postgres a transaction can commit after one with a later timestamp, so the latest `updated_at`
# alone could miss a change. The steps of a running run change only its `length`.
_SELECT_VERSION = """
SELECT * FROM
    (SELECT count(*) FROM foveate_runs) total,
    (SELECT count(*), sum(entry_count), max(updated_at) FROM foveate_summaries
        WHERE updated_at > (SELECT max(updated_at) - 60 FROM foveate_summaries)) recent,
    (SELECT sum(length), count(*) FILTER (WHERE expires_at < ?) FROM foveate_runs
        WHERE status = 'running') running"""


class RunQuery(Struct, frozen=True, kw_only=True):
    """The conditions of a search. A run must match all of them.

    Attributes:
        text: A substring of the run id, the conversation id, the input or the answer.
        agent: A substring of the agent's name.
        model: A substring of the model's name. Like `text` and `agent`, it ignores case.
        tenant: The value of the `tenant` column.
        run_id: The whole run id.
        group_id: The id of a `RunGroup`.
        status: The run's status.
        metadata: For each key, the values of which the run's metadata must have one.
        started_from: An inclusive lower bound on `started_at`.
        started_before: An exclusive upper bound on `started_at`.
    """

    text: str = ""
    agent: str = ""
    model: str = ""
    tenant: str | None = None
    run_id: str | None = None
    group_id: str | None = None
    status: RunStatus | None = None
    metadata: dict[str, list[Any]] = {}
    started_from: float | None = None
    started_before: float | None = None


class ListedRun(Struct, frozen=True):
    """A run in a `RunGroup`.

    Attributes:
        info: The run's row.
        summary: Its text and totals.
        depth: The number of its ancestors.
        is_match: False if it is listed only as the ancestor of a match.
    """

    info: RunInfo
    summary: RunSummary
    depth: int
    is_match: bool


class RunGroup(Struct, frozen=True):
    """A conversation, a chain of runs or a single run, with the runs of its sub-agents.

    Attributes:
        tenant: The value of the `tenant` column.
        group_id: Unique within the tenant.
        conversation_id: The conversation, if the group is one.
        match_count: The number of its runs that match, including those that are not in `runs`.
        runs: Some matches and their ancestors, oldest first, with each parent before its children.
    """

    tenant: str
    group_id: str
    conversation_id: str | None
    match_count: int
    runs: list[ListedRun]


class SearchPage(Struct, frozen=True):
    """One page of results.

    Attributes:
        groups: The groups of this page, the one with the newest match first.
        run_count: The number of matching runs on all pages.
        item_count: The number of items on all pages: groups, or runs if the query names a group.
        offset: The index of this page's first item.
    """

    groups: list[RunGroup]
    run_count: int
    item_count: int
    offset: int


class RunSearch:
    """The queries of the viewer's run list."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def read_version(self) -> str:
        """Return a value that changes whenever the result of any search may have changed."""
        [row] = await self._database.read(lambda db: db.execute(_SELECT_VERSION, db.now))
        return "/".join(map(str, row))

    async def find_tenants(self, run_id: str) -> list[str]:
        """Return the `tenant` column of each run that has the id `run_id`."""
        query = "SELECT tenant FROM foveate_summaries WHERE run_id = ? ORDER BY tenant"
        rows = await self._database.read(lambda db: db.execute(query, sanitize_column_text(run_id)))
        return [tenant for (tenant,) in rows]

    async def find_runs(self, query: RunQuery, *, limit: int, offset: int) -> SearchPage:
        """Return `limit` groups with their newest matches, or `limit` runs of `query.group_id`.

        An `offset` beyond the last item selects the last page.
        """

        def select_page(db: Connection) -> SearchPage:
            with db.optimize_for_scan() if query.text else nullcontext():
                return _select_page(db, query, limit, offset)

        return await self._database.read(select_page)


def _build_condition(db: Connection, query: RunQuery) -> _Condition:
    clauses, parameters = ["TRUE"], list[object]()

    def require_substring(columns: Sequence[str], substrings: Sequence[str]) -> None:
        tests = [db.format_substring_test(c, s) for c in columns for s in substrings]
        clauses.append(f"({' OR '.join(clause for clause, _ in tests)})")
        parameters.extend(value for _, values in tests for value in values)

    for clause, value in (
        ("tenant = ?", query.tenant),
        ("run_id = ?", query.run_id),
        ("group_id = ?", query.group_id),
        ("status = ?", query.status and query.status.value),
        ("started_at >= ?", query.started_from),
        ("started_at < ?", query.started_before),
    ):
        if value is not None:
            clauses.append(clause)
            parameters.append(sanitize_column_text(value) if isinstance(value, str) else value)
    for key, values in replace_surrogates_in_json(query.metadata).items():
        require_substring(["tags"], [hash_metadata_items({key: value})[0] for value in values])
    for columns, text in (
        (["agent"], query.agent),
        (["model"], query.model),
        (["input_text", "answer_text"], query.text),
    ):
        if substring := normalize_text(replace_surrogates(text)):
            require_substring(columns, [substring])
    return " AND ".join(clauses), parameters


def _select_page(db: Connection, query: RunQuery, limit: int, offset: int) -> SearchPage:
    condition = _build_condition(db, query)
    is_paging_runs = query.group_id is not None
    rows = _select_groups(db, condition, limit, 0 if is_paging_runs else offset)
    if not rows and offset and not is_paging_runs:
        group_count = next((row[-1] for row in _select_groups(db, condition, 1, 0)), 1)
        rows = _select_groups(db, condition, limit, offset := _get_last_offset(group_count, limit))
    if not rows:
        return SearchPage([], 0, 0, 0)
    run_count, item_count = int(rows[0][-2]), rows[0][-1]
    if is_paging_runs:
        item_count = max(row[2] for row in rows)
        offset = offset if offset < item_count else _get_last_offset(item_count, limit)
    member_query = (
        f"SELECT run_id FROM foveate_summaries {_WHERE_GROUP} AND {condition[0]}"
        f" ORDER BY started_at {'ASC' if is_paging_runs else 'DESC'}, run_id LIMIT ? OFFSET ?"
    )
    member_range = (limit, offset) if is_paging_runs else (_RUNS_PER_GROUP, 0)
    keys: list[_RunKey] = []
    for tenant, group_id, *_ in rows:
        members = db.execute(member_query, tenant, group_id, *condition[1], *member_range)
        keys += [(tenant, member_id) for (member_id,) in members]
    # The ancestors that precede a page of runs were counted on an earlier page.
    runs = _select_trees(db, keys, ("FALSE", []) if is_paging_runs else condition)
    groups = [
        RunGroup(tenant, id, _get_conversation_id(id), match_count, runs.get((tenant, id), []))
        for tenant, id, match_count, *_ in rows
    ]
    return SearchPage(groups, run_count, item_count, offset)


def _get_last_offset(item_count: int, limit: int) -> int:
    return (item_count - 1) // limit * limit


def _get_conversation_id(group_id: str) -> str | None:
    is_conversation = group_id.startswith(CONVERSATION_PREFIX)
    return group_id.removeprefix(CONVERSATION_PREFIX) if is_conversation else None


def _select_groups(db: Connection, condition: _Condition, limit: int, offset: int) -> list[Row]:
    """Return each group's tenant, id and match count, and the run and group totals.

    One statement reads the text once, and keeps the totals consistent with the page.
    """
    return db.execute(
        "WITH matches AS MATERIALIZED ("
        " SELECT tenant, group_id, count(*) AS match_count,"
        f" max(started_at) AS started_at FROM foveate_summaries WHERE {condition[0]}"
        " GROUP BY tenant, group_id)"
        " SELECT tenant, group_id, match_count,"
        " (SELECT sum(match_count) FROM matches), (SELECT count(*) FROM matches)"
        " FROM matches ORDER BY started_at DESC, tenant, group_id LIMIT ? OFFSET ?",
        *(*condition[1], limit, offset),
    )


def _select_trees(
    db: Connection, match_keys: list[_RunKey], ancestor_condition: _Condition
) -> dict[tuple[str, str], list[ListedRun]]:
    """Load the matches and their ancestors, and return them in order, by tenant and group id."""
    infos: dict[_RunKey, RunInfo] = {}
    keys = set(match_keys)
    while keys:
        where, parameters = _build_key_condition(keys)
        loaded = {(r.tenant_id or "", r.run_id): r for r in select_runs(db, where, *parameters)}
        infos |= (loaded := {key: run for key, run in loaded.items() if key in keys})
        keys = {(t, r.parent_run_id) for (t, _), r in loaded.items() if r.parent_run_id}
        keys -= infos.keys()

    def get_path(key: _RunKey) -> list[tuple[float, str]]:
        parent_key = key[0], infos[key].parent_run_id or ""
        return [
            *(get_path(parent_key) if parent_key in infos else ()),
            (infos[key].started_at, key[1]),
        ]

    if not infos:  # On Postgres, another transaction may have just deleted them.
        return {}
    where, parameters = _build_key_condition(set(infos))
    rows = db.execute(
        f"SELECT tenant, run_id, group_id, summary, entry_count, {ancestor_condition[0]}"
        f" FROM foveate_summaries WHERE {where}",
        *(*ancestor_condition[1], *parameters),
    )
    trees: dict[tuple[str, str], list[ListedRun]] = {}
    for path, row in sorted((get_path(row[:2]), row) for row in rows if row[:2] in infos):
        tenant, run_id, group_id, stored, summarised_count, is_match = row
        info = infos[key := (tenant, run_id)]
        summary = complete_summary(db, key, stored, summarised_count, info.entries)
        run = ListedRun(info, summary, len(path) - 1, bool(is_match) or key in match_keys)
        trees.setdefault((tenant, group_id), []).append(run)
    return trees


def _build_key_condition(keys: set[_RunKey]) -> _Condition:
    """Select every combination of the tenants and run ids. SQLite scans for a list of pairs."""
    tenants, run_ids = map(set, zip(*keys, strict=True))
    tenant_list, run_id_list = (",".join("?" * len(values)) for values in (tenants, run_ids))
    return f"tenant IN ({tenant_list}) AND run_id IN ({run_id_list})", [*tenants, *run_ids]
