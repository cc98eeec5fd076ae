"""Replaces the elements whose displayed value is not their text."""

import re
from collections import Counter

from lxml import etree
from lxml.html import HtmlElement

from foveate.media.converters.office.list_numbers import format_list_number

_UNCONVERTED_KINDS = {
    "audio": "audio player",
    "video": "video",
    "canvas": "canvas",
    "iframe": "frame",
    "frame": "frame",
    "embed": "embedded object",
    "object": "embedded object",
}
_MATH_FORMATS = {
    "msup": "{}^({})",
    "msub": "{}_({})",
    "msubsup": "{}_({})^({})",
    "mfrac": "({})/({})",
    "mroot": "({})^(1/{})",
}
_LIST_FORMATS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_ICON_CLASS = re.compile(r"\b(?:fa|bi|mdi|icon|glyphicon)-[\w-]+")
_NUMBER_BOUNDARY = re.compile(r"[-\u2212\d]\d|\d[.,]\d")


def replace_special_elements(root: HtmlElement, unconverted: Counter[str]) -> None:
    """Replace form controls, graphics and formulas with text, and count what cannot be shown."""
    etree.strip_elements(root, "script", "style", "template", "meta", "link", with_tail=False)
    for element in root.findall(".//noscript"):
        unconverted["noscript element"] += bool(element.text_content().strip())
        element.drop_tree()
    for element in root.xpath("//ol[@type or @reversed or li/@value]"):
        _number_items(element)
    for element in root.xpath("//*[self::i or self::span][not(node())][ancestor::td]"):
        replace_with_text(element, _format_icon(element))
    for element in list(root.iter("b", "strong", "i", "em")):
        if _splits_number(element):
            element.tag = "span"
    tags = ("input", "select", "textarea", "progress", "meter", "math", "svg", "img")
    replaced_descendants = set[HtmlElement]()
    for element in list(root.iter(*tags, *_UNCONVERTED_KINDS)):
        if element in replaced_descendants:  # Reading nested graphics again takes cubic time.
            continue
        if element.tag in ("svg", "math"):
            replaced_descendants.update(element.iter(*tags, *_UNCONVERTED_KINDS))
        if element.tag == "img":
            source = element.get("src", "")
            if not source.startswith("cid:") and not source.lower().startswith("data:"):
                unconverted["linked image"] += 1
        elif element.tag in _UNCONVERTED_KINDS:
            unconverted[_UNCONVERTED_KINDS[element.tag]] += 1
            element.tag = "div"
        elif element.tag == "svg":
            unconverted["inline SVG graphic"] += 1
            labels = (label.text_content() for label in element.iter("text", "title"))
            replace_with_text(element, " ".join(labels) or _format_icon(element))
        elif element.tag == "math":
            replace_with_text(element, element.get("alttext") or _format_math(element))
        else:
            replace_with_text(element, _format_control(element))


def replace_with_text(element: HtmlElement, text: str, tag: str = "span") -> None:
    element.clear(keep_tail=True)
    element.tag, element.text = tag, text


def _number_items(element: HtmlElement) -> None:
    """Write each item's displayed number as text, because a Markdown list only counts upwards."""
    items, step = element.findall("li"), -1 if "reversed" in element.attrib else 1
    number = _get_integer(element, "start", len(items) if step < 0 else 1)
    number_format = _LIST_FORMATS.get(element.get("type", ""), "decimal")
    for item in items:
        number = _get_integer(item, "value", number)
        item.text = f"({format_list_number(number, number_format)}) {item.text or ''}"
        number += step
    element.tag = "ul"


def _get_integer(element: HtmlElement, name: str, default: int) -> int:
    value = element.get(name, "").strip()
    return int(value[:9]) if value.isdecimal() else default


def _format_icon(element: HtmlElement) -> str:
    """In a comparison table, an icon such as a check mark is the cell's value."""
    names = " ".join(_ICON_CLASS.findall(element.get("class", "")))
    label = element.get("aria-label") or element.get("title") or names
    return f"[icon: {label}]" if label else ""


def _splits_number(element: HtmlElement) -> bool:
    """Return whether emphasis markers would be inside a number, as in "1**2**00" or "-**5**"."""
    previous, parent, text = element.getprevious(), element.getparent(), element.text_content()
    before = previous.tail if previous is not None else parent is not None and parent.text
    boundaries = (before or " ")[-1] + text[:2], text[-1:] + (element.tail or "")[:2]
    return any(map(_NUMBER_BOUNDARY.match, boundaries))


def _format_control(element: HtmlElement) -> str:
    input_type = element.get("type", "").lower()
    if input_type in ("hidden", "password"):
        return ""
    if input_type in ("checkbox", "radio"):
        return "☑ " if "checked" in element.attrib else "☐ "
    if element.tag == "select":
        options = list(element.iter("option"))
        selected = [option for option in options if "selected" in option.attrib]
        selected = selected or options[: "multiple" not in element.attrib]
        return f"[selected: {', '.join(option.text_content().strip() for option in selected)}]"
    value = element.text_content() if element.tag == "textarea" else element.get("value", "")
    if element.tag in ("progress", "meter"):
        return f"[{value} of {element.get('max', '1')}]"
    if value:
        return f"[{value}]"
    placeholder = element.get("placeholder")
    return f"[empty field: {placeholder}]" if placeholder else "[empty field]"


def _format_math(element: HtmlElement) -> str:
    children = [
        _format_math(child) for child in element if not str(child.tag).startswith("annotation")
    ]
    template = _MATH_FORMATS.get(str(element.tag), "")
    if template and template.count("{}") == len(children):
        return template.format(*children)
    text = (element.text or "").strip() + " ".join(children)
    return f"√({text})" if element.tag == "msqrt" else text
