"""Surveys the images and paths of a page, which its text layer does not include."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from foveate.media.converters.pdf.words import Rectangle

_MAX_RULE_WIDTH = 3
_MAX_GLYPH_SIZE = 40
_SEGMENTS_PER_GLYPH = 20
_MIN_FIGURE_SIDE = 8
_RECTANGLE_SEGMENTS = 5


@dataclass(slots=True)
class Graphics:
    """The non-text content of a page. Sizes are in points.

    Attributes:
        images: The bounds of each image.
        borders: The thin lines and the edges of rectangles, which may separate table cells.
        outline_glyph_count: An estimate of the number of characters that are drawn as paths.
        has_drawing: Whether the paths form a chart or diagram, rather than rules and shading.
        is_empty: Whether the page has nothing but text.
    """

    images: list[Rectangle] = field(default_factory=list)
    borders: list[Rectangle] = field(default_factory=list)
    outline_glyph_count: int = 0
    has_drawing: bool = False
    is_empty: bool = True

    def count_images(self) -> int:
        """Count the images that are large enough to have content."""
        return sum(
            min(right - left, top - bottom) >= _MIN_FIGURE_SIDE
            for left, bottom, right, top in self.images
        )


def read_graphics(page: pdfium.PdfPage) -> Graphics:
    """Survey the objects of `page`, including those inside its form XObjects."""
    graphics, shape_count = Graphics(), 0
    glyph_segments: list[int] = []
    bars: list[Rectangle] = []
    fill_mode, is_stroked = ctypes.c_int(), ctypes.c_int()
    for kind, handle, bounds in _iter_objects(page.raw, None):
        graphics.is_empty = False
        left, bottom, right, top = bounds
        short_side, long_side = sorted((right - left, top - bottom))
        if kind == raw.FPDF_PAGEOBJ_IMAGE:
            graphics.images.append(bounds)
        if kind != raw.FPDF_PAGEOBJ_PATH:
            continue
        segment_count = raw.FPDFPath_CountSegments(handle)
        raw.FPDFPath_GetDrawMode(handle, fill_mode, is_stroked)
        if segment_count > _RECTANGLE_SEGMENTS:
            is_small = short_side < _MAX_GLYPH_SIZE
            if fill_mode.value and (is_small or segment_count > 20 * _SEGMENTS_PER_GLYPH):
                glyph_segments.append(segment_count)
            if short_side > _MAX_RULE_WIDTH and long_side >= _MIN_FIGURE_SIDE:  # Not a bullet.
                shape_count += 1 if is_small else 2
        elif short_side <= _MAX_RULE_WIDTH:
            if long_side > 2 * _MAX_RULE_WIDTH:
                graphics.borders.append(bounds)
        elif segment_count < _RECTANGLE_SEGMENTS - 1:  # A diagonal line.
            shape_count += 1
        else:
            graphics.borders += [(x, bottom, x, top) for x in (left, right)]
            graphics.borders += [(left, y, right, y) for y in (bottom, top)]
            bars += [bounds] * bool(fill_mode.value)
    # The markers of a plot all have the same shape, whereas letters differ.
    if len(set(glyph_segments)) > 3 or max(glyph_segments, default=0) > 5 * _SEGMENTS_PER_GLYPH:
        graphics.outline_glyph_count = sum(glyph_segments) // _SEGMENTS_PER_GLYPH
    graphics.has_drawing = (
        shape_count > 1 or graphics.outline_glyph_count > 2 or _has_bar_chart(bars)
    )
    return graphics


def _has_bar_chart(rectangles: list[Rectangle]) -> bool:
    """Return whether three rectangles start on one axis, with one width and different lengths."""
    lengths = defaultdict(set)
    for left, bottom, right, top in rectangles:
        lengths["vertical", round(bottom), round(right - left)].add(round(top))
        lengths["horizontal", round(left), round(top - bottom)].add(round(right))
    return any(len(values) >= 3 for values in lengths.values())


def _iter_objects(
    parent: Any, matrix: pdfium.PdfMatrix | None
) -> Iterator[tuple[int, Any, Rectangle]]:
    """Yield the type, handle and page bounds of each non-text object.

    `parent` is a page if `matrix` is None, and otherwise a form that `matrix` maps to the page.
    """
    count_objects, get_object = (
        (raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject)
        if matrix is None
        else (raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
    )
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    for index in range(count_objects(parent)):
        kind = raw.FPDFPageObj_GetType(handle := get_object(parent, index))
        if kind == raw.FPDF_PAGEOBJ_FORM:
            raw.FPDFPageObj_GetMatrix(handle, form_matrix := raw.FS_MATRIX())
            inner = pdfium.PdfMatrix.from_raw(form_matrix)
            yield from _iter_objects(handle, inner if matrix is None else inner.multiply(matrix))
        elif kind != raw.FPDF_PAGEOBJ_TEXT:
            raw.FPDFPageObj_GetBounds(handle, left, bottom, right, top)
            bounds = (left.value, bottom.value, right.value, top.value)
            yield kind, handle, bounds if matrix is None else matrix.on_rect(*bounds)
