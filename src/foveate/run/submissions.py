"""The commands that answer a paused run. An invalid submission leaves the run paused."""

from collections.abc import Mapping, Sequence

from foveate.attachments.embedded_files import split_embedded_files
from foveate.core.entries import Entry, PendingCall, ResultSubmitted, ToolDecided, ToolFinished
from foveate.core.errors import InvalidToolResultError, RunStateError
from foveate.core.messages import Content, Message, RunStatus, ToolResult, generate_id
from foveate.core.sanitize import replace_surrogates
from foveate.run.commands import reopen_run, validate_new_messages
from foveate.run.context import RunContext
from foveate.run.session import RunSession
from foveate.run.tool_results import serialize_result


async def submit_tool_results(session: RunSession, results: Sequence[ToolResult]) -> RunContext:
    context, pending = await _load_paused_run(session, RunStatus.WAITING_CLIENT_TOOL)
    expected = [(call_id, item.call.name) for call_id, item in pending.items()]
    if sorted((result.call_id, result.name) for result in results) != sorted(expected):
        calls = ", ".join(f"{name} ({call_id})" for call_id, name in expected)
        raise InvalidToolResultError(f"Submit exactly one result for each of: {calls}.")
    converter, entries = context.result_converter, []
    for result in results:
        contents = serialize_result(result.payload) + serialize_result(list(result.parts) or None)
        contents, embedded_files = await split_embedded_files(contents)
        parts = await context.ingestor.ingest_or_raise(contents, "client_tool", result.name)
        parts += await converter.ingest_embedded_files(embedded_files, "client_tool", result.name)
        call_id, success = result.call_id, bool(result.success)
        message = Message(
            "tool", parts, generate_id(), "client_tool", call_id, result.name, success
        )
        entries.append(make_result_entry(message))
    return await apply_submission(session, context, entries)


async def submit_human_input(
    session: RunSession, contents: Sequence[Content], call_id: str | None
) -> RunContext:
    context, pending = await _load_paused_run(session, RunStatus.WAITING_HUMAN_INPUT)
    if (question := pending.get(call_id or next(iter(pending)))) is None:
        raise InvalidToolResultError(
            f"call_id {call_id!r} is not pending. The run is waiting for: {', '.join(pending)}."
        )
    parts = await context.ingestor.ingest_or_raise(contents, "user")
    message = Message("tool", parts, generate_id(), "user", question.call.id, question.call.name)
    return await apply_submission(session, context, [make_result_entry(message)])


async def submit_approval(
    session: RunSession, approved: bool | Mapping[str, bool], reason: str | None
) -> RunContext:
    context, pending = await _load_paused_run(session, RunStatus.WAITING_APPROVAL)
    answers = approved if isinstance(approved, Mapping) else dict.fromkeys(pending, approved)
    # Only a bool is accepted, because a string such as "no" is truthy.
    if answers.keys() != pending.keys() or not all(type(a) is bool for a in answers.values()):
        raise InvalidToolResultError(
            f"approved must be True or False for each of: {', '.join(pending)}."
        )
    reason = reason and replace_surrogates(reason)
    decisions = [
        ToolDecided(call_id, "approve" if is_approved else "reject", reason)
        for call_id, is_approved in answers.items()
    ]
    return await apply_submission(session, context, decisions)


def make_result_entry(message: Message) -> Entry:
    """A slash in the call id marks a sub-agent's call, whose result the parent only forwards."""
    return ResultSubmitted(message) if "/" in message.call_id else ToolFinished(message)


async def apply_submission(
    session: RunSession, context: RunContext, entries: Sequence[Entry]
) -> RunContext:
    """Validate `entries`, then acquire the lease and commit them."""
    for entry in entries:
        session.entries.add(entry)
    blocked = await validate_new_messages(session, context)
    await session.acquire_lease()
    if blocked:
        raise blocked
    return context


async def _load_paused_run(
    session: RunSession, expected_status: RunStatus
) -> tuple[RunContext, dict[str, PendingCall]]:
    await session.load_run()
    if (status := session.run.status) is not expected_status:
        message = f"The run's status is {status}, not {expected_status}."
        raise RunStateError(message, run_id=session.run_id)
    return await reopen_run(session), {item.call.id: item for item in session.run.pending}
