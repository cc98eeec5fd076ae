"""Divides a text as it was sent into unchanged segments and changes, for the viewer to mark."""

import math
import re
from collections import deque
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, takewhile
from typing import Literal

import msgspec
from msgspec import Struct

from foveate.core.messages import ServerToolCall, ToolCall
from foveate.core.request_details import Mask
from foveate.request.turn_builder import TextEdit

ChangeReason = Literal["edited", "masked", "truncated"]

# `SequenceMatcher` takes quadratic time, so a longer difference is marked as one change.
_MAX_COMPARED_TOKENS = 1000


class Segment(Struct, omit_defaults=True):
    """`original` is the stored text that `text` replaced, or None if `text` is unchanged."""

    text: str
    original: str | None = None
    reason: ChangeReason | None = None


class SentText(Struct):
    segments: list[Segment]


def format_call(call: ToolCall | ServerToolCall) -> str:
    """Return the text of `call` that the viewer displays, compares and searches."""
    return f"{call.name}({msgspec.json.encode(call.params).decode()})"


def describe_edit(edit: TextEdit, stored: str | None = None) -> SentText:
    """`stored` is the text before `before_model`, if that differs from `edit.original`."""
    segments = compare_texts(edit.original if stored is None else stored, edit.original).segments
    segments = _apply_masks(segments, edit.masks, "masked")
    if edit.truncation:
        segments = _apply_masks(segments, [edit.truncation], "truncated")
    return SentText(segments)


def compare_texts(stored: str, sent: str, reason: ChangeReason = "edited") -> SentText:
    masks = _find_differences(stored, sent) if stored != sent else []
    return SentText(_apply_masks([Segment(stored)], masks, reason))


def _find_differences(stored: str, sent: str) -> list[Mask]:
    old, new = (re.findall(r"\w+|\W", text) for text in (stored, sent))
    offsets = [0, *accumulate(map(len, old))]
    head = _count_common_tokens(old, new)
    tail = _count_common_tokens(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    opcodes: Sequence[tuple[str, int, int, int, int]] = [("replace", 0, len(old), 0, len(new))]
    if max(len(old), len(new)) <= _MAX_COMPARED_TOKENS:
        opcodes = SequenceMatcher(lambda token: not token.isalnum(), old, new).get_opcodes()
    return [
        Mask(offsets[head + start], offsets[head + end], "".join(new[new_start:new_end]))
        for operation, start, end, new_start, new_end in opcodes
        if operation != "equal"
    ]


def _count_common_tokens(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, old, new)))


def _apply_masks(
    segments: list[Segment], masks: Sequence[Mask], reason: ChangeReason
) -> list[Segment]:
    """The offsets of `masks` refer to the joined `text` of `segments`."""
    remaining, position, segment_start = deque(segments), 0, 0

    def pop_until(end: float) -> list[Segment]:
        nonlocal position, segment_start
        popped = []
        while remaining and position < end:
            segment = remaining[0]
            segment_end = segment_start + len(segment.text)
            cut = int(min(end, segment_end))
            # A change that is divided retains its original in the first part.
            original = segment.original if position == segment_start else segment.original and ""
            text = segment.text[position - segment_start : cut - segment_start]
            popped.append(Segment(text, original, segment.reason))
            if (position := cut) == segment_end:
                segment_start = segment_end
                remaining.popleft()
        return popped

    result = []
    for mask in masks:
        result += pop_until(mask.start)
        replaced = (s.text if s.original is None else s.original for s in pop_until(mask.end))
        result.append(Segment(mask.text, "".join(replaced), reason))
    return result + pop_until(math.inf)
