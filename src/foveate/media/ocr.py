"""Recognizes the text in an image. It requires the `ocr` extra."""

import functools
import importlib.util
from typing import Any

from foveate.concurrency.forking import ProcessLock

_MAX_LONG_SIDE = 2600
_MARGIN = 32
# The engine uses every core and a lot of memory, so it processes one image at a time.
_engine_lock = ProcessLock()


def is_ocr_installed() -> bool:
    """Check for the extra without importing it, which takes a second."""
    return all(map(importlib.util.find_spec, ("rapidocr", "onnxruntime")))


def recognize_text(data: bytes) -> str:
    """Return the lines of text in the image file `data`."""
    from PIL import Image

    from foveate.media import pixels
    from foveate.media.converters import images

    with _engine_lock:
        bitmap = images.Bitmap(data)
        size = pixels.scale_size(bitmap.size, min(1, _MAX_LONG_SIDE / max(bitmap.size)))
        image = bitmap.crop_and_resize((0, 0, *bitmap.size), size).convert("RGBA")
        # Both dark and light text are legible on grey. The margin prevents the engine from
        # upscaling a very thin image.
        canvas = Image.new("RGB", (size[0] + 2 * _MARGIN, size[1] + 2 * _MARGIN), "grey")
        canvas.paste(image, (_MARGIN, _MARGIN), image)
        return "\n".join(getattr(_load_engine()(canvas), "txts", None) or ())


@functools.cache
def _load_engine() -> Any:
    from rapidocr import RapidOCR

    # The models are in the wheel. By default the engine logs their paths and resizes its input.
    settings = {"Global.log_level": "critical", "Global.max_side_len": 2 * _MAX_LONG_SIDE}
    return RapidOCR(params=settings | {"Det.limit_side_len": 2 * _MARGIN})
