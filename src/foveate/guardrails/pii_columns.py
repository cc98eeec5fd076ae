"""Classifies the numbers in a table by their column headers."""

import bisect
import functools
import re

from foveate.guardrails.patterns import EntitySpan
from foveate.guardrails.pii_labels import IMPERSONAL_KINDS, classify_header, find_numbers

# Each row of a JSON array of arrays or an SQL INSERT, and its column list, becomes one line.
_ARRAY_ROW_BREAK = re.compile(
    r"\](?:, ?\[|[^\[\]\n]{1,40}\[\[|\])|: ?\[(?=[\"'])|\)(?:, ?|\s(?i:values)\s?)\("
)
# An HTML table becomes a pipe table.
_HTML_CELL_BREAK = re.compile(r"(?i)</t[dh]>\s{0,80}(?:<t[dh]\b[^<>]{0,200}>|(</tr>))")
_QUOTED_CELL = re.compile(
    r'"(?<![^,;\t\n ]")(?<![^,;]\ ")(?:[^"]|""){0,1000}+"(?=[,;\t\r\n\]]|\Z)|\\\|'
)
_MASK_DELIMITERS = str.maketrans(",;\t\n|", "~~~~~")
_LINE = re.compile(r".+|\n(?=\r?\n)")
# The pattern of a cell for each delimiter, in order of precedence.
_CELL_PATTERNS = {
    "|": re.compile(r"(?<![^|\n])[^|\n]*"),
    ",": re.compile(r"(?<![^,\n])[^,\n]*"),
    ";": re.compile(r"(?<![^;\n])[^;\n]*"),
    "\t": re.compile(r"(?<![^\t\n])[^\t\n]*"),
    "  ": re.compile(r"\S++(?: \S++)*+"),
}
_DATA = re.compile(r"\d(?:[ .-]?\d){5}")
_MAX_HEADER_CHARS = 48
_MAX_INTERRUPTING_LINES = 3


class LabelledColumns:
    """Finds the labelled columns of the CSV, TSV, Markdown, HTML and space-aligned tables.

    Attributes:
        spans: The numbers in columns whose header names a kind of personal information.
    """

    def __init__(self, text: str) -> None:
        self.spans: list[EntitySpan] = []
        self._cell_bounds: dict[str, list[int]] = {kind: [] for kind in IMPERSONAL_KINDS}
        self._classify_header = functools.lru_cache(1024)(classify_header)
        text = _ARRAY_ROW_BREAK.sub(lambda match: "\n".rjust(len(match[0]), "]"), text)
        text = _HTML_CELL_BREAK.sub(lambda m: ("\n" if m[1] else "|").ljust(len(m[0])), text)
        self._text = _QUOTED_CELL.sub(self._mask_quoted_cell, text)
        self._kinds: dict[int, str] = {}
        self._delimiter, self._column_count, self._lines_since_row = "", 0, 0
        for line in _LINE.finditer(self._text):
            is_row = bool(self._kinds) and self._delimiter in line[0]
            if _DATA.search(line[0]) and is_row:
                self._read_row(line)
            elif self._read_header(line, continues_table=is_row and not self._lines_since_row):
                is_row = True
            self._lines_since_row = 0 if is_row else self._lines_since_row + 1
            if self._lines_since_row > _MAX_INTERRUPTING_LINES:
                self._kinds = {}

    def is_in_column(self, offset: int, kind: str) -> bool:
        """Whether `offset` is in a column whose header has `kind`, one of `IMPERSONAL_KINDS`."""
        return bisect.bisect_right(self._cell_bounds[kind], offset) % 2 == 1

    def _mask_quoted_cell(self, cell: re.Match[str]) -> str:
        """Hide the delimiters in a quoted cell, unless it is a JSON string with a whole table."""
        for line in cell[0].split("\n")[:-1]:
            names = re.split(r"[,;\t|]|  ", line)
            if len(names) > 1 and not _DATA.search(line) and any(map(self._classify_header, names)):
                return cell[0]
        return cell[0].translate(_MASK_DELIMITERS)

    def _read_header(self, line: re.Match[str], *, continues_table: bool) -> bool:
        for delimiter, cell_pattern in _CELL_PATTERNS.items():
            if delimiter not in line[0]:
                continue
            cells = cell_pattern.findall(line[0])
            # The first cell may start with other text, such as a line number or a JSON key.
            names = (
                cell.rstrip()[-_MAX_HEADER_CHARS:].rstrip(":").rpartition(":")[2] for cell in cells
            )
            kinds = {
                index: kind
                for index, name in enumerate(names)
                if (kind := self._classify_header(name))
            }
            if continues_table and (delimiter, len(cells)) == (self._delimiter, self._column_count):
                # This may be a data row, with a value such as "mobile" and no number.
                self._kinds |= {i: k for i, k in kinds.items() if k not in IMPERSONAL_KINDS}
                return True
            if kinds:
                self._kinds, self._delimiter, self._column_count = kinds, delimiter, len(cells)
                return True
            if delimiter == self._delimiter and not continues_table:
                self._kinds = {}
        return False

    def _read_row(self, line: re.Match[str]) -> None:
        cells = list(_CELL_PATTERNS[self._delimiter].finditer(self._text, *line.span()))
        surplus = len(cells) - self._column_count
        for index, cell in enumerate(cells):
            # If the cell counts differ, the row may align with either end of the header.
            for kind in filter(None, map(self._kinds.get, {index, index - surplus})):
                if kind not in IMPERSONAL_KINDS:
                    self.spans += find_numbers(kind, self._text, *cell.span())
                # Ignoring a number is unsafe, so the cell must certainly be in this column.
                elif not surplus and not self._lines_since_row and len(cell[0].split()) <= 2:
                    self._cell_bounds[kind] += cell.span()
