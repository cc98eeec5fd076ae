"""Executes keyed inputs as one run each. Run ids are derived, so a batch stores only its runs."""

import asyncio
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from foveate.core.error_records import restore_error
from foveate.core.errors import (
    RunBusyError,
    RunStateError,
    SchemaOutOfDateError,
    StoreError,
    UnpricedModelError,
)
from foveate.core.messages import DECLINED_STOP_REASONS, Content, RunStatus, to_contents
from foveate.core.state import ConversationState, RunState
from foveate.core.usage import Usage, UsageRecord
from foveate.media import attach
from foveate.observe.budget import Budget
from foveate.observe.cost import calculate_total_cost, sum_usage
from foveate.run import commands
from foveate.run.batch_budget import BatchBudget
from foveate.run.config import AgentCaches, AgentConfig
from foveate.run.result import RunResult
from foveate.run.run_input import RunInput
from foveate.run.stream import RunStream
from foveate.store.database import encode_tenant

_Message = Content | os.PathLike[str] | Sequence[Content | os.PathLike[str]]
BatchInput = _Message | Callable[[], _Message]
BatchInputs = (
    Mapping[str, BatchInput]
    | Iterable[tuple[str, BatchInput]]
    | AsyncIterable[tuple[str, BatchInput]]
)

# No item can cause these, and every later item would fail in the same way.
_BATCH_ERRORS = (StoreError, SchemaOutOfDateError, UnpricedModelError)
_LEASE_POLL_SECONDS = 2.0
_RUN_PAGE_SIZE = 200


@dataclass(frozen=True, kw_only=True)
class BatchItem:
    """The outcome of one input of `Agent.run_batch`.

    Attributes:
        key: The input's key.
        status: The run's status. Without a run it is `error` or `budget_exceeded`.
        error: Why the item has no complete answer. It is None only if the run succeeded and the
            model did not decline.
        output: The answer, parsed if the agent has an `output_type`. It is None if `error` is set.
        result: The run's result, or None if no run was stored, as for an unusable file.
        reused: Whether an earlier call stored this outcome, so that no request was sent.
        usage_records: The usage of each request for this item, in this call and in earlier ones.
    """

    key: str
    status: RunStatus
    error: Exception | None
    output: Any = None
    result: RunResult | None = None
    reused: bool = False
    usage_records: list[UsageRecord] = field(default_factory=list, repr=False)

    @property
    def usage(self) -> Usage:
        """The total tokens of `usage_records`."""
        return sum_usage(self.usage_records)

    @cached_property
    def cost_usd(self) -> float | None:
        """The total cost of `usage_records`, or None if any request has no known price."""
        return calculate_total_cost(self.usage_records)


class Batch:
    """One call of `Agent.run_batch`."""

    def __init__(
        self,
        config: AgentConfig,
        caches: AgentCaches,
        active_streams: set[RunStream],
        *,
        batch_id: str,
        concurrency: int,
        budget: Budget | None,
        tenant_id: str | None,
        retry_failed: bool,
    ) -> None:
        if not isinstance(batch_id, str) or not batch_id:
            raise ValueError(f"batch_id must be a non-empty string, got {batch_id!r}.")
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, got {concurrency}.")
        if not isinstance(budget, Budget | None):
            raise TypeError(f"budget must be a Budget, got {type(budget).__name__}.")
        encode_tenant(tenant_id)  # Raises for an invalid id, which would otherwise fail every item.
        self._budget = BatchBudget(budget) if budget else None
        self._config = dataclasses.replace(config, batch_budget=self._budget)
        self._caches, self._active_streams = caches, active_streams
        self._batch_id, self._tenant_id, self._retry_failed = batch_id, tenant_id, retry_failed
        # An item holds a slot until the caller has received it, which bounds the queue.
        self._slots = asyncio.Semaphore(concurrency)
        self._finished_items: asyncio.Queue[BatchItem | None] = asyncio.Queue()

    async def iter_items(self, inputs: BatchInputs) -> AsyncGenerator[BatchItem, None]:
        scheduler = asyncio.create_task(self._schedule_items(inputs))
        scheduler.add_done_callback(lambda _: self._finished_items.put_nowait(None))
        try:
            while item := await self._finished_items.get():
                yield item
                self._slots.release()
            await scheduler
        finally:
            scheduler.cancel()
            await asyncio.gather(scheduler, return_exceptions=True)

    async def _schedule_items(self, inputs: BatchInputs) -> None:
        if self._budget:
            await self._count_earlier_usage(self._budget)
        input_error = None
        try:
            async with asyncio.TaskGroup() as group:
                try:
                    async for key, source in _iter_inputs(inputs):
                        await self._slots.acquire()
                        group.create_task(self._process_item(key, source))
                except Exception as error:
                    input_error = error  # The items in progress are billed, so they finish first.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if input_error:
            raise input_error

    async def _count_earlier_usage(self, budget: BatchBudget) -> None:
        for offset in itertools.count(0, _RUN_PAGE_SIZE):
            runs = await self._config.store.list_runs(
                tenant_id=self._tenant_id,
                metadata={"batch_id": self._batch_id},
                limit=_RUN_PAGE_SIZE,
                offset=offset,
            )
            if not runs:
                return
            for run in runs:
                # A sub-agent's usage is also recorded in its parent.
                state = None if run.parent_run_id else await self._load_run(run.run_id)
                for record in state.usage_records if state else ():
                    budget.add_usage(run.run_id, record)
            await budget.get_used_fraction()

    async def _process_item(self, key: str, source: BatchInput) -> None:
        while True:
            try:
                item = await self._execute_item(key, source)
            except _BATCH_ERRORS:
                raise
            except Exception as error:
                if (delay := _get_lease_delay(error)) is not None:
                    # The owner may have crashed. Other items proceed until its lease expires.
                    self._slots.release()
                    await asyncio.sleep(delay)
                    await self._slots.acquire()
                    continue
                item = BatchItem(key=key, status=RunStatus.ERROR, error=error)
            self._finished_items.put_nowait(item)
            return

    async def _execute_item(self, key: str, source: BatchInput) -> BatchItem:
        run_input, first_run_id = await asyncio.to_thread(self._load_input, key, source)
        attempts: dict[str, RunState] = {}
        run_id = first_run_id
        while state := await self._load_run(run_id):
            attempts[run_id] = state
            run_id = f"{first_run_id}-{len(attempts)}"
        command: commands.RunCommand
        command = partial(commands.start_run, run_input=run_input, has_custom_id=True)
        if attempts:
            last_run_id, last_run = next(reversed(attempts.items()))
            if _is_resumable(last_run):
                run_id, command = last_run_id, commands.resume_run
            elif self._needs_retry(last_run):
                command = partial(commands.retry_run, original_run_id=last_run_id, metadata=None)
            else:
                return self._create_item(key, attempts, reused=True)
        if self._budget and await self._budget.is_exhausted():
            return BatchItem(
                key=key,
                status=RunStatus.BUDGET_EXCEEDED,
                error=RunStateError(BatchBudget.EXHAUSTED_MESSAGE),
                usage_records=_collect_usage_records(attempts),
            )
        raised_error = None
        try:
            await self._execute_run(run_id, command)
        except (*_BATCH_ERRORS, RunBusyError):
            raise
        except Exception as error:
            raised_error = error
        if state := await self._load_run(run_id):
            attempts[run_id] = state
        elif raised_error:
            raise raised_error
        return self._create_item(key, attempts, raised_error)

    def _load_input(self, key: str, source: BatchInput) -> tuple[RunInput, str]:
        """Return the input, and the id of its first run. A changed input has another id."""
        message = source() if callable(source) else source
        parts: Sequence[Any] = message if isinstance(message, list | tuple) else [message]
        contents = to_contents([attach(p) if isinstance(p, os.PathLike) else p for p in parts])
        run_input = RunInput(contents, metadata={"batch_id": self._batch_id, "batch_key": key})
        # Stored runs are found by this hash, so its format is frozen.
        identity = json.dumps([self._batch_id, key, run_input.compute_fingerprint()])
        return run_input, hashlib.sha256(identity.encode()).hexdigest()[:32]

    async def _load_run(self, run_id: str) -> RunState | None:
        journals = await self._config.store.journal.load_entries(self._tenant_id, [run_id])
        return ConversationState(journals[run_id]).run if journals else None

    def _needs_retry(self, run: RunState) -> bool:
        if not run.ended:
            return False
        # The provider bills no rejected request, and its cause (a key, a quota) may be corrected.
        record = run.ended.error_record
        if run.status is RunStatus.CANCELLED or (record and record.type == "ProviderError"):
            return True
        is_declined = run.last_reply and run.last_reply.stop_reason in DECLINED_STOP_REASONS
        return self._retry_failed and (run.status is not RunStatus.SUCCESS or bool(is_declined))

    async def _execute_run(self, run_id: str, command: commands.RunCommand) -> None:
        stream = RunStream(
            self._config, self._caches, run_id, self._tenant_id, command, self._active_streams
        )
        task = asyncio.create_task(stream.drain())
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            await stream.suspend()  # Cancelling `task` would end the run and its open tool calls.
            await asyncio.gather(task, return_exceptions=True)
            raise
        finally:
            if self._budget:
                self._budget.release_reservation(run_id)

    def _create_item(
        self,
        key: str,
        attempts: dict[str, RunState],
        error: Exception | None = None,
        *,
        reused: bool = False,
    ) -> BatchItem:
        run_id, run = next(reversed(attempts.items()))
        result = RunResult.from_state(run_id, run, self._config.output)
        error = error or _create_error(run, result)
        output = result.output if self._config.output else result.answer
        return BatchItem(
            key=key,
            status=result.status,
            error=error,
            output=None if error else output,
            result=result,
            reused=reused,
            usage_records=_collect_usage_records(attempts),
        )


async def _iter_inputs(inputs: BatchInputs) -> AsyncIterator[tuple[str, BatchInput]]:
    if isinstance(inputs, AsyncIterable):
        async for pair in inputs:
            yield _validate_pair(pair)
    else:
        for entry in inputs.items() if isinstance(inputs, Mapping) else inputs:
            yield _validate_pair(entry)


def _validate_pair(pair: Any) -> tuple[str, BatchInput]:
    if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(
            "inputs must be a mapping, or an iterable of (key, input) tuples, and each key must "
            "be a string."
        )
    return pair


def _is_resumable(run: RunState) -> bool:
    if run.ended:
        return run.ended.resumable and run.status is not RunStatus.CANCELLED
    return run.status is RunStatus.RUNNING


def _get_lease_delay(error: Exception) -> float | None:
    """Return the seconds to wait if `error` means that another caller is executing the item."""
    if isinstance(error, commands.RunAlreadyExistsError):
        return 0.0
    if isinstance(error, RunBusyError) and error.retry_after is not None:
        return min(error.retry_after, _LEASE_POLL_SECONDS)
    return None


def _collect_usage_records(attempts: dict[str, RunState]) -> list[UsageRecord]:
    return [record for run in attempts.values() for record in run.usage_records]


def _create_error(run: RunState, result: RunResult) -> Exception | None:
    if run.ended and run.status is RunStatus.ERROR:
        return restore_error(run.ended.error_record, run.ended.error or "", result.run_id)
    if result.declined:
        message = f"The model declined to answer, with the stop reason {result.stop_reason}."
    elif result.status is RunStatus.SUCCESS:
        return None
    else:
        message = result.error or f"The run stopped with status {result.status}."
    return RunStateError(message, run_id=result.run_id)
