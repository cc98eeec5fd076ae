"""Finds the elements that match a CSS selector, in time proportional to the size of the page.

In XPath, a combinator merges node sets and `:nth-child` counts each element's siblings. Both take
quadratic time in libxml2, so XPath evaluates only the remainder of a selector.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import cssselect
from cssselect.parser import CombinedSelector
from lxml import etree
from lxml.html import HtmlElement

_SIBLING_COUNT = re.compile(r"count\((preceding|following)-sibling::([\w*-]+)\)")


class SelectorMatcher:
    """Caches its results, so the elements of `root` must not change while it is in use."""

    def __init__(self, root: HtmlElement) -> None:
        self._root, self._translator = root, cssselect.HTMLTranslator()
        self._matches_by_xpath: dict[str, list[HtmlElement]] = {}
        self._sibling_counts: dict[tuple[HtmlElement, str, str], int] = {}

    def select_elements(self, selector: cssselect.Selector) -> list[HtmlElement]:
        """Return the matches in document order, or no element if `selector` is unsupported."""
        try:
            return self._select_tree(selector.parsed_tree)
        except (cssselect.SelectorError, etree.XPathError):
            return []

    def _select_tree(self, tree: Any) -> list[HtmlElement]:
        if not isinstance(tree, CombinedSelector):
            return self._select_compound(tree)
        related = set[HtmlElement]()
        for element in self._select_tree(tree.selector):
            # The descendants or later siblings of a related element are already in the set.
            if element not in related or tree.combinator in (">", "+"):
                related.update(_iter_related(element, tree.combinator))
        return [element for element in self._select_tree(tree.subselector) if element in related]

    def _select_compound(self, tree: Any) -> list[HtmlElement]:
        xpath = f"descendant-or-self::{self._translator.xpath(tree)}"
        if xpath not in self._matches_by_xpath:
            self._matches_by_xpath[xpath] = self._root.xpath(
                _SIBLING_COUNT.sub(r"count-siblings('\1', '\2')", xpath),
                extensions={(None, "count-siblings"): self._count_siblings},
            )
        return self._matches_by_xpath[xpath]

    def _count_siblings(self, context: Any, direction: str, tag: str) -> int:
        key = (element := context.context_node), direction, tag
        if key not in self._sibling_counts and (parent := element.getparent()) is not None:
            count = 0
            for sibling in parent.iterchildren("*", reversed=direction == "following"):
                self._sibling_counts[sibling, direction, tag] = count
                count += tag in ("*", sibling.tag)
        return self._sibling_counts.get(key, 0)


def _iter_related(element: HtmlElement, combinator: str) -> Iterator[HtmlElement]:
    if combinator == " ":
        return element.iterdescendants("*")
    if combinator == ">":
        return element.iterchildren("*")
    return islice(element.itersiblings("*"), 1 if combinator == "+" else None)
