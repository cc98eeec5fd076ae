"""Converts an MCP tool result to text, structured data and attachments.

Each base64 payload becomes one attachment, or one placeholder if it is invalid. A short marker
replaces every occurrence of the payload: in a content block, in structured content, and in text
that repeats either.
"""

import functools
import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from foveate.core.attachments import Attachment
from foveate.core.errors import FoveateError
from foveate.core.messages import ToolOutput
from foveate.media.base64_files import parse_encoded_file, replace_embedded_files

# A field that has a media type or a URI beside it needs no file signature.
_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n_-]{80,}+\Z")
_BASE64_LINE_BREAK = re.compile(r"(?=[\r\n\\])(?<=[A-Za-z0-9+/]{60})(?:\r?\n|(?:\\r)?\\n)")
# A shorter payload could occur in text by chance, so its repetitions are not replaced.
_MIN_REPEATED_LENGTH = 24


def repair_result(result: Any) -> None:
    """Replace the malformed content blocks of a raw JSON-RPC result with placeholders, in place.

    The SDK would otherwise reject the entire result.
    """
    if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):
        for index, block in enumerate(blocks):
            if isinstance(block, dict) and block.get("type") in ("image", "audio"):
                block["mimeType"] = block.get("mimeType") or ""
            try:
                _get_block_adapter().validate_python(block)
            except ValueError:
                placeholder = _format_placeholder("its form is not one that MCP has.")
                blocks[index] = {"type": "text", "text": placeholder}


def convert_result(result: dict[str, Any]) -> ToolOutput:
    """Convert a `CallToolResult`, dumped with the protocol's field names, to a `ToolOutput`."""
    extractor = _AttachmentExtractor()
    blocks, data = result.get("content", []), result.get("structuredContent")
    # Convert the blocks first, so that their payloads are recognised wherever they are repeated.
    texts = [extractor.convert_block(block) for block in blocks]
    # Server SDKs wrap a plain return value, or the blocks themselves, in an object with one field.
    wrapped = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else None
    if wrapped in (blocks, "\n".join(texts)):
        data = None
    if data is not None:
        # Server SDKs also repeat structured content as text, in one block or one block per item.
        parsed_texts = [_parse_json_or_text(text) for text in texts]
        if parsed_texts in (wrapped, data) or texts in (wrapped, data):
            texts = []
        pairs = zip(texts, parsed_texts, strict=False)
        texts = [text for text, parsed in pairs if parsed not in (data, wrapped)]
        data = extractor.replace_payloads(data)
    text = "\n".join(extractor.replace_payloads(text) for text in texts)
    value = text if data is None else {"text": text, "data": data} if text else data
    return ToolOutput(value, extractor.attachments, success=not result.get("isError"))


class _AttachmentExtractor:
    """Collects the distinct base64 payloads of one result, and replaces each with a marker."""

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._marker_by_bytes: dict[bytes, str] = {}
        self._marker_by_base64: dict[str, str] = {}

    def convert_block(self, block: dict[str, Any]) -> str:
        """Return the text that represents one content block."""
        if block["type"] == "text":
            return str(block["text"])
        if block["type"] == "resource_link":
            details = [block["name"], block.get("mimeType"), block.get("description")]
            uri = self.replace_payloads(block["uri"])
            return f"[link: {', '.join(filter(None, details))}] {uri}"
        item = block.get("resource", block)
        if "text" in item:
            uri = self.replace_payloads(item["uri"])
            return f"[resource: {uri}]\n{self.replace_payloads(item['text'])}"
        encoded = item.get("blob", item.get("data"))
        return self._extract_attachment(encoded, item.get("mimeType"), item.get("uri"))

    def replace_payloads(self, value: Any) -> Any:
        """Return a copy of the JSON `value` with a marker in place of each payload."""
        if isinstance(value, str):
            return self._replace_in_text(value)
        if isinstance(value, list):
            return [self.replace_payloads(item) for item in value]
        if not isinstance(value, dict):
            return value
        field = "data" if value.get("type") in ("image", "audio") else "blob"
        type_hint, uri, encoded = value.get("mimeType"), value.get("uri"), value.get(field)
        if (type_hint or uri) and isinstance(encoded, str) and _BASE64.match(encoded):
            value = value | {field: self._extract_attachment(encoded, type_hint, uri)}
        return {key: self.replace_payloads(item) for key, item in value.items()}

    def _replace_in_text(self, text: str) -> str:
        stripped = text.strip()
        if encoded := parse_encoded_file(stripped):
            return self._extract_attachment(encoded)
        if stripped.startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                if (replaced := self.replace_payloads(parsed := json.loads(text))) != parsed:
                    return json.dumps(replaced, ensure_ascii=False)
        return replace_embedded_files(self._replace_repetitions(text), self._attach_embedded_file)

    def _attach_embedded_file(self, data: bytes) -> str:
        return self._add_attachment(data) if data else _format_placeholder("its base64 is invalid.")

    def _add_attachment(self, data: bytes, **fields: Any) -> str:
        """Add `data` to `attachments` unless it is a duplicate, and return its marker."""
        if data not in self._marker_by_bytes:
            self.attachments.append(Attachment(data, **fields))
            self._marker_by_bytes[data] = f"[attachment {len(self.attachments)}]"
        return self._marker_by_bytes[data]

    def _replace_repetitions(self, text: str) -> str:
        if not self._marker_by_base64:
            return text
        marked = unwrapped = _unwrap_base64(text)
        for encoded, marker in self._marker_by_base64.items():
            marked = marked.replace(encoded, marker)
        return text if marked == unwrapped else marked

    def _extract_attachment(self, encoded: str, type_hint: Any = None, uri: Any = None) -> str:
        """Decode `encoded`, add it to `attachments`, and return its marker."""
        try:
            decoded = Attachment.from_base64(encoded)
        except FoveateError as error:
            marker = _format_placeholder(str(error))
        else:
            path = re.split("[?#]", uri)[0] if isinstance(uri, str) else ""
            name = None if path.startswith("data:") else unquote(path) or None
            type_hint = decoded.type_hint or (type_hint if isinstance(type_hint, str) else None)
            marker = self._add_attachment(decoded.data, type_hint=type_hint or None, name=name)
        payload = encoded.rpartition(",")[2]
        if len(payload) >= _MIN_REPEATED_LENGTH:
            for variant in (_unwrap_base64(payload).strip(), "".join(payload.split())):
                self._marker_by_base64[variant] = marker
        return marker


def _parse_json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _unwrap_base64(text: str) -> str:
    """Remove the line breaks and JSON escapes that can interrupt base64."""
    if "\n" not in text and "\\" not in text:
        return text
    return _BASE64_LINE_BREAK.sub("", text.replace("\\/", "/"))


def _format_placeholder(reason: str) -> str:
    return f"[an item from MCP could not be used: {reason[0].lower()}{reason[1:].rstrip('.')}]"


@functools.cache
def _get_block_adapter() -> Any:
    from mcp.types import ContentBlock
    from pydantic import TypeAdapter

    return TypeAdapter(ContentBlock)
