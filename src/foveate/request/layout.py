"""Selects the messages of a request, inserting the summary and the run's context blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from foveate.core.entries import HistorySummarised, RunStarted
from foveate.core.messages import Message
from foveate.core.sanitize import wrap_in_frame
from foveate.core.state import ConversationState

_MAX_LISTED_IDS = 30


class MessageLayout(NamedTuple):
    summary: HistorySummarised | None
    messages: list[Message]
    """The messages to send, in order."""
    summarised_messages: list[Message]
    """The messages that `summary` replaces."""


def lay_out_messages(
    state: ConversationState, messages: Sequence[Message], profile_key: str, can_look: bool
) -> MessageLayout:
    """`messages` is either `state.messages` or the result of the `before_model` hook."""
    started, summary = state.run.started, state.summaries.get(profile_key)
    covered = summary.get_covered_messages(state.messages) if summary else ()
    summary = summary if covered else None
    # The run's own input is always sent verbatim.
    summarised = [message for message in covered if message.id != started.input.id]
    summarised_ids = {message.id for message in summarised}
    included = [Message("user", started.stable_context, started.input.id)]
    if summary:
        text = _format_summary(summary, summarised, can_look)
        included.append(Message("user", (text,), "summary"))
    included += (m for m in insert_context(started, messages) if m.id not in summarised_ids)
    return MessageLayout(summary, included, summarised)


def insert_context(started: RunStarted, messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with the run's context blocks before its input."""
    result = []
    for message in messages:
        if message.id == started.input.id:
            result.append(Message("user", started.context, message.id))
        result.append(message)
    return result


def _format_summary(summary: HistorySummarised, summarised: list[Message], can_look: bool) -> str:
    text = f"The earlier turns of this conversation, in short:\n{summary.text}"
    # The user's files sort last, so that they remain when the list is truncated.
    by_origin = sorted(summarised, key=lambda message: message.origin == "user")
    if ids := list(dict.fromkeys(ref.id for message in by_origin for ref in message.media)):
        remedy = ", and look can show any of them" if can_look else ""
        listed_ids = ", ".join(ids[-_MAX_LISTED_IDS:])
        text += f"\nTheir attachments are omitted{remedy}. Among them: {listed_ids}"
    return wrap_in_frame("summary", text)
