"""Decides whether a page's text layer represents the page."""

import contextlib

import pypdfium2 as pdfium
from PIL import ImageDraw, ImageFilter, ImageStat

from foveate.media.converters.pdf.graphics import Graphics
from foveate.media.converters.pdf.words import UNMAPPED, Rectangle, Word

_MAX_UNMAPPED_FRACTION = 0.25
# A subset font that numbers its glyphs from 33 and declares a standard encoding yields these.
_LOW_SYMBOLS = frozenset("!\"#$%&'()*+")
_MARGIN_FRACTION = 0.1
_FULL_PAGE_COVERAGE = 0.7
# For a minimum fraction of the page that images cover: the body word count that proves a text page.
_SUFFICIENT_WORD_COUNTS = ((_FULL_PAGE_COVERAGE, 120), (0.35, 12), (0.08, 1))
_MIN_OUTLINE_GLYPHS = 20
_PROBE_SIDE = 600
# This kernel responds to the corners and curves of print, but not to straight edges or gradients.
_DETAIL_FILTER = ImageFilter.Kernel((3, 3), (1, -2, 1, -2, 4, -2, 1, -2, 1), scale=1)
_MIN_EDGE_STRENGTH = 40
_MIN_EDGE_FRACTION = 0.001
_MIN_PAPER_BRIGHTNESS = 150


def has_unusable_mapping(words: list[Word]) -> bool:
    """Return whether too many characters of `words` have no usable Unicode mapping."""
    text = "".join(word.text for word in words)
    if text.count(UNMAPPED) > _MAX_UNMAPPED_FRACTION * len(text):
        return True
    symbol_counts = [count for symbol in _LOW_SYMBOLS if (count := text.count(symbol))]
    return len(symbol_counts) >= 9 and sum(symbol_counts) > 0.35 * len(text)


def is_scan(page: pdfium.PdfPage, words: list[Word], graphics: Graphics) -> bool:
    """Return whether most of the content of `page` is in its `graphics`, not in its `words`."""
    if not words:
        return bool(graphics.images) or not graphics.is_empty
    if graphics.outline_glyph_count > max(_MIN_OUTLINE_GLYPHS, sum(len(w.text) for w in words)):
        return True
    bounds = page.get_bbox()
    coverage = sum(_get_overlap(image, bounds) for image in graphics.images) / (
        _get_overlap(bounds, bounds) or 1
    )
    sufficient_count = next((n for limit, n in _SUFFICIENT_WORD_COUNTS if coverage >= limit), 0)
    if not sufficient_count:
        return False
    left, bottom, right, top = bounds
    x_margin, y_margin = _MARGIN_FRACTION * (right - left) / 2, _MARGIN_FRACTION * (top - bottom)
    body = (left + x_margin, bottom + y_margin, right - x_margin, top - y_margin)
    # A word that is drawn glyph by glyph is several `Word` objects, so count characters.
    body_length = sum(len(word.text) for word in words if word.is_inside(body))
    if body_length >= 5 * sufficient_count:
        return False
    is_ocr_layer = all(word.is_invisible for word in words)
    if not body_length and coverage >= _FULL_PAGE_COVERAGE and not is_ocr_layer:
        return True
    largest_image = max(graphics.images, key=lambda image: _get_overlap(image, bounds))
    return _has_other_print(page, words, largest_image if body_length else None)


def _get_overlap(first: Rectangle, second: Rectangle) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return max(width, 0) * max(height, 0)


def _has_other_print(page: pdfium.PdfPage, words: list[Word], paper: Rectangle | None) -> bool:
    """Return whether the rendered `page` has more sharp detail outside `words` than inside.

    An OCR layer covers the print of its scan, and a background has little detail. If the area
    `paper` is dark, it is a photograph that illustrates the words, not a scan.
    """
    scale = _PROBE_SIDE / max(page.get_size())
    with contextlib.closing(page.render(scale, grayscale=True)) as bitmap:
        image, converter = bitmap.to_pil().convert("L"), bitmap.get_posconv(page)

    def to_pixels(rectangle: Rectangle, padding: int) -> tuple[int, int, int, int]:
        corners = converter.to_bitmap(*rectangle[:2]), converter.to_bitmap(*rectangle[2:])
        (x0, x1), (y0, y1) = map(sorted, zip(*corners, strict=True))
        x0, y0 = max(x0 - padding, 0), max(y0 - padding, 0)
        x1, y1 = min(x1 + padding, image.width), min(y1 + padding, image.height)
        return x0, y0, max(x0 + 1, x1), max(y0 + 1, y1)

    if paper and ImageStat.Stat(image.crop(to_pixels(paper, 0))).median[0] < _MIN_PAPER_BRIGHTNESS:
        return False
    edges = image.filter(_DETAIL_FILTER)
    draw = ImageDraw.Draw(edges)
    draw.rectangle((0, 0, edges.width - 1, edges.height - 1), outline=0, width=2)
    total_count = sum(edges.histogram()[_MIN_EDGE_STRENGTH:])
    for word in words:
        if not word.angle % 90:  # The bounds of a diagonal watermark cover much of the page.
            draw.rectangle(to_pixels(word.get_page_rectangle(), 2), fill=0)
    outside_count = sum(edges.histogram()[_MIN_EDGE_STRENGTH:])
    return outside_count > max(0.6 * total_count, _MIN_EDGE_FRACTION * image.width * image.height)
