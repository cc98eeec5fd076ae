"""The fold over journal entries, from which all conversation state is derived."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from foveate.core import entries as e
from foveate.core.attachments import MediaRef
from foveate.core.messages import Message, RunStatus, ToolCall
from foveate.core.notices import Notice
from foveate.core.request_details import RequestDetails, decode_edits
from foveate.core.usage import UsageRecord

_PROGRESS_ENTRIES = (e.ModelReplied, e.ToolFinished, e.RunPaused, e.RunEnded)


@dataclass(slots=True)
class RunState:
    """The state that belongs to a single run."""

    started: e.RunStarted
    status: RunStatus = RunStatus.RUNNING
    messages: list[Message] = field(default_factory=list)
    """The run's input and every later message."""
    unanswered_ids: set[str] = field(default_factory=set)
    """The messages that no reply follows yet. Only these can raise an error or block the run."""
    step_count: int = 0
    correction_count: int = 0
    """The requests to correct structured output, since the last other user message."""
    stalled_resume_count: int = 0
    """How many times the run has been resumed since it last completed a step or a tool call."""
    last_reply: e.ModelReplied | None = None
    open_calls: dict[str, ToolCall] = field(default_factory=dict)
    started_call_ids: set[str] = field(default_factory=set)
    decisions: dict[str, e.ToolDecided] = field(default_factory=dict)
    submitted_results: dict[str, Message] = field(default_factory=dict)
    pending: tuple[e.PendingCall, ...] = ()
    usage_records: list[UsageRecord] = field(default_factory=list)
    notices: dict[Notice, None] = field(default_factory=dict)
    """An ordered set."""
    ended: e.RunEnded | None = None

    def apply(self, entry: e.Entry) -> None:
        self.status = e.get_status_after(entry) or self.status
        if isinstance(entry, _PROGRESS_ENTRIES):
            self.stalled_resume_count = 0
        match entry:
            case e.RunStarted():
                self.messages = [entry.input, *entry.copied_messages]
                self.unanswered_ids = set() if entry.retry_of else {entry.input.id}
            case e.ModelReplied(message=message):
                self.messages.append(message)
                self.usage_records.append(entry.usage_record)
                self.last_reply, self.unanswered_ids = entry, set()
                self.step_count += 1
                self.open_calls = {call.id: call for call in message.calls}
            case e.ToolStarted():
                self.started_call_ids.add(entry.call_id)
            case e.ToolFinished(message=message) | e.MessageAdded(message=message):
                self.messages.append(message)
                self.unanswered_ids.add(message.id)
                self.open_calls.pop(message.call_id, None)
                if isinstance(entry, e.MessageAdded):
                    self.correction_count = self.correction_count + 1 if entry.is_correction else 0
            case e.ToolDecided():
                self.decisions[entry.call_id] = entry
            case e.ResultSubmitted():
                self.submitted_results[entry.message.call_id] = entry.message
            case e.UsageRecorded():
                self.usage_records.append(entry.usage_record)
            case e.NoticeAdded():
                self.notices[entry.notice] = None
            case e.RunPaused():
                self.pending = entry.pending
            case e.RunResumed():
                self.pending, self.ended = (), None
                self.stalled_resume_count += 1
            case e.RunEnded():
                self.ended, self.pending = entry, ()


class ConversationState:
    """The state of a conversation: the replayed runs, followed by the current run.

    Attributes:
        run: The latest run. It exists once a `RunStarted` entry has been applied.
        messages: Every message, in order.
        last_reply: The latest reply, in any run.
        refs: By id, the attachments that a tool call may refer to.
        call_ids: The id of every tool call.
        resolved_attachments: By profile key and occurrence id, what the model receives.
        summaries: By profile key, the latest summary.
        profile_overrides: By profile key, the attribute values that provider errors revealed.
        rejections: By profile key and content id, the provider's error message.
        scan_results: By content id, then by guardrail key and rendition hash.
        dropped_reasoning_ids: The messages at which reasoning was dropped.
        request_details: The prompt, tools and masks of the latest request.
        edited_messages: The latest result of `before_model`.
        text_length: The number of characters in the text of `messages`.
    """

    run: RunState

    def __init__(self, entries: Iterable[e.Entry] = ()) -> None:
        self.messages: list[Message] = []
        self.last_reply: e.ModelReplied | None = None
        self.refs: dict[str, MediaRef] = {}
        self.call_ids: set[str] = set()
        self.resolved_attachments: dict[str, dict[str, e.AttachmentResolved]] = defaultdict(dict)
        self.summaries: dict[str, e.HistorySummarised] = {}
        self.profile_overrides: dict[str, dict[str, Any]] = defaultdict(dict)
        self.rejections: dict[str, dict[str, str]] = defaultdict(dict)
        self.scan_results: dict[str, dict[tuple[str, str], e.ScanResult]] = {}
        self.dropped_reasoning_ids: set[str] = set()
        self.request_details = RequestDetails()
        self.edited_messages: list[Message] = []
        self.text_length = 0
        self._message_ids: set[str] = set()
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: e.Entry) -> None:
        match entry:
            case e.RunStarted():
                self.run = RunState(entry)
            case e.ModelReplied() | e.RequestFailed():
                if isinstance(entry, e.ModelReplied):
                    self.last_reply = entry
                if entry.details:
                    self.request_details.apply_changes(entry.details)
            case e.MessagesEdited():
                self.edited_messages = decode_edits(entry.items or (), self.list_known_messages())
            case e.AttachmentResolved():
                self.resolved_attachments[entry.profile][entry.occurrence_id] = entry
            case e.HistorySummarised():
                self.summaries[entry.profile] = entry
            case e.ProfileOverridden():
                value = tuple(entry.value) if isinstance(entry.value, list) else entry.value
                self.profile_overrides[entry.profile][entry.profile_field] = value
            case e.ContentRejected():
                self.rejections[entry.profile][entry.content_id] = entry.reason
            case e.ScanResult():
                results = self.scan_results.setdefault(entry.content_id, {})
                results[entry.guardrail, entry.rendition_sha256] = entry
            case e.ReasoningDropped():
                self.dropped_reasoning_ids.add(entry.through)
        self.run.apply(entry)
        if not isinstance(entry, e.ResultSubmitted):
            for message in e.get_messages(entry):
                self._add_message(message)

    def list_known_messages(self) -> list[Message]:
        """Return the messages that the indexes in the next `MessagesEdited` refer to."""
        return [*self.messages, *self.edited_messages]

    def is_unanswered(self, message_id: str) -> bool:
        """Return whether the message belongs to the current run and no reply follows it yet."""
        return message_id in self.run.unanswered_ids

    def _add_message(self, message: Message) -> None:
        # A retry copies the original run's messages, and both runs may be replayed.
        if message.id not in self._message_ids:
            self._message_ids.add(message.id)
            self.messages.append(message)
            self.text_length += sum([len(p) for p in message.parts if isinstance(p, str)])
            self.call_ids.update(call.id for call in message.calls)
            for ref in message.media:
                self.refs.setdefault(ref.id, ref)
