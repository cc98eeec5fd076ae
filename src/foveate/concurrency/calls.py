"""Calls a user's functions, which may be synchronous or asynchronous, and closes their objects."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync function on a new daemon thread.

    A thread pool is unsuitable: a call that outlives its timeout would occupy a pool thread
    indefinitely and prevent the process from exiting.
    """
    if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        return await function(*args, **kwargs)
    future: Future[Any] = Future()

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                value = function(*args, **kwargs)
                # A generator or cursor blocks during iteration, so consume it on this thread.
                future.set_result(list(value) if isinstance(value, Iterator) else value)
            except StopIteration:
                # An asyncio future rejects StopIteration, and would then never complete.
                future.set_exception(RuntimeError("The function raised StopIteration."))
            except BaseException as error:
                future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run_function,), daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


async def close_resources(*resources: object) -> None:
    """Await the `aclose` method of each resource that has one, such as a provider or a tool."""
    for resource in resources:
        if aclose := getattr(resource, "aclose", None):
            await aclose()
