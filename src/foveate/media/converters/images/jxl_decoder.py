"""Decodes JPEG XL with libjxl, which applies the orientation itself.

imagecodecs returns only the samples, so this module reads the size and the colour encoding from
the header (ISO/IEC 18181-1).
"""

import functools
from typing import Any

from PIL import Image

from foveate.core.notices import NoticeCode
from foveate.core.optional_imports import require_extra
from foveate.media import limits
from foveate.media.colour_encoding import ColourEncoding, iter_boxes
from foveate.media.converters.images.decoder import ImageDecoder
from foveate.media.rendition_builder import Size

with require_extra("imaging", "Reading JPEG XL"):
    import imagecodecs

_MAX_HEADER_BYTES = 2**14
_ASPECT_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_GREY, _XYB, _CUSTOM, _LINEAR = 1, 2, 2, 8
_ALPHA_CHANNEL, _SPOT_CHANNEL, _CFA_CHANNEL = 0, 2, 5


class JxlDecoder(ImageDecoder):
    """A JPEG XL image or animation."""

    is_photo = True

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data, self._index = data, 0
        codestream = memoryview(data)
        if not data.startswith(b"\xff\x0a"):
            boxes = list(iter_boxes(codestream))
            self.has_metadata = any(name in (b"Exif", b"xml ", b"brob") for name, _ in boxes)
            # A partial codestream box starts with its sequence number.
            parts = (
                body[4 * (name == b"jxlp") :] for name, body in boxes if name in (b"jxlc", b"jxlp")
            )
            codestream = memoryview(b"".join(part[:_MAX_HEADER_BYTES] for part in parts))
        self._header = _Header(bytes(codestream[2:_MAX_HEADER_BYTES]))
        self.size, self.encoding = self._header.size, self._header.encoding
        self.applies_orientation = self._header.orientation != 1
        limits.check_pixels(*self.size)
        if self._header.has_profile:
            message = "Its ICC profile was not applied, so its colours may be inaccurate."
            self.changes[NoticeCode.UNCONVERTED] = message

    @functools.cached_property
    def _frames(self) -> Any:
        """The samples, with axes for frames, rows, columns and channels."""
        samples, (width, height) = imagecodecs.jpegxl_decode(self._data), self.size
        if samples.shape[-2:] == (height, width) and not self._header.is_animated:
            # Grey images with extra channels are planar.
            return samples.reshape(1, -1, height, width).transpose(0, 2, 3, 1)
        channel_count = 1 if samples.shape[-2:] == (height, width) else samples.shape[-1]
        return samples.reshape(-1, height, width, channel_count)

    def count_frames(self) -> int:
        return len(self._frames) if self._header.is_animated else 1

    def select_frame(self, index: int) -> None:
        self._index = index

    def decode(self, scale: float) -> Image.Image:
        samples = self._frames[self._index]
        channel_count = samples.shape[2]
        colour = samples[..., :3] if channel_count >= 3 else samples[..., 0]
        if self.encoding.transfer == _LINEAR:
            maximum = 1 if colour.dtype.kind == "f" else 256**colour.itemsize - 1
            colour = (colour.clip(0, None).astype("float32") / maximum) ** (1 / 2.2)
        return self.convert_samples(colour, samples[..., -1] if channel_count in (2, 4) else None)


class _Header:
    """The fields of a codestream's header, up to its colour encoding."""

    def __init__(self, data: bytes) -> None:
        self._bits = int.from_bytes(data, "little")
        self.size, self.is_animated, self.encoding = self._read_size(), False, ColourEncoding()
        self.has_profile, self.orientation = False, 1
        if self._read_bits(1):  # All fields have their defaults.
            return
        if self._read_bits(1):
            self._read_extra_fields()
        self._skip_bit_depth()
        self._read_bits(1)
        for _ in range(self._read_integer((0, 0), (1, 0), (2, 4), (1, 12))):
            self._skip_extra_channel()
        self._read_bits(1)
        if not self._read_bits(1):  # The encoding is not the default, sRGB.
            self.has_profile = bool(self._read_bits(1))
            if not self.has_profile:
                self._read_encoding()

    def _read_bits(self, count: int) -> int:
        value, self._bits = self._bits & ((1 << count) - 1), self._bits >> count
        return value

    def _read_integer(self, *distributions: tuple[int, int]) -> int:
        """Read a 2-bit selector of an `(offset, bit_count)` distribution, and then the value."""
        offset, bit_count = distributions[self._read_bits(2)]
        return offset + self._read_bits(bit_count)

    def _read_enum(self) -> int:
        return self._read_integer((0, 0), (1, 0), (2, 4), (18, 6))

    def _read_size(self, is_preview: bool = False) -> Size:
        is_multiple_of_8 = self._read_bits(1)

        def read_side() -> int:
            if is_preview and is_multiple_of_8:
                return 8 * self._read_integer((16, 0), (32, 0), (1, 5), (33, 9))
            if is_preview:
                return self._read_integer((1, 6), (65, 8), (321, 10), (1345, 12))
            if is_multiple_of_8:
                return 8 * (1 + self._read_bits(5))
            return self._read_integer((1, 9), (1, 13), (1, 18), (1, 30))

        height = read_side()
        if not (ratio := self._read_bits(3)):
            return read_side(), height
        numerator, denominator = _ASPECT_RATIOS[ratio - 1]
        return height * numerator // denominator, height

    def _read_extra_fields(self) -> None:
        self.orientation = 1 + self._read_bits(3)
        if self.orientation > 4:  # The orientation swaps the axes.
            self.size = self.size[1], self.size[0]
        for is_preview in (False, True):
            if self._read_bits(1):
                self._read_size(is_preview)
        self.is_animated = bool(self._read_bits(1))
        if self.is_animated:
            self._read_integer((100, 0), (1000, 0), (1, 10), (1, 30))
            self._read_integer((1, 0), (1001, 0), (1, 8), (1, 10))
            self._read_integer((0, 0), (0, 3), (0, 16), (0, 32))
            self._read_bits(1)

    def _skip_bit_depth(self) -> None:
        is_float = self._read_bits(1)
        self._read_integer((0, 0), (0, 0), (0, 0), (1, 6))
        self._read_bits(4 * is_float)

    def _skip_extra_channel(self) -> None:
        if self._read_bits(1):
            return
        channel_type = self._read_enum()
        self._skip_bit_depth()
        self._read_integer((0, 0), (3, 0), (4, 0), (1, 3))
        self._read_bits(8 * self._read_integer((0, 0), (0, 4), (16, 5), (48, 10)))
        self._read_bits({_ALPHA_CHANNEL: 1, _SPOT_CHANNEL: 64}.get(channel_type, 0))
        if channel_type == _CFA_CHANNEL:
            self._read_integer((1, 0), (0, 2), (3, 4), (19, 8))

    def _read_encoding(self) -> None:
        def read_chromaticities(coordinate_count: int) -> int:
            code = self._read_enum()
            for _ in range(coordinate_count * (code == _CUSTOM)):
                self._read_integer((0, 19), (0, 19), (0, 20), (0, 21))
            return code

        if (colour_space := self._read_enum()) == _XYB:
            return
        read_chromaticities(2)  # The white point.
        primaries = 1 if colour_space == _GREY else read_chromaticities(6)
        if not self._read_bits(1):  # A transfer function, rather than a gamma value.
            self.encoding = ColourEncoding(primaries, self._read_enum())
