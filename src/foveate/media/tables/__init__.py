"""Read-only SQL over CSV, TSV, JSON Lines, Parquet and spreadsheet files.

Every function is pure and synchronous. All except `is_table` require the `sql` extra.
"""

from foveate.core.attachments import MediaRef
from foveate.core.optional_imports import require_extra
from foveate.media.document_content import DocumentContent
from foveate.media.document_types import DELIMITED_TYPES, PARQUET

JSON_LINES_TYPES = ("application/jsonl", "application/x-ndjson")


def is_table(media_type: str) -> bool:
    """Return whether `build_database` accepts files of `media_type`."""
    is_workbook = "spreadsheet" in media_type or "ms-excel" in media_type
    return is_workbook or media_type in (PARQUET, *DELIMITED_TYPES, *JSON_LINES_TYPES)


def build_database(data: bytes, ref: MediaRef) -> bytes:
    """Read a file into typed tables.

    Args:
        data: The file.
        ref: Its reference, whose media type satisfies `is_table`.

    Returns:
        The serialised tables and their warnings, which the other functions accept as `database`.

    Raises:
        InvalidMediaError: If the file is encrypted or has no rows.
        MediaLimitError: If the file has too many cells.
    """
    with require_extra("sql", "SQL over tables"):
        from foveate.media.tables import sources, storage
    return storage.encode_tables(sources.read_tables(data, ref))


def describe_database(database: bytes) -> str:
    """Return each table's name, row count, columns, types, first rows and warnings."""
    with require_extra("sql", "SQL over tables"):
        from foveate.media.tables import queries, storage
    return queries.describe_tables(storage.decode_tables(database))


def run_query(database: bytes, sql: str, *, max_rows: int = 200) -> str:
    """Run one SELECT statement, which can read only the tables of `database`.

    Args:
        database: The result of `build_database` or `map_text_values`.
        sql: The statement, in DuckDB's dialect.
        max_rows: The maximum number of rows to return.

    Returns:
        The rows as a Markdown table, any truncation, and the warnings of the tables that were read.

    Raises:
        InvalidMediaError: With `reason="selection"`, if the statement is invalid or not allowed.
    """
    with require_extra("sql", "SQL over tables"):
        from foveate.media.tables import queries, storage
    return queries.run_select(storage.decode_tables(database), sql, max_rows)


def list_text_values(database: bytes) -> dict[str, list[str]]:
    """Return everything that a query or a description can reveal, for guardrails to scan.

    Returns:
        The distinct values of each column as text, by column name. The key "" has the table
        names, the column names and the warnings.
    """
    with require_extra("sql", "SQL over tables"):
        from foveate.media.tables import storage
    return storage.list_values(storage.decode_tables(database))


def map_text_values(database: bytes, replace: dict[str, str]) -> bytes:
    """Return `database` with whole values of `list_text_values` replaced.

    Args:
        database: The result of `build_database`.
        replace: The replacement for each value. A column with a replaced value becomes text.
    """
    with require_extra("sql", "SQL over tables"):
        from foveate.media.tables import storage
    return storage.encode_tables(storage.replace_values(storage.decode_tables(database), replace))


def read_parquet_document(data: bytes) -> DocumentContent:
    """Return the columns, types, row count and rows of a Parquet file as Markdown."""
    with require_extra("sql", "Reading Parquet"):
        from foveate.media.tables import parquet
    return parquet.read_document(data)
