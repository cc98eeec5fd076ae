"""Selects the runs that a new turn of a conversation replays."""

import time
from collections.abc import Sequence

from foveate.core.errors import RunBusyError, RunConflictError, RunStateError
from foveate.core.messages import RunStatus
from foveate.run.session import RunSession
from foveate.store.conversations import LastTurn, make_turn_not_found_error


async def replay_conversation(
    session: RunSession, conversation_id: str, replaces_run_id: str | None, runs: Sequence[str]
) -> Sequence[str]:
    """Apply the turns that precede the new one to `session`, and return their ids."""
    journal, tenant_id = session.config.store.journal, session.tenant_id
    session.last_turn = last_turn = await journal.find_last_turn(tenant_id, conversation_id)
    if last_turn and runs:
        raise RunConflictError(
            f"runs can only begin a new conversation, and {conversation_id!r} exists. Omit runs."
        )
    if last_turn:
        _require_ended(conversation_id, last_turn)
    if replaces_run_id is not None:
        replaced = await session.config.store.get_run(replaces_run_id, tenant_id=tenant_id)
        if replaced.conversation_id != conversation_id:
            raise make_turn_not_found_error(conversation_id, replaces_run_id)
        runs = await journal.load_chain(tenant_id, replaces_run_id)
    elif last_turn:
        return await session.replay_through(last_turn.run_id)
    await session.replay_runs(runs)
    return runs


def _require_ended(conversation_id: str, turn: LastTurn) -> None:
    """A turn that continued later would change the history on which the next one was built."""
    if turn.status.waiting:
        raise RunStateError(
            f"The last turn of the conversation {conversation_id!r} has the status {turn.status}. "
            f"Answer or cancel the run {turn.run_id!r} first.",
            run_id=turn.run_id,
        )
    if turn.status is RunStatus.RUNNING:
        retry_after = max(0.0, turn.lease_expires_at - time.time())
        remedy = "Wait for it" if retry_after else "No process is executing it, so resume it"
        raise RunBusyError(
            f"The run {turn.run_id!r} in the conversation {conversation_id!r} has not ended. "
            f"{remedy}, or cancel it.",
            run_id=turn.run_id,
            retry_after=retry_after,
        )
