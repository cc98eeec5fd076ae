"""Reads a page's form fields, links and comments, and merges them with its words."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from foveate.media.converters.pdf.document import read_string
from foveate.media.converters.pdf.words import Rectangle, Word, rotate_rectangle

_CHECK_MARKS = {True: "☑", False: "☐"}
_MARKUP_NAMES = {
    raw.FPDF_ANNOT_HIGHLIGHT: "Highlighted",
    raw.FPDF_ANNOT_STRIKEOUT: "Struck out",
    raw.FPDF_ANNOT_UNDERLINE: "Underlined",
    raw.FPDF_ANNOT_SQUIGGLY: "Underlined",
}
_UNCONVERTED_KINDS = {
    raw.FPDF_ANNOT_INK: "handwritten annotation",
    raw.FPDF_ANNOT_CIRCLE: "shape annotation",
    raw.FPDF_ANNOT_LINE: "shape annotation",
    raw.FPDF_ANNOT_POLYGON: "shape annotation",
    raw.FPDF_ANNOT_POLYLINE: "shape annotation",
    raw.FPDF_ANNOT_SQUARE: "shape annotation",
    raw.FPDF_ANNOT_SOUND: "multimedia annotation",
    raw.FPDF_ANNOT_MOVIE: "multimedia annotation",
    raw.FPDF_ANNOT_SCREEN: "multimedia annotation",
    raw.FPDF_ANNOT_RICHMEDIA: "multimedia annotation",
    raw.FPDF_ANNOT_THREED: "3D model",
}


@dataclass(slots=True)
class PageAnnotations:
    """The annotations of a page.

    Attributes:
        fields: The bounds and value of each form field. A check box's value is a check mark.
        links: The bounds and URI of each external link.
        markups: The name of each text markup, the bounds of its lines, and its comment.
        comments: The text of the other annotations.
        unconverted: The count of each kind of annotation that has no text equivalent.
        has_appearances: Whether an annotation may draw on the page.
    """

    fields: list[tuple[Rectangle, str]] = field(default_factory=list)
    links: list[tuple[Rectangle, str]] = field(default_factory=list)
    markups: list[tuple[str, list[Rectangle], str]] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    unconverted: Counter[str] = field(default_factory=Counter)
    has_appearances: bool = False


def iter_annotations(page: pdfium.PdfPage) -> Iterator[tuple[int, Any]]:
    """Yield the subtype and handle of each annotation. A handle is valid until the next one."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        handle = raw.FPDFPage_GetAnnot(page, index)
        try:
            yield raw.FPDFAnnot_GetSubtype(handle), handle
        finally:
            raw.FPDFPage_CloseAnnot(handle)


def read_annotations(page: pdfium.PdfPage) -> PageAnnotations:
    """Read the annotations of `page`. Hidden form fields are skipped."""
    result = PageAnnotations()
    for subtype, handle in iter_annotations(page):
        raw.FPDFAnnot_GetRect(handle, box := raw.FS_RECTF())
        (left, right), (bottom, top) = sorted((box.left, box.right)), sorted((box.bottom, box.top))
        bounds = (left, bottom, right, top)
        if subtype == raw.FPDF_ANNOT_LINK:
            if uri := _read_uri(page.pdf, handle):
                result.links.append((bounds, uri))
            continue
        result.has_appearances = True
        comment = read_string(raw.FPDFAnnot_GetStringValue, handle, b"Contents")
        if subtype == raw.FPDF_ANNOT_WIDGET:
            if not raw.FPDFAnnot_GetFlags(handle) & raw.FPDF_ANNOT_FLAG_HIDDEN:
                result.fields.append((bounds, _read_field_value(page.pdf.formenv, handle)))
        elif name := _MARKUP_NAMES.get(subtype):
            result.markups.append((name, _read_marked_lines(handle) or [bounds], comment))
        elif comment and subtype != raw.FPDF_ANNOT_POPUP:
            result.comments.append(comment)
        if kind := _UNCONVERTED_KINDS.get(subtype):
            result.unconverted[kind] += 1
    return result


def _read_uri(document: pdfium.PdfDocument, handle: Any) -> str:
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(handle))
    size = raw.FPDFAction_GetURIPath(document, action, None, 0) if action else 0
    raw.FPDFAction_GetURIPath(document, action, buffer := ctypes.create_string_buffer(size), size)
    uri = buffer.raw[:-1]
    return uri.decode("utf-16" if uri.startswith(b"\xfe\xff") else "utf-8", "replace").strip()


def _read_marked_lines(handle: Any) -> list[Rectangle]:
    lines, quad = [], raw.FS_QUADPOINTSF()
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(handle)):
        raw.FPDFAnnot_GetAttachmentPoints(handle, index, quad)
        xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
        lines.append((min(xs), min(ys), max(xs), max(ys)))
    return lines


def _read_field_value(form: Any, handle: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, handle) if form else -1
    state = read_string(raw.FPDFAnnot_GetStringValue, handle, b"AS")
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        if state:
            return _CHECK_MARKS[state != "Off"]
        value = read_string(raw.FPDFAnnot_GetStringValue, handle, b"V")
        return _CHECK_MARKS[value not in ("", "Off") or bool(raw.FPDFAnnot_IsChecked(form, handle))]
    if kind < 0:  # Programs that merge PDFs often retain the widgets but not the form.
        value = read_string(raw.FPDFAnnot_GetStringValue, handle, b"V")
        return _CHECK_MARKS[state != "Off"] if state else value
    if raw.FPDFAnnot_GetFormFieldFlags(form, handle) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    selected = [
        read_string(raw.FPDFAnnot_GetOptionLabel, form, handle, index)
        for index in range(raw.FPDFAnnot_GetOptionCount(form, handle))
        if raw.FPDFAnnot_IsOptionSelected(form, handle, index)
    ]
    return ", ".join(selected) or read_string(raw.FPDFAnnot_GetFormFieldValue, form, handle)


def merge_fields(
    annotations: PageAnnotations, words: list[Word], content_length: int, default_angle: int
) -> list[Word]:
    """Replace the appearance of each form field with one word on the baseline of its label.

    Args:
        annotations: The page's annotations.
        words: The words of the flattened page.
        content_length: The number of characters that the page had before it was flattened.
        default_angle: The writing direction to use if the page has no words.

    Returns:
        The page's words, then those of other annotations, then the values.
    """
    content = [word for word in words if word.index < content_length]
    appearances, values = words[len(content) :], []
    angle = Counter(w.angle for w in content).most_common(1)[0][0] if content else default_angle
    for bounds, value in annotations.fields:
        displayed = " ".join(word.text for word in appearances if word.is_inside(bounds))
        appearances = [word for word in appearances if not word.is_inside(bounds)]
        if not (text := _combine_values(displayed, " ".join(value.split()))):
            continue
        left, bottom, right, top = rotate_rectangle(bounds, angle)
        bottom = max(bottom, top - 24)  # A multi-line field is labelled at its first line.
        label = min(
            (w for w in content if w.angle == angle and bottom - 3 <= w.baseline <= top - 3),
            key=lambda word: max(left - word.right, word.left - right),
            default=None,
        )
        baseline, size = (label.baseline, label.size) if label else (bottom + 3, 10)
        index = label.index if label else content_length
        values.append(Word(text, left + 1, right - 1, baseline, size, angle, index, is_field=True))
    return content + appearances + values


def _combine_values(displayed: str, value: str) -> str:
    """Return a field's `value`, with the text that is `displayed` for it if that differs."""
    if value in _CHECK_MARKS.values():
        return value if len(displayed) <= 2 else f"{value} {displayed}"
    if displayed.replace(" ", "") in value.replace(" ", ""):
        return value
    return f"{displayed} (value: {value})" if value else displayed


def attach_links(annotations: PageAnnotations, words: list[Word]) -> list[str]:
    """Set each link's URI on its last word, unless the words spell it. Return the other URIs."""
    unattached, previous = [], None
    for bounds, uri in annotations.links:
        linked = [word for word in words if word.is_inside(bounds)]
        address = uri.removeprefix("https://").removeprefix("http://").removeprefix("mailto:")
        if address.rstrip("/") in "".join(word.text for word in linked):
            continue
        if not linked or linked[-1].link not in ("", uri):
            unattached.append(uri)
            continue
        # A link that wraps has one annotation for each line.
        if previous and previous.link == uri and linked[0].index - previous.index < 40:
            previous.link = ""
        previous = linked[-1]
        previous.link = uri
    return list(dict.fromkeys(unattached))


def iter_comment_lines(annotations: PageAnnotations, words: list[Word]) -> Iterator[str]:
    """Yield a line for each markup of `words`, and for each comment."""
    for name, lines, comment in annotations.markups:
        marked = " ".join(word.text for word in words if any(map(word.is_inside, lines)))
        if marked:
            yield f'{name}: "{marked}"'
        if comment:
            yield f"Comment: {comment}"
    yield from (f"Comment: {comment}" for comment in annotations.comments)
