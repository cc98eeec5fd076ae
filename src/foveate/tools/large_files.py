"""The built-in tools for large attachments. Their docstrings are part of every request."""

import importlib.util
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from foveate.attachments.large_files.previews import FileTools
from foveate.core.messages import ToolOutput
from foveate.tools.context import ToolCallContext
from foveate.tools.look import look
from foveate.tools.tool import Tool, tool


@tool(idempotent=True)
async def search_file(
    query: Annotated[str, Field(min_length=1, max_length=2000)],
    id: str | None = None,
    limit: Annotated[int, Field(ge=1, le=50)] = 10,
    *,
    context: ToolCallContext,
) -> ToolOutput:
    """Search the text of attachments. Returns ranked pages, each with a snippet.

    Args:
        query: A question, keywords, an identifier or an exact phrase.
        id: The attachment's id. Omit it to search all attachments.
        limit: The maximum number of matches.
    """
    return await context.attachments.search_attachments(query, id, limit)


@tool(idempotent=True)
async def query_table(id: str, sql: str, *, context: ToolCallContext) -> ToolOutput:
    """Run one DuckDB SELECT over a CSV, TSV, JSON Lines, Parquet or workbook attachment.

    Args:
        id: The attachment's id.
        sql: The statement. A single table is named data, and a workbook has a table named after
            each sheet. At most 200 rows are returned.
    """
    return await context.attachments.query_attachment(id, sql)


def list_file_tools() -> list[Tool]:
    """Return `look`, `search_file` and, if the `sql` extra is installed, `query_table`."""
    return [look, search_file, *[query_table] * bool(importlib.util.find_spec("duckdb"))]


def describe_file_tools(tools: Iterable[Tool], has_citations: bool = False) -> FileTools:
    """Return which of the built-in file tools are among `tools`."""
    functions = [candidate.function for candidate in tools]
    can_look, can_search, can_query = (
        built_in.function in functions for built_in in (look, search_file, query_table)
    )
    return FileTools(can_look, can_search, can_query, has_citations)
