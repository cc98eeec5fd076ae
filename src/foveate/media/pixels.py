"""Turns decoded pixels into an image rendition: size, colour, transparency and encoding."""

import functools
import io
import math
from contextlib import suppress
from typing import Any, Literal

from PIL import Image

from foveate.core.notices import NoticeCode
from foveate.core.renditions import Rendition
from foveate.media.rendition_builder import Box, RenditionBuilder, Size

# Hamming is as sharp as bicubic when shrinking, at little more than half the cost.
DOWNSCALE_FILTER = Image.Resampling.HAMMING
MAX_PILLOW_PIXELS = 89_000_000
"""By default Pillow warns when it opens or crops more pixels, and raises at twice as many."""
EncodingStyle = Literal["exact", "sharp", "photo", "compact"]
# The JPEG quality and chroma subsampling of each style. No subsampling (0) keeps coloured text
# sharp.
_LOSSY_SETTINGS = {"exact": (90, 0), "sharp": (80, 0), "photo": (80, 2), "compact": (70, 2)}
_BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}
_PROBE_COLOURS = bytes([170, 100, 100, 100, 170, 100, 100, 100, 170, 128, 128, 128])


def get_fitted_size(builder: RenditionBuilder, width: float, height: float) -> Size:
    """Return the size at which the model processes a `width` by `height` image.

    The size respects `many_image_side`, so it remains valid however many images follow.
    """
    size = max(1, round(width)), max(1, round(height))
    if not builder.fit:
        return size
    profile = builder.profile
    side = min(profile.max_side, profile.many_image_side or profile.max_side)
    scale = min(side / max(size), math.sqrt(builder.constraints.max_pixels / math.prod(size)))
    if scale < 1:
        size = scale_size(size, scale)
    return profile.sizing.for_detail(builder.ref.detail).fit_size(*size)


def scale_size(size: Size, scale: float) -> Size:
    """Multiply `size` by `scale`, rounding down to at least 1 pixel on each side."""
    width, height = (max(1, int(side * scale + 1e-6)) for side in size)
    return width, height


def count_images_that_fit(builder: RenditionBuilder, size: Size, requested_count: int) -> int:
    """Estimate how many images of `size` fit the remaining capacity, up to `requested_count`."""
    typical = Rendition("image", "", "", math.prod(size) // 8, "", *size)
    by_tokens = builder.remaining_tokens / typical.estimate_tokens(
        builder.profile, builder.ref.detail
    )
    return int(
        min(
            requested_count,
            builder.remaining_images,
            by_tokens,
            builder.remaining_bytes / (typical.size + 1000),
        )
    )


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Convert `image` to mode L, RGB, RGBA or CMYK, which Pillow can resample well."""
    if image.mode[0] in "IF":
        import numpy as np

        from foveate.media.dynamic_range import scale_to_8_bit

        return Image.fromarray(scale_to_8_bit(np.asarray(image))[0])
    if image.has_transparency_data:
        mode = "RGBA"
    elif image.mode == "P":
        palette = image.getpalette() or []
        mode = "L" if palette[0::3] == palette[1::3] == palette[2::3] else "RGB"
    else:
        mode = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    return image if image.mode == mode else image.convert(mode)


def is_opaque(image: Image.Image) -> bool:
    """Return whether an 8-bit `image` has no transparent pixel."""
    return image.mode != "RGBA" or image.getchannel("A").getextrema()[0] == 255


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert `image` from the ICC `profile` to sRGB."""
    if profile and image.mode != "L":
        from PIL import ImageCms

        mode = "RGB" if image.mode == "CMYK" else image.mode
        try:
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode=mode) or image
        except ImageCms.PyCMSError:
            # Ignore a corrupt profile, as image viewers do.
            pass
    return image.convert("RGB") if image.mode == "CMYK" else image


@functools.lru_cache(maxsize=8)
def get_colour_error(profile: bytes | None) -> int:
    """Return the largest channel error (0 to 255) in typical colours if `profile` is ignored."""
    expected = convert_to_srgb(Image.frombytes("RGB", (4, 1), _PROBE_COLOURS), profile).tobytes()
    return max(
        abs(converted - raw) for converted, raw in zip(expected, _PROBE_COLOURS, strict=True)
    )


def _flatten_transparency(builder: RenditionBuilder, image: Image.Image) -> Image.Image:
    """Composite `image` on the background that contrasts best with its outline."""
    if is_opaque(image):
        return image.convert("RGB")
    from PIL import ImageChops, ImageFilter

    alpha = image.getchannel("A")
    opaque_mask = alpha.point(lambda value: 255 * (value >= 64))
    near_transparent = ImageChops.invert(opaque_mask).filter(ImageFilter.BoxBlur(1))
    outline = ImageChops.darker(opaque_mask, near_transparent)
    luminance_counts = image.convert("L").histogram(outline if outline.getbbox() else alpha)

    def count_hidden_pixels(name: str) -> float:
        similar_count = sum(
            luminance_counts[max(0, _BACKGROUNDS[name] - 56) : _BACKGROUNDS[name] + 56]
        )
        return max(similar_count, 0.02 * sum(luminance_counts))

    name = min(_BACKGROUNDS, key=count_hidden_pixels)
    background = Image.new("RGB", image.size, (_BACKGROUNDS[name],) * 3)
    background.paste(image, mask=alpha)
    builder.record_change(NoticeCode.FLATTENED, f"It was composited on a {name} background.")
    return background


def _enlarge_to_min_side(
    builder: RenditionBuilder, image: Image.Image, box: Box | None
) -> tuple[Image.Image, Box | None]:
    """Enlarge an image that is below `min_side`, and pad one that is too thin to enlarge."""
    min_side = builder.profile.min_side
    if not builder.fit or min(image.size) >= min_side:
        return image, box
    size = get_fitted_size(builder, *scale_size(image.size, math.ceil(min_side / min(image.size))))
    padded = Image.new(image.mode, (max(size[0], min_side), max(size[1], min_side)), "white")
    padded.paste(image.resize(size, Image.Resampling.NEAREST))
    builder.record_change(
        NoticeCode.ENLARGED,
        f"It was enlarged from {format_size(image.size)} to {format_size(padded.size)}.",
    )
    if box:
        left, top, right, bottom = box
        x_scale, y_scale = padded.width / size[0], padded.height / size[1]
        box = left, top, left + (right - left) * x_scale, top + (bottom - top) * y_scale
    return padded, box


class _BoundedBuffer(io.BytesIO):
    """Raises `BufferError` after `max_bytes`, which stops the encoder that writes to it."""

    max_bytes = math.inf

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.max_bytes:
            raise BufferError(f"The encoded image exceeds max_bytes={self.max_bytes}.")
        return super().write(data)


def _save_image(
    image: Image.Image, media_type: str, max_bytes: float = math.inf, **options: Any
) -> tuple[str, bytes]:
    # Pillow would copy comments and ICC profiles from `info` to the output.
    image.info, buffer = {}, _BoundedBuffer()
    buffer.max_bytes = max_bytes
    image.save(buffer, media_type.removeprefix("image/"), **options)
    return media_type, buffer.getvalue()


def _encode_image(
    builder: RenditionBuilder, image: Image.Image, style: EncodingStyle
) -> tuple[str, bytes]:
    accepted_types = builder.profile.image_types
    lossy_type = next(
        (name for name in ("image/jpeg", "image/webp") if name in accepted_types), None
    )
    if "image/png" in accepted_types and (style == "exact" or not lossy_type):
        # A larger PNG is probably a photograph, which a lossy format stores in a tenth of the size.
        max_bytes = max(100_000, math.prod(image.size) // 2) if lossy_type else math.inf
        with suppress(BufferError):
            return _save_image(image, "image/png", max_bytes, compress_level=3)
    if not lossy_type:
        raise builder.make_unsupported_error(
            "image", "accepts neither PNG nor JPEG. Choose another model."
        )
    quality, subsampling = _LOSSY_SETTINGS[style]
    return _save_image(image, lossy_type, quality=quality, subsampling=subsampling)


def add_image(
    builder: RenditionBuilder,
    image: Image.Image,
    box: Box | None,
    label: str = "",
    *,
    style: EncodingStyle = "sharp",
    share_count: int | None = None,
) -> Rendition:
    """Encode an image and add it, compressing or downscaling only as far as the limits require.

    Args:
        builder: Receives the rendition.
        image: The pixels, already at their fitted size.
        box: The area of the upright original that the image covers.
        label: The rendition's label, such as "page 2 of 9".
        style: The encoding quality. "exact" prefers a lossless format.
        share_count: The number of images that divide the remaining capacity equally.

    Returns:
        The rendition that was added.

    Raises:
        MediaLimitError: If the image cannot be made to fit.
        UnsupportedModalityError: If the model accepts none of PNG, JPEG and WebP.
    """
    if image.mode == "RGBA":
        image = _flatten_transparency(builder, image)
    share_count = share_count or (None if builder.parts else 1)
    original = image
    while True:
        enlarged, covered_box = _enlarge_to_min_side(builder, image, box)
        media_type, data = _encode_image(builder, enlarged, style)
        rendition = Rendition(
            "image", "", media_type, len(data), label, *enlarged.size, covered_box
        )
        if not (error := builder.find_limit_error(rendition, share_count)):
            builder.add(rendition, data)
            return rendition
        if style == "exact":
            style = "sharp"
        elif not builder.fit or max(image.size) <= max(64, builder.profile.min_side):
            raise error
        elif style != "compact" and error.scope.endswith("bytes"):
            style = "compact"
            builder.record_change(
                NoticeCode.COMPRESSED, "It was compressed further, to fit a byte limit."
            )
        else:
            scale = min(0.9, max(0.5, math.sqrt((error.limit or 0) / (error.actual or 1))))
            image = original.resize(scale_size(image.size, scale), DOWNSCALE_FILTER)


def format_size(size: tuple[float, float]) -> str:
    """Format `size` as "WIDTHxHEIGHT"."""
    return f"{round(size[0])}x{round(size[1])}"
