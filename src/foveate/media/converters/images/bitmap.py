"""Gives the upright sRGB pixels of any area of an image file, whichever decoder reads it."""

import math

from PIL import Image

from foveate.core.notices import NoticeCode
from foveate.media import formats, limits, pixels
from foveate.media.converters.images.decoder import ImageDecoder
from foveate.media.converters.images.pillow_decoder import PillowDecoder
from foveate.media.rendition_builder import Box, Size

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Bitmap:
    """An image file that is open at one page or frame, and whose pixels are decoded lazily.

    Attributes:
        data: The file's bytes.
        decoder: The decoder of the file's format.
        orientation: The EXIF orientation, from 1 to 8.
        size: The width and height when upright.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.decoder = _open_decoder(data)
        self._read_header()

    def seek_frame(self, number: int) -> None:
        """Seek to page or frame `number`, counted from 1, and check its pixel limits."""
        self.decoder.select_frame(number - 1)
        self._read_header()

    def _read_header(self) -> None:
        limits.check_pixels(*self.decoder.size)
        self._decoded: Image.Image | None = None
        self.orientation = self.decoder.orientation
        self.size = self._swap_if_rotated(self.decoder.size)

    def _swap_if_rotated(self, size: Size) -> Size:
        return (size[1], size[0]) if self.orientation > 4 else size

    def decode_pixels(self, scale: float = 1) -> Image.Image:
        """Decode the unrotated pixels at `scale` or larger. A small scale saves time and memory."""
        if self._decoded is None:
            self._decoded = self.decoder.decode(scale)
        return self._decoded

    def crop_and_resize(self, box: Box, size: Size) -> Image.Image:
        """Crop `box` from the upright image, and return it resized to `size` in sRGB.

        Rotation is applied after resizing, when there are fewer pixels to move.
        """
        width, height = self.size
        image = self.decode_pixels(max(size[0] / (box[2] - box[0]), size[1] / (box[3] - box[1])))
        x_range, y_range = (box[0] / width, box[2] / width), (box[1] / height, box[3] / height)
        if self.orientation > 4:
            x_range, y_range = y_range, x_range
        if self.orientation in (2, 3, 7, 8):
            x_range = 1 - x_range[1], 1 - x_range[0]
        if self.orientation in (3, 4, 6, 7):
            y_range = 1 - y_range[1], 1 - y_range[0]
        extent = [
            min(stored / self.decoder.reduction, decoded)
            for stored, decoded in zip(self.decoder.size, image.size, strict=True)
        ]
        left, right = (min(extent[0], round(part * extent[0], 3)) for part in x_range)
        top, bottom = (min(extent[1], round(part * extent[1], 3)) for part in y_range)
        edges = int(left), int(top), math.ceil(right), math.ceil(bottom)
        if (right - left) * (bottom - top) > pixels.MAX_PILLOW_PIXELS:
            edges = (0, 0, *image.size)  # Resize such an area without copying it.
        if edges != (0, 0, *image.size):
            image = image.crop(edges)
        inner = left - edges[0], top - edges[1], right - edges[0], bottom - edges[1]
        if pixels.is_opaque(image) and image.mode == "RGBA":
            image = image.convert("RGB")
        image = image.resize(self._swap_if_rotated(size), pixels.DOWNSCALE_FILTER, inner)
        if self.orientation in _TRANSPOSITIONS:
            image = image.transpose(_TRANSPOSITIONS[self.orientation])
        encoding, profile = self.decoder.encoding, self.decoder.profile
        if encoding.is_hdr:
            from foveate.media.dynamic_range import tone_map

            self.decoder.changes[NoticeCode.TONE_MAPPED] = encoding.describe_tone_mapping()
            return tone_map(image, encoding)
        if image.mode == "CMYK" or pixels.get_colour_error(profile) > 2:
            image = pixels.convert_to_srgb(image, profile)
        return image


def _open_decoder(data: bytes) -> ImageDecoder:
    # These imports are slow, and some need an extra.
    name = formats.get_decoder_name(data)
    if name == "Heif":
        from foveate.media.converters.images.heif_decoder import HeifDecoder

        return HeifDecoder(data)
    if name == "Jxl":
        from foveate.media.converters.images.jxl_decoder import JxlDecoder

        return JxlDecoder(data)
    if name not in ("Tiff", "Raw"):
        return PillowDecoder(data, name)
    from foveate.media.converters.images.tiff_decoder import TiffDecoder

    tiff = TiffDecoder(data) if name == "Tiff" else None
    if tiff and tiff.sensor_directory is None:
        return tiff
    from foveate.media.converters.images.raw_decoder import open_raw

    return open_raw(data, tiff)
