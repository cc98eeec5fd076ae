"""Parses the textual form of a page selection, for the command line and for HTTP forms."""

import re

from foveate.core.attachments import MAX_SELECTED_PAGES

_PAGE_RANGE = re.compile(r" *([1-9][0-9]{0,5}) *(?:- *([1-9][0-9]{0,5}) *)?")


def parse_page_ranges(text: str) -> list[int]:
    """Return the page numbers that text such as "2,5-7" selects.

    Raises:
        ValueError: If `text` is malformed, or selects too many pages.
    """
    pages: list[int] = []
    for item in text.split(","):
        match = _PAGE_RANGE.fullmatch(item)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not numbers or len(pages) + len(numbers) > MAX_SELECTED_PAGES:
            raise ValueError(
                f"pages must be numbers and ascending ranges, counted from 1, such as 2,5-7, with "
                f"at most {MAX_SELECTED_PAGES:,} pages in total, got {text[:60]!r}."
            )
        pages += numbers
    return pages
