"""Summarises older turns when text exceeds the context window. The journal retains every turn.

A summary is written from text alone, with each attachment replaced by its id. It therefore cannot
retain the content of a file that is later purged or redacted.
"""

from dataclasses import dataclass

import msgspec

from foveate.attachments.constraints import ModelConstraints
from foveate.core.attachments import MediaRef
from foveate.core.entries import HistorySummarised
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.messages import Message, ServerToolCall, ServerToolResult, ToolCall
from foveate.core.notices import NoticeCode
from foveate.core.state import ConversationState
from foveate.guardrails.redaction import Redactor, mask_json
from foveate.request.builder import RequestBuilder
from foveate.request.server_tools import format_server_part
from foveate.run.journal_writer import JournalWriter
from foveate.run.summary_writer import SummaryWriter

# Fractions of the tokens that are available to text.
_TRIGGER_FRACTION = 0.85
_VERBATIM_TAIL_FRACTION = 0.25
_SUMMARY_FRACTION = 0.12
# After a failed summary, the next attempt waits until the text has grown by this factor.
_RETRY_GROWTH = 1.1
_OMISSION_MARKER = "\n[Some turns are left out here.]"


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class Compactor:
    max_tokens: int | None
    summary_writer: SummaryWriter
    state: ConversationState
    entries: EntryBuffer
    writer: JournalWriter
    model: ModelConstraints
    builder: RequestBuilder
    redactor: Redactor
    _failed_at_tokens: int = 0

    async def compact_if_needed(self) -> bool:
        """Return whether a new summary was committed, after which the history must be updated."""
        builder, history = self.builder, self.builder.history
        capacity = min(builder.max_text_tokens, self.max_tokens or builder.max_text_tokens)
        # A summary cannot shorten the prompt, the tools or the run's input.
        fixed_tokens = builder.text_tokens - (history.size - history.input_size) // 4
        free_tokens = max(capacity - fixed_tokens, capacity // 8)
        allowance = self._get_text_allowance()
        if builder.text_tokens <= min(fixed_tokens + free_tokens * _TRIGGER_FRACTION, allowance):
            return False
        fits_verbatim = builder.text_tokens <= min(builder.max_text_tokens, allowance)
        if fits_verbatim and builder.text_tokens < self._failed_at_tokens * _RETRY_GROWTH:
            return False
        start = builder.summary.covers if builder.summary else 0
        end = self._find_cut_index(int(4 * free_tokens * _VERBATIM_TAIL_FRACTION))
        if end <= start:
            return False
        messages, rejections = self.state.messages, self.state.rejections[self.model.profile_key]
        previous = await self.redactor.mask_text(builder.summary.text) if builder.summary else ""
        lines = [
            await self._format_message(m) for m in messages[start:end] if m.id not in rejections
        ]
        target_tokens = int(
            min(capacity * _SUMMARY_FRACTION, free_tokens * _VERBATIM_TAIL_FRACTION)
        )
        summary = await self.summary_writer.write_summary(previous, lines, capacity, target_tokens)
        if summary is None and fits_verbatim:
            notice = "The model did not write a complete summary, so the history was sent in full."
            self.entries.add_notice(NoticeCode.UNSUMMARISED, notice, warn=True)
            self._failed_at_tokens = builder.text_tokens
            return False
        if summary is None:
            notice = "The model did not write a complete summary, so older turns were omitted."
            self.entries.add_notice(NoticeCode.UNSUMMARISED, notice, warn=True)
            summary = f"{previous.removesuffix(_OMISSION_MARKER)}{_OMISSION_MARKER}"
        else:
            notice = "Older turns were summarised to fit the context window."
            self.entries.add_notice(NoticeCode.COMPACTED, notice)
        digest = HistorySummarised.compute_digest(messages[:end])
        text = self.redactor.restore_values(summary)
        await self.writer.commit_or_halt(
            HistorySummarised(self.model.profile_key, end, digest, text)
        )
        self.model.refresh_overrides()
        builder.reset()
        return True

    def _get_text_allowance(self) -> float:
        """Reserve the newest attachments' tokens, but leave text a fifth of the window."""
        current_turn_index = self.builder.history.current_turn_index
        newest = (c for c in self.builder.list_candidates() if c.turn_index >= current_turn_index)
        window = self.model.profile.context_window or 2**40
        return max(window - sum(c.size.context_window for c in newest), window * 0.2)

    def _find_cut_index(self, tail_bytes: int) -> int:
        """Return how many messages to summarise, never separating a call from its result."""
        indexes = {message.id: index for index, message in enumerate(self.state.messages)}
        cut_index, size = 0, 0
        for group in reversed(self.builder.history.groups):
            size += group.size
            ids = [message.id for message in group.messages if message.id in indexes]
            if group.role != "tool" and ids:
                if cut_index and size > tail_bytes:
                    break
                # Consecutive user messages form one turn, whose older messages can be summarised.
                cut_index = indexes[ids[-1] if size > tail_bytes else ids[0]]
        return cut_index

    async def _format_message(self, message: Message) -> str:
        texts = []
        for part in message.parts:
            if isinstance(part, str):
                texts.append(await self.redactor.mask_text(part))
            elif isinstance(part, MediaRef):
                texts.append(f"[attachment {part.id}]")
            elif isinstance(part, ToolCall):
                masked = await mask_json(part.params, self.redactor.mask_text)
                params = msgspec.json.encode(masked).decode()
                texts.append(f"[calls {part.name} {params}]")
            elif isinstance(part, ServerToolCall | ServerToolResult):
                texts.append(await self.redactor.mask_text(format_server_part(part)))
        # Continuation lines are indented, so that a tool's text cannot imitate a new message.
        speaker = f"{message.role} {message.name}".strip()
        return f"{speaker}: " + " ".join(texts).replace("\n", "\n  ")
