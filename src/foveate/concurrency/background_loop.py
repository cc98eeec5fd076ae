"""The process's one background event loop, which serves `run_sync` and MCP connections.

A single long-lived loop lets connections outlive the call, task or loop that opened them.
"""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_THREAD_NAME = "foveate-background"
_EXIT_TIMEOUT_SECONDS = 10
_INTERRUPT_TIMEOUT_SECONDS = 5

# By process id, because a forked child may inherit a lock that is held.
_start_locks: dict[int, threading.Lock] = {}
_exit_callbacks: list[Callable[[], Awaitable[None]]] = []


def add_exit_callback(callback: Callable[[], Awaitable[None]]) -> None:
    """Run `callback` on the background loop at interpreter exit, if that loop was started."""
    _exit_callbacks.append(callback)


def is_background_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


async def run_in_background(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on the background loop, from any event loop."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _get_loop()))


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion from synchronous code, even under another event loop."""
    if is_background_thread():
        coroutine.close()
        raise RuntimeError("run_sync cannot be called from an async tool. Await run() there.")
    finished = threading.Event()

    async def run_and_signal() -> T:
        try:
            return await coroutine
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(run_and_signal(), _get_loop())
    try:
        return future.result()
    except KeyboardInterrupt:
        # Wait for the run to record its cancellation before the interrupt ends the process.
        future.cancel()
        finished.wait(_INTERRUPT_TIMEOUT_SECONDS)
        raise


def _get_loop() -> asyncio.AbstractEventLoop:
    with _start_locks.setdefault(os.getpid(), threading.Lock()):
        return _start_loop(os.getpid())


@functools.cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Cached by `pid`, because the loop's thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()

    async def close_connections() -> None:
        for callback in _exit_callbacks:
            await callback()
        await loop.shutdown_asyncgens()

    @atexit.register
    def shut_down() -> None:
        if os.getpid() == pid:
            with suppress(TimeoutError):
                closing = asyncio.run_coroutine_threadsafe(close_connections(), loop)
                closing.result(_EXIT_TIMEOUT_SECONDS)

    return loop
