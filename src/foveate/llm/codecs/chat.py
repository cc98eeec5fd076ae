"""The codec for the Chat Completions API of OpenAI and compatible servers."""

from typing import Any

from foveate.core.attachments import Image
from foveate.core.messages import Reasoning, ToolCall
from foveate.core.request import Media, Reply, Request, ServerBlock, Turn
from foveate.llm.codecs import openai
from foveate.llm.codecs.decoding import (
    Decoder,
    JsonObject,
    ReplyPart,
    build_tool_call,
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
    get_parts_with_error_marker,
    join_text,
    normalize_call_id,
    omit_empty,
    split_tool_media,
)
from foveate.llm.codecs.framing import Framing, decode_json
from foveate.llm.codecs.schemas import build_system_prompt_with_schema
from foveate.llm.error_classification import AttemptError, classify_error
from foveate.llm.hosts import Host
from foveate.llm.model_profiles import is_openai_model

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_FILLER_MESSAGE: JsonObject = {"role": "assistant", "content": "OK."}


class ChatDecoder(Decoder):
    """Parses Chat Completions responses, including the extensions of compatible servers."""

    def __init__(self, framing: Framing | None = None) -> None:
        super().__init__(framing)
        self._text: list[str] = []
        self._reasoning_text: list[str] = []
        self._reasoning_data: JsonObject = {}
        """The data to send back with the reasoning, and the name of its response field."""
        self._reasoning_details: list[JsonObject] = []
        self._calls: list[JsonObject] = []
        self._open_calls: dict[Any, JsonObject] = {}
        self._images: list[Image] = []
        self._usage: JsonObject = {}
        self._stop_reason: str | None = None
        self._is_refusal = False
        self._has_final_usage = False

    def handle_event(self, event: JsonObject) -> None:
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise classify_error(choice)
            if not choice.get("index"):
                self._handle_delta(choice.get("delta") or {})
                self._stop_reason = choice.get("finish_reason") or self._stop_reason
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._usage, self._has_final_usage = usage, bool(self._stop_reason)

    def handle_body(self, body: JsonObject) -> None:
        choice = body["choices"][0]
        for index, call in enumerate(choice["message"].get("tool_calls") or ()):
            call["index"] = index
        self.handle_event({**body, "choices": [{**choice, "delta": choice["message"]}]})
        self._stop_reason, self.done = self._stop_reason or "stop", True

    def finish_reply(self) -> Reply | None:
        # Some servers omit the finish reason, and others omit [DONE]. The usage event then
        # distinguishes a complete stream from a truncated one.
        if self.done and self._usage:
            self._stop_reason = self._stop_reason or "stop"
        if not self._stop_reason or not (self.done or self._has_final_usage):
            return None
        if self._stop_reason in ("error", "insufficient_system_resource"):
            raise AttemptError(
                "the model stopped with an error.", code=self._stop_reason, transient=True
            )
        parts: list[ReplyPart] = []
        for detail in self._reasoning_details:
            detail |= {key: "".join(detail[key]) for key in ("text", "summary") if key in detail}
        if any(extra_contents := [call.get("extra_content") for call in self._calls]):
            self._reasoning_data["calls"] = extra_contents
        if reasoning_data := omit_empty(
            {**self._reasoning_data, "details": self._reasoning_details}
        ):
            parts.append(Reasoning("".join(self._reasoning_text), reasoning_data))
        parts += ["".join(self._text), *self._images]
        for call in self._calls:
            fragments = call["arguments"]
            if call.get("is_repeat") and not fragments:
                continue
            arguments = fragments[0] if len(fragments) == 1 else "".join(fragments)
            parts.append(build_tool_call(call["name"], arguments, call.get("id")))
        stop_reason = normalize_stop_reason("refusal" if self._is_refusal else self._stop_reason)
        cost = self._usage.get("cost")
        cost = float(cost) if isinstance(cost, int | float) and 0 <= cost < 1e9 else None
        return self.build_reply(
            parts, stop_reason, openai.parse_usage(self._usage, "prompt", "completion"), cost
        )

    def _handle_delta(self, delta: JsonObject) -> None:
        for name in ("reasoning_content", "reasoning"):
            if delta.get(name):
                self._add_reasoning(name, delta[name])
                break
        content = delta.get("content") or ""
        chunks: list[JsonObject] = content if isinstance(content, list) else [{"text": content}]
        for chunk in chunks:
            # Mistral sends reasoning as content chunks.
            for thought in chunk.get("thinking") or ():
                self._add_reasoning("content", thought.get("text") or "")
            self._add_text(chunk.get("text"))
            if not chunk.keys() & {"text", "thinking"}:
                self.report_unknown_block(chunk.get("type"))
        for name in ("audio", "function_call"):
            if isinstance(delta.get(name), dict) and any(delta[name].values()):
                self.report_unknown_block(name)
        if delta.get("refusal"):
            self._is_refusal = True
            self._add_text(delta["refusal"])
        if delta.get("extra_content"):  # This field contains Gemini's thought signature.
            self._reasoning_data["extra_content"] = delta["extra_content"]
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for image in delta.get("images") or ():
            self._images.append(Image.from_base64(image["image_url"]["url"]))
        for fragment in delta.get("tool_calls") or ():
            self._add_call_fragment(fragment)

    def _add_text(self, text: str | None) -> None:
        if text:
            self._text.append(text)
            self.emit_text(text)

    def _add_reasoning(self, field: str, text: str) -> None:
        self._reasoning_data["field"] = field
        self._reasoning_text.append(text)
        self.emit_reasoning(text)

    def _add_detail(self, fragment: JsonObject) -> None:
        """Merge a `reasoning_details` fragment. OpenRouter streams a block's signature last."""
        block = self._reasoning_details[-1] if self._reasoning_details else {}
        is_same_block = block and all(
            block.get(key) == fragment.get(key) for key in ("type", "index")
        )
        if not is_same_block or "data" in fragment:
            self._reasoning_details.append(block := {})
        for key, value in fragment.items():
            if key in ("text", "summary"):
                block.setdefault(key, []).append(value or "")
            elif value not in (None, ""):
                block[key] = value

    def _add_call_fragment(self, fragment: JsonObject) -> None:
        if fragment.get("custom"):
            self.report_unknown_block("custom")
            return
        function = fragment.get("function") or {}
        call = self._open_calls.get(index := fragment.get("index"))
        if call is None or _starts_new_call(fragment, call):
            # Without arguments, the same name and id only repeat the header of the previous call.
            is_repeat = call and index is not None and _has_same_identity(fragment, call)
            call = self._open_calls[index] = {"arguments": [], "is_repeat": is_repeat}
            self._calls.append(call)
        identifiers = {key: fragment.get(key) for key in ("id", "extra_content")}
        call |= omit_empty({**identifiers, "name": function.get("name")}) | call
        if function.get("arguments"):
            call["arguments"].append(function["arguments"])


def _has_same_identity(fragment: JsonObject, call: JsonObject) -> bool:
    has_same_id = not fragment.get("id") or fragment["id"] == call.get("id")
    return bool(has_same_id and fragment["function"]["name"] == call["name"])


def _starts_new_call(fragment: JsonObject, open_call: JsonObject) -> bool:
    """Return whether `fragment` starts another call, although it has the index of `open_call`.

    Some servers send one index, or none, for parallel calls, which may also share an id or lack
    one. Other servers repeat the name in every fragment of a single call.
    """
    if not (fragment.get("function") or {}).get("name") or not open_call.get("name"):
        return False
    if not _has_same_identity(fragment, open_call):
        return True
    if fragment.get("index") is None and not fragment.get("id"):
        return True
    fragments = open_call["arguments"]
    if not fragments or not isinstance(fragments[-1], str):
        return bool(fragments)
    try:
        return fragments[-1].rstrip()[-1:] in "}" and decode_json("".join(fragments)) is not None
    except ValueError:
        return False


class ChatCodec(Codec):
    """Encodes Chat Completions requests according to the rules of one `Host`."""

    name = "chat"
    turns_key = "messages"
    decoder_class = ChatDecoder

    def __init__(self, options: CodecOptions, host: Host, cache_key: str | bool = False) -> None:
        super().__init__(options)
        self._host, self._cache_key = host, cache_key
        self._is_openai_model = is_openai_model(options.model)

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        host, model = self._host, self.options.model
        if self._is_openai_model:
            is_schema_enforced = openai.enforces_schemas(model)
        else:
            is_schema_enforced = host.json_schema != "never"
            is_schema_enforced &= host.json_schema == "always" or not request.tools
        output = None
        if request.output_schema and is_schema_enforced:
            output = {
                "type": "json_schema",
                "json_schema": openai.build_output_format(request.output_schema),
            }
        # A server that enforces the schema with a grammar does not show it to the model, so the
        # prompt includes it.
        prompt = (
            request.system
            if output and self._is_openai_model
            else build_system_prompt_with_schema(request)
        )
        role = "user" if model.startswith(("o1-mini", "o1-preview")) else "system"
        max_tokens_field = host.max_tokens_field or (
            "max_completion_tokens" if self._is_openai_model else "max_tokens"
        )
        include_usage = host.stream_options and self.options.extra_body.get("stream", True)
        return {
            "model": model,
            "stream": True,
            "stream_options": {"include_usage": True} if include_usage else None,
            max_tokens_field: self.get_max_tokens(request),
            "temperature": self.options.temperature,
            "reasoning_effort": self.get_configured_effort(request) or effort,
            "prompt_cache_key": openai.resolve_cache_key(request, self._cache_key),
            "response_format": output,
            "tools": [
                {"type": "function", "function": schema}
                for schema in build_function_schemas(request)
            ],
            "messages": [{"role": role, "content": prompt}] if prompt.strip() else [],
        }

    def encode_turn(self, turn: Turn) -> list[JsonObject]:
        if turn.role == "user":
            return [self._encode_user_message(turn.contents)]
        if turn.role == "assistant":
            return self._encode_assistant_turn(turn)
        outcomes, deferred_content = split_tool_media(turn, self._host.call_id)
        messages: list[JsonObject] = [
            {
                "role": "tool",
                "tool_call_id": outcome.call_id,
                "content": join_text(get_parts_with_error_marker(outcome)),
            }
            for outcome in outcomes
        ]
        if deferred_content:
            messages += [] if self._host.user_after_tool else [_FILLER_MESSAGE]
            messages.append(self._encode_user_message(deferred_content))
        return messages

    def append_turn(
        self,
        body: list[bytes],
        previous_turn: Turn | None,
        turn: Turn,
        fragments: tuple[bytes, ...],
    ) -> None:
        if (
            not self._host.user_after_tool
            and previous_turn
            and (previous_turn.role, turn.role) == ("tool", "user")
            and not previous_turn.media
        ):
            body.append(b"," + encode_json(_FILLER_MESSAGE))
        super().append_turn(body, previous_turn, turn, fragments)

    def _encode_user_message(self, parts: list[UserContent]) -> JsonObject:
        # Servers without image support often accept only a string as the content.
        if not any(isinstance(part, Media) for part in parts):
            return {"role": "user", "content": join_text(parts, "\n\n")}
        return {"role": "user", "content": [self._encode_part(part) for part in parts]}

    def _encode_part(self, part: UserContent) -> JsonObject:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if part.kind == "image":
            image = {
                "url": Base64Payload(part, True),
                "detail": part.detail if self._is_openai_model else None,
            }
            return {"type": "image_url", "image_url": omit_empty(image)}
        if part.kind == "pdf":
            file = {"filename": build_pdf_filename(part), "file_data": Base64Payload(part, True)}
            return {"type": "file", "file": file}
        if audio_format := _AUDIO_FORMATS.get(part.media_type):
            return {
                "type": "input_audio",
                "input_audio": {"data": Base64Payload(part), "format": audio_format},
            }
        raise self.build_unsupported_media_error(part)

    def _encode_assistant_turn(self, turn: Turn) -> list[JsonObject]:
        # The same provider may have used the Responses API for an earlier turn.
        text = join_text((p.text if isinstance(p, ServerBlock) else p for p in turn.parts), "")
        calls: list[JsonObject] = [
            {
                "id": normalize_call_id(part.id, self._host.call_id),
                "type": "function",
                "function": {"name": part.name, "arguments": encode_json(part.params).decode()},
            }
            for part in turn.parts
            if isinstance(part, ToolCall)
        ]
        if not text and not calls:
            return []
        message: JsonObject = {"role": "assistant", "content": text or None}
        if self._host.reasoning == "require":
            message["reasoning_content"] = ""
        for part in turn.parts:
            if isinstance(part, Reasoning) and part.data and self._host.reasoning != "drop":
                message |= _build_reasoning_fields(part, text)
                for call, extra in zip(calls, part.data.get("calls", ()), strict=False):
                    call |= omit_empty({"extra_content": extra})
        return [message | omit_empty({"tool_calls": calls})]


def _build_reasoning_fields(reasoning: Reasoning, text: str) -> JsonObject:
    """Return the message fields that send `reasoning` back in the form that the server used."""
    reasoning_data = reasoning.data
    fields = omit_empty({"extra_content": reasoning_data.get("extra_content")})
    if "details" in reasoning_data:
        fields["reasoning_details"] = reasoning_data["details"]
    elif reasoning_data.get("field") == "content":
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning.text}]}
        fields["content"] = [thought, {"type": "text", "text": text}] if text else [thought]
    elif "field" in reasoning_data:
        fields[reasoning_data["field"]] = reasoning.text
    return fields
