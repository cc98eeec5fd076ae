"""Background execution of runs, so that a run outlives the HTTP request that started it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from foveate.agent import Agent
from foveate.core.entries import ModelReplied, RequestSummary
from foveate.core.error_records import restore_error
from foveate.core.errors import FoveateError, RunBusyError
from foveate.core.events import RunEvent
from foveate.core.messages import RunStatus
from foveate.core.state import ConversationState
from foveate.run.result import RunResult
from foveate.run.stream import RunStream
from foveate.serve.responses import UNEXPECTED_ERROR_MESSAGE, ShuttingDownError
from foveate.store import RunStore

logger = logging.getLogger("foveate")

_SHUTDOWN_MESSAGE = "The server is shutting down. Send the request again."


class RunJob:
    """Consumes a run's stream in a background task.

    A request handler cannot consume the stream itself: abandoning a `RunStream` cancels the run,
    and a handler is abandoned when its client disconnects.

    Args:
        stream: The stream of the run to execute.
        buffer_events: Whether to buffer the run's events for `iter_events`.

    Attributes:
        stream: The stream of the run.
        has_started: Whether the run has emitted an event.
        first_seq: The `seq` of the first entry that this job committed.
        is_live: Whether the run has emitted its first event and not yet its last.
        error: The error that ended the stream, if any.
        started_or_finished: Set at the first event, or when the stream ends without one.
        task: The task that consumes `stream`.
    """

    def __init__(self, stream: RunStream, *, buffer_events: bool) -> None:
        self.stream = stream
        self.has_started = self.is_live = False
        self.error: FoveateError | None = None
        self.started_or_finished = asyncio.Event()
        self._buffer_events = buffer_events
        self._events: asyncio.Queue[RunEvent | None] = asyncio.Queue()
        self.first_seq = self._last_seq = 0
        self._reply_events: list[RunEvent] = []
        """The transient events of the reply that is not yet in the journal."""
        self._followers: set[asyncio.Queue[RunEvent | None]] = set()
        self.task = asyncio.create_task(self._consume_stream())

    async def iter_events(self) -> AsyncGenerator[RunEvent, None]:
        """Yield events until the stream ends. Closing the generator stops only the buffering."""
        try:
            while event := await self._events.get():
                yield event
        finally:
            self._buffer_events = False

    async def follow_events(self, store: RunStore, after: int) -> AsyncGenerator[RunEvent, None]:
        """Yield the entries after `after`, the current reply's deltas, and then each new event."""
        queue: asyncio.Queue[RunEvent | None] = asyncio.Queue()
        for reply_event in self._reply_events:
            queue.put_nowait(reply_event)
        self._followers.add(queue)
        try:
            for stored in await store.read_events(
                self.stream.run_id,
                after=after,
                limit=self._last_seq - after,
                tenant_id=self.stream.tenant_id,
            ):
                yield stored
            while event := await queue.get():
                if event.seq is None or event.seq > after:
                    yield event
        finally:
            self._followers.discard(queue)

    def _publish_event(self, event: RunEvent) -> None:
        self.is_live = not event.last
        if event.seq:
            self.first_seq, self._last_seq = self.first_seq or event.seq, event.seq
        if isinstance(event.entry, ModelReplied) or event.last or event.type == "model_request":
            self._reply_events.clear()
        if event.type == "retry":
            del self._reply_events[1:]  # The `model_request` event remains.
        elif event.seq is None:
            self._reply_events.append(event)
        for queue in self._followers:
            queue.put_nowait(event)

    async def wait_for_result(self) -> RunResult:
        """Wait until the run pauses or ends. Cancelling the caller does not cancel the run.

        Returns:
            The run's result.

        Raises:
            FoveateError: If the run failed.
        """
        await asyncio.wait([self.task])
        if self.error:
            raise self.error
        return self.stream.result

    async def _consume_stream(self) -> None:
        try:
            async for event in self.stream:
                self.has_started = True
                self._publish_event(event)
                self.started_or_finished.set()
                if self._buffer_events:
                    self._events.put_nowait(event)
        except FoveateError as error:
            self.error = error
        except Exception:
            # Only the message of a FoveateError is safe to send to a client.
            logger.exception("Run %r failed.", self.stream.run_id)
            run_id = self.stream.run_id if self.has_started else None
            self.error = FoveateError(UNEXPECTED_ERROR_MESSAGE, run_id=run_id)
        finally:
            self.is_live = False
            self.started_or_finished.set()
            for queue in (self._events, *self._followers):
                queue.put_nowait(None)


class JobManager:
    """Starts and tracks the background runs of one agent.

    Attributes:
        agent: The agent that executes the runs.
        grace_seconds: How long runs may continue after `drain_jobs` is first called.
    """

    def __init__(self, agent: Agent, grace_seconds: float) -> None:
        self.agent, self.grace_seconds = agent, grace_seconds
        self._drain_deadline: float | None = None
        self._active_jobs: set[RunJob] = set()

    @property
    def is_draining(self) -> bool:
        """Whether the server is shutting down, and therefore starts no job."""
        return self._drain_deadline is not None

    def accept_jobs(self) -> None:
        """End the draining state, for an app that is started again."""
        self._drain_deadline = None

    async def start_job(self, stream: RunStream, *, buffer_events: bool = False) -> RunJob:
        """Execute a run in the background, and wait until its input is validated and stored.

        Args:
            stream: The stream of the run to execute.
            buffer_events: Whether to buffer the run's events for `RunJob.iter_events`.

        Returns:
            The job.

        Raises:
            FoveateError: If the run failed before its first event, for example on invalid input,
                or had already failed and cannot be continued.
        """
        if self.is_draining:
            raise ShuttingDownError(_SHUTDOWN_MESSAGE)
        job = RunJob(stream, buffer_events=buffer_events)
        self._active_jobs.add(job)
        job.task.add_done_callback(lambda _: self._active_jobs.discard(job))
        await job.started_or_finished.wait()
        if not job.has_started:
            await self._raise_start_error(job)
        return job

    async def follow_events(
        self, run_id: str, *, after: int = 0, tenant_id: str | None = None
    ) -> AsyncGenerator[RunEvent, None]:
        """Like `RunStore.follow_events`, with the deltas if this server is executing the run."""
        events = self.agent.store.follow_events(run_id, after=after, tenant_id=tenant_id)
        for job in self._active_jobs:
            is_match = (job.stream.run_id, job.stream.tenant_id) == (run_id, tenant_id)
            if is_match and job.is_live:
                events = job.follow_events(self.agent.store, after)
                break
        async with aclosing(events):
            async for event in events:
                yield event

    async def _raise_start_error(self, job: RunJob) -> None:
        """Raise the error of a job that ended without an event, or the one that its run stored."""
        stream, error = job.stream, job.error
        if isinstance(error, RunBusyError) and self.is_draining:
            raise ShuttingDownError(_SHUTDOWN_MESSAGE)
        # A repeated run_id raises the base class, with the text of the application's exception.
        is_restored = type(error) is FoveateError and error.run_id is not None
        if is_restored or (error is None and stream.result.status is RunStatus.ERROR):
            _, state = await self.load_run(stream.run_id, stream.tenant_id)
            if ended := state.run.ended:
                message = (ended.error_record and ended.error) or UNEXPECTED_ERROR_MESSAGE
                raise restore_error(ended.error_record, message, stream.run_id)
        if error:
            raise error

    async def drain_jobs(self) -> None:
        """Reject new jobs, let the active ones continue for the grace period, and suspend them."""
        self._drain_deadline = self._drain_deadline or time.monotonic() + self.grace_seconds
        seconds = self._drain_deadline - time.monotonic()
        await asyncio.gather(*(job.stream.suspend(seconds) for job in self._active_jobs))

    async def suspend_all(self) -> None:
        """Suspend every active run so that it can be resumed. Waiting clients receive an error."""
        await asyncio.gather(*(job.stream.suspend() for job in self._active_jobs))

    async def load_run(
        self, run_id: str, tenant_id: str | None
    ) -> tuple[RunResult, ConversationState]:
        """Read a run from the journal without executing it.

        Args:
            run_id: The run to read.
            tenant_id: The tenant that owns the run.

        Returns:
            The run's current result, and the state from which that result was derived.

        Raises:
            RunNotFoundError: If the tenant has no run with this id.
        """
        events = await self.agent.store.read_events(run_id, tenant_id=tenant_id)
        state = ConversationState(
            event.entry
            for event in events
            if event.entry and not isinstance(event.entry, RequestSummary)
        )
        is_same_agent = state.run.started.agent == self.agent.name
        output = self.agent.output if is_same_agent else None
        return RunResult.from_state(run_id, state.run, output), state


async def serialize_result(result: RunResult) -> dict[str, Any]:
    """Return `result.to_dict()`, called in a thread because it may load the price table."""
    return await asyncio.to_thread(result.to_dict)
