"""Scales and crops a computer's screenshots."""

import io

from foveate.media.converters.images import Bitmap
from foveate.media.dispatch import translate_errors
from foveate.media.rendition_builder import Box, Size

# Every vendor recommends about this size, and no current model's API resizes it.
_MAX_LONG_SIDE, _MAX_SHORT_SIDE = 1280, 800


def fit_screenshot_size(width: float, height: float) -> tuple[int, int]:
    scale = min(1, _MAX_LONG_SIDE / max(width, height), _MAX_SHORT_SIDE / min(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@translate_errors
def scale_screenshot(data: bytes, size: Size) -> bytes:
    bitmap = Bitmap(data)
    return data if bitmap.size == size else _encode_region(bitmap, (0, 0, *bitmap.size), size)


@translate_errors
def crop_screenshot(data: bytes, fractions: Box) -> bytes:
    """Cut the region with these left, top, right and bottom `fractions` from the original."""
    bitmap = Bitmap(data)
    width, height = bitmap.size
    left, top, right, bottom = (
        round(fraction * side) for fraction, side in zip(fractions, bitmap.size * 2, strict=True)
    )
    # A region that rounds to no pixel becomes one pixel inside the image.
    left, top = min(left, width - 1), min(top, height - 1)
    right, bottom = max(right, left + 1), max(bottom, top + 1)
    size = fit_screenshot_size(right - left, bottom - top)
    return _encode_region(bitmap, (left, top, right, bottom), size)


def _encode_region(bitmap: Bitmap, box: Box, size: Size) -> bytes:
    image = bitmap.crop_and_resize(box, size)
    # The pixels are now sRGB, so the original's profile must not be copied.
    image.save(buffer := io.BytesIO(), "PNG", compress_level=3, icc_profile=None)
    return buffer.getvalue()
