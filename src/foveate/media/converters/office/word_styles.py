"""Resolves the style inheritance and the list numbering of a Word document."""

import re
from typing import NamedTuple

from foveate.media.converters.office.list_numbers import format_bullet, format_list_number
from foveate.media.converters.office.markdown import Style
from foveate.media.converters.office.package import (
    Element,
    W,
    find_attribute,
    get_tag,
    parse_integer,
)

_LEVEL_COUNT = 9
_LEVEL_REFERENCE = re.compile(r"%([1-9])")
_HEADING_NAME = re.compile(r"heading ([1-9])|title", re.I)
_SCRIPTS = {"superscript": "^", "subscript": "_"}
_MIN_SCRIPT_OFFSET = 4  # In half-points. Smaller offsets only align text.
_MAX_OFFSET_SCRIPT_LENGTH = 4
_FALSE_VALUES = ("0", "false", "off", "none")


class ParagraphFormat(NamedTuple):
    """The resolved properties of a paragraph. `heading_level` is 0 for body text."""

    heading_level: int
    list_id: str
    list_level: int | None


def get_value(element: Element | None, *names: str) -> str | None:
    """Return the w:val of the descendant of `element` whose path is `names`."""
    return find_attribute(element, "/".join([W + name for name in names]), W + "val")


def is_enabled(element: Element | None) -> bool:
    """Return whether an on/off property is present and on."""
    return element is not None and element.get(W + "val") not in _FALSE_VALUES


class StyleSheet:
    """The styles of a document, from the root of its styles part."""

    def __init__(self, root: Element | None) -> None:
        styles = () if root is None else root.iterfind(W + "style")
        self._styles = {style.get(W + "styleId"): style for style in styles}
        self._run_properties: dict[str, dict[str, str]] = {}
        self._paragraph_formats: dict[str, ParagraphFormat] = {}

    def resolve_paragraph(self, properties: Element | None, style_id: str) -> ParagraphFormat:
        """Apply the w:pPr element `properties` to the paragraph style `style_id`."""
        if (result := self._paragraph_formats.get(style_id)) is None:
            result = ParagraphFormat(0, "", None)
            for style in self._get_ancestry(style_id):
                if match := _HEADING_NAME.fullmatch(get_value(style, "name") or ""):
                    result = result._replace(heading_level=int(match[1] or 1))
                result = _apply_paragraph_properties(result, style.find(W + "pPr"))
            self._paragraph_formats[style_id] = result
        return _apply_paragraph_properties(result, properties)

    def resolve_run(self, run: Element, paragraph_style_id: str, base: Style) -> tuple[Style, str]:
        """Return the style of a w:r element, which extends `base`, and its font."""
        direct = _read_run_properties(run[0]) if len(run) and run[0].tag == W + "rPr" else {}
        if style_id := direct.get(W + "rStyle"):
            direct = self._get_run_properties(style_id) | direct
        values = self._get_run_properties(paragraph_style_id) | direct
        if not values:
            return base, ""
        script = _SCRIPTS.get(values.get(W + "vertAlign", ""), "")
        offset = parse_integer(direct.get(W + "position"))
        if (
            abs(offset) >= _MIN_SCRIPT_OFFSET
            and len(run.findtext(W + "t") or "") <= _MAX_OFFSET_SCRIPT_LENGTH
        ):
            script = script or ("^" if offset > 0 else "_")
        style = Style(
            base.labels,
            base.link,
            strike="~~" if values.get(W + "strike") or values.get(W + "dstrike") else "",
            highlight="==" if values.get(W + "highlight") else "",
            # Emphasis in a paragraph style distinguishes no text from its neighbors.
            emphasis="**" * bool(direct.get(W + "b")) + "*" * bool(direct.get(W + "i")),
            script=script,
        )
        if values.get(W + "vanish"):
            style = style.add_label("hidden")
        return style, values.get(W + "rFonts", "")

    def _get_run_properties(self, style_id: str) -> dict[str, str]:
        if (values := self._run_properties.get(style_id)) is None:
            values = self._run_properties[style_id] = {}
            for style in self._get_ancestry(style_id):
                if (properties := style.find(W + "rPr")) is not None:
                    values |= _read_run_properties(properties)
        return values

    def _get_ancestry(self, style_id: str | None) -> list[Element]:
        """Return a style and the styles that it is based on, the most general first."""
        ancestry: list[Element] = []
        while style_id and (style := self._styles.get(style_id)) is not None:
            if style in ancestry:
                break
            ancestry.insert(0, style)
            style_id = get_value(style, "basedOn")
        return ancestry


class _Level(NamedTuple):
    start: int
    number_format: str
    template: str
    font: str
    style_id: str
    restart_level: int
    is_legal: bool


class Numbering:
    """Computes the displayed number of each list item, from the root of the numbering part."""

    def __init__(self, root: Element | None) -> None:
        children = [] if root is None else list(root)
        self._instances = {e.get(W + "numId"): e for e in children if e.tag == W + "num"}
        self._definitions = {
            e.get(W + "abstractNumId"): e for e in children if e.tag == W + "abstractNum"
        }
        self._lists: dict[str, tuple[dict[int, _Level], dict[int, int]]] = {}
        self._counters: dict[Element, dict[int, int]] = {}
        self._pending_restarts: set[tuple[str, int]] = set()

    def advance_list(self, list_id: str, index: int | None, style_id: str) -> tuple[str, int]:
        """Count one item, and return its number or bullet and its level.

        Args:
            list_id: The w:numId of the paragraph.
            index: Its w:ilvl. If None, the level that is linked to `style_id` applies.
            style_id: Its paragraph style.
        """
        if list_id not in self._lists:
            self._lists[list_id] = self._load_list(list_id)
        levels, counters = self._lists[list_id]
        if index is None:
            index = next((i for i, v in levels.items() if style_id and v.style_id == style_id), 0)
        if (level := levels.get(index)) is None:
            return "", 0
        if (list_id, index) in self._pending_restarts:
            self._pending_restarts.remove((list_id, index))
            counters.pop(index, None)
        counters[index] = counters.get(index, level.start - 1) + 1
        for other_index, other in levels.items():
            if other_index < index:
                counters.setdefault(other_index, other.start)
            elif index < min(other_index, other.restart_level):
                counters.pop(other_index, None)
        if level.number_format == "bullet":
            return format_bullet(level.template, level.font), index

        def format_reference(match: re.Match[str]) -> str:
            other = levels.get(other_index := int(match[1]) - 1, level)
            is_decimal = level.is_legal and other.number_format != "decimalZero"
            number = counters.get(other_index, other.start)
            return format_list_number(number, "decimal" if is_decimal else other.number_format)

        return _LEVEL_REFERENCE.sub(format_reference, level.template), index

    def _load_list(self, list_id: str) -> tuple[dict[int, _Level], dict[int, int]]:
        instance = self._instances.get(list_id)
        definition = self._definitions.get(get_value(instance, "abstractNumId"))
        if instance is None or definition is None:
            return {}, {}
        if link := get_value(definition, "numStyleLink"):
            linked = (d for d in self._definitions.values() if get_value(d, "styleLink") == link)
            definition = next(linked, definition)
        levels = {
            parse_integer(element.get(W + "ilvl")): _read_level(element)
            for element in (*definition.iter(W + "lvl"), *instance.iter(W + "lvl"))
        }
        for override in instance.iterfind(W + "lvlOverride"):
            index = parse_integer(override.get(W + "ilvl"))
            if (start := get_value(override, "startOverride")) and index in levels:
                levels[index] = levels[index]._replace(start=parse_integer(start))
                self._pending_restarts.add((list_id, index))
        # Instances of one definition continue each other's numbers unless they override the start.
        counters = self._counters.setdefault(definition, {})
        return {i: level for i, level in levels.items() if 0 <= i < _LEVEL_COUNT}, counters


def _read_level(element: Element) -> _Level:
    return _Level(
        start=parse_integer(get_value(element, "start")),
        number_format=get_value(element, "numFmt") or "decimal",
        template=get_value(element, "lvlText") or "",
        font=find_attribute(element, f"{W}rPr/{W}rFonts", W + "ascii") or "",
        style_id=get_value(element, "pStyle") or "",
        restart_level=parse_integer(get_value(element, "lvlRestart"), _LEVEL_COUNT),
        is_legal=is_enabled(element.find(W + "isLgl")),
    )


def _read_run_properties(properties: Element) -> dict[str, str]:
    """Return the value of each property by tag. A property that is off has an empty value."""
    values = {}
    for child in properties:
        if (tag := get_tag(child)) != W + "rFonts":
            value = child.get(W + "val", "1")
            values[tag] = "" if value in _FALSE_VALUES else value
        elif font := child.get(W + "asciiTheme") or child.get(W + "ascii"):
            values[tag] = font
    return values


def _apply_paragraph_properties(
    result: ParagraphFormat, properties: Element | None
) -> ParagraphFormat:
    for child in () if properties is None else properties:
        if child.tag == W + "outlineLvl":
            level = parse_integer(child.get(W + "val"), _LEVEL_COUNT)
            result = result._replace(heading_level=level + 1 if 0 <= level < _LEVEL_COUNT else 0)
        elif child.tag == W + "numPr":
            index = get_value(child, "ilvl")
            result = result._replace(
                list_id=get_value(child, "numId") or result.list_id,
                list_level=parse_integer(index) if index else result.list_level,
            )
    return result
