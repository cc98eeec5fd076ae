"""Answers the model's tool calls: decide, commit the intent, execute, record."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from foveate.attachments.resolver import AttachmentResolver
from foveate.concurrency.calls import call_function
from foveate.concurrency.cancellation import is_cancelling
from foveate.concurrency.pacing import yield_to_other_runs
from foveate.core.computer import COMPUTER_TOOL_NAME
from foveate.core.entries import PendingCall, ToolDecided, ToolFinished, ToolStarted
from foveate.core.errors import RunBusyError, StoreError
from foveate.core.messages import Message, RunStatus, ToolCall, ToolOutput
from foveate.core.notices import NoticeCode
from foveate.core.sanitize import replace_surrogates
from foveate.run.control import RunHalted
from foveate.run.journal_writer import JournalWriter
from foveate.run.session import ParentRun
from foveate.run.tool_results import ToolResultConverter, format_error, make_failure
from foveate.tools.context import ToolCallContext, ToolDecision, ToolResultContext
from foveate.tools.signature import InvalidArgumentsError
from foveate.tools.tool import Tool

MAX_CONCURRENT_CALLS = 32
"""The limit on the calls of one reply that execute at the same time."""

_UNKNOWN_OUTCOME_TEXT = (
    "The outcome is unknown: the process stopped while this call was running. "
    "It may have taken effect, so check before you call it again."
)
# Claude's computer-use models are trained on this sentence, with "computer action".
_NOT_EXECUTED_TEXT = "Not executed: an earlier {} in this turn failed."
_STATUS_BY_TARGET = {
    "client": RunStatus.WAITING_CLIENT_TOOL,
    "human": RunStatus.WAITING_HUMAN_INPUT,
}
# A run waits for one kind of submission at a time, in this order.
_PAUSE_ORDER = (RunStatus.WAITING_APPROVAL, *_STATUS_BY_TARGET.values())


@dataclass(frozen=True, kw_only=True, repr=False)
class SubAgentTool(Tool):
    """A tool whose function takes a `ParentRun` and the call's context, and may pause the run."""

    aclose: Callable[[], Awaitable[None]]


class ToolExecutor:
    """Executes the calls of `run`, which is also what a `SubAgentTool` receives as its parent."""

    def __init__(
        self,
        *,
        run: ParentRun,
        tools: dict[str, Tool],
        writer: JournalWriter,
        converter: ToolResultConverter,
        resolver: AttachmentResolver,
    ) -> None:
        self._run, self._tools, self._writer = run, tools, writer
        self._converter, self._resolver = converter, resolver
        self._state, self._entries, self._budget = run.state, run.entries, run.budget
        self._before_tool = run.config.before_tool
        self._result_transform = run.config.tool_result_transform

    async def execute_open_calls(self) -> None:
        """Give each open call a result, or raise `RunHalted` to wait for a submission."""
        if not (open_calls := list(self._state.run.open_calls.values())):
            return
        await self._budget.enforce_budgets()
        ready: list[ToolCall] = []
        waiting: list[PendingCall] = []
        sequences: dict[str, None] = {}
        for call in open_calls:
            if sequence := self._get_sequence(call):
                sequences[sequence] = None
                continue
            outcome = await self._decide_call(call)
            if isinstance(outcome, PendingCall):
                waiting.append(outcome)
            elif outcome is None:
                ready.append(call)
            else:
                await self._add_result(call, outcome)
        if ready or sequences:
            waiting += await self._execute_concurrently(ready, list(sequences))
        for status in _PAUSE_ORDER:
            if pending := [call for call in waiting if call.status is status]:
                raise RunHalted(status, pending=pending)

    def _get_sequence(self, call: ToolCall) -> str | None:
        return tool.sequence if (tool := self._tools.get(call.name)) else None

    async def _add_result(self, call: ToolCall, output: ToolOutput) -> None:
        message = await self._converter.convert_result(call, output)
        self._entries.add(self._create_result_entry(call, message))

    def _create_result_entry(self, call: ToolCall, message: Message) -> ToolFinished:
        decided = self._state.run.decisions.get(call.id) if call.safety_checks else None
        if decided and decided.decision == "approve":
            message = replace(message, approved=True)
        return ToolFinished(message)

    async def _execute_sequence(self, sequence: str) -> Sequence[PendingCall]:
        """Decide and execute one call at a time, so that a crash leaves later calls unstarted."""
        run_state, has_failed = self._state.run, False
        assert run_state.last_reply is not None
        calls = [c for c in run_state.last_reply.message.calls if self._get_sequence(c) == sequence]
        for index, call in enumerate(calls):
            if call.id in run_state.open_calls:
                noun = "computer action" if call.name == COMPUTER_TOOL_NAME else "call"
                outcome = (
                    make_failure(_NOT_EXECUTED_TEXT.format(noun))
                    if has_failed
                    else await self._decide_call(call)
                )
                if isinstance(outcome, PendingCall):
                    return [outcome, *await self._list_next_approvals(outcome, calls[index + 1 :])]
                if outcome is None:
                    await self._writer.commit_or_halt(ToolStarted(call.id, call.name))
                    if pending := await self._execute_call(call):
                        return pending
                else:
                    await self._add_result(call, outcome)
            # The result may be from before a crash or a pause.
            result = next(m for m in reversed(run_state.messages) if m.call_id == call.id)
            has_failed = has_failed or not result.success
        return ()

    async def _list_next_approvals(
        self, first: PendingCall, later_calls: list[ToolCall]
    ) -> list[PendingCall]:
        """Request consecutive approvals in one pause. A hook decides only when a call is next."""
        pending: list[PendingCall] = []
        if first.status is RunStatus.WAITING_APPROVAL and not self._before_tool:
            for call in later_calls:
                outcome = await self._decide_call(call)
                if not isinstance(outcome, PendingCall) or outcome.status is not first.status:
                    break
                pending.append(outcome)
        return pending

    async def _decide_call(self, call: ToolCall) -> ToolOutput | PendingCall | None:
        """Return an immediate result, the reason to wait, or None to execute the call."""
        tool, run_state = self._tools.get(call.name), self._state.run
        if call.id in run_state.started_call_ids:
            return None if tool and tool.idempotent else make_failure(_UNKNOWN_OUTCOME_TEXT)
        if tool is None:
            names = ", ".join(self._tools) or "none"
            return make_failure(f"There is no tool named {call.name!r}. There are: {names}.")
        if call.error:
            return make_failure(f"The call was not run. {call.error}")
        # Validate early if a person, a client or a hook receives the arguments before the tool.
        if tool.signature and (tool.approval or tool.target != "server" or self._before_tool):
            try:
                tool.signature.validate_arguments(call.params)
            except InvalidArgumentsError as error:
                return make_failure(str(error))
        if call.id not in run_state.decisions and (result := await self._apply_hook(tool, call)):
            return result
        decided = run_state.decisions.get(call.id, ToolDecided(call.id, "allow"))
        if decided.decision == "reject":
            return make_failure(f"The call was not approved. {decided.reason or ''}".strip())
        if call.safety_checks and decided.decision != "approve":
            reason = " ".join(filter(None, (*call.safety_checks, decided.reason)))
            return PendingCall(call, RunStatus.WAITING_APPROVAL, reason)
        if decided.decision == "ask" or (tool.approval and decided.decision != "approve"):
            return PendingCall(call, RunStatus.WAITING_APPROVAL, decided.reason)
        return (
            None if tool.target == "server" else PendingCall(call, _STATUS_BY_TARGET[tool.target])
        )

    async def _apply_hook(self, tool: Tool, call: ToolCall) -> ToolOutput | None:
        """Call `before_tool`. Its decision is journalled, so a resume does not call it again."""
        if self._before_tool is None:
            return None
        try:
            context = self._create_context(tool, call)
            decision = await call_function(self._before_tool, context) or ToolDecision.allow()
            action = decision.action
        except Exception as error:
            notice = f"before_tool raised {type(error).__name__}, so the call was denied."
            self._entries.add_notice(NoticeCode.HOOK_FAILED, notice, warn=True)
            return make_failure("The call was denied, as the check before it failed.")
        if action == "deny":
            return make_failure(f"The call was denied. {decision.reason or ''}".strip())
        if action == "substitute":
            result = decision.result
            return result if isinstance(result, ToolOutput) else ToolOutput(result)
        reason = replace_surrogates(str(decision.reason)) if decision.reason else None
        self._entries.add(ToolDecided(call.id, "allow" if action == "allow" else "ask", reason))
        return None

    async def _execute_concurrently(
        self, calls: list[ToolCall], sequences: list[str]
    ) -> list[PendingCall]:
        if first_calls := calls[:MAX_CONCURRENT_CALLS]:
            await self._writer.commit_or_halt(*(ToolStarted(c.id, c.name) for c in first_calls))
        if len(calls) + len(sequences) == 1:
            job = self._execute_call(calls[0]) if calls else self._execute_sequence(sequences[0])
            return list(await job)
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

        async def execute_in_turn(index: int, call: ToolCall) -> Sequence[PendingCall]:
            async with semaphore:
                # A queued call's intent is committed only now, so a crash leaves it unstarted.
                if index >= MAX_CONCURRENT_CALLS:
                    await self._writer.commit_or_halt(ToolStarted(call.id, call.name))
                return await self._execute_call(call)

        tasks = [asyncio.ensure_future(execute_in_turn(*item)) for item in enumerate(calls)]
        tasks += [asyncio.ensure_future(self._execute_sequence(name)) for name in sequences]
        try:
            return [pending for results in await asyncio.gather(*tasks) for pending in results]
        except BaseException:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
            raise

    async def _execute_call(self, call: ToolCall) -> tuple[PendingCall, ...]:
        """Commit the call's result, or return the calls that its sub-agent is waiting for."""
        await yield_to_other_runs()
        tool = self._tools[call.name]
        context = self._create_context(tool, call)
        try:
            async with asyncio.timeout(tool.timeout_seconds) as timeout:
                if isinstance(tool, SubAgentTool):
                    value = await tool.function(self._run, context)
                else:
                    value = await tool.invoke(context)
            value = await self._transform_result(context, value)
        except RunHalted as halt:
            if halt.pending:
                return halt.pending
            raise
        except asyncio.CancelledError:
            if is_cancelling():
                raise
            value = make_failure("The tool was cancelled from within. It may have taken effect.")
        except (Exception, SystemExit) as error:
            if isinstance(tool, SubAgentTool) and isinstance(error, StoreError | RunBusyError):
                raise
            text = f"The tool timed out after {tool.timeout_seconds} s. It may have taken effect."
            value = make_failure(text if timeout.expired() else format_error(error))
        message = await self._converter.convert_result(call, value, tool.origin)
        await self._writer.commit(self._create_result_entry(call, message))
        if is_cancelling():
            raise asyncio.CancelledError  # The tool suppressed it, or replaced it with an error.
        return ()

    async def _transform_result(self, context: ToolCallContext, value: Any) -> Any:
        if self._result_transform is None or (isinstance(value, ToolOutput) and not value.success):
            return value
        result_context = ToolResultContext(
            tool_name=context.tool_name,
            call_id=context.call_id,
            params=context.params,
            result=value,
            tenant_id=context.tenant_id,
            deps=context.deps,
            metadata=context.metadata,
        )
        return await call_function(self._result_transform, result_context)

    def _create_context(self, tool: Tool, call: ToolCall) -> ToolCallContext:
        return ToolCallContext(
            run_id=self._run.run_id,
            call_id=call.id,
            tool_name=call.name,
            # A copy, so that no hook or tool can mutate the conversation state.
            params=copy.deepcopy(call.params),
            target=tool.target,
            tenant_id=self._run.tenant_id,
            iteration=self._state.run.step_count,
            parts=self._resolver.find_refs(call.params),
            attachments=self._resolver,
            screenshot_size=call.screenshot_size,
            deps=self._run.config.deps,
            metadata=copy.deepcopy(metadata) if (metadata := self._run.metadata) else {},
        )
