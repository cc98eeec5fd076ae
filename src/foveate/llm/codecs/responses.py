"""The codec for the OpenAI Responses API. Requests set `store` to false."""

import hashlib

from msgspec.structs import replace

from foveate.core.attachments import Image
from foveate.core.computer import COMPUTER_TOOL_NAME
from foveate.core.messages import Reasoning, ServerToolResult, StopReason, ToolCall
from foveate.core.request import (
    Media,
    NativeToolSpec,
    Outcome,
    Reply,
    Request,
    ServerBlock,
    ServerToolFiles,
    Turn,
)
from foveate.core.sanitize import escape_frame_tags, replace_surrogates
from foveate.llm.codecs import openai
from foveate.llm.codecs.decoding import Decoder, JsonObject, ReplyPart, build_tool_call
from foveate.llm.codecs.encoding import (
    Base64Payload,
    Codec,
    CodecOptions,
    UserContent,
    build_function_schemas,
    build_pdf_filename,
    encode_json,
    get_parts_with_error_marker,
    join_text,
    normalize_call_id,
    omit_empty,
    open_output_frame,
    split_tool_media,
)
from foveate.llm.codecs.framing import Framing
from foveate.llm.codecs.native import server_results
from foveate.llm.codecs.native.computer_calls import convert_openai_call
from foveate.llm.codecs.native.declarations import declare_openai_tool
from foveate.llm.codecs.schemas import build_system_prompt_with_schema
from foveate.llm.error_classification import classify_error
from foveate.llm.reasoning_efforts import is_reasoning_model

_CALL_ID_PATTERN = r"[\w.:-]{1,64}"
_INCOMPLETE_STOP_REASONS: dict[str, StopReason] = {
    "max_output_tokens": "max_tokens",
    "content_filter": "content_filter",
}
_SERVER_TOOL_ITEM_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "mcp_call",
)
# A `computer_call_output` requires an image. This grey 32x32 PNG replaces an absent screenshot.
_BLANK_SCREENSHOT_URL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAAAAABWESUoAAAAFklEQVR42mNoIAAY"
    "RhWMKhhVMFIVAABCAAAfN5c2AAAAAABJRU5ErkJggg=="
)
# These items record the model's or the server's own work, so they are not part of the answer.
_REPLAYED_ITEM_TYPES = (
    "reasoning",
    "compaction",
    *_SERVER_TOOL_ITEM_TYPES,
    "mcp_list_tools",
    "tool_search_call",
    "tool_search_output",
)


class ResponsesDecoder(Decoder):
    """Parses Responses API responses.

    The `data` of a `Reasoning` part contains a complete output item under "item", or the id and
    phase of the following part under "next". A commentary message is not part of the answer, so it
    is also a `Reasoning` part, which has the key "commentary".
    """

    def __init__(self, framing: Framing | None = None) -> None:
        super().__init__(framing)
        self._items: list[JsonObject] = []
        self._response: JsonObject | None = None
        self._is_commentary = False

    def handle_event(self, event: JsonObject) -> None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                (self.emit_reasoning if self._is_commentary else self.emit_text)(event["delta"])
            case "response.output_item.added":
                self._is_commentary = event["item"].get("phase") == "commentary"
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.emit_reasoning(event["delta"])
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.emit_reasoning("\n\n")
            case "response.output_item.done":
                self._items.append(item := event["item"])
                if item.get("type") in _SERVER_TOOL_ITEM_TYPES:
                    for part in server_results.decode_openai_item(item, False):
                        self.emit_server_part(part)
            case "response.completed" | "response.incomplete":
                self._response, self.done = event["response"], True
            case "response.failed":
                raise classify_error(event["response"].get("error"))

    def handle_body(self, body: JsonObject) -> None:
        if body.get("status") in (None, "completed", "incomplete"):
            self._response = body
            for item in body["output"]:
                self.emit_reasoning(_get_reasoning_text(item))

    def get_raw_reply(self) -> JsonObject:
        return self._response or {}

    def finish_reply(self) -> Reply | None:
        if (response := self._response) is None:
            return None
        stop_reason: StopReason = "end_turn"
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            stop_reason = _INCOMPLETE_STOP_REASONS.get(reason or "", "other")
        # An item that `max_output_tokens` truncated may appear only in the final response.
        items = response["output"] = max(self._items, response.get("output") or [], key=len)
        parts: list[ReplyPart] = []
        has_reasoning = has_reasoning_item = False
        # If the model ends its turn after commentary alone, that commentary is the answer.
        is_only_commentary = stop_reason == "end_turn" and all(
            item["type"] in _REPLAYED_ITEM_TYPES or item.get("phase") == "commentary"
            for item in items
        )
        for item in items:
            item_type = item["type"]
            has_reasoning_item |= item_type == "reasoning"
            if item_type in ("message", "function_call") and (has_reasoning or item.get("phase")):
                item_metadata = {
                    "type": item_type,
                    "id": item.get("id"),
                    "phase": item.get("phase"),
                }
                parts.append(Reasoning(data={"next": omit_empty(item_metadata)}))
            if item_type == "message":
                for block in item["content"]:
                    if block.get("refusal"):
                        stop_reason = "refusal"
                    elif "text" not in block:
                        self.report_unknown_block(block.get("type"))
                text = _get_message_text(item)
                is_commentary = item.get("phase") == "commentary" and not is_only_commentary
                annotations = [] if is_commentary else _decode_annotations(item, parts)
                parts.append(Reasoning(text, {"commentary": True}) if is_commentary else text)
                parts += annotations
            elif item_type == "computer_call":
                parts.append(convert_openai_call(item | {"follows_reasoning": has_reasoning_item}))
            elif item_type in _SERVER_TOOL_ITEM_TYPES:
                has_reasoning = True
                parts += server_results.decode_openai_item(item, has_reasoning_item)
            elif item_type == "function_call":
                parts.append(
                    build_tool_call(item["name"], item.get("arguments"), item.get("call_id"))
                )
            elif item_type in _REPLAYED_ITEM_TYPES:
                has_reasoning = True
                parts.append(Reasoning(_get_reasoning_text(item), {"item": item}))
            else:
                # The API accepts a generated image as input only if the response was stored, and
                # another call only with its output. The preceding reasoning depends on this item.
                if (
                    parts
                    and isinstance(last := parts[-1], Reasoning)
                    and "item" in (last.data or {})
                ):
                    parts[-1] = Reasoning(last.text)
                if item_type != "image_generation_call":
                    self.report_unknown_block(item_type)
                elif item.get("result"):
                    parts.append(Image.from_base64(item["result"]))
        usage = openai.parse_usage(response.get("usage") or {}, "input", "output")
        actions = (item.get("action") or {} for item in items if item["type"] == "web_search_call")
        if usage and (count := sum(a.get("type", "search") == "search" for a in actions)):
            usage = replace(usage, web_searches=count)
        return self.build_reply(parts, stop_reason, usage)


class ResponsesCodec(Codec):
    """Encodes Responses API requests. `native_tool_media` puts media inside tool results."""

    name = "responses"
    turns_key = "input"
    decoder_class = ResponsesDecoder

    def __init__(
        self, options: CodecOptions, native_tool_media: bool = True, cache_key: str | bool = False
    ) -> None:
        super().__init__(options)
        self._native_tool_media, self._cache_key = native_tool_media, cache_key

    def declare_native_tool(self, spec: NativeToolSpec, request: Request) -> JsonObject | None:
        return declare_openai_tool(spec, self.options.model)

    def complete_reply(self, reply: Reply, request: Request) -> Reply:
        results = (p.result if isinstance(p, ServerToolFiles) else p for p in reply.parts)
        containers = {p.container for p in results if isinstance(p, ServerToolResult)} - {""}
        if not containers or not reply.usage:
            return reply
        parts = (part for turn in request.turns for part in turn.parts)
        containers -= {part.container for part in parts if isinstance(part, ServerBlock)}
        return replace(reply, usage=replace(reply.usage, code_containers=len(containers)))

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        model, thinking = self.options.model, self.get_thinking(request)
        is_schema_enforced = openai.enforces_schemas(model)
        output = None
        if request.output_schema and is_schema_enforced:
            output = {
                "format": {
                    "type": "json_schema",
                    **openai.build_output_format(request.output_schema),
                }
            }
        effort = self.get_configured_effort(request) or effort
        max_tokens = self.get_max_tokens(request)
        native_tools = self.declare_native_tools(request)
        included = ["reasoning.encrypted_content"] if is_reasoning_model(model) or effort else []
        included += ["code_interpreter_call.outputs"] if "code_execution" in native_tools else []
        is_preview = native_tools.get(COMPUTER_TOOL_NAME, {}).get("type") == "computer_use_preview"
        return {
            "model": model,
            "stream": True,
            "store": False,
            "include": included,
            "truncation": "auto" if is_preview else None,  # That tool version requires it.
            "max_output_tokens": max_tokens and max(max_tokens, 16),  # The API's minimum is 16.
            "temperature": self.options.temperature,
            "reasoning": effort
            and omit_empty({"effort": effort, "summary": "auto" if thinking else ""}),
            "prompt_cache_key": openai.resolve_cache_key(request, self._cache_key),
            "text": output,
            "tools": [
                {"type": "function", **schema, "strict": False}
                for schema in build_function_schemas(request, native_names=native_tools)
            ]
            + list(native_tools.values()),
            "instructions": request.system
            if is_schema_enforced
            else build_system_prompt_with_schema(request),
        }

    def encode_turn(self, turn: Turn) -> list[JsonObject]:
        if turn.role == "user":
            return [self._encode_user_message(turn.contents)]
        if turn.role == "assistant":
            return _encode_assistant_turn(turn)
        outcomes, deferred_content = split_tool_media(
            turn,
            _CALL_ID_PATTERN,
            lambda outcome, media: (
                _is_native(outcome) or (self._native_tool_media and media.kind != "audio")
            ),
        )
        items: list[JsonObject] = []
        for outcome in outcomes:
            if _is_native(outcome):
                items.append(_encode_computer_output(outcome, deferred_content))
                continue
            parts = get_parts_with_error_marker(outcome)
            has_media = any(isinstance(part, Media) for part in parts)
            output = list(map(self._encode_part, parts)) if has_media else join_text(parts)
            items.append(
                {"type": "function_call_output", "call_id": outcome.call_id, "output": output}
            )
        return [*items, self._encode_user_message(deferred_content)] if deferred_content else items

    def _encode_user_message(self, parts: list[UserContent]) -> JsonObject:
        return {"type": "message", "role": "user", "content": list(map(self._encode_part, parts))}

    def _encode_part(self, part: UserContent) -> JsonObject:
        if isinstance(part, str):
            return {"type": "input_text", "text": part}
        url = Base64Payload(part, as_url=True)
        if part.kind == "image":
            return {"type": "input_image", "image_url": url, "detail": part.detail or "auto"}
        if part.kind == "pdf":
            return {"type": "input_file", "filename": build_pdf_filename(part), "file_data": url}
        if part.kind == "audio":
            return {"type": "input_audio", "audio_url": url}
        raise self.build_unsupported_media_error(part)


def _is_native(outcome: Outcome) -> bool:
    return bool(outcome.call and outcome.call.native)


def _encode_computer_output(outcome: Outcome, deferred_content: list[UserContent]) -> JsonObject:
    """The item has no text field, so an error or a placeholder is added to `deferred_content`."""
    assert outcome.call and outcome.call.native
    images = [part for part in outcome.parts if isinstance(part, Media) and part.kind == "image"]
    if not images or not outcome.success:
        text = escape_frame_tags(join_text(get_parts_with_error_marker(outcome)))
        text += "" if images else "\nThe blank image is not the screen."
        frame = open_output_frame(outcome.name, outcome.call_id)
        deferred_content.append(f"{frame}\n{text}\n</tool_output>")
    url = Base64Payload(images[-1], as_url=True) if images else _BLANK_SCREENSHOT_URL
    return omit_empty(
        {
            "type": "computer_call_output",
            "call_id": outcome.call_id,
            "output": {"type": "computer_screenshot", "image_url": url},
            # A call with safety checks retains its native form only if a person approved it.
            "acknowledged_safety_checks": outcome.call.native.get("pending_safety_checks"),
        }
    )


def _decode_annotations(item: JsonObject, earlier_parts: list[ReplyPart]) -> list[ReplyPart]:
    offset = len(replace_surrogates(join_text(earlier_parts, "")))
    has_files = any(isinstance(part, ServerToolFiles) for part in earlier_parts)
    return list(server_results.decode_openai_annotations(item, offset, has_files))


def _detach_item(item: JsonObject) -> JsonObject:
    """Replace the id, which the API rejects without the reasoning item that preceded it."""
    digest = hashlib.sha256(item["id"].encode()).hexdigest()[:48]
    return item | {"id": f"{item['id'].partition('_')[0]}_{digest}"}


def _get_message_text(item: JsonObject) -> str:
    return "".join(block.get("text") or block.get("refusal") or "" for block in item["content"])


def _get_reasoning_text(item: JsonObject) -> str:
    if item.get("phase") == "commentary" and item["type"] == "message":
        return _get_message_text(item)
    if item["type"] != "reasoning":
        return ""
    return "\n\n".join(block["text"] for block in item.get("summary") or item.get("content") or ())


def _encode_assistant_turn(turn: Turn) -> list[JsonObject]:
    """Encode an assistant turn as input items.

    The API rejects a reasoning item without the item that followed it, and rejects the id of that
    following item without the reasoning item.
    """
    items: list[JsonObject] = []
    item_metadata: JsonObject = {}
    has_reasoning = False
    for part in turn.parts:
        if isinstance(part, Reasoning) and (part.data or {}).get("commentary"):
            part = part.text
        if isinstance(part, ServerBlock) and "citation" in part.data:
            if items and items[-1]["type"] == "message" and "id" in items[-1]:
                items[-1]["content"][0]["annotations"].append(part.data["citation"])
            continue
        if isinstance(part, ServerBlock):
            item = server_results.restore_files(part, Base64Payload)["item"]
            if part.container or "container_id" not in item:
                is_orphan = part.data["follows_reasoning"] and not has_reasoning
                items.append(_detach_item(item) if is_orphan else item)
                continue
            # The container has expired, so the item and the reasoning bound to it are rejected.
            while items and items[-1]["type"] == "reasoning":
                items.pop()
            part, has_reasoning = f"{item.get('code') or ''}{part.text}" or "[I ran code.]", False
        if isinstance(part, ToolCall) and part.native:
            item = {"pending_safety_checks": [], **part.native, "status": "completed"}
            item["call_id"] = normalize_call_id(part.id, _CALL_ID_PATTERN)
            is_orphan = item.pop("follows_reasoning") and not has_reasoning
            items.append(_detach_item(item) if is_orphan else item)
            continue
        if isinstance(part, Reasoning):
            item_metadata = (part.data or {}).get("next", {})
            item = (part.data or {}).get("item")
            if item and item["type"] != "reasoning":
                items.append(item)
            elif item and (item.get("encrypted_content") or item.get("content")):
                reasoning_fields = {
                    key: item.get(key) for key in ("type", "id", "content", "encrypted_content")
                }
                items.append(omit_empty(reasoning_fields) | {"summary": item.get("summary") or []})
                has_reasoning = True
            elif not item_metadata:
                has_reasoning = False
            continue
        item_type = "function_call" if isinstance(part, ToolCall) else "message"
        item_metadata = item_metadata if item_metadata.get("type") == item_type else {}
        item = omit_empty(
            {"type": item_type, "id": item_metadata.get("id") if has_reasoning else None}
        )
        if isinstance(part, ToolCall):
            item |= {"call_id": normalize_call_id(part.id, _CALL_ID_PATTERN), "name": part.name}
            item["arguments"] = encode_json(part.params).decode()
        else:
            item |= omit_empty(
                {"role": "assistant", "content": part, "phase": item_metadata.get("phase")}
            )
            if "id" in item:
                block: JsonObject = {"type": "output_text", "text": part, "annotations": []}
                item |= {"status": "completed", "content": [block]}
        items.append(item)
        item_metadata = {}
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    if not any(item["type"] == "reasoning" for item in items):
        # DeepSeek rejects a message between two function calls.
        items.sort(key=lambda item: item["type"] == "function_call")
    return items
