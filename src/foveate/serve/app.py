"""A complete HTTP server for one agent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from foveate.agent import Agent
from foveate.core.optional_imports import require_extra
from foveate.serve.auth import Authorize, make_bearer_authorizer, restrict_to_local_clients
from foveate.serve.chat_routes import make_chat_routes
from foveate.serve.jobs import JobManager
from foveate.serve.read_routes import make_read_routes
from foveate.serve.recovery import RunRecovery
from foveate.serve.schemas import build_openapi_schemas
from foveate.serve.uploads import UploadLimiter
from foveate.serve.write_routes import make_write_router


async def _allow_all(request: Request) -> None:
    return None


def make_app(
    agent: Agent,
    *,
    authorize: Authorize | None = None,
    token: str | None = None,
    a2a: bool = False,
    description: str = "",
    max_body_bytes: int = 64 * 2**20,
    max_upload_bytes: int = 256 * 2**20,
    grace_seconds: float = 10,
    resume_abandoned: bool = True,
) -> FastAPI:
    """Create an ASGI app that serves an agent over HTTP.

    With neither `authorize` nor `token`, the app accepts requests only from programs on the same
    machine.

    Args:
        agent: The agent to serve. The app closes it on shutdown.
        authorize: A sync or async function that receives the request, and returns the tenant id
            or raises `HTTPException`.
        token: A bearer token that every request must send, as an alternative to `authorize`. All
            runs then belong to the tenant None.
        a2a: Whether to also publish an agent card and serve the A2A protocol at `/a2a`.
        description: The agent's description in the OpenAPI document and the agent card, both of
            which are public.
        max_body_bytes: The maximum size of a request body. A larger request gets status 413.
        max_upload_bytes: The limit on the total size of the request bodies in memory, of which one
            tenant may use half. Other requests wait, and get status 503 if too many are waiting.
        grace_seconds: How long runs may continue after shutdown begins. The remaining runs are
            then suspended, for another server to resume.
        resume_abandoned: Whether to resume the abandoned runs that have this agent's name, in
            every tenant. Runs from `create_run` are left to a worker.

    Returns:
        The FastAPI app.

    Raises:
        ValueError: If both `authorize` and `token` are set, or if `token` is empty or contains
            anything but visible ASCII characters.
        MissingExtraError: If `a2a` is true and the `a2a` extra is not installed.
    """
    if authorize is not None and token is not None:
        raise ValueError("token and authorize are mutually exclusive. Set only one of them.")
    authorizer = authorize or (_allow_all if token is None else make_bearer_authorizer(token))
    jobs, uploads = (
        JobManager(agent, grace_seconds),
        UploadLimiter(max_upload_bytes, max_body_bytes),
    )

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with agent:
            jobs.accept_jobs()
            recovery = None
            if resume_abandoned and agent.store.durable:
                recovery = asyncio.create_task(RunRecovery(jobs).poll_until_cancelled())
            try:
                yield
            finally:
                if recovery:
                    recovery.cancel()
                    await asyncio.wait([recovery])
            await jobs.drain_jobs()

    # The documentation pages are disabled because they load their scripts from a CDN.
    app = FastAPI(
        title=agent.name,
        description=description,
        version=version("foveate"),
        lifespan=manage_lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.jobs = jobs
    app.include_router(make_read_routes(agent.store, authorizer, jobs.follow_events))
    app.include_router(make_write_router(jobs, uploads, authorizer))
    app.include_router(make_chat_routes(jobs, uploads, authorizer))
    if a2a:
        with require_extra("a2a", "Serving A2A"):
            from foveate.serve.a2a import make_a2a_router
        app.include_router(
            make_a2a_router(jobs, uploads, authorizer, description, bearer=token is not None)
        )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    if authorizer is _allow_all:
        app.add_middleware(restrict_to_local_clients)

    # FastAPI caches the OpenAPI document, so these changes apply to every later request for it.
    document = app.openapi()
    document["components"]["schemas"] |= build_openapi_schemas()
    if token is not None:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return app
