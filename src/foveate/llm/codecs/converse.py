"""The codec for Amazon Bedrock's Converse API."""

import itertools
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from foveate.core.messages import Reasoning, ToolCall
from foveate.core.request import Media, Outcome, Reply, Request, ToolSpec, Turn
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
    encode_json,
    get_parts_with_error_marker,
    normalize_call_id,
    omit_empty,
    split_tool_media,
)
from foveate.llm.codecs.framing import Framing
from foveate.llm.codecs.schemas import build_system_prompt_with_schema
from foveate.llm.error_classification import ModelOutputError
from foveate.llm.model_profiles import normalize_model_name

_CALL_ID_PATTERN = r"[a-zA-Z0-9_.:-]{1,64}"
_FILLER_ASSISTANT_MESSAGE: JsonObject = {"role": "assistant", "content": [{"text": "OK."}]}
_FILLER_USER_MESSAGE: JsonObject = {"role": "user", "content": [{"text": "Hello."}]}
_PLACEHOLDER_TOOL = ToolSpec("unavailable", "No tool is available. Never call this one.", {})
_DOCUMENT_NAME_PREFIX = b'"},"name":"Document'
"""The start of the body fragment that follows a document's base64."""


class ConverseDecoder(Decoder):
    """Parses Converse and ConverseStream responses."""

    def __init__(self, framing: Framing | None = None) -> None:
        super().__init__(framing)
        self._blocks: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        """The text fragments of each field of each block."""
        self._calls: dict[int, JsonObject] = {}
        self._usage: JsonObject = {}
        self._stop_reason: str | None = None

    def handle_event(self, event: JsonObject) -> None:
        ((event_type, payload),) = event.items()
        match event_type:
            case "contentBlockStart":
                self._handle_block(payload["contentBlockIndex"], payload["start"])
            case "contentBlockDelta":
                self._handle_block(payload["contentBlockIndex"], payload["delta"])
            case "messageStop":
                self._stop_reason = payload["stopReason"]
            case "metadata":
                self._usage, self.done = payload.get("usage") or {}, bool(self._stop_reason)

    def handle_body(self, body: JsonObject) -> None:
        for index, block in enumerate(body["output"]["message"]["content"]):
            self._handle_block(index, block)
        self._stop_reason, self._usage = body["stopReason"], body.get("usage") or {}
        self.done = True

    def finish_reply(self) -> Reply | None:
        if not self.done or not self._stop_reason:
            return None
        if self._stop_reason in ("malformed_model_output", "malformed_tool_use"):
            raise ModelOutputError(self._stop_reason)
        cache_read = self._usage.get("cacheReadInputTokens", 0)
        cache_write = self._usage.get("cacheWriteInputTokens", 0)
        usage = build_usage(
            self._usage.get("inputTokens", 0) + cache_read + cache_write,
            self._usage.get("outputTokens"),
            cache_read_input_tokens=cache_read,
            cache_creation_input_tokens=cache_write,
            cache_creation_1h_tokens=sum(
                detail["inputTokens"]
                for detail in self._usage.get("cacheDetails") or ()
                if detail["ttl"] == "1h"
            ),
        )
        parts = [self._decode_block(index) for index in self._blocks]
        return self.build_reply(parts, normalize_stop_reason(self._stop_reason), usage)

    def _handle_block(self, index: int, block: JsonObject) -> None:
        """Process a complete block, the start of a block, or a delta."""
        fragments = self._blocks[index]
        for block_type, value in block.items():
            if block_type == "text":
                fragments["text"].append(value)
                self.emit_text(value)
            elif block_type == "citationsContent":
                for content in value.get("content") or ():
                    self._handle_block(index, content)
            elif block_type == "reasoningContent":
                reasoning = value.get("reasoningText") or value
                for name, fragment in reasoning.items():
                    fragments["reasoning" if name == "text" else name].append(fragment)
                self.emit_reasoning(reasoning.get("text"))
            elif block_type == "toolUse":
                if isinstance(value.get("input"), str):
                    fragments["input"].append(value.pop("input"))
                self._calls.setdefault(index, {}).update(value)
            elif block_type != "citation":
                self.report_unknown_block(block_type)

    def _decode_block(self, index: int) -> ReplyPart:
        fields = {name: "".join(fragments) for name, fragments in self._blocks[index].items()}
        if call := self._calls.get(index):
            if call.get("type") == "server_tool_use":
                self.report_unknown_block("server_tool_use")
                return ""
            arguments = fields.get("input") or call.get("input")
            return build_tool_call(call["name"], arguments, call["toolUseId"])
        if "text" in fields or not fields:
            return fields.get("text", "")
        return Reasoning(fields.pop("reasoning", ""), fields)


class ConverseCodec(Codec):
    """Encodes Converse requests. `cache_control` is the value from `build_cache_control`."""

    name = "converse"
    turns_key = "messages"
    decoder_class = ConverseDecoder

    def __init__(self, options: CodecOptions, cache_control: JsonObject | None = None) -> None:
        super().__init__(options)
        self._model_name = normalize_model_name(options.model)
        # Only Nova accepts images inside a tool result, a `status`, and other blocks next to it.
        self._is_nova = self._model_name.startswith("nova")
        self._cache_point = cache_control and {"cachePoint": cache_control | {"type": "default"}}

    def list_efforts(self, request: Request) -> tuple[str, ...]:
        # Converse has no value that disables reasoning, and only OpenAI's models reason by default
        # at an adjustable level.
        if not self.get_thinking(request) and not self._model_name.startswith("gpt-"):
            return ()
        return tuple(effort for effort in super().list_efforts(request) if effort != "none")

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        prompt = build_system_prompt_with_schema(request)
        tools = [
            {"toolSpec": schema | {"inputSchema": {"json": schema["inputSchema"]}}}
            for schema in build_function_schemas(request, "inputSchema")
        ]
        inference_config = {
            "maxTokens": self.get_max_tokens(request),
            "temperature": self.options.temperature,
        }
        return {
            "inferenceConfig": omit_empty(inference_config),
            **self._build_reasoning_fields(self.get_configured_effort(request) or effort),
            "toolConfig": omit_empty({"tools": tools}),
            "system": list(filter(None, [{"text": prompt}, self._cache_point]))
            if prompt.strip()
            else None,
        }

    def encode(self, request: Request, rejected_efforts: Collection[str] = ()) -> list[bytes]:
        # The API rejects tool blocks in a request that declares no tool.
        if not request.tools and any(turn.role == "tool" for turn in request.turns):
            request = replace(request, tools=(_PLACEHOLDER_TOOL,))
        body = super().encode(request, rejected_efforts)
        # Document names must be unique in a request, so the cached turns cannot contain them.
        numbers = itertools.count(1)
        for index, fragment in enumerate(body):
            if fragment.startswith(_DOCUMENT_NAME_PREFIX):
                remainder = fragment.removeprefix(_DOCUMENT_NAME_PREFIX)
                body[index] = b"%b %d%b" % (_DOCUMENT_NAME_PREFIX, next(numbers), remainder)
        if self._cache_point and len(body) > 2:
            body[-2] = b"%b,%b]}" % (body[-2].removesuffix(b"]}"), encode_json(self._cache_point))
        return body

    def append_turn(
        self,
        body: list[bytes],
        previous_turn: Turn | None,
        turn: Turn,
        fragments: tuple[bytes, ...],
    ) -> None:
        # Messages must start with the user's and alternate between the two roles.
        is_assistant = turn.role == "assistant"
        if previous_turn is None:
            if is_assistant:
                body.append(encode_json(_FILLER_USER_MESSAGE))
        elif previous_turn.role == "tool" and not (
            is_assistant or self._is_nova or previous_turn.media
        ):
            body.append(b"," + encode_json(_FILLER_ASSISTANT_MESSAGE))
        elif is_assistant == (previous_turn.role == "assistant"):
            body[-1] = body[-1].removesuffix(b"]}")
            fragments = (fragments[0].partition(b"[")[2], *fragments[1:])
        super().append_turn(body, previous_turn, turn, fragments)

    def encode_turn(self, turn: Turn) -> list[JsonObject]:
        if turn.role == "user":
            return [{"role": "user", "content": self._encode_contents(turn.contents)}]
        if turn.role == "assistant":
            blocks = [block for part in turn.parts if (block := _encode_assistant_part(part))]
            while blocks and "reasoningContent" in blocks[-1]:
                blocks.pop()
            return [{"role": "assistant", "content": blocks}] if blocks else []
        outcomes, deferred_content = split_tool_media(
            turn,
            _CALL_ID_PATTERN,
            lambda outcome, media: self._is_nova and outcome.success and media.kind == "image",
        )
        results = [self._encode_tool_result(outcome) for outcome in outcomes]
        deferred_blocks = self._encode_contents(deferred_content)
        if self._is_nova or not deferred_blocks:
            return [{"role": "user", "content": results + deferred_blocks}]
        return [
            {"role": "user", "content": results},
            _FILLER_ASSISTANT_MESSAGE,
            {"role": "user", "content": deferred_blocks},
        ]

    def _build_reasoning_fields(self, effort: str | None) -> JsonObject:
        if not effort:
            return {}
        if self._is_nova:
            config = {"type": "enabled", "maxReasoningEffort": effort}
            return {"additionalModelRequestFields": {"reasoningConfig": config}}
        if self._model_name.startswith("gpt-oss"):
            return {"additionalModelRequestFields": {"reasoning_effort": effort}}
        return {"outputConfig": {"effort": effort}}

    def _encode_tool_result(self, outcome: Outcome) -> JsonObject:
        parts = outcome.parts if self._is_nova else get_parts_with_error_marker(outcome)
        result = {"toolUseId": outcome.call_id, "content": self._encode_contents(parts)}
        if self._is_nova:
            result["status"] = "success" if outcome.success else "error"
        return {"toolResult": result}

    def _encode_contents(self, parts: Collection[UserContent]) -> list[JsonObject]:
        blocks = [
            {"text": part} if isinstance(part, str) else self._encode_media(part) for part in parts
        ]
        # The API rejects a document in a message that has no text.
        if any("document" in block for block in blocks) and not any("text" in b for b in blocks):
            blocks.insert(0, {"text": "[Attached:]"})
        return blocks

    def _encode_media(self, media: Media) -> JsonObject:
        subtype = media.media_type.partition("/")[2]
        block = {"format": subtype, "source": {"bytes": Base64Payload(media)}}
        # The model reads a document's name, so it is a neutral one that `encode` numbers.
        return (
            {"document": block | {"name": "Document"}}
            if media.kind == "pdf"
            else {media.kind: block}
        )


def _encode_assistant_part(part: object) -> JsonObject | None:
    match part:
        case str():
            return {"text": part}
        case ToolCall():
            call_id = normalize_call_id(part.id, _CALL_ID_PATTERN)
            return {"toolUse": {"toolUseId": call_id, "name": part.name, "input": part.params}}
        # Models that do not sign their reasoning do not need it, and some reject it.
        case Reasoning(data={"signature": str(signature)}) if signature:
            return {
                "reasoningContent": {"reasoningText": {"text": part.text, "signature": signature}}
            }
        case Reasoning(data={"redactedContent": str(content)}):
            return {"reasoningContent": {"redactedContent": content}}
    return None
