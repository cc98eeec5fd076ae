"""Chooses the SQL type of each column of a grid, and converts its cells."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import time
from decimal import Decimal
from typing import TypeVar

from arro3 import core as arrow

from foveate.media.tables import layout
from foveate.media.tables.grid import Cell, Grid
from foveate.media.tables.literals import (
    NULL_TEXTS,
    PLAIN_NUMBER,
    Number,
    is_identifier,
    parse_date,
    parse_number,
)
from foveate.media.tables.queries import quote_name
from foveate.media.tables.storage import TEXT, Column, Table, encode_column

_Parsed = TypeVar("_Parsed")

_SAMPLE_SIZE = 300
_MAX_SCALE = 18
# DECIMAL has 38 digits. The rest are for the growth of a sum.
_MAX_DIGITS = 31
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9, "-")


@dataclass(slots=True)
class _NumericColumn:
    """The numeric cells of a column, with the evidence for its decimal separator."""

    plain_values: dict[Cell, Decimal]
    numbers: dict[Cell, Number]
    point_count: int
    comma_count: int
    has_decimal_comma: bool = False

    def resolve_values(self, default_comma: bool) -> dict[Cell, Decimal]:
        """Return each cell's value. `default_comma` applies if no cell shows the separator."""
        is_tie = self.comma_count == self.point_count
        self.has_decimal_comma = default_comma if is_tie else self.comma_count > self.point_count
        values = self.plain_values
        for cell, (first, second, _) in self.numbers.items():
            if first is None or (self.has_decimal_comma and second is not None):
                first = second
            if first is not None:
                values[cell] = first
        return values


def build_table(grid: Grid) -> Table:
    """Return the typed records of `grid`."""
    names = grid.header
    if names is None:
        names = layout.extract_header(grid)
        layout.remove_malformed_rows(grid, len(names))
    width = max([len(names), *map(len, grid.rows)])
    names = names + [""] * (width - len(names))
    grid.rows = [
        row if len(row) == width else [*row, *[""] * (width - len(row))] for row in grid.rows
    ]

    numeric_columns = {}
    for index in range(width):
        if numeric_column := _parse_numeric_column(grid.get_column(index)):
            numeric_columns[index] = numeric_column
    balance = sum(c.comma_count - c.point_count for c in numeric_columns.values())
    default_comma = balance > 0 if balance else grid.delimiter == ";"
    values = {i: column.resolve_values(default_comma) for i, column in numeric_columns.items()}
    if grid.header is None:
        layout.remove_summary_rows(grid, values)

    columns = []
    for index, name in enumerate(names):
        cells = grid.get_column(index)
        if not name and cells.count("") == len(cells) and len(names) > 1 and cells:
            continue
        builder = _ColumnBuilder(grid, name or f"column_{index + 1}", cells)
        if index in numeric_columns:
            columns += builder.build_numbers(numeric_columns[index], values[index])
        else:
            columns += builder.build_dates() or builder.build_booleans() or builder.build_texts()
    return Table(grid.name, len(grid.rows), columns, grid.warnings)


def _select_nulls(cells: Iterable[Cell]) -> set[Cell]:
    # An accounting format displays zero as a currency symbol and a dash.
    return {
        cell
        for cell in cells
        if isinstance(cell, str) and len(cell) < 20 and cell.lower().strip("$€£¥ ") in NULL_TEXTS
    }


def _parse_cells(
    cells: Sequence[Cell], parse: Callable[[Cell], _Parsed | None]
) -> dict[Cell, _Parsed]:
    """Parse each distinct cell, or return nothing if fewer than half of the cells are valid."""
    counts = Counter(cells)
    for cell in _select_nulls(counts):
        del counts[cell]
    distinct = list(counts)
    # A sample rules out most text columns cheaply.
    sample = distinct[:: len(distinct) // _SAMPLE_SIZE + 1]
    if len(sample) < len(distinct) and sum(parse(cell) is not None for cell in sample) * 10 < len(
        sample
    ):
        return {}
    parsed = {cell: value for cell in distinct if (value := parse(cell)) is not None}
    is_majority = sum(map(counts.__getitem__, parsed)) * 2 >= counts.total()
    return parsed if is_majority else {}


def _parse_numeric_cell(cell: Cell) -> Number | Decimal | None:
    if isinstance(cell, str):
        return Decimal(cell) if PLAIN_NUMBER.fullmatch(cell) else parse_number(cell)
    return cell if cell.is_finite() else None


def _parse_numeric_column(cells: Sequence[Cell]) -> _NumericColumn | None:
    parsed = _parse_cells(cells, _parse_numeric_cell)
    if not parsed or any(is_identifier(str(cell)) for cell in set(cells).difference(parsed)):
        return None
    plain = {cell: value for cell, value in parsed.items() if isinstance(value, Decimal)}
    numbers = {cell: value for cell, value in parsed.items() if isinstance(value, Number)}
    point_count = sum(number.with_comma is None for number in numbers.values())
    point_count += len([cell for cell in plain if isinstance(cell, str) and "." in cell])
    comma_count = sum(number.with_point is None for number in numbers.values())
    return _NumericColumn(plain, numbers, point_count, comma_count)


class _ColumnBuilder:
    """Builds one column, and a text column beside it for what its type cannot represent."""

    def __init__(self, grid: Grid, name: str, cells: Sequence[Cell]) -> None:
        self._grid, self._name, self._cells = grid, name, cells
        self._distinct = dict.fromkeys(cells)

    def build_texts(self) -> list[Column]:
        texts = {cell: str(cell) for cell in self._distinct if cell != ""}
        return [self._encode(self._name, TEXT, texts, arrow.DataType.string())]

    def build_booleans(self) -> list[Column]:
        if any(str(cell).lower() not in ("true", "false", "") for cell in self._distinct):
            return []
        texts = {cell: str(cell).lower() for cell in self._distinct if cell != ""}
        return [self._encode(self._name, "BOOLEAN", texts, arrow.DataType.bool())] if texts else []

    def build_numbers(self, column: _NumericColumn, values: dict[Cell, Decimal]) -> list[Column]:
        numbers = {
            cell: number for cell, number in column.numbers.items() if cell in self._distinct
        }
        ambiguous = [
            cell
            for cell, (first, second, _) in numbers.items()
            if first != second and first is not None and second is not None
        ]
        if ambiguous and bool(column.point_count) == bool(column.comma_count):
            example = f"{ambiguous[0]!r} was read as {values[ambiguous[0]]:f}"
            self._add_warning(f"has an ambiguous decimal separator: {example}", ambiguous)
        if column.point_count and column.comma_count:
            minority = [cell for cell, number in numbers.items() if number.with_point is None]
            self._add_warning("has decimal points, but also decimal commas", minority)
        texts = {cell: f"{values[cell]:f}" for cell in self._distinct if cell in values}
        sql_type, arrow_type = _select_numeric_type(texts.values())
        columns = [self._encode(self._name, sql_type, texts, arrow_type)]
        units = {cell: number.unit for cell, number in numbers.items() if number.unit}
        if percentages := [cell for cell, unit in units.items() if unit == "%"]:
            self._add_warning("has percentages as fractions, so 5% is 0.05", percentages)
        if credits := [cell for cell, unit in units.items() if unit == "CR"]:
            self._add_warning("has amounts marked CR, which were read as negative", credits)
        currencies = sorted(set(units.values()) - {"%", "CR"})
        if len(currencies) > 1:
            name = f"{self._name}_currency"
            message = f"mixes currencies ({', '.join(currencies)}); group by {quote_name(name)}"
            self._add_warning(message, units)
            columns.append(self._encode(name, TEXT, units, arrow.DataType.string()))
        elif currencies:
            self._grid.warnings.append(f"Column {quote_name(self._name)} is in {currencies[0]}.")
        return columns + self._build_remainder(texts, "numbers")

    def build_dates(self) -> list[Column]:
        dates = _parse_cells(self._cells, lambda cell: parse_date(str(cell)))
        if not dates:
            return []
        is_day_first = any(date.month_first is None for date in dates.values())
        is_month_first = any(date.day_first is None for date in dates.values())
        ambiguous = [cell for cell, date in dates.items() if date.day_first != date.month_first]
        if ambiguous and is_day_first == is_month_first:
            problem = (
                "mixes day-first and month-first dates"
                if is_day_first
                else "has an ambiguous date order"
            )
            self._add_warning(
                f"{problem}, such as {ambiguous[0]!r}, so it is text; convert it with strptime "
                "and state whether you took the day or the month to be first",
                ambiguous,
            )
            return []
        values = {
            cell: value
            for cell, date in dates.items()
            if (value := date.month_first if is_month_first else date.day_first)
        }
        self._add_warning(
            "was converted to UTC", [c for c, date in dates.items() if date.has_offset]
        )
        if all(value.time() == time.min for value in values.values()):
            texts = {cell: str(value.date()) for cell, value in values.items()}
            column = self._encode(self._name, "DATE", texts, arrow.DataType.date32())
        else:
            texts = {cell: str(value) for cell, value in values.items()}
            column = self._encode(self._name, "TIMESTAMP", texts, arrow.DataType.timestamp("us"))
        return [column, *self._build_remainder(texts, "dates")]

    def _build_remainder(self, converted: Mapping[Cell, str], kind: str) -> list[Column]:
        remainder = [cell for cell in self._distinct if cell not in converted and cell != ""]
        self._add_warning("is NULL for markers such as N/A", nulls := _select_nulls(remainder))
        texts = {cell: str(cell) for cell in remainder if cell not in nulls}
        if not texts:
            return []
        name = f"{self._name}_text"
        self._add_warning(f"is NULL for values that are not {kind}; see {quote_name(name)}", texts)
        return [self._encode(name, TEXT, texts, arrow.DataType.string())]

    def _add_warning(self, message: str, cells: Iterable[Cell]) -> None:
        if affected := set(cells):
            pairs = zip(self._grid.line_numbers, self._cells, strict=True)
            line_numbers = [number for number, cell in pairs if cell in affected]
            self._grid.add_warning(f"Column {quote_name(self._name)} {message}", line_numbers)

    def _encode(
        self, name: str, sql_type: str, texts: Mapping[Cell, str], arrow_type: arrow.DataType
    ) -> Column:
        values = arrow.Array(list(map(texts.get, self._cells)), arrow.DataType.string())
        return encode_column(name, sql_type, values.cast(arrow_type))


def _select_numeric_type(texts: Iterable[str]) -> tuple[str, arrow.DataType]:
    """Return the narrowest type that represents all of `texts` exactly, or else DOUBLE."""
    integer_digits = scale = 0
    # Only the lengths matter, and few texts remain distinct when every digit is zero.
    for text in set(" ".join(texts).translate(_ZERO_DIGITS).split()):
        integer, _, decimals = text.partition(".")
        integer_digits, scale = max(integer_digits, len(integer)), max(scale, len(decimals))
    if not scale and integer_digits <= 18:
        return "BIGINT", arrow.DataType.int64()
    if scale > _MAX_SCALE or integer_digits + scale > _MAX_DIGITS:
        return "DOUBLE", arrow.DataType.float64()
    # The 18-digit type is faster, but a product of larger values would overflow it.
    precision = 18 if integer_digits + scale <= 9 else 38
    return f"DECIMAL({precision},{scale})", arrow.DataType.decimal128(precision, scale)
