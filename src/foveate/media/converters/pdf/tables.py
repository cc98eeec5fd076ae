"""Finds tables by the alignment of their cells, and formats a region's rows as text."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from foveate.media.converters.pdf.lines import (
    Fragment,
    Row,
    get_row_distance,
    has_border_between,
    is_right_to_left,
)
from foveate.media.converters.pdf.words import Rectangle

_MAX_ROW_DISTANCE = 4.5
_MAX_SINGLE_CELL_ROWS = 6
_MAX_SPANNING_FRACTION = 0.3
_MAX_ATTEMPTS = 4

_Interval = tuple[float, float]


def iter_lines(
    rows: list[Row], vertical: Sequence[Rectangle], horizontal: Sequence[Rectangle]
) -> Iterator[str]:
    """Yield the lines of `rows`, given the page's `vertical` and `horizontal` borders.

    Tables are Markdown pipe tables between blank lines.
    """
    start = 0
    while start < len(rows):
        # Rows that follow a table can fail to align with it, so shorter ranges are tried too.
        for end in _list_table_ends(rows, start):
            if table := _build_cells(rows[start:end]):
                table = _join_wrapped_rows(table, rows[start:end], vertical, horizontal)
                lines = [f"| {' | '.join(cells)} |" for cells in table]
                yield from ("", lines[0], "|" + " --- |" * len(table[0]), *lines[1:], "")
                break
        else:
            yield from map(_format_row, rows[start:end])
        start = end


def _format_row(row: Row) -> str:
    row = row[::-1] if len(row) > 1 and is_right_to_left(row) else row
    text = row[0].text
    for fragment in row[1:]:
        is_value = text.endswith(":") or (
            len(row) == 2 and all(word.is_field for word in fragment.words)
        )
        text += (" " if is_value else "  ") + fragment.text
    return text


def _count_overlaps(fragment: Fragment, row: Row) -> int:
    return sum(other.left < fragment.right and fragment.left < other.right for other in row)


def _list_table_ends(rows: list[Row], start: int) -> list[int]:
    """Return the possible ends of a table at `start`, longest first."""
    end = _find_table_end(rows, start)
    interruptions = [
        index
        for index in range(start + 1, end)
        if len(rows[index - 1]) > 1
        and (len(rows[index]) == 1 or get_row_distance(rows[index - 1], rows[index]) > 2)
    ]
    return [end, *reversed(interruptions[:_MAX_ATTEMPTS])]


def _find_table_end(rows: list[Row], start: int) -> int:
    """Return the index after the last row of the table at `start`, or else `start + 1`."""
    end, widest = start + 1, rows[start]
    if len(widest) < 2:
        return end
    for index in range(start + 1, len(rows)):
        row, distance = rows[index], get_row_distance(rows[index - 1], rows[index])
        if distance > _MAX_ROW_DISTANCE or index - end > _MAX_SINGLE_CELL_ROWS:
            break
        if index == start + 1 and distance > 2.4 and not 1 < len(row) <= len(widest):
            break  # A running header, not a header row.
        if len(row) > 1:
            if index - end > 1 and end - start > 1:
                cells = [f for earlier in rows[start:end] if len(earlier) > 1 for f in earlier[1:]]
                if not all(_count_overlaps(fragment, cells) for fragment in row[1:]):
                    break
            # After a blank line, a row that does not fit the columns starts another table.
            is_misaligned = any(_count_overlaps(f, widest) > 1 for f in row) or any(
                _count_overlaps(f, row) > 1 for f in widest
            )
            is_header = len(row) > len(widest) or row[0].left < widest[1].left - 1 < row[1].left
            if distance > 2.4 and is_misaligned and is_header:
                break
            end, widest = index + 1, max(row, widest, key=len)
        elif _count_overlaps(row[0], widest) > 1:
            # A section title may span columns, but a paragraph ends the table.
            following = rows[index + 1] if index + 1 < len(rows) else []
            if len(following) < 2 or any(_count_overlaps(f, widest) != 1 for f in following):
                break
        elif index == end and distance < 2 and row[0].left > widest[0].right:
            end = index + 1  # A wrapped cell, or a total without a label.
    return end


def _find_columns(rows: list[Row]) -> list[_Interval]:
    """Return the x range of each column, or an empty list if the cells are not aligned."""
    gaps = sorted((a.right, b.left) for row in rows for a, b in itertools.pairwise(row))
    gaps = [gap for gap in gaps if gap[0] < gap[1]]
    earliest_ends = [*itertools.accumulate((end for _, end in reversed(gaps)), min)][::-1]
    earliest_ends.append(math.inf)
    fragments = [fragment for row in rows for fragment in row]
    # A cell that covers a whole gap of another row spans columns, so it does not define one.
    intervals = sorted(
        (fragment.left, fragment.right)
        for fragment in fragments
        if earliest_ends[bisect.bisect(gaps, (fragment.left, math.inf))] >= fragment.right
    )
    if len(intervals) < (1 - _MAX_SPANNING_FRACTION) * len(fragments):
        return []
    columns = intervals[:1]
    for left, right in intervals[1:]:
        if left < columns[-1][1]:
            columns[-1] = (columns[-1][0], max(right, columns[-1][1]))
        else:
            columns.append((left, right))
    return columns


def _build_cells(rows: list[Row]) -> list[list[str]]:
    """Return the text of each cell, or an empty list if `rows` read better as plain lines."""
    split_rows = [row for row in rows if len(row) > 1]
    if len(split_rows) < 2 or len(columns := _find_columns(rows)) < 2:
        return []
    has_fields = [any(word.is_field for f in row for word in f.words) for row in rows]
    # A form is a table only if it has a header row. Otherwise each value follows its label.
    if any(has_fields) and (has_fields[0] or len(columns) == 2):
        return []
    if all(_is_labelled_values(row) for row in split_rows):
        return []
    ends = [right for _, right in columns[:-1]]
    table = [[""] * len(columns) for _ in rows]
    for cells, row in zip(table, rows, strict=True):
        for fragment in row:
            index = bisect.bisect(ends, fragment.left)
            # Overflowing text must not push the next cell of its row into the same column.
            while (
                cells[index] and index + 1 < len(cells) and columns[index + 1][0] < fragment.right
            ):
                index += 1
            cells[index] = f"{cells[index]}  {fragment.text}".strip()
    _join_offset_headers(table, columns)
    return [[cell.replace("|", "\\|") for cell in cells] for cells in table]


def _is_labelled_values(row: Row) -> bool:
    return len(row) % 2 == 0 and all(fragment.text.endswith(":") for fragment in row[::2])


def _join_offset_headers(table: list[list[str]], columns: list[_Interval]) -> None:
    """Move each header that has no values to the nearby values that have no header.

    A left-aligned header does not overlap right-aligned numbers, and a centred header can lie
    between the columns that it spans.
    """
    header, body = table[0], table[1:]
    unused = [i for i, text in enumerate(header) if text and not any(cells[i] for cells in body)]
    unnamed = [i for i, text in enumerate(header) if not text]
    if unnamed[:1] == [0] and len(unnamed) != len(unused):
        del unnamed[0]  # Row labels often have no header.
    if not unused:
        return
    if len(unnamed) == len(unused):
        pairs = [(a, b) for a, b in zip(unnamed, unused, strict=True) if abs(a - b) == 1]
    elif len(unnamed) >= 2 * len(unused):
        pairs = [
            (i, min(unused, key=lambda j: abs(sum(columns[i]) - sum(columns[j])))) for i in unnamed
        ]
    else:
        pairs = [(index, index - 1) for index in unnamed if index - 1 in unused]
    for target, source in pairs:
        header[target] = header[source]
    for source in sorted({source for _, source in pairs}, reverse=True):
        for cells in table:
            del cells[source]


def _join_wrapped_rows(
    table: list[list[str]],
    rows: list[Row],
    vertical: Sequence[Rectangle],
    horizontal: Sequence[Rectangle],
) -> list[list[str]]:
    """Join the lines between two horizontal borders of a grid into one row."""
    first, second = rows[0][:2]
    levels = [y for left, y, right, _ in horizontal if left <= second.left + 1 <= right]
    groups = [[0]]
    for index, (upper, lower) in enumerate(itertools.pairwise(rows), 1):
        if any(lower[0].base.baseline < y < upper[0].base.baseline for y in levels):
            groups.append([])
        groups[-1].append(index)
    is_grid = has_border_between(vertical, first.right, second.left, first.base.baseline)
    if len(groups) < 3 or not is_grid:
        return table
    joined = []
    for group in groups:
        cells = [
            [text for text in column if text]
            for column in zip(*(table[i] for i in group), strict=True)
        ]
        # Several records share a box if every line is full, or if one column has several numbers.
        has_records = all(len(column) in (0, len(group)) for column in cells) or any(
            sum(not any(map(str.isalpha, text)) for text in column) > 1 for column in cells
        )
        joined += [table[i] for i in group] if has_records else [list(map(" ".join, cells))]
    return joined
