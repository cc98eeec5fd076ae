"""Anthropic's Messages API."""

import math
import re

from tests.support.fake_server.api_format import (
    MB,
    ApiFormat,
    RequestRejected,
    encode_event,
    hash_values,
    iter_object_schemas,
    require_valid,
    split_chunks,
    to_json_text,
)

DIMENSIONS = "At least one of the image dimensions exceed max allowed size"
SIGNATURE = "{path}: Invalid `signature` in `thinking` block"
TOOLSET = "computer_toolset_20260801"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
    200: "overloaded_error",
}
# The keys that each block may have, besides `type` and `cache_control`.
BLOCK_KEYS = {
    "text": {"text", "citations"},
    "image": {"source", "transformations"},
    "document": {"source", "title", "context", "citations"},
    "tool_use": {"id", "name", "input", "caller", "toolset_name"},
    "tool_result": {"tool_use_id", "content", "is_error", "status", "toolset_name"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "server_tool_use": {"id", "name", "input", "caller"},
    **{
        f"{name}_tool_result": {"tool_use_id", "content", "caller"}
        for name in (
            "tool_search",
            "web_search",
            "web_fetch",
            "code_execution",
            "bash_code_execution",
            "text_editor_code_execution",
        )
    },
}
BLOCK_TYPES_BY_ROLE = {
    "system": {"text"},
    "result": {"text", "image", "document"},
    "user": {"text", "image", "document", "tool_result"},
    "assistant": BLOCK_KEYS.keys() - {"image", "document", "tool_result"},
}
UNSUPPORTED_IN_SCHEMAS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
UNSUPPORTED_IN_SCHEMAS |= {"multipleOf", "minLength", "maxLength"}
ERRORS = {
    "auth": (401, "x-api-key header is required"),
    "json": (400, "The request body is not valid JSON"),
    "body": (413, "Request exceeds the maximum size"),
    "vision": (400, "'{model}' does not support image input."),
    "type": (
        400,
        "{path}.image.source.base64.media_type: "
        "Input should be 'image/jpeg', 'image/png', 'image/gif' or 'image/webp'",
    ),
    "bytes": (
        400,
        "{path}.image.source.base64: image exceeds {mb} MB maximum: {actual} bytes > {limit} bytes",
    ),
    "corrupt": (400, "Could not process image"),
    "mismatch": (
        400,
        "{path}.image.source.base64: The image was specified using the {declared} media type, "
        "but the image appears to be a {actual} image",
    ),
    "side": (400, "{path}.image.source.base64.data: " + DIMENSIONS + ": {limit} pixels"),
    "many": (
        400,
        "messages.0.content.0.image.source.base64.data: "
        + DIMENSIONS
        + " for many-image requests: {limit} pixels",
    ),
    "count": (400, "Too much media: 0 document pages + {actual} images > {limit}"),
    "pages": (400, "A maximum of {limit} PDF pages may be provided."),
    "no_pdf": (400, "'{model}' does not support PDF input."),
    "locked": (400, "{path}.pdf.source.base64.data: The PDF specified is password protected."),
    "bad_pdf": (400, "{path}.pdf.source.base64.data: The PDF specified was not valid."),
    "context": (400, "prompt is too long: {actual} tokens > {limit} maximum"),
    "moderated": (400, "Output blocked by content filtering policy"),
    "tool": (400, "tools.{index}.custom.input_schema: JSON schema is invalid."),
    "schema": (400, "The compiled grammar is too large, which would cause performance issues."),
    "signature": (400, SIGNATURE),
    "stale": (400, SIGNATURE + ". The block is bound to a different conversation."),
}


def get_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Anthropic(ApiFormat):
    name = "anthropic"
    errors = ERRORS
    key_headers = ("x-api-key", "authorization")
    last_thinking_hash = "first"

    def get_default_limits(self):
        match = re.search(r"-(\d)(?:[-.](\d)(?!\d))?", self.request.model)
        self.version = (int(match[1]), int(match[2] or 0)) if match else (4, 5)
        large = self.version >= (4, 6)
        return {
            "max_images": 600 if large else 100,
            "max_pages": 600 if large else 100,
            "context_window": 1_000_000 if large else 200_000,
            "max_body_bytes": 32 * MB,
            "max_image_bytes": 10 * MB,
            "max_side": 8000,
            "many_image_side": 2000,
            "image_types": ("image/jpeg", "image/png", "image/gif", "image/webp"),
        }

    def count_image_tokens(self, width, height, detail):
        edge, max_tokens = (2576, 4784) if self.version >= (4, 7) else (1568, 1568)
        long, short = max(width, height), min(width, height)
        side = min(long, edge)
        while (
            token_count := math.ceil(side / 28) * math.ceil(side * short / long / 28)
        ) > max_tokens:
            side = (side - 1) // 28 * 28
        return token_count

    def read(self, body):
        self.breakpoints = []
        self.read_settings(body)
        for tool in body.get("tools", ()):
            is_custom = tool.get("type", "custom") == "custom"
            self.validate_computer_tool(tool, body)
            self.add_tool(
                tool.get("name") or tool["type"], tool, tool["input_schema"] if is_custom else None
            )
            self.extend_prefix(tool)
            self.record_breakpoint(tool)
        self.read_content(body.get("system") or [], "system", "system")
        require_valid(body["messages"], "messages: at least one message is required")
        role, open_calls, ids = None, [], set()
        toolsets_by_id, open_server_calls = {}, set()
        require_valid(
            body.get("container") not in self.limits.expired_containers,
            "container: The container has expired.",
        )
        for n, message in enumerate(body["messages"]):
            require_valid(message.keys() == {"role", "content"}, f"messages.{n}: Extra inputs")
            previous, role = role, message["role"]
            require_valid(role in ("user", "assistant", "system"), f'Unexpected role "{role}"')
            require_valid(
                message["content"], f"messages.{n}: all messages must have non-empty content"
            )
            self.request.step += role == "assistant" != previous
            for m, block in enumerate(get_blocks(message["content"])):
                path = f"messages.{n}.content.{m}"
                if block["type"] == "tool_result":
                    require_valid(
                        block["tool_use_id"] in open_calls,
                        f"{path}: unexpected `tool_use_id` found in `tool_result` blocks",
                    )
                    open_calls.remove(block["tool_use_id"])
                    require_valid(
                        block.get("toolset_name") == toolsets_by_id[block["tool_use_id"]],
                        f"{path}: `toolset_name` must match the `tool_use` block",
                    )
                elif role != "assistant" or (m == 0 and previous != role):
                    self.require_results(open_calls, n)
                if block["type"] == "tool_use":
                    require_valid(block["id"] not in ids, f"{path}: `tool_use` ids must be unique")
                    ids.add(block["id"])
                    open_calls.append(block["id"])
                    toolsets_by_id[block["id"]] = block.get("toolset_name")
                    require_valid(
                        "toolset_name" not in block or TOOLSET in self.request.tools,
                        f"{path}: the toolset is not declared in `tools`",
                    )
                elif block["type"] == "server_tool_use":
                    open_server_calls.add(block["id"])
                elif block["type"].endswith("_tool_result"):
                    open_server_calls.remove(block["tool_use_id"])
                require_valid(
                    not open_server_calls or role == "assistant" or block["type"] == "tool_result",
                    f"{path}: `server_tool_use` was found without a corresponding result block",
                )
            self.read_content(message["content"], role, f"messages.{n}.content")
        self.require_results(open_calls, n)
        require_valid(
            role != "assistant"
            or self.version < (4, 6)
            or open_server_calls
            or block["type"].endswith("_tool_result"),
            "This model does not support assistant message prefill.",
        )
        self.record_breakpoint(body)
        count = len(self.breakpoints)
        require_valid(
            count <= 4, f"A maximum of 4 blocks with cache_control may be provided: {count}"
        )

    def validate_computer_tool(self, tool, body):
        unsupported = f"'{self.request.model}' does not support tool types: {tool.get('type')}."
        if tool.get("type") == TOOLSET:
            require_valid(self.version >= (4, 8), unsupported)
            require_valid(
                tool.keys() <= {"type", "configs", "cache_control"}, "tools: Extra inputs"
            )
        elif tool.get("type") == "computer_20251124":
            betas = body.get("anthropic_beta") or self.request.headers.get("anthropic-beta", "")
            require_valid("computer-use-2025-11-24" in betas, unsupported)
            require_valid(tool["display_width_px"] and tool["display_height_px"], "tools: display")

    def read_version(self, body):
        version = self.request.headers.get("anthropic-version")
        require_valid(
            version in ("2023-06-01", "2026-10-21"), "anthropic-version: header is required"
        )
        return version

    def read_settings(self, body):
        version = self.read_version(body)
        require_valid(isinstance(body.get("max_tokens"), int), "max_tokens: Field required")
        for name in body.keys() & {"temperature", "top_p", "top_k"}:
            require_valid(version != "2026-10-21", f"{name}: Extra inputs are not permitted")
        thinking = body.get("thinking", {}).get("type")
        require_valid(
            not (thinking == "enabled" and self.version >= (4, 7))
            and not (thinking == "adaptive" and self.version <= (4, 5))
            and not (thinking == "disabled" and re.search("fable|mythos", self.request.model))
            and not (thinking == "between_tools" and self.version < (5, 5)),
            f'"thinking.type.{thinking}" is not supported for this model.',
        )
        self.request.schema = body.get("output_config", {}).get("format", {}).get("schema")
        union_count = optional_count = 0
        for schema in iter_object_schemas(self.request.schema):
            properties = schema.get("properties", {})
            union_count += sum("anyOf" in field for field in properties.values())
            optional_count += len(properties.keys() - set(schema.get("required", ())))
            require_valid(
                union_count <= 16, "Schemas contains too many parameters with union types"
            )
            require_valid(optional_count <= 24, "Schemas contains too many optional parameters")
            require_valid(
                schema.get("additionalProperties") is False,
                "output_config.format.schema: 'additionalProperties' must be set to false",
            )
            for field in schema.get("properties", {}).values():
                unsupported = sorted(UNSUPPORTED_IN_SCHEMAS & field.keys())
                require_valid(
                    not unsupported, f"output_config.format.schema: {unsupported} are not supported"
                )

    def require_results(self, open_calls, n):
        require_valid(
            not open_calls,
            f"messages.{n}: `tool_use` ids were found without `tool_result` blocks immediately "
            f"after: {', '.join(open_calls)}.",
        )

    def record_breakpoint(self, block):
        if block.get("cache_control"):
            self.breakpoints.append(len(self.prefixes))

    def read_content(self, content, role, path):
        for m, block in enumerate(get_blocks(content)):
            self.read_block(block, role, f"{path}.{m}")
            if role != "result" and "thinking" not in block["type"]:
                self.extend_prefix(role, block)
            self.record_breakpoint(block)

    def read_block(self, block, role, path):
        kind, nested = block["type"], role == "result"
        require_valid(
            kind in BLOCK_TYPES_BY_ROLE[role],
            f"{path}: Input tag '{kind}' found using 'type' does not match any expected tag",
        )
        for key in block.keys() - BLOCK_KEYS[kind] - {"type", "cache_control"}:
            raise RequestRejected(f"{path}.{kind}.{key}: Extra inputs are not permitted")
        match kind, block.get("source", {}):
            case "text", _:
                require_valid(
                    block["text"].strip(), "messages: text content blocks must be non-empty"
                )
                self.add_text(block["text"])
            case "image" | "document", {"type": "url" | "file"}:
                pass
            case "image", {"type": "base64", "data": data, "media_type": media_type}:
                self.add_image(data, media_type, path, in_tool_result=nested)
            case "document", {"type": "base64", "data": data, "media_type": "application/pdf"}:
                self.add_pdf(data, path, in_tool_result=nested)
            case "document", {"type": "text", "data": data, "media_type": "text/plain"}:
                self.add_text(data)
            case "image" | "document", _:
                raise RequestRejected(
                    f"{path}.{kind}.source: Input does not match any expected source"
                )
            case "tool_use", _:
                pattern = "^[a-zA-Z0-9_-]+$"
                message = f"{path}.tool_use.id: String should match pattern '{pattern}'"
                require_valid(re.fullmatch(pattern, block["id"]), message)
                message = f"{path}.tool_use.input: Input should be a valid dictionary"
                require_valid(isinstance(block["input"], dict), message)
                self.count_input_tokens([block["name"], block["input"]])
            case "tool_result", _:
                inner = get_blocks(block.get("content") or [])
                require_valid(
                    not block.get("is_error") or all(part["type"] == "text" for part in inner),
                    f"{path}.tool_result: all content must be type `text` if `is_error` is true",
                )
                self.read_content(inner, "result", f"{path}.tool_result.content")
            case "web_fetch_tool_result", _ if "content" in block["content"]:
                self.read_block(block["content"]["content"], "result", path)
            case "thinking" | "redacted_thinking", _:
                self.verify_thinking(block, path)

    def verify_thinking(self, block, path):
        require_valid("cache_control" not in block, f"{path}.cache_control: Extra inputs")
        signature = block.get("signature") or block.get("data") or ""
        prefix, previous_hash, block_hash = [*signature.split("."), "", ""][:3]
        self.verify_signature(
            signature,
            block_hash == hash_values(prefix, previous_hash, block.get("thinking")),
            path=path,
        )
        # The oldest thinking blocks may be omitted, but not one between two included blocks.
        is_bound = prefix == self.prefix and self.last_thinking_hash in ("first", previous_hash)
        if not is_bound and signature not in self.limits.trusts:
            self.reject_request("stale", path=path)
        self.last_thinking_hash = block_hash

    def use_cache(self, cache):
        """Cache only at breakpoints. A breakpoint matches prefixes at most 20 blocks before it."""
        windows = [self.prefixes[max(0, end - 21) : end] for end in self.breakpoints if end]
        cached_counts = [count for window in windows for prefix, count in window if prefix in cache]
        self.request.cached_tokens = max(cached_counts, default=0)
        written = dict(window[-1] for window in windows if window[-1][1] >= self.min_cached_tokens)
        self.written_tokens = max(written.values(), default=0) - self.request.cached_tokens
        cache.update(written)

    def make_error_body(self, rejection):
        default_type = "api_error" if rejection.status >= 500 else "invalid_request_error"
        error = {
            "type": ERROR_TYPES.get(rejection.status, default_type),
            "message": rejection.message,
        }
        error |= {"details": {"error_code": rejection.code}} if rejection.code else {}
        return {"type": "error", "error": error, "request_id": f"req_{self.new_id()}"}

    def encode_error_event(self, rejection):
        return encode_event(self.make_error_body(rejection), "error")

    def make_response(self, reply):
        assert not reply.image, "The Anthropic format has no generated images."
        content, request = [], self.request
        if reply.reasoning is not None:
            signed_values = self.prefix, self.last_thinking_hash
            signature = ".".join([*signed_values, hash_values(*signed_values, reply.reasoning)])
            content.append(
                {"type": "thinking", "thinking": reply.reasoning, "signature": signature}
            )
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [reply.extra_block] if reply.extra_block else []
        for n, (name, arguments) in enumerate(reply.calls):
            call = {"id": f"toolu_{self.new_id(n)}", "name": name, "input": arguments}
            if name.startswith("computer."):
                call["toolset_name"], call["name"] = name.split(".")
            content.append({"type": "tool_use", **call})
        return {
            "id": f"msg_{self.new_id()}",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": content,
            "stop_reason": reply.stop or ("tool_use" if reply.calls else "end_turn"),
            "stop_sequence": None,
            "usage": {
                "input_tokens": request.input_tokens - request.cached_tokens - self.written_tokens,
                "cache_read_input_tokens": request.cached_tokens,
                "cache_creation_input_tokens": self.written_tokens,
                "output_tokens": sum(self.count_output_tokens(reply)),
            },
        }

    def encode_typed_event(self, kind, **fields):
        return encode_event({"type": kind, **fields}, kind)

    def make_events(self, message):
        encode_typed_event = self.encode_typed_event
        usage = message["usage"]
        initial_fields = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        head = [
            encode_typed_event("message_start", message=message | initial_fields),
            encode_typed_event("ping"),
        ]
        for index, block in enumerate(message["content"]):
            if (kind := block["type"]) == "tool_use":
                empty, text = {"input": {}}, to_json_text(block["input"] or "")
                deltas = [
                    ("input_json", "partial_json", chunk) for chunk in ["", *split_chunks(text)]
                ]
            elif kind not in ("text", "thinking"):
                empty, deltas = {}, []
            else:
                empty, deltas = (
                    {kind: ""},
                    [(kind, kind, chunk) for chunk in split_chunks(block[kind])],
                )
            if kind == "thinking":
                empty["signature"] = ""
                deltas.append(("signature", "signature", block["signature"]))
            head.append(
                encode_typed_event("content_block_start", index=index, content_block=block | empty)
            )
            for name, key, chunk in deltas:
                delta = {"type": f"{name}_delta", key: chunk}
                head.append(encode_typed_event("content_block_delta", index=index, delta=delta))
            head.append(encode_typed_event("content_block_stop", index=index))
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        return head, [
            encode_typed_event("message_delta", delta=stop, usage=usage),
            encode_typed_event("message_stop"),
        ]
