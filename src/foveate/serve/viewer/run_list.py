"""The viewer's API for the run list."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, FastAPI, HTTPException, Query, Response
from msgspec.structs import asdict

from foveate.core.messages import RunStatus
from foveate.observe.cost import calculate_total_cost, load_prices
from foveate.serve.responses import ErrorHandlingRoute, make_json_response
from foveate.store import RunStore
from foveate.store.run_search import ListedRun, RunQuery, SearchPage
from foveate.store.run_summaries import MAX_SEARCHED_LENGTH

_SearchText = Annotated[str, Query(max_length=MAX_SEARCHED_LENGTH)]
_UnixTime = Annotated[float | None, Query(allow_inf_nan=False)]
_TURN_BATCH_SIZE = 500


def make_run_list_router(store: RunStore) -> APIRouter:
    @asynccontextmanager
    async def preload_prices(app: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(load_prices)
        yield

    router = APIRouter(route_class=ErrorHandlingRoute, lifespan=preload_prices)

    @router.get("/runs")
    async def list_runs(
        *,
        q: _SearchText = "",
        agent: _SearchText = "",
        model: _SearchText = "",
        metadata: _SearchText = "",
        tenant: str | None = None,
        run: str | None = None,
        group: str | None = None,
        status: RunStatus | None = None,
        started_from: _UnixTime = None,
        started_before: _UnixTime = None,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        limit: Annotated[int, Query(ge=1, le=100)] = 50,
        version: str = "",
    ) -> Response:
        """Return a page of matching runs, or null if no run has changed since `version`."""
        # The version is read first, so that it is never newer than the page.
        if version == (current_version := await store.search.read_version()):
            return make_json_response(None)
        query = RunQuery(
            text=q,
            agent=agent,
            model=model,
            tenant=tenant,
            run_id=run,
            group_id=group,
            status=status,
            metadata=_parse_metadata(metadata.strip()),
            started_from=started_from,
            started_before=started_before,
        )
        page = await store.search.find_runs(query, limit=limit, offset=offset)
        body = await asyncio.to_thread(_serialize_page, page)
        return make_json_response(body | {"version": current_version})

    @router.get("/turns")
    async def list_turns(run: str, tenant: str = "") -> Response:
        """Return the top-level runs of the conversation or the chain that `run` is a turn of."""
        page = await store.search.find_runs(RunQuery(tenant=tenant, run_id=run), limit=1, offset=0)
        if not page.groups or page.groups[0].runs[-1].depth:
            return make_json_response({"conversation_id": None, "turns": []})
        group, offset, turns = page.groups[0], 0, dict[str, ListedRun]()
        query = RunQuery(tenant=tenant, group_id=group.group_id)
        while offset < page.item_count:
            page = await store.search.find_runs(query, limit=_TURN_BATCH_SIZE, offset=offset)
            turns |= {r.info.run_id: r for g in page.groups for r in g.runs if not r.depth}
            offset += _TURN_BATCH_SIZE
        rows = await asyncio.to_thread(list, map(_serialize_run, turns.values()))
        return make_json_response({"conversation_id": group.conversation_id, "turns": rows})

    @router.get("/tenants")
    async def list_tenants(run: str) -> Response:
        """Return the tenants that have a run with the id `run`. The default tenant is ""."""
        return make_json_response(await store.search.find_tenants(run))

    return router


def _parse_metadata(text: str) -> dict[str, list[Any]]:
    """Parse a JSON object, or `key=value`, whose value matches both as a string and as JSON."""
    if not text:
        return {}
    key, separator, value = (part.strip() for part in text.partition("="))
    for items in _parse_json(text):
        if isinstance(items, dict):
            return {name: [item] for name, item in items.items()}
    if not separator:
        raise HTTPException(422, f"metadata must be key=value or a JSON object, got {text!r}.")
    return {key: [value, *_parse_json(value)]}


def _parse_json(text: str) -> list[Any]:
    """Return the value of `text` in a list, which is empty if `text` is not JSON."""
    try:
        return [msgspec.json.decode(text)]
    except (msgspec.DecodeError, RecursionError):
        return []


def _serialize_page(page: SearchPage) -> dict[str, Any]:
    groups = [asdict(g) | {"runs": list(map(_serialize_run, g.runs))} for g in page.groups]
    return asdict(page) | {"groups": groups}


def _serialize_run(run: ListedRun) -> dict[str, Any]:
    info, summary = run.info, run.summary
    return {
        "run_id": info.run_id,
        "agent": info.agent,
        "model": info.model,
        "status": info.status,
        "abandoned": info.abandoned,
        "started_at": info.started_at,
        "depth": run.depth,
        "is_match": run.is_match,
        "input": summary.input,
        "answer": summary.answer,
        "step_count": summary.step_count,
        "failure_count": summary.failure_count,
        "cost": calculate_total_cost(summary.usage_records),
    }
