"""The `foveate ui` command, which serves the viewer."""

import asyncio
import secrets
import socket
from typing import Annotated

import typer

from foveate.cli.options import BlobsOption, DatabaseOption, open_store


def ui(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 selects a free port.")
    ] = 8765,
    token: Annotated[
        str | None,
        typer.Option(
            envvar="FOVEATE_UI_TOKEN",
            help="The access token. By default, a new token is generated at each start.",
        ),
    ] = None,
    database: DatabaseOption = None,
    blobs: BlobsOption = None,
) -> None:
    """Inspect runs and their model requests in a browser."""
    # This import precedes uvicorn's, so that a missing dependency is reported with its extra.
    from foveate.serve.viewer import make_viewer  # isort: skip

    import uvicorn

    access_token = token or secrets.token_urlsafe(24)

    async def serve_viewer() -> None:
        async with open_store(database, blobs) as store:
            app = make_viewer(store, token=access_token)
            await store.count_runs()  # Report an invalid database now, not in the browser.
            try:
                listener = socket.create_server(("127.0.0.1", port))
            except OSError:
                raise ValueError(
                    f"Cannot listen on port {port}. Choose another port with --port."
                ) from None
            with listener:
                # A token that the user supplied may be long-lived, so it is never printed.
                printed_token = "YOUR_TOKEN" if token else access_token
                bound_port = listener.getsockname()[1]
                print(f"http://127.0.0.1:{bound_port}/#token={printed_token}", flush=True)
                config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
                await uvicorn.Server(config).serve([listener])

    asyncio.run(serve_viewer())
