"""Converts SVG to a bitmap, or to source text for a model without image support."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import pybase64
import resvg_py
from msgspec.structs import replace
from PIL import ImageFont

from foveate.core.attachments import Attachment, MediaRef
from foveate.core.notices import NoticeCode
from foveate.media import formats, limits, pixels
from foveate.media.base64_files import find_embedded_files
from foveate.media.converters import images, text
from foveate.media.converters.document_pages import add_document
from foveate.media.rendition_builder import RenditionBuilder
from foveate.media.text_encoding import decode_text

_NAMESPACE = "http://www.w3.org/2000/svg"
_PIXELS_PER_UNIT = {
    "": 1,
    "px": 1,
    "pt": 4 / 3,
    "pc": 16,
    "in": 96,
    "cm": 96 / 2.54,
    "mm": 96 / 25.4,
}
_MIN_LONG_SIDE = 1024
_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf", "LiberationSans-Regular.ttf")
_FAMILIES = ("font", "serif", "sans_serif", "monospace", "cursive", "fantasy")


def _parse_svg(data: bytes) -> Element:
    limits.check_limit("source_bytes", len(data), limits.MAX_MARKUP_BYTES, "bytes of markup")
    # Expat loads no external entity, and bounds the expansion of internal ones.
    return ElementTree.fromstring(decode_text(data).text.lstrip())


def _parse_length(value: str | None) -> float:
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]*)\s*", value or "")
    return float(match[1]) * _PIXELS_PER_UNIT.get(match[2], 0) if match else 0


def _get_svg_size(root: Element) -> tuple[float, float]:
    view_box = [
        _parse_length(side) for side in root.get("viewBox", "").replace(",", " ").split()[2:]
    ]
    view_width, view_height = view_box if len(view_box) == 2 and all(view_box) else (800, 600)
    width, height = _parse_length(root.get("width")), _parse_length(root.get("height"))
    width = width or height * view_width / view_height or view_width
    return width, height or width * view_height / view_width


def read_properties(attachment: Attachment, ref: MediaRef) -> MediaRef:
    """Return `ref` with the SVG's width and height in pixels."""
    width, height = _get_svg_size(_parse_svg(attachment.data))
    return replace(ref, width=max(1, round(width)), height=max(1, round(height)))


def add_renditions(builder: RenditionBuilder) -> None:
    """Add the SVG to `builder` as a bitmap or as source text."""
    if not builder.supports_images:
        builder.record_change(
            NoticeCode.AS_TEXT,
            "It was sent as SVG source, since the model does not support images.",
        )
        source = text.read_text(builder.data, builder.ref.encoding)
        add_document(builder, text.extract_embedded_files(source))
        return
    images.require_image_support(builder)
    builder.get_selected_pages(1)
    root = _parse_svg(builder.data)
    width, height = _get_svg_size(root)
    box = left, top, right, bottom = builder.get_selected_region(width, height)
    view_width, view_height = right - left, bottom - top
    scale = max(1, _MIN_LONG_SIDE / max(view_width, view_height))
    size = pixels.get_fitted_size(builder, view_width * scale, view_height * scale)

    _remove_external_links(builder, root)
    root.attrib.update(width=str(width), height=str(height), x="0", y="0")
    frame = Element("svg", xmlns=_NAMESPACE, width=str(size[0]), height=str(size[1]))
    frame.attrib.update(
        viewBox=f"{left} {top} {view_width} {view_height}", preserveAspectRatio="none"
    )
    frame.append(root)
    rendition = pixels.add_image(
        builder, _rasterize_element(frame).decode_pixels(), box, style="exact"
    )
    builder.record_change(
        NoticeCode.CONVERTED, f"It was rendered as a {rendition.width}x{rendition.height} bitmap."
    )


def _remove_external_links(builder: RenditionBuilder, root: Element) -> None:
    """Remove every external link, since the renderer would open local files."""
    for parent in root.iter():
        for key in [key for key in parent.attrib if key.rpartition("}")[2] == "href"]:
            link = parent.attrib.pop(key)
            # On an image element, the renderer tries even "#name" as a file path.
            is_image = parent.tag.lower().endswith("image")
            if link.startswith("#") and not is_image:
                parent.set(key, link)
            elif is_image and (inline := _validate_inline_bitmap(link)):
                parent.set(key, inline)
            elif is_image:
                builder.record_change(NoticeCode.IMAGES_OMITTED, "Linked images were not rendered.")
        if not parent.tag.endswith("switch"):
            parent[:] = [_replace_foreign_object(child) for child in parent]


def _validate_inline_bitmap(link: str) -> str | None:
    files = (data for start, _, data in find_embedded_files(link) if start == 0)
    data = next(files, b"") if link.startswith("data:") else b""
    file_format = formats.detect_format(data)
    if not file_format or file_format.decoder not in ("Png", "Jpeg", "Gif", "WebP"):
        return None
    # The constructor raises if the image exceeds the pixel limits.
    images.Bitmap(data)
    return f"data:{file_format.media_type};base64,{pybase64.b64encode_as_string(data)}"


def _replace_foreign_object(element: Element) -> Element:
    """Replace a `foreignObject` with its text. Diagram tools use it, but resvg skips it."""
    if not element.tag.endswith("foreignObject"):
        return element
    x, y, width, height = (_parse_length(element.get(key)) for key in ("x", "y", "width", "height"))
    style = "text-anchor: middle; dominant-baseline: central; fill: black; font-size: 14px"
    label = Element("text", x=str(x + width / 2), y=str(y + height / 2), style=style)
    label.text = " ".join(element.itertext())
    return label


def _rasterize_element(frame: Element) -> images.Bitmap:
    with _provide_font_options() as fonts:
        source = ElementTree.tostring(frame, "unicode")
        png = bytes(resvg_py.svg_to_bytes(svg_string=source, dpi=96, **fonts))
    return images.Bitmap(png)


@functools.cache
def _find_system_font_family() -> str | None:
    for name in _FONTS:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name).getname()[0]
    return None


@contextlib.contextmanager
def _provide_font_options() -> Iterator[dict[str, Any]]:
    """Yield resvg's font options, with Pillow's bundled font as the fallback.

    resvg omits text unless the generic font families name a font that exists.
    """
    bundled_font = cast(ImageFont.FreeTypeFont, ImageFont.load_default(10))
    family = _find_system_font_family() or bundled_font.getname()[0]
    with tempfile.TemporaryDirectory() as font_directory:
        (file := Path(font_directory, "spare.ttf")).write_bytes(bundled_font.font_bytes)
        yield {"font_files": [str(file)]} | {f"{name}_family": family for name in _FAMILIES}
