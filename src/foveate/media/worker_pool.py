"""Runs converters in warm worker processes, each call with a time limit and a memory limit.

The pool libraries do not fit. Those built on `multiprocessing` import `__main__` again, cannot
start from a daemonic process and pass on the whole environment, and loky cannot kill one task.

Memory is limited by polling resident size, not by `setrlimit`. When an allocation fails, PDFium
skips the object that it was drawing, which would turn the limit into a silently wrong page.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from foveate.concurrency.admission import AdmissionQueue
from foveate.concurrency.calls import call_function
from foveate.core.errors import FoveateError, MediaLimitError
from foveate.media.worker_process import WorkerExitedError, WorkerProcess

T = TypeVar("T")

WORKER_LIMIT_SCOPES = ("conversion_seconds", "conversion_memory_bytes", "conversion_crash")

_MEBIBYTE = 2**20
# The limit on the estimated memory of the calls in flight, not counting the small ones.
_ADMITTED_BYTES = 1024 * _MEBIBYTE
_SMALL_CALL_BYTES = 48 * _MEBIBYTE
# All busy workers together may exceed the memory limit of one call by this much.
_SHARED_HEADROOM_BYTES = 512 * _MEBIBYTE
_MAX_IDLE_WORKER_BYTES = 200 * _MEBIBYTE
_IDLE_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.02
_SPARE_WORKER_DELAY_SECONDS = 1.0


class WorkerLimits(NamedTuple):
    seconds: float
    memory_bytes: int


class _PreemptedError(Exception):
    """The call was killed because the workers together used too much memory."""


@dataclass(slots=True, eq=False)
class _Call:
    limits: WorkerLimits
    estimated_bytes: int
    worker: WorkerProcess | None = None
    started_at: float = 0.0
    stop_error: Exception | None = None


class WorkerPool:
    """Starts workers on demand and stops idle ones. It works from any thread and event loop."""

    def __init__(self) -> None:
        workers_per_tenant = min(8, max(3, os.cpu_count() or 1))
        self._admission = AdmissionQueue(
            capacity=_ADMITTED_BYTES,
            small_size=_SMALL_CALL_BYTES,
            max_tasks=2 * workers_per_tenant + 2,
            max_tasks_per_owner=workers_per_tenant,
        )
        self._condition = threading.Condition()
        self._workers: set[WorkerProcess] = set()
        self._idle_since: dict[WorkerProcess, float] = {}
        self._running_calls: set[_Call] = set()
        self._is_monitoring = False
        self._is_starting_spare = False

    async def run_function(
        self,
        function: Callable[..., T],
        *arguments: Any,
        limits: WorkerLimits,
        estimated_bytes: int,
        tenant_id: str | None = None,
    ) -> T:
        """Call a module-level function in a worker. Cancellation kills that worker.

        Raises:
            MediaLimitError: If the call exceeds `limits`, or crashes its worker.
            FoveateError: Whatever `function` raises.
        """
        while True:
            call = _Call(limits, estimated_bytes)
            async with self._admission.admit_task(estimated_bytes, tenant_id):
                try:
                    result: T = await call_function(self._execute_call, call, function, arguments)
                    return result
                except _PreemptedError:
                    # Its estimate was too low, so it runs again without other large calls.
                    estimated_bytes = max(_ADMITTED_BYTES, limits.memory_bytes)
                finally:
                    with self._condition:
                        self._stop_call(call, WorkerExitedError())

    def detach_after_fork(self) -> None:
        for worker in self._workers:
            worker.detach_after_fork()

    def _execute_call(self, call: _Call, function: Any, arguments: tuple[Any, ...]) -> Any:
        worker, is_reusable = self._acquire_worker(call), True
        try:
            with self._condition:
                if call.stop_error:  # It was cancelled while the worker started.
                    raise call.stop_error
                call.worker, call.started_at = worker, time.monotonic()
                self._running_calls.add(call)
                self._condition.notify()
            try:
                return worker.execute_call(function, arguments, call.limits.seconds)
            except WorkerExitedError:
                is_reusable = False
                raise call.stop_error or _make_crash_error() from None
        finally:
            with self._condition:
                self._running_calls.discard(call)
                was_killed = call.worker is not None and call.stop_error is not None
                call.worker = None
            self._release_worker(worker, is_reusable and not was_killed)

    def _acquire_worker(self, call: _Call) -> WorkerProcess:
        while True:
            with self._condition:
                # A large call often uses up its worker, so in a busy pool it leaves a warm one.
                is_large = call.estimated_bytes > _SMALL_CALL_BYTES
                reserved_count = int(is_large and bool(self._running_calls))
                # The most recently used worker has imported the most converters.
                has_idle = len(self._idle_since) > reserved_count
                worker = self._idle_since.popitem()[0] if has_idle else None
            if worker is None:
                return self._start_worker()
            if worker.is_alive:
                return worker
            self._close_worker(worker)

    def _start_worker(self) -> WorkerProcess:
        worker = WorkerProcess()
        with self._condition:
            self._workers.add(worker)
            if not self._is_monitoring:
                self._is_monitoring = True
                threading.Thread(
                    target=self._monitor_workers, name="foveate-workers", daemon=True
                ).start()
        try:
            worker.wait_until_ready()
        except FoveateError:
            self._close_worker(worker)
            raise
        return worker

    def _start_spare_worker(self) -> None:
        with suppress(FoveateError, OSError):  # A call that needs a worker reports the failure.
            self._release_worker(self._start_worker(), is_reusable=True)
            self._is_starting_spare = False

    def _release_worker(self, worker: WorkerProcess, is_reusable: bool) -> None:
        if is_reusable and worker.get_memory_bytes() <= _MAX_IDLE_WORKER_BYTES:
            with self._condition:
                self._idle_since[worker] = time.monotonic()
        else:
            self._close_worker(worker)

    def _close_worker(self, worker: WorkerProcess) -> None:
        worker.close()
        with self._condition:
            self._workers.discard(worker)

    def _stop_call(self, call: _Call, error: Exception) -> None:
        call.stop_error = call.stop_error or error
        self._running_calls.discard(call)
        if call.worker:
            call.worker.kill()

    def _monitor_workers(self) -> None:
        with self._condition:
            while self._workers:
                self._condition.wait(_POLL_SECONDS if self._running_calls else 5)
                now = time.monotonic()
                self._enforce_limits(now)
                for worker, idle_since in list(self._idle_since.items()):
                    if now - idle_since > _IDLE_TIMEOUT_SECONDS:
                        del self._idle_since[worker]
                        self._close_worker(worker)
                # While a slow file occupies the warm worker, prepare one for the next file.
                is_slow = any(
                    now - call.started_at > _SPARE_WORKER_DELAY_SECONDS
                    for call in self._running_calls
                )
                if is_slow and not self._idle_since and not self._is_starting_spare:
                    self._is_starting_spare = True
                    threading.Thread(target=self._start_spare_worker, daemon=True).start()
            self._is_monitoring = False

    def _enforce_limits(self, now: float) -> None:
        memory: dict[_Call, int] = {}
        for call in list(self._running_calls):
            seconds, limits = now - call.started_at, call.limits
            if call.worker is None or seconds < _POLL_SECONDS / 2:
                continue
            if seconds > limits.seconds:
                self._stop_call(call, _make_limit_error("seconds", limits.seconds, seconds))
            elif (used_bytes := call.worker.get_memory_bytes()) > limits.memory_bytes:
                error = _make_limit_error("memory_bytes", limits.memory_bytes, used_bytes)
                self._stop_call(call, error)
            else:
                memory[call] = used_bytes
        if len(memory) > 1:
            shared_limit = max(call.limits.memory_bytes for call in memory) + _SHARED_HEADROOM_BYTES
            if sum(memory.values()) > shared_limit:
                largest = max(memory, key=lambda call: memory[call] - call.estimated_bytes)
                self._stop_call(largest, _PreemptedError())


def _make_limit_error(unit: str, limit: float, actual: float) -> MediaLimitError:
    # The message omits `actual`, which varies, because it may become a stored placeholder.
    return MediaLimitError(
        f"Converting the file exceeded max_conversion_{unit}={limit:,.10g}. "
        "Send a smaller or simpler file, or raise that MediaPolicy limit.",
        scope=f"conversion_{unit}",
        limit=limit,
        actual=actual,
    )


def _make_crash_error() -> MediaLimitError:
    return MediaLimitError(
        "The process that was converting the file crashed. Send a simpler file, or save it again.",
        scope="conversion_crash",
    )


_pool = WorkerPool()
_inherited_pools: list[WorkerPool] = []


def get_worker_pool() -> WorkerPool:
    return _pool


def _replace_pool_after_fork() -> None:
    global _pool
    _pool.detach_after_fork()
    # Finalizing a pipe needs its lock, which a thread of the parent may have held at the fork.
    _inherited_pools.append(_pool)
    _pool = WorkerPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_pool_after_fork)
