"""The commands that start, resume and retry a run. Each validates before it writes anything."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from foveate.attachments.ingest import Ingestor
from foveate.core import entries as e
from foveate.core.error_records import restore_error
from foveate.core.errors import RunBusyError, RunConflictError, RunStateError
from foveate.core.input_limits import check_metadata_depth, check_metadata_size
from foveate.core.messages import ChatMessage, ContextBlock, Message, RunStatus, generate_id
from foveate.core.notices import NoticeCode
from foveate.core.sanitize import replace_surrogates, replace_surrogates_in_json, wrap_in_frame
from foveate.core.state import ConversationState
from foveate.guardrails.types import GuardrailBlocked
from foveate.run.context import RunContext, create_run_context
from foveate.run.original_settings import restore_settings
from foveate.run.run_input import RunInput
from foveate.run.session import RunSession
from foveate.run.turns import replay_conversation

RunCommand = Callable[[RunSession], Awaitable[RunContext | None]]
"""Acquires a run's lease and returns its context, or None if there is nothing to execute."""

# A retry inherits these, so that it repeats neither conversions nor rejected requests.
_INHERITED_ENTRIES = (
    e.AttachmentResolved,
    e.HistorySummarised,
    e.ProfileOverridden,
    e.ContentRejected,
    e.ReasoningDropped,
    e.ScanResult,
)


class RunAlreadyExistsError(RunBusyError):
    """Another caller created the run first. Repeating the command in a new session joins it."""


async def start_run(
    session: RunSession, run_input: RunInput, *, has_custom_id: bool, queued: bool = False
) -> RunContext | None:
    """Create a run. With `has_custom_id` the id may exist, and that run is continued instead."""
    fingerprint = ""
    if has_custom_id:
        fingerprint = await asyncio.to_thread(run_input.compute_fingerprint)
        if entries := await session.find_entries(session.run_id):
            if not _is_same_input(entries[0], run_input, fingerprint):
                raise RunConflictError(
                    f"run_id {session.run_id!r} was already used with a different input. "
                    "Choose a new run_id."
                )
            return await _repeat_run(session)
    runs = await _replay_earlier_runs(
        session, run_input.conversation_id, run_input.replaces_run_id, run_input.runs
    )
    if run_input.runs:
        await session.require_deleted_runs()
    context = await create_run_context(session)
    history, history_errors = await _ingest_history(context.ingestor, run_input.history)
    parts = await context.ingestor.ingest_or_raise(run_input.contents, "user")
    started = e.RunStarted(
        session.config.name,
        context.model.profile_key,
        Message("user", parts, generate_id()),
        fingerprint,
        history=history,
        runs=runs,
        stable_context=_format_context(run_input.context, "stable"),
        context=_format_context(run_input.context, "dynamic"),
        metadata=_normalize_metadata(run_input.metadata or {}),
        parent_run_id=session.parent.run_id if session.parent else None,
        hook_version=session.config.policy.ingest_hook_version,
        queued=queued,
        conversation_id=run_input.conversation_id,
        replaces_run_id=run_input.replaces_run_id,
    )
    session.entries.add(started)
    _report_missing_runs(session)
    for error in history_errors:
        notice = f"A file in history could not be used. {error}"
        session.entries.add_notice(NoticeCode.UNUSABLE, notice, warn=True)
    return await _store_new_run(session, context)


async def resume_run(session: RunSession) -> RunContext | None:
    """Continue a run whose owner has stopped, or that ended on a transient provider error."""
    await session.load_run()
    if session.run.status is RunStatus.CANCELLED:
        return None
    return await _continue_run(session)


async def _repeat_run(session: RunSession) -> RunContext | None:
    """Continue any run that can be continued, or else end as the first call did."""
    await session.load_run()
    context, ended = await _continue_run(session), session.run.ended
    if ended and ended.status is RunStatus.ERROR:
        raise restore_error(ended.error_record, ended.error or "", session.run_id)
    return context


async def _continue_run(session: RunSession) -> RunContext | None:
    if ended := session.run.ended:
        # New messages in this run would change the history that a later turn has built on.
        if not ended.resumable or await session.has_dependent_runs():
            return None
    elif session.run.status is not RunStatus.RUNNING:
        return None
    context = await reopen_run(session)
    await session.acquire_lease(as_last_turn=ended is not None)
    return context


def _is_same_input(started: e.Entry, run_input: RunInput, fingerprint: str) -> bool:
    """The stored fingerprint omits roles and context attributes, so those are compared directly."""
    return (
        isinstance(started, e.RunStarted)
        and started.fingerprint == fingerprint
        and started.conversation_id == run_input.conversation_id
        and started.replaces_run_id == run_input.replaces_run_id
        and [m.role for m in started.history] == [m.role for m in run_input.history]
        and started.stable_context == _format_context(run_input.context, "stable")
        and started.context == _format_context(run_input.context, "dynamic")
    )


async def reopen_run(session: RunSession) -> RunContext:
    """Create the context for a loaded top-level run that the caller intends to continue."""
    if parent_run_id := session.run.started.parent_run_id:
        raise RunStateError(
            f"This is a sub-agent's run. Continue its parent, {parent_run_id}, instead."
        )
    await restore_settings(session)
    context = await create_run_context(session)
    _report_missing_runs(session)
    return context


async def retry_run(
    session: RunSession, original_run_id: str, metadata: Mapping[str, Any] | None
) -> RunContext:
    """Create a run that repeats a finished one from its last tool result."""
    entries = await session.read_entries(original_run_id)
    original = ConversationState(entries).run
    if not original.status.finished:
        raise RunStateError(
            f"Only a finished run can be retried, and the status is {original.status}. "
            "Resume or cancel it instead."
        )
    copied_messages = original.messages[1:]
    while copied_messages and copied_messages[-1].role != "tool":
        copied_messages.pop()
    started = original.started
    replaces_run_id = original_run_id if started.conversation_id else None
    runs = await _replay_earlier_runs(
        session, started.conversation_id, replaces_run_id, () if replaces_run_id else started.runs
    )
    context = await create_run_context(session)
    started = replace(
        started,
        agent=session.config.name,
        model=context.model.profile_key,
        fingerprint="",
        runs=runs,
        replaces_run_id=replaces_run_id,
        metadata=started.metadata if metadata is None else _normalize_metadata(metadata),
        parent_run_id=None,
        queued=False,
        retry_of=original_run_id,
        copied_messages=tuple(copied_messages),
    )
    session.entries.add(started)
    _report_missing_runs(session)
    for entry in entries:
        # The input itself is sent again, even if the provider rejected it.
        if isinstance(entry, e.ContentRejected) and entry.content_id.startswith(started.input.id):
            continue
        # The summary may have been read just before the deletion of a run that it covers.
        if isinstance(entry, e.HistorySummarised) and session.missing_run_ids:
            continue
        if isinstance(entry, _INHERITED_ENTRIES):
            session.entries.add(entry)
    context.model.refresh_overrides()
    return await _store_new_run(session, context)


async def validate_new_messages(
    session: RunSession, context: RunContext
) -> GuardrailBlocked | None:
    """Raise if a new attachment is unsupported or exceeds a request limit.

    A guardrail's block is returned instead of raised, because a blocked run is still stored.
    """
    with session.writer.collect_entries(context.builder):
        try:
            await context.builder.update_history()
        except GuardrailBlocked as blocked:
            return blocked
    context.builder.validate_new_attachments()
    return None


async def _store_new_run(session: RunSession, context: RunContext) -> RunContext:
    blocked = await validate_new_messages(session, context)
    if not await session.create_run():
        raise RunAlreadyExistsError(f"Another caller has just created the run {session.run_id!r}.")
    if "provider" in session.config.overridden_options:
        key = session.tenant_id, session.run_id
        session.caches.run_providers.put(key, session.config.provider)
    if blocked:
        raise blocked
    return context


async def _replay_earlier_runs(
    session: RunSession,
    conversation_id: str | None,
    replaces_run_id: str | None,
    runs: Sequence[str],
) -> tuple[str, ...]:
    """Return the ids of the replayed runs, without those that do not exist."""
    if conversation_id is None:
        await session.replay_runs(runs)
    else:
        runs = await replay_conversation(session, conversation_id, replaces_run_id, runs)
    missing_ids = set(session.missing_run_ids)
    return tuple(id for id in runs if id not in missing_ids) if missing_ids else tuple(runs)


def _report_missing_runs(session: RunSession) -> None:
    """A run continues even if a run that it replays has been deleted."""
    for run_id in session.missing_run_ids:
        notice = f"The earlier run {run_id} was deleted, so its messages are omitted."
        session.entries.add_notice(NoticeCode.RUN_DELETED, notice)


async def _ingest_history(
    ingestor: Ingestor, history: Sequence[ChatMessage | Message]
) -> tuple[tuple[Message, ...], list[Exception]]:
    messages: list[Message] = []
    all_errors: list[Exception] = []
    for message in history:
        if isinstance(message, ChatMessage):
            parts, errors = await ingestor.ingest_with_placeholders(message.parts, "user")
            message = Message(message.role, parts)
            all_errors += errors
        messages.append(message if message.id else replace(message, id=generate_id()))
    return tuple(messages), all_errors


def _format_context(blocks: Sequence[ContextBlock], placement: str) -> tuple[str, ...]:
    frames = []
    for block in blocks:
        if block.placement == placement:
            attributes = {"kind": block.kind} | ({"source": block.source} if block.source else {})
            frames.append(wrap_in_frame("context", replace_surrogates(block.content), **attributes))
    return tuple(frames)


def _normalize_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return `metadata` as it will be decoded from the journal."""
    check_metadata_depth(metadata)
    encoded = msgspec.json.encode(replace_surrogates_in_json(dict(metadata)))
    check_metadata_size(len(encoded))
    return msgspec.json.decode(encoded, type=dict[str, Any])
