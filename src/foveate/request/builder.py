"""Builds one model's request from conversation state, at a cost proportional to what changed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import msgspec

from foveate.attachments.large_files.previews import NO_FILE_TOOLS, FileTools
from foveate.attachments.occurrence import AttachmentOccurrence
from foveate.attachments.pipeline import AttachmentPipeline
from foveate.core.computer import find_computer_spec
from foveate.core.entries import Entry, HistorySummarised
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.messages import Message
from foveate.core.notices import NoticeCode
from foveate.core.renditions import estimate_text_tokens
from foveate.core.request import Request
from foveate.core.request_details import BuildOptions, Mask, RequestDetails
from foveate.guardrails.redaction import Redactor
from foveate.guardrails.types import GuardrailBlocked
from foveate.request.eviction import EvictionCandidate, RequestSize, plan_evictions, sum_sizes
from foveate.request.header import RequestHeader, encode_header
from foveate.request.history import Checkpoint, History, MessageGroup
from foveate.request.layout import insert_context, lay_out_messages
from foveate.request.occurrence_tracker import OccurrenceSnapshot, OccurrenceTracker
from foveate.request.part_loader import PartLoader, RequestParts
from foveate.request.representation import RepresentationSelector
from foveate.request.server_tools import adapt_reply
from foveate.request.turn_builder import TurnBuilder

# Allowances for JSON escapes, and for the request's own fields.
_JSON_EXPANSION, _BODY_OVERHEAD = 1.25, 1024


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class RequestSnapshot:
    """The turns that one run built. The next run rebuilds only those from that run's input on.

    Attributes:
        settings: Everything but the messages on which the turns depend.
        message_count: The number of the state's messages before `checkpoint`.
        size: The approximate bytes of memory that the turns retain.
    """

    settings: tuple[object, ...]
    history: History
    checkpoint: Checkpoint
    message_count: int
    occurrences: OccurrenceSnapshot
    summary: HistorySummarised | None
    redactor: Redactor
    size: int


class RequestBuilder:
    """Call `update_history`, then `build_request`, then `drain_entries`.

    Building a request makes decisions, such as evictions and scan results. The builder applies
    them to `state` and returns them from `drain_entries`. A run commits those entries, and a dry
    run discards them.

    Attributes:
        header: The request without turns: its prompt, tools and output schema.
        history: The turns so far.
        summary: The summary that replaces older turns, if any.
    """

    def __init__(
        self,
        pipeline: AttachmentPipeline,
        header: RequestHeader,
        file_tools: FileTools = NO_FILE_TOOLS,
    ) -> None:
        can_look = file_tools.can_look
        state, model, policy = pipeline.state, pipeline.model, pipeline.policy
        redactor, blob_session = pipeline.redactor, pipeline.blob_session
        self._state, self._model, self._policy, self._can_look = state, model, policy, can_look
        self._redactor, self._blob_session = redactor, blob_session
        self._entries = entries = EntryBuffer(state)
        selector = RepresentationSelector(
            state=state,
            entries=entries,
            model=model,
            policy=policy,
            previews=pipeline.create_previews(file_tools),
            access=pipeline.access,
            renditions=pipeline.renditions,
            descriptions=pipeline.descriptions,
            scanner=pipeline.create_scanner(entries),
        )
        self._occurrences = OccurrenceTracker(
            state=state,
            model=model,
            access=pipeline.access,
            purge_tracker=pipeline.purge_tracker,
            selector=selector,
            loader=PartLoader(
                blob_session, can_look=can_look, include_names=not redactor.text_guardrails
            ),
            max_images_per_message=policy.max_images_per_message,
        )
        self.header, self._header = header.request, header
        self._header_json = encode_header(header.prompt, header.declarations)
        self._has_computer = find_computer_spec(self.header) is not None
        self.summary: HistorySummarised | None = None
        self._set_history(History(0, ""))
        self._snapshot: RequestSnapshot | None = None
        self._settings: tuple[object, ...] = ()
        self._checkpoint: tuple[Checkpoint, int] | None = None
        self._added_message_count: int | None = None
        """How many of the state's messages `history` has, or None if it must be rebuilt."""

    @property
    def max_text_tokens(self) -> int:
        """The tokens available to text. Half of the body is reserved for attachments."""
        profile = self._model.profile
        return min(profile.context_window or 2**40, profile.max_request_bytes // 8)

    @property
    def text_tokens(self) -> int:
        return estimate_text_tokens(len(self._header_json) + self.history.size)

    @property
    def text_bytes(self) -> int:
        return int((len(self._header_json) + self.history.size) * _JSON_EXPANSION) + _BODY_OVERHEAD

    @property
    def attachment_size(self) -> RequestSize:
        return sum_sizes(self.list_candidates())

    @property
    def estimated_tokens(self) -> int:
        return self.text_tokens + int(self.attachment_size.context_window)

    @property
    def prefix_digest(self) -> str:
        """The digest of the last built request, excluding reasoning."""
        return self._turn_builder.prefix_digest

    def list_candidates(self) -> list[EvictionCandidate]:
        return self._occurrences.list_candidates()

    def list_included(self) -> list[tuple[AttachmentOccurrence, RequestParts]]:
        """Return the occurrences that the last request included, with their parts."""
        tracker = self._occurrences
        return [(o, tracker.get_parts(o.id)) for o in tracker.list_included()]

    def drain_entries(self) -> list[Entry]:
        """Return the journal entries produced since the last call, even by a call that raised."""
        return self._entries.drain_entries()

    def reset(self) -> None:
        """Rebuild the history at the next update, after a summary or a change of constraints."""
        self._added_message_count = None

    def create_snapshot(self) -> RequestSnapshot | None:
        """Return the built turns for the next run, or None if it could not reuse them."""
        occurrences = self._occurrences.create_snapshot()
        is_reusable = self._added_message_count and not self._redactor.has_matched_values
        if not (is_reusable and self._checkpoint and occurrences):
            return None
        return RequestSnapshot(
            settings=self._settings,
            history=self.history,
            checkpoint=self._checkpoint[0],
            message_count=self._checkpoint[1],
            occurrences=occurrences,
            summary=self.summary,
            redactor=self._redactor,
            size=2 * self.history.size + int(self.attachment_size.request_bytes),
        )

    def restore_snapshot(self, snapshot: RequestSnapshot | None) -> None:
        """Offer the previous run's turns to the first `update_history`."""
        self._snapshot = snapshot

    async def update_history(self, edited_messages: Sequence[Message] | None = None) -> None:
        """Add the state's new messages, or use `edited_messages`, and resolve their attachments.

        Raises:
            GuardrailBlocked: If a guardrail blocks an unanswered message.
            FoveateError: If a required attachment cannot be sent.
        """
        messages = self._state.messages
        snapshot, self._snapshot = self._snapshot, None
        if edited_messages is not None:
            await self._rebuild_history(edited_messages)
        elif self._added_message_count is None:
            if not (snapshot and await self._extend_snapshot(snapshot)):
                await self._rebuild_history(messages)
        else:
            for message in messages[self._added_message_count :]:
                await self._add_message(message)
        self._added_message_count = len(messages) if edited_messages is None else None
        await self._occurrences.resolve_all(has_guardrails=bool(self._redactor.guardrails))

    def validate_new_attachments(self) -> None:
        """Raise `MediaLimitError` if the required attachments exceed a limit even without text."""
        self._plan_evictions(_BODY_OVERHEAD, 0, minimal=False)

    async def build_request(self, *, minimal_eviction: bool = False) -> Request:
        evicted_ids = self._plan_evictions(self.text_bytes, self.text_tokens, minimal_eviction)
        dropped_reasoning_count = len(self._state.dropped_reasoning_ids)
        for occurrence_id in evicted_ids:
            self._occurrences.evict_occurrence(occurrence_id)
        await self._occurrences.load_all()
        for index in self._occurrences.drain_changed_turns():
            self.history.invalidate_group(self.history.groups[index])
        turns = await self._turn_builder.build_turns()
        if evicted_ids and len(self._state.dropped_reasoning_ids) > dropped_reasoning_count:
            notice = (
                "Evicting images changed the request's prefix, so earlier reasoning was dropped."
            )
            self._entries.add_notice(NoticeCode.REASONING_DROPPED, notice, warn=True)
        self._blob_session.release_committed_data()
        return msgspec.structs.replace(self.header, turns=turns)

    def collect_details(self) -> RequestDetails:
        """Return what `replay_request` needs in order to rebuild the last request."""
        history, has_masks = self.history, bool(self._redactor.text_guardrails)
        return RequestDetails(
            self._header.prompt,
            self._header.declarations,
            BuildOptions(history.text_bytes, self._can_look, self._has_computer, has_masks),
            {history.get_turn_key(g): g.masks for g in history.groups} if has_masks else {},
        )

    def drop_all_reasoning(self) -> None:
        self._turn_builder.drop_all_reasoning()

    async def prepare_text(self, group: MessageGroup, message: Message) -> str:
        """Return the text of `message`, masked and truncated as in a request."""
        return await self._turn_builder.prepare_text(group, message, message.text)

    async def _find_masks(self, text: str, turn_key: str, ordinal: int) -> tuple[Mask, ...]:
        return await self._redactor.find_masks(text)

    def _set_history(self, history: History) -> None:
        self.history = history
        self._turn_builder = TurnBuilder(
            state=self._state,
            entries=self._entries,
            history=history,
            find_masks=self._find_masks if self._redactor.text_guardrails else None,
            profile_key=self._model.profile_key,
            header_json=self._header_json,
            has_computer=self._has_computer,
            get_parts=self._occurrences.get_parts,
        )

    async def _rebuild_history(self, messages: Sequence[Message]) -> None:
        self._record_header_results()
        started = self._state.run.started
        self._set_history(History(4 * self.max_text_tokens, started.input.id))
        self._settings = self._collect_settings()
        self._occurrences.clear()
        layout = lay_out_messages(self._state, messages, self._model.profile_key, self._can_look)
        self.summary = layout.summary
        await self._redactor.index_messages(layout.summarised_messages)
        await self._add_laid_out(layout.messages)
        self._occurrences.remove_summarised(layout.summarised_messages)

    async def _extend_snapshot(self, snapshot: RequestSnapshot) -> bool:
        """Return False if the result could differ from that of `_rebuild_history`."""
        self._settings, started = self._collect_settings(), self._state.run.started
        if self._settings != snapshot.settings or self._redactor.has_matched_values:
            return False
        self._record_header_results()
        self._redactor.inherit_model_texts(snapshot.redactor)
        snapshot.history.rewind(snapshot.checkpoint, started.input.id)
        self._set_history(snapshot.history)
        self._occurrences.restore_snapshot(snapshot.occurrences, snapshot.checkpoint.group_count)
        self.summary = snapshot.summary
        for code, notice in self.history.notices:
            self._entries.add_notice(code, notice)
        if self._redactor.text_guardrails:
            await self._scan_message(Message("user", started.stable_context, started.input.id))
        messages = self._state.messages[snapshot.message_count :]
        await self._add_laid_out(insert_context(started, messages))
        return not self._redactor.has_matched_values

    async def _add_laid_out(self, messages: Sequence[Message]) -> None:
        """Add the rest of a layout, with a checkpoint before the run's context and input."""
        run, self._checkpoint = self._state.run, None
        message_count = len(self._state.messages) - len(run.messages)
        is_reusable = (
            self._state.messages[message_count : message_count + 1] == [run.started.input]
            and (self.summary.covers if self.summary else 0) <= message_count
        )
        for message, following in zip_longest(messages, messages[1:]):
            if is_reusable and following is run.started.input:
                checkpoint = self.history.create_checkpoint()
                self._checkpoint = (checkpoint, message_count) if checkpoint else None
            await self._add_message(message)

    def _collect_settings(self) -> tuple[object, ...]:
        state, profile_key = self._state, self._model.profile_key
        return (
            *(self._header_json, self._model.current, self._policy, self._can_look),
            tuple(self._redactor.guardrails),
            state.run.started.stable_context,
            state.summaries.get(profile_key),
            len(state.rejections[profile_key]),
        )

    def _record_header_results(self) -> None:
        for notice in self._header.notices:
            self._entries.add_notice(notice.code, notice.message, warn=True)
        for result in self._header.scan_results:
            self._entries.add_scan_result(result)
            if result.action == "block":
                raise GuardrailBlocked(result)

    async def _add_message(self, message: Message) -> None:
        if self._redactor.text_guardrails:
            await self._scan_message(message)
        message = adapt_reply(message, self._model.profile_key)
        for group, added_message in self.history.add_message(message):
            self._occurrences.add_message(added_message, group.index)

    async def _scan_message(self, message: Message) -> None:
        is_unanswered = self._state.is_unanswered(message.id)
        await self._redactor.index_messages([message], use_cache=not is_unanswered)
        for text in (part for part in message.parts if isinstance(part, str)):
            for result in await self._redactor.scan_text(message.id, text):
                if is_unanswered:
                    self._entries.add_scan_result(result)
                if result.action == "block":
                    if is_unanswered:
                        raise GuardrailBlocked(result)
                    notice = "A guardrail removed text from an earlier message."
                    index = max(0, len(self.history.groups) - 1)
                    self._turn_builder.add_notice(index, NoticeCode.GUARDRAIL_TEXT, notice)

    def _plan_evictions(self, text_bytes: int, text_tokens: int, minimal: bool) -> list[str]:
        profile, current_turn_index = self._model.profile, self.history.current_turn_index
        limits = RequestSize(
            profile.max_images,
            max(0, profile.max_request_bytes - text_bytes),
            profile.max_pages,
            profile.max_audio_seconds or math.inf,
            max(0, (profile.context_window or math.inf) - text_tokens),
            self._policy.max_estimated_image_tokens_per_request or math.inf,
            profile.max_documents or math.inf,
        )
        # An attachment stops being required once a reply follows it.
        candidates = [
            c._replace(is_required=False)
            if c.is_required and c.turn_index < current_turn_index
            else c
            for c in self.list_candidates()
        ]
        return plan_evictions(
            candidates,
            limits,
            current_turn_index=current_turn_index,
            many_images=profile.many_images,
            drop=self._policy.drop,
            minimal=minimal,
        )
