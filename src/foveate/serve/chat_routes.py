"""The routes that the Vercel AI SDK's `useChat` calls. A chat is a conversation."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Annotated
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Request, Response
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect

from foveate.agent import Agent
from foveate.concurrency.lru_cache import LruCache
from foveate.core.attachments import MediaRef
from foveate.core.errors import FoveateError, RunBusyError, RunStateError
from foveate.core.messages import RunStatus
from foveate.serve.auth import Authorize, make_tenant_dependency
from foveate.serve.chat_requests import CHAT_ID_PATTERN, ChatRequest, create_stream, parse_request
from foveate.serve.jobs import JobManager, RunJob
from foveate.serve.read_routes import Sha256, make_media_response
from foveate.serve.responses import EVENT_STREAM_CONTENT, ErrorHandlingRoute, make_json_response
from foveate.serve.ui_stream import Chunk, ChunkEncoder, convert_turns
from foveate.serve.uploads import UploadLimiter

SelectAgent = Callable[[Request], Agent | Awaitable[Agent]]

_ChatId = Annotated[str, Path(pattern=CHAT_ID_PATTERN)]
_MAX_UNDELIVERED_RUNS = 10_000
_DEFAULT_PATH = "/api/chat"


def make_chat_router(
    agent: Agent,
    *,
    authorize: Authorize,
    select_agent: SelectAgent | None = None,
    path: str = _DEFAULT_PATH,
    max_body_bytes: int = 64 * 2**20,
    max_upload_bytes: int = 256 * 2**20,
    grace_seconds: float = 10,
) -> APIRouter:
    """Create the routes of the Vercel AI SDK's UI message stream, for an existing FastAPI app.

    Args:
        agent: The agent to serve. The router closes it when the app shuts down.
        authorize: A sync or async function that receives the request, and returns the caller's
            tenant id or raises `HTTPException`. A caller can access every chat of its tenant.
        select_agent: A function that receives an authorised request, and returns the
            `agent.with_options(...)` that executes it. It may be async, and must not block.
        path: The `api` of the client's transport.
        max_body_bytes: The maximum size of a request body. A larger request gets status 413.
        max_upload_bytes: The limit on the total size of the request bodies in memory.
        grace_seconds: How long runs may continue after shutdown begins.

    Returns:
        The router. It converts foveate's errors to JSON responses itself.
    """
    jobs = JobManager(agent, grace_seconds)

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with agent:
            jobs.accept_jobs()
            yield
            await jobs.drain_jobs()

    router = APIRouter(lifespan=manage_lifespan)
    uploads = UploadLimiter(max_upload_bytes, max_body_bytes)
    router.include_router(make_chat_routes(jobs, uploads, authorize, select_agent, path))
    return router


def make_chat_routes(
    jobs: JobManager,
    uploads: UploadLimiter,
    authorize: Authorize,
    select_agent: SelectAgent | None = None,
    path: str = _DEFAULT_PATH,
) -> APIRouter:
    """Create the routes of `make_chat_router` on an existing job manager."""
    router, store = APIRouter(prefix=path, route_class=ErrorHandlingRoute), jobs.agent.store
    current_tenant = Depends(make_tenant_dependency(authorize))
    undelivered: LruCache[tuple[str | None, str], bool] = LruCache(_MAX_UNDELIVERED_RUNS)
    """The runs whose stream no client has read to its end, which are replayed even if ended."""

    async def get_agent(request: Request) -> Agent:
        selected = select_agent(request) if select_agent else jobs.agent
        return await selected if inspect.isawaitable(selected) else selected

    def make_stream_response(
        base_path: str, run_id: str, tenant_id: str | None, first_seq: int
    ) -> Response:
        async def iter_chunks() -> AsyncIterator[Chunk]:
            encoder = ChunkEncoder(run_id, partial(_build_media_url, base_path))
            yield {"type": "start", "messageId": run_id}
            try:
                async with aclosing(jobs.follow_events(run_id, tenant_id=tenant_id)) as events:
                    async for event in events:
                        for chunk in encoder.encode_event(event):
                            if event.seq is None or event.seq >= first_seq:
                                yield chunk
            except FoveateError as error:
                yield {"type": "error", "errorText": str(error)}
                return
            for chunk in encoder.encode_end():
                yield chunk
            undelivered.pop((tenant_id, run_id))

        async def encode_chunks() -> AsyncIterator[bytes]:
            async for chunk in iter_chunks():
                yield b"data: " + msgspec.json.encode(chunk) + b"\n\n"
            yield b"data: [DONE]\n\n"

        undelivered.put((tenant_id, run_id), True)
        return EventSourceResponse(
            encode_chunks(),
            headers={"x-vercel-ai-ui-message-stream": "v1"},
            sep="\n",
            shutdown_grace_period=jobs.grace_seconds + 1,
        )

    async def start_job(agent: Agent, chat: ChatRequest, tenant_id: str | None) -> RunJob:
        try:
            stream = await create_stream(agent, chat, tenant_id)
        except FoveateError:
            raise
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        return await jobs.start_job(stream)

    async def execute_request(request: Request, agent: Agent, tenant_id: str | None) -> RunJob:
        chat = await asyncio.to_thread(parse_request, await _read_body(request, uploads))
        try:
            return await start_job(agent, chat, tenant_id)
        except (RunStateError, RunBusyError) as error:
            is_executing = isinstance(error, RunBusyError) and error.retry_after != 0
            if chat.message.role != "user" or is_executing or error.run_id is None:
                raise
            # A new message supersedes a turn that is paused or abandoned.
            await agent.cancel(error.run_id, tenant_id=tenant_id)
        return await start_job(agent, chat, tenant_id)

    @router.post("", response_class=Response, responses={200: {"content": EVENT_STREAM_CONTENT}})
    async def send_chat_message(
        request: Request, tenant_id: str | None = current_tenant
    ) -> Response:
        """Add, edit or regenerate a turn, or answer its pending calls, and stream the reply."""
        # Another site's form can send any other type with the user's cookies.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "Content-Type must be application/json.")
        agent = await get_agent(request)
        async with uploads.admit_request(request, tenant_id) as admitted_request:
            job = await execute_request(admitted_request, agent, tenant_id)
        return make_stream_response(request.url.path, job.stream.run_id, tenant_id, job.first_seq)

    @router.get("/{chat_id}")
    async def get_chat_messages(
        request: Request, chat_id: _ChatId, tenant_id: str | None = current_tenant
    ) -> Response:
        """Return the stored messages as `UIMessage` objects. A new chat has none."""
        if await store.journal.find_last_turn(tenant_id, chat_id) is None:
            return make_json_response([])
        conversation = await store.get_conversation(chat_id, tenant_id=tenant_id)
        build_url = partial(_build_media_url, request.url.path.rsplit("/", 1)[0])
        return make_json_response(convert_turns(conversation.turns, build_url))

    @router.get("/{chat_id}/stream", response_class=Response)
    async def resume_chat_stream(
        request: Request, chat_id: _ChatId, tenant_id: str | None = current_tenant
    ) -> Response:
        """Stream the unfinished reply from its start, or respond with 204 if there is none."""
        turn = await store.journal.find_last_turn(tenant_id, chat_id)
        is_running = turn is not None and turn.status is RunStatus.RUNNING
        if not turn or not (is_running or undelivered.get((tenant_id, turn.run_id))):
            return Response(status_code=204)
        run = await store.get_run(turn.run_id, tenant_id=tenant_id)
        if run.abandoned and not run.queued and run.agent == jobs.agent.name:
            agent = await get_agent(request)
            with suppress(RunBusyError):
                await jobs.start_job(agent.resume_stream(run.run_id, tenant_id=tenant_id))
        return make_stream_response(request.url.path.rsplit("/", 2)[0], run.run_id, tenant_id, 1)

    @router.post("/{chat_id}/cancel", status_code=204)
    async def cancel_chat_turn(chat_id: _ChatId, tenant_id: str | None = current_tenant) -> None:
        """Cancel the last turn. Closing the stream does not, because the client may reconnect."""
        if turn := await store.journal.find_last_turn(tenant_id, chat_id):
            await jobs.agent.cancel(turn.run_id, tenant_id=tenant_id)

    @router.get("/media/{run_id}/{sha256}", response_class=Response)
    async def read_chat_media(
        run_id: str, sha256: Sha256, tenant_id: str | None = current_tenant
    ) -> Response:
        """Return an attachment of one of the tenant's runs."""
        return await make_media_response(store, run_id, sha256, tenant_id)

    return router


def _build_media_url(base_path: str, run_id: str, ref: MediaRef) -> str:
    return f"{base_path}/media/{quote(run_id, safe='')}/{ref.sha256}"


async def _read_body(request: Request, uploads: UploadLimiter) -> bytes:
    """The including app may have no middleware that limits the size."""
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > uploads.max_body_bytes:
                limit = f"max_body_bytes={uploads.max_body_bytes:,}"
                raise HTTPException(413, f"The body exceeds {limit}. Send only the last message.")
            chunks.append(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected before the end of the body.") from None
    return b"".join(chunks)
