"""Runs transactions on threads, so that no event loop blocks on a disk or a database server."""

import asyncio
import random
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from foveate.concurrency.cancellation import is_cancelling, shield_until_done
from foveate.concurrency.forking import reset_after_fork
from foveate.core.errors import StoreError
from foveate.core.sanitize import replace_surrogates
from foveate.store import schema
from foveate.store.connection_pool import ConnectionPool
from foveate.store.drivers import Connection, get_driver

T = TypeVar("T")
Transaction = Callable[[Connection], T]
"""The body of a transaction. It may be retried, even after a commit whose acknowledgement was
lost, so it must be idempotent and modify nothing but the database."""

CANCELLATION_GRACE_SECONDS = 2.5
"""How long a cancelled task continues a write that it has begun."""

_POSTGRES_CONNECTION_COUNT = 8
# A lock is retried for longer than a frozen client can retain one.
_RETRY_SECONDS = {"unreachable": 10.0, "locked": 40.0}
_MAX_RETRY_SECONDS = 300
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0
_MAX_ID_LENGTH = 255
# The hashes of the URLs at which this process has reached a server.
_reached_urls: set[int] = set()


class Database:
    """Connects on first use, works from any event loop, and retries transient errors.

    Attributes:
        kind: "memory", "sqlite" or "postgres".
        lease_expires_at: The `time.monotonic()` until which this process has a valid lease.
            A transient error is retried at least until then, because a run depends on it.
    """

    def __init__(self, url: str | None) -> None:
        self.kind, connect = get_driver(url)
        create_pool = partial(ConnectionPool, self.kind, connect)
        is_postgres = self.kind == "postgres"
        self._writers = create_pool(_POSTGRES_CONNECTION_COUNT if is_postgres else 1)
        self._readers = create_pool(2) if self.kind == "sqlite" else self._writers
        self._renewals = create_pool(1) if is_postgres else self._readers
        self._probes = create_pool(1) if is_postgres else self._readers
        self._schema_checked, self._url_hash = False, hash(url)
        self._reset_process_state()
        reset_after_fork(self, Database._reset_process_state)

    def _reset_process_state(self) -> None:
        self._pending_writes: deque[tuple[Transaction[Any], Future[Any]]] = deque()
        self._schema_lock = threading.Lock()
        self.lease_expires_at = 0.0

    async def read(self, transaction: Transaction[T]) -> T:
        """Run a read-only transaction and return its result."""
        return await self._retry(partial(self._start, self._readers, transaction, False))

    async def write(self, transaction: Transaction[T], *, shield: bool = False) -> T:
        """Run a transaction and return its result once the changes are durable.

        With `shield`, cancellation is deferred, so that the caller learns the outcome.
        """
        return await self._retry(partial(self.start_write, transaction), shield)

    def start_write(self, transaction: Transaction[T]) -> Future[T]:
        """Schedule one attempt at a write transaction, from any thread."""
        if self.kind != "sqlite":
            return self._start(self._writers, transaction, True)
        future: Future[T] = Future()
        self._pending_writes.append((transaction, future))
        self._writers.executor.submit(self._commit_pending_writes)
        return future

    def run_lease_transaction(self, transaction: Transaction[T], *, write: bool) -> T:
        """Block for one attempt. On Postgres it has a connection that no other work can occupy."""
        if write and self.kind == "sqlite":
            return self.start_write(transaction).result()
        return self._start(self._renewals, transaction, write).result()

    async def check_connection(self) -> None:
        """Make one attempt at a query, on a connection that does not queue behind other work."""
        query = "SELECT 1 FROM foveate_store"
        await asyncio.wrap_future(self._start(self._probes, lambda db: db.execute(query), False))

    async def run_schema_transaction(self, transaction: Transaction[T], *, write: bool) -> T:
        """Run a transaction without requiring the schema to be current."""
        pool = self._writers
        return await self._retry(
            partial(pool.executor.submit, self._run_transaction, pool, transaction, write)
        )

    def start_maintenance(self, operation: Callable[[Any], T]) -> Future[T]:
        """Schedule `operation` on a writer's connection, outside any transaction."""
        return self._writers.executor.submit(self._run_transaction, self._writers, operation, None)

    async def close(self) -> None:
        """Close idle connections, unless closing would destroy an in-memory database."""

        def close_pools() -> None:
            for pool in (self._writers, self._readers, self._renewals, self._probes):
                pool.close_idle_connections()

        if self.kind != "memory":
            await asyncio.wrap_future(self._writers.executor.submit(close_pools))

    def _start(self, pool: ConnectionPool, transaction: Transaction[T], write: bool) -> Future[T]:
        return pool.executor.submit(self._run_checked, pool, transaction, write)

    async def _retry(self, start_attempt: Callable[[], Future[T]], shield: bool = False) -> T:
        """Back off on the event loop, so that a waiting transaction occupies no connection."""
        started_at, backoff = time.monotonic(), _INITIAL_BACKOFF_SECONDS
        final_deadline = started_at + _MAX_RETRY_SECONDS
        wait: Callable[[Future[T]], Awaitable[T]] = asyncio.wrap_future
        if shield:
            wait = shield_until_done
        while True:
            try:
                return await wait(start_attempt())
            except StoreError as error:
                # If the server has never been reached, the URL is probably wrong.
                if error.reason not in _RETRY_SECONDS or self._url_hash not in _reached_urls:
                    raise
                now = time.monotonic()
                if is_cancelling():
                    final_deadline = min(final_deadline, now + CANCELLATION_GRACE_SECONDS)
                deadline = max(started_at + _RETRY_SECONDS[error.reason], self.lease_expires_at)
                if now + backoff > min(deadline, final_deadline):
                    raise
            delay = asyncio.sleep(backoff * random.uniform(0.5, 1))
            await (shield_until_done(delay) if shield else delay)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _commit_pending_writes(self) -> None:
        """Group commit: all writes that were queued during the previous fsync share the next."""
        batch = [self._pending_writes.popleft() for _ in range(len(self._pending_writes))]
        batch = [(body, future) for body, future in batch if future.set_running_or_notify_cancel()]
        run_write = partial(self._run_checked, self._writers, write=True)
        if len(batch) > 1:
            # If one write fails, the batch is rolled back and each write runs separately below.
            with suppress(Exception):
                results = run_write(lambda db: [body(db) for body, _ in batch])
                for (_, future), result in zip(batch, results, strict=True):
                    future.set_result(result)
                return
        for body, future in batch:
            try:
                future.set_result(run_write(body))
            except Exception as error:
                future.set_exception(error)

    def _run_checked(self, pool: ConnectionPool, transaction: Transaction[T], write: bool) -> T:
        """Run `transaction`. The first call checks the schema version, and migrates SQLite."""
        with self._schema_lock:
            if not self._schema_checked:
                status = self._run_transaction(pool, schema.get_status, False)
                if status.found < status.expected and self.kind != "postgres":
                    status = self._run_transaction(pool, schema.migrate, True)
                schema.require_current(status)
                self._schema_checked = True
        return self._run_transaction(pool, transaction, write)

    def _run_transaction(
        self, pool: ConnectionPool, transaction: Transaction[T], write: bool | None
    ) -> T:
        """Run `transaction` on a pooled connection, in autocommit mode if `write` is None."""
        result: T = pool.call_with_connection(self._execute_transaction, transaction, write)
        return result

    def _execute_transaction(
        self, db: Connection, transaction: Transaction[T], write: bool | None
    ) -> T:
        if self.kind == "postgres":
            _reached_urls.add(self._url_hash)
        try:
            if write is None:
                return transaction(db)
            db.begin_transaction(write)
            result = transaction(db)
            db.execute("COMMIT")
            return result
        except Exception as error:
            with suppress(db.error_type):
                db.execute("ROLLBACK")
            if isinstance(error, db.error_type):
                raise db.convert_error(error) from None
            raise


def sanitize_column_text(text: str) -> str:
    """Replace NUL, which Postgres rejects, and lone surrogates, which both databases reject."""
    return replace_surrogates(text).replace("\0", "\ufffd")


def validate_id(parameter_name: str, value: object) -> None:
    """Raise `ValueError` unless `value` is a valid run id or tenant id."""
    if not isinstance(value, str):
        actual = type(value).__name__
    elif not 0 < len(value) <= _MAX_ID_LENGTH:
        actual = f"{len(value)} characters"
    elif not value.isprintable():
        actual = "an unprintable character"
    else:
        return
    raise ValueError(
        f"{parameter_name} must be a string of 1 to {_MAX_ID_LENGTH} printable characters, "
        f"got {actual}."
    )


def encode_tenant(tenant_id: str | None) -> str:
    """Return the value of the `tenant` column. None becomes "", which is never a valid id."""
    if tenant_id is None:
        return ""
    validate_id("tenant_id", tenant_id)
    return tenant_id
