"""Reads Parquet files."""

import io

import duckdb
from arro3 import core as arrow
from arro3.io import read_parquet

from foveate.media.converters.office.markdown import format_table_row
from foveate.media.document_content import DocumentContent
from foveate.media.tables.queries import format_header, format_schema, open_connection, quote_name
from foveate.media.tables.storage import Table, encode_column

_MAX_DOCUMENT_CELLS = 2_000_000
_SCALAR_TYPES = ("BOOLEAN", "DECIMAL", "DATE", "TIMESTAMP")


def read_table(data: bytes) -> Table:
    """Read a Parquet file. Nested values become JSON text, so that guardrails can mask them."""
    source = read_parquet(io.BytesIO(data)).read_all()
    table = Table("data", source.num_rows, [], [])
    with open_connection() as connection:
        for index, name in enumerate(source.column_names):
            connection.register(
                "source", arrow.Table.from_arrays([source.column(index)], names=["v"])
            )
            sql_type = str(connection.sql("FROM source").types[0])
            if "BLOB" in sql_type:
                table.warnings.append(
                    f"Column {quote_name(name)} is binary; its values were omitted."
                )
            relation = connection.sql(f"SELECT {_get_expression(connection, sql_type)} FROM source")
            sql_type = str(relation.types[0])
            values = arrow.Table.from_arrow(relation).column(0)
            table.columns.append(encode_column(name or f"column_{index + 1}", sql_type, values))
    return table


def read_document(data: bytes) -> DocumentContent:
    """Return the schema and the rows as Markdown, counting the rows over the limit as omitted."""
    table = read_table(data)
    row_count = min(table.row_count, _MAX_DOCUMENT_CELLS // max(1, len(table.columns)))
    texts = [column.decode_texts()[:row_count] for column in table.columns]
    lines = [format_schema(table), *table.warnings, ""]
    lines += format_header([column.name for column in table.columns])
    lines += [format_table_row([text or "" for text in row]) for row in zip(*texts, strict=True)]
    content = DocumentContent("\n".join(lines))
    counts = {"row": table.row_count - row_count, "binary column": len(table.warnings)}
    content.unconverted.update({kind: count for kind, count in counts.items() if count})
    return content


def _get_expression(connection: duckdb.DuckDBPyConnection, sql_type: str) -> str:
    """Return the SQL expression that converts column `v` of table `source` for storage."""
    if "BLOB" in sql_type:
        return "CASE WHEN v IS NOT NULL THEN '[binary]' END"
    if sql_type.endswith("]") or sql_type.startswith(("STRUCT", "MAP", "UNION")):
        return "to_json(v)::VARCHAR"
    if sql_type in ("DOUBLE", "FLOAT"):
        # Money is often stored as floating point, whose sums are not exact.
        for decimal_type in ("DECIMAL(18, 2)", "DECIMAL(18, 4)"):
            expression = f"TRY_CAST(v::VARCHAR AS {decimal_type})"
            inexact = f"FROM source WHERE {expression}::{sql_type} IS DISTINCT FROM v LIMIT 1"
            if not connection.sql(inexact).fetchall():
                return expression
        return "v"
    if sql_type == "TIMESTAMP WITH TIME ZONE":
        return "v::TIMESTAMP"
    is_integer = sql_type.endswith(("INT", "INTEGER"))
    return "v" if is_integer or sql_type.startswith(_SCALAR_TYPES) else "v::VARCHAR"
