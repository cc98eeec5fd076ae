"""Develops camera raw files with LibRaw, or decodes their preview if LibRaw cannot."""

import contextlib
import io
from typing import Any

import tifffile
from PIL import Image

from foveate.core.errors import InvalidMediaError
from foveate.core.notices import NoticeCode
from foveate.core.optional_imports import require_extra
from foveate.media import formats, limits, pixels
from foveate.media.converters.images.decoder import ImageDecoder
from foveate.media.converters.images.pillow_decoder import PillowDecoder
from foveate.media.converters.images.tiff_decoder import TiffDecoder, read_orientation, read_samples

with require_extra("imaging", "Reading a camera raw file"):
    import rawpy

# The EXIF orientation for each value of LibRaw's `flip`.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)
# Make, Model, Orientation, the CFA pattern, and the DNG tags for levels, crop and colour.
_DEVELOPMENT_TAGS = {271, 272, 274, 33421, 33422, *range(50706, 50731), 50778, 50779, 50829}


class RawDecoder(ImageDecoder):
    """The sensor data of a raw file that LibRaw can unpack."""

    is_photo = has_metadata = True

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._raw: Any = rawpy.imread(io.BytesIO(data))
        self._raw.unpack()
        sizes = self._raw.sizes
        self.size, self.orientation = (sizes.width, sizes.height), _ORIENTATIONS[sizes.flip % 8]

    def decode(self, scale: float) -> Image.Image:
        samples = self._raw.postprocess(
            half_size=scale <= 0.5, use_camera_wb=True, user_flip=0, gamma=(2.4, 12.92)
        )
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        self.reduction = max(1, round(self.size[0] / image.width))
        # LibRaw changes the size for a sensor with diagonal or non-square pixels.
        return image.resize(
            pixels.scale_size(self.size, 1 / self.reduction), pixels.DOWNSCALE_FILTER
        )


def open_raw(data: bytes, tiff: TiffDecoder | None = None) -> ImageDecoder:
    """Open the largest image of a raw file that can be decoded.

    Args:
        data: The file's bytes.
        tiff: The same file as a TIFF, if its sensor data is in a TIFF directory.

    Raises:
        InvalidMediaError: If neither the sensor data nor a preview can be decoded.
    """
    if tiff:
        limits.check_pixels(tiff.sensor_directory.imagewidth, tiff.sensor_directory.imagelength)
    with contextlib.suppress(rawpy.LibRawError):
        return RawDecoder(data)
    if tiff and tiff.first_directory.is_dng:
        # imagecodecs reports corrupt data with subclasses of RuntimeError.
        with contextlib.suppress(rawpy.LibRawError, InvalidMediaError, ValueError, RuntimeError):
            return RawDecoder(_decompress_dng(tiff))
    previews: list[ImageDecoder] = [tiff] if tiff and tiff.has_preview else []
    with contextlib.suppress(rawpy.LibRawError), rawpy.imread(io.BytesIO(data)) as raw:
        if isinstance(jpeg := raw.extract_thumb().data, bytes):
            previews.append(PillowDecoder(jpeg, "Jpeg"))
    if not previews:
        raise formats.make_unsupported_error("a variant of camera raw that LibRaw cannot decode")
    preview = max(previews, key=lambda decoder: decoder.size)
    if tiff and preview.orientation == 1:
        preview.orientation = read_orientation(tiff.first_directory)
    preview.is_thumbnail = preview.is_photo = True
    preview.changes[NoticeCode.THUMBNAIL_ONLY] = (
        f"Only its {pixels.format_size(preview.size)} thumbnail was sent, because its sensor data "
        "cannot be decoded. Export it as JPEG."
    )
    return preview


def _decompress_dng(tiff: TiffDecoder) -> bytes:
    """Rewrite a DNG without compression. LibRaw lacks JPEG XL, and Deflate for integers."""
    sensor = tiff.sensor_directory
    tags = {
        tag.code: (tag.code, tag.dtype, tag.count, tag.value, True)
        for directory in (tiff.first_directory, sensor)
        for tag in directory.tags
        if tag.code in _DEVELOPMENT_TAGS
    }
    tifffile.imwrite(
        buffer := io.BytesIO(),
        read_samples(sensor),
        photometric=sensor.photometric,
        planarconfig=sensor.planarconfig if sensor.samplesperpixel > 1 else None,
        extratags=list(tags.values()),
        metadata=None,
    )
    return buffer.getvalue()
