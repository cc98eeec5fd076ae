"""Reads a page's text layer as positioned words."""

import ctypes
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pypdfium2 as pdfium
from pypdfium2 import raw

Rectangle = tuple[float, float, float, float]
"""The left, bottom, right and top, in points. The y axis points up."""

UNMAPPED = "\ufffd"
LINE_END_HYPHEN = "\ufffe"  # pdfium's marker, which has no line break after it.

_LINE = re.compile(r"[^ \t\r\n\ufffe][^\r\n\ufffe]*\ufffe?|\ufffe")
_DIGIT = re.compile(r"\d")
_MIN_PROSE_LENGTH = 40
_MAX_PROSE_ADVANCE = 0.52  # The mean width of a character, as a fraction of the font size.
_WORD = re.compile(r"[^ \t\r\n\ufffe]+\ufffe?|\ufffe")
_UNUSABLE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ue000-\uf8ff\uffff\U000f0000-\U0010ffff]")
# Office programs map the bullets and check boxes of Symbol and Wingdings to the private use area.
_REPLACEMENTS = str.maketrans(
    "\uf0b7\uf0a7\uf0a8\uf0fe\uf0fd\uf0fc\uf0fb", "•▪☐☑☒✓✗"
) | str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_COMMON_WORD = re.compile(r"the|and|of|to|in|is|for|de|la|le|el|et|en|der|die|und|di|que")
_MIN_COMMON_WORD_FRACTION = 0.08


@dataclass(slots=True)
class Word:
    """Characters of one text object: a word, or a whole line of prose.

    Attributes:
        text: The characters. One without a Unicode mapping is `UNMAPPED`.
        left: The start on the x axis. Coordinates are rotated so that the word is horizontal.
        right: The end on the x axis.
        baseline: The position on the y axis.
        size: The font size in points.
        angle: The writing direction on the unrotated page, in degrees anticlockwise.
        index: The position of the first character in the text layer.
        separator: The character before the word if it is whitespace, else "".
        is_invisible: Whether the word is not painted, as in an OCR layer.
        is_field: Whether `text` is the value of a form field.
        link: The target of a link that ends with this word.
    """

    text: str
    left: float
    right: float
    baseline: float
    size: float
    angle: int
    index: int
    separator: str = " "
    is_invisible: bool = False
    is_field: bool = False
    link: str = ""

    def get_page_rectangle(self) -> Rectangle:
        """Return the word's bounds on the unrotated page."""
        bottom, top = self.baseline - 0.25 * self.size, self.baseline + 0.9 * self.size
        return rotate_rectangle((self.left, bottom, self.right, top), -self.angle)

    def is_inside(self, rectangle: Rectangle) -> bool:
        """Return whether the word's centre line intersects `rectangle` on the unrotated page."""
        left, bottom, right, top = rotate_rectangle(rectangle, self.angle)
        is_on_line = bottom <= self.baseline + 0.3 * self.size <= top
        return is_on_line and self.left < right - 1 and self.right > left + 1


def rotate_rectangle(rectangle: Rectangle, angle: int) -> Rectangle:
    """Return the bounds of `rectangle` in coordinates whose x axis points at `angle` degrees."""
    if not angle:
        return rectangle
    cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    corners = [(x, y) for x in rectangle[::2] for y in rectangle[1::2]]
    xs = [x * cosine + y * sine for x, y in corners]
    ys = [y * cosine - x * sine for x, y in corners]
    return min(xs), min(ys), max(xs), max(ys)


def read_words(layer: pdfium.PdfTextPage, joins_prose: bool) -> list[Word]:
    """Return the words of a text `layer`, in the order in which the page draws them.

    With `joins_prose`, a line of plain prose is one `Word`, which is several times faster.
    """
    handle, text = layer.raw, _read_characters(layer)
    first_box, last_box = raw.FS_RECTF(), raw.FS_RECTF()
    words, unmapped_words, previous_object = [], [], -1
    # Calls into pdfium dominate the cost, so they are made for each word, not for each character.
    for start, end, text_object in _iter_runs(handle, text, joins_prose):
        if text_object != previous_object:
            baseline, size, angle, is_invisible = _read_style(handle, start, end)
            previous_object = text_object
        raw.FPDFText_GetLooseCharBox(handle, start, first_box)
        raw.FPDFText_GetLooseCharBox(handle, end - 1, last_box)
        left, right = min(first_box.left, last_box.left), max(first_box.right, last_box.right)
        if angle:
            bottom, top = min(first_box.bottom, last_box.bottom), max(first_box.top, last_box.top)
            left, _, right, _ = rotate_rectangle((left, bottom, right, top), angle)
        characters, separator = text[start:end], text[start - 1] if start else "\n"
        if not (characters.isascii() and characters.isprintable()):
            characters = _UNUSABLE_CHARACTER.sub(UNMAPPED, characters.translate(_REPLACEMENTS))
        separator = separator if separator.isspace() else ""
        word = Word(characters, left, right, baseline, size, angle, start, separator, is_invisible)
        words.append(word)
        if raw.FPDFText_HasUnicodeMapError(handle, start) == 1:
            unmapped_words.append(word)
    # pdfium substitutes the character codes, which are correct only if the font follows ASCII.
    common_count = sum(bool(_COMMON_WORD.fullmatch(word.text)) for word in unmapped_words)
    if common_count < _MIN_COMMON_WORD_FRACTION * len(unmapped_words):
        for word in unmapped_words:
            word.text = UNMAPPED * len(word.text)
    return words


def _read_characters(layer: pdfium.PdfTextPage) -> str:
    """Return a string whose indices are those of the characters in `layer`."""
    count = layer.count_chars()
    text: str = layer.get_text_range()
    if len(text) == count:
        return text
    # The bulk call omits some control characters and combines surrogate pairs.
    return "".join(
        LINE_END_HYPHEN
        if (code := raw.FPDFText_GetUnicode(layer.raw, index)) == 2
        and raw.FPDFText_IsHyphen(layer.raw, index)
        else chr(min(code, 0x10FFFF))
        for index in range(count)
    )


def _get_object_address(handle: object, index: int) -> int:
    pointer = raw.FPDFText_GetTextObject(handle, index)
    return ctypes.addressof(pointer.contents) if pointer else 0


def _iter_runs(handle: object, text: str, joins_prose: bool) -> Iterator[tuple[int, int, int]]:
    """Split `text` at whitespace and between text objects. Yield the start, end and object."""
    for line in _LINE.finditer(text):
        start, end = line.start(), line.start() + len(line[0].rstrip(" \t"))
        if joins_prose and _is_plain_prose(handle, text, start, end):
            yield start, end, _get_object_address(handle, start)
            continue
        for match in _WORD.finditer(text, start, end):
            start, end = match.span()
            current = _get_object_address(handle, start)
            if end - start > 1 and _get_object_address(handle, end - 1) != current:
                for index in range(start + 1, end):
                    if (following := _get_object_address(handle, index)) != current:
                        yield start, index, current
                        start, current = index, following
            yield start, end, current


def _is_plain_prose(handle: object, text: str, start: int, end: int) -> bool:
    """Return whether a line is one text object that is too dense to contain a column gap."""
    length = end - start
    if (
        length < _MIN_PROSE_LENGTH
        or 10 * len(_DIGIT.findall(text, start, end)) > length
        or _get_object_address(handle, start) != _get_object_address(handle, end - 1)
        or raw.FPDFText_HasUnicodeMapError(handle, start)
    ):
        return False
    raw.FPDFText_GetLooseCharBox(handle, start, first_box := raw.FS_RECTF())
    raw.FPDFText_GetLooseCharBox(handle, end - 1, last_box := raw.FS_RECTF())
    _, size, angle, _ = _read_style(handle, start, start + 1)
    width: float = last_box.right - first_box.left
    return not angle and 0.25 < width / (length * size) < _MAX_PROSE_ADVANCE


def _read_style(handle: object, start: int, end: int) -> tuple[float, float, int, bool]:
    """Return the baseline, size, angle and invisibility of the characters `start` to `end`."""
    matrix, x, y = raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetMatrix(handle, start, matrix)
    raw.FPDFText_GetCharOrigin(handle, start, x, y)
    font_size = raw.FPDFText_GetFontSize(handle, start)
    scale = abs(matrix.a * matrix.d - matrix.b * matrix.c) / (math.hypot(matrix.a, matrix.b) or 1)
    size = abs(font_size) * scale
    if size < 2:  # A Type 3 font can carry its scale in its own matrix.
        raw.FPDFText_GetLooseCharBox(handle, start, box := raw.FS_RECTF())
        size = max(size, box.top - box.bottom, 0.1)
    degrees = math.degrees(math.atan2(matrix.b, matrix.a)) + 180 * (font_size < 0)
    # Rounding gives the slightly skewed lines of an OCR layer one direction.
    angle = round(degrees / 15) * 15 % 360
    if not angle and end - start > 1:
        raw.FPDFText_GetCharOrigin(handle, end - 1, ctypes.c_double(), last_y := ctypes.c_double())
        if y.value - last_y.value > 0.8 * size * (end - start - 1):  # A vertical font.
            angle = 270
    baseline = rotate_rectangle((x.value, y.value, x.value, y.value), angle)[1]
    mode = raw.FPDFTextObj_GetTextRenderMode(raw.FPDFText_GetTextObject(handle, start))
    return baseline, size, angle, mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE
