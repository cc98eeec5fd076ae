"""Runs blocking transactions on threads, with connections that never cross a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import TypeVar

from foveate.concurrency.forking import reset_after_fork
from foveate.store.drivers import Connection

T = TypeVar("T")

# Retained in a forked child, because closing one would end the parent's Postgres session.
_inherited_connections: list[Connection] = []


class ConnectionPool:
    """Up to `size` threads and as many connections, each opened on first use.

    Attributes:
        executor: The threads on which `call_with_connection` is called.
    """

    def __init__(self, kind: str, connect: Callable[[], Connection], size: int) -> None:
        self._kind, self._connect, self._size = kind, connect, size
        self._idle_connections: list[Connection] = []
        self.executor = ThreadPoolExecutor(size, "foveate-store")
        weakref.finalize(self, _close_connections, self._idle_connections)
        reset_after_fork(self, ConnectionPool._reset_in_child)
        if kind == "sqlite":
            _fork_barrier.file_pools.add(self)

    def call_with_connection(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` with an idle connection or a new one, followed by `arguments`."""
        with nullcontext() if self._kind == "postgres" else _fork_barrier:
            try:
                db = self._idle_connections.pop()
            except IndexError:
                db = self._connect()
            try:
                return function(db, *arguments)
            finally:
                self._idle_connections.append(db)

    def close_idle_connections(self) -> None:
        """Close the connections that no transaction is using."""
        _close_connections(self._idle_connections)

    def _reset_in_child(self) -> None:
        self.executor = ThreadPoolExecutor(self._size, "foveate-store")
        if self._kind == "postgres":
            _inherited_connections.extend(self._idle_connections)
            self._idle_connections.clear()


class _ForkBarrier:
    """Makes a fork wait for SQLite transactions, and closes the SQLite files first.

    SQLite records its file locks per process, and a child inherits that record without the locks.
    Even a new connection in the child would then write to a log that the parent may delete.
    """

    def __init__(self) -> None:
        self.file_pools: weakref.WeakSet[ConnectionPool] = weakref.WeakSet()
        self.reset_locks()

    def reset_locks(self) -> None:
        self._entry_lock, self._condition = threading.Lock(), threading.Condition()
        self._transaction_count = 0

    def __enter__(self) -> None:
        with self._entry_lock, self._condition:
            self._transaction_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._condition:
            self._transaction_count -= 1
            self._condition.notify()

    def prepare_fork(self) -> None:
        self._entry_lock.acquire()
        with self._condition:
            self._condition.wait_for(lambda: not self._transaction_count)
        for pool in list(self.file_pools):
            pool.close_idle_connections()

    def resume_transactions(self) -> None:
        self._entry_lock.release()


def _close_connections(connections: list[Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


_fork_barrier = _ForkBarrier()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=_fork_barrier.prepare_fork,
        after_in_parent=_fork_barrier.resume_transactions,
        after_in_child=_fork_barrier.reset_locks,
    )
