"""The output file of `foveate batch`: one JSON Lines or CSV row for each input."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec

from foveate.cli.errors import format_error
from foveate.run.batch import BatchItem

RowWriter = Callable[[str, BatchItem], None]
"""Writes the row for a path or URL and its item."""

_LEADING_COLUMNS = ("file", "status")
_TRAILING_COLUMNS = ("error", "notices", "cost_usd", "run_id")
# A spreadsheet evaluates a cell that starts with one of these, even if the field is quoted.
_FORMULA_START = re.compile(r"[\t\r]|[\s\0\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# It also parses numbers, dates, times and booleans, so that 00123 becomes 123 and 1-2 a date.
_PARSED_VALUE = re.compile(
    r"\s*(?:true|false)\s*|(?=\D*\d)(?:[\d\s.,:/()%$€£¥+-]|(?<=\d)[et](?=[\d+-])|[ap]m?\b"
    r"|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)+",
    re.IGNORECASE,
)
# Parsing preserves an ISO date and a short canonical number, so programs can read them unprefixed.
_PRESERVED_VALUE = re.compile(r"\d{4}-\d\d-\d\d|(?:0|[1-9]\d{0,8})(?:\.\d?[1-9])?", re.ASCII)


@contextmanager
def open_row_writer(path: Path, schema: dict[str, Any] | None) -> Iterator[RowWriter]:
    """Replace the file at `path`. Each row is flushed, so an interruption leaves whole rows."""
    is_csv = path.suffix.lower() == ".csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without a byte order mark, Excel decodes CSV with a legacy code page.
    encoding = "utf-8-sig" if is_csv else "utf-8"
    with path.open("w", 1, encoding, errors="backslashreplace", newline="") as file:
        if is_csv:
            yield _create_csv_writer(file, schema)
        else:
            yield lambda source, item: print(json.dumps(_build_row(source, item)), file=file)


def _build_row(source: str, item: BatchItem) -> dict[str, Any]:
    result = item.result
    return {
        "file": source,
        "status": "declined" if result and result.declined else item.status.value,
        "answer": result.answer if result else "",
        "output": result.output if result else None,
        "error": format_error(item.error) if item.error else None,
        "notices": [notice.message for notice in result.notices] if result else [],
        "usage": msgspec.structs.asdict(item.usage),
        "cost_usd": item.cost_usd,
        "run_id": result.run_id if result else None,
    }


def _create_csv_writer(file: TextIO, schema: dict[str, Any] | None) -> RowWriter:
    """Write the header. Each top-level property of `schema` has its own column."""
    properties = list((schema or {}).get("properties", ()))
    reserved_names = (*_LEADING_COLUMNS, *_TRAILING_COLUMNS)
    answer_field = "answer" if schema is None else "output"
    answer_columns = [f"output.{name}" if name in reserved_names else name for name in properties]
    header = [*_LEADING_COLUMNS, *(answer_columns or [answer_field]), *_TRAILING_COLUMNS]
    csv.writer(file).writerow(map(_format_cell, header))
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)

    def write_row(source: str, item: BatchItem) -> None:
        row = _build_row(source, item)
        row["notices"] = "\n".join(row["notices"])
        fields = row["output"] if isinstance(row["output"], dict) else {}
        values = [
            *(row[name] for name in _LEADING_COLUMNS),
            *([fields.get(name) for name in properties] or [row[answer_field]]),
            *(row[name] for name in _TRAILING_COLUMNS),
        ]
        writer.writerow(map(_format_cell, values))

    return write_row


def _format_cell(value: object) -> object:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str) or _PRESERVED_VALUE.fullmatch(value):
        return value
    return f"'{value}" if _FORMULA_START.match(value) or _PARSED_VALUE.fullmatch(value) else value
