"""Authorisation: a custom callback, a bearer token, or by default only local clients."""

import inspect
import ipaddress
import re
import secrets
from collections.abc import Awaitable, Callable

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from foveate.serve.responses import make_json_response

Authorize = Callable[[Request], str | Awaitable[str | None] | None]
"""A sync or async function that returns a request's tenant id or raises `HTTPException`."""


def make_tenant_dependency(authorize: Authorize) -> Callable[[Request], Awaitable[str | None]]:
    """Wrap `authorize` in a FastAPI dependency that returns the tenant id.

    Args:
        authorize: The authorisation callback. A sync function runs in a worker thread.

    Returns:
        The dependency. It raises `TypeError` if `authorize` returns neither a str nor None.
    """

    async def get_tenant_id(request: Request) -> str | None:
        if inspect.iscoroutinefunction(authorize):
            result: object = authorize(request)
        else:
            result = await run_in_threadpool(authorize, request)
        tenant_id = await result if inspect.isawaitable(result) else result
        # A callback that returns False to reject a request must not authorise it.
        if tenant_id is not None and not isinstance(tenant_id, str):
            raise TypeError(
                f"authorize must return a tenant id (str) or None, got {type(tenant_id).__name__}. "
                "Raise HTTPException to reject a request."
            )
        return tenant_id

    return get_tenant_id


def make_bearer_authorizer(token: str) -> Authorize:
    """Create an `authorize` callback that requires a bearer token.

    Args:
        token: The expected token.

    Returns:
        A callback that returns the tenant None, or raises `HTTPException` with status 401.

    Raises:
        ValueError: If `token` is empty, or contains anything but visible ASCII characters.
    """
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("token must be one or more visible ASCII characters, with no spaces.")

    async def authorize(request: Request) -> None:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(credentials.encode(), token.encode())
        if scheme.lower() != "bearer" or not matches:
            detail = "The Authorization header must contain the server's bearer token."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    return authorize


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address, without a DNS lookup."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def restrict_to_local_clients(app: ASGIApp) -> ASGIApp:
    """Add middleware that accepts requests only from non-browser clients on this machine.

    Listening on loopback is not enough: any web page can submit a form to a loopback address, or
    resolve its own host name to one (DNS rebinding).

    Args:
        app: The ASGI app to protect.

    Returns:
        An ASGI app that responds with 403 to every other request.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not _is_local_client(Request(scope)):
            detail = (
                "This server has neither token nor authorize set, so it accepts requests only "
                "from programs on the same machine."
            )
            return await make_json_response({"detail": detail}, 403)(scope, receive, send)
        return await app(scope, receive, send)

    return handle_request


def _is_local_client(request: Request) -> bool:
    host = request.headers.get("host", "")
    return (
        is_loopback(request.client.host if request.client else "")
        and is_loopback(re.sub(r":\d+$", "", host))
        # This app serves no web page, so every request with an Origin header is cross-origin.
        and "origin" not in request.headers
        and request.headers.get("sec-fetch-site", "none") == "none"
    )
