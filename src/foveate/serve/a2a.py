"""The Agent2Agent (A2A) protocol server.

An A2A task is a run, and is read from the journal on every request. A separate task store could
diverge from the journal, retain purged content, or be lost in a restart.
"""

import logging
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from a2a import types as a2a
from a2a.helpers import new_data_part
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import DefaultServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from fastapi import APIRouter, Depends, Request, Response

from foveate.core.attachments import MEDIA_ID
from foveate.core.errors import FoveateError, RunBusyError, RunStateError, StoreError
from foveate.core.messages import ANSWERED_STATUSES, RunStatus
from foveate.core.sanitize import scrub_error_text
from foveate.run.result import RunResult
from foveate.run.stream import RunStream
from foveate.serve.auth import Authorize, make_tenant_dependency
from foveate.serve.jobs import JobManager, RunJob, serialize_result
from foveate.serve.responses import ErrorHandlingRoute, get_status_code
from foveate.serve.uploads import UploadLimiter
from foveate.tools.a2a import convert_parts

_CONTEXT_ID_KEY = "a2a_context_id"
_TASK_METADATA_FIELDS = ("status", "stop_reason", "notices", "usage", "cost_usd")
_SDK_LOGGERS = ("a2a.server.routes.jsonrpc_dispatcher", "a2a.compat.v0_3.jsonrpc_adapter")
_TASK_STATES = {
    RunStatus.RUNNING: a2a.TaskState.TASK_STATE_WORKING,
    RunStatus.SUCCESS: a2a.TaskState.TASK_STATE_COMPLETED,
    RunStatus.CANCELLED: a2a.TaskState.TASK_STATE_CANCELED,
    RunStatus.BLOCKED: a2a.TaskState.TASK_STATE_REJECTED,
} | {status: a2a.TaskState.TASK_STATE_INPUT_REQUIRED for status in RunStatus if status.waiting}


def make_a2a_router(
    jobs: JobManager,
    uploads: UploadLimiter,
    authorize: Authorize,
    description: str,
    *,
    bearer: bool,
) -> APIRouter:
    """Create the routes for the agent card and the JSON-RPC endpoint.

    Args:
        jobs: The job manager of the agent.
        uploads: Bounds the request bodies that are in memory.
        authorize: The callback that returns a request's tenant id. The agent card is public, and
            does not call it.
        description: The description in the agent card.
        bearer: Whether the agent card declares that a bearer token is required.

    Returns:
        The router.
    """
    router, name = (
        APIRouter(include_in_schema=False, route_class=ErrorHandlingRoute),
        jobs.agent.name,
    )
    current_tenant = Depends(make_tenant_dependency(authorize))
    description = description or "An agent that takes text and files."
    dispatcher = JsonRpcDispatcher(
        _AgentRequestHandler(jobs), _TenantContextBuilder(), enable_v0_3_compat=True
    )
    for logger in _SDK_LOGGERS:
        logging.getLogger(logger).addFilter(_scrub_log_record)

    @router.get(AGENT_CARD_WELL_KNOWN_PATH)
    async def get_agent_card(request: Request) -> dict[str, Any]:
        url = str(request.url_for("handle_a2a_call"))
        card = a2a.AgentCard(
            name=name,
            description=description,
            version=version("foveate"),
            supported_interfaces=[
                a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=protocol)
                for protocol in ("1.0", "0.3")
            ],
            capabilities=a2a.AgentCapabilities(streaming=True),
            default_input_modes=["text/plain", "*/*"],
            default_output_modes=["text/plain", "*/*"],
            skills=[a2a.AgentSkill(id=name, name=name, description=description, tags=["files"])],
        )
        if bearer:
            card.security_schemes["token"].http_auth_security_scheme.scheme = "bearer"
            card.security_requirements.add().schemes.get_or_create("token")
        return agent_card_to_dict(card)

    @router.post("/a2a")
    async def handle_a2a_call(request: Request, tenant_id: str | None = current_tenant) -> Response:
        request.state.tenant_id = tenant_id
        async with AsyncExitStack() as admission:
            request.state.admission = admission
            request = await admission.enter_async_context(uploads.admit_request(request, tenant_id))
            return await dispatcher.handle_requests(request)

    return router


def _scrub_log_record(record: logging.LogRecord) -> bool:
    """Scrub an SDK log record, since the SDK logs an unparsable request with its attachments."""
    cause = f" ({type(record.exc_info[1]).__name__})" if record.exc_info else ""
    record.msg = scrub_error_text(str(record.msg)[:2000])[:200] + cause
    record.args, record.exc_info = (), None
    return True


class _TenantContextBuilder(DefaultServerCallContextBuilder):
    """Stores the authorised tenant id and the upload reservation in `context.state`.

    The SDK's `context.tenant` comes from the request body, so it cannot be trusted.
    """

    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["tenant_id"] = request.state.tenant_id
        context.state["admission"] = request.state.admission
        return context


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Re-raise a `FoveateError` as the equivalent A2A error."""
    try:
        yield
    except FoveateError as error:
        status_code = get_status_code(error)
        error_classes = {404: errors.TaskNotFoundError, 409: errors.UnsupportedOperationError}
        default_class = errors.InvalidParamsError if status_code < 500 else errors.InternalError
        raise error_classes.get(status_code, default_class)(str(error)) from None


class _AgentRequestHandler(RequestHandler):
    """Implements the A2A methods with an agent and its journal."""

    def __init__(self, jobs: JobManager) -> None:
        self._jobs, self._agent, self._store = jobs, jobs.agent, jobs.agent.store

    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        job = await self._start_job(params.message, context, buffer_events=False)
        if not params.configuration.return_immediately:
            with suppress(FoveateError):  # The task's status reports the error.
                await job.wait_for_result()
        return await self._load_task(job.stream.run_id, context)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        job = await self._start_job(params.message, context, buffer_events=True)
        task = await self._load_task(job.stream.run_id, context)
        # The run may have finished already, but a client stops reading at a terminal state, so the
        # first event always reports WORKING.
        working = a2a.TaskStatus(state=_TASK_STATES[RunStatus.RUNNING])
        yield a2a.Task(id=task.id, context_id=task.context_id, status=working)
        append = False
        async with aclosing(job.iter_events()) as events:
            async for event in events:
                if event.type == "text_delta":
                    yield _make_artifact_update(
                        task, _make_answer_artifact([a2a.Part(text=event.text)]), append=append
                    )
                    append = True
                elif event.type in ("model_request", "retry"):
                    append = False
        for update in _iter_final_events(await self._load_task(task.id, context)):
            yield update

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _translate_errors():
            if (await self._resume_if_abandoned(params.id, context)).finished:
                raise errors.UnsupportedOperationError(
                    "The task has already ended, so it has no further events. Use GetTask."
                )
            yield await self._load_task(params.id, context)
            async for _ in self._store.follow_events(params.id, tenant_id=_get_tenant_id(context)):
                pass
        for update in _iter_final_events(await self._load_task(params.id, context)):
            yield update

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _translate_errors():
            await self._resume_if_abandoned(params.id, context)
        return await self._load_task(params.id, context)

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _translate_errors():
            result = await self._agent.cancel(params.id, tenant_id=_get_tenant_id(context))
        if result.status is not RunStatus.CANCELLED:
            raise errors.TaskNotCancelableError(
                "The task has already ended and cannot be cancelled."
            )
        return await self._load_task(params.id, context)

    async def _reject_operation(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError

    async def _reject_push_config(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_list_tasks = on_get_extended_agent_card = _reject_operation
    on_create_task_push_notification_config = _reject_push_config
    on_get_task_push_notification_config = _reject_push_config
    on_list_task_push_notification_configs = _reject_push_config
    on_delete_task_push_notification_config = _reject_push_config

    async def _start_job(
        self, message: a2a.Message, context: ServerCallContext, *, buffer_events: bool
    ) -> RunJob:
        """Start a run with `message`, or submit it as input to the run that it references."""
        tenant_id = _get_tenant_id(context)
        with _translate_errors():
            if not all(part.WhichOneof("content") for part in message.parts):
                raise errors.InvalidParamsError(
                    "Each item of message.parts must have one of text, raw, url and data."
                )
            if not (contents := convert_parts(message.parts)):
                raise errors.InvalidParamsError(
                    "message.parts must contain text or at least one file."
                )
            if message.task_id:
                run = await self._store.get_run(message.task_id, tenant_id=tenant_id)
                if message.context_id not in ("", run.metadata.get(_CONTEXT_ID_KEY, run.run_id)):
                    raise errors.InvalidParamsError(
                        "message.contextId does not match the context of the task message.taskId."
                    )
                stream = self._agent.submit_input_stream(run.run_id, contents, tenant_id=tenant_id)
                job = await self._jobs.start_job(stream, buffer_events=buffer_events)
            else:
                metadata = {_CONTEXT_ID_KEY: message.context_id or uuid.uuid4().hex}
                start = partial(
                    self._agent.stream, contents, metadata=metadata, tenant_id=tenant_id
                )
                job = await self._start_task(
                    start, metadata if message.context_id else None, tenant_id, buffer_events
                )
        await context.state["admission"].aclose()  # A long run must not delay other uploads.
        return job

    async def _start_task(
        self,
        start: Callable[..., RunStream],
        context_metadata: dict[str, str] | None,
        tenant_id: str | None,
        buffer_events: bool,
    ) -> RunJob:
        """Append a task to its context's conversation, if that contains all the context's tasks.

        A2A allows parallel tasks, and format version 1 had no conversations. In those cases a new
        conversation begins with the context's finished tasks.
        """
        start_job = partial(self._jobs.start_job, buffer_events=buffer_events)
        filters: dict[str, Any] = {"tenant_id": tenant_id, "agent": self._agent.name}
        filters["metadata"] = context_metadata
        runs = await self._store.list_runs(**filters, limit=1) if context_metadata else []
        if runs:
            task_count = await self._store.count_runs(**filters)
            chain = await self._store.journal.load_chain(tenant_id, runs[0].run_id)
            if runs[0].conversation_id and len(chain) + 1 >= task_count:
                with suppress(RunBusyError, RunStateError):
                    return await start_job(start(conversation_id=runs[0].conversation_id))
            runs = await self._store.list_runs(**filters, limit=task_count + 1)
        run_ids = [run.run_id for run in reversed(runs) if run.status.finished]
        return await start_job(start(conversation_id=uuid.uuid4().hex, runs=run_ids))

    async def _resume_if_abandoned(self, run_id: str, context: ServerCallContext) -> RunStatus:
        """Resume the run if its server stopped, and return the status that it had before.

        A2A has no resume method, so GetTask and SubscribeToTask resume a run implicitly.
        """
        run = await self._store.get_run(run_id, tenant_id=_get_tenant_id(context))
        if run.abandoned and run.agent == self._agent.name and _CONTEXT_ID_KEY in run.metadata:
            with suppress(RunBusyError):
                await self._jobs.start_job(
                    self._agent.resume_stream(run_id, tenant_id=run.tenant_id)
                )
        return run.status

    async def _load_task(self, run_id: str, context: ServerCallContext) -> a2a.Task:
        with _translate_errors():
            result, state = await self._jobs.load_run(run_id, _get_tenant_id(context))
            is_answered = result.status in ANSWERED_STATUSES
            files = (
                await self._load_file_parts(result, _get_tenant_id(context)) if is_answered else []
            )
        fields = await serialize_result(result)
        declined = is_answered and result.declined
        status = RunStatus.BLOCKED if declined else result.status
        task = a2a.Task(
            id=run_id,
            context_id=str(state.run.started.metadata.get(_CONTEXT_ID_KEY, run_id)),
            status=a2a.TaskStatus(state=_TASK_STATES.get(status, "TASK_STATE_FAILED")),
            metadata={name: fields[name] for name in _TASK_METADATA_FIELDS},
        )
        if is_answered:
            is_structured = result.output is not None
            answer = (
                new_data_part(fields["output"]) if is_structured else a2a.Part(text=result.answer)
            )
            task.artifacts.append(_make_answer_artifact([answer, *files]))
        if result.pending or result.error:
            needs_input = result.status is RunStatus.WAITING_HUMAN_INPUT
            hint = (
                "Reply to this task."
                if needs_input
                else "Only the HTTP API can answer these calls."
            )
            message = task.status.message
            message.message_id, message.role = uuid.uuid4().hex, a2a.Role.ROLE_AGENT
            message.parts.add(text=result.error or f"The run is {result.status}. {hint}")
            message.parts.extend(new_data_part(call) for call in fields["pending"])
        return task

    async def _load_file_parts(self, result: RunResult, tenant_id: str | None) -> list[a2a.Part]:
        """Return the files that the model generated, and the tool files that its answer cites."""
        cited_ids = MEDIA_ID.findall(result.answer)
        tool_refs = (
            ref for message in result.messages if message.role == "tool" for ref in message.media
        )
        refs = [*result.parts, *(ref for ref in tool_refs if ref.id in cited_ids)]
        parts = []
        for attachment_id in dict.fromkeys(ref.id for ref in refs):
            parts += await self._export_file(result.run_id, attachment_id, tenant_id)
        return parts

    async def _export_file(
        self, run_id: str, attachment_id: str, tenant_id: str | None
    ) -> list[a2a.Part]:
        """The original is never returned, because it has metadata and is not masked."""
        try:
            exported = await self._agent.export_attachment(
                run_id, attachment_id, tenant_id=tenant_id
            )
        except StoreError:
            raise
        except LookupError as error:
            return [a2a.Part(text=f"[{error}]")]
        except FoveateError as error:
            return [a2a.Part(text=f"[{attachment_id} could not be converted. {error}]")]
        metadata = {"id": attachment_id, "changes": exported.changes}
        return [
            a2a.Part(text=part)
            if isinstance(part, str)
            else a2a.Part(
                raw=part.data, media_type=part.media_type, filename=part.name, metadata=metadata
            )
            for part in exported.parts
        ]


def _get_tenant_id(context: ServerCallContext) -> str | None:
    tenant_id: str | None = context.state["tenant_id"]
    return tenant_id


def _make_answer_artifact(parts: list[a2a.Part]) -> a2a.Artifact:
    return a2a.Artifact(artifact_id="answer", parts=parts)


def _make_artifact_update(task: a2a.Task, artifact: a2a.Artifact, **fields: Any) -> Event:
    return a2a.TaskArtifactUpdateEvent(
        task_id=task.id, context_id=task.context_id, artifact=artifact, **fields
    )


def _iter_final_events(task: a2a.Task) -> Iterator[Event]:
    """Yield the complete artifact, which replaces the streamed text, and then the final status."""
    for artifact in task.artifacts:
        yield _make_artifact_update(task, artifact, last_chunk=True)
    yield a2a.TaskStatusUpdateEvent(
        task_id=task.id, context_id=task.context_id, status=task.status, metadata=task.metadata
    )
