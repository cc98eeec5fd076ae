"""Writes the content of elements as Markdown."""

import re
from collections.abc import Sequence

import html_to_markdown
import lxml.html
from lxml.html import HtmlElement

MARK = "\U000f0fff"
"""A private-use character for internal tokens. `read_html` removes it from the source."""

# Preprocessing would remove forms and navigation, which the user may be asking about.
_OPTIONS = html_to_markdown.ConversionOptions(
    extract_metadata=False,
    sup_symbol="<sup>",
    sub_symbol="<sub>",
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
)
_SEPARATOR = f"{MARK}x{MARK}"
_ESCAPED_BRACKET = re.compile(r"\\([\[\]])")
_INLINE_TAGS = frozenset(
    ("a", "b", "br", "code", "del", "em", "font", "i", "img", "span", "strong", "sub", "sup", "u")
)


def convert_contents(elements: Sequence[HtmlElement]) -> list[str]:
    """Return the Markdown of each element's content, and remove the element's attributes.

    A call of the library costs more than a typical table cell, so elements share one. Misnested
    markup changes how the library parses the whole call, so any other element has its own.
    """
    texts = [" ".join((element.text or "").split()) for element in elements]
    groups: list[list[int]] = [[]]
    for index, element in enumerate(elements):
        if len(element) and _has_only_paragraphs(element):
            groups[0].append(index)
        elif len(element):
            groups.append([index])
    for indexes in filter(None, groups):
        markups = [_serialize_content(elements[index]) for index in indexes]
        joined = html_to_markdown.convert(f"<p>{_SEPARATOR}</p>".join(markups), _OPTIONS).content
        parts = (joined or "").split(_SEPARATOR, len(indexes) - 1)
        for index, markup, part in zip(indexes, markups, parts, strict=True):
            # The library always escapes brackets, which would alter values such as "a[1]".
            texts[index] = part if "\\" in markup else _ESCAPED_BRACKET.sub(r"\1", part)
    return texts


def _has_only_paragraphs(element: HtmlElement) -> bool:
    """Return whether each child is inline content, or a `p` or `div` that has only that."""
    for child in element:
        tags = [descendant.tag for descendant in child.iter()]
        if not _INLINE_TAGS.issuperset(tags[child.tag in ("p", "div") :]):
            return False
    # Nested links are misnested markup too.
    return all(next(link.iterdescendants("a"), None) is None for link in element.iter("a"))


def _serialize_content(element: HtmlElement) -> str:
    tag, element.tag = element.tag, "div"
    element.attrib.clear()
    markup = lxml.html.tostring(element, encoding="unicode", with_tail=False)
    element.tag = tag
    return markup
