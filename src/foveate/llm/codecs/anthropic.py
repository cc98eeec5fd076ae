"""The codec for the Anthropic Messages API."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from msgspec.structs import replace

from foveate.core.computer import COMPUTER_TOOL_NAME
from foveate.core.messages import Reasoning, ToolCall
from foveate.core.request import Media, NativeToolSpec, Outcome, Reply, Request, ServerBlock, Turn
from foveate.core.sanitize import replace_surrogates
from foveate.llm.codecs.decoding import (
    Decoder,
    JsonObject,
    ReplyPart,
    build_tool_call,
    build_usage,
    normalize_stop_reason,
)
from foveate.llm.codecs.encoding import (
    Base64Payload,
    Codec,
    CodecOptions,
    UserContent,
    build_function_schemas,
    build_pdf_filename,
    encode_json,
    is_server_tool,
    normalize_call_id,
    omit_empty,
    split_tool_media,
)
from foveate.llm.codecs.framing import Framing, decode_json
from foveate.llm.codecs.native import declarations, server_results
from foveate.llm.codecs.native.computer_calls import convert_claude_call
from foveate.llm.codecs.schemas import (
    build_strict_schema,
    build_system_prompt_with_schema,
    count_complex_properties,
)
from foveate.llm.error_classification import ModelOutputError
from foveate.llm.model_profiles import parse_claude_version
from foveate.llm.reasoning_efforts import list_efforts

CacheSetting = bool | Literal["5m", "1h"] | None

_CALL_ID_PATTERN = r"[a-zA-Z0-9_-]{1,64}"
_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
_MIN_THINKING_BUDGET = 1024
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
_REPLAYED_BLOCK_SUFFIXES = ("thinking", "compaction")
"""These blocks record the model's or the server's own work, so they are not part of the answer."""
_SERVER_SUFFIXES = ("_tool_use", "_tool_result")
_MAX_UNION_PROPERTIES = 16
_MAX_OPTIONAL_PROPERTIES = 24
_THINKING_TYPES_BY_EFFORT = {"none": "disabled", "between_tools": "between_tools"}


class MessagesDecoder(Decoder):
    """Parses Messages API responses."""

    def __init__(self, framing: Framing | None = None) -> None:
        super().__init__(framing)
        self._blocks: dict[int, JsonObject] = {}
        self._fragments: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._usage: JsonObject = {}
        self._stop_reason: str | None = None
        self._container = ""
        self._message_id: str | None = None

    def handle_event(self, event: JsonObject) -> None:
        match event.get("type"):
            case "content_block_delta":
                if name := _DELTA_FIELDS.get(event["delta"]["type"]):
                    self._fragments[event["index"]][name].append(fragment := event["delta"][name])
                    self._emit_deltas({name: fragment})
                elif citation := event["delta"].get("citation"):
                    block = self._blocks[event["index"]]
                    block["citations"] = [*(block.get("citations") or ()), citation]
            case "content_block_stop":
                if self._blocks.get(event["index"], {}).get("type", "").endswith(_SERVER_SUFFIXES):
                    self.emit_server_part(self._decode_block(event["index"]))
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                self._emit_deltas(event["content_block"])
            case "message_start":
                self._usage = event["message"].get("usage") or {}
                self._message_id = event["message"].get("id")
                self._read_container(event["message"])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
                self._read_container(event["delta"])
                self._usage |= omit_empty(event.get("usage") or {})
            case "message_stop":
                self.done = True

    def handle_body(self, body: JsonObject) -> None:
        self._blocks = dict(enumerate(body["content"]))
        self._message_id = body.get("id")
        self._read_container(body)
        for block in body["content"]:
            self._emit_deltas(block)
        self._stop_reason, self._usage = body["stop_reason"] or "end_turn", body.get("usage") or {}
        self.done = True

    def finish_reply(self) -> Reply | None:
        if not self.done or not self._stop_reason or self._fragments.keys() - self._blocks.keys():
            return None
        if self._stop_reason == "schema_enforcement_failed":
            raise ModelOutputError(self._stop_reason)
        get_count = self._usage.get
        cache_read, cache_write = (
            get_count("cache_read_input_tokens"),
            get_count("cache_creation_input_tokens"),
        )
        usage = build_usage(
            (get_count("input_tokens") or 0) + (cache_read or 0) + (cache_write or 0),
            get_count("output_tokens"),
            cache_read_input_tokens=cache_read,
            cache_creation_input_tokens=cache_write,
            cache_creation_1h_tokens=(get_count("cache_creation") or {}).get(
                "ephemeral_1h_input_tokens"
            ),
            reasoning_tokens=(get_count("output_tokens_details") or {}).get("thinking_tokens"),
            web_searches=(get_count("server_tool_use") or {}).get("web_search_requests"),
        )
        parts: list[ReplyPart] = []
        answer_length = 0
        for index, block in self._blocks.items():
            parts.append(part := self._decode_block(index))
            if isinstance(part, str):
                start, answer_length = answer_length, answer_length + len(replace_surrogates(part))
                parts += [
                    server_results.decode_claude_citation(
                        citation, start, answer_length, self._list_fetched_urls()
                    )
                    for citation in block.get("citations") or ()
                ]
        return self.build_reply(parts, normalize_stop_reason(self._stop_reason), usage)

    def get_raw_reply(self) -> JsonObject:
        return {"id": self._message_id, "content": list(self._blocks.values())}

    def _read_container(self, fields: JsonObject) -> None:
        self._container = (fields.get("container") or {}).get("id") or self._container

    def _list_fetched_urls(self) -> dict[str, str]:
        """Return the URL of each fetched document by its title, which is all a citation has."""
        urls = {}
        for block in self._blocks.values():
            match block.get("content"):
                case {"url": str(url), "content": {"title": str(title)}}:
                    urls[title] = url
        return urls

    def _emit_deltas(self, fields: JsonObject) -> None:
        self.emit_text(fields.get("text") if fields.get("type", "text") == "text" else None)
        self.emit_reasoning(fields.get("thinking"))

    def _decode_block(self, index: int) -> ReplyPart:
        block = self._blocks[index]
        for name, fragments in self._fragments.pop(index, {}).items():
            block[name] = (block.get(name) or "") + "".join(fragments)
        arguments = block.pop("partial_json", None)
        if block["type"] == "text":
            return block["text"]  # type: ignore[no-any-return]
        if block["type"] == "tool_use":
            call = build_tool_call(block["name"], arguments or block.get("input"), block.get("id"))
            block["input"], toolset_name = call.params, block.get("toolset_name")
            return replace(call, native={"toolset_name": toolset_name}) if toolset_name else call
        if block["type"].endswith("_tool_use"):
            if arguments:  # `max_tokens` may have truncated them.
                block["input"] = build_tool_call("", arguments, None).params
            return server_results.decode_claude_call(block, self._container)
        if block["type"].endswith("_tool_result"):
            return server_results.decode_claude_result(block, self._container)
        if arguments:
            block["input"] = decode_json(arguments)
        if not block["type"].endswith(_REPLAYED_BLOCK_SUFFIXES):
            self.report_unknown_block(block["type"])
        # These blocks must be sent back unchanged.
        data = dict(block)
        return Reasoning(data.pop("thinking", ""), data)


class MessagesCodec(Codec):
    """Encodes Messages API requests."""

    name = "messages"
    turns_key = "messages"
    decoder_class = MessagesDecoder

    def __init__(self, options: CodecOptions, cache: CacheSetting = None) -> None:
        super().__init__(options)
        self._claude_version = parse_claude_version(options.model)
        self._cache_control = build_cache_control(options.model, cache)

    def declare_native_tool(self, spec: NativeToolSpec, request: Request) -> JsonObject | None:
        return declarations.declare_claude_tool(spec, self.options.model, self.options.vendor)

    def find_container(self, request: Request) -> str | None:
        if "tools" not in self.options.extra_body and not any(
            is_server_tool(spec) and spec.name == "code_execution" for spec in request.tools
        ):
            return None
        parts = (part for turn in reversed(request.turns) for part in turn.parts)
        return next(
            (p.container for p in parts if isinstance(p, ServerBlock) and p.container), None
        )

    def list_betas(self, request: Request) -> list[str]:
        computer = self.declare_native_tools(request).get(COMPUTER_TOOL_NAME, {})
        is_beta = computer.get("type") == declarations.CLAUDE_COMPUTER_TYPE
        return [declarations.CLAUDE_COMPUTER_BETA] if is_beta else []

    def complete_reply(self, reply: Reply, request: Request) -> Reply:
        if COMPUTER_TOOL_NAME not in self.declare_native_tools(request):
            return reply
        parts = (
            convert_claude_call(part) if isinstance(part, ToolCall) and _is_action(part) else part
            for part in reply.parts
        )
        return replace(reply, parts=tuple(parts))

    def get_max_tokens(self, request: Request) -> int:
        is_legacy_model = self._claude_version and self._claude_version < (3, 7)
        limit = self.options.max_tokens or (4096 if is_legacy_model else 16_000)
        return min(limit, request.max_tokens or limit)

    def get_thinking(self, request: Request) -> bool | int | None:
        thinking = super().get_thinking(request)
        if thinking and not self._uses_adaptive_thinking():
            # The API rejects a thinking budget if the current tool loop did not start with a
            # thinking block.
            first_loop_turn = None
            for turn in reversed(request.turns):
                if turn.role == "user":
                    break
                first_loop_turn = turn
            if first_loop_turn and not any(
                isinstance(part, Reasoning) for part in first_loop_turn.parts[:1]
            ):
                return None
        return thinking

    def list_efforts(self, request: Request) -> tuple[str, ...]:
        if self.get_thinking(request) not in (False, 0):
            return ()
        if not self._claude_version:
            return ("none",)
        if "none" not in (efforts := list_efforts(self.options.model, False)):
            return efforts
        if self._claude_version < (5, 5):
            return ("none",)
        # From version 5.5, some models disable thinking with the type "between_tools" instead.
        if "sonnet" in self.options.model:
            return "between_tools", "low"
        return "none", "between_tools", "low"

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        schema = self._build_output_schema(request)
        prompt = request.system if schema else build_system_prompt_with_schema(request)
        system: list[JsonObject] = [{"type": "text", "text": prompt}] if prompt.strip() else []
        native_tools = self.declare_native_tools(request)
        tools = [
            *build_function_schemas(request, "input_schema", native_tools),
            *native_tools.values(),
        ]
        # The top-level cache breakpoint follows the last turn. This second breakpoint lets other
        # conversations, and this one after image eviction, reuse the cached tools and system
        # prompt.
        if self._cache_control and (static_blocks := system or tools):
            static_blocks[-1]["cache_control"] = self._cache_control
        output = {"format": schema and {"type": "json_schema", "schema": schema}}
        thinking_type = _THINKING_TYPES_BY_EFFORT.get(effort or "")
        effort = self.get_configured_effort(request) or (None if thinking_type else effort)
        return {
            "model": self.options.model,
            "stream": True,
            "max_tokens": self.get_max_tokens(request),
            "temperature": self.options.temperature,
            "thinking": {"type": thinking_type}
            if thinking_type
            else self._build_thinking_field(request),
            "output_config": omit_empty({"effort": effort, **output}),
            "cache_control": self._cache_control,
            "container": self.find_container(request),
            "tools": tools,
            "system": system,
        }

    def encode_turn(self, turn: Turn) -> list[JsonObject]:
        if turn.role == "tool":
            # The API allows only text in an error result. Compatible servers silently discard media
            # in any tool result and still return HTTP 200.
            outcomes, deferred_content = split_tool_media(
                turn,
                _CALL_ID_PATTERN,
                lambda outcome, _: outcome.success and bool(self._claude_version),
            )
            results = [self._encode_tool_result(outcome) for outcome in outcomes]
            if deferred_content and not self._claude_version:
                # Send two messages, because llama.cpp moves the other blocks of a message ahead of
                # its tool results.
                deferred_blocks = [self._encode_part(part) for part in deferred_content]
                return [
                    {"role": "user", "content": blocks} for blocks in (results, deferred_blocks)
                ]
            return [
                {
                    "role": "user",
                    "content": results + [self._encode_part(part) for part in deferred_content],
                }
            ]
        blocks: list[JsonObject] = []
        for part in turn.parts:
            if isinstance(part, ServerBlock) and "citation" in part.data:
                if blocks and blocks[-1]["type"] == "text":
                    blocks[-1].setdefault("citations", []).append(part.data["citation"])
            elif block := self._encode_part(part):
                blocks.append(block)
        # The API rejects a message that ends in a thinking block.
        while blocks and blocks[-1].get("type") in _THINKING_BLOCK_TYPES:
            blocks.pop()
        return [{"role": turn.role, "content": blocks}] if blocks else []

    def _build_output_schema(self, request: Request) -> JsonObject | None:
        """Return the schema for the API to enforce, or None if it belongs in the prompt."""
        if not request.output_schema or (self._claude_version or (0, 0)) < (4, 5):
            return None
        schema = build_strict_schema(request.output_schema, allow_recursion=False)
        union_count, optional_count = count_complex_properties(schema)
        if union_count > _MAX_UNION_PROPERTIES or optional_count > _MAX_OPTIONAL_PROPERTIES:
            return None
        return schema

    def _encode_tool_result(self, outcome: Outcome) -> JsonObject:
        content = [self._encode_part(part) for part in outcome.parts]
        result = {"type": "tool_result", "tool_use_id": outcome.call_id, "content": content}
        if outcome.call and (toolset_name := (outcome.call.native or {}).get("toolset_name")):
            result["toolset_name"] = toolset_name
        return result if outcome.success else {**result, "is_error": True}

    def _encode_part(
        self, part: UserContent | ToolCall | Reasoning | Outcome | ServerBlock
    ) -> JsonObject:
        match part:
            case str():
                return {"type": "text", "text": part}
            case Media(kind="image" | "pdf"):
                source = {
                    "type": "base64",
                    "media_type": part.media_type,
                    "data": Base64Payload(part),
                }
                if part.kind == "image":
                    return {"type": "image", "source": source}
                return {"type": "document", "source": source, "title": build_pdf_filename(part)}
            case Media():
                raise self.build_unsupported_media_error(part)
            case ToolCall():
                call_id = normalize_call_id(part.id, _CALL_ID_PATTERN)
                call = {"type": "tool_use", "id": call_id, "name": part.name, "input": part.params}
                return call | part.native if part.native else call
            case ServerBlock():
                return dict(server_results.restore_files(part, Base64Payload))
            case Reasoning(data={"type": "thinking"}):
                # Claude rejects a thinking block that has no signature.
                if part.data.get("signature") or not self._claude_version:
                    return {"signature": "", **part.data, "thinking": part.text}
            case Reasoning(data={"type": str()}):
                return dict(part.data)
        return {}

    def _uses_adaptive_thinking(self) -> bool:
        min_version = (4, 6) if self.options.thinking is True else (4, 7)
        return bool(self._claude_version and self._claude_version >= min_version)

    def _build_thinking_field(self, request: Request) -> JsonObject | None:
        if not (thinking := self.get_thinking(request)):
            return None
        if self._uses_adaptive_thinking():
            return {"type": "adaptive", "display": "summarized"}
        max_tokens = self.get_max_tokens(request)
        budget = max(
            _MIN_THINKING_BUDGET,
            max_tokens // 2 if thinking is True else min(thinking, max_tokens - 1),
        )
        return {"type": "enabled", "budget_tokens": budget} if budget < max_tokens else None


class PlatformMessagesCodec(MessagesCodec):
    """Encodes Messages requests for Bedrock and Vertex AI, where the URL names the model.

    `platform_fields` are merged into the body. None as a value removes a field.
    """

    def __init__(
        self, options: CodecOptions, cache: CacheSetting, platform_fields: JsonObject
    ) -> None:
        super().__init__(options, cache)
        self._platform_fields: JsonObject = {
            "model": None,
            "cache_control": None,
            **platform_fields,
        }

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        fields = super().build_body_fields(request, effort) | self._platform_fields
        if "anthropic_beta" in fields:
            betas = [*self._platform_fields["anthropic_beta"], *super().list_betas(request)]
            fields["anthropic_beta"] = list(dict.fromkeys(betas))
        return fields

    def list_betas(self, request: Request) -> list[str]:
        return [] if "anthropic_beta" in self._platform_fields else super().list_betas(request)

    def encode(self, request: Request, rejected_efforts: Collection[str] = ()) -> list[bytes]:
        body = super().encode(request, rejected_efforts)
        # There is no top-level `cache_control`, so the last block contains the breakpoint. It is
        # added here because it moves, whereas the encoded turns are cached.
        if self._cache_control and len(body) > 2:
            marker = encode_json(self._cache_control)
            body[-2] = b'%b,"cache_control":%b}]}' % (body[-2].removesuffix(b"}]}"), marker)
        return body


def _is_action(call: ToolCall) -> bool:
    if call.native:
        return call.native.get("toolset_name") == COMPUTER_TOOL_NAME
    # The model may imitate the neutral form of another model's calls, which needs no conversion.
    return call.name == COMPUTER_TOOL_NAME and "actions" not in call.params


def build_cache_control(model: str, cache: CacheSetting) -> JsonObject | None:
    """Build the `cache_control` field.

    Args:
        model: The model name.
        cache: True, False or a TTL. None enables caching only for Claude models.

    Returns:
        The field's value, or None if prompt caching is disabled.

    Raises:
        ValueError: `cache` is not one of the allowed values.
    """
    if cache not in (None, True, False, "5m", "1h"):
        raise ValueError(f"cache must be True, False, '5m' or '1h', got {cache!r}.")
    if not (parse_claude_version(model) if cache is None else cache):
        return None
    return {"type": "ephemeral", "ttl": "1h"} if cache == "1h" else {"type": "ephemeral"}
