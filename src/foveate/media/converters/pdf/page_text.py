"""Extracts the text of a page, and records what that text lacks."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import pypdfium2 as pdfium

from foveate.media.converters.pdf import (
    annotations,
    columns,
    lines,
    scan_detection,
    tables,
    word_corrections,
)
from foveate.media.converters.pdf.document import open_document, open_page
from foveate.media.converters.pdf.graphics import read_graphics
from foveate.media.converters.pdf.words import (
    LINE_END_HYPHEN,
    UNMAPPED,
    Rectangle,
    Word,
    read_words,
    rotate_rectangle,
)
from foveate.media.document_content import format_counts


@dataclass(frozen=True, slots=True)
class PageText:
    """The text of one page.

    Attributes:
        text: The text in reading order. For a scan, it is only the stamps, comments and values.
        is_scan: Whether the page's content is missing from `text`.
        unconverted: The count of each kind of content that `text` lacks, by singular noun.
    """

    text: str
    is_scan: bool
    unconverted: Counter[str]

    def format_with_omissions(self) -> str:
        """Return `text`, followed by a note that counts the unconverted content."""
        if not self.unconverted:
            return self.text
        return f"{self.text}\n[Not included from this page: {format_counts(self.unconverted)}.]"


def extract_page_texts(data: bytes) -> list[str | None]:
    """Extract the text that a text-only model receives for each page of an unencrypted PDF.

    Args:
        data: The PDF.

    Returns:
        The text of each page, which is empty for a blank page and None for a scan.
    """
    with open_document(data) as document:
        pages = (read_page_text(document, index + 1) for index in range(len(document)))
        return [None if page.is_scan else page.format_with_omissions() for page in pages]


def read_page_text(document: pdfium.PdfDocument, number: int) -> PageText:
    """Extract page `number`. This flattens its annotations, so call it only once for a page."""
    with contextlib.ExitStack() as stack:
        page = stack.enter_context(open_page(document, number))
        page_annotations, layer = annotations.read_annotations(page), page.get_textpage()
        content_length, graphics = layer.count_chars(), read_graphics(page)
        if page_annotations.has_appearances:
            # Flattening adds the text of stamps and form fields to the page, once it is reloaded.
            pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
            stack.close()
            page = stack.enter_context(open_page(document, number))
            layer, graphics.images = page.get_textpage(), read_graphics(page).images
        # Annotations refer to the positions of single words.
        joins_prose = not (page_annotations.has_appearances or page_annotations.links)
        words = read_words(layer, joins_prose)
        if joins_prose and word_corrections.find_crossed_words(words, graphics.borders):
            words = read_words(layer, joins_prose=False)
        words = annotations.merge_fields(
            page_annotations, words, content_length, page.get_rotation()
        )
        if is_scan := scan_detection.has_unusable_mapping(words):
            words = _get_readable_words(words)
        else:
            # pdfium reports no characters for text in a font that it cannot load.
            is_unreadable = not layer.count_chars() and pdfium.raw.FPDFPage_CountObjects(page) > 0
            is_scan = scan_detection.is_scan(page, words, graphics) or (is_unreadable and not words)

    links = annotations.attach_links(page_annotations, words)
    comments = list(annotations.iter_comment_lines(page_annotations, words))
    word_corrections.mark_strikethrough(words, graphics.borders)
    word_corrections.rotate_vertical_text(words)
    if is_ocr_layer := _is_ocr_layer(words):
        word_corrections.remove_skew(words)
    text = _lay_out_words(words, graphics.borders)
    # A free text annotation is already in the text, from its appearance.
    comments = [line for line in comments if line.removeprefix("Comment: ") not in text.split("\n")]
    text = "\n".join([text, *comments, *(f"Link: {uri}" for uri in links)]).strip()
    text = text.replace(f"{LINE_END_HYPHEN}\n", "-").replace(LINE_END_HYPHEN, "-")
    # pdfium returns a character beyond U+FFFF as two surrogates.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    unconverted = page_annotations.unconverted + Counter(
        {
            # The image under an OCR layer is the page itself.
            "image": 0 if is_ocr_layer else graphics.count_images(),
            "drawing": int(graphics.has_drawing),
            "unreadable character": text.count(UNMAPPED),
        }
    )
    return PageText(text, is_scan, unconverted)


def _is_ocr_layer(words: list[Word]) -> bool:
    return 2 * _count_characters(w for w in words if w.is_invisible) > _count_characters(words)


def _count_characters(words: Iterable[Word]) -> int:
    return sum(len(word.text) for word in words)


def _get_readable_words(words: list[Word]) -> list[Word]:
    """Return the form values, and the words of the lines that have a usable Unicode mapping."""
    words_by_line = defaultdict(list)
    for word in words:
        words_by_line[word.angle, round(word.baseline)].append(word)
    return [
        word
        for line in words_by_line.values()
        for is_garbled in [scan_detection.has_unusable_mapping(line)]
        for word in line
        if word.is_field or not is_garbled
    ]


def _lay_out_words(words: list[Word], borders: list[Rectangle]) -> str:
    """Format each writing direction separately, starting with the one that has most text."""
    words_by_angle = defaultdict(list)
    for word in words:
        words_by_angle[word.angle].append(word)
    output: list[str] = []
    for group in sorted(words_by_angle.values(), key=_count_characters, reverse=True):
        angle = group[0].angle
        rotated = [rotate_rectangle(border, angle) for border in borders]
        vertical = [
            ((left + right) / 2, bottom, (left + right) / 2, top)
            for left, bottom, right, top in rotated
            if right - left < top - bottom
        ]
        horizontal = [border for border in rotated if border[2] - border[0] > border[3] - border[1]]
        rows = lines.group_rows(lines.build_fragments(group, vertical))
        for region in columns.iter_regions(rows, vertical):
            merged = [lines.merge_fragments(row, vertical) for row in region]
            output += tables.iter_lines(merged, vertical, horizontal)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(output)).strip()
