"""Runs one SELECT statement in an in-memory DuckDB that has no external access."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
from arro3 import core as arrow

from foveate.core.errors import InvalidMediaError
from foveate.media.converters.office.markdown import format_table_row
from foveate.media.tables.storage import Column, Table

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "memory_limit": "1GB",
    "threads": 1,
}
# The settings block files and networks. These lists also block settings and system catalogues.
_ALLOWED_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
_SYSTEM_NAME = re.compile(
    r"(duckdb|pg|sqlite|pragma)_.*|current_setting|getenv|getvariable|json_serialize_plan"
    r"|write_log|sleep_ms"
)
_MAX_RESULT_CHARACTERS = 40_000
_MAX_VALUE_CHARACTERS = 2_000
_PREVIEW_ROW_COUNT = 5
_PREVIEW_VALUE_CHARACTERS = 60
_PREVIEW_COLUMN_COUNT = 20
_PREVIEW_TABLE_COUNT = 5
_MAX_LISTED_COLUMNS = 200
_MAX_WARNINGS = 20

_Node = dict[str, Any]


def open_connection() -> duckdb.DuckDBPyConnection:
    """Return an empty in-memory database whose settings are locked."""
    connection = duckdb.connect(config=_SETTINGS)
    connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true").fetchall()
    return connection


def quote_name(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def describe_tables(tables: list[Table]) -> str:
    """Return the schema and warnings of every table, and the first rows of the first tables."""
    blocks = []
    for index, table in enumerate(tables):
        lines = [format_schema(table)]
        if index < _PREVIEW_TABLE_COUNT and table.row_count:
            columns = table.columns[:_PREVIEW_COLUMN_COUNT]
            heads = [
                column.decode_values().slice(0, min(table.row_count, _PREVIEW_ROW_COUNT))
                for column in columns
            ]
            texts = [head.cast(arrow.DataType.string()).to_pylist() for head in heads]
            lines += ["First rows:", *format_header([column.name for column in columns])]
            lines += [
                _format_row(row, _PREVIEW_VALUE_CHARACTERS) for row in zip(*texts, strict=True)
            ]
        blocks.append("\n".join([*lines, *_format_warnings(table)]))
    return "\n\n".join(blocks)


def format_schema(table: Table) -> str:
    """Return a line with the name, row count, columns and types of `table`."""
    columns = [f"{quote_name(c.name)} {c.sql_type}" for c in table.columns[:_MAX_LISTED_COLUMNS]]
    if omitted_count := len(table.columns) - len(columns):
        columns.append(f"and {omitted_count:,} more, which DESCRIBE lists")
    return f"Table {quote_name(table.name)}, {table.row_count:,} rows: {', '.join(columns)}"


def format_header(names: Sequence[str]) -> list[str]:
    """Return the header row and the separator row of a Markdown table."""
    return [format_table_row(names), "|" + " --- |" * len(names)]


def run_select(tables: list[Table], sql: str, max_rows: int) -> str:
    """Run `sql` on `tables`, and return at most `max_rows` rows and the warnings as text."""
    tables_by_name = {table.name.lower(): table for table in tables}
    if len(tables) == 1:
        tables_by_name["data"] = tables[0]
    with open_connection() as connection:
        try:
            nodes = _parse_select(connection, sql)
            used_names = _validate_nodes(nodes, tables_by_name)
            for name in used_names:
                columns = _select_columns(nodes, tables_by_name[name])
                arrays = [column.decode_values() for column in columns]
                source = arrow.Table.from_arrays(arrays, names=[c.name for c in columns])
                connection.register("data" if name == "data" else tables_by_name[name].name, source)
            relation = connection.sql(sql)
            names = relation.columns
            rows = relation.limit(max_rows + 1).project("COLUMNS(*)::VARCHAR").fetchall()
        except (duckdb.Error, _RejectedQueryError) as error:
            # DuckDB's candidates omit the columns that were not loaded, so all are listed.
            cause = re.sub(r"\nCandidate bindings:.*", "", str(error))[:_MAX_VALUE_CHARACTERS]
            message = "\n".join([f"The query failed. {cause}", *map(format_schema, tables)])
            raise InvalidMediaError(message[:_MAX_RESULT_CHARACTERS], reason="selection") from None
    lines, length = [], 0
    for row in rows[:max_rows]:
        lines.append(_format_row(row, _MAX_VALUE_CHARACTERS))
        if (length := length + len(lines[-1])) > _MAX_RESULT_CHARACTERS:
            break
    if len(lines) < len(rows):
        lines.append(
            f"\nThe result was truncated after {len(lines):,} rows. "
            "Aggregate, filter, or use LIMIT and OFFSET for the rest."
        )
    used_tables = {tables_by_name[name].name: tables_by_name[name] for name in used_names}
    warnings = [line for table in used_tables.values() for line in _format_warnings(table)]
    return "\n".join([*format_header(names), *(lines or ["\nThe result has no rows."]), *warnings])


class _RejectedQueryError(Exception):
    """The statement is not one SELECT over the attachment's tables."""


def _parse_select(connection: duckdb.DuckDBPyConnection, sql: str) -> list[_Node]:
    """Return every node of the syntax tree of `sql`."""
    tree = json.loads(connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])
    if tree["error"] and tree["error_type"] == "parser":
        raise _RejectedQueryError(f"Parser Error: {tree['error_message']}")
    if tree["error"] or len(tree["statements"]) != 1:
        raise _RejectedQueryError(
            "sql must be exactly one SELECT statement. A PIVOT must list its values with IN."
        )
    return list(_iterate_nodes(tree))


def _iterate_nodes(value: object) -> Iterator[_Node]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _validate_nodes(nodes: list[_Node], tables_by_name: dict[str, Table]) -> list[str]:
    """Return the names of the tables that the statement reads, or raise if it reads others."""
    cte_names = {
        str(entry["key"]).lower()
        for node in nodes
        for entry in node.get("cte_map", {}).get("map", ())
    }
    used_names = set()
    for node in nodes:
        node_type = str(node.get("type"))
        if node_type == "BASE_TABLE":
            name = node["table_name"].lower()
            is_cte = name in cte_names and not _SYSTEM_NAME.fullmatch(name)
            if node["schema_name"] or not (is_cte or name in tables_by_name):
                raise _RejectedQueryError(f"Table {quote_name(node['table_name'])} does not exist.")
            used_names.add(name)
        elif node_type == "TABLE_FUNCTION":
            name = node["function"].get("function_name", "").lower()
            if name not in _ALLOWED_TABLE_FUNCTIONS:
                raise _RejectedQueryError(f"Table function {name} is not allowed.")
        elif _SYSTEM_NAME.fullmatch(name := node.get("function_name", "").lower()):
            raise _RejectedQueryError(f"Function {name} is not allowed.")
        elif node_type == "SHOW_REF" and (
            not node["query"] or node["show_type"] not in ("DESCRIBE", "SUMMARY")
        ):
            raise _RejectedQueryError("SHOW is not allowed. The tables are listed below.")
        elif node_type.endswith("_NODE") and not re.match(
            "SELECT|SET_OP|(RECURSIVE_)?CTE", node_type
        ):
            raise _RejectedQueryError("sql must not modify a table.")
    return sorted(used_names & tables_by_name.keys())


def _select_columns(nodes: list[_Node], table: Table) -> list[Column]:
    """Return the columns of `table` that the statement may read."""
    names, row_names = set[str](), set[str]()
    for node in nodes:
        node_type = node.get("type")
        if (
            node_type in ("STAR", "POSITIONAL_REFERENCE", "PIVOT")
            or node.get("ref_type") == "NATURAL"
        ):
            return table.columns
        if node_type == "BASE_TABLE":
            if node["column_name_alias"]:
                return table.columns
            row_names.add((node["alias"] or node["table_name"]).lower())
    for node in nodes:
        path = [name.lower() for name in node.get("column_names", ())]
        if path and path[-1] in row_names:
            return table.columns  # A table's name as a value is a struct of the whole row.
        names.update(path, map(str.lower, node.get("using_columns", ())))
        # In `name.upper()` the parser reads the column as the function's schema.
        names.update(map(str.lower, node.get("qualified_name", {}).get("path", ())))
    return [column for column in table.columns if column.name.lower() in names] or table.columns[:1]


def _format_row(row: Sequence[str | None], max_length: int) -> str:
    texts = ["NULL" if value is None else value for value in row]
    return format_table_row(
        [text if len(text) <= max_length else f"{text[:max_length]} [truncated]" for text in texts]
    )


def _format_warnings(table: Table) -> list[str]:
    lines = [f"- {warning}" for warning in table.warnings[:_MAX_WARNINGS]]
    if omitted_count := len(table.warnings) - len(lines):
        lines.append(f"- {omitted_count:,} more warnings were omitted.")
    return [f"\nWarnings for {quote_name(table.name)}:", *lines] if lines else []
