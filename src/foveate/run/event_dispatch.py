"""Creates a run's events, and delivers them to notifiers in order."""

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from foveate.core.entries import Entry, RequestSummary
from foveate.core.events import RunEvent
from foveate.core.messages import ServerToolCall, ServerToolResult

logger = logging.getLogger("foveate")

Notifier = Callable[[RunEvent], Awaitable[None] | None]
EventCallback = Callable[[RunEvent], None]


class EventEmitter:
    """Emits the events of one run."""

    def __init__(self, run_id: str, tenant_id: str | None, callback: EventCallback) -> None:
        self._run_id, self._tenant_id, self._callback = run_id, tenant_id, callback
        self._text_deltas: list[str] = []
        self.has_unrecorded_deltas = False

    @property
    def partial_text(self) -> str:
        """The streamed text of a reply that has not been recorded."""
        return "".join(self._text_deltas)

    def clear_deltas(self) -> None:
        self.has_unrecorded_deltas = False
        self._text_deltas.clear()

    def emit_entry(self, entry: Entry, at: float, seq: int) -> None:
        self._callback(RunEvent.from_entry(entry, self._run_id, at, seq, self._tenant_id))

    def emit_server_part(self, part: ServerToolCall | ServerToolResult) -> None:
        type = "server_tool_call" if isinstance(part, ServerToolCall) else "server_tool_result"
        self.has_unrecorded_deltas = True
        self._callback(
            RunEvent(type, self._run_id, time.time(), tenant_id=self._tenant_id, part=part)
        )

    def emit_progress(self, type: str, text: str = "", entry: RequestSummary | None = None) -> None:
        if type == "text_delta":
            self._text_deltas.append(text)
        if type == "retry":
            self.clear_deltas()
        self.has_unrecorded_deltas |= type.endswith("_delta")
        event = RunEvent(type, self._run_id, time.time(), None, entry, text, self._tenant_id)
        self._callback(event)


class EventDispatcher:
    """A context manager that provides an event callback, and awaits async notifiers on exit.

    A notifier's exception is logged, and never stops the run.
    """

    def __init__(self, notifiers: Sequence[Notifier]) -> None:
        self._notifiers = notifiers
        self._awaitables: list[Awaitable[None]] = []
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> EventCallback:
        return self._dispatch_event

    async def __aexit__(self, *exception: object) -> None:
        if self._task:
            await self._task

    def _dispatch_event(self, event: RunEvent) -> None:
        for notifier in self._notifiers:
            try:
                if inspect.isawaitable(result := notifier(event)):
                    self._awaitables.append(result)
            except Exception as error:
                logger.warning("A notifier raised %s.", type(error).__name__)
        if self._awaitables and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._await_notifiers())

    async def _await_notifiers(self) -> None:
        while self._awaitables:
            batch, self._awaitables = self._awaitables, []
            for awaitable in batch:
                try:
                    await awaitable
                except Exception as error:
                    logger.warning("A notifier raised %s.", type(error).__name__)
