"""Formats data tables with their spans resolved, and flattens tables that only arrange a page."""

import re
from collections.abc import Callable, Sequence
from itertools import islice

from lxml import etree
from lxml.html import HtmlElement

from foveate.media.converters.office.markdown import Cell, format_cells, join_blocks
from foveate.media.limits import MAX_TABLE_CELLS, check_limit

_MAX_COLUMN_SPAN = 1000
# Financial statements align digits by giving these parts of an amount their own cells.
_AMOUNT_PREFIX = re.compile(r"[A-Z]{0,2}[$£¥\u20a0-\u20bf]\s*\(?|\(")
_AMOUNT_SUFFIX = re.compile(r"\)\s*%?|%\s*\)?")
_HAS_LAYOUT_CONTENT = etree.XPath("boolean(.//table//tr[2] or .//h1 or .//h2)")

_Converter = Callable[[Sequence[HtmlElement]], list[str]]


def insert_implied_rows(root: HtmlElement) -> None:
    """Wrap each sequence of cells that has no `tr` in one, as a browser does."""
    row = None
    for cell in list(root.iter("td", "th")):
        if next(cell.iterancestors()).tag not in ("table", "thead", "tbody", "tfoot"):
            continue
        if row is None or cell.getprevious() is not row:
            cell.addprevious(row := cell.makeelement("tr", {}))
        row.append(cell)


def is_data_table(table: HtmlElement) -> bool:
    """A table is for layout only if no two cells share a row, or it arranges other tables."""
    rows = [_list_cells(row) for row in _list_rows(table)]
    if max(map(len, rows), default=0) < 2:
        return False
    if any(cell.tag == "th" for row in rows for cell in row):
        return True
    layout_widths, data_widths = set[int](), set[int]()
    for row in rows:
        if any(len(cell) and _HAS_LAYOUT_CONTENT(cell) for cell in row):
            layout_widths.add(len(row))
        elif sum(bool(cell.text_content().strip()) for cell in row) > 1:
            data_widths.add(len(row))
    # A row that has the columns of a plain row is data, even if a cell contains a table.
    return layout_widths <= data_widths


def unwrap_table(table: HtmlElement) -> None:
    for row in _list_rows(table):
        for element in (*_list_cells(row), row):
            element.tag = "div"
    for element in (*table.xpath("thead | tbody | tfoot | caption"), table):
        element.tag = "div"


def format_data_table(table: HtmlElement, convert_elements: _Converter) -> str:
    rows = [_list_cells(row) for row in _list_rows(table)]
    elements = [element for row in rows for element in row]
    spans = [(_get_span(e, "colspan"), _get_span(e, "rowspan")) for e in elements]
    contents = zip(map(_remove_blank_lines, convert_elements(elements)), spans, strict=True)
    grid: list[dict[int, Cell]] = [{} for _ in rows]
    cell_count = 0
    for row_index, row in enumerate(rows):
        column_index = 0
        for text, (column_span, row_span) in islice(contents, len(row)):
            while column_index in grid[row_index]:
                column_index += 1
            column_span = min(column_span or 1, _MAX_COLUMN_SPAN)
            cell_count += column_span * min(row_span or len(rows), len(rows) - row_index)
            if cell_count > MAX_TABLE_CELLS:
                check_limit("table_cells", cell_count, MAX_TABLE_CELLS, "table cells or more")
            # An empty cell's first row or column may be removed, so nothing refers to it.
            for cells in grid[row_index + 1 : row_index + (row_span or len(rows))]:
                cells[column_index] = Cell(merged_with="above" if text else "")
            if column_span > 1:
                continuation = Cell(merged_with="left" if text else "")
                for cells in grid[row_index : row_index + (row_span or len(rows))]:
                    for offset in range(1, column_span):
                        cells[column_index + offset] = continuation
            grid[row_index][column_index] = Cell(text)
            column_index += column_span
    # Columns and rows in which no text starts are only spacing.
    columns = sorted({index for cells in grid for index, cell in cells.items() if cell.text})
    filled_rows = (cells for cells in grid if any(cell.text for cell in cells.values()))
    filled_grid = [[cells.get(index, Cell()) for index in columns] for cells in filled_rows]
    _join_amount_columns(filled_grid)
    markdown = format_cells(filled_grid)
    # A browser displays a caption, and any content outside the cells, above the table.
    for element in elements:
        element.drop_tree()
    unwrap_table(table)
    return join_blocks([*convert_elements([table]), markdown])


def _join_amount_columns(rows: list[list[Cell]]) -> None:
    """Join adjacent columns whose only filled pairs are parts of one amount, as in "(5" and ")"."""
    for index in reversed(range(len(rows[0]) - 1 if rows else 0)):
        while index + 1 < len(rows[0]):
            pairs = [(row[index].text, row[index + 1].text) for row in rows]
            filled_pairs = list(filter(all, pairs))
            if not filled_pairs or not all(_is_split_amount(*pair) for pair in filled_pairs):
                break
            for row, (left, right) in zip(rows, pairs, strict=True):
                row[index : index + 2] = [
                    Cell(_concatenate_parts(left, right)) if right else row[index]
                ]


def _concatenate_parts(left: str, right: str) -> str:
    """Remove the bold markers of a total, which would otherwise be inside the amount."""
    return left.replace("**", "") + right.replace("**", "") if left else right


def _is_split_amount(left: str, right: str) -> bool:
    left, right = left.strip("*"), right.strip("*")
    if _AMOUNT_PREFIX.fullmatch(left):
        return not right[:1].isalpha()
    return bool(_AMOUNT_SUFFIX.fullmatch(right)) and not left[-1:].isalpha()


def _remove_blank_lines(text: str) -> str:
    return "\n".join(filter(None, map(str.strip, text.splitlines())))


def _list_rows(table: HtmlElement) -> list[HtmlElement]:
    rows = [row for row in table.iter("tr") if next(row.iterancestors("table")) is table]
    order = {"thead": 0, "tfoot": 2}
    return sorted(rows, key=lambda row: order.get(str(next(row.iterancestors()).tag), 1))


def _list_cells(row: HtmlElement) -> list[HtmlElement]:
    return [cell for cell in row.iter("td", "th") if next(cell.iterancestors("tr")) is row]


def _get_span(element: HtmlElement, name: str) -> int:
    value = element.get(name, "").strip()
    return int(value[:6]) if value.isdecimal() else 1
