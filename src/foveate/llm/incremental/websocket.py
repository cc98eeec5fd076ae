"""A WebSocket that outlives the request which opened it."""

import asyncio
import contextvars
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from foveate.llm.authentication import Headers
from foveate.llm.error_classification import AttemptError

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

    from foveate.llm.transport import Transport

_MAX_QUEUED_MESSAGES = 256


class WebSocket:
    """A connection with its own task, which also answers pings and notices a disconnect when idle.

    It belongs to the running event loop, which closes it on shutdown by cancelling the task.

    Attributes:
        opened_at: The monotonic time of construction.
    """

    def __init__(self, transport: "Transport", path: str, headers: Headers) -> None:
        self.opened_at = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._connection: ClientWebSocketResponse | None = None
        self._error = AttemptError("the WebSocket was closed.", transient=True)
        self._handshake_ended = asyncio.Event()
        self._messages: asyncio.Queue[bytes | None] = asyncio.Queue(_MAX_QUEUED_MESSAGES)
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closing = False
        # An empty context, so that the task does not retain the first run's context variables.
        self._task = self._loop.create_task(
            self._read_messages(transport, path, headers), context=contextvars.Context()
        )

    @property
    def is_usable(self) -> bool:
        """Whether it is open and belongs to the running event loop."""
        return self._loop is asyncio.get_running_loop() and not self._is_closing

    async def wait_until_open(self) -> None:
        """Raise `AttemptError` if the handshake fails."""
        await self._handshake_ended.wait()
        if self._connection is None:
            raise self._error

    async def send_message(self, message: bytes) -> None:
        """Send the UTF-8 text `message`, or raise `AttemptError`."""
        from aiohttp import WSMsgType

        assert self._connection is not None
        if self._idle_timer:
            self._idle_timer.cancel()
        with suppress(OSError):
            return await self._connection.send_frame(message, WSMsgType.TEXT)
        raise self._error

    async def receive_message(self) -> bytes:
        """Return the next message, or raise `AttemptError` if the connection has ended."""
        has_ended = self._is_closing and self._messages.empty()
        if has_ended or (message := await self._messages.get()) is None:
            raise self._error
        return message

    def close_after(self, idle_seconds: float) -> None:
        """Close the connection unless a message is sent within `idle_seconds`."""
        self._idle_timer = self._loop.call_later(
            idle_seconds, self.close, context=contextvars.Context()
        )

    def close(self) -> None:
        """Start to close the connection. Any thread may call this."""
        if not self._is_closing:
            self._is_closing = True
            with suppress(RuntimeError):  # A closed event loop has no connections.
                self._loop.call_soon_threadsafe(self._task.cancel)

    async def wait_until_closed(self) -> None:
        """Wait for the end of `close`, unless the connection belongs to another event loop."""
        if self._loop is asyncio.get_running_loop():
            await asyncio.wait([self._task])

    async def _read_messages(self, transport: "Transport", path: str, headers: Headers) -> None:
        try:
            async with transport.open_websocket(path, headers) as self._connection:
                self._handshake_ended.set()
                async for message in self._connection:
                    if isinstance(message.data, str):
                        await self._messages.put(message.data.encode())
        except AttemptError as error:
            self._error = error
        finally:
            self._is_closing = True
            self._handshake_ended.set()
            if self._idle_timer:
                self._idle_timer.cancel()
            if self._messages.empty():  # Only then can a receiver be waiting.
                self._messages.put_nowait(None)
