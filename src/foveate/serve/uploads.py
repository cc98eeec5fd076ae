"""Admission control for request bodies, which bounds the uploads that are in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from fastapi import HTTPException, Request
from starlette.types import Message

from foveate.concurrency.admission import AdmissionQueue

_SMALL_BODY_BYTES = 2**18
_MAX_ACTIVE_PER_TENANT = 128
_MAX_WAITING_PER_TENANT = 64
# The process admits and queues this many times the number of requests that one tenant may.
_TOTAL_REQUEST_FACTOR = 4
_INITIAL_READ_SECONDS = 30
_MIN_BYTES_PER_SECOND = 2**14


class UploadLimiter:
    """Delays the reading of a request's body until there is memory for it.

    Args:
        max_upload_bytes: The limit on the total size of the bodies in flight. One tenant may use
            half of it, so that its slow files cannot delay another tenant's uploads.
        max_body_bytes: The limit on one body, which is reserved for a body of unknown length.
    """

    def __init__(self, max_upload_bytes: int, max_body_bytes: int) -> None:
        self._max_upload_bytes, self.max_body_bytes = max_upload_bytes, max_body_bytes
        self._shared_queue = _create_queue(max_upload_bytes, _TOTAL_REQUEST_FACTOR)
        self._tenant_queues: WeakValueDictionary[str | None, AdmissionQueue] = WeakValueDictionary()

    @asynccontextmanager
    async def admit_request(
        self, request: Request, tenant_id: str | None
    ) -> AsyncIterator[Request]:
        """Reserve memory for an authorised request. Leave the block once its input is stored.

        Yields:
            A request from which to read the body. Reading raises `HTTPException` with status 408
            if the client is too slow, because it would otherwise retain its reservation.

        Raises:
            QueueFullError: If too many requests are already waiting.
        """
        size = int(request.headers.get("content-length", self.max_body_bytes))
        if size > self.max_body_bytes:  # The first read rejects it with 413, so it must not wait.
            size = 0
        tenant_queue = self._tenant_queues.setdefault(
            tenant_id, _create_queue(self._max_upload_bytes // 2, 1)
        )
        async with tenant_queue.admit_task(size), self._shared_queue.admit_task(size, tenant_id):
            yield _add_read_deadline(request)


def _create_queue(capacity: int, request_factor: int) -> AdmissionQueue:
    return AdmissionQueue(
        capacity=capacity,
        small_size=_SMALL_BODY_BYTES,
        max_tasks=_MAX_ACTIVE_PER_TENANT * request_factor,
        max_tasks_per_owner=_MAX_ACTIVE_PER_TENANT,
        max_waiting=_MAX_WAITING_PER_TENANT * request_factor,
    )


def _add_read_deadline(request: Request) -> Request:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _INITIAL_READ_SECONDS
    chunks = request.stream()  # This replays the body if `authorize` has already read it.

    async def receive_message() -> Message:
        nonlocal deadline
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks)
        except TimeoutError:
            detail = f"The body must arrive at {_MIN_BYTES_PER_SECOND:,} bytes a second or more."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        # The cap prevents a fast start from earning the time for a long stall.
        deadline = min(
            deadline + len(chunk) / _MIN_BYTES_PER_SECOND,
            loop.time() + _INITIAL_READ_SECONDS,
        )
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    return Request(request.scope, receive_message)
