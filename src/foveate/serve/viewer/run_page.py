"""The viewer's API for one run: its steps, the request of each, and a search of them."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from foveate.core.entries import get_media_refs
from foveate.core.profile import WEB_IMAGE_TYPES
from foveate.serve.responses import ErrorHandlingRoute, make_json_response
from foveate.serve.viewer.request_view import StepView, TextReader
from foveate.serve.viewer.step_search import find_steps
from foveate.serve.viewer.timeline import Timeline
from foveate.store import RunStore


def make_run_page_router(store: RunStore) -> APIRouter:
    router = APIRouter(route_class=ErrorHandlingRoute)

    @router.get("/run")
    async def get_overview(run: str, tenant: str | None = None, version: str = "") -> Response:
        """Return the run's overview, or null if the run has not changed since `version`."""
        info = await store.get_run(run, tenant_id=tenant)
        # This count also changes when a run that this one replays is deleted.
        purge_count, _ = await store.blobs.find_unavailable(tenant, [])
        child_count = await store.count_runs(tenant_id=tenant, parent_run_id=run)
        counts = info.started_at, info.entries, info.abandoned, purge_count, child_count
        if version == (current_version := "/".join(map(str, counts))):
            return make_json_response(None)
        timeline = await Timeline.load(store, run, tenant)
        children = await store.list_runs(tenant_id=tenant, parent_run_id=run, limit=child_count)
        digests = {ref.sha256 for entry in timeline.entries for ref in get_media_refs(entry)}
        _, unavailable = await store.blobs.find_unavailable(tenant, list(digests))
        body = {
            "info": info,
            "version": current_version,
            "purge_count": purge_count,
            "unavailable": unavailable,
            "web_image_types": WEB_IMAGE_TYPES,
        }
        child_ids = {child.run_id for child in children}
        overview = await asyncio.to_thread(timeline.build_overview, child_ids)
        return make_json_response(body | overview)

    @router.get("/request")
    async def get_request(
        run: str,
        step: int,
        attempt: Annotated[int | None, Query(ge=1)] = None,
        tenant: str | None = None,
    ) -> Response:
        timeline = await Timeline.load(store, run, tenant)
        if not 1 <= step <= len(timeline.steps):
            raise HTTPException(404, f"step must be from 1 to {len(timeline.steps)}, got {step}.")
        view = StepView(store, tenant, timeline, timeline.steps[step - 1])
        return make_json_response(await view.build_view(attempt))

    @router.get("/steps")
    async def search_steps(run: str, q: str, tenant: str | None = None) -> Response:
        """Return the numbers of the steps that contain `q`."""
        timeline = await Timeline.load(store, run, tenant)
        return make_json_response(await find_steps(timeline, q, TextReader(store, tenant)))

    return router
