"""Read-only routes for a store's runs, events and media."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError

from foveate.core.errors import FoveateError
from foveate.core.events import RunEvent
from foveate.core.input_limits import check_metadata_depth
from foveate.core.messages import RunStatus
from foveate.serve.auth import Authorize, make_tenant_dependency
from foveate.serve.responses import (
    EVENT_STREAM_CONTENT,
    INLINE_MEDIA_TYPES,
    ErrorHandlingRoute,
    make_json_response,
    make_sse_response,
)
from foveate.store import RunStore

logger = logging.getLogger("foveate")

Sha256 = Annotated[str, Path(pattern="^[0-9a-f]{64}$")]
_Offset = Annotated[int, Query(ge=0, lt=2**31)]
_Limit = Annotated[int, Query(ge=1, le=1000)]
_LIST_PARAMETERS = (
    "status",
    "agent",
    "parent_run_id",
    "conversation_id",
    "abandoned",
    "limit",
    "offset",
)


def make_read_router(*, store: RunStore, authorize: Authorize) -> APIRouter:
    """Create the GET routes for conversations, runs, events and media, for a FastAPI app.

    Args:
        store: The store to read.
        authorize: A sync or async function that receives the request, and returns the caller's
            tenant id or raises `HTTPException`. Returning None does not reject the request: it
            grants access to the runs that were started without a `tenant_id`.

    Returns:
        The router. It converts foveate's errors to JSON responses itself.
    """
    return make_read_routes(store, authorize, store.follow_events)


def make_read_routes(
    store: RunStore, authorize: Authorize, follow_run: Callable[..., AsyncIterator[RunEvent]]
) -> APIRouter:
    """Create the routes of `make_read_router`, with another source of a run's live events."""
    router = APIRouter(route_class=ErrorHandlingRoute)
    current_tenant = Depends(make_tenant_dependency(authorize))

    @router.get("/health")
    async def check_health() -> dict[str, str]:
        """Report that the server is running. This route requires no authorisation."""
        return {"status": "ok"}

    @router.get("/ready", responses={503: {"description": "The store is unavailable."}})
    async def check_readiness() -> Response:
        """Report whether the store is usable. This route requires no authorisation."""
        try:
            await store.check_health()
        except FoveateError as error:
            # The route is public, so the cause is only logged.
            logger.warning("The readiness check failed: %s", error)
            return make_json_response({"status": "unavailable"}, 503)
        return make_json_response({"status": "ok"})

    @router.get("/conversations")
    async def list_conversations(
        request: Request,
        metadata: Annotated[str, Query(description="A JSON object of required items.")] = "{}",
        limit: _Limit = 50,
        offset: _Offset = 0,
        tenant_id: str | None = current_tenant,
    ) -> Response:
        """List conversations, with the most recently continued first."""
        _reject_unknown_parameters(request, ("metadata", "limit", "offset"))
        try:
            items = msgspec.json.decode(metadata, type=dict[str, Any])
            check_metadata_depth(items)
        except (ValueError, RecursionError):
            raise HTTPException(422, "metadata must be a JSON object.") from None
        conversations = await store.list_conversations(
            tenant_id=tenant_id, metadata=items, limit=limit, offset=offset
        )
        return make_json_response({"conversations": conversations})

    @router.get("/conversations/{conversation_id}")
    async def get_conversation(
        conversation_id: str, last_run_id: str | None = None, tenant_id: str | None = current_tenant
    ) -> Response:
        """Return the messages of the current branch, or of the one that ends at `last_run_id`."""
        conversation = await store.get_conversation(
            conversation_id, last_run_id=last_run_id, tenant_id=tenant_id
        )
        # A thread, because the cost may load the price table.
        return make_json_response(await asyncio.to_thread(conversation.to_dict))

    @router.get("/runs")
    async def list_runs(
        request: Request,
        status: RunStatus | None = None,
        agent: str | None = None,
        parent_run_id: str | None = None,
        conversation_id: str | None = None,
        abandoned: bool = False,
        limit: _Limit = 50,
        offset: _Offset = 0,
        tenant_id: str | None = current_tenant,
    ) -> Response:
        """List runs, newest first. `total` is the number of runs that match the filters."""
        _reject_unknown_parameters(request, _LIST_PARAMETERS)
        filters: dict[str, Any] = {
            "tenant_id": tenant_id,
            "status": status,
            "agent": agent,
            "parent_run_id": parent_run_id,
            "conversation_id": conversation_id,
            "abandoned": abandoned,
        }
        runs = await store.list_runs(**filters, limit=limit, offset=offset)
        return make_json_response({"runs": runs, "total": await store.count_runs(**filters)})

    @router.get("/runs/{run_id}")
    async def get_run(run_id: str, tenant_id: str | None = current_tenant) -> Response:
        """Return a run's status, model, timestamps and metadata."""
        return make_json_response(await store.get_run(run_id, tenant_id=tenant_id))

    @router.get("/runs/{run_id}/events")
    async def read_events(
        run_id: str,
        after: _Offset = 0,
        limit: _Limit = 1000,
        tenant_id: str | None = current_tenant,
    ) -> Response:
        """Return one page of the journal. Pass `next` as `after` until `next` is null."""
        events = await store.read_events(run_id, after=after, limit=limit + 1, tenant_id=tenant_id)
        page, has_more = events[:limit], len(events) > limit
        return make_json_response({"events": page, "next": page[-1].seq if has_more else None})

    @router.get(
        "/runs/{run_id}/events/stream",
        response_class=Response,
        responses={200: {"content": EVENT_STREAM_CONTENT}},
    )
    async def follow_events(
        run_id: str,
        after: _Offset = 0,
        last_event_id: Annotated[int | None, Header(ge=0, lt=2**31)] = None,
        tenant_id: str | None = current_tenant,
    ) -> Response:
        """Stream the journal as server-sent events until the run pauses or ends."""
        after = after if last_event_id is None else last_event_id
        run = await store.get_run(run_id, tenant_id=tenant_id)
        if after >= run.entries and run.status.finished:
            return Response(status_code=204)  # Status 204 stops an EventSource from reconnecting.
        return make_sse_response(follow_run(run_id, after=after, tenant_id=tenant_id))

    @router.get("/runs/{run_id}/media/{sha256}", response_class=Response)
    async def read_media(
        run_id: str,
        sha256: Sha256,
        tenant_id: str | None = current_tenant,
    ) -> Response:
        """Return an attachment of the run, or a file derived from one. A purged file gets 410."""
        return await make_media_response(store, run_id, sha256, tenant_id)

    return router


async def make_media_response(
    store: RunStore, run_id: str, sha256: str, tenant_id: str | None
) -> Response:
    """Return a blob that the run references, with headers that prevent it from running scripts."""
    info = await store.media_info(run_id, sha256, tenant_id=tenant_id)
    if info.state == "purged":
        detail = "This file was deleted by a purge."
        return make_json_response(
            {"error": "BlobNotFoundError", "detail": detail, "reason": "purged"}, 410
        )
    is_inline = info.media_type in INLINE_MEDIA_TYPES
    headers = {
        "Content-Disposition": "inline" if is_inline else "attachment",
        "Content-Security-Policy": "sandbox; default-src 'none'; media-src 'self'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",  # A purge could not delete a cached copy.
    }
    data = await store.read_media(run_id, sha256, tenant_id=tenant_id)
    return Response(data, headers=headers, media_type=info.media_type)


def _reject_unknown_parameters(request: Request, names: tuple[str, ...]) -> None:
    # Ignoring a filter would return every run, which the caller may then act on.
    if unknown := [name for name in request.query_params if name not in names]:
        message = f"Unknown parameter. The parameters are {', '.join(names)}."
        raise RequestValidationError(
            [{"loc": ["query", n[:40]], "msg": message, "type": "extra_forbidden"} for n in unknown]
        )
