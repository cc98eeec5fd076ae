"""A run as a stream of events. The run executes in its own task, which the stream controls."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from foveate.concurrency.cancellation import is_cancelling
from foveate.core.errors import RunBusyError, RunStateError
from foveate.core.events import RunEvent
from foveate.run.commands import RunCommand
from foveate.run.config import AgentCaches, AgentConfig
from foveate.run.context import RunContext
from foveate.run.control import TaskControl
from foveate.run.event_dispatch import EventDispatcher
from foveate.run.lifecycle import RunExecutor
from foveate.run.result import RunResult
from foveate.run.session import RunSession

_TOOL_POLL_SECONDS = 0.01


class RunStream:
    """An async iterator of `RunEvent` objects, which can be consumed once.

    The run starts when iteration does. Leaving the iteration early cancels the run.

    Attributes:
        run_id: The run's id.
        tenant_id: The tenant that owns the run.
    """

    def __init__(
        self,
        config: AgentConfig,
        caches: AgentCaches,
        run_id: str,
        tenant_id: str | None,
        command: RunCommand,
        active_streams: "set[RunStream]",
    ) -> None:
        self.run_id, self.tenant_id = run_id, tenant_id
        self._config, self._caches, self._active_streams = config, caches, active_streams
        self._command: RunCommand | None = command
        self._events: asyncio.Queue[RunEvent | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._executor: RunExecutor | None = None
        self._control: TaskControl | None = None
        self._result: RunResult | None = None
        self._error: BaseException | None = None
        self._stop_reason: str | None = None
        self._discard_events = False

    @property
    def result(self) -> RunResult:
        """The result, once the run has paused or ended.

        Raises:
            RunStateError: If the run is still executing.
        """
        if self._result is None and self._executor and self._executor.is_closed:
            return self._executor.get_result()
        if self._result is None:
            raise RunStateError("The run has no result yet. Read the stream to its end first.")
        return self._result

    def __aiter__(self) -> AsyncIterator[RunEvent]:
        return _StreamIterator(self)

    async def __anext__(self) -> RunEvent:
        if command := self._command:
            self._command = None
            self._task = asyncio.create_task(self._execute_command(_release_after_use(command)))
            self._task.add_done_callback(self._on_task_done)
            self._active_streams.add(self)
        if self._task is None or (
            self._task.done() and self not in self._active_streams and self._events.empty()
        ):
            raise StopAsyncIteration
        try:
            event = await self._events.get()
        except asyncio.CancelledError:
            await self._stop_and_wait("interrupt")
            raise
        if event:
            return event
        raise self._error or StopAsyncIteration

    async def drain(self) -> RunResult:
        """Execute the run and discard its events.

        Returns:
            The result, once the run has paused or ended.
        """
        self._discard_events = True
        async for _ in self:
            pass
        return self.result

    async def text(self) -> AsyncIterator[str]:
        """Iterate over the answer's text only.

        Yields:
            Each text delta. Text that preceded a `retry` event is not retracted, so iterate over
            the events if that matters.
        """
        async for event in self:
            if event.type == "text_delta":
                yield event.text

    async def aclose(self) -> None:
        """Cancel the run if it is still executing."""
        await self._stop_and_wait("interrupt" if is_cancelling() else "cancel")

    async def suspend(self, grace_seconds: float = 0) -> None:
        """Stop executing and release the lease, so that any process can resume the run.

        Args:
            grace_seconds: How long the run may continue first. In the second half of that time it
                stops as soon as no tool is executing, so that it starts no tool that it cannot
                finish.
        """
        if grace_seconds > 0 and self._task:
            deadline = time.monotonic() + grace_seconds
            await asyncio.wait([self._task], timeout=grace_seconds / 2)
            while self._is_executing_tool() and time.monotonic() < deadline:
                await asyncio.wait([self._task], timeout=_TOOL_POLL_SECONDS)
        await self._stop_and_wait("suspend")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def interrupt(self, reason: str) -> None:
        """Stop the run without waiting for it. This method is thread-safe.

        Args:
            reason: "cancel", "suspend", or "lost" if another owner has acquired the lease.
        """
        if self._task:
            with suppress(RuntimeError):  # The event loop is closed, so the task has stopped.
                self._task.get_loop().call_soon_threadsafe(self._cancel_task, reason)

    def _is_executing_tool(self) -> bool:
        if not (self._executor and self._executor.has_acquired_lease):
            return False
        run = self._executor.state.run
        return any(call_id in run.started_call_ids for call_id in run.open_calls)

    def _cancel_task(self, reason: str) -> None:
        # A closed run's task is only waiting for notifiers, which must finish.
        is_closed = self._executor and self._executor.is_closed
        if self._task and not self._task.done() and not self._stop_reason and not is_closed:
            self._stop_reason = reason
            if self._control:
                self._control.stop_reason = reason
            self._task.cancel()

    async def _stop_and_wait(self, reason: str) -> None:
        self._command = None
        if self._task and self._task.get_loop() is asyncio.get_running_loop():
            self._cancel_task(reason)
            await asyncio.wait([self._task])
        else:
            self.interrupt(reason)

    async def _execute_command(self, command: RunCommand) -> None:
        async with EventDispatcher(self._config.notifiers) as dispatch_event:

            def emit_event(event: RunEvent) -> None:
                dispatch_event(event)
                if not self._discard_events:
                    self._events.put_nowait(event)

            self._control = TaskControl(self.interrupt)
            self._executor = executor = RunExecutor(
                self._config, self._caches, self.run_id, self.tenant_id, emit_event, self._control
            )
            await executor.execute(command)
        self._result = executor.get_result()
        executor.update_caches()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        executor = self._executor
        if not task.cancelled():
            self._error = task.exception()
        elif executor and executor.is_closed:
            self._result = self.result
        elif self._stop_reason in ("cancel", "interrupt") and not (
            executor and executor.has_acquired_lease
        ):
            self._error = RunStateError("The run was cancelled before anything was stored.")
        else:
            message = "This process stopped the run before it finished. It can be resumed."
            self._error = RunBusyError(message, run_id=self.run_id)
        # These refer back to the stream, and would retain the run's state until a collection.
        self._executor = self._control = None
        self._active_streams.discard(self)
        self._events.put_nowait(None)


def _release_after_use(command: RunCommand) -> RunCommand:
    """Drop `command` once it has succeeded, so that a run does not retain its input's bytes."""
    pending = [command]

    async def apply_command(session: RunSession) -> RunContext | None:
        context = await pending[0](session)
        pending.clear()
        return context

    return apply_command


class _StreamIterator:
    """The object that `async for` holds. Its finalizer is the only way to detect a `break`."""

    def __init__(self, stream: RunStream) -> None:
        self._stream, self._consumer = stream, asyncio.current_task()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RunEvent:
        return await anext(self._stream)

    def __del__(self) -> None:
        if (task := self._stream._task) and not task.done():
            is_interrupted = self._consumer and self._consumer.cancelling()
            self._stream.interrupt("interrupt" if is_interrupted else "cancel")
