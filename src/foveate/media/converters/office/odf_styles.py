"""Resolves the style inheritance and the list numbering of an OpenDocument file."""

import re
from collections.abc import Sequence

from foveate.media.converters.office.list_numbers import format_bullet, format_list_number
from foveate.media.converters.office.markdown import Style
from foveate.media.converters.office.package import Element, get_local_name, parse_integer

_NUMBER_FORMATS = {
    "": "none",
    "a": "lowerLetter",
    "A": "upperLetter",
    "i": "lowerRoman",
    "I": "upperRoman",
    "01, 02, 03, ...": "decimalZero",
}
_LEVEL_REFERENCE = re.compile(r"%(\d+)%")
_BOLD_WEIGHTS = ("bold", "600", "700", "800", "900")


def get_attribute(element: Element | None, name: str) -> str:
    """Return the attribute with the local name `name` in any namespace, or "".

    LibreOffice writes an attribute in its own namespace until the standard adopts it.
    """
    suffix = "}" + name
    items = () if element is None else element.items()
    return next((value for key, value in items if key.endswith(suffix)), "")


class OdfStyleSheet:
    """The styles of the parts `roots`. A later part overrides an earlier one."""

    def __init__(self, roots: Sequence[Element]) -> None:
        self._styles: dict[tuple[str, str], Element] = {}
        self._properties: dict[tuple[str, str], dict[str, str]] = {}
        for root in roots:
            for section in root.iterchildren(
                "{*}font-face-decls", "{*}styles", "{*}automatic-styles"
            ):
                for style in section:
                    family = get_attribute(style, "family") or get_local_name(style)
                    name = "" if family == "outline-style" else get_attribute(style, "name")
                    self._styles[family, name] = style

    def get_properties(self, family: str, name: str) -> dict[str, str]:
        """Return the formatting attributes of a style, inherited ones included, by local name."""
        if (family, name) not in self._properties:
            values = self._properties[family, name] = {}
            if name and (style := self._styles.get((family, name))) is not None:
                values |= self.get_properties(family, get_attribute(style, "parent-style-name"))
                for element in (style, *style):
                    values |= {key.rpartition("}")[2]: value for key, value in element.items()}
        return self._properties[family, name]

    def resolve_text(self, family: str, name: str, base: Style, font: str) -> tuple[Style, str]:
        """Apply a paragraph or text style to the style and the font of the enclosing text."""
        values, style = self.get_properties(family, name), base
        if position := values.get("text-position", "").partition(" ")[0]:
            is_lowered = position.startswith(("sub", "-"))
            is_baseline = not position.strip("0.%-")
            style = style._replace(script="" if is_baseline else "_" if is_lowered else "^")
        if line := values.get("text-line-through-style"):
            style = style._replace(strike="~~" * (line != "none"))
        if values.get("display") == "none":
            style = style.add_label("hidden")
        if family == "text":
            emphasis = "**" * (values.get("font-weight") in _BOLD_WEIGHTS)
            emphasis += "*" * (values.get("font-style") == "italic")
            color = values.get("background-color", "transparent").lower()
            style = style._replace(
                emphasis=emphasis or base.emphasis,
                highlight=base.highlight if color in ("transparent", "#ffffff") else "==",
            )
        face = self._styles.get(("font-face", values.get("font-name", "")))
        font = get_attribute(face, "font-family") or values.get("font-family") or font
        return style, font.strip("'")

    def advance_list(
        self, style_name: str | None, counters: dict[int, int], level: int, start: str
    ) -> str:
        """Count one list item in `counters`, and return its number or bullet.

        Args:
            style_name: The list style, or None for the numbering of headings.
            counters: The current number of each level of the list.
            level: The level of the item, from 1.
            start: The number at which the item restarts, or "".
        """
        key = ("outline-style", "") if style_name is None else ("list-style", style_name)
        levels = {parse_integer(get_attribute(e, "level")): e for e in self._styles.get(key, ())}

        def get_start(index: int) -> int:
            return parse_integer(get_attribute(levels.get(index), "start-value"), 1)

        def format_level(index: int) -> str:
            number_format = _NUMBER_FORMATS.get(get_attribute(levels.get(index), "num-format"), "")
            return format_list_number(counters.setdefault(index, get_start(index)), number_format)

        counters[level] = parse_integer(start, counters.get(level, get_start(level) - 1) + 1)
        if (element := levels.get(level)) is None:
            marker = "" if style_name is None else "-"
        elif not get_local_name(element).endswith(("number", "outline-level-style")):
            font = get_attribute(element.find("{*}text-properties"), "font-name")
            marker = format_bullet(get_attribute(element, "bullet-char"), font)
        elif template := get_attribute(element, "num-list-format"):
            marker = _LEVEL_REFERENCE.sub(lambda match: format_level(int(match[1])), template)
        else:
            count = min(parse_integer(get_attribute(element, "display-levels"), 1), level)
            number = ".".join(filter(None, map(format_level, range(level - count + 1, level + 1))))
            marker = get_attribute(element, "num-prefix") + number
            marker += get_attribute(element, "num-suffix")
        for index in [index for index in counters if index > level]:
            del counters[index]
        return marker.strip()
