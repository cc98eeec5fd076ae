"""OpenAI's Chat Completions API, including the OpenRouter, DeepSeek and Mistral variants."""

import re

from tests.support.fake_server import openai
from tests.support.fake_server.api_format import (
    RequestRejected,
    encode,
    encode_event,
    hash_values,
    require_valid,
    split_chunks,
    to_json_text,
)
from tests.support.fake_server.media import read_image

NOT_ACCEPTED = "Invalid '{path}'. Content blocks are expected to be either text or image_url type."
ERRORS = openai.ERRORS | {
    "vision": (400, "Invalid content type. image_url is only supported by certain models."),
    "no_audio": (400, NOT_ACCEPTED, "invalid_value"),
    "context": (
        400,
        "This model's maximum context length is {limit} tokens. However, your messages resulted "
        "in {actual} tokens. Please reduce the length of the messages.",
        "context_length_exceeded",
    ),
    "signature": (400, "{path}: Invalid `signature` in `thinking` block"),
    "stale": (400, "{path}: Invalid `signature` in `thinking` block"),
}
AUDIO = {"wav": "audio/wav", "mp3": "audio/mpeg"}
STOPS = {"max_tokens": "length", "refusal": "content_filter", "end_turn": "stop"}


class Chat(openai.OpenAI):
    name = "chat"
    errors = ERRORS

    @property
    def host(self):
        hosts = {"openrouter": ".*/", "deepseek": "deepseek", "mistral": "(mis|pix|magis)tral"}
        return next((h for h, name in hosts.items() if re.match(name, self.request.model)), None)

    def read(self, body):
        require_valid(
            body.get("stream") or "stream_options" not in body, "'stream_options' needs stream"
        )
        require_valid(body.get("tools") != [], "Invalid 'tools': empty array.", code="empty_array")
        for tool in body.get("tools", ()):
            self.add_tool(tool["function"]["name"], tool, tool["function"].get("parameters"))
            self.read_schema(tool["function"], "parameters")
        self.validate_reasoning(body.get("reasoning_effort"))
        output = body.get("response_format", {}).get("json_schema", {})
        self.request.schema = self.read_schema(output, "schema")
        self.extend_prefix(body.get("tools"))
        require_valid(body["messages"], "Invalid 'messages': empty array.", code="empty_array")
        role, open_calls = None, []
        for n, message in enumerate(body["messages"]):
            previous, role, path = role, message["role"], f"messages[{n}]"
            roles = "system", "developer", "user", "assistant", "tool"
            require_valid(role in roles, f"Invalid value: '{role}'.", code="invalid_value")
            if role == "tool":
                require_valid(
                    message["tool_call_id"] in open_calls,
                    "Invalid parameter: messages with role 'tool' must be a response to a "
                    "preceeding message with 'tool_calls'.",
                )
                open_calls.remove(message["tool_call_id"])
            else:
                self.require_results(open_calls)
            if self.host == "mistral" and (previous, role) == ("tool", "user"):
                raise RequestRejected("Unexpected role 'user' after role 'tool'")
            if role == "assistant":
                self.request.step += previous != role
                open_calls = self.read_assistant_message(message, path)
            content = message.get("content")
            require_valid(content is not None or open_calls, f"Invalid '{path}.content': got null.")
            self.read_content(content or [], role, path)
            self.extend_prefix(message | {"content": None, "reasoning_details": None})
        self.require_results(open_calls)

    def validate_reasoning(self, effort):
        model = self.request.model
        self.validate_effort(effort, "reasoning_effort")
        require_valid(
            not re.match(r"(gpt-[\d.]+|o\d)-(pro|codex)", model),
            "This model is only supported in v1/responses and not in v1/chat/completions.",
            404,
        )
        reasons_by_default = re.match(r"gpt-(5\.[6-9]|[6-9])", model)
        is_reasoning = effort != "none" and (
            reasons_by_default or (effort and re.match(r"gpt-5\.[45]", model))
        )
        require_valid(
            not (self.request.tools and is_reasoning),
            f"Function tools with reasoning_effort are not supported for {model} in "
            "/v1/chat/completions. To use function tools, use /v1/responses or set "
            "reasoning_effort to 'none'.",
        )

    def require_results(self, open_calls):
        require_valid(
            not open_calls,
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. These did not have response messages: "
            + ", ".join(open_calls),
        )

    def read_assistant_message(self, message, path):
        require_valid(message.get("tool_calls") != [], f"Invalid '{path}.tool_calls': empty array.")
        calls = message.get("tool_calls") or []
        for n, call in enumerate(calls):
            require_valid(call["type"] == "function", f"Invalid '{path}.tool_calls[{n}].type'.")
            self.read_call(call["id"], call["function"], f"{path}.tool_calls[{n}].id", 40)
            if self.host == "mistral" and not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
                raise RequestRejected("Tool call id must be a-z, A-Z, 0-9, with a length of 9.")
        if self.host == "deepseek" and calls and "reasoning_content" not in message:
            text = "The `reasoning_content` in the thinking mode must be passed back to the API."
            raise RequestRejected(text)
        for detail in message.get("reasoning_details", ()):
            signature = detail.get("signature") or detail.get("data")
            self.verify_signature(
                signature, signature == hash_values("chat", detail.get("text")), path=path
            )
        return [call["id"] for call in calls]

    def read_content(self, content, role, path):
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part["type"]
            if kind != "text" and role != "user":
                raise RequestRejected(
                    f"Invalid '{path}'. Image URLs are only allowed for messages with role "
                    f"'user', but this message with role '{role}' contains an image URL.",
                    code="invalid_value",
                )
            if kind == "text":
                self.add_text(part["text"])
            elif kind == "image_url":
                self.read_image_url(part[kind]["url"], part[kind].get("detail"), path)
            elif kind == "file":
                self.read_file(part[kind], path)
            elif kind == "input_audio":
                media_type = AUDIO.get(part[kind]["format"], "")
                self.add_audio_or_video(part[kind]["data"], media_type, AUDIO.values(), path)
            else:
                raise RequestRejected(NOT_ACCEPTED.format(path=path), code="invalid_value")
            self.extend_prefix(role, part)

    def make_response(self, reply):
        message = {"role": "assistant", "content": reply.text or None, "refusal": None}
        if reply.reasoning is not None and self.host == "deepseek":
            message["reasoning_content"] = reply.reasoning
        if reply.reasoning is not None and self.host == "openrouter":
            detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
            detail |= {"text": reply.reasoning, "signature": hash_values("chat", reply.reasoning)}
            message |= {"reasoning": reply.reasoning, "reasoning_details": [detail]}
        message |= reply.extra_block or {}
        if reply.image:
            url = (
                f"data:{read_image(reply.image)['matching_types'][0]};base64,{encode(reply.image)}"
            )
            message["images"] = [{"type": "image_url", "image_url": {"url": url}}]
        for n, (name, arguments) in enumerate(reply.calls):
            call_id = self.new_id(n)[-9:] if self.host == "mistral" else f"call_{self.new_id(n)}"
            function = {"name": name, "arguments": to_json_text(arguments)}
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        stop = STOPS.get(reply.stop, reply.stop) or ("tool_calls" if reply.calls else "stop")
        return {
            "id": f"chatcmpl-{self.new_id()}",
            "object": "chat.completion",
            "created": 1_800_000_000,
            "model": self.request.model,
            "choices": [{"index": 0, "message": message, "finish_reason": stop}],
            "usage": self.make_usage(reply, "prompt", "completion"),
        }

    def make_events(self, answer):
        base = answer | {"object": "chat.completion.chunk", "usage": None}

        def encode_chunk(delta, stop=None):
            return encode_event(
                base | {"choices": [{"index": 0, "delta": delta, "finish_reason": stop}]}
            )

        message = answer["choices"][0]["message"]
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [
            {"reasoning_content": p} for p in split_chunks(message.get("reasoning_content", ""))
        ]
        for detail in message.get("reasoning_details", ()):
            for chunk in split_chunks(detail["text"]):
                unsigned = detail | {"text": chunk, "signature": ""}
                deltas.append({"reasoning": chunk, "reasoning_details": [unsigned]})
            deltas.append({"reasoning_details": [detail | {"text": ""}]})
        deltas += [{"content": chunk} for chunk in split_chunks(message["content"] or "")]
        deltas += [{"audio": message["audio"]}] if "audio" in message else []
        deltas += [{"images": [image]} for image in message.get("images", ())]
        for index, call in enumerate(message.get("tool_calls", ())):
            fragments = [call | {"function": call["function"] | {"arguments": ""}}]
            fragments += [
                {"function": {"arguments": p}} for p in split_chunks(call["function"]["arguments"])
            ]
            deltas += [{"tool_calls": [{"index": index, **fragment}]} for fragment in fragments]
        tail = [encode_chunk({}, answer["choices"][0]["finish_reason"])]
        if self.host or self.request.json.get("stream_options", {}).get("include_usage"):
            tail.append(encode_event(base | {"choices": [], "usage": answer["usage"]}))
        return [encode_chunk(delta) for delta in deltas], [*tail, b"data: [DONE]\n\n"]
