"""HTTP responses: JSON, server-sent events, inline media types and error status codes."""

import json
import math
import random
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any
from urllib.parse import unquote

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.routing import Match
from starlette.types import Scope

from foveate.concurrency.admission import QueueFullError
from foveate.core import errors
from foveate.core.events import RunEvent
from foveate.core.profile import WEB_IMAGE_TYPES

INLINE_MEDIA_TYPES = frozenset(
    {
        *WEB_IMAGE_TYPES,
        *(f"image/{subtype}" for subtype in ("avif", "bmp")),
        *(f"audio/{subtype}" for subtype in ("mpeg", "wav", "ogg", "flac", "aac", "mp4", "webm")),
        *(f"video/{subtype}" for subtype in ("mp4", "webm", "quicktime")),
    }
)
"""Media types that cannot contain a script. A stored file of any other type is a download."""

EVENT_STREAM_CONTENT: dict[str, Any] = {"text/event-stream": {}}
"""The OpenAPI `content` of a response from `make_sse_response`."""

UNEXPECTED_ERROR_MESSAGE = "The run failed with an unexpected exception. See the server log."
"""What a client receives instead of the text of an exception from the application's code."""


class ShuttingDownError(errors.FoveateError):
    """The server is shutting down, and has not acted on the request."""


_ERRORS_BY_STATUS: dict[int, tuple[type[Exception], ...]] = {
    400: (
        errors.InvalidMediaError,
        errors.MediaFetchError,
        errors.UnsupportedModalityError,
        errors.InvalidToolResultError,
    ),
    404: (errors.RunNotFoundError, errors.BlobNotFoundError),
    409: (errors.RunBusyError, errors.RunStateError, errors.RunConflictError),
    413: (errors.MediaLimitError,),
    415: (errors.MissingExtraError,),
    422: (errors.MediaRejectedError,),
    502: (errors.ProviderError, errors.MediaNotSeenError, errors.OutputError),
    503: (errors.StoreError, errors.SchemaOutOfDateError, QueueFullError, ShuttingDownError),
}
_ERROR_FIELDS = (
    "run_id",
    "reason",
    "index",
    "scope",
    "limit",
    "actual",
    "modality",
    "media_ids",
    "is_transient",
)
_MAX_VALIDATION_ERRORS = 20
_RETRY_JITTER_SECONDS = 4


def get_status_code(error: Exception) -> int:
    """Return the HTTP status code for `error`, or 500 if its class has none."""
    if isinstance(error, errors.MediaFetchError) and error.reason in ("timeout", "http_status"):
        return 502
    return next(
        (status for status, classes in _ERRORS_BY_STATUS.items() if isinstance(error, classes)), 500
    )


def make_retry_headers(error: Exception) -> dict[str, str]:
    """Return `Retry-After` if the same request may succeed later. Jitter spreads the retries."""
    is_transient = isinstance(error, errors.ProviderError) and error.is_transient
    if not (
        is_transient or isinstance(error, errors.RunBusyError) or get_status_code(error) == 503
    ):
        return {}
    seconds = math.ceil(getattr(error, "retry_after", None) or 1)
    return {"Retry-After": str(seconds + random.randint(0, _RETRY_JITTER_SECONDS))}


def make_json_response(value: Any, status_code: int = 200) -> Response:
    """Return a response whose body is `value`, encoded as JSON by msgspec."""
    return Response(msgspec.json.encode(value), status_code, media_type="application/json")


def make_sse_response(
    events: AsyncIterator[RunEvent | dict[str, Any]], grace_seconds: float = 0
) -> Response:
    """Stream a run's events as server-sent events.

    Only journalled events have an SSE `id`, because only they can be replayed after a reconnect.

    Args:
        events: The events to send. A dict is a serialised `RunResult`, sent as a `result` event.
        grace_seconds: How long the response may continue after the server starts to shut down.

    Returns:
        A streaming response. If `events` raises `FoveateError`, it ends with a `failure` event.
    """

    async def encode_events() -> AsyncIterator[ServerSentEvent]:
        try:
            async for event in events:
                if isinstance(event, RunEvent):
                    yield _encode_event(event.type, event, event.seq)
                else:
                    yield _encode_event("result", event)
        except errors.FoveateError as error:
            # The type is not "error", because a browser's EventSource uses that type for a lost
            # connection.
            body = {"status": get_status_code(error), **_serialize_error(error)}
            yield _encode_event("failure", body)

    return EventSourceResponse(encode_events(), sep="\n", shutdown_grace_period=grace_seconds)


def _encode_event(event_type: str, data: Any, seq: int | None = None) -> ServerSentEvent:
    event_id = str(seq) if seq else None
    return ServerSentEvent(
        msgspec.json.encode(data).decode(), event=event_type, id=event_id, sep="\n"
    )


def _serialize_error(error: errors.FoveateError) -> dict[str, Any]:
    fields = {
        name: value for name in _ERROR_FIELDS if (value := getattr(error, name, None)) is not None
    }
    return {"error": type(error).__name__, "detail": str(error), **fields}


class ErrorHandlingRoute(APIRoute):
    """A route that converts errors to JSON, so the including app needs no exception handlers."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Match `%2F` as part of a parameter. In ASGI's decoded path it is a separator."""
        raw_path = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0]
        if "%2f" not in raw_path.lower():
            return super().matches(scope)
        segments = (unquote(s).replace("%", "%25").replace("/", "%2F") for s in raw_path.split("/"))
        match, child_scope = super().matches({**scope, "path": "/".join(segments)})
        parameters = child_scope.get("path_params", {})
        for name in parameters.keys() & {"run_id", "conversation_id"}:
            parameters[name] = unquote(parameters[name])
        return match, child_scope

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return FastAPI's handler, wrapped to catch `FoveateError` and validation errors."""
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            headers = {}
            try:
                return await handler(request)
            except errors.FoveateError as error:
                body, status_code = _serialize_error(error), get_status_code(error)
                headers = make_retry_headers(error)
            except RequestValidationError as error:
                # FastAPI's default response echoes the input, which may be an entire file.
                details = [
                    {key: detail[key] for key in ("loc", "msg", "type")}
                    for detail in error.errors()[:_MAX_VALIDATION_ERRORS]
                ]
                body, status_code = {"error": "InvalidRequest", "detail": details}, 422
            return Response(json.dumps(body), status_code, headers, "application/json")

        return handle_request
