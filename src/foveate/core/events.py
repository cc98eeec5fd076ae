"""The events that a stream yields and a notifier receives."""

from typing import Self

from msgspec import Struct

from foveate.core.entries import (
    Entry,
    NoticeAdded,
    RequestSummary,
    RunEnded,
    RunPaused,
    remove_private_fields,
)
from foveate.core.messages import ServerToolCall, ServerToolResult


class RunEvent(Struct, frozen=True, omit_defaults=True):
    """A committed journal entry, or a transient progress report.

    The transient types are `text_delta`, `reasoning_delta`, `retry` (discard the text streamed
    since the last `model_request`), `model_request`, `server_tool_call`, `server_tool_result` and
    `run_interrupted` (the run can be resumed).

    Attributes:
        type: The entry's type, or one of the transient types.
        run_id: The run that emitted the event.
        at: The Unix time of the event.
        seq: The entry's position in the run's journal, from 1. None for a transient event.
        entry: The journal entry, or the request's size for `model_request`.
        text: The delta, the reason for a retry, or a notice's text.
        tenant_id: The tenant that owns the run.
        part: The call or result of a `server_tool_call` or `server_tool_result`.
    """

    type: str
    run_id: str
    at: float
    seq: int | None = None
    entry: Entry | RequestSummary | None = None
    text: str = ""
    tenant_id: str | None = None
    part: ServerToolCall | ServerToolResult | None = None

    @classmethod
    def from_entry(
        cls, entry: Entry, run_id: str, at: float, seq: int, tenant_id: str | None
    ) -> Self:
        """Create the event for a committed entry.

        Args:
            entry: The journal entry.
            run_id: The id of the run.
            at: The time of the commit.
            seq: The entry's sequence number.
            tenant_id: The tenant that owns the run.
        """
        text = str(entry.notice) if isinstance(entry, NoticeAdded) else ""
        return cls(entry.type, run_id, at, seq, remove_private_fields(entry), text, tenant_id)

    @property
    def last(self) -> bool:
        """Whether no event follows until the run is continued."""
        return isinstance(self.entry, RunPaused | RunEnded) or self.type == "run_interrupted"
