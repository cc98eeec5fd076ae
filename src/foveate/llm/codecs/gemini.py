"""The codec for the native Gemini API."""

from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from foveate.core.attachments import Audio, File, Image
from foveate.core.computer import find_computer_spec, find_screenshot_size
from foveate.core.messages import Reasoning, ServerToolCall, ToolCall
from foveate.core.request import Media, NativeToolSpec, Outcome, Reply, Request, ServerBlock, Turn
from foveate.core.sanitize import replace_surrogates
from foveate.core.usage import Usage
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
    is_server_tool,
    join_text,
    normalize_call_id,
    omit_empty,
    split_tool_media,
)
from foveate.llm.codecs.framing import Framing, decode_json
from foveate.llm.codecs.native import server_results
from foveate.llm.codecs.native.computer_calls import GEMINI_ACTION_TYPES, convert_gemini_call
from foveate.llm.codecs.native.declarations import declare_gemini_tool
from foveate.llm.codecs.schemas import build_strict_schema, build_system_prompt_with_schema
from foveate.llm.error_classification import ModelOutputError
from foveate.llm.model_profiles import is_gemini_image_model, parse_gemini_version

_CALL_ID_PATTERN = r"[\w.:-]{1,64}"
# Google documents this signature for function calls that Gemini did not generate.
_PLACEHOLDER_SIGNATURE = "Y29udGV4dF9lbmdpbmVlcmluZ19pc190aGVfd2F5X3RvX2dv"
_TOOL_RESULT_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "application/pdf")
_TRANSIENT_FINISH_REASONS = (
    "MALFORMED_FUNCTION_CALL",
    "MALFORMED_RESPONSE",
    "UNEXPECTED_TOOL_CALL",
    "MISSING_THOUGHT_SIGNATURE",
)
_MAX_CONTINUATIONS = 32
_PART_METADATA_KEYS = frozenset(
    ("text", "thought", "thoughtSignature", "partMetadata", "mediaResolution", "videoMetadata")
)
_GEMINI_2_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 8192, "high": 24_576}
"""Gemini 2.5 has a thinking budget instead of levels. The minimum for Pro is 128."""


@dataclass(slots=True)
class _TextSegment:
    """Consecutive streamed text fragments that form one reply part."""

    is_thought: bool
    fragments: list[str] = field(default_factory=list)
    signature: str | None = None


class GeminiDecoder(Decoder):
    """Parses Gemini responses.

    Each `Reasoning` part contains either a thought, or the signature of the following text or
    function call.
    """

    def __init__(self, framing: Framing | None = None) -> None:
        super().__init__(framing)
        self._parts: list[ReplyPart | _TextSegment] = []
        self._usages: list[JsonObject] = [{}]
        """The latest usage of each response. A continued reply has several."""
        self._stop_reason: str | None = None
        self._continuation_token: str | None = None
        self._used_tokens: list[str] = []
        self._source_metadata: JsonObject = {}

    def take_continuation_fields(self) -> JsonObject | None:
        token, self._continuation_token = self._continuation_token, None
        if self._stop_reason != "CONTINUATION" or not token or token in self._used_tokens:
            return None
        if len(self._used_tokens) == _MAX_CONTINUATIONS:
            return None
        self._used_tokens.append(token)
        self._usages.append({})
        self._stop_reason = None
        return {"continuationToken": token}

    def handle_event(self, event: JsonObject) -> None:
        self._usages[-1] = event.get("usageMetadata") or self._usages[-1]
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self._stop_reason = "SAFETY"
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._handle_part(part)
            for key in ("groundingMetadata", "urlContextMetadata"):
                self._source_metadata |= omit_empty(candidate.get(key) or {})
            self._continuation_token = (
                candidate.get("continuationToken") or self._continuation_token
            )
            if (reason := candidate.get("finishReason")) and reason != "FINISH_REASON_UNSPECIFIED":
                self._stop_reason = reason

    def finish_reply(self) -> Reply | None:
        if not self._stop_reason:
            return None
        if self._stop_reason in _TRANSIENT_FINISH_REASONS:
            raise ModelOutputError(self._stop_reason)
        parts: list[ReplyPart] = []
        for part in self._parts:
            if not isinstance(part, _TextSegment):
                parts.append(part)
            elif part.is_thought:
                parts.append(
                    Reasoning("".join(part.fragments), omit_empty({"thought": part.signature}))
                )
            elif text := "".join(part.fragments):
                parts += [Reasoning(data={"text": part.signature})] if part.signature else []
                parts.append(text)
        usages = [usage for counts in self._usages if (usage := _parse_usage(counts))]
        total_usage = sum(usages, Usage()) if usages else None
        if metadata := self._source_metadata:
            answer = replace_surrogates(join_text(parts, ""))
            names = {part.name for part in parts if isinstance(part, ServerToolCall)}
            parts += server_results.decode_gemini_metadata(metadata, names)
            parts += server_results.decode_gemini_citations(metadata, answer)
            query_count = len(server_results.list_gemini_queries(metadata))
            total_usage = total_usage and replace(total_usage, web_searches=query_count)
        return self.build_reply(parts, normalize_stop_reason(self._stop_reason), total_usage)

    def _handle_part(self, part: JsonObject) -> None:
        signature, is_thought = part.get("thoughtSignature"), bool(part.get("thought"))
        if call := part.get("functionCall"):
            self._parts += [Reasoning(data={"call": signature})] if signature else []
            self._parts.append(build_tool_call(call["name"], call.get("args"), call.get("id")))
        elif (blob := part.get("inlineData")) and not is_thought:
            attachment_class = {"image": Image, "audio": Audio}.get(
                blob["mimeType"].partition("/")[0], File
            )
            self._parts.append(attachment_class.from_base64(blob["data"]))
        elif not part.get("text") and (server_part := server_results.decode_gemini_part(part)):
            self._parts.append(server_part)
            self.emit_server_part(server_part)
        elif part.get("text") or ("text" in part and signature):
            segment = self._parts[-1] if self._parts else None
            if (
                not isinstance(segment, _TextSegment)
                or segment.is_thought != is_thought
                or (signature and segment.signature)
            ):
                self._parts.append(segment := _TextSegment(is_thought))
            segment.fragments.append(part["text"])
            segment.signature = signature or segment.signature
            (self.emit_reasoning if is_thought else self.emit_text)(part["text"])
        elif not is_thought:
            for key in sorted(omit_empty(part).keys() - _PART_METADATA_KEYS):
                self.report_unknown_block(key)


def _parse_usage(counts: JsonObject) -> Usage | None:
    def count_modality(modality: str, *keys: str) -> int:
        details = (detail for key in keys for detail in counts.get(f"{key}TokensDetails") or ())
        return sum(
            item.get("tokenCount", 0) for item in details if item.get("modality") == modality
        )

    return build_usage(
        counts.get("promptTokenCount", 0) + counts.get("toolUsePromptTokenCount", 0),
        counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
        cache_read_input_tokens=counts.get("cachedContentTokenCount"),
        reasoning_tokens=counts.get("thoughtsTokenCount"),
        input_audio_tokens=count_modality("AUDIO", "prompt", "toolUsePrompt"),
        input_image_tokens=count_modality("IMAGE", "prompt", "toolUsePrompt"),
        input_video_tokens=count_modality("VIDEO", "prompt", "toolUsePrompt"),
        cache_read_audio_tokens=count_modality("AUDIO", "cache"),
        cache_read_image_tokens=count_modality("IMAGE", "cache"),
        cache_read_video_tokens=count_modality("VIDEO", "cache"),
        output_audio_tokens=count_modality("AUDIO", "candidates"),
        output_image_tokens=count_modality("IMAGE", "candidates"),
    )


class GeminiCodec(Codec):
    """Encodes `streamGenerateContent` requests."""

    name = "gemini"
    turns_key = "contents"
    decoder_class = GeminiDecoder

    def __init__(self, options: CodecOptions) -> None:
        super().__init__(options)
        self._version = parse_gemini_version(options.model) or 0

    def declare_native_tool(self, spec: NativeToolSpec, request: Request) -> JsonObject | None:
        names = [tool.name for tool in request.tools if not is_server_tool(tool)]
        return declare_gemini_tool(spec, self.options.model, names)

    def complete_reply(self, reply: Reply, request: Request) -> Reply:
        spec = find_computer_spec(request)
        if spec is None or not self.declare_native_tool(spec, request):
            return reply
        size = find_screenshot_size(request, spec)
        functions = (tool.name for tool in request.tools)
        action_names = GEMINI_ACTION_TYPES.keys() - functions
        parts = (
            convert_gemini_call(part, size)
            if isinstance(part, ToolCall) and part.name in action_names
            else part
            for part in reply.parts
        )
        return replace(reply, parts=tuple(parts))

    def list_efforts(self, request: Request) -> tuple[str, ...]:
        # With `thinking=True` the model chooses its own level.
        return (
            () if self.get_thinking(request) or not self._version else super().list_efforts(request)
        )

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        config: JsonObject = {
            "maxOutputTokens": self.get_max_tokens(request),
            "temperature": self.options.temperature,
            "thinkingConfig": self._build_thinking_config(request, effort),
        }
        prompt, schema = build_system_prompt_with_schema(request), request.output_schema
        # Models before Gemini 3 reject a response schema together with tools.
        supports_schema = self._version >= (3 if request.tools else 2)
        if schema and supports_schema and not is_gemini_image_model(self.options.model):
            prompt = request.system
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = build_strict_schema(schema) or schema
        native_tools = self.declare_native_tools(request)
        declarations = build_function_schemas(request, "parametersJsonSchema", native_tools)
        tools = [{"functionDeclarations": declarations}] if declarations else []
        # Combining server tools with client tools needs this flag, which Vertex AI does not have.
        is_mixed = bool(native_tools) and len(set(map(is_server_tool, request.tools))) == 2
        return {
            "generationConfig": omit_empty(config),
            "tools": [*tools, *native_tools.values()],
            "toolConfig": {"includeServerSideToolInvocations": True}
            if is_mixed and self.options.vendor != "vertex"
            else None,
            "systemInstruction": {"parts": [{"text": prompt}]} if prompt.strip() else None,
        }

    def encode_turn(self, turn: Turn) -> list[JsonObject]:
        if turn.role == "user":
            return [_encode_user_message(turn.contents)]
        if turn.role == "assistant":
            return _encode_model_turn(
                turn, None if self._version in (1, 2) else _PLACEHOLDER_SIGNATURE
            )
        outcomes, deferred_content = split_tool_media(
            turn,
            _CALL_ID_PATTERN,
            lambda _, media: self._version >= 3 and media.media_type in _TOOL_RESULT_MEDIA_TYPES,
        )
        results = {"role": "user", "parts": [_encode_tool_result(outcome) for outcome in outcomes]}
        return [results, _encode_user_message(deferred_content)] if deferred_content else [results]

    def _build_thinking_config(self, request: Request, effort: str | None) -> JsonObject:
        thinking = self.get_thinking(request)
        config: JsonObject = {"includeThoughts": True} if thinking else {}
        # The API rejects thinkingLevel together with thinkingBudget.
        level = self.get_configured_effort(request) or effort
        if level and self._version == 2 and level in _GEMINI_2_BUDGETS:
            config["thinkingBudget"] = _GEMINI_2_BUDGETS[level]
        elif level:
            config["thinkingLevel"] = level.upper()
        elif thinking and thinking is not True:
            config["thinkingBudget"] = thinking
        return config


def _encode_part(part: UserContent) -> JsonObject:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": Base64Payload(part)}}


def _encode_user_message(parts: list[UserContent]) -> JsonObject:
    return {"role": "user", "parts": [_encode_part(part) for part in parts]}


def _encode_tool_result(outcome: Outcome) -> JsonObject:
    name = outcome.name
    fields: JsonObject = {"output" if outcome.success else "error": join_text(outcome.parts)}
    if (call := outcome.call) and call.native:
        # The browser environment requires a URL in every response.
        name, fields["url"] = call.native["name"], ""
        with suppress(ValueError, LookupError, TypeError):
            fields["url"] = decode_json(join_text(outcome.parts[:1]))["url"]
        # A call with safety checks retains its native form only if a person approved it.
        if call.safety_checks:
            fields["safety_acknowledgement"] = "true"
    response = {
        "id": outcome.call_id,
        "name": name,
        "response": fields,
        "parts": [_encode_part(part) for part in outcome.parts if isinstance(part, Media)],
    }
    return {"functionResponse": omit_empty(response)}


def _encode_model_turn(turn: Turn, default_signature: str | None) -> list[JsonObject]:
    parts: list[JsonObject] = []
    signatures: JsonObject = {}
    for part in turn.parts:
        if isinstance(part, Reasoning):
            signatures = part.data or {}
            if signature := signatures.get("thought"):
                parts.append({"text": part.text, "thought": True, "thoughtSignature": signature})
            continue
        if isinstance(part, ServerBlock):
            parts.append(part.data)
        elif isinstance(part, ToolCall):
            call = {
                "id": normalize_call_id(part.id, _CALL_ID_PATTERN),
                "name": part.name,
                "args": part.params,
                **(part.native or {}),
            }
            # Only the first of several parallel calls has a signature.
            signature, default_signature = signatures.get("call") or default_signature, None
            parts.append(omit_empty({"functionCall": call, "thoughtSignature": signature}))
        else:
            parts.append(omit_empty({"text": part, "thoughtSignature": signatures.get("text")}))
        signatures = {}
    has_content = any("thought" not in part for part in parts)
    return [{"role": "model", "parts": parts}] if has_content else []
