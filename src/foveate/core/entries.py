"""The journal's entries. A run's state is a fold over them (`core/state.py`).

This module defines the stored format: each `tag` and field name, or its `field(name=...)`, is
stored. Add fields only with defaults; any other change requires a new schema version and a
migration. No entry contains an attachment's bytes or anything derived from them.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from foveate.core.attachments import MediaRef
from foveate.core.error_records import ErrorRecord
from foveate.core.errors import StoreError
from foveate.core.messages import Message, RunStatus, StopReason, ToolCall
from foveate.core.notices import Notice, NoticeCode
from foveate.core.renditions import RenditionSet
from foveate.core.request_details import EditItem, RequestDetails
from foveate.core.usage import UsageRecord

# These strings are stored. Each is also the name of a `Profile` attribute, which a test checks.
OverridableField = Literal[
    "vision",
    "pdf",
    "audio_types",
    "video_types",
    "min_side",
    "max_side",
    "max_images",
    "max_pages",
    "max_part_bytes",
    "max_file_bytes",
    "max_request_bytes",
    "context_window",
]


class _BaseEntry(Struct, frozen=True, omit_defaults=True):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class RunStarted(_BaseEntry, frozen=True, tag="run_started"):
    """The first entry of every run, with all of its input."""

    agent: str
    model: str
    input: Message
    fingerprint: str = ""
    """A hash of the caller's input, which distinguishes a repeated `run_id` from a reused one."""
    history: tuple[Message, ...] = ()
    runs: tuple[str, ...] = ()
    stable_context: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    metadata: dict[str, Any] = {}
    parent_run_id: str | None = None
    retry_of: str | None = None
    copied_messages: tuple[Message, ...] = field(default=(), name="carried")
    """In a retry, the steps that the original run completed after its input."""
    hook_version: str | None = None
    queued: bool = False
    """Whether `create_run` stored it for a worker, so that a server must not resume it."""
    conversation_id: str | None = None
    replaces_run_id: str | None = None


class RunResumed(_BaseEntry, frozen=True, tag="run_resumed"):
    """A new owner acquired the run's lease."""

    agent: str
    parent_run_id: str | None = None


class RequestSummary(_BaseEntry, frozen=True, tag="model_request"):
    """The size of one request. It is stored inside `ModelReplied` or `RequestFailed`."""

    profile: str
    vendor: str
    model: str
    at: float
    images: int = 0
    attachments: int = 0
    media_bytes: int = 0
    estimated_tokens: int = 0
    estimated_image_tokens: int | None = None
    prefix: str = ""
    """A digest of the request, excluding reasoning."""


class CitationCheck(Struct, frozen=True):
    """Whether a citation's quote was found. It is stored inside `ModelReplied`."""

    media_id: str
    page: int
    is_verified: bool


class ModelReplied(_BaseEntry, frozen=True, tag="model_reply"):
    """A reply that became part of the conversation."""

    message: Message
    stop_reason: StopReason
    usage_record: UsageRecord = field(name="charge")
    request: RequestSummary
    citation_checks: tuple[CitationCheck, ...] = ()
    details: RequestDetails | None = None


class RequestFailed(_BaseEntry, frozen=True, tag="request_failed"):
    """A request was attempted, and no reply to it became part of the conversation."""

    request: RequestSummary
    cause: Literal["error", "blocked", "cancelled"]
    error: str
    details: RequestDetails | None = None


class MessagesEdited(_BaseEntry, frozen=True, tag="messages_edited"):
    """What `before_model` returned for the request that the next entry records."""

    items: tuple[EditItem, ...] | None = None
    """None if they were erased together with an earlier run, or could not be stored."""


class UsageRecorded(_BaseEntry, frozen=True, tag="charged"):
    """The usage of a summary, a probe, a discarded reply or a sub-agent's step."""

    usage_record: UsageRecord = field(name="charge")
    purpose: str


class ToolDecided(_BaseEntry, frozen=True, tag="tool_decided"):
    """The decision on a call, by `before_tool` (allow, ask) or by a person (approve, reject)."""

    call_id: str
    decision: Literal["allow", "ask", "approve", "reject"]
    reason: str | None = None


class ToolStarted(_BaseEntry, frozen=True, tag="tool_started"):
    """Committed before a tool runs, so that after a crash it is known that it may have run."""

    call_id: str
    name: str


class ToolFinished(_BaseEntry, frozen=True, tag="tool_result"):
    """The result of one tool call."""

    message: Message


class ResultSubmitted(_BaseEntry, frozen=True, tag="submitted"):
    """A result for a paused sub-agent's call, stored in the parent until the sub-agent resumes."""

    message: Message


class MessageAdded(_BaseEntry, frozen=True, tag="message_added"):
    """A user message that the loop added, such as a request to correct structured output."""

    message: Message
    is_correction: bool = False


class AttachmentResolved(_BaseEntry, frozen=True, tag="shown"):
    """What `profile` receives for one attachment occurrence: renditions or a placeholder."""

    profile: str
    occurrence_id: str = field(name="slot")
    """The message's id and the attachment's index within it, joined by a dot."""
    ref: MediaRef
    rendition_set: RenditionSet | None = field(default=None, name="rendering")
    cache_key: str = field(default="", name="recipe")
    reason: NoticeCode | None = None
    """The reason for the placeholder, when there are no renditions."""
    placeholder: str | None = None


class HistorySummarised(_BaseEntry, frozen=True, tag="summarised"):
    """For `profile`, `text` replaces the first `covers` messages, whose ids hash to `digest`."""

    profile: str
    covers: int
    digest: str
    text: str

    @staticmethod
    def compute_digest(messages: Sequence[Message]) -> str:
        return hashlib.sha256(" ".join(m.id for m in messages).encode()).hexdigest()[:16]

    def get_covered_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Return nothing if `messages` has another prefix, as under a different `runs=` list."""
        prefix = messages[: self.covers]
        return prefix if self.compute_digest(prefix) == self.digest else ()


class ProfileOverridden(_BaseEntry, frozen=True, tag="learned"):
    """A provider error revealed the actual value of one `Profile` attribute."""

    profile: str
    profile_field: OverridableField = field(name="field")
    value: Any


class ContentRejected(_BaseEntry, frozen=True, tag="rejected"):
    """The provider of `profile` rejected some content, which is not sent to it again."""

    profile: str
    content_id: str = field(name="subject")
    """An attachment's sha256, an occurrence id, or a message id for that message's text."""
    reason: str


class ReasoningDropped(_BaseEntry, frozen=True, tag="reasoning_dropped"):
    """Reasoning up to and including the message `through` is never sent again."""

    through: str


class ScanResult(_BaseEntry, frozen=True, tag="verdict"):
    """The outcome of one guardrail's scan."""

    content_id: str = field(name="subject")
    """An attachment's sha256 if the result applies to the whole file. Otherwise a message id, an
    attachment id or "output"."""
    guardrail: str
    """The guardrail's `id@version`."""
    action: Literal["pass", "warn", "redact", "block"]
    entities: tuple[str, ...] = ()
    rendition_sha256: str = field(default="", name="piece")
    """The page, frame or other rendition that was scanned."""


class NoticeAdded(_BaseEntry, frozen=True, tag="notice"):
    """A notice for the caller."""

    notice: Notice


class PendingCall(Struct, frozen=True):
    """A call that a paused run waits for. A sub-agent's call has the id `parent_id/child_id`."""

    call: ToolCall
    status: RunStatus
    reason: str | None = None


class RunPaused(_BaseEntry, frozen=True, tag="run_paused"):
    """The run released its lease to wait for an approval, a client tool or human input."""

    status: RunStatus
    pending: tuple[PendingCall, ...]


class RunEnded(_BaseEntry, frozen=True, tag="run_ended"):
    """The run ended. If it is `resumable`, a `RunResumed` may follow."""

    status: RunStatus
    error: str | None = None
    partial: str = ""
    """The text that had been streamed when the run was cancelled."""
    error_record: ErrorRecord | None = None
    resumable: bool = False
    """Whether the cause was a transient provider error, or the cancellation of the task."""


Entry = (
    RunStarted
    | RunResumed
    | ModelReplied
    | RequestFailed
    | MessagesEdited
    | UsageRecorded
    | ToolDecided
    | ToolStarted
    | ToolFinished
    | ResultSubmitted
    | MessageAdded
    | AttachmentResolved
    | HistorySummarised
    | ProfileOverridden
    | ContentRejected
    | ReasoningDropped
    | ScanResult
    | NoticeAdded
    | RunPaused
    | RunEnded
)

encode_entry = msgspec.json.Encoder().encode
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


def decode_entry(stored: bytes) -> Entry:
    try:
        return _decoder.decode(stored)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise StoreError("A journal entry is corrupt. Restore the run from a backup.") from None


def validate_entry(entry: Entry) -> None:
    """Raise if `entry` would not decode, since one such entry makes its whole run unreadable."""
    try:
        _decoder.decode(encode_entry(entry))
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        problem = error if isinstance(error, msgspec.ValidationError) else type(error).__name__
        raise TypeError(f"A {entry.type} entry cannot be stored: {problem}") from None


def remove_private_fields(entry: Entry) -> Entry:
    """Return `entry` without the prompt and the other details that only the viewer may read."""
    if isinstance(entry, ModelReplied | RequestFailed) and entry.details:
        return msgspec.structs.replace(entry, details=None)
    return MessagesEdited() if isinstance(entry, MessagesEdited) else entry


def get_messages(entry: Entry) -> tuple[Message, ...]:
    if isinstance(entry, RunStarted):
        return (*entry.history, entry.input, *entry.copied_messages)
    if isinstance(entry, ModelReplied | ToolFinished | ResultSubmitted | MessageAdded):
        return (entry.message,)
    return ()


def get_status_after(entry: Entry) -> RunStatus | None:
    """Return the run's status after `entry`, or None if the entry does not change it."""
    if isinstance(entry, RunStarted | RunResumed):
        return RunStatus.RUNNING
    return entry.status if isinstance(entry, RunPaused | RunEnded) else None


def get_media_refs(entry: Entry) -> tuple[MediaRef, ...]:
    """Return the attachments that `entry` protects from garbage collection."""
    if isinstance(entry, AttachmentResolved):
        return (entry.ref,)
    return tuple(ref for message in get_messages(entry) for ref in message.media)
