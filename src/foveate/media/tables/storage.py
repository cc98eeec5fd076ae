"""The serialised form of typed tables.

Each column is a separate compressed Arrow stream, so a query decodes only the columns that it uses.
"""

import io
from collections.abc import Iterable

import msgspec
from arro3 import core as arrow
from arro3.io import read_ipc_stream, write_ipc_stream

TEXT = "VARCHAR"


class Column(msgspec.Struct):
    """A column with its SQL type, and its values as an Arrow stream."""

    name: str
    sql_type: str
    stream: memoryview

    def decode_values(self) -> arrow.ChunkedArray:
        """Return the values."""
        return read_ipc_stream(io.BytesIO(self.stream)).read_all().column(0)

    def decode_texts(self) -> list[str | None]:
        """Return the values as text."""
        return list(self.decode_values().cast(arrow.DataType.string()).to_pylist())


class Table(msgspec.Struct):
    """A table, with a warning for each assumption made and each row skipped in reading it."""

    name: str
    row_count: int
    columns: list[Column]
    warnings: list[str]


def encode_column(name: str, sql_type: str, values: arrow.Array | arrow.ChunkedArray) -> Column:
    """Compress `values` as a column."""
    output = io.BytesIO()
    write_ipc_stream(arrow.Table.from_arrays([values], names=["v"]), output, compression="zstd")
    return Column(name, sql_type, memoryview(output.getvalue()))


def encode_tables(tables: list[Table]) -> bytes:
    """Serialise `tables`, after making their names and their columns' names unique."""
    _make_names_unique(tables)
    for table in tables:
        _make_names_unique(table.columns)
    return msgspec.msgpack.encode(tables)


def decode_tables(database: bytes) -> list[Table]:
    """Return the tables of `database` without copying or decoding their columns."""
    return msgspec.msgpack.decode(database, type=list[Table])


def list_values(tables: list[Table]) -> dict[str, list[str]]:
    """Return the distinct values by column name, with names and warnings under ""."""
    values: dict[str, dict[str | None, None]] = {"": {}}
    for table in tables:
        values[""] |= dict.fromkeys([table.name, *(c.name for c in table.columns), *table.warnings])
        for column in table.columns:
            values.setdefault(column.name, {}).update(dict.fromkeys(column.decode_texts()))
    return {name: list(filter(None, texts)) for name, texts in values.items()}


def replace_values(tables: list[Table], replace: dict[str, str]) -> list[Table]:
    """Apply `replace` in place to everything that `list_values` returns, and return `tables`."""
    for table in tables:
        table.name = replace.get(table.name, table.name)
        table.warnings = [replace.get(warning, warning) for warning in table.warnings]
        for index, column in enumerate(table.columns):
            column.name = replace.get(column.name, column.name)
            if not replace.keys().isdisjoint(texts := column.decode_texts()):
                texts = [text and replace.get(text, text) for text in texts]
                values = arrow.Array(texts, arrow.DataType.string())
                table.columns[index] = encode_column(column.name, TEXT, values)
    return tables


def _make_names_unique(items: Iterable[Table | Column]) -> None:
    # SQL identifiers are case-insensitive.
    used_names = set()
    for item in items:
        name, count = item.name, 1
        while item.name.lower() in used_names:
            item.name = f"{name}_{(count := count + 1)}"
        used_names.add(item.name.lower())
