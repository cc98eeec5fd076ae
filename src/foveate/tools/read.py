"""The built-in `read` tool, which gives a model read access to selected directories."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

from pydantic import Field

from foveate.core.attachments import Attachment
from foveate.core.errors import MediaLimitError
from foveate.core.messages import ToolOutput
from foveate.guardrails.secret_detection import PRIVATE_KEY_REGEX
from foveate.media import formats
from foveate.media.base64_files import replace_embedded_files
from foveate.tools.allowed_directories import AllowedDirectories, PathDeniedError
from foveate.tools.tool import Tool, tool

_DEFAULT_LINE_LIMIT = 500
_MAX_PAGE_CHARS = 40_000
_MAX_EMBEDDED_FILES_PER_PAGE = 20
_RTF_SIGNATURE = b"{\\rtf"
_EMBEDDED_FILE_MARKER = re.compile(r"\[(embedded file \d+)\]")
_TABLE_SEPARATOR = re.compile(r" *\|? *:?-+:? *\|[ :|-]*")
# UTF-32 precedes UTF-16, because their little-endian marks start with the same two bytes.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class _EncodingError(ValueError):
    """The `encoding` argument is unknown, or is not the encoding of the file."""


def read(
    *directories: str | os.PathLike[str], include_hidden: bool = False, encoding: str | None = None
) -> Tool:
    """Create a tool that lists directories and reads files under `directories`.

    The tool rejects any path that resolves outside them, whether through `..` or a symlink.

    Args:
        *directories: The readable directories. With one directory, the model's paths are relative
            to that directory. With several, each path starts with a directory's name.
        include_hidden: Whether the model may list and read files and directories whose name
            starts with a dot, such as `.env` and `.git`.
        encoding: The encoding of text files that are not Unicode, such as "cp1252". By default
            it is guessed, with a notice. The model can also pass an encoding for one file.

    Returns:
        An idempotent tool named `read`.

    Raises:
        ValueError: `directories` is empty, one of its items is not a directory, or `encoding`
            is unknown.
    """
    allowed = AllowedDirectories(directories, include_hidden=include_hidden)
    _validate_encoding(fallback_encoding := encoding)

    @tool(idempotent=True, name="read")
    def read_path(
        path: str = ".",
        offset: Annotated[int, Field(ge=1)] = 1,
        limit: Annotated[int, Field(ge=1)] = _DEFAULT_LINE_LIMIT,
        encoding: str | None = None,
    ) -> ToolOutput:
        """Read a file (text, image, PDF, office document, audio or video) or list a directory.

        Args:
            path: A relative path. "." lists the top level.
            offset: For text or a listing, the first line to return, counted from 1.
            limit: For text or a listing, the maximum number of lines to return.
            encoding: For text that is not UTF-8, its encoding, such as "cp1252".
        """
        try:
            _validate_encoding(encoding)
            if len(allowed.roots) > 1 and not Path(path).parts:
                names = (f"{name}/" for name in allowed.roots)
                return ToolOutput(_format_page(names, offset, limit))
            if (resolved := allowed.resolve_path(path)).is_dir():
                return ToolOutput(_format_page(_list_directory(allowed, resolved), offset, limit))
            data = allowed.read_bytes(resolved)
            if (text := _decode_text(data, encoding, fallback_encoding)) is None:
                return _read_as_attachment(data, resolved.name)
            return _read_lines(text, resolved.suffix.lower() in (".csv", ".tsv"), offset, limit)
        except (PathDeniedError, MediaLimitError, _EncodingError) as error:
            problem = str(error)
        except OSError as error:
            problem = f"Cannot read that path: {(error.strerror or 'it failed').lower()}."
        except ValueError:
            problem = "That is not a valid path."
        return ToolOutput(problem, success=False)

    return read_path


def _validate_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        message = f"encoding must be a text encoding, such as 'cp1252', got {encoding!r}."
        raise _EncodingError(message) from None


def _decode_text(data: bytes, encoding: str | None, fallback_encoding: str | None) -> str | None:
    """Return the text of a file, or None if a converter must process it or guess its encoding."""
    if detected := formats.detect_format(data):
        # The source of an SVG image is useful, but must not be sent with its metadata.
        if detected.media_type != formats.SVG or re.search(rb"[<:]metadata\b|xmpmeta", data):
            return None
    elif data.startswith(_RTF_SIGNATURE):
        return None
    marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks))
    candidates = [encoding] if encoding else [next(marked, "utf-8"), fallback_encoding]
    for candidate in filter(None, candidates):
        try:
            text = data.decode(candidate)
        except UnicodeError:
            if encoding:
                message = f"The file is not valid {encoding}. Pass another encoding, or none."
                raise _EncodingError(message) from None
        else:
            # A binary file has NUL characters. ISO 2022 text is valid UTF-8, with escape sequences.
            if "\0" not in text and "\x1b$" not in text:
                return text.removeprefix("\ufeff")
    return None


def _read_as_attachment(data: bytes, name: str) -> ToolOutput:
    if b"\0" in data or data.startswith(_RTF_SIGNATURE) or formats.detect_format(data):
        return ToolOutput(parts=[Attachment(data, name=name)])
    # This is text in an unknown encoding. Latin-1 maps bytes to characters without loss.
    text, _ = _extract_embedded_files(data.decode("latin-1"))
    message = (
        "[The file is not UTF-8, so its encoding is guessed. If the text is wrong, or to get "
        "numbered lines and any embedded files, read it again with encoding=.]"
    )
    return ToolOutput(message, [Attachment(text.encode("latin-1"), name=name)])


def _read_lines(text: str, is_csv: bool, offset: int, limit: int) -> ToolOutput:
    """Return one page of numbered lines, with the files embedded in those lines as attachments."""
    text, files = _extract_embedded_files(text)
    lines = _iter_lines(io.StringIO(text, newline=None))
    page = _format_page((f"{n}\t{line}" for n, line in enumerate(lines, 1)), offset, limit)
    if not page.startswith("["):
        page = _find_table_header(text, is_csv, offset) + _add_key_delimiters(page, text, offset)
    names = [name for name in dict.fromkeys(_EMBEDDED_FILE_MARKER.findall(page)) if name in files]
    if len(names) > _MAX_EMBEDDED_FILES_PER_PAGE:
        page += (
            f"\n[These lines embed {len(names):,} files. Only the first "
            f"{_MAX_EMBEDDED_FILES_PER_PAGE} are attached. Read fewer lines for the others.]"
        )
    parts = [Attachment(files[name], name=name) for name in names[:_MAX_EMBEDDED_FILES_PER_PAGE]]
    return ToolOutput(page, parts)


def _extract_embedded_files(text: str) -> tuple[str, dict[str, bytes]]:
    """Return `text` with a marker in place of each embedded file, and the media files by name."""
    names: dict[bytes, str] = {}

    def make_marker(data: bytes) -> str:
        if not formats.detect_format(data):
            return "[base64 omitted: it is not an image, PDF, audio or video]"
        return f"[{names.setdefault(data, f'embedded file {len(names) + 1}')}]"

    text = replace_embedded_files(text, make_marker)
    return text, {name: data for data, name in names.items()}


def _find_table_header(text: str, is_csv: bool, offset: int) -> str:
    """Return the numbered header line of a table that starts before line `offset` and includes it.

    The model needs the header to interpret the rows, and so does the `PII` guardrail.
    """
    header = previous_line = ""
    for number, line in enumerate(_iter_lines(io.StringIO(text, newline=None)), 1):
        if is_csv:
            return f"1\t{line}\n" if offset > 1 else ""
        if _TABLE_SEPARATOR.fullmatch(line) and previous_line:
            header = f"{number - 1}\t{previous_line}\n"
        elif "|" not in line:
            header = ""
        if number == offset:
            break
        previous_line = line
    return header


def _add_key_delimiters(page: str, text: str, offset: int) -> str:
    """Add the BEGIN or END line of a private key that `page` contains only in part.

    `SecretDetection` recognises a key by those lines.
    """
    if "PRIVATE KEY" not in text:
        return page
    lines = page.split("\n")
    footer = [lines.pop()] if lines[-1].startswith("[") else []
    last_number = offset + len(lines) - 1
    text = io.StringIO(text, newline=None).read()
    position, end_number = 0, 1
    for key in re.finditer(PRIVATE_KEY_REGEX, text):
        begin_number = end_number + text.count("\n", position, key.start())
        position, end_number = key.end(), begin_number + key[0].count("\n")
        if begin_number < offset <= end_number:
            lines.insert(0, f"{begin_number}\t{key['begin']}")
        if key["end"] and begin_number <= last_number < end_number:
            lines.append(f"{end_number}\t{key['end']}")
    return "\n".join(lines + footer)


def _list_directory(allowed: AllowedDirectories, directory: Path) -> Iterator[str]:
    for entry in allowed.list_directory(directory):
        if os.path.isdir(entry):
            yield f"{entry.name}/"
        elif os.path.isfile(entry):
            yield f"{entry.name} ({entry.stat().st_size:,} bytes)"


def _iter_lines(text: IO[str]) -> Iterator[str]:
    """Yield each line, truncated to `_MAX_PAGE_CHARS` with a count of the omitted characters."""
    while line := text.readline(_MAX_PAGE_CHARS):
        omitted, rest = 0, line
        while not rest.endswith("\n") and (rest := text.readline(_MAX_PAGE_CHARS)):
            omitted += len(rest.rstrip("\n"))
        yield line.rstrip("\n") + (
            f" [the line has {omitted:,} more characters]" if omitted else ""
        )


def _format_page(lines: Iterator[str], offset: int, limit: int) -> str:
    """Format up to `limit` lines from line `offset`, followed by the offset of the next page."""
    page: list[str] = []
    size = line_count = 0
    for line_count, line in enumerate(lines, 1):
        if offset <= line_count < offset + limit:
            size += len(line) + 1
            if size <= _MAX_PAGE_CHARS or not page:
                page.append(line)
    if not page:
        return f"[It has only {line_count:,} lines.]" if line_count else "[It is empty.]"
    if (next_offset := offset + len(page)) <= line_count:
        remaining = line_count - next_offset + 1
        page.append(f"[{remaining:,} more lines. Continue with offset={next_offset}.]")
    return "\n".join(page)
