"""Decodes HEIC and HEIF with libheif, which applies the orientation itself."""

import io
import math
from typing import Any

from PIL import Image

from foveate.core.optional_imports import require_extra
from foveate.media import formats, pixels
from foveate.media.colour_encoding import ColourEncoding, iter_boxes, read_icc_encoding
from foveate.media.converters.images.decoder import ImageDecoder

with require_extra("heic", "Reading HEIC"):
    from pillow_heif import open_heif

_STRIP_ROWS = 64
_OTHER_CODECS = {b"vvcC": "VVC", b"avcC": "AVC", b"j2kH": "JPEG 2000", b"jpgC": "JPEG"}


class HeifDecoder(ImageDecoder):
    """A HEIF file, which is first open at its primary image."""

    is_photo = True

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data, head = data, data[:8192]
        for box_type, codec in _OTHER_CODECS.items():
            if box_type in head and b"hvcC" not in head:
                raise formats.make_unsupported_error(f"HEIF with {codec} compression")
        self._file: Any = open_heif(io.BytesIO(data))
        self.applies_orientation = _has_orientation(data)
        self.select_frame(self._file.primary_index)

    def count_frames(self) -> int:
        return len(self._file)

    def select_frame(self, index: int) -> None:
        self._index, self.size, info = index, self._file[index].size, self._file[index].info
        self.profile = info.get("icc_profile")
        self.has_metadata |= bool(info.get("exif") or info.get("xmp"))
        self.encoding = read_icc_encoding(self.profile)
        if not self.encoding.is_hdr and (nclx := info.get("nclx_profile")):
            self.encoding = ColourEncoding(
                nclx["color_primaries"], nclx["transfer_characteristics"]
            )

    def decode(self, scale: float) -> Image.Image:
        # An open file retains the pixels of every image that it decoded, so use a temporary one.
        frame = open_heif(io.BytesIO(self._data), remove_stride=False)[self._index]
        buffer, (width, height) = memoryview(frame.data), frame.size
        # Reducing strip by strip avoids a second full-size copy, of 800 MB at 200 megapixels.
        self.reduction = factor = max(1, int(0.5 / max(scale, 0.01)))
        size = math.ceil(width / factor), math.ceil(height / factor)
        image = Image.new(frame.mode, size)
        for top in range(0, height, _STRIP_ROWS * factor):
            strip_size = width, min(_STRIP_ROWS * factor, height - top)
            rows = buffer[top * frame.stride :]
            strip = Image.frombytes(frame.mode, strip_size, rows, "raw", frame.mode, frame.stride)
            image.paste(strip.reduce(factor), (0, top // factor))
        return pixels.convert_to_8_bit(image)


def _has_orientation(data: bytes) -> bool:
    """Return whether the item properties include a mirror or a non-zero rotation."""
    body = memoryview(data)
    # "meta" starts with 4 bytes of version and flags.
    for name, header_size in ((b"meta", 4), (b"iprp", 0), (b"ipco", 0)):
        body = next((box for key, box in iter_boxes(body) if key == name), body[:0])[header_size:]
    return any(key == b"imir" or (key == b"irot" and any(box)) for key, box in iter_boxes(body))
