"""Executes a run until it pauses or ends, and records how it stopped."""

import asyncio
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from foveate.concurrency.pacing import yield_to_other_runs
from foveate.core.attachments import ExportedAttachment
from foveate.core.entries import RunEnded, RunPaused, ToolFinished
from foveate.core.error_records import ErrorRecord, make_error_record
from foveate.core.errors import (
    FoveateError,
    ProviderError,
    RunBusyError,
    RunNotFoundError,
    RunStateError,
    StoreError,
)
from foveate.core.messages import (
    INCOMPLETE_STOP_REASONS,
    Message,
    RunStatus,
    generate_id,
    make_child_run_id,
)
from foveate.core.notices import NoticeCode
from foveate.core.state import ConversationState
from foveate.guardrails.types import GuardrailBlocked
from foveate.run.attachment_export import export_attachment
from foveate.run.commands import RunAlreadyExistsError, RunCommand
from foveate.run.config import AgentCaches, AgentConfig
from foveate.run.context import RunContext
from foveate.run.control import RunHalted, TaskControl
from foveate.run.event_dispatch import EventCallback
from foveate.run.handle import Run
from foveate.run.loop import default_loop
from foveate.run.result import RunResult
from foveate.run.session import ParentRun, RunSession
from foveate.run.tool_results import format_error

_CANCEL_POLL_SECONDS = 0.05
_MAX_STALLED_RESUMES = 5


class RunExecutor:
    """Executes one command, or one cancellation, on one run."""

    def __init__(
        self,
        config: AgentConfig,
        caches: AgentCaches,
        run_id: str,
        tenant_id: str | None,
        on_event: EventCallback = lambda event: None,
        control: TaskControl | None = None,
        parent: ParentRun | None = None,
    ) -> None:
        self._config, self._caches, self._control = config, caches, control or TaskControl()
        self._run_id, self._tenant_id = run_id, tenant_id
        self._create_session = partial(
            RunSession, config, caches, run_id, tenant_id, on_event, self._control, parent
        )
        self._session = self._create_session()

    @property
    def state(self) -> ConversationState:
        return self._session.state

    @property
    def has_acquired_lease(self) -> bool:
        return self._session.writer.has_acquired_lease

    @property
    def is_closed(self) -> bool:
        """Whether this executor has committed a pause or an end."""
        return self._session.writer.is_closed

    def get_result(self) -> RunResult:
        return RunResult.from_state(self._run_id, self.state.run, self._config.output)

    def update_caches(self) -> None:
        """Pass the state on to the next turn. Call it after the last `get_result`."""
        self._session.update_caches()

    async def execute(self, command: RunCommand, *, run_loop: bool = True) -> None:
        """Apply `command` and run the loop. Without `run_loop`, leave the run to be resumed."""
        try:
            await self._execute_and_record(command, run_loop)
        except FoveateError as error:
            if self.has_acquired_lease:
                error.run_id = self._run_id
            raise
        finally:
            await self._session.writer.release_lease()

    async def load_result(self) -> RunResult:
        await self._session.load_run(replay=False)
        # Another agent's answer does not have this agent's output type.
        is_own_run = self.state.run.started.agent == self._config.name
        return (
            self.get_result() if is_own_run else RunResult.from_state(self._run_id, self.state.run)
        )

    async def export_attachment(self, attachment_id: str) -> ExportedAttachment:
        return await export_attachment(self._session, attachment_id)

    async def cancel(self) -> None:
        """End the run, or ask its owner to. Return once the run has ended."""
        while True:
            await self._session.load_run()
            if (ended := self.state.run.ended) and not ended.resumable:
                return
            try:
                with suppress(RunHalted):
                    await self._session.acquire_lease()
                if ended:  # It retains its status, and can no longer be continued.
                    await self._session.writer.commit(replace(ended, resumable=False))
                else:
                    await self._end_run(RunStatus.CANCELLED)
                return
            except RunBusyError:
                await self._session.request_cancel()
            self._session = self._create_session()
            await asyncio.sleep(_CANCEL_POLL_SECONDS)

    async def _execute_and_record(self, command: RunCommand, run_loop: bool) -> None:
        try:
            await yield_to_other_runs()
            context = await self._apply_command(command)
            if context and run_loop:
                self._check_resume_count()
                await (self._config.loop or default_loop)(Run(self._session, context))
                await self._end_with_answer()
        except RunHalted as halt:
            if halt.pending:
                await self._session.writer.commit(RunPaused(halt.status, halt.pending))
            else:
                await self._end_run(halt.status, halt.reason, resumable=halt.resumable)
        except GuardrailBlocked as blocked:
            self._session.entries.add_scan_result(blocked.scan_result)
            await self._end_run(RunStatus.BLOCKED, str(blocked))
        except asyncio.CancelledError:
            if self.has_acquired_lease and self._control.is_suspending:
                await self._session.writer.commit()
            elif self.has_acquired_lease:
                is_resumable = self._control.stop_reason == "interrupt"
                await self._end_run(RunStatus.CANCELLED, resumable=is_resumable)
            raise
        except (StoreError, RunBusyError):
            raise  # Nothing can be written, so the run is left to be resumed.
        except Exception as error:
            if self.has_acquired_lease:
                is_transient = isinstance(error, ProviderError) and error.is_transient
                record = make_error_record(error)
                await self._end_run(RunStatus.ERROR, format_error(error), record, is_transient)
            raise

    async def _apply_command(self, command: RunCommand) -> RunContext | None:
        with suppress(RunAlreadyExistsError):
            return await command(self._session)
        self._session = self._create_session()
        return await command(self._session)

    def _check_resume_count(self) -> None:
        if self.state.run.stalled_resume_count > _MAX_STALLED_RESUMES:
            raise RunStateError(
                f"The run was resumed {_MAX_STALLED_RESUMES} times without completing a step, so "
                "it is probably what stops its process. Fix the cause, and then call retry."
            )

    async def _end_with_answer(self) -> None:
        reply = self.state.run.last_reply
        if reply and reply.stop_reason in INCOMPLETE_STOP_REASONS:
            error = f"The answer is incomplete: the stop reason is {reply.stop_reason}."
            # The other stop reasons get their notice with the reply. A paused turn may continue.
            if reply.stop_reason == "pause_turn":
                notice = "The run ended before the model finished its paused turn."
                self._session.entries.add_notice(NoticeCode.TRUNCATED, notice, warn=True)
            await self._end_run(RunStatus.INCOMPLETE, error)
        else:
            await self._end_run(RunStatus.SUCCESS)

    async def _end_run(
        self,
        status: RunStatus,
        error: str | None = None,
        error_record: ErrorRecord | None = None,
        resumable: bool = False,
    ) -> None:
        """Give each open call one result, so that the next turn is valid, and end the run."""
        session, run = self._session, self.state.run
        if run.status is not RunStatus.RUNNING:  # The task was cancelled during the final commit.
            await session.writer.commit()
            return
        for call in list(run.open_calls.values()):
            has_started = call.id in run.started_call_ids
            if has_started:
                await self._cancel_child_run(call.id)
            if has_started or status is RunStatus.CANCELLED:
                text = "cancelled; may have taken effect"
            else:
                text = "cancelled; the run ended first"
            result = Message("tool", (text,), generate_id(), "tool", call.id, call.name, False)
            session.entries.add(ToolFinished(result))
        partial_text = session.emitter.partial_text if status is RunStatus.CANCELLED else ""
        await session.writer.commit(RunEnded(status, error, partial_text, error_record, resumable))

    async def _cancel_child_run(self, call_id: str) -> None:
        child_run_id = make_child_run_id(self._run_id, call_id)
        with suppress(RunNotFoundError):
            await RunExecutor(self._config, self._caches, child_run_id, self._tenant_id).cancel()
