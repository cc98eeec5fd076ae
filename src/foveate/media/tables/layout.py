"""Finds the header of a grid, and removes the rows that are not records."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import pairwise, zip_longest

from foveate.media.tables.grid import Cell, Grid
from foveate.media.tables.literals import NULL_TEXTS, is_identifier, parse_date, parse_number

_SAMPLE_ROW_COUNT = 100
_TOTAL_WORDS = (
    r"(?:grand |sub[- ]?|sous-)?tota(?:ls?|le|al|ux|lt|les)|sum|summ[ae]|suma|soma|somme|razem"
    r"|(?:gesamt|zwischen|end)(?:summe|ergebnis|betrag)|(?:ins)?gesamt|celkem|yhteensä|toplam"
    r"|итого|всего|合計|合计|総計|总计|小計|小计|합계"
)
_TOTAL_LABEL = re.compile(rf"\W*(?:{_TOTAL_WORDS})\W*", re.I)
_TOTAL_PHRASE = re.compile(rf"\b(?:{_TOTAL_WORDS})\b")
_PERIOD = re.compile(r"\d{1,9}")
_UNIT = re.compile(r"[(\[].{1,20}[)\]]|[^\w\s]|[A-Z]{3}|[kmc]?[gmls]|pcs")


def extract_header(grid: Grid) -> list[str]:
    """Remove the header and the rows above it from `grid`, and return the column names."""
    rows = grid.rows[:_SAMPLE_ROW_COUNT]
    index = _find_first_wide_row(grid, rows)
    is_adjacent = index > 0 and grid.line_numbers[index] - grid.line_numbers[index - 1] == 1
    above = rows[index - 1] if is_adjacent and not any(map(_is_value, rows[index - 1])) else ()
    if not _is_header(rows[index], rows[index + 1 : index + 6]):
        if _count_filled(above) * 2 < max(3, _count_filled(rows[index])):
            grid.skip_rows(range(index), "text above the table")
            grid.add_warning("No header was found, so the first row is data", grid.line_numbers[:1])
            return [""] * len(grid.rows[0])
        index -= 1  # The header is narrower than the table, since its last names are empty.
    elif _count_filled(above) > 1 and len({*rows[index], ""}) <= len(rows[index]):
        # Group names above the header may complete its empty or repeated names.
        record = rows[min(index + 1, len(rows) - 1)]
        index -= _is_second_header(above, rows[index], record)
    header = rows[index]
    names, header_count = [str(cell) for cell in header], 1
    if index + 2 < len(rows) and _is_second_header(*rows[index : index + 3]):
        group, header_count, names = "", 2, []
        for upper, lower in zip_longest(header, rows[index + 1], fillvalue=""):
            group = str(upper) or group
            names.append(group if lower in ("", group) else f"{group} {lower}")
        grid.add_warning("Two header rows were combined", grid.line_numbers[index : index + 2])
    elif index + 2 < len(rows) and _is_units_row(*rows[index + 1 : index + 3]):
        header_count = 2
        pairs = zip(names, rows[index + 1], strict=False)
        units = ", ".join(f"{name} {unit}" for name, unit in pairs if unit != "")
        grid.add_warning(f"Skipped a row of units: {units}", [grid.line_numbers[index + 1]])
    grid.skip_rows(range(index), "text above the header")
    del grid.rows[:header_count], grid.line_numbers[:header_count]
    if any(map(_is_value, rows[-1])):
        repeats = [i for i, row in enumerate(grid.rows) if row == header]
        grid.skip_rows(repeats, "a repeated header")
    return [" ".join(name.split()) for name in names]


def remove_malformed_rows(grid: Grid, width: int) -> None:
    """Remove comments, and the lines whose extra fields show that their values are shifted."""
    first, last = (grid.line_numbers[0], grid.line_numbers[-1]) if grid.rows else (0, 0)
    blank_numbers = [number for number in grid.blank_numbers if first < number < last]
    grid.add_warning(f"Skipped blank {grid.line_noun}s", blank_numbers)
    if not grid.delimiter:
        return
    comments = [
        index
        for index, row in enumerate(grid.rows)
        if len(row) < width and str(row[0]).startswith("# ")
    ]
    grid.skip_rows(comments, "a comment")
    overlong = [
        index for index, row in enumerate(grid.rows) if len(row) > width and any(row[width:])
    ]
    if len(overlong) < len(grid.rows):
        grid.skip_rows(
            overlong, f"data with more than the header's {width} fields, so sums omit it"
        )
    else:
        grid.add_warning("Every row has more fields than the header", grid.line_numbers)
    short = [n for n, row in zip(grid.line_numbers, grid.rows, strict=True) if 1 < len(row) < width]
    grid.add_warning("Missing fields at the end of a line are NULL", short)


def remove_summary_rows(grid: Grid, numbers: Mapping[int, Mapping[Cell, Decimal]]) -> None:
    """Remove totals, subtotals and footnotes, which would otherwise be counted as records.

    Args:
        grid: The rows below the header, all of one length.
        numbers: The value of each numeric cell, by the index of each numeric column.
    """
    rows = grid.rows
    if len(rows) < 2:
        return
    typical_count = Counter(map(_count_filled, rows[:_SAMPLE_ROW_COUNT])).most_common(1)[0][0]
    labels = set[Cell]()
    for column in range(len(rows[0])):
        cells = set(grid.get_column(column)).difference(numbers.get(column, ()))
        words = (cell for cell in cells if isinstance(cell, str) and not cell.isdigit())
        labels.update(word for word in words if _TOTAL_PHRASE.search(word[:60].lower()))
    end = len(rows)
    while (
        end > 1 and _count_filled(rows[end - 1]) == 1 and not _get_amounts(rows[end - 1], numbers)
    ):
        end -= 1
    candidates = [i for i, row in enumerate(rows) if i == end - 1 or not labels.isdisjoint(row)]
    totals, suspects, start = list[int](), [], 0
    subtotal, grand_total = defaultdict[int, Decimal](Decimal), defaultdict[int, Decimal](Decimal)
    for index in candidates:
        for column, values in numbers.items():
            amount = sum(values.get(row[column], 0) for row in rows[start:index])
            subtotal[column] += amount
            grand_total[column] += amount
        row, start = rows[index], index
        amounts = _get_amounts(row, numbers)
        texts = [cell for i, cell in enumerate(row) if cell != "" and i not in amounts]
        is_sparse, is_last = _count_filled(row) < typical_count, index >= end - 1
        has_label = any(isinstance(cell, str) and _TOTAL_LABEL.fullmatch(cell) for cell in texts)
        # One matching amount can be a coincidence, so it needs a label that is only "Total".
        matches = [v in (subtotal[i], grand_total[i]) for i, v in amounts.items() if v]
        is_sum = any(matches) and (has_label or all(matches))
        if labels.isdisjoint(texts):
            is_total = is_sum and is_sparse and len(texts) <= 1 and index > (4 if texts else 1)
            is_suspect = is_sum and len(texts) <= 1 and index > 2
        else:
            is_alone = len(texts) == 1
            # Three signs of a total suffice without a matching sum, which rounding can prevent.
            signs = is_alone + is_sparse + is_last + has_label
            is_total = bool(numbers) and signs >= (1 + has_label if is_sum else 3)
            is_suspect = has_label or is_sparse or is_alone
        if is_total:
            totals.append(index)
            subtotal.clear()
            start += 1
        elif is_suspect and numbers:
            suspects.append(grid.line_numbers[index])
    # A lone text is a footnote only if it is separate from the records.
    is_separate = end < len(rows) and (
        end - 1 in totals
        or grid.line_numbers[end] - grid.line_numbers[end - 1] > 1
        or any(
            _is_value(a) and b != "" and not _is_value(b)
            for a, b in zip(rows[0], rows[end], strict=True)
        )
    )
    has_footnotes = is_separate and typical_count > 1
    footnotes = [i for i in range(end, len(rows)) if i not in totals] if has_footnotes else []
    footnote_count = len(footnotes)
    grid.add_warning("A row that may be a total is included; exclude it if it is one", suspects)
    grid.skip_rows(totals, "a totals row")
    grid.skip_rows(range(len(grid.rows) - footnote_count, len(grid.rows)), "text below the table")


def _get_amounts(
    row: Sequence[Cell], numbers: Mapping[int, Mapping[Cell, Decimal]]
) -> dict[int, Decimal]:
    return {index: values[row[index]] for index, values in numbers.items() if row[index] in values}


def _count_filled(row: Sequence[Cell]) -> int:
    return len(row) - row.count("")


def _is_value(cell: Cell) -> bool:
    """Return whether `cell` is a number, a date or a numeric identifier."""
    return not isinstance(cell, str) or bool(
        parse_number(cell) or parse_date(cell) or is_identifier(cell)
    )


def _is_label(cell: Cell) -> bool:
    return str(cell).lower() not in NULL_TEXTS and not _is_value(cell)


def _find_first_wide_row(grid: Grid, rows: list[Sequence[Cell]]) -> int:
    """Return the index of the first row that spans the table, which a title does not."""
    filled = [[index for index, cell in enumerate(row) if cell != ""] for row in rows]
    # The later rows are the more likely to be records.
    records = [indexes for indexes in filled[len(rows) // 2 :] if len(indexes) > 1]
    if not records:
        if any(map(_is_value, rows[-1])):
            return max(0, next(i for i, row in enumerate(rows) if any(map(_is_value, row))) - 1)
        return 0
    last_column = sorted(indexes[-1] for indexes in records)[len(records) // 2]
    count = sorted(map(len, records))[len(records) // 2]
    for index, indexes in enumerate(filled[:-1]):
        first_cell = str(rows[index][indexes[0]])
        is_followed_by_header = (
            grid.line_numbers[index + 1] - grid.line_numbers[index] > 1
            and len(filled[index + 1]) >= len(indexes)
            and not any(map(_is_value, rows[index + 1]))
            and any(_is_value(cell) for row in rows[index + 2 : index + 3] for cell in row)
        )
        is_property = (
            len(indexes) == 2
            and first_cell.endswith(":")
            and not str(rows[index][indexes[1]]).endswith(":")
        )
        is_wide = indexes[-1] >= last_column - (count > 4) and len(indexes) >= max(2, count / 2)
        is_wide |= count == 2 and indexes == [last_column] and last_column > 0
        if is_wide and not (
            is_followed_by_header
            or is_property
            or (first_cell.startswith("# ") and len(indexes) != count)
        ):
            return index
    return 0


def _is_header(row: Sequence[Cell], following_rows: list[Sequence[Cell]]) -> bool:
    values = [cell for cell in row if _is_value(cell)]
    if not values:
        return True
    for cell, *below in zip_longest(row, *following_rows, fillvalue=""):
        below = [other for other in below if other != ""]
        if below and all(map(_is_value, below)):
            is_date_over_numbers = parse_date(str(cell)) and not any(
                parse_date(str(b)) for b in below
            )
            if _is_label(cell) or is_date_over_numbers:
                return True
    # Consecutive years or periods can be column names.
    periods = [int(str(value)) for value in values if _PERIOD.fullmatch(str(value))]
    steps = {second - first for first, second in pairwise(periods)}
    is_years = all(1900 < period < 2100 for period in periods)
    return len(periods) == len(values) and steps in ({1}, {-1}) and (is_years or len(periods) > 3)


def _is_second_header(
    first: Sequence[Cell], second: Sequence[Cell], record: Sequence[Cell]
) -> bool:
    """Return whether `second` has the column names under the group names in `first`."""
    pairs = list(zip_longest(first, second, record, fillvalue=""))
    is_under_gap = any(
        upper == "" and _is_label(lower) and _is_value(cell) for upper, lower, cell in pairs
    )
    return is_under_gap and not any(map(_is_value, second))


def _is_units_row(row: Sequence[Cell], record: Sequence[Cell]) -> bool:
    pairs = [(cell, below) for cell, below in zip(row, record, strict=False) if cell != ""]
    is_above_value = any(_is_label(cell) and _is_value(below) for cell, below in pairs)
    return is_above_value and all(_UNIT.fullmatch(str(cell)) for cell, _ in pairs)
