"""Renders a workbook as Markdown, with a table for each sheet."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

from foveate.media.converters.office.spreadsheets.number_formats import format_general
from foveate.media.converters.office.spreadsheets.workbook import (
    MAX_CHARACTERS,
    CellStyle,
    Rendered,
    Row,
    Sheet,
    Value,
    Workbook,
    check_size,
    format_address,
    format_column,
    get_plain_value,
)
from foveate.media.document_content import DocumentContent

_LEGEND = "Square brackets after a cell's displayed text contain its stored value or a remark."
_MAX_LABEL_LENGTH = 60
# A sheet is sent as a list of cells if its grid is this large and almost entirely empty.
_MIN_SPARSE_AREA = 10_000
_MAX_AREA_PER_CELL = 20


def render_workbook(workbook: Workbook) -> DocumentContent:
    """Return the text, files and unconverted content of `workbook`, consuming its rows."""
    sections, page_starts, length = [], [], 0
    for sheet in workbook.sheets:
        page_starts.append(length)
        lines = []
        for line in _render_table(sheet):
            lines.append(line)
            if (length := length + len(line)) > MAX_CHARACTERS:
                check_size(sheet, length, MAX_CHARACTERS, "characters")
        table = "\n".join(lines)
        merged = ", ".join(map(str, sheet.merged_ranges))
        blocks = [
            f"## Sheet: {' '.join(sheet.name.split())}{' (hidden)' * sheet.is_hidden}",
            _LEGEND if "] |" in table else "",
            table or ("" if sheet.notes else "(empty)"),
            merged and f"Merged ranges: {merged}",
            *sheet.notes,
        ]
        sections.append("\n\n".join([*filter(None, blocks), ""]))
        length = page_starts[-1] + len(sections[-1])
    if workbook.defined_names:
        sections.append("\n- ".join(["Defined names:", *workbook.defined_names]))
    text = "".join(sections).rstrip() + "\n"
    return DocumentContent(text, workbook.files, workbook.unconverted, page_starts[1:])


def render_cell(value: Value, style: CellStyle) -> str:
    """Return the text of a cell, before it is escaped for a table."""
    if type(value) is float:
        number_format = style.number_format
        if number_format.is_general:
            text = format_general(value)
        else:
            text = number_format.render_number(value)
    elif isinstance(value, str):
        text = style.number_format.render_text(value)
    else:
        text = value.text if isinstance(value, Rendered) else str(value).upper()
    return f"~~{text}~~" if style.is_struck and "~~" not in text else text


def _join_cells(cells: list[str]) -> str:
    # Escaping the joined row once is several times faster than escaping each cell.
    line = "\0".join(cells).replace("|", "\\|")
    if "\n" in line or "\r" in line:
        line = "<br>".join(line.splitlines())
    return "| " + line.replace("\0", " | ") + " |"


def _render_table(sheet: Sheet) -> Iterator[str]:
    used_columns, cell_count = set[int](), 0
    for row in sheet.rows.values():
        used_columns.update(row.columns)
        cell_count += len(row.columns)
    if not cell_count:
        return
    columns, numbers = sorted(used_columns), sorted(sheet.rows)
    if len(columns) * len(numbers) > max(_MIN_SPARSE_AREA, cell_count * _MAX_AREA_PER_CELL):
        yield from _render_cell_list(sheet, numbers)
        return
    header_number = _find_header_row(sheet, numbers)
    _fill_merged_cells(sheet, numbers, columns, cell_count)
    names = _render_row(sheet.rows[header_number]) if header_number else {}
    header = ["Row"]
    for column in columns:
        label = format_column(column) + " (hidden)" * (column in sheet.hidden_columns)
        header.append(f"{label}: {names[column]}" if column in names else label)
    yield _join_cells(header)
    yield "|" + " --- |" * len(header)
    for number in numbers:
        row = sheet.rows.pop(number)
        is_hidden = number in sheet.hidden_rows
        if number == header_number == 1 and not is_hidden:
            continue
        cells = [f"{number} (hidden)" if is_hidden else str(number)]
        if row.columns == columns:
            cells += map(render_cell, row.values, row.styles)
        else:
            texts = _render_row(row)
            cells += [texts.get(column, "") for column in columns]
        yield _join_cells(cells)


def _render_row(row: Row) -> dict[int, str]:
    return dict(zip(row.columns, map(render_cell, row.values, row.styles), strict=True))


def _render_cell_list(sheet: Sheet, numbers: list[int]) -> Iterator[str]:
    yield "| Cell | Value |\n| --- | --- |"
    for number in numbers:
        for column, text in _render_row(sheet.rows[number]).items():
            is_hidden = number in sheet.hidden_rows or column in sheet.hidden_columns
            yield _join_cells([format_address(number, column) + " (hidden)" * is_hidden, text])


def _find_header_row(sheet: Sheet, numbers: list[int]) -> int | None:
    """Return the first row that is about as wide as the table, if it consists of labels."""
    rows = [sheet.rows[number] for number in islice(numbers, 30)]
    width = max(len(row.columns) for row in rows)
    for number, row in zip(numbers[: len(rows) - 1], rows, strict=False):
        if len(row.columns) * 2 > width:
            values = list(map(get_plain_value, row.values))
            lengths = [len(value) for value in values if isinstance(value, str)]
            is_labels = len(lengths) == len(values) and max(lengths) <= 2 * _MAX_LABEL_LENGTH
            return number if is_labels else None
    return None


def _fill_merged_cells(sheet: Sheet, numbers: list[int], columns: list[int], budget: int) -> None:
    """Mark the cells that a merged range covers, so that they do not read as empty.

    A label is repeated, since its first cell may be on another page. A number is not, since it
    would be counted twice. The marks are limited by `budget`; every range is also listed.
    """
    budget += _MIN_SPARSE_AREA
    for top, left, bottom, right in sheet.merged_ranges:
        if not (cell := sheet.get_cell(top, left)):
            continue
        anchor = get_plain_value(cell[0])
        label = anchor if isinstance(anchor, str) and len(anchor) <= _MAX_LABEL_LENGTH else ""
        mark = f"[merged with {format_address(top, left)}]"
        covered_columns = columns[bisect_left(columns, left) : bisect_right(columns, right)]
        if top == bottom and len(sheet.rows[top].columns) == 1:
            continue  # A title is alone in its row, so no cell can be mistaken for a gap.
        for number in numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]:
            if (budget := budget - len(covered_columns)) < 0:
                return
            present = set(sheet.rows[number].columns)
            for column in covered_columns:
                if column not in present:
                    text = f"{label} {mark}".lstrip() if column == left else mark
                    sheet.set_cell(number, column, Rendered(text, None))
