"""Converts bitmaps: unchanged if valid, else upright and resized, as slices, pages or frames."""

import bisect
import math

from msgspec.structs import replace

from foveate.core.attachments import Attachment, MediaRef
from foveate.core.errors import InvalidMediaError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import Rendition
from foveate.media import limits, metadata, pixels
from foveate.media.converters.images.bitmap import Bitmap as Bitmap
from foveate.media.converters.images.pillow_decoder import PillowDecoder
from foveate.media.rendition_builder import Box, RenditionBuilder

_MULTI_PAGE_TYPES = ("image/tiff", "image/heic")
_MAX_SAMPLED_FRAMES = 6
_SLICE_OVERLAP = 64
# No phone or monitor has a larger aspect ratio, so a screenshot is never sliced.
_MAX_UNSLICED_ASPECT_RATIO = 2.5
# Display P3, which phones and Macs write, is within this; Adobe RGB and ProPhoto are not.
_TOLERABLE_COLOUR_ERROR = 32


def read_properties(attachment: Attachment, ref: MediaRef) -> MediaRef:
    """Return `ref` with the upright size and the page or frame count.

    Raises:
        MediaLimitError: If the pixel, page or frame count exceeds its limit.
    """
    bitmap = Bitmap(attachment.data)
    width, height = bitmap.size
    count = bitmap.decoder.count_frames()
    if ref.media_type in _MULTI_PAGE_TYPES:
        limits.check_limit("pages", count, limits.MAX_PAGES, "pages or more")
    else:
        limits.check_limit("frames", count, limits.MAX_FRAMES, "frames or more")
        limits.check_limit(
            "image_pixels", count * width * height, limits.MAX_ANIMATION_PIXELS, "pixels in total"
        )
    return replace(ref, width=width, height=height, pages=count if count > 1 else None)


def add_renditions(builder: RenditionBuilder) -> None:
    """Add the image to `builder` unchanged, or as resized slices, pages or frames.

    Raises:
        InvalidMediaError: If the image is animated and `allow_animated` is False.
    """
    ref = builder.ref
    count = ref.pages or 1
    is_animated = count > 1 and ref.media_type not in _MULTI_PAGE_TYPES
    if is_animated and not builder.constraints.allow_animated:
        message = "The image is animated. Send one frame, or set allow_animated=True."
        raise InvalidMediaError(message, reason="animated")
    require_image_support(builder)
    bitmap = Bitmap(builder.data)
    if _add_native(builder, bitmap):
        return
    if count == 1:
        _add_still(builder, bitmap)
    elif is_animated and not builder.selection.pages:
        _add_sampled_frames(builder, bitmap, count)
    else:
        unit = "frame" if is_animated else "page"

        def add_page(number: int) -> None:
            bitmap.seek_frame(number)
            add_region(
                builder, bitmap, _get_pixel_region(builder, bitmap), f"{unit} {number} of {count}"
            )

        builder.add_pages(builder.get_selected_pages(count), add_page)
    output_type = builder.parts[0][0].media_type
    if output_type != ref.media_type:
        builder.record_change(
            NoticeCode.CONVERTED, f"It was converted from {ref.media_type} to {output_type}."
        )
    if not builder.changes and not builder.has_selection:
        builder.record_change(NoticeCode.CONVERTED, "It was re-encoded as 8-bit sRGB.")
    if bitmap.decoder.has_metadata:
        builder.record_change(NoticeCode.METADATA_REMOVED, "Its metadata was removed.")


def require_image_support(builder: RenditionBuilder) -> None:
    """Check that the model can receive this image.

    Raises:
        UnsupportedModalityError: If the model does not support images.
        InvalidMediaError: If the model does not accept the format and `fit` is False.
    """
    if not builder.supports_images:
        remedy = "Choose a model that does, or set on_unsupported to a describer."
        raise builder.make_unsupported_error("image", f"does not support images. {remedy}")
    if not builder.fit and builder.ref.media_type not in builder.profile.image_types:
        raise InvalidMediaError(
            f"{builder.profile.model} does not accept {builder.ref.media_type}. "
            "Convert the image, or set fit=True.",
            reason="unsupported_type",
        )


def _add_native(builder: RenditionBuilder, bitmap: Bitmap) -> bool:
    if not isinstance(decoder := bitmap.decoder, PillowDecoder) or decoder.is_thumbnail:
        return False
    ref, file, size = builder.ref, decoder.file, bitmap.size
    # Stripping metadata removes the orientation tag, so rotate the pixels even if `fit` is False.
    if builder.has_selection or bitmap.orientation != 1:
        return False
    if builder.fit and (
        ref.pages
        or ref.media_type not in builder.profile.image_types
        or pixels.get_fitted_size(builder, *size) != size
        or min(size) < builder.profile.min_side
        or file.mode == "CMYK"
        or decoder.encoding.is_hdr
        or not decoder.has_portable_coding()
        or pixels.get_colour_error(decoder.profile) > _TOLERABLE_COLOUR_ERROR
        or (file.has_transparency_data and not pixels.is_opaque(bitmap.decode_pixels()))
    ):
        return False
    if (data := metadata.strip_metadata(builder.data, ref.media_type)) is None:
        return False
    rendition = Rendition("image", "", ref.media_type, len(data), "", *size, (0, 0, *size))
    if not builder.try_add_native(rendition, data):
        return False
    # Decode to detect corruption. A PNG's checksums have already been verified.
    if file.format != "PNG":
        bitmap.decode_pixels(scale=0)
    if data is not builder.data:
        builder.record_change(NoticeCode.METADATA_REMOVED, "Its metadata was removed.")
    if ref.pages:
        builder.record_change(
            NoticeCode.ANIMATED, "It is animated, and most models process only its first frame."
        )
    return True


def _get_pixel_region(builder: RenditionBuilder, bitmap: Bitmap) -> Box:
    left, top, right, bottom = builder.get_selected_region(*bitmap.size)
    return int(left), int(top), math.ceil(right), math.ceil(bottom)


def _get_box_size(box: Box) -> tuple[float, float]:
    return box[2] - box[0], box[3] - box[1]


def add_region(
    builder: RenditionBuilder,
    bitmap: Bitmap,
    box: Box,
    label: str = "",
    share_count: int | None = None,
) -> None:
    """Add one area of a bitmap, at the size at which the model processes it.

    Args:
        builder: Receives the rendition.
        bitmap: The source file or an image embedded in it.
        box: The area, in pixels of the upright image.
        label: The rendition's label.
        share_count: The number of images that divide the remaining capacity equally.
    """
    extent = _get_box_size(box)
    size = pixels.get_fitted_size(builder, *extent)
    styles: tuple[pixels.EncodingStyle, ...] = (
        ("photo", "sharp") if bitmap.decoder.is_photo else ("sharp", "exact")
    )
    covered_box = box if bitmap.data is builder.data else None
    image = bitmap.crop_and_resize(box, size)
    # A label is the only part of a rendition that can tell the model what is missing.
    if bitmap.decoder.is_thumbnail:
        label = f"{label}, thumbnail only".removeprefix(", ")
    elif omission := bitmap.decoder.changes.get(NoticeCode.UNCONVERTED):
        label = f"{label}. {omission}".removeprefix(". ")
    rendition = pixels.add_image(
        builder,
        image,
        covered_box,
        label,
        style=styles[size == extent],
        share_count=share_count,
    )
    for code, message in bitmap.decoder.changes.items():
        builder.record_change(code, message)
    if bitmap.orientation != 1 or bitmap.decoder.applies_orientation:
        builder.record_change(NoticeCode.ROTATED, "It was rotated upright.")
    if max(rendition.width, rendition.height) < max(extent):
        sizes = pixels.format_size(extent), pixels.format_size((rendition.width, rendition.height))
        builder.record_change(NoticeCode.SCALED, "It was scaled from {} to {}.".format(*sizes))


def _add_still(builder: RenditionBuilder, bitmap: Bitmap) -> None:
    boxes = _compute_slices(builder, _get_pixel_region(builder, bitmap))
    count = len(boxes)
    if count > 1:
        builder.record_change(
            NoticeCode.TILED, f"It was split into {count} overlapping slices for legibility."
        )

    def add_page(number: int) -> None:
        label = f"slice {number} of {count}" if count > 1 else ""
        add_region(builder, bitmap, boxes[number - 1], label)

    builder.add_pages(builder.get_selected_pages(count), add_page, "one slice")


def _compute_slices(builder: RenditionBuilder, box: Box) -> list[Box]:
    """Split `box` into overlapping slices if downscaling it whole would make it illegible."""
    left, top, right, bottom = box
    short, long = sorted(_get_box_size(box))
    if long <= short * _MAX_UNSLICED_ASPECT_RATIO or builder.ref.detail == "low":
        return [box]
    # Find the largest width for a slice of useful length, then the largest length at that width.
    slice_width = pixels.get_fitted_size(builder, short, short * 0.6)[0]
    scale = slice_width / short
    if pixels.get_fitted_size(builder, short, long)[1] / long >= 0.75 * scale:
        return [box]
    lengths = range(1, math.ceil(long * scale))
    slice_length = bisect.bisect(
        lengths,
        False,
        key=lambda n: pixels.get_fitted_size(builder, slice_width, n) != (slice_width, n),
    )
    length = max(1, int(slice_length / scale))
    count = math.ceil((long - length) / (length - min(_SLICE_OVERLAP / scale, length / 4))) + 1
    starts = [round(index * (long - length) / (count - 1)) for index in range(count)]
    if bottom - top > right - left:
        return [(left, top + start, right, top + start + length) for start in starts]
    return [(left + start, top, left + start + length, bottom) for start in starts]


def _add_sampled_frames(builder: RenditionBuilder, bitmap: Bitmap, count: int) -> None:
    size = pixels.get_fitted_size(builder, *_get_box_size(_get_pixel_region(builder, bitmap)))
    sample_count = max(
        1, pixels.count_images_that_fit(builder, size, min(count, _MAX_SAMPLED_FRAMES))
    )
    for index in range(sample_count):
        number = 1 + round(index * (count - 1) / max(1, sample_count - 1))
        bitmap.seek_frame(number)
        label = f"frame {number} of {count}"
        add_region(
            builder,
            bitmap,
            _get_pixel_region(builder, bitmap),
            label,
            share_count=sample_count - index,
        )
    builder.record_change(
        NoticeCode.FRAMES_SAMPLED,
        f"It is animated, and {sample_count} of its {count} frames were sampled.",
    )
