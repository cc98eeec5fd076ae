"""Builds each turn once, and retains reasoning only while the request before it is unchanged."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from foveate.attachments.occurrence import make_occurrence_id
from foveate.core.attachments import MediaRef
from foveate.core.computer import COMPUTER_TOOL_NAME
from foveate.core.entries import ReasoningDropped
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.messages import (
    Message,
    Part,
    Reasoning,
    ServerPart,
    ServerToolCall,
    ServerToolResult,
    SourceCitation,
    ToolCall,
)
from foveate.core.notices import NoticeCode
from foveate.core.request import Media, Outcome, ServerBlock, Turn
from foveate.core.request_details import Mask, apply_masks
from foveate.core.state import ConversationState
from foveate.guardrails.redaction import mask_json
from foveate.request.history import History, MessageGroup, find_truncation
from foveate.request.part_loader import RequestParts
from foveate.request.server_tools import format_server_part

_MISSING_RESULT_TEXT = "This call has no result yet. It may still take effect, or may have already."
_UNUSABLE_FILE_TEXT = "[This file could not be used.]"
_REJECTED_TEXT = "[This text was rejected by the model's provider and is not shown.]"


TurnPart = str | Media | ToolCall | Reasoning | ServerBlock


class TextEdit(NamedTuple):
    """One text before its masks. The offsets of `truncation` refer to the masked text."""

    original: str
    masks: tuple[Mask, ...]
    truncation: Mask | None = None


class BuiltPart(NamedTuple):
    """What one part of a message became in a turn.

    Attributes:
        source: The message's part, or None for text that the builder added.
        occurrence_id: The occurrence, if `source` is an attachment.
        edits: The edit of each text that was examined for `values`, in order.
    """

    group: MessageGroup | None
    message: Message
    source: Part | None
    occurrence_id: str
    values: Sequence[TurnPart]
    edits: list[TextEdit]


class TurnBuilder:
    """Converts the groups of `history` to masked and truncated turns.

    `header_json` is the encoded prompt, tools and output schema, which start the prefix digest.
    `get_parts` returns the loaded parts for an occurrence id. `has_computer` is whether the request
    declares the computer tool. `find_masks` receives a text, its turn's key and its ordinal in that
    turn, and is None without text guardrails. `on_part` observes each part that is built.
    """

    def __init__(
        self,
        *,
        state: ConversationState,
        entries: EntryBuffer,
        history: History,
        find_masks: Callable[[str, str, int], Awaitable[tuple[Mask, ...]]] | None,
        profile_key: str,
        header_json: bytes,
        has_computer: bool,
        get_parts: Callable[[str], RequestParts],
        on_part: Callable[[BuiltPart], None] | None = None,
    ) -> None:
        self._state, self._entries, self._history = state, entries, history
        self._find_masks, self._profile_key, self._get_parts = find_masks, profile_key, get_parts
        self._header_digest = hashlib.sha256(header_json).digest()
        self._turns = history.turns
        self._has_computer, self._on_part = has_computer, on_part
        self._edits: list[TextEdit] = []
        """The texts of the turn that is being built."""

    @property
    def prefix_digest(self) -> str:
        """The digest of the last built request, to which the reply's reasoning is bound."""
        return self._get_digest_before(len(self._turns)).hex()[:16]

    async def build_turns(self) -> list[Turn]:
        history, last_stale_group = self._history, None
        del self._turns[history.first_changed_index :]
        for group in history.groups[len(self._turns) :]:
            group.turn = turn = group.turn or await self._build_turn(group)
            previous_digest = self._get_digest_before(group.index)
            group.digest = hashlib.sha256(previous_digest + _encode_for_digest(turn)).digest()
            self._turns.append(turn)
            if _has_reasoning(turn):
                reply = group.messages[0]
                was_dropped = reply.id in self._state.dropped_reasoning_ids
                if was_dropped or reply.prefix != previous_digest.hex()[:16]:
                    last_stale_group = group
        history.first_changed_index = len(self._turns)
        if last_stale_group:
            self._drop_reasoning_through(last_stale_group)
        turns = list(self._turns)
        if turns and turns[-1].role == "assistant" and self._is_paused_by_other_model():
            # Only the issuer can continue a paused reply. Other models require a user turn.
            turns.append(Turn("user", self._add_text(None, Message("user", ()), "Continue.")))
        return turns

    def drop_all_reasoning(self) -> None:
        for group in reversed(self._history.groups):
            if group.turn and _has_reasoning(group.turn):
                self._drop_reasoning_through(group)
                return

    async def prepare_text(self, group: MessageGroup, message: Message, text: str) -> str:
        """Return one text of `message` as the model receives it."""
        if message.id in self._state.rejections[self._profile_key]:
            notice = "Text that the provider rejected earlier was replaced with a placeholder."
            self.add_notice(group.index, NoticeCode.REJECTED_TEXT, notice)
            self._edits.append(TextEdit(text, (Mask(0, len(text), _REJECTED_TEXT),)))
            return _REJECTED_TEXT
        # Mask first, because truncation could split a secret so that it no longer matches.
        text = await self._mask_text(group, text)
        if truncation := find_truncation(text, self._history.get_text_limit(group, message)):
            self._edits[-1] = self._edits[-1]._replace(truncation=truncation)
            text = apply_masks(text, [truncation])
            source = f"The result of {message.name}" if message.name else "An earlier message"
            notice = f"{source} is too long for the context window, so its middle was omitted."
            self.add_notice(group.index, NoticeCode.SHORTENED, notice)
        return text

    def add_notice(self, group_index: int, code: NoticeCode, message: str) -> None:
        """Add a notice, which every run that reuses the group also receives."""
        self._history.notices.setdefault((code, message), group_index)
        self._entries.add_notice(code, message)

    async def _mask_text(self, group: MessageGroup, text: str) -> str:
        masks: tuple[Mask, ...] = ()
        if self._find_masks:
            turn_key = self._history.get_turn_key(group)
            masks = await self._find_masks(text, turn_key, len(self._edits))
        self._edits.append(TextEdit(text, masks))
        return apply_masks(text, masks) if masks else text

    def _add_text(self, group: MessageGroup | None, message: Message, text: str) -> tuple[str]:
        """Return text that is in no message, and report it to `on_part`."""
        if self._on_part:
            self._on_part(BuiltPart(group, message, None, "", (text,), []))
        return (text,)

    def _is_paused_by_other_model(self) -> bool:
        reply = self._state.last_reply
        is_paused = reply and reply.stop_reason == "pause_turn"
        return bool(reply and is_paused and reply.request.profile != self._profile_key)

    def _get_digest_before(self, index: int) -> bytes:
        return self._history.groups[index - 1].digest if index else self._header_digest

    def _drop_reasoning_through(self, last_group: MessageGroup) -> None:
        """Vendors allow omitting the oldest reasoning blocks, but not blocks in the middle."""
        if (message_id := last_group.messages[0].id) not in self._state.dropped_reasoning_ids:
            self._entries.add(ReasoningDropped(message_id))
        for group in self._history.groups[: last_group.index + 1]:
            if group.turn and _has_reasoning(group.turn):
                parts = tuple(part for part in group.turn.parts if not isinstance(part, Reasoning))
                group.turn = self._turns[group.index] = Turn("assistant", parts)

    async def _build_turn(self, group: MessageGroup) -> Turn:
        self._edits = []
        if group.role == "tool":
            turn = await self._build_tool_turn(group)
        else:
            parts = [part for m in group.messages for part in await self._build_message(group, m)]
            if group.calls and self._has_rewritten_call(group):
                # The reasoning was signed together with the original call.
                parts = [part for part in parts if not isinstance(part, Reasoning)]
            turn = Turn(group.role, tuple(parts))
        if self._find_masks:
            group.masks = {i: edit.masks for i, edit in enumerate(self._edits) if edit.masks}
        return turn

    async def _build_tool_turn(self, group: MessageGroup) -> Turn:
        results, outcomes = {message.call_id: message for message in group.messages}, []
        for call_id, call in group.calls.items():
            computer_call = None
            if self._has_computer and call.name == COMPUTER_TOOL_NAME:
                computer_call = self._select_call_form(
                    self._history.groups[group.index - 1], call_id
                )
            if result := results.get(call_id):
                parts = await self._build_message(group, result)
                contents = tuple(part for part in parts if isinstance(part, str | Media))
                contents = contents or self._add_text(group, result, "(no output)")
            else:
                notice = f"An earlier call of {call.name} has no result."
                self._entries.add_notice(NoticeCode.OPEN_CALL, notice)
                result = Message("tool", (), call_id=call_id, name=call.name, success=False)
                contents = self._add_text(group, result, _MISSING_RESULT_TEXT)
            outcomes.append(Outcome(call.id, call.name, result.success, contents, computer_call))
        return Turn("tool", tuple(outcomes))

    async def _build_message(self, group: MessageGroup, message: Message) -> list[TurnPart]:
        parts: list[TurnPart] = []
        attachment_count = 0
        for source in message.parts:
            first_part, first_edit, occurrence_id = len(parts), len(self._edits), ""
            if isinstance(source, str):
                if source.strip():
                    parts.append(await self.prepare_text(group, message, source))
            elif isinstance(source, MediaRef):
                occurrence_id = make_occurrence_id(message, attachment_count)
                attachment_count += 1
                # A reply's files are sent inside the blocks that contain them.
                for loaded in self._get_parts(occurrence_id) if group.role != "assistant" else ():
                    parts.append(
                        await self._mask_text(group, loaded) if isinstance(loaded, str) else loaded
                    )
            elif group.role == "assistant" and (
                part := await self._build_reply_part(group, source)
            ):
                parts.append(part)
            if self._on_part:
                values, edits = parts[first_part:], self._edits[first_edit:]
                self._on_part(BuiltPart(group, message, source, occurrence_id, values, edits))
        return parts

    async def _build_reply_part(
        self, group: MessageGroup, part: ToolCall | Reasoning | ServerPart
    ) -> TurnPart | None:
        if isinstance(part, Reasoning):
            return part if group.messages[0].issuer == self._profile_key else None
        if not isinstance(part, ToolCall):
            return await self._build_block(group, part)
        call = self._select_call_form(group, part.id)
        if self._find_masks:
            mask_text = partial(self._mask_text, group)
            params, native = await mask_json([call.params, call.native], mask_text)
            call = replace(call, params=params, native=native)
        return call

    def _has_rewritten_call(self, group: MessageGroup) -> bool:
        return any(
            self._select_call_form(group, call_id).native is not call.native
            for call_id, call in group.calls.items()
        )

    def _select_call_form(self, reply_group: MessageGroup, call_id: str) -> ToolCall:
        """Return a call, with its `native` form only if this request can replay that form.

        A vendor rejects a safety check without an acknowledgement, so a call whose checks were not
        approved is replayed as an ordinary function call.
        """
        call = reply_group.calls[call_id]
        if call.native is None:
            return call
        results = self._history.groups[reply_group.index + 1].messages
        is_approved = any(result.approved for result in results if result.call_id == call_id)
        is_issuer = reply_group.messages[0].issuer == self._profile_key
        if is_issuer and self._has_computer and (is_approved or not call.safety_checks):
            return call
        return replace(call, native=None)

    async def _build_block(self, group: MessageGroup, part: ServerPart) -> str | ServerBlock | None:
        if part.data is None:
            return None
        if isinstance(part, SourceCitation):
            return ServerBlock({"citation": part.data})
        text = await self._mask_text(group, format_server_part(part))
        call_id = part.id if isinstance(part, ServerToolCall) else part.call_id
        if call_id in self._history.unpaired_server_ids:
            return text or None
        files = []
        if isinstance(part, ServerToolResult) and part.embeds_files:
            files = [await self._load_embedded_file(group, id) for id in part.file_ids]
        return ServerBlock(part.data, text, tuple(files), part.container)

    async def _load_embedded_file(self, group: MessageGroup, file_id: str) -> str | Media:
        """A block contains one rendition, so a file with several is sent as its text."""
        message = group.messages[0]
        ids = [ref.id for ref in message.media]
        if file_id not in ids:
            return _UNUSABLE_FILE_TEXT
        loaded = self._get_parts(make_occurrence_id(message, ids.index(file_id)))
        if len(media := [part for part in loaded if isinstance(part, Media)]) == 1:
            return media[0]
        text = "\n".join(part for part in loaded if isinstance(part, str))
        return await self._mask_text(group, text) or _UNUSABLE_FILE_TEXT


def _has_reasoning(turn: Turn) -> bool:
    return any(isinstance(part, Reasoning) for part in turn.parts)


def _encode_for_digest(turn: Turn) -> bytes:
    calls = [part for part in turn.parts if isinstance(part, ToolCall)]
    contents = [part if isinstance(part, str) else part.sha256 for part in turn.contents]
    return msgspec.json.encode([turn.role, contents, calls])
