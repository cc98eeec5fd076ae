"""Arranges the shapes of a slide in reading order."""

from collections.abc import Sequence
from typing import NamedTuple

from foveate.media.converters.office.markdown import format_table, join_blocks


class Box(NamedTuple):
    """The bounds of a shape, in any unit."""

    left: float
    top: float
    width: float
    height: float


class Shape(NamedTuple):
    """A converted shape. `is_text` is False for tables, charts, images and groups."""

    text: str
    box: Box | None
    is_title: bool = False
    is_text: bool = False


def format_slide(number: int, is_hidden: bool, blocks: Sequence[str]) -> str:
    """Return the page of one slide."""
    return join_blocks([f"## Slide {number}{' (hidden)' * is_hidden}", *blocks])


def arrange_shapes(shapes: Sequence[Shape]) -> list[str]:
    """Return the title, then the shapes by row and column, then those without a position.

    Text boxes that form a grid become a table. Either linear order would separate values from
    their labels, since a label can be above its value or beside it.
    """
    rows: list[list[tuple[Box, Shape]]] = []
    for box, shape in sorted(((s.box, s) for s in shapes if s.box), key=lambda item: item[0].top):
        first = rows[-1][0][0] if rows else None
        if first and box.top - first.top <= min(first.height, box.height) / 2:
            rows[-1].append((box, shape))
        else:
            rows.append([(box, shape)])
    grids: list[list[list[tuple[Box, Shape]]]] = []
    for row in rows:
        row.sort(key=lambda item: item[0].left)
        if grids and _are_aligned(grids[-1][-1], row):
            grids[-1].append(row)
        else:
            grids.append([row])
    blocks = [shape.text for shape in shapes if shape.is_title]
    for grid in grids:
        texts = [[shape.text for _, shape in row] for row in grid]
        blocks += [format_table(texts)] if len(grid) > 1 and any(map(any, texts)) else texts[0]
    return blocks + [shape.text for shape in shapes if not shape.box and not shape.is_title]


def _are_aligned(upper: list[tuple[Box, Shape]], lower: list[tuple[Box, Shape]]) -> bool:
    return len(upper) == len(lower) > 1 and all(
        above.is_text and below.is_text and a.left < b.left + b.width and b.left < a.left + a.width
        for (a, above), (b, below) in zip(upper, lower, strict=True)
    )
