"""The interface that the decoder of each image format implements."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from PIL import Image

from foveate.core.notices import NoticeCode
from foveate.media.colour_encoding import ColourEncoding
from foveate.media.rendition_builder import Size

if TYPE_CHECKING:
    from foveate.media.dynamic_range import Samples


class ImageDecoder(ABC):
    """An image file that is open at one page or frame.

    Attributes:
        size: The width and height of the stored pixels, before `orientation` is applied.
        orientation: The EXIF orientation that the caller must apply, from 1 to 8.
        applies_orientation: Whether the file has an orientation that `decode` applies itself.
        profile: The ICC profile, if any.
        encoding: The colour encoding that the file declares outside its ICC profile.
        is_photo: Whether the format is one that cameras write.
        is_thumbnail: Whether the pixels are a preview of an image that cannot be decoded.
        has_metadata: Whether the file is known to contain EXIF, XMP or comments.
        reduction: The factor by which the result of `decode` is smaller than `size`.
        changes: The messages about what decoding changed or omitted.
    """

    size: Size
    orientation = 1
    applies_orientation = False
    profile: bytes | None = None
    encoding = ColourEncoding()
    is_photo = False
    is_thumbnail = False
    has_metadata = False
    reduction: float = 1

    def __init__(self) -> None:
        self.changes: dict[NoticeCode, str] = {}

    def count_frames(self) -> int:
        """Count the pages or frames. The count may stop anywhere above its limit."""
        return 1

    def select_frame(self, index: int) -> None:
        """Select the page or frame at the zero-based `index`, and update the attributes."""
        if index:
            raise EOFError

    @abstractmethod
    def decode(self, scale: float) -> Image.Image:
        """Return the pixels at `scale` or larger, in mode L, RGB, RGBA or CMYK."""

    def convert_samples(
        self, colour: "Samples", alpha: "Samples | None" = None, no_data: float | None = None
    ) -> Image.Image:
        """Scale grey or RGB samples of any type to an 8-bit image, and record the range."""
        from foveate.media import dynamic_range

        if self.encoding.is_hdr:
            # An HDR signal is absolute, so its range is that of its data type.
            scaled = dynamic_range.scale_by_type(colour)
        else:
            scaled, message = dynamic_range.scale_to_8_bit(colour, no_data)
            if message:
                self.changes[NoticeCode.TONE_MAPPED] = message
        image = Image.fromarray(scaled)
        if alpha is not None:
            image = image.convert("RGB")
            image.putalpha(Image.fromarray(dynamic_range.scale_by_type(alpha)))
        return image
