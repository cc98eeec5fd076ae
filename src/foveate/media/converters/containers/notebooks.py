"""Reads Jupyter notebooks as Markdown, with each cell's outputs after its source."""

import re
from typing import Any

import msgspec

from foveate.core.attachments import Attachment
from foveate.core.errors import InvalidMediaError
from foveate.media.converters import text
from foveate.media.converters.html import read_html
from foveate.media.document_content import DocumentContent
from foveate.media.formats import is_bitmap

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_TYPES = ("text/markdown", "text/latex", "text/plain")


class _Output(msgspec.Struct):
    text: str | list[str] = ""
    data: dict[str, Any] = {}
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = []


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""
    outputs: list[_Output] = []
    attachments: dict[str, dict[str, Any]] | None = None


class _Notebook(msgspec.Struct):
    cells: list[_Cell]
    metadata: dict[str, Any] = {}


def read_notebook(source: str) -> DocumentContent | None:
    """Return None if `source` is not a valid notebook of format 4."""
    try:
        notebook = msgspec.json.decode(source, type=_Notebook)
    except msgspec.DecodeError:
        return None
    language_info = notebook.metadata.get("language_info")
    language = _join_lines(language_info.get("name")) if isinstance(language_info, dict) else ""
    content, blocks = DocumentContent(""), []
    for number, cell in enumerate(notebook.cells, 1):
        cell_source = "".join(cell.source)
        blocks.append(f"[Cell {number}: {cell.cell_type}]")
        blocks.append(
            _format_code(cell_source, language) if cell.cell_type == "code" else cell_source
        )
        blocks += [_format_bundle(bundle, content) for bundle in (cell.attachments or {}).values()]
        blocks += [f"Output:\n{_format_output(output, content)}" for output in cell.outputs]
    content.text = "\n\n".join(filter(None, blocks))
    return text.extract_embedded_files(content)


def _join_lines(value: object) -> str:
    """Join a string or a list of strings. Some kernels write other JSON values instead."""
    lines = value if isinstance(value, list) else [value]
    return "".join(str(line) for line in lines if line is not None)


def _format_code(source: str, language: str = "") -> str:
    longest_run = max(map(len, re.findall("`+", source)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{source.rstrip()}\n{fence}"


def _format_output(output: _Output, content: DocumentContent) -> str:
    if output.data:
        return _format_bundle(output.data, content)
    error = "\n".join(output.traceback) or (output.ename and f"{output.ename}: {output.evalue}")
    return _format_code(_ANSI_ESCAPE.sub("", error or "".join(output.text)))


def _add_file(data: bytes, content: DocumentContent) -> int:
    """Add `data` once, and return its number. Bitmaps and other files are numbered separately."""
    if data not in content.files:
        content.files.append(data)
    is_image = is_bitmap(data)
    return [file for file in content.files if is_bitmap(file) == is_image].index(data) + 1


def _format_bundle(bundle: dict[str, Any], content: DocumentContent) -> str:
    """Format the representation that Jupyter displays, out of several equivalent ones."""
    for media_type in filter(bundle.__contains__, _IMAGE_TYPES):
        try:
            image = Attachment.from_base64(_join_lines(bundle[media_type])).data
        except InvalidMediaError:
            image = b""
        if is_bitmap(image):
            return f"[image {_add_file(image, content)}]"
    if "image/svg+xml" in bundle:
        svg = _join_lines(bundle["image/svg+xml"]).encode()
        return f"[embedded file {_add_file(svg, content)}]"
    page = read_html(_join_lines(bundle.get("text/html")), extract_files=False)
    if page and page.text.strip():
        content.unconverted += page.unconverted
        return page.text
    if "application/json" in bundle:
        return _format_code(msgspec.json.encode(bundle["application/json"]).decode(), "json")
    if bundle.keys() - _TEXT_TYPES:
        content.unconverted["interactive output"] += 1
    plain = next((bundle[media_type] for media_type in _TEXT_TYPES if media_type in bundle), "")
    return _format_code(_join_lines(plain))
