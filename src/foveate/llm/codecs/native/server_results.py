"""Converts the vendors' server tool blocks and citations to typed parts, and back.

A block is stored for replay to its issuer. Each file in it is replaced by a marker, so that the
bytes are stored as an attachment instead of in the journal.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from foveate.core.attachments import Attachment, File
from foveate.core.errors import FoveateError
from foveate.core.messages import ServerToolCall, ServerToolResult, SourceCitation
from foveate.core.request import Media, ServerBlock, ServerToolFiles

_Fields = dict[str, Any]
ServerPart = ServerToolCall | ServerToolResult | ServerToolFiles

_FILE_MARKER = "foveate_file"
_READABLE_KEYS = (
    *("title", "url", "retrievedUrl", "text", "data", "content", "source", "results", "sources"),
    *("stdout", "stderr", "logs", "output", "outputs", "lines", "error", "error_code"),
    *("error_message", "tool_references", "tool_name", "urlMetadata", "urlRetrievalStatus"),
)
_SPAN_KEYS = ("start_index", "end_index")
_FILE_KEYS = ("container_id", "file_id")
_GEMINI_TOOL_NAMES = {"GOOGLE_SEARCH_WEB": "web_search", "URL_CONTEXT": "web_fetch"}
_OPENAI_TOOL_NAMES = {"web_search_call": "web_search", "code_interpreter_call": "code_execution"}


class RemoteFile(File):
    """A file in the vendor's store. Its `url` is the path from which the provider downloads it."""

    __slots__ = ()


def decode_claude_call(block: _Fields, container: str = "") -> ServerToolCall:
    params = block.get("input") or {}
    return ServerToolCall(_get_claude_name(block["name"]), params, block["id"], block, container)


def decode_claude_result(block: _Fields, container: str = "") -> ServerPart:
    files: list[Attachment] = []
    block = _extract_files(block, files)
    embeds_files, content = bool(files), block.get("content")
    fields = content if isinstance(content, dict) else {}
    if fields.get("abort_reason", "") is None:
        del fields["abort_reason"]  # Responses have this field, but the request schema does not.
    if not files and isinstance(outputs := fields.get("content"), list):
        file_ids = (output["file_id"] for output in outputs if "file_id" in output)
        files += [RemoteFile(url=f"/v1/files/{quote(id, safe='')}/content") for id in file_ids]
    result = ServerToolResult(
        _get_claude_name(block["type"].removesuffix("_tool_result")),
        block["tool_use_id"],
        _get_readable_text(content),
        not (block.get("is_error") or fields.get("error_code") or fields.get("return_code")),
        embeds_files=embeds_files,
        data=block,
        container=container,
    )
    return ServerToolFiles(result, tuple(files)) if files else result


def decode_claude_citation(
    citation: _Fields, start: int, end: int, urls_by_title: dict[str, str]
) -> SourceCitation:
    title = citation.get("title") or citation.get("document_title")
    url = citation.get("url") or citation.get("source") or urls_by_title.get(title or "")
    # The other types index the request's documents, which an eviction renumbers.
    data = citation if citation.get("type") == "web_search_result_location" else None
    return SourceCitation(start, end, url, title, citation.get("cited_text"), data)


def decode_openai_item(item: _Fields, follows_reasoning: bool) -> list[ServerPart]:
    """Split an item, which has both a call and its result. The result carries it for replay."""
    files: list[Attachment] = []
    item = _extract_files(item, files)
    name = _OPENAI_TOOL_NAMES.get(item["type"]) or item.get("name") or item["type"]
    params = item.get("action") or {
        key: item[key] for key in ("code", "queries", "arguments") if key in item
    }
    result = ServerToolResult(
        name,
        item["id"],
        _get_readable_text([item, params.get("sources")]),
        item.get("status") != "failed" and not item.get("error"),
        embeds_files=bool(files),
        data={"item": item, "follows_reasoning": follows_reasoning},
        container=item.get("container_id") or "",
    )
    call = ServerToolCall(name, params, item["id"])
    return [call, ServerToolFiles(result, tuple(files)) if files else result]


def decode_openai_annotations(
    item: _Fields, offset: int, has_inline_files: bool
) -> Iterator[SourceCitation | RemoteFile]:
    """Yield the sources and files of a message whose text starts at `offset` in the answer."""
    paths, message_offset = set(), offset
    for block in item["content"]:
        length = len(block.get("text") or block.get("refusal") or "")
        for annotation in block.get("annotations") or ():
            indexes = (annotation.get(key, annotation.get("index", 0)) for key in _SPAN_KEYS)
            start, end = (offset + min(max(index, 0), length) for index in indexes)
            name = annotation.get("title") or annotation.get("filename")
            if annotation["type"] != "container_file_citation":
                data = annotation if offset == message_offset else None
                yield SourceCitation(start, end, annotation.get("url"), name, data=data)
            # An empty span refers to a displayed image, which the call's outputs already contain.
            elif start < end or not has_inline_files:
                container, file = (quote(annotation[key], safe="") for key in _FILE_KEYS)
                if (path := f"/containers/{container}/files/{file}/content") not in paths:
                    paths.add(path)
                    yield RemoteFile(url=path, name=name)
        offset += length


def decode_gemini_part(part: _Fields) -> ServerToolCall | ServerToolResult | None:
    if code := part.get("executableCode"):
        params = {"code": code.get("code", "")}
        return ServerToolCall("code_execution", params, code.get("id", ""), part)
    if result := part.get("codeExecutionResult"):
        output, success = result.get("output", ""), result.get("outcome") == "OUTCOME_OK"
        return ServerToolResult("code_execution", result.get("id", ""), output, success, data=part)
    if fields := part.get("toolCall") or part.get("toolResponse"):
        tool_type = fields.get("toolType", "")
        name, call_id = _GEMINI_TOOL_NAMES.get(tool_type, tool_type.lower()), fields.get("id", "")
        if "toolCall" in part:
            return ServerToolCall(name, fields.get("args") or {}, call_id, part)
        return ServerToolResult(
            name, call_id, _get_readable_text(fields.get("response")), data=part
        )
    return None


def list_gemini_queries(metadata: _Fields) -> list[str]:
    return list(dict.fromkeys(filter(None, metadata.get("webSearchQueries") or ())))


def decode_gemini_metadata(metadata: _Fields, reported_names: set[str]) -> list[ServerPart]:
    """Describe the searches and fetches that have no part of their own. They are not replayed."""
    parts: list[ServerPart] = []
    if (queries := list_gemini_queries(metadata)) and "web_search" not in reported_names:
        sources = "\n".join(
            filter(None, (f"{title} {url}" for url, title in _list_gemini_sources(metadata) if url))
        )
        parts.append(ServerToolCall("web_search", {"queries": queries}, "web_search"))
        parts.append(ServerToolResult("web_search", "web_search", sources))
    if (pages := metadata.get("urlMetadata")) and "web_fetch" not in reported_names:
        urls = [page.get("retrievedUrl") for page in pages]
        success = any(page.get("urlRetrievalStatus", "").endswith("SUCCESS") for page in pages)
        parts.append(ServerToolCall("web_fetch", {"urls": urls}, "web_fetch"))
        parts.append(ServerToolResult("web_fetch", "web_fetch", _get_readable_text(pages), success))
    return parts


def decode_gemini_citations(metadata: _Fields, answer: str) -> Iterator[SourceCitation]:
    sources, encoded = _list_gemini_sources(metadata), answer.encode(errors="replace")
    for support in metadata.get("groundingSupports") or ():
        segment = support.get("segment") or {}
        start, end = (
            len(encoded[: segment.get(key, 0)].decode(errors="ignore"))
            for key in ("startIndex", "endIndex")
        )
        # The byte offsets are relative to one part, and a reply may have several.
        text = segment.get("text")
        if text and answer[start:end] != text and text in answer:
            start = answer.find(text, start) if text in answer[start:] else answer.find(text)
            end = start + len(text)
        for index in support.get("groundingChunkIndices") or ():
            if 0 <= index < len(sources):
                yield SourceCitation(start, end, *sources[index])


def restore_files(block: ServerBlock, make_payload: Callable[[Media, bool], Any]) -> Any:
    """Return the block's data with each marker replaced by its file, or by text if it has none.

    `make_payload(media, as_url)` returns the value that the codec encodes as base64.
    """

    def restore_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(restore_value, value))
        if not isinstance(value, dict):
            return value
        if _FILE_MARKER not in value:
            return {key: restore_value(item) for key, item in value.items()}
        fields = dict(value)
        file = block.files[fields.pop(_FILE_MARKER)]
        text = file if isinstance(file, str) else f"[{file.id} is not shown.]"
        if "file_type" in fields:
            if isinstance(file, Media):
                return fields | {"content": make_payload(file, False), "file_type": file.kind}
            return fields | {"content": text, "file_type": "text"}
        if fields["type"] == "image":
            if isinstance(file, Media):
                return fields | {"url": make_payload(file, True)}
            return {"type": "logs", "logs": text}
        if isinstance(file, Media) and file.media_type == fields.get("media_type"):
            return fields | {"data": make_payload(file, False)}
        return {"type": "text", "media_type": "text/plain", "data": text}

    return restore_value(block.data) if block.files else block.data


def _extract_files(value: Any, files: list[Attachment]) -> Any:
    """Return a copy of `value` with markers instead of base64, and append the files to `files`."""
    match value:
        case list():
            return [_extract_files(item, files) for item in value]
        case {"type": "base64", "data": str()}:
            key = "data"
        case {"file_type": "image" | "pdf", "content": str()}:
            key = "content"
        case {"type": "image", "url": str(url)} if url.startswith("data:"):
            key = "url"
        case dict():
            return {name: _extract_files(item, files) for name, item in value.items()}
        case _:
            return value
    try:
        files.append(File.from_base64(value[key]))
    except FoveateError:
        files.append(File())  # Ingestion reports an empty file, and the reply remains usable.
    return {name: item for name, item in value.items() if name != key} | {
        _FILE_MARKER: len(files) - 1
    }


def _get_claude_name(name: str) -> str:
    return "code_execution" if name.endswith("code_execution") else name


def _list_gemini_sources(metadata: _Fields) -> list[tuple[str | None, str | None]]:
    chunks = metadata.get("groundingChunks") or ()
    sources = (next((v for v in chunk.values() if isinstance(v, dict)), {}) for chunk in chunks)
    return [(source.get("uri"), source.get("title")) for source in sources]


def _get_readable_text(value: Any) -> str:
    """Return the text of a result, without its ids and encrypted fields."""
    if isinstance(value, dict):
        value = [value[key] for key in _READABLE_KEYS if key in value]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_get_readable_text, value)))
    return value if isinstance(value, str) else ""
