"""Admission control: bounds the work in flight, and queues the rest."""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from foveate.concurrency.forking import reset_after_fork
from foveate.core.errors import FoveateError


class QueueFullError(FoveateError):
    """The queue already has `max_waiting` tasks."""


@dataclass(slots=True, eq=False)
class _Ticket:
    size: int
    owner: Hashable
    admitted: Future[None] = field(default_factory=Future)


class AdmissionQueue:
    """A weighted semaphore that works across threads and event loops, and is fair to owners.

    A task that is larger than `capacity` runs when no other large task does. Large tasks are
    admitted in arrival order, except that an owner who is being served, or just was, goes last.

    Args:
        capacity: The limit on the total size of the large tasks in flight.
        small_size: A task up to this size never waits for capacity, only for a task slot.
        max_tasks: The limit on tasks in flight.
        max_tasks_per_owner: The limit for one owner, which leaves slots for the others.
        max_waiting: The limit on queued tasks, or None for no limit.
    """

    def __init__(
        self,
        *,
        capacity: int,
        small_size: int,
        max_tasks: int,
        max_tasks_per_owner: int,
        max_waiting: int | None = None,
    ) -> None:
        self._capacity, self._small_size, self._max_waiting = capacity, small_size, max_waiting
        self._max_tasks, self._max_tasks_per_owner = max_tasks, max_tasks_per_owner
        self._reset_state()
        reset_after_fork(self, AdmissionQueue._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Ticket] = []
        self._task_counts: Counter[Hashable] = Counter()
        self._admitted_size = 0
        self._last_large_owner: Hashable = object()

    @asynccontextmanager
    async def admit_task(self, size: int, owner: Hashable = None) -> AsyncIterator[None]:
        """Wait until the task may run.

        Raises:
            QueueFullError: If the task would have to wait, and the queue is full.
        """
        ticket = _Ticket(0 if size <= self._small_size else size, owner)
        with self._lock:
            self._waiting.append(ticket)
            self._admit_waiting()
            is_full = self._max_waiting is not None and len(self._waiting) > self._max_waiting
        try:
            if not ticket.admitted.done():
                if is_full:
                    raise QueueFullError(
                        f"The queue is full: {self._max_waiting} requests are waiting. Retry later."
                    )
                await asyncio.shield(asyncio.wrap_future(ticket.admitted))
            yield
        finally:
            with self._lock:
                if ticket.admitted.done():
                    self._task_counts -= Counter([owner])
                    self._admitted_size -= ticket.size
                else:
                    self._waiting.remove(ticket)
                self._admit_waiting()

    def _is_owner_served(self, ticket: _Ticket) -> bool:
        return ticket.owner in self._task_counts or ticket.owner == self._last_large_owner

    def _admit_waiting(self) -> None:
        is_capacity_reserved = False
        for ticket in sorted(self._waiting, key=self._is_owner_served):
            if self._task_counts.total() >= self._max_tasks:
                return
            if self._task_counts[ticket.owner] >= self._max_tasks_per_owner:
                continue
            if ticket.size:
                fits = (
                    not self._admitted_size or self._admitted_size + ticket.size <= self._capacity
                )
                # A task that waits for capacity would starve if later ones overtook it.
                if is_capacity_reserved := is_capacity_reserved or not fits:
                    continue
                self._last_large_owner = ticket.owner
            self._waiting.remove(ticket)
            self._task_counts[ticket.owner] += 1
            self._admitted_size += ticket.size
            ticket.admitted.set_result(None)
