"""Reads each file format into grids, and the grids into typed tables."""

import csv
import io
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice, pairwise
from typing import Any

import msgspec

from foveate.core.attachments import MediaRef
from foveate.core.errors import InvalidMediaError
from foveate.media import limits
from foveate.media.converters.office.spreadsheets import read_workbook
from foveate.media.converters.office.spreadsheets.number_formats import (
    format_general,
    format_temporal,
)
from foveate.media.converters.office.spreadsheets.workbook import (
    MAX_ROW,
    CellStyle,
    Rendered,
    Sheet,
    Value,
    get_plain_value,
)
from foveate.media.document_types import DELIMITED_TYPES, PARQUET
from foveate.media.tables import JSON_LINES_TYPES, parquet
from foveate.media.tables.columns import build_table
from foveate.media.tables.grid import Cell, Grid
from foveate.media.tables.literals import parse_number
from foveate.media.tables.storage import Table
from foveate.media.text_encoding import decode_text

MAX_CELLS = 20_000_000
"""The limit on rows times columns, since empty cells are stored too."""

# In order of preference, since a comma also occurs inside numbers and text.
_DELIMITERS = "\t;|,"
_SAMPLE_LINE_COUNT = 200
_ESCAPED_TEXT = re.compile(r'^="(.*)"$')
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")


def read_tables(data: bytes, ref: MediaRef) -> list[Table]:
    """Return the tables of a file.

    Raises:
        InvalidMediaError: If the file has no rows, or most of its JSON lines are invalid.
    """
    if ref.media_type == PARQUET:
        return [parquet.read_table(data)]
    if ref.media_type in (*DELIMITED_TYPES, *JSON_LINES_TYPES):
        grid = Grid("data")
        text, encoding, is_guessed = decode_text(data, ref.encoding)
        if is_guessed:
            grid.warnings.append(f"The encoding was guessed as {encoding}; encoding= overrides it.")
        text = text.rstrip("\x1a\0")
        if "\ufffd" in text:
            grid.warnings.append(f"Bytes that are invalid in {encoding} were replaced by U+FFFD.")
        (_read_delimited if ref.media_type in DELIMITED_TYPES else _read_json_lines)(text, grid)
        grids = iter([grid])
    else:
        grids = map(_read_sheet, read_workbook(data, ref.media_type).sheets)
    if tables := [build_table(grid) for grid in grids if grid.rows]:
        return tables
    raise InvalidMediaError("The file has no rows to query.", reason="empty")


def _check_area(row_count: int, column_count: int) -> None:
    limits.check_limit("table_cells", row_count * column_count, MAX_CELLS, "table cells")


def _read_delimited(text: str, grid: Grid) -> None:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None)
    if declaration := re.match(r'"?sep=(.)"?\s', text):
        grid.delimiter = declaration[1]
        lines.readline()
    else:
        grid.delimiter = _detect_delimiter(
            list(islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT))
        )
        lines.seek(0)
    reader = csv.reader(lines, delimiter=grid.delimiter, skipinitialspace=True)
    first_number = number = 2 if declaration else 1
    has_escaped_text, merged_numbers, width = '="' in text, [], 0
    for fields in reader:
        if has_escaped_text:  # Exports write ="007" so that Excel retains the zeros.
            fields = [_ESCAPED_TEXT.sub(r"\1", field) for field in fields]
        if any(row := tuple(map(str.strip, fields))):
            grid.rows.append(row)
            grid.line_numbers.append(number)
            width = max(width, len(row))
        else:
            grid.blank_numbers.append(number)
        next_number = reader.line_num + first_number
        line_count = next_number - number
        if line_count > 1 and "".join(row).count(grid.delimiter) >= max(1, width - 1) * (
            line_count - 1
        ):
            merged_numbers.append(number)
        number = next_number
    _check_area(len(grid.rows), width)
    grid.add_warning(
        "A quoted field may contain other rows, if its quote is unclosed", merged_numbers
    )


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of fields."""

    def compute_score(delimiter: str) -> int:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        widths = [len(row) for row in rows]
        counts = Counter(width for width in widths if width > 1)
        return counts.total() + max(counts.values()) if counts.total() * 4 > len(widths) else 0

    delimiter = max(_DELIMITERS, key=compute_score)
    # The commas in a single column of numbers are not delimiters.
    is_single_column = lines and delimiter == "," and "," not in lines[0]
    if is_single_column and all(parse_number(line.strip()) for line in lines[1:]):
        return _DELIMITERS[0]
    return delimiter


def _read_json_lines(text: str, grid: Grid) -> None:
    decode = json.JSONDecoder(parse_float=Decimal, parse_constant=str).decode
    indexes: dict[str, int] = {}
    invalid_numbers = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not (line := line.strip().removesuffix(",")):
            continue
        try:
            record = decode(line)
        except ValueError:
            invalid_numbers.append(number)
            continue
        cells = dict(_flatten_record(record if isinstance(record, dict) else {"value": record}, ""))
        for name in cells:
            indexes.setdefault(name, len(indexes))
        _check_area(len(grid.rows), len(indexes))
        grid.rows.append([cells.get(name, "") for name in indexes])
        grid.line_numbers.append(number)
    if invalid_numbers and len(invalid_numbers) > len(grid.rows):
        message = (
            f"Line {invalid_numbers[0]} is not valid JSON. Write one JSON object on each line."
        )
        raise InvalidMediaError(message, reason="corrupt")
    grid.header = list(indexes) or ["value"]
    grid.add_warning("Skipped invalid JSON", invalid_numbers)


def _flatten_record(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Cell]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        elif isinstance(value, bool | list):
            yield prefix + key, _JSON_ENCODER.encode(value).decode()
        elif isinstance(value, str | None):
            yield prefix + key, (value or "").strip().encode(errors="replace").decode()
        else:
            yield prefix + key, Decimal(value)


def _read_sheet(sheet: Sheet) -> Grid:
    grid = Grid(sheet.name, line_noun="row", line_numbers=sorted(sheet.rows))
    columns = sorted({column for row in sheet.rows.values() for column in row.columns})
    _check_area(len(sheet.rows), len(columns))
    rows: dict[int, dict[int, Cell]] = {}
    numbers_without_value, struck_numbers = [], []
    for number in grid.line_numbers:
        row = sheet.rows.pop(number)
        rows[number] = dict(
            zip(row.columns, map(_convert_cell, row.values, row.styles), strict=True)
        )
        if any(isinstance(value, Rendered) and value.value is None for value in row.values):
            numbers_without_value.append(number)
        if any(style.is_struck for style in row.styles):
            struck_numbers.append(number)
    for top, left, bottom, _ in sheet.merged_ranges:
        # A merged label applies to each of its rows. A merged number must be counted once.
        if isinstance(label := rows.get(top, {}).get(left), str):
            start, end = (bisect_right(grid.line_numbers, number) for number in (top, bottom))
            for number in grid.line_numbers[start:end]:
                rows[number].setdefault(left, label)
    numbers, grid.line_numbers = grid.line_numbers, []
    for number in numbers:
        cells = rows.pop(number)
        if any(cell != "" for cell in cells.values()):
            grid.rows.append([cells.get(column, "") for column in columns])
            grid.line_numbers.append(number)
    gaps = (range(a + 1, b) for a, b in pairwise(numbers))
    grid.blank_numbers = list(islice(chain.from_iterable(gaps), MAX_ROW))
    if sheet.is_hidden:
        grid.warnings.append("The sheet is hidden.")
    message = "Errors and formulas without a saved result are NULL, so sums omit them"
    grid.add_warning(message, numbers_without_value)
    grid.add_warning(
        "Hidden or filtered rows are included", sorted(sheet.hidden_rows & set(numbers))
    )
    grid.add_warning("Cells with strikethrough are included", struck_numbers)
    return grid


def _convert_cell(cell: Value, style: CellStyle) -> Cell:
    value, number_format = get_plain_value(cell), style.number_format
    if isinstance(value, float):
        if number_format.is_identifier and value.is_integer():
            return number_format.render_number(value)
        if (
            number_format.is_temporal
            and (temporal := number_format.convert_serial(value)) is not None
        ):
            return format_temporal(temporal)
        # A formula's result can have floating-point error within its 15 digits.
        rounded = round(value, 6)
        is_error = abs(rounded - value) < min(1e-10, abs(value) * 1e-9)
        return Decimal(format_general(rounded if is_error else value))
    if isinstance(value, str | bool | None):
        return "" if value is None else str(value).strip()
    return format_temporal(value)
