"""The viewer: a web app in which an operator inspects the model requests of any tenant's runs."""

import re
from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import Depends, FastAPI, HTTPException, Request, Response

from foveate.serve.responses import make_json_response
from foveate.serve.viewer.auth import is_authorized
from foveate.serve.viewer.files import make_file_router
from foveate.serve.viewer.run_list import make_run_list_router
from foveate.serve.viewer.run_page import make_run_page_router
from foveate.store import RunStore
from foveate.store.database import validate_id

# `mimetypes` is not used, because the operating system's table may map .js to text/plain.
_ASSET_MEDIA_TYPES = {
    "html": "text/html",
    "js": "text/javascript",
    "css": "text/css",
    "svg": "image/svg+xml",
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "media-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",  # A purge could not delete a cached copy.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def make_viewer(store: RunStore, *, token: str) -> FastAPI:
    """Create the viewer's ASGI app. Serve it on a loopback address, and open `/#token=TOKEN`.

    Args:
        store: The store whose runs the viewer displays.
        token: The secret that grants access to the runs of every tenant.

    Returns:
        The FastAPI app. It rejects a request whose `Host` header is not a loopback name.

    Raises:
        ValueError: If `token` has fewer than 16 characters, or contains anything but ASCII
            letters, digits, `-` and `_`.
    """
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
        raise ValueError(
            "token must have 16 or more characters, all of them letters, digits, - or _; "
            f"got {len(token)} characters."
        )
    app = FastAPI(openapi_url=None)
    assets = {
        file.name: file.read_bytes()
        for file in resources.files(__package__).joinpath("static").iterdir()
    }

    @app.middleware("http")
    async def authorize_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # Any other host name indicates DNS rebinding by another site.
        host = request.headers.get("host", "")
        if not re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", host):
            return make_json_response({"detail": "Open the viewer at 127.0.0.1 or localhost."}, 400)
        is_public = re.fullmatch(r"/|/static/[\w.]+", request.scope["path"])
        if is_public or is_authorized(request, token):
            response = await call_next(request)
        else:
            response = make_json_response({"detail": "Open the link that foveate ui printed."}, 401)
        for name, value in _SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.get("/")
    @app.get("/static/{name}")
    async def get_asset(name: str = "index.html") -> Response:
        if name not in assets:
            raise HTTPException(404)
        return Response(assets[name], media_type=_ASSET_MEDIA_TYPES[name.rpartition(".")[2]])

    @app.post("/api/session", status_code=204)
    async def check_token() -> None:
        """Succeed if `authorize_request` accepts the token, which the page then stores."""

    # Ids are query parameters, because an id may contain a slash.
    for make_router in (make_run_list_router, make_run_page_router, make_file_router):
        app.include_router(make_router(store), prefix="/api", dependencies=[Depends(_check_tenant)])
    return app


async def _check_tenant(tenant: str | None = None) -> None:
    """Reject an invalid `tenant` parameter, for which the store would raise `ValueError`."""
    try:
        if tenant:
            validate_id("tenant", tenant)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
