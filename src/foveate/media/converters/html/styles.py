"""Turns the CSS that changes a value's meaning into markup: strikethrough, scripts, visibility."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import cssselect
import tinycss2
from lxml import etree
from lxml.html import HtmlElement

from foveate.media.converters.html.selectors import SelectorMatcher
from foveate.media.converters.html.visibility import (
    VISIBILITY_PROPERTIES,
    VISIBILITY_STYLE_REGEX,
    is_invisible,
    list_hiding_properties,
)
from foveate.media.converters.office.symbols import decode_symbols

_RELEVANT_STYLE = re.compile(
    f"display|visibility|text-decoration|vertical-align|content|top|{VISIBILITY_STYLE_REGEX}", re.I
)
_PROPERTIES = VISIBILITY_PROPERTIES | {"display", "visibility", "text-decoration", "vertical-align"}
_CLASS_OR_ID = re.compile(r"[.#]([A-Za-z_][\w-]*)")
_STRUCTURAL_TAGS = ("html", "head", "body", "title", "style", "script")
_TABLE_PART_TAGS = ("table", "thead", "tbody", "tfoot", "tr")
_FONT_FAMILY = re.compile(r"""font(?:-family)?\s*:\s*["']?([^;,"']*)""", re.I)
_SYMBOL_FONT = re.compile("symbol|dings", re.I)
_BOX_DISPLAYS = ("block", "list-item", "table", "table-row", "table-cell", "flex", "grid")
_CONTAINER_DISPLAYS = ("flex", "inline-flex", "grid", "inline-grid")

_Declarations = dict[str, str]


def apply_styles(root: HtmlElement, unconverted: Counter[str]) -> None:
    _decode_symbol_fonts(root, unconverted)
    styles: dict[tuple[HtmlElement, str], _Declarations] = defaultdict(dict)
    matcher = SelectorMatcher(root)
    rules = list(_iter_rules(root, relevant_style := _RELEVANT_STYLE))
    if any(list_hiding_properties(declarations) for _, _, declarations in rules):
        # Only then does an ordinary colour or size matter, since it can reveal the text again.
        relevant_style = re.compile(f"{_RELEVANT_STYLE.pattern}|color|font", re.I)
        rules = list(_iter_rules(root, relevant_style))
    for _, selector, declarations in sorted(rules, key=lambda rule: rule[0]):
        for element in matcher.select_elements(selector):
            styles[element, str(selector.pseudo_element or "")] |= declarations
    for element in root.findall(".//*[@style]"):
        source = element.attrib["style"]
        inline = _parse_declarations(source) if relevant_style.search(source) else {}
        if inline.get("visibility") == "hidden" and element.tag in ("td", "th"):
            _wrap_content(element, "span")  # The cell still occupies its column.
            element[0].set("hidden", "")
        elif _is_hidden(inline):
            element.set("hidden", "")
        elif inline:
            styles[element, ""] |= inline
    for (element, pseudo_element), declarations in styles.items():
        if element.tag in _STRUCTURAL_TAGS:
            continue
        if not pseudo_element:
            _apply_declarations(element, declarations)
        elif content := declarations.get("content"):
            _insert_content(element, content, pseudo_element)
    etree.strip_attributes(root, "style")
    for element in root.findall(".//*[@hidden]"):
        if element.tag in _STRUCTURAL_TAGS:
            del element.attrib["hidden"]
        else:
            unconverted["hidden element"] += bool(element.text_content().strip())
            element.drop_tree()


def _decode_symbol_fonts(root: HtmlElement, unconverted: Counter[str]) -> None:
    """Word and Outlook write "µ" as "m" in the Symbol font, and a check mark in Wingdings."""
    for styled in root.xpath("//*[@style or @face]"):
        font = _get_font(styled)
        elements = [styled] if _SYMBOL_FONT.search(font) else []
        for element in elements:
            element.text = decode_symbols(element.text or "", font, unconverted)
            for child in element:
                child.tail = decode_symbols(child.tail or "", font, unconverted)
                elements += [] if _get_font(child) else [child]


def _get_font(element: HtmlElement) -> str:
    declaration = _FONT_FAMILY.search(element.get("style", ""))
    return (declaration[1] if declaration else element.get("face", "")).strip()


def _iter_screen_rules(source: Any) -> Iterator[Any]:
    """Yield the rules that apply on a screen of any size."""
    for rule in tinycss2.parse_stylesheet(source, True, True):
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and rule.content:
            condition = tinycss2.serialize(rule.prelude).strip().lower()
            if rule.lower_at_keyword == "layer" or condition in ("all", "screen", "only screen"):
                yield from _iter_screen_rules(rule.content)


def _iter_rules(
    root: HtmlElement, relevant_style: re.Pattern[str]
) -> Iterator[tuple[Any, cssselect.Selector, _Declarations]]:
    """Yield each rule's specificity, selector and relevant declarations."""
    # An XPath union would take quadratic time.
    values = (
        *root.xpath("//@class", smart_strings=False),
        *root.xpath("//@id", smart_strings=False),
    )
    names = set(" ".join(values).split())
    for sheet in root.iter("style"):
        if "print" in sheet.get("media", ""):
            continue
        for rule in _iter_screen_rules(sheet.text or ""):
            if not relevant_style.search(tinycss2.serialize(rule.content)):
                continue
            declarations = _parse_declarations(rule.content)
            for source in tinycss2.serialize(rule.prelude).split(","):
                # Most rules of a saved page are for other pages, and evaluating one is slow.
                if declarations and names.issuperset(_CLASS_OR_ID.findall(source)):
                    try:
                        [selector] = cssselect.parse(source)
                    except cssselect.SelectorError:
                        continue
                    yield selector.specificity(), selector, declarations


def _parse_declarations(source: Any) -> _Declarations:
    declarations = {}
    for item in tinycss2.parse_blocks_contents(source, True, True):
        if item.type != "declaration":
            continue
        name = item.lower_name.removesuffix("-line")
        if name == "content":
            text = "".join(token.value for token in item.value if token.type == "string")
            # Icon fonts use private-use characters, which mean nothing as text.
            declarations[name] = text if text.isprintable() else ""
        elif name == "font":
            declarations["font-size"] = ""  # The shorthand replaces an earlier size.
        elif name in _PROPERTIES:
            declarations[name] = tinycss2.serialize(item.value).strip().lower()
    return declarations


def _is_hidden(declarations: _Declarations) -> bool:
    return declarations.get("display") == "none" or declarations.get("visibility") == "hidden"


def _apply_declarations(element: HtmlElement, declarations: _Declarations) -> None:
    text, alignment = element.text_content().strip(), declarations.get("vertical-align")
    if not text:
        return
    if declarations.get("display") in _BOX_DISPLAYS:
        _insert_space_before(element)
        element.tail = f" {element.tail or ''}"
    if declarations.get("display") in _CONTAINER_DISPLAYS:
        for child in element:
            _insert_space_before(child)
    # Financial filings raise a footnote marker with a negative offset.
    is_raised = declarations.get("top", "").startswith("-") and len(text) <= 4
    if element.tag not in ("sup", "sub", "td", "th") and (
        alignment in ("super", "sub") or is_raised
    ):
        _wrap_content(element, "sub" if alignment == "sub" else "sup")
    is_hidden = _is_hidden(declarations) or is_invisible(element, declarations)
    is_struck = "line-through" in declarations.get("text-decoration", "")
    for target in element.iter("td", "th") if element.tag in _TABLE_PART_TAGS else [element]:
        if is_struck and element.tag not in ("s", "del", "strike"):
            _wrap_content(target, "del")
        # A media query or a script may reveal it, so it is labelled instead of removed.
        if is_hidden:
            _insert_content(target, "[hidden: ", "before")
            _insert_content(target, "]", "after")


def _insert_space_before(element: HtmlElement) -> None:
    """Separate the boxes "12" and "34", but not the boxes "$", "19" and ".99"."""
    if element.text_content().startswith(tuple(".,%)")):
        return
    if (previous := element.getprevious()) is not None:
        if previous.text_content() not in tuple("$€£¥(-\u2212"):
            previous.tail = f"{previous.tail or ''} "
    elif (parent := element.getparent()) is not None and parent.text:
        parent.text += " "


def _wrap_content(element: HtmlElement, tag: str) -> None:
    wrapper = element.makeelement(tag, {})
    wrapper.text, element.text = element.text, None
    wrapper.extend(list(element))
    element.append(wrapper)


def _insert_content(element: HtmlElement, text: str, position: str) -> None:
    if position == "before":
        element.text = text + (element.text or "")
    elif position == "after":
        etree.SubElement(element, "span").text = text
