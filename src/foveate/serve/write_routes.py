"""Routes that start, continue and cancel runs, and the route that returns a run's result."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from foveate.core.errors import FoveateError
from foveate.core.events import RunEvent
from foveate.run.stream import RunStream
from foveate.serve import schemas
from foveate.serve.auth import Authorize, make_tenant_dependency
from foveate.serve.jobs import JobManager, RunJob, serialize_result
from foveate.serve.responses import (
    EVENT_STREAM_CONTENT,
    ErrorHandlingRoute,
    make_json_response,
    make_sse_response,
)
from foveate.serve.uploads import UploadLimiter

_BodyT = TypeVar("_BodyT", bound=schemas.StrictBody)
_Mode = Annotated[
    Literal["wait", "stream", "background"],
    Query(description="Respond with the result, with server-sent events, or with the run id."),
]
_RUN_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The run paused or ended.", "content": EVENT_STREAM_CONTENT},
    202: {"description": "The run continues in the background."},
}


def make_write_router(jobs: JobManager, uploads: UploadLimiter, authorize: Authorize) -> APIRouter:
    """Create the routes that require an agent.

    Args:
        jobs: The job manager of the agent.
        uploads: Bounds the request bodies that are in memory.
        authorize: The callback that returns a request's tenant id.

    Returns:
        The router.
    """
    router, agent = APIRouter(route_class=ErrorHandlingRoute), jobs.agent
    current_tenant = Depends(make_tenant_dependency(authorize))

    def add_run_route(
        path: str, schema: type[schemas.StrictBody] | None = None
    ) -> Callable[..., Any]:
        openapi_extra = schemas.build_openapi_extra(schema) if schema else None
        return router.post(path, responses=_RUN_RESPONSES, openapi_extra=openapi_extra)

    async def read_stream(
        request: Request, schema: type[_BodyT], create_stream: Callable[[_BodyT], RunStream]
    ) -> RunStream:
        """Parse the body in a frame that ends before the run does, so that the body is freed."""
        body = await schemas.parse_body(request, schema)
        try:
            # `create_stream` decodes base64 attachments, which would block the event loop.
            return await asyncio.to_thread(create_stream, body)
        except FoveateError:
            raise
        except ValueError as error:
            raise HTTPException(422, str(error)) from None

    async def execute_body(
        request: Request,
        tenant_id: str | None,
        mode: _Mode,
        schema: type[_BodyT],
        create_stream: Callable[[_BodyT], RunStream],
    ) -> Response:
        async with uploads.admit_request(request, tenant_id) as admitted_request:
            stream = await read_stream(admitted_request, schema, create_stream)
            job = await jobs.start_job(stream, buffer_events=mode == "stream")
        return await make_run_response(mode, job)

    async def execute_stream(mode: _Mode, stream: RunStream) -> Response:
        job = await jobs.start_job(stream, buffer_events=mode == "stream")
        return await make_run_response(mode, job)

    async def make_run_response(mode: _Mode, job: RunJob) -> Response:
        if mode == "background":
            return make_json_response({"run_id": job.stream.run_id}, 202)
        if mode == "stream":
            # The extra second lets a run that is suspended at shutdown report its failure event.
            return make_sse_response(_iter_events_then_result(job), jobs.grace_seconds + 1)
        return make_json_response(await serialize_result(await job.wait_for_result()))

    @add_run_route("/runs", schemas.StartRunBody)
    async def start_run(
        request: Request, mode: _Mode = "wait", tenant_id: str | None = current_tenant
    ) -> Response:
        """Start a run. A repeated `run_id` never starts a second run."""
        return await execute_body(
            request,
            tenant_id,
            mode,
            schemas.StartRunBody,
            lambda body: agent.stream(
                body.to_contents(),
                history=[message.to_message() for message in body.history],
                runs=body.runs,
                conversation_id=body.conversation_id,
                replaces_run_id=body.replaces_run_id,
                run_id=body.run_id,
                metadata=body.metadata,
                tenant_id=tenant_id,
            ),
        )

    @add_run_route("/runs/{run_id}/input", schemas.SubmitInputBody)
    async def submit_input(
        run_id: str, request: Request, mode: _Mode = "wait", tenant_id: str | None = current_tenant
    ) -> Response:
        """Submit the answer to a pending human tool call."""
        return await execute_body(
            request,
            tenant_id,
            mode,
            schemas.SubmitInputBody,
            lambda body: agent.submit_input_stream(
                run_id, body.to_contents(), call_id=body.call_id, tenant_id=tenant_id
            ),
        )

    @add_run_route("/runs/{run_id}/tool-results", schemas.SubmitToolResultsBody)
    async def submit_tool_results(
        run_id: str, request: Request, mode: _Mode = "wait", tenant_id: str | None = current_tenant
    ) -> Response:
        """Submit the results of all pending client tool calls."""
        return await execute_body(
            request,
            tenant_id,
            mode,
            schemas.SubmitToolResultsBody,
            lambda body: agent.submit_tool_results_stream(
                run_id, [result.to_tool_result() for result in body.results], tenant_id=tenant_id
            ),
        )

    @add_run_route("/runs/{run_id}/approval", schemas.SubmitApprovalBody)
    async def submit_approval(
        run_id: str, request: Request, mode: _Mode = "wait", tenant_id: str | None = current_tenant
    ) -> Response:
        """Approve or reject the pending tool calls, either all together or by call id."""
        return await execute_body(
            request,
            tenant_id,
            mode,
            schemas.SubmitApprovalBody,
            lambda body: agent.submit_approval_stream(
                run_id, body.approved, reason=body.reason, tenant_id=tenant_id
            ),
        )

    @add_run_route("/runs/{run_id}/resume")
    async def resume_run(
        run_id: str, mode: _Mode = "wait", tenant_id: str | None = current_tenant
    ) -> Response:
        """Resume a run whose process stopped, or that ended on a transient provider error."""
        return await execute_stream(mode, agent.resume_stream(run_id, tenant_id=tenant_id))

    @add_run_route("/runs/{run_id}/retry")
    async def retry_run(
        run_id: str, mode: _Mode = "wait", tenant_id: str | None = current_tenant
    ) -> Response:
        """Fork a finished run into a new run that reuses its tool results."""
        return await execute_stream(mode, agent.retry_stream(run_id, tenant_id=tenant_id))

    @router.post("/runs/{run_id}/cancel")
    async def cancel_run(run_id: str, tenant_id: str | None = current_tenant) -> Response:
        """Cancel a run, even if another process is executing it."""
        result = await agent.cancel(run_id, tenant_id=tenant_id)
        return make_json_response(await serialize_result(result))

    @router.get("/runs/{run_id}/result")
    async def get_result(run_id: str, tenant_id: str | None = current_tenant) -> Response:
        """Return the run's current result without waiting. Its status may be `running`."""
        result = await agent.get_result(run_id, tenant_id=tenant_id)
        return make_json_response(await serialize_result(result))

    @router.delete("/conversations/{conversation_id}", status_code=204)
    async def delete_conversation(
        conversation_id: str, tenant_id: str | None = current_tenant
    ) -> None:
        """Erase a conversation and the runs of all its branches."""
        await agent.store.delete_conversation(conversation_id, tenant_id=tenant_id)

    return router


async def _iter_events_then_result(job: RunJob) -> AsyncGenerator[RunEvent | dict[str, Any], None]:
    async with aclosing(job.iter_events()) as events:
        async for event in events:
            yield event
    yield await serialize_result(await job.wait_for_result())
