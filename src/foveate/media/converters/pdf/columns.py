"""Finds text columns, which are read one after the other, unlike the columns of a table."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from foveate.media.converters.pdf.lines import (
    Fragment,
    Row,
    get_row_distance,
    group_rows,
    has_border_between,
    is_right_to_left,
)
from foveate.media.converters.pdf.words import Rectangle

_MAX_CANDIDATES = 8
_MIN_DRAWN_LINES = 6
_MIN_BLOCK_DISTANCE = 2.0
_CJK_START = "\u2e80"


def iter_regions(rows: list[Row], borders: Sequence[Rectangle]) -> Iterator[list[Row]]:
    """Split `rows` into regions of one text column each, and yield them in reading order."""
    if not (found := _find_gutter(rows, borders)):
        if rows:
            yield rows
        return
    start, end, gutter = found
    sides = _split_sides(rows[start:end], gutter)
    columns = map(group_rows, sides[::-1] if is_right_to_left(sides[0]) else sides)
    for region in (rows[:start], *columns, rows[end:]):
        yield from iter_regions(region, borders)


def _find_gutter(rows: list[Row], borders: Sequence[Rectangle]) -> tuple[int, int, float] | None:
    """Return the longest range of rows that is set in columns, and the x between two of them."""
    edges = Counter(int(fragment.left // 2) * 2 for row in rows for fragment in row)
    margin = min(edges, default=0)
    gutters = [edge - 1 for edge, count in edges.most_common() if count > 1 and edge > margin + 50]
    candidates = []
    for gutter in gutters[:_MAX_CANDIDATES]:
        is_crossed = [any(f.left < gutter < f.right for f in row) for row in rows]
        for crossed, group in itertools.groupby(range(len(rows)), is_crossed.__getitem__):
            if not crossed and len(indices := list(group)) > 1:
                start, end = _trim_range(rows, indices[0], indices[-1] + 1, gutter)
                candidates.append((start, end, gutter))
                candidates.append((*_find_drawn_range(rows, start, end, gutter), gutter))
    for start, end, gutter in sorted(
        set(candidates), key=lambda item: (item[0] - item[1], item[2], item[0])
    ):
        if _has_text_columns(rows[start:end], gutter, borders):
            return start, end, gutter
    return None


def _trim_range(rows: list[Row], start: int, end: int, gutter: float) -> tuple[int, int]:
    """Exclude the running headers, footers and tables at either end of `rows[start:end]`."""
    breaks = [
        index
        for index in range(start + 1, end)
        if get_row_distance(rows[index - 1], rows[index]) > _MIN_BLOCK_DISTANCE
    ]
    blocks = list(itertools.pairwise([start, *breaks, end]))
    for position in (0, -1):
        while len(blocks) > 1:
            block = rows[slice(*blocks[position])]
            sides = _split_sides(block, gutter)
            is_column_text = len(block) > 1 and max(map(_get_prose_fraction, sides)) > 0.6
            is_heading = position == 0 and not sides[1]
            if (is_column_text and not all(sides)) or is_heading:
                break
            if is_column_text and _count_side_changes(block, gutter) < 2:
                break
            if len(block) > 1 and min(map(_get_prose_fraction, sides)) > 0.6:
                break
            blocks.pop(position)
    return blocks[0][0], blocks[-1][1]


def _find_drawn_range(rows: list[Row], start: int, end: int, gutter: float) -> tuple[int, int]:
    """Return the rows of the longest uninterrupted run of text to the right of `gutter`."""
    drawn = sorted(
        (f.words[0].index, f.left < gutter, i) for i in range(start, end) for f in rows[i]
    )
    runs = [
        (is_left, [row_index for *_, row_index in group])
        for is_left, group in itertools.groupby(drawn, key=lambda item: item[1])
    ]
    pairs = [(left, right) for (is_left, left), (_, right) in itertools.pairwise(runs) if is_left]
    left, right = max(pairs, key=lambda pair: len(pair[1]), default=([start], [start]))
    # A wrapped table cell is also drawn without a break, but it is one of many.
    is_alone = len(right) >= _MIN_DRAWN_LINES and (
        sum(2 * len(other) > len(right) for _, other in pairs) == 1
    )
    return (min(right), max(*left, *right) + 1) if is_alone else (start, end)


def _split_sides(rows: list[Row], gutter: float) -> tuple[list[Fragment], list[Fragment]]:
    fragments = [fragment for row in rows for fragment in row]
    return [f for f in fragments if f.left < gutter], [f for f in fragments if f.left >= gutter]


def _count_side_changes(rows: list[Row], gutter: float) -> int:
    """Count how often the drawing order crosses `gutter`."""
    fragments = sorted((f for row in rows for f in row), key=lambda f: f.words[0].index)
    return sum((a.left < gutter) != (b.left < gutter) for a, b in itertools.pairwise(fragments))


def _is_prose(fragment: Fragment) -> bool:
    text = fragment.text
    has_words = text.count(" ") >= 2 or (len(text) >= 8 and text[len(text) // 2] >= _CJK_START)
    if not has_words or text.endswith(":") or fragment.base.is_field:
        return False
    return 2 * sum(map(str.isalpha, text)) > len(text)


def _get_prose_fraction(fragments: list[Fragment]) -> float:
    total = sum(len(fragment.text) for fragment in fragments)
    return sum(len(f.text) for f in fragments if _is_prose(f)) / (total or 1)


def _has_text_columns(rows: list[Row], gutter: float, borders: Sequence[Rectangle]) -> bool:
    left, right = sides = _split_sides(rows, gutter)
    if len(left) < 2 or len(right) < 2:
        return False
    shared_rows = [row for row in rows if row[0].left < gutter <= row[-1].left]
    line_count = min(len(group_rows(side)) for side in sides)
    prose_fraction = min(map(_get_prose_fraction, sides))
    side_changes = _count_side_changes(rows, gutter)
    # Nearly every program draws text column by column, and a table row by row.
    if side_changes <= min(3, line_count - 1):
        if line_count >= 5 and len(shared_rows) < 0.6 * line_count:
            return True
        # The rows of a table that is drawn by column all have several cells on one side.
        is_grid = all(sum(map(_is_prose, row)) < len(row) for row in rows)
        return prose_fraction > 0.45 and not is_grid
    # Lines that were drawn across the page are columns only if they are full lines of prose.
    if line_count < 3 or side_changes < 1.5 * line_count or prose_fraction < 0.9:
        return False
    has_header = len(rows[0]) > 1 and not any(map(_is_prose, rows[0]))
    is_wrapped = 3 * sum(f.text[0].islower() for f in left) > len(left)
    if not is_wrapped and (has_header or get_row_distance(rows[-2], rows[-1]) > 1.7):
        return False
    left_edge, right_edge = min(f.left for f in left), max(f.right for f in left)
    if has_border_between(borders, right_edge, gutter + 3, left[0].base.baseline) and (
        has_border_between(borders, left_edge - 20, left_edge, left[0].base.baseline)
    ):
        return False
    widths = [statistics.median(f.right - f.left for f in side) for side in sides]
    column_width = min(f.left for f in right) - left_edge
    return min(widths) > max(0.5 * column_width, 0.7 * max(widths))
