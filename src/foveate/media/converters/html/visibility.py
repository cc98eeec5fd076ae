"""Detects text that CSS makes transparent, tiny, clipped or far outside the screen."""

import re
from collections.abc import Mapping

from lxml.html import HtmlElement

_OFFSET_PROPERTIES = ("left", "right", "top", "text-indent", "margin-left")
# With one of these, transparent glyphs are still painted.
_PAINT_PROPERTIES = (
    "background-clip",
    "-webkit-background-clip",
    "-webkit-text-stroke",
    "text-shadow",
)
VISIBILITY_PROPERTIES = frozenset(
    ("opacity", "animation", "color", "font-size", "clip", "max-height", "overflow")
).union(_OFFSET_PROPERTIES, _PAINT_PROPERTIES)

_TRANSPARENT = (
    r"transparent|#[\da-f]{3}0\b|#[\da-f]{6}00\b"
    r"|(?:rgb|hsl)a?\((?:(?:[^,()]*+,){3}|[^/()]*+/)\s*+[0.]++%?\s*+\)"
)
VISIBILITY_STYLE_REGEX = (
    r"opacity|clip|text-indent\s*+:\s*+-|max-height|left\s*+:\s*+-|(?<![\w-])(?:left|right)\s*+:"
    r"|font-size\s*+:\s*+(?:0(?!\.[2-9])|\.[01]|1(?:\.\d++)?p[xt])"
    rf"|(?<![\w-])color\s*+:\s*+(?:{_TRANSPARENT})"
)
"""Matches a style that may hide text. Most styles set only an ordinary colour or size."""

_LENGTH = re.compile(r"(-?(?:\d++\.?\d*+|\.\d++))(px|pt|r?em|%|)")
_PIXELS_PER_UNIT = {"": 1, "px": 1, "pt": 4 / 3, "em": 16, "rem": 16, "%": 0.16}
_MAX_VISIBLE_OFFSET_PIXELS = 990
_MIN_FONT_PIXELS = 2
_EMPTY_CLIP = re.compile(r"rect\((?:\s*+[01](?:px)?\s*+,?){4}\)")
_ZERO = re.compile(r"[0.]++(?:px|%)?")


def is_invisible(element: HtmlElement, declarations: Mapping[str, str]) -> bool:
    """Return whether `declarations` leave the text of `element` in the layout but unreadable."""
    if VISIBILITY_PROPERTIES.isdisjoint(declarations):
        return False
    offsets = (_parse_pixels(declarations.get(name, "")) or 0 for name in _OFFSET_PROPERTIES)
    is_collapsed = _ZERO.fullmatch(declarations.get("max-height", ""))
    if (
        min(offsets) < -_MAX_VISIBLE_OFFSET_PIXELS
        or (_ZERO.fullmatch(declarations.get("opacity", "")) and "animation" not in declarations)
        or _EMPTY_CLIP.fullmatch(declarations.get("clip", ""))
        or (is_collapsed and declarations.get("overflow") == "hidden")
    ):
        return True
    return any(
        not _may_be_overridden(element, name) for name in list_hiding_properties(declarations)
    )


def list_hiding_properties(declarations: Mapping[str, str]) -> list[str]:
    """Return which of the inherited properties "font" and "color" make text unreadable."""
    font_size = _parse_pixels(declarations.get("font-size", ""))
    names = ["font"] if font_size is not None and font_size < _MIN_FONT_PIXELS else []
    is_transparent = re.fullmatch(_TRANSPARENT, declarations.get("color", ""))
    if is_transparent and declarations.keys().isdisjoint(_PAINT_PROPERTIES):
        names.append("color")
    return names


def _parse_pixels(length: str) -> float | None:
    match = _LENGTH.fullmatch(length)
    return float(match[1]) * _PIXELS_PER_UNIT[match[2]] if match else None


def _may_be_overridden(element: HtmlElement, property_name: str) -> bool:
    """Email layouts set a font size of 0 on a container, and a readable one on its content."""
    return any(
        child.tag in ("a", "font")
        or "class" in child.attrib
        or "id" in child.attrib
        or property_name in child.get("style", "").lower()
        for child in element.iterdescendants()
    )
