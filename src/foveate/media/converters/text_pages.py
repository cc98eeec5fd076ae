"""Splits text into pages. A page that starts inside a table repeats the table's header."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from foveate.core.renditions import RenderConstraints
from foveate.media.rendition_builder import REQUEST_FRACTION

MAX_PAGE_BYTES = 20_000

# In order of preference. A guardrail would not match a key or an address that spans two pages.
_SEPARATORS = (b"\n-----BEGIN", b"\n", b"\r", b",", b" ")
_TABLE_HEADER = re.compile(rb"^\|.*\n\|(?: *:?-+:? *\|)+[ \t]*\r?\n", re.M)
_TABLE_END = re.compile(rb"\n(?!\|)")
_LINE = re.compile(rb'(?:"[^"]*"|[^\r\n])*+(?:\r?\n|\r)')
_MAX_TITLE_LINES = 10


def get_page_bytes(constraints: RenderConstraints) -> int:
    """Return the size of a page, which is below `MAX_PAGE_BYTES` only for a very small request."""
    limits = (
        int(constraints.profile.max_request_bytes * REQUEST_FRACTION) // 4 * 3,
        constraints.max_part_bytes or MAX_PAGE_BYTES,
        MAX_PAGE_BYTES if constraints.max_tokens is None else (constraints.max_tokens - 1) * 4,
    )
    return max(8, min(MAX_PAGE_BYTES, *limits))


def split_pages(
    text: str, page_bytes: int, page_starts: Sequence[int] = (), *, is_delimited: bool = False
) -> list[bytes]:
    """Return the UTF-8 pages of `text`, each of at most `page_bytes`.

    Args:
        text: Markdown, plain text or, with `is_delimited`, CSV or TSV.
        page_bytes: The size limit of a page, including a repeated header.
        page_starts: The indexes in `text` at which a page must start.
        is_delimited: Whether the whole text is one table.
    """
    sections = (text[start:end] for start, end in pairwise([0, *page_starts, len(text)]))
    return [
        page
        for section in sections
        for page in _split_section(section.encode(errors="replace"), page_bytes, is_delimited)
    ]


def _split_section(data: bytes, page_bytes: int, is_delimited: bool) -> Iterator[bytes]:
    tables = []
    if len(data) > page_bytes:
        tables = _find_delimited_table(data) if is_delimited else _find_markdown_tables(data)
    start, header = 0, b""
    while len(data) - start > page_bytes - len(header):
        end = _find_break(data, start, start + page_bytes - len(header), is_delimited)
        yield header + data[start:end]
        start, header = end, b""
        if index := bisect_right(tables, start, key=lambda table: table[0]):
            _, table_end, table_header = tables[index - 1]
            if start < table_end and len(table_header) <= page_bytes // 2:
                header = table_header
    yield header + data[start:]


def _find_break(data: bytes, start: int, limit: int, is_delimited: bool) -> int:
    earliest = limit - (limit - start) // 2
    if is_delimited:
        # A line break is inside a quoted field if an odd number of quotes precede it.
        end = limit
        while (end := data.rfind(b"\n", earliest, end)) > 0:
            if data.count(b'"', start, end) % 2 == 0:
                return end + 1
    breaks = (data.rfind(separator, earliest, limit) + 1 for separator in _SEPARATORS)
    end = next(filter(None, breaks), limit)
    while data[end] & 0xC0 == 0x80:  # Do not split a UTF-8 sequence.
        end -= 1
    return end


def _find_markdown_tables(data: bytes) -> list[tuple[int, int, bytes]]:
    """Return the start and end of each table's rows, and its header."""
    tables, position = [], 0
    while header := _TABLE_HEADER.search(data, position):
        end = _TABLE_END.search(data, header.end() - 1)
        position = end.end() if end else len(data)
        tables.append((header.end(), position, header[0]))
    return tables


def _find_delimited_table(data: bytes) -> list[tuple[int, int, bytes]]:
    """The header is the first line that is about as full as the rows. A title may precede it."""
    lines = [match[0] for match in _LINE.finditer(data, 0, MAX_PAGE_BYTES)][:_MAX_TITLE_LINES]
    if not lines:
        return []
    delimiter = max((b",", b";", b"\t", b"|"), key=b"".join(lines[1:]).count)
    fields = (re.sub(rb'"[^"]+"', b"x", line).strip().split(delimiter) for line in lines)
    field_counts = [sum(map(bool, line_fields)) for line_fields in fields]
    index = next((i for i, count in enumerate(field_counts) if 2 * count > max(field_counts)), 0)
    return [(sum(map(len, lines[: index + 1])), len(data), lines[index])]
