"""Journals each request that was sent, so that the viewer can rebuild it."""

import asyncio
from typing import Literal

from foveate.core.entries import MessagesEdited, RequestFailed
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.request_details import RequestDetails, encode_edits
from foveate.guardrails.types import GuardrailBlocked
from foveate.run.control import RunHalted
from foveate.run.request_preparation import PreparedRequest
from foveate.run.tool_results import format_error


def record_request(entries: EntryBuffer, prepared: PreparedRequest) -> RequestDetails | None:
    """Add the hook's edits, and return the details for the entry that must be added next."""
    state = entries.state
    if prepared.edited_messages is not None:
        known = state.list_known_messages()
        try:
            entries.add(MessagesEdited(encode_edits(prepared.edited_messages, known)))
        except TypeError:  # A message that cannot be stored must not discard a paid reply.
            entries.add(MessagesEdited())
    return prepared.details.find_changes(state.request_details)


def record_failure(
    entries: EntryBuffer, prepared: PreparedRequest, error: BaseException | str
) -> None:
    """Record a request whose reply does not become part of the conversation."""
    cause: Literal["error", "blocked", "cancelled"] = "error"
    if isinstance(error, GuardrailBlocked):
        cause, error = "blocked", str(error)
    elif isinstance(error, asyncio.CancelledError | RunHalted):
        cause, error = "cancelled", "The request was cancelled."
    elif isinstance(error, BaseException):
        error = format_error(error)
    details = record_request(entries, prepared)
    entries.add(RequestFailed(prepared.summary, cause, error, details))
