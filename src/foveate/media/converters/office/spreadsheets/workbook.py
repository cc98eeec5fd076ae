"""The format-neutral model of a workbook, which each reader builds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from foveate.core.errors import MediaLimitError
from foveate.media.converters.office.spreadsheets.number_formats import NumberFormat, Temporal
from foveate.media.formats import detect_format

MAX_ROW, MAX_COLUMN = 2**20, 2**14
MAX_CELLS = 6_000_000
MAX_CHARACTERS = 400_000_000
"""The limit on converted text, since many cells can refer to one long shared string."""
ERROR_TEXTS = {0: "#NULL!", 7: "#DIV/0!", 15: "#VALUE!", 23: "#REF!", 29: "#NAME?", 36: "#NUM!"}
"""The errors by their code in a binary workbook. Any other code is #N/A."""

_BITMAP_TYPES = {f"image/{name}" for name in ("png", "jpeg", "gif", "bmp", "tiff", "webp")}
_ADDRESS = re.compile(r"\$?([A-Za-z]{1,3})\$?(\d+)")


class Rendered(NamedTuple):
    """A cell whose text does not follow from a number format.

    Attributes:
        text: The text for the model.
        value: The value for SQL, or None for an error or a formula without a result.
    """

    text: str
    value: str | float | bool | Temporal | None


Value = str | float | bool | Rendered


class CellStyle(NamedTuple):
    """The formatting of a cell that affects its meaning."""

    number_format: NumberFormat
    is_struck: bool = False


class Font(NamedTuple):
    """A font of a binary workbook. `script` is 1 for superscript and 2 for subscript."""

    is_struck: bool
    script: int


class Row(NamedTuple):
    """The non-empty cells of a row, as parallel lists because those need the least memory."""

    columns: list[int]
    values: list[Value]
    styles: list[CellStyle]


class CellRange(NamedTuple):
    """A rectangle of cells. Rows and columns start at 1, and the bounds are inclusive."""

    top: int
    left: int
    bottom: int
    right: int

    def __str__(self) -> str:
        first, last = format_address(self.top, self.left), format_address(self.bottom, self.right)
        return first if first == last else f"{first}:{last}"


PLAIN_STYLE = CellStyle(NumberFormat("General"))


@dataclass(slots=True)
class Sheet:
    """One sheet.

    Attributes:
        name: The name on its tab.
        is_hidden: Whether the tab is hidden.
        rows: The non-empty rows by row number.
        hidden_rows: The numbers of the rows that are hidden or filtered out.
        hidden_columns: The numbers of the hidden columns.
        merged_ranges: The merged cells.
        notes: Markdown blocks for content outside the cells, such as comments and charts.
    """

    name: str
    is_hidden: bool = False
    rows: dict[int, Row] = field(default_factory=dict)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    merged_ranges: list[CellRange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def set_cell(self, row_number: int, column: int, value: Value) -> None:
        """Replace the value of a cell, or add the cell."""
        row = self.rows.setdefault(row_number, Row([], [], []))
        if column in row.columns:
            row.values[row.columns.index(column)] = value
        else:
            row.columns.append(column)
            row.values.append(value)
            row.styles.append(PLAIN_STYLE)

    def get_cell(self, row_number: int, column: int) -> tuple[Value, CellStyle] | None:
        """Return the value and style of a cell, or None if it is empty."""
        row = self.rows.get(row_number)
        if not row or column not in row.columns:
            return None
        index = row.columns.index(column)
        return row.values[index], row.styles[index]

    def add_link(self, address: str, target: str, tooltip: str = "") -> None:
        """Add the target of a hyperlink to its cell, unless the cell's text is the target."""
        top, left, _, _ = parse_range(address)
        value = (self.get_cell(top, left) or [None])[0]
        if isinstance(value, str) and not tooltip:
            if value.rstrip("/") != target.removeprefix("mailto:").rstrip("/"):
                self.set_cell(top, left, Rendered(f"[{value}]({target})", value))
        else:
            self.add_note("Link", f"{target} {tooltip}", address)

    def add_comment(self, address: str, text: str, author: str) -> None:
        """Add a comment, without the text that Excel puts before the copy of a thread."""
        if text.startswith("[Threaded comment]"):
            text = " ".join(text.partition("linkid=870924")[2].split() or [text])
            text = text.removeprefix("Comment:")
        self.add_note("Comment", text, address, "" if author.startswith("tc={") else author)

    def add_note(self, label: str, text: str, address: str = "", author: str = "") -> None:
        """Add a note such as "Comment on Sheet1!B2 by Ada: text"."""
        if not text.strip():
            return
        location = f" on {self.name}!{address}" if address else ""
        if author:
            # Excel starts a note with its author's name.
            text = text.removeprefix(f"{author}:")
            location += f" by {author}"
        self.notes.append(f"{label}{location}: {text.strip()}")


@dataclass(slots=True)
class Workbook:
    """The content of a spreadsheet file.

    Attributes:
        sheets: The sheets in tab order.
        defined_names: A line such as "Rate = Sheet1!$B$1" for each name.
        files: The embedded images.
        unconverted: The count of each kind of content that was not read.
        cell_count: The number of non-empty cells read so far.
        has_computed_results: Whether any formula has a saved result other than zero.
        zero_results: The sheet, row, column and formula of each saved result of zero.
    """

    sheets: list[Sheet] = field(default_factory=list)
    defined_names: list[str] = field(default_factory=list)
    files: list[bytes] = field(default_factory=list)
    unconverted: Counter[str] = field(default_factory=Counter)
    cell_count: int = 0
    has_computed_results: bool = False
    zero_results: list[tuple[Sheet, int, int, str]] = field(default_factory=list)

    def add_image(self, data: bytes | None) -> str:
        """Add an embedded image, and return the label by which the text refers to it."""
        image_format = detect_format(data or b"")
        if not data or not image_format or image_format.media_type not in _BITMAP_TYPES:
            self.unconverted["vector or linked image"] += 1
            return "[image not converted]"
        if data not in self.files:
            self.files.append(data)
        return f"[image {self.files.index(data) + 1}]"

    def add_defined_name(self, name: str, formula: str | None) -> None:
        """Add a defined name. `formula` is None if the reader cannot convert it."""
        if formula is None:
            self.unconverted["formula of a defined name"] += 1
        self.defined_names.append(f"{name} = {formula or '[not converted]'}")

    def add_missing_string(self) -> Rendered:
        """Count a cell whose shared string does not exist, and return the cell's value."""
        self.unconverted["cell with missing text"] += 1
        return Rendered("[missing text]", None)

    def resolve_zero_results(self) -> None:
        """Give the formulas if all results are zero, as from a writer that calculates nothing."""
        for sheet, row, column, formula in () if self.has_computed_results else self.zero_results:
            remark = " [saved result: 0]" if sheet.get_cell(row, column) else ""
            sheet.set_cell(row, column, Rendered(formula + remark, None))

    def add_cell_count(self, sheet: Sheet, count: int) -> None:
        """Count `count` more cells of `sheet`, and raise `MediaLimitError` over `MAX_CELLS`."""
        self.cell_count += count
        check_size(sheet, self.cell_count, MAX_CELLS, "cells")


def check_size(sheet: Sheet, actual: int, limit: int, unit: str) -> None:
    """Raise `MediaLimitError` if the workbook's size up to `sheet` exceeds `limit`."""
    if actual > limit:
        raise MediaLimitError(
            f"Sheet {sheet.name!r} brings the workbook to at least {actual:,} {unit}; the limit "
            f"is {limit:,}. Export the sheet as CSV, or split the workbook.",
            scope=f"spreadsheet_{unit}",
            limit=limit,
            actual=actual,
        )


@cache
def format_column(column: int) -> str:
    """Return the letters of a column number, such as "AA" for 27."""
    quotient, remainder = divmod(column - 1, 26)
    return (format_column(quotient) if quotient > 0 else "") + chr(65 + remainder)


@cache
def parse_column(letters: str) -> int:
    """Return the number of a column, such as 27 for "AA"."""
    return sum((ord(c) - 64) * 26**i for i, c in enumerate(reversed(letters.strip("$").upper())))


def format_address(row_number: int, column: int) -> str:
    """Return a cell's address, such as "B3"."""
    return f"{format_column(column)}{row_number}"


def parse_range(reference: str) -> CellRange:
    """Parse an address such as "B3", or a range such as "B3:D9"."""
    corners = [(int(row), parse_column(letters)) for letters, row in _ADDRESS.findall(reference)]
    return CellRange(*corners[0], *corners[-1]) if corners else CellRange(1, 1, 1, 1)


def mark_run(text: str, is_struck: bool, alignment: str | None) -> str:
    """Return a run of rich text with its strikethrough and its "superscript" or "subscript"."""
    core = text.strip()
    tag = {"superscript": "sup", "subscript": "sub"}.get(alignment or "")
    marked = f"<{tag}>{core}</{tag}>" if tag else core
    return text.replace(core, f"~~{marked}~~" if is_struck else marked) if core else text


def mark_runs(text: str, runs: Sequence[tuple[int, ...]], fonts: Sequence[Font]) -> str:
    """Apply `mark_run` to each run of `text`, given as its start and its index in `fonts`."""
    parts, end = [], len(text)
    for start, index in reversed(runs):
        font = fonts[index] if index < len(fonts) else Font(False, 0)
        alignment = {1: "superscript", 2: "subscript"}.get(font.script)
        parts.append(mark_run(text[start:end], font.is_struck, alignment))
        end = start
    return text[:end] + "".join(reversed(parts))


def format_header_footer(code: str) -> str:
    """Return the text of an Excel page header or footer without its formatting codes."""
    fields = {"P": "[page]", "N": "[pages]", "D": "[date]", "T": "[time]", "A": "[sheet]"}
    fields |= {"F": "[file]", "&": "&", "L": " ", "C": " ", "R": " "}
    text = re.sub(r'&("[^"]*"|K[\w+-]{6}|\d{1,3}|.)', lambda match: fields.get(match[1], ""), code)
    return " ".join(text.split())


def get_plain_value(value: Value) -> str | float | bool | Temporal | None:
    """Return the value of a cell without its rendered text."""
    return value.value if isinstance(value, Rendered) else value
