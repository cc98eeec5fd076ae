"""The `foveate serve` command, which serves an agent over HTTP."""

import asyncio
import math
import pkgutil
import socket
from typing import Annotated

import typer

from foveate.cli.options import load_agent


def serve(
    agent: Annotated[
        str,
        typer.Argument(metavar="MODULE:AGENT", help="The agent to serve, for example app:agent."),
    ],
    host: Annotated[
        str,
        typer.Option(help="The address to bind. Any but loopback requires --token or --authorize."),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 selects a free port.")
    ] = 8000,
    token: Annotated[
        str | None, typer.Option(envvar="FOVEATE_TOKEN", help="Require this bearer token.")
    ] = None,
    authorize: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="A function that receives a request and returns its tenant id.",
        ),
    ] = None,
    a2a: Annotated[bool, typer.Option("--a2a", help="Also serve the A2A protocol.")] = False,
    description: Annotated[str, typer.Option(help="A public description of the agent.")] = "",
    max_body_mb: Annotated[
        int, typer.Option(min=1, help="The maximum request body size, in MiB.")
    ] = 64,
    max_upload_mb: Annotated[
        int, typer.Option(min=1, help="The limit on all request bodies in memory, in MiB.")
    ] = 256,
    grace_seconds: Annotated[
        float, typer.Option(min=0, help="How long runs may continue after SIGINT or SIGTERM.")
    ] = 10,
    resume_abandoned: Annotated[
        bool, typer.Option(help="Resume the runs that a stopped server left unfinished.")
    ] = True,
) -> None:
    """Serve an agent over HTTP. Runs are stored in the agent's database."""
    from foveate.core.optional_imports import require_extra
    from foveate.serve import make_app
    from foveate.serve.auth import is_loopback

    with require_extra("serve", "Serving over HTTP"):
        import uvicorn

    if token is None and authorize is None and not is_loopback(host):
        raise ValueError(
            f"--host {host!r} is not a loopback address, so anyone could run the agent. "
            "Add --token or --authorize."
        )
    loaded_agent = load_agent(agent)
    try:
        authorizer = None if authorize is None else pkgutil.resolve_name(authorize)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot load --authorize {authorize}: {error}") from None
    if authorize is not None and not callable(authorizer):
        raise ValueError(
            f"--authorize {authorize} must be a function that accepts a request, "
            f"got {type(authorizer).__name__}."
        )
    app = make_app(
        loaded_agent,
        authorize=authorizer,
        token=token,
        a2a=a2a,
        description=description,
        max_body_bytes=max_body_mb * 2**20,
        max_upload_bytes=max_upload_mb * 2**20,
        grace_seconds=grace_seconds,
        resume_abandoned=resume_abandoned,
    )

    class AgentServer(uvicorn.Server):
        async def serve(self, sockets: list[socket.socket] | None = None) -> None:
            # Uvicorn would log a database error in the app's startup as a traceback. Raised here,
            # it is reported in one line.
            await loaded_agent.store.open()
            await super().serve(sockets)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Uvicorn waits for open requests before it closes the app, and those requests wait for
            # their runs, so the grace period must start first.
            drain = asyncio.create_task(app.state.jobs.drain_jobs())
            await super().shutdown(sockets)
            await app.state.jobs.suspend_all()  # A second Ctrl-C ends the grace period early.
            await drain

    timeout = math.ceil(grace_seconds) + 5
    AgentServer(uvicorn.Config(app, host=host, port=port, timeout_graceful_shutdown=timeout)).run()
