"""Decodes the formats that Pillow reads: JPEG, PNG, GIF, WebP, AVIF, BMP and others."""

import importlib
import io
import math
import re
import struct
from typing import TYPE_CHECKING, cast

from PIL import Image, ImageFile, features

from foveate.core.optional_imports import require_extra
from foveate.media import formats, limits, metadata, pixels
from foveate.media.colour_encoding import ColourEncoding, read_avif_encoding, read_icc_encoding
from foveate.media.converters.images.decoder import ImageDecoder

if TYPE_CHECKING:
    from foveate.media.dynamic_range import Samples

_ORIENTATION_TAG = 0x0112
_DEEP_PPM_HEADER = re.compile(rb"P6(?:\s|#.*\n)++\d+\s+\d+\s+65535\s")
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC} | {0xF7}
_JPEG_HIERARCHICAL_MARKERS = {0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF}
_BMP_COMPRESSIONS = {4: "JPEG", 5: "PNG"}


class PillowDecoder(ImageDecoder):
    """A file that the Pillow plug-in `plugin_name` decodes.

    Attributes:
        file: The Pillow image.
    """

    def __init__(self, data: bytes, plugin_name: str) -> None:
        super().__init__()
        self._data = metadata.repair_png(data) if plugin_name == "Png" else data
        self.file = _open_image_file(self._data, plugin_name)
        self.is_photo = plugin_name in ("Jpeg", "Avif", "Jpeg2K")
        self.size, info = self.file.size, self.file.info
        self.profile = info.get("icc_profile")
        self.has_metadata = any(map(info.get, ("exif", "xmp", "comment", "photoshop")))
        self.encoding = read_icc_encoding(self.profile)
        exif_block = info.get("exif")
        if plugin_name == "Png":
            # Pillow would decode the pixels to find a trailing eXIf chunk.
            chunks = dict(metadata.iter_png_chunks(self._data))
            exif_block = bytes(chunks[b"eXIf"][8:-4]) if b"eXIf" in chunks else None
            self.has_metadata |= bool(exif_block)
            if b"cICP" in chunks:
                self.encoding = ColourEncoding(*chunks[b"cICP"][8:10])
        elif plugin_name == "Avif" and not self.encoding.is_hdr:
            self.encoding = read_avif_encoding(data)
        self.orientation = _read_orientation(exif_block)

    def has_portable_coding(self) -> bool:
        """Return False for 16-bit PNG, and for lossless or arithmetic-coded JPEG."""
        if self.file.format == "JPEG":
            return self._data[_find_jpeg_frame_header(self._data) + 1] <= 0xC2
        return self.file.format != "PNG" or self._data[24] <= 8  # The bit depth in IHDR.

    def count_frames(self) -> int:
        if self.file.format == "GIF":
            return metadata.count_gif_frames(self._data, limits.MAX_FRAMES)
        return getattr(self.file, "n_frames", 1)

    def select_frame(self, index: int) -> None:
        if self.file.tell() != index:
            self.file.seek(index)
            self.size = self.file.size

    def decode(self, scale: float) -> Image.Image:
        file = self.file
        if file.format == "JPEG" and (
            draft := file.draft(None, pixels.scale_size(self.size, scale))
        ):
            self.reduction = self.size[0] / draft[1][2]
            if self.reduction == 2 and scale <= 3 / 8 and self._supports_eighths():
                # `draft` selects only powers of two, but libjpeg-turbo rounds 1/3 up to 3/8.
                size = math.ceil(self.size[0] * 3 / 8), math.ceil(self.size[1] * 3 / 8)
                file.tile = [tile._replace(extents=(0, 0, *size)) for tile in file.tile]
                file._size, file.decoderconfig, self.reduction = size, (3, 0), 8 / 3
        file.load()
        if file.mode[0] in "IF":
            import numpy as np

            return self.convert_samples(np.asarray(file), no_data=file.info.get("transparency"))
        if not self._has_16_bit_channels() or not is_dark(file):
            return pixels.convert_to_8_bit(file)
        samples = self._read_16_bit_samples()
        colour = samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]
        return self.convert_samples(colour, None if samples.shape[2] % 2 else samples[..., -1])

    def _supports_eighths(self) -> bool:
        return bool(features.check_feature("libjpeg_turbo")) and self.has_portable_coding()

    def _has_16_bit_channels(self) -> bool:
        """Return whether Pillow reduces each sample of a colour or alpha image to its high byte."""
        data = self._data
        if self.file.format == "PNG":
            return data[24] == 16 and self.count_frames() == 1  # The bit depth in IHDR.
        if self.file.format == "JPEG2000" and self.file.mode in ("RGB", "RGBA"):
            return data[data.find(b"\xffO\xffQ") + 42] == 15  # The bit depth in SIZ, minus 1.
        return bool(_DEEP_PPM_HEADER.match(data))

    def _read_16_bit_samples(self) -> "Samples":
        import numpy as np

        shape = self.size[1], self.size[0], -1
        if header := _DEEP_PPM_HEADER.match(self._data):
            count = 3 * self.size[0] * self.size[1]
            return np.frombuffer(self._data, ">u2", count, header.end()).reshape(shape)
        if self.file.format == "JPEG2000":
            with require_extra("imaging", "Reading 16-bit colour JPEG 2000"):
                from imagecodecs import jpeg2k_decode
            return np.asarray(jpeg2k_decode(self._data, planar=False))
        # Another raw mode makes Pillow unpack all four bytes of grey and alpha, or the low bytes.
        is_grey = self._data[25] == 4  # The colour type in IHDR.
        file = _open_image_file(self._data, "Png")
        raw_mode = "RGBA" if is_grey else f"{file.mode};16L"
        file.tile = [tile._replace(args=raw_mode) for tile in file.tile]
        if is_grey:
            return np.asarray(file).view(">u2")
        return np.asarray(np.asarray(self.file, np.uint16) << 8 | np.asarray(file))


def is_dark(image: Image.Image) -> bool:
    """Return whether the high bytes of a 16-bit RGB `image` suggest samples of 14 bits or fewer."""
    histogram = image.histogram()
    bright_count = sum(sum(histogram[start + 64 : start + 256]) for start in (0, 256, 512))
    return bright_count <= image.width * image.height // 1000


def _read_orientation(exif_block: bytes | None) -> int:
    if not exif_block:
        return 1
    try:
        (exif := Image.Exif()).load(exif_block)
        orientation = exif.get(_ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        # Corrupt EXIF is common and does not affect the pixels.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _open_image_file(data: bytes, plugin_name: str) -> ImageFile.ImageFile:
    if plugin_name == "Jpeg":
        return _open_jpeg(data)
    if plugin_name == "Ico":
        # Pillow decodes an icon when opening it, and an icon may contain a PNG of any size.
        for header in re.finditer(rb"\x89PNG.{8}IHDR(.{8})", data, re.DOTALL):
            limits.check_pixels(*struct.unpack(">II", header[1]))
    if plugin_name == "Bmp" and data[14] >= 40 and (name := _BMP_COMPRESSIONS.get(data[30])):
        raise formats.make_unsupported_error(f"BMP with {name} compression")
    # Use the plug-in's class directly, since `Image.open` would try other plug-ins.
    plugin = importlib.import_module(f"PIL.{plugin_name}ImagePlugin")
    return cast(ImageFile.ImageFile, getattr(plugin, f"{plugin_name}ImageFile")(io.BytesIO(data)))


def _find_jpeg_frame_header(data: bytes) -> int:
    starts = (start for start, _, _ in metadata.iter_jpeg_segments(data))
    return next(start for start in starts if data[start + 1] in _JPEG_FRAME_MARKERS)


def _open_jpeg(data: bytes) -> ImageFile.ImageFile:
    from PIL.JpegImagePlugin import JpegImageFile

    start = _find_jpeg_frame_header(data)
    marker, bit_depth, height, width = struct.unpack_from(">xBxxBHH", data, start)
    if marker == 0xF7:
        raise formats.make_unsupported_error("JPEG-LS")
    if marker in _JPEG_HIERARCHICAL_MARKERS:
        raise formats.make_unsupported_error("hierarchical JPEG")
    if bit_depth in range(9, 17):
        raise formats.make_unsupported_error(f"{bit_depth}-bit JPEG")
    limits.check_pixels(width, height)
    if width * height <= pixels.MAX_PILLOW_PIXELS:
        return JpegImageFile(io.BytesIO(data))
    # Pillow rejects a 200-megapixel header even for a reduced decode. Its limit is a global that
    # belongs to the application, so Pillow parses a header for 1x1 pixels and decodes the real one.
    file = JpegImageFile(io.BytesIO(data[: start + 5] + b"\0\1\0\1" + data[start + 9 :]))
    file.fp, file._size = io.BytesIO(data), (width, height)
    file.tile = [
        tile._replace(extents=tile.extents and (0, 0, width, height)) for tile in file.tile
    ]
    return file
