"""Groups words into fragments and rows, and marks superscripts and subscripts.

Distances are in multiples of the font size.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from foveate.media.converters.pdf.words import Rectangle, Word

_MAX_WORD_GAP = 0.9
_MAX_OCR_WORD_GAP = 1.6  # OCR estimates the font size from the ink, and underestimates it.
_MIN_SPACE_WIDTH = 0.14
_MAX_SCRIPT_SHIFT = 0.62
_MAX_ROW_OFFSET = 0.5
_LIST_MARKER = re.compile(r"[•▪◦●○■‣·*\ufffd]|\(?(?:\d{1,2}|[a-z]|[ivx]{2,4})[.)]|\[\d+\]")
_CURRENCY_SYMBOLS = frozenset("$€£¥₹")
_RAISED_SUFFIXES = frozenset(("st", "nd", "rd", "th", "®", "™", "°", "*", "**", "†", "‡", "\u2032"))
_RIGHT_TO_LEFT_LETTER = re.compile(r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_SIMPLE_SCRIPT = re.compile(r"[-\u2212+]?\w+")


@dataclass
class Fragment:
    """Adjacent words on one baseline: a line of a text column, or a line of a table cell.

    Attributes:
        words: The words in reading order.
        left: The start on the x axis.
        right: The end on the x axis.
        base: The word that defines the baseline and the font size.
    """

    words: list[Word]
    left: float
    right: float
    base: Word

    def add_words(self, words: Iterable[Word]) -> None:
        """Append `words`. Call it only before `text` is read."""
        for word in words:
            self.words.append(word)
            if word.left < self.left:
                self.left = word.left
            if word.right > self.right:
                self.right = word.right
            if word.size > 1.1 * self.base.size:
                self.base = word

    @functools.cached_property
    def text(self) -> str:
        """The words, with `^` before a superscript and `_` before a subscript."""
        runs: list[list[str]] = []  # The space before, the script marker and the text of each run.
        previous, base = None, self.base
        for word in self.words:
            space = " " if previous and _is_separated(previous, word) else ""
            marker = "" if word.baseline == base.baseline else _get_marker(word, base, space)
            text = f"{word.text} ({word.link})" if word.link else word.text
            if runs and runs[-1][1] == marker:
                runs[-1][2] += space + text
            else:
                runs.append([space, marker, text])
            previous = word
        return "".join(
            space + _format_script(marker, text, following[0] or following[2][:1])
            for (space, marker, text), following in itertools.pairwise([*runs, ["", "", ""]])
        )


Row = list[Fragment]


def is_right_to_left(fragments: Sequence[Fragment]) -> bool:
    """Return whether most letters of `fragments` are of a right-to-left script."""
    text = "".join(word.text for fragment in fragments for word in fragment.words)
    count = len(_RIGHT_TO_LEFT_LETTER.findall(text))
    return count > 0 and 2 * count > sum(map(str.isalpha, text))


def _is_separated(previous: Word, word: Word) -> bool:
    if word.separator == " " or previous.is_field:
        return True
    # pdfium inserts a line break at a change of baseline, so only the distance is reliable there.
    gap = max(word.left - previous.right, previous.left - word.right)
    return gap > (_MIN_SPACE_WIDTH if word.separator else 0.4) * max(word.size, previous.size)


def _get_marker(word: Word, base: Word, space: str) -> str:
    if word.is_invisible or word.is_field or base.is_field:
        return ""
    shift = (word.baseline - base.baseline) / base.size
    if word.size < 0.9 * base.size:
        return "^" if shift > 0.15 else "_" if shift < -0.07 else ""
    return "" if space or abs(shift) < 0.2 else "^" if shift > 0 else "_"


def _format_script(marker: str, text: str, following: str) -> str:
    if not marker or text in _RAISED_SUFFIXES:
        return text
    is_ambiguous = following.isalnum() and following.isdigit() == text[-1].isdigit()
    is_simple = len(text) == 1 or _SIMPLE_SCRIPT.fullmatch(text)
    return marker + text if is_simple and not is_ambiguous else f"{marker}{{{text}}}"


def has_border_between(borders: Sequence[Rectangle], left: float, right: float, y: float) -> bool:
    """Return whether one of the vertical `borders` crosses `y` between `left` and `right`."""
    return any(left <= x <= right and bottom <= y <= top for x, bottom, _, top in borders)


def _can_append(fragment: Fragment, word: Word, borders: Sequence[Rectangle]) -> bool:
    base = fragment.base
    size = min(max(base.size, word.size), 1.7 * min(base.size, word.size))
    if abs(word.baseline - base.baseline) > _MAX_SCRIPT_SHIFT * size:
        return False
    # Right-to-left text continues on the left.
    gap = max(word.left - fragment.right, fragment.left - word.right)
    if gap > (_MAX_OCR_WORD_GAP if word.is_invisible else _MAX_WORD_GAP) * size:
        return False
    return gap < 0.1 * size or not has_border_between(
        borders, fragment.right, word.left, word.baseline
    )


def build_fragments(words: Sequence[Word], borders: Sequence[Rectangle]) -> list[Fragment]:
    """Join consecutive `words` that no wide gap or vertical line in `borders` separates."""
    fragments: list[Fragment] = []
    for word in words:
        if fragments and not word.is_field and _can_append(fragments[-1], word, borders):
            fragments[-1].add_words((word,))
        else:
            fragments.append(Fragment([word], word.left, word.right, word))
    return fragments


def group_rows(fragments: Iterable[Fragment]) -> list[Row]:
    """Group `fragments` by baseline, from top to bottom and from left to right."""
    rows: list[Row] = []
    anchor = None
    for fragment in sorted(fragments, key=lambda fragment: -fragment.base.baseline):
        base = fragment.base
        size = min(max(anchor.size, base.size), 1.7 * min(anchor.size, base.size)) if anchor else 0
        if anchor and anchor.baseline - base.baseline <= _MAX_ROW_OFFSET * size:
            rows[-1].append(fragment)
            anchor = base if base.size > 1.1 * anchor.size else anchor
        else:
            rows.append([fragment])
            anchor = base
    return [sorted(row, key=lambda fragment: fragment.left) for row in rows]


def merge_fragments(row: Row, borders: Sequence[Rectangle]) -> Row:
    """Join neighbours that were drawn separately, and attach list markers and currency symbols."""
    merged = row[:1]
    for fragment in row[1:]:
        last, first_word = merged[-1], fragment.words[0]
        symbol = last.words[0].text if len(last.words) == 1 else ""
        is_prefix = (symbol in _CURRENCY_SYMBOLS and any(map(str.isdigit, first_word.text))) or (
            len(merged) == 1
            and _LIST_MARKER.fullmatch(symbol)
            and fragment.left - last.right < 3 * first_word.size
        )
        # Text that overflows its cell overlaps the next cell, and must not be joined to it.
        is_adjacent = fragment.left > last.right - 0.3 * first_word.size and _can_append(
            last, first_word, borders
        )
        if is_prefix or is_adjacent:
            first, second = (fragment, last) if is_right_to_left(row) else (last, fragment)
            merged[-1] = Fragment(list(first.words), first.left, first.right, first.base)
            merged[-1].add_words(second.words)
        else:
            merged.append(fragment)
    return merged


def get_row_distance(upper: Row, lower: Row) -> float:
    """Return the distance between the baselines of two rows, in multiples of the font size."""
    first, second = upper[0].base, lower[0].base
    return (first.baseline - second.baseline) / max(first.size, second.size)
