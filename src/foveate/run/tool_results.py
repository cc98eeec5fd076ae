"""Converts a tool's return value or exception to the message that answers its call."""

import dataclasses
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic_core
from pydantic import BaseModel

from foveate.attachments.embedded_files import split_embedded_files
from foveate.attachments.ingest import IngestedParts, Ingestor
from foveate.core.attachments import Attachment, MediaRef, Origin
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import FoveateError, InvalidMediaError, MediaFetchError
from foveate.core.input_limits import check_text_size
from foveate.core.messages import Content, Message, ToolCall, ToolOutput, generate_id, to_contents
from foveate.core.notices import NoticeCode
from foveate.core.sanitize import replace_surrogates, scrub_error_text
from foveate.guardrails.redaction import Redactor
from foveate.tools.signature import InvalidArgumentsError

_MAX_ERROR_LENGTH = 4000


class ToolResultConverter:
    def __init__(self, ingestor: Ingestor, redactor: Redactor, entries: EntryBuffer) -> None:
        self._ingestor, self._redactor, self._entries = ingestor, redactor, entries

    async def convert_result(self, call: ToolCall, value: Any, origin: Origin = "tool") -> Message:
        try:
            contents, embedded_files = await split_embedded_files(serialize_result(value))
            check_text_size(contents, "The tool's result")
            success = not isinstance(value, ToolOutput) or bool(value.success)
        except Exception as error:  # Consuming an iterator in the value runs the tool's code.
            contents, embedded_files, success = (format_error(error),), (), False
        parts, errors = await self._ingestor.ingest_with_placeholders(contents, origin, call.name)
        for file_error in errors:
            self._report_unusable(call.name, file_error)
            # An encrypted or oversized file is not a failure of the tool. Neither is any file
            # from an MCP server, since servers commonly mislabel content.
            is_invalid = isinstance(file_error, MediaFetchError | InvalidMediaError)
            if is_invalid and getattr(file_error, "reason", "") != "locked" and origin != "mcp":
                success = False
        if embedded_files:
            parts += await self.ingest_embedded_files(embedded_files, origin, call.name)
        message = Message("tool", parts, generate_id(), origin, call.id, call.name, success)
        return self._redactor.annotate_message(message)

    async def ingest_embedded_files(
        self, files: Sequence[Attachment], origin: Origin, tool_name: str
    ) -> IngestedParts:
        """Ingest the files that were found in a result's text. They never fail the call."""
        parts, errors = await self._ingestor.ingest_with_placeholders(files, origin, tool_name)
        for error in errors:
            self._report_unusable(tool_name, error)
        return parts

    def _report_unusable(self, tool_name: str, error: Exception) -> None:
        notice = f"A file from {tool_name} could not be used. {error}"
        self._entries.add_notice(NoticeCode.UNUSABLE, notice, warn=True)


def make_failure(text: str) -> ToolOutput:
    return ToolOutput(text, success=False)


def format_error(error: BaseException) -> str:
    """Format an exception for the model and the journal, without payloads, paths or URLs."""
    is_builtin = (
        isinstance(error, FoveateError | InvalidArgumentsError) or type(error) is LookupError
    )
    text = str(error) if is_builtin else f"{type(error).__name__}: {error}"
    if isinstance(error, OSError) and isinstance(error.filename, str):
        text = f"{type(error).__name__}: {error.strerror}: {os.path.basename(error.filename)!r}"
    return replace_surrogates(scrub_error_text(text[: 4 * _MAX_ERROR_LENGTH])[:_MAX_ERROR_LENGTH])


def serialize_result(value: Any) -> tuple[Content, ...]:
    """Return `value` as text and attachments, or raise `TypeError` if it is neither."""
    if isinstance(value, ToolOutput):
        return (*serialize_result(value.result), *to_contents(value.parts))
    if isinstance(value, Content):
        return (value,)
    if isinstance(value, list | tuple) and any(isinstance(v, Attachment | MediaRef) for v in value):
        return tuple(content for item in value for content in serialize_result(item))
    if value is None:
        return ()
    try:
        return (pydantic_core.to_json(_to_builtins(value), inf_nan_mode="strings").decode(),)
    except (pydantic_core.PydanticSerializationError, RecursionError):
        message = f"The result, a {type(value).__name__}, is not JSON serialisable."
        raise TypeError(message) from None


def _to_builtins(value: Any) -> Any:
    """Reject bytes at any depth, because the JSON encoder would put them in the journal as text."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, bytes | bytearray | memoryview | Attachment | MediaRef):
        raise TypeError(
            "Bytes and attachments are not JSON serialisable. "
            "Return ToolOutput(result, parts=[attach(...)])."
        )
    if isinstance(value, BaseModel):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_to_builtins(key): _to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque | Iterator):
        return [_to_builtins(item) for item in value]
    return value
