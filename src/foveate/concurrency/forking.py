"""Resets process-local state after `os.fork()`, which copies locks but not their threads."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def reset_after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in each forked child. `reset` must not reference `owner` itself."""
    _resets[owner] = reset


class ProcessLock:
    """A thread lock that a forked child does not inherit in the locked state."""

    def __init__(self) -> None:
        self._replace_lock()
        reset_after_fork(self, ProcessLock._replace_lock)

    def _replace_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _run_resets() -> None:
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_run_resets)
