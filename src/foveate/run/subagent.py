"""An agent as another agent's tool.

The child is a separate run in the parent's store. Repeating the call finds the same run, so the
child survives a crash. When the child pauses the parent pauses too, and forwards submissions to it.
"""

import dataclasses
from typing import Any

from msgspec.structs import replace

from foveate.attachments.access import is_blocked
from foveate.core.attachments import MEDIA_ID, MediaRef
from foveate.core.entries import Entry
from foveate.core.errors import RunNotFoundError
from foveate.core.messages import RunStatus, ToolOutput, make_child_run_id
from foveate.core.request import ToolSpec
from foveate.core.state import ConversationState, RunState
from foveate.run.commands import start_run
from foveate.run.config import AgentCaches, AgentConfig
from foveate.run.context import RunContext, create_run_context
from foveate.run.control import RunHalted
from foveate.run.event_dispatch import EventDispatcher
from foveate.run.lifecycle import RunExecutor
from foveate.run.original_settings import restore_settings
from foveate.run.result import RunResult
from foveate.run.run_input import RunInput
from foveate.run.session import ParentRun, RunSession
from foveate.run.submissions import apply_submission, make_result_entry
from foveate.run.tool_execution import SubAgentTool
from foveate.run.tool_results import make_failure
from foveate.tools.context import ToolCallContext
from foveate.tools.signature import Signature

_MAX_DEPTH = 10


def _declare_parameters(task: str, attachments: list[str] | None = None) -> None:
    """
    Args:
        task: All that it needs to know, since it sees nothing else of this conversation.
        attachments: The ids of attachments to pass on.
    """


def create_subagent_tool(
    config: AgentConfig, caches: AgentCaches, name: str, description: str
) -> SubAgentTool:
    signature = Signature(_declare_parameters)

    async def execute_child(parent: ParentRun, call: ToolCallContext) -> ToolOutput:
        if parent.depth > _MAX_DEPTH:
            return make_failure(f"Sub-agents may be nested at most {_MAX_DEPTH} deep.")
        arguments = await signature.bind_arguments(call)

        async def start_or_continue(session: RunSession) -> RunContext | None:
            try:
                await session.load_run()
            except RunNotFoundError:
                ids = arguments["attachments"] or ()
                refs = [await call.attachments.resolve_ref(id) for id in ids]
                run_input = RunInput((arguments["task"], *refs))
                return await start_run(session, run_input, has_custom_id=False)
            submissions = _collect_submissions(parent.state.run, call.call_id, session.run)
            if not submissions and session.run.status is not RunStatus.RUNNING:
                return None
            await restore_settings(session)
            return await apply_submission(session, await create_run_context(session), submissions)

        child_config = _inherit_config(config, parent.config)
        child_caches = dataclasses.replace(caches, base64=parent.caches.base64)
        run_id = make_child_run_id(parent.run_id, call.call_id)
        async with EventDispatcher(child_config.notifiers) as on_event:
            executor = RunExecutor(
                child_config,
                child_caches,
                run_id,
                parent.tenant_id,
                on_event,
                parent.control,
                parent,
            )
            await executor.execute(start_or_continue)
        _pause_if_waiting(executor.state.run, call.call_id)
        return _report_result(parent, config.name, run_id, executor.state)

    return SubAgentTool(
        spec=ToolSpec(name, description, signature.schema),
        function=execute_child,
        signature=signature,
        idempotent=True,
        timeout_seconds=None,
        aclose=config.close_connections,
    )


def _inherit_config(child: AgentConfig, parent: AgentConfig) -> AgentConfig:
    return dataclasses.replace(
        child,
        store=parent.store,
        lease_seconds=parent.lease_seconds,
        prices=child.prices or parent.prices,
        deps=parent.deps if child.deps is None else child.deps,
        # Content that may not reach the parent's model may not reach the child's either.
        guardrails=_merge_unique(parent.guardrails, child.guardrails),
        notifiers=_merge_unique(parent.notifiers, child.notifiers),
    )


def _merge_unique(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*first, *(item for item in second if item not in first))


def _collect_submissions(parent: RunState, parent_call_id: str, child: RunState) -> list[Entry]:
    """Return, as the child's entries, what was submitted to the parent for the child's calls."""
    entries: list[Entry] = []
    for pending in child.pending:
        call_id, qualified_id = pending.call.id, f"{parent_call_id}/{pending.call.id}"
        if pending.status is RunStatus.WAITING_APPROVAL:
            if decision := parent.decisions.get(qualified_id):
                entries.append(replace(decision, call_id=call_id))
        elif message := parent.submitted_results.get(qualified_id):
            # The submission was already accepted, so an attachment that the child's model does not
            # support must become a placeholder. The "user" origin would raise instead.
            message = replace(message, call_id=call_id, origin="client_tool")
            entries.append(make_result_entry(message))
    return entries


def _pause_if_waiting(child: RunState, parent_call_id: str) -> None:
    if child.status.waiting:
        pending = (
            replace(item, call=replace(item.call, id=f"{parent_call_id}/{item.call.id}"))
            for item in child.pending
        )
        raise RunHalted(child.status, pending=pending)


def _report_result(
    parent: ParentRun, agent_name: str, run_id: str, child: ConversationState
) -> ToolOutput:
    result = RunResult.from_state(run_id, child.run)
    for notice in result.notices:
        if notice.media_id:
            message = f"For {agent_name}: {notice.message}"
            parent.entries.add_notice(notice.code, message, notice.media_id)
    if reply := child.run.last_reply:
        parent.redactor.add_used_values(reply.message.masked)
    if result.status is not RunStatus.SUCCESS:
        text = f"The sub-agent ended as {result.status}. {result.error or ''}".strip()
        return make_failure(
            f"{text} Its partial answer was: {result.answer}" if result.answer else text
        )
    return ToolOutput(result.answer, parts=_select_returned_refs(child, result))


def _select_returned_refs(child: ConversationState, result: RunResult) -> list[MediaRef]:
    """Return generated files, plus those that the answer names or else the last tool's files."""
    named = [child.refs[id] for id in MEDIA_ID.findall(result.answer) if id in child.refs]
    tool_messages = (m for m in reversed(result.messages) if m.role == "tool" and m.media)
    latest = next((message.media for message in tool_messages), ())
    refs = dict.fromkeys([*result.parts, *(named or latest)])
    return [ref for ref in refs if not is_blocked(child, ref)]
