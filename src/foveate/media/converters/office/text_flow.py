"""Assembles the paragraphs, tables and anchored content of a word processor document."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from foveate.media.converters.office.markdown import (
    Cell,
    Span,
    Style,
    format_cells,
    format_spans,
    join_blocks,
)

_MAX_TABLE_DEPTH = 32
_EDGE_TOLERANCE = 60  # In twips. Cell edges that are closer than this belong to one column.


class TextFlow:
    """Receives content in document order, and formats it as Markdown blocks."""

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._spans: list[Span] = []
        self._anchored_blocks: list[str] = []
        self._open_anchors: dict[str, list[str]] = {}
        self._nested_tables: list[str] = []
        self._nested_table_count = 0
        self._table_depth = 0

    def capture_blocks(self, read: Callable[[], None]) -> str:
        """Return what `read` adds, instead of appending it to the current paragraph."""
        state = self._blocks, self._spans, self._anchored_blocks
        self._blocks, self._spans, self._anchored_blocks = [], [], []
        read()
        self.end_paragraph()
        text = join_blocks(self._blocks)
        self._blocks, self._spans, self._anchored_blocks = state
        return text

    def add_text(self, text: str, style: Style) -> None:
        """Append `text` to the current paragraph."""
        self._spans.append((text, style))
        for anchor in self._open_anchors.values():
            anchor.append(text)

    def add_anchored_block(self, text: str) -> None:
        """Add a text box, a chart or a comment after the current paragraph."""
        self._anchored_blocks.append(text)

    def end_paragraph(self, heading_level: int = 0, list_marker: str = "") -> None:
        """Format the current paragraph. An empty one is omitted unless it has a number."""
        heading_prefix = "#" * min(heading_level, 6) + " " * bool(heading_level)
        if heading_level:
            self._spans = [(text, style._replace(emphasis="")) for text, style in self._spans]
            list_marker = list_marker.strip()
        text = format_spans(self._spans).strip() if self._spans else ""
        if text or list_marker.strip(" -"):
            self._blocks.append(heading_prefix + join_blocks([list_marker, text], " "))
            for anchor in self._open_anchors.values():
                anchor.append(" ")
        self._blocks += self._anchored_blocks
        self._spans, self._anchored_blocks = [], []

    def start_anchor(self, name: str) -> None:
        """Start recording the text that a comment refers to."""
        self._open_anchors[name] = []

    def end_anchor(self, name: str) -> str:
        """Return the text since `start_anchor`, or else the text so far of the paragraph."""
        return "".join(self._open_anchors.pop(name, []) or [text for text, _ in self._spans])

    def add_table(self, read_rows: Callable[[], list[list[Cell]]]) -> None:
        """Add the table whose cells `read_rows` captures."""
        self.end_paragraph()
        self._table_depth += 1
        rows = read_rows()
        self._end_table(rows)

    def _end_table(self, rows: list[list[Cell]]) -> None:
        self._table_depth -= 1
        if len(rows) == 1 and len(rows[0]) == 1:
            self._blocks.append(rows[0][0].text)  # A table with one cell is only a border.
        else:
            self._blocks.append(format_cells([list(map(self._flatten_cell, row)) for row in rows]))
        if not self._table_depth:
            self._blocks += self._nested_tables
            self._nested_tables = []

    def _flatten_cell(self, cell: Cell) -> Cell:
        if "\n" not in cell.text:
            return cell
        blocks = cell.text.split("\n\n")
        for index, block in enumerate(blocks):
            # A pipe table cannot contain another, so a nested table follows the outermost one.
            if block.startswith("| ") and "\n| --- |" in block:
                self._nested_table_count += 1
                self._nested_tables.append(f"Nested table {self._nested_table_count}:\n\n{block}")
                blocks[index] = f"[nested table {self._nested_table_count}]"
        return cell._replace(text="\n".join(blocks))


@dataclass(slots=True)
class _OpenTable:
    outer_blocks: list[str]
    cell_texts: list[str] = field(default_factory=list)
    rows: list[list[tuple[Cell, int]]] = field(default_factory=list)


class FlatTextFlow(TextFlow):
    """A flow for RTF and DOC, where tables are implied by the depth of each paragraph."""

    def __init__(self) -> None:
        super().__init__()
        self._tables: list[_OpenTable] = []

    def end_paragraph_at(self, depth: int, heading_level: int = 0, list_marker: str = "") -> None:
        """End a paragraph that is inside `depth` tables."""
        while len(self._tables) > depth:
            self._close_table()
        while len(self._tables) < min(depth, _MAX_TABLE_DEPTH):
            self._tables.append(_OpenTable(self._blocks))
            self._blocks = []
            self._table_depth += 1
        self.end_paragraph(heading_level, list_marker)

    def end_cell(self) -> None:
        """End a cell of the innermost table."""
        for table in self._tables[-1:]:
            table.cell_texts.append(join_blocks(self._blocks))
            self._blocks = []

    def end_row(self, layout: Sequence[tuple[int, str]]) -> None:
        """End a row. `layout` has the right edge and the `Cell.merged_with` of each cell."""
        for table in self._tables[-1:]:
            row: list[tuple[Cell, int]] = []
            for text, entry in zip_longest(table.cell_texts, layout[: len(table.cell_texts)]):
                edge, merged_with = entry or ((row[-1][1] if row else 0) + 1000, "")
                row.append((Cell(text, merged_with), edge))
            table.rows += [row] if row else []
            table.cell_texts = []

    def finish_story(self) -> str:
        """Close the open paragraph and tables, and return the Markdown."""
        self.end_paragraph_at(0)
        return join_blocks(self._blocks)

    def _close_table(self) -> None:
        if any(self._blocks):
            self.end_cell()
        self.end_row(())
        table = self._tables.pop()
        edges = sorted({edge for row in table.rows for _, edge in row})
        grid = [a for a, b in pairwise(edges) if b - a > _EDGE_TOLERANCE]
        if len({len(row) for row in table.rows}) == 1:
            grid = []  # The rows differ only in their column widths.
        rows: list[list[Cell]] = []
        for row in table.rows:
            rows.append(cells := [])
            for cell, edge in row:
                cells.append(cell)
                cells += [Cell(merged_with="left")] * (bisect_left(grid, edge) + 1 - len(cells))
        self._blocks = table.outer_blocks
        self._end_table(rows)
