"""Reads HTML as Markdown.

The library that writes the Markdown ignores CSS, form state and cell spans. Those are resolved in
the element tree first, so that the text has the values that a browser displays.
"""

import re
from collections import Counter
from collections.abc import Sequence

import lxml.html
from lxml import etree
from lxml.html import HtmlElement

from foveate.media.converters import text
from foveate.media.converters.html.elements import replace_special_elements, replace_with_text
from foveate.media.converters.html.markdown import MARK, convert_contents
from foveate.media.converters.html.styles import apply_styles
from foveate.media.converters.html.tables import (
    format_data_table,
    insert_implied_rows,
    is_data_table,
    unwrap_table,
)
from foveate.media.document_content import DocumentContent

# A finished table is its index between two marks, until the Markdown has been written.
_TABLE_TOKEN = re.compile(f"{MARK}(\\d+){MARK}")
# The default lookup of `lxml.html` calls Python for every access to an element.
_ELEMENT_CLASSES = etree.ElementDefaultClassLookup(
    element=HtmlElement, pi=lxml.html.HtmlProcessingInstruction, entity=lxml.html.HtmlEntity
)
# A browser displays what follows these end tags, and libxml2 discards it.
_DOCUMENT_END_TAG = re.compile(r"</(?:html|body)\s*>", re.I)
# lxml parses these control characters, but refuses to assign text that contains one.
_CONTROL_CHARACTER = re.compile(
    r"[\x01-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]"
    r"|&#(?:0*(?:[1-8]|1[124-9]|2\d|3[01])|x0*(?:[1-8bcef]|1[\da-f]));",
    re.I,
)


def read_html(source: str, *, extract_files: bool = True) -> DocumentContent | None:
    """Return None if `source` is empty, or too deeply nested to be parsed completely."""
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True)
    parser.set_element_class_lookup(_ELEMENT_CLASSES)
    source = source.replace(MARK, "\ufffd")
    source = _CONTROL_CHARACTER.sub(" ", _DOCUMENT_END_TAG.sub("", source))
    root = etree.fromstring(source.encode(errors="replace"), parser)
    if not isinstance(root, HtmlElement) or any("depth" in e.message for e in parser.error_log):
        return None
    unconverted = Counter[str]()
    title = (root.findtext("head/title") or "").strip()
    apply_styles(root, unconverted)
    replace_special_elements(root, unconverted)
    tables: list[str] = []

    def convert_elements(elements: Sequence[HtmlElement]) -> list[str]:
        return [
            _TABLE_TOKEN.sub(lambda token: f"\n{tables[int(token[1])]}\n", markdown).strip()
            for markdown in convert_contents(elements)
        ]

    insert_implied_rows(root)
    kinds = [(table, is_data_table(table)) for table in root.iter("table")]
    for table, is_data in reversed(kinds):  # Inner tables come first.
        if is_data:
            tables.append(format_data_table(table, convert_elements))
            replace_with_text(table, f"{MARK}{len(tables) - 1}{MARK}", tag="p")
        else:
            unwrap_table(table)
    etree.strip_elements(root, "title", with_tail=False)
    etree.strip_tags(root, "head", "body")
    [body] = convert_elements([root])
    content = DocumentContent(body and f"{title}\n\n{body}".strip(), unconverted=unconverted)
    return text.extract_embedded_files(content) if extract_files else content
