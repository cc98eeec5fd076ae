"""The untyped cells of a table, and the warnings that refer to their lines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from operator import itemgetter

Cell = str | Decimal
"""A text without surrounding whitespace, or a number that the file stores as a number."""

_MAX_LISTED_LINES = 8


@dataclass(slots=True)
class Grid:
    """The non-blank rows of a file or sheet.

    Attributes:
        name: The table's name.
        rows: The cells of each row. An empty cell is "".
        line_numbers: The line or spreadsheet row at which each row starts.
        blank_numbers: The numbers of the blank lines.
        line_noun: "line" for a text file, or "row" for a sheet.
        delimiter: The field delimiter of a delimited file, or "".
        header: The column names, if the format states them.
        warnings: What was assumed or skipped so far.
    """

    name: str
    rows: list[Sequence[Cell]] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    blank_numbers: list[int] = field(default_factory=list)
    line_noun: str = "line"
    delimiter: str = ""
    header: list[str] | None = None
    warnings: list[str] = field(default_factory=list)

    def get_column(self, index: int) -> list[Cell]:
        """Return the cell at `index` of each row."""
        return list(map(itemgetter(index), self.rows))

    def add_warning(self, message: str, line_numbers: Sequence[int]) -> None:
        """Add `message` with the first of `line_numbers`, unless there are none."""
        if not line_numbers:
            return
        listed = ", ".join(map(str, line_numbers[:_MAX_LISTED_LINES]))
        if len(line_numbers) > _MAX_LISTED_LINES:
            listed += f" and {len(line_numbers) - _MAX_LISTED_LINES:,} more"
        self.warnings.append(
            f"{message} ({self.line_noun}{'s' * (len(line_numbers) > 1)} {listed})."
        )

    def skip_rows(self, indexes: Sequence[int], description: str) -> None:
        """Remove the rows at `indexes`, with a warning that calls them `description`."""
        if skipped := set(indexes):
            self.add_warning(
                f"Skipped {description}", [self.line_numbers[i] for i in sorted(skipped)]
            )
            self.rows = [row for i, row in enumerate(self.rows) if i not in skipped]
            self.line_numbers = [n for i, n in enumerate(self.line_numbers) if i not in skipped]
