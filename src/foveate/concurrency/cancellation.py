"""Defers cancellation during a write, so that the caller always learns whether it committed."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class _UncancellableFuture(asyncio.Future[None]):
    """A future whose `cancel()` fails. The awaiting task gets `CancelledError` once it is done."""

    on_cancel: Callable[[], object] | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.on_cancel:
            self.on_cancel()
        return False


async def shield_until_done(
    operation: Future[T] | Coroutine[Any, Any, T], *, grace_seconds: float | None = None
) -> T:
    """Wait for `operation`. A cancellation that arrives meanwhile is raised at the next await.

    Raises:
        TimeoutError: `operation` was cancelled, `grace_seconds` after the current task was.
    """
    loop, done = asyncio.get_running_loop(), _UncancellableFuture()
    future = operation if isinstance(operation, Future) else loop.create_task(operation)
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
    if grace_seconds is not None:
        done.on_cancel = partial(loop.call_later, grace_seconds, future.cancel)
        if is_cancelling():
            done.on_cancel()
    try:
        await done
    except asyncio.CancelledError:
        if task := asyncio.current_task():
            task.uncancel()
            task.cancel()
    if grace_seconds is not None and future.cancelled():
        raise TimeoutError
    return future.result()


def is_cancelling() -> bool:
    """Return whether cancellation of the current task has been requested."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def raise_if_cancelled() -> None:
    """Deliver a cancellation that `shield_until_done` deferred."""
    if is_cancelling():
        await asyncio.sleep(0)
