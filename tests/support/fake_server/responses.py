"""OpenAI's Responses API."""

import itertools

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

UNVERIFIED = (
    400,
    "The encrypted content for item {item} could not be verified.",
    "invalid_encrypted_content",
)
ERRORS = openai.ERRORS | {
    "vision": (
        400,
        "Model '{model}' does not support image inputs. Try again with a vision model.",
    ),
    "no_audio": (400, "Model '{model}' does not support audio inputs."),
    "context": (
        400,
        "Your input exceeds the context window of this model. Please adjust your input and try "
        "again.",
        "context_length_exceeded",
    ),
    "signature": UNVERIFIED,
    "stale": UNVERIFIED,
}
AUDIO = "audio/wav", "audio/mpeg", "audio/mp3", "audio/mp4", "audio/m4a", "audio/webm", "audio/ogg"
INCOMPLETE = {"max_tokens": "max_output_tokens", "refusal": "content_filter", "end_turn": None}


class Responses(openai.OpenAI):
    name = "responses"
    errors = ERRORS

    def read(self, body):
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                self.add_tool(tool["name"], tool, tool.get("parameters"))
                self.read_schema(tool, "parameters")
            else:
                self.request.tools.append(tool["type"])
        self.request.schema = self.read_schema(body.get("text", {}).get("format", {}), "schema")
        self.validate_effort(body.get("reasoning", {}).get("effort"), "reasoning.effort")
        if body.get("instructions"):
            self.add_text(body["instructions"])
        self.extend_prefix(body.get("tools"), body.get("instructions"))
        items = body["input"]
        previous_id = body.get("previous_response_id")  # Only a WebSocket retains a response.
        message = f"Previous response with id '{previous_id}' not found."
        require_valid(not previous_id, message, code="previous_response_not_found")
        require_valid(items, "Missing required parameter: 'input'.")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        open_calls, is_assistant, pending_checks = [], False, {}
        for n, item in enumerate(items):
            kind, path, was_assistant = item.get("type", "message"), f"input[{n}]", is_assistant
            is_assistant = (
                not kind.endswith("_output") and item.get("role", "assistant") == "assistant"
            )
            self.request.step += is_assistant and not was_assistant
            if kind == "message":
                role = item["role"]
                require_valid(
                    role in ("user", "assistant", "system", "developer"), f"Invalid '{path}'."
                )
                self.require_results([] if is_assistant and was_assistant else open_calls)
                self.read_content(item["content"], role, f"{path}.content")
            elif kind == "function_call":
                self.read_call(item["call_id"], item, f"{path}.call_id", 64)
                message = f"Invalid '{path}.id'. Expected an ID that begins with 'fc'."
                require_valid(item.get("id", "fc").startswith("fc"), message)
                open_calls.append(item["call_id"])
            elif kind == "function_call_output":
                message = (
                    f"No tool call found for function call output with call_id {item['call_id']}."
                )
                require_valid(item["call_id"] in open_calls, message)
                open_calls.remove(item["call_id"])
                self.read_content(item["output"], "tool", f"{path}.output")
            elif kind == "computer_call":
                require_valid(
                    {"computer", "computer_use_preview"} & set(self.request.tools),
                    f"Invalid '{path}': the computer tool is not in 'tools'.",
                )
                open_calls.append(item["call_id"])
                pending_checks[item["call_id"]] = item["pending_safety_checks"]
                self.count_input_tokens(item)
            elif kind == "computer_call_output":
                open_calls.remove(item["call_id"])
                require_valid(
                    item.get("acknowledged_safety_checks", []) == pending_checks[item["call_id"]],
                    f"Computer tool has unacknowledged safety check for {item['call_id']}.",
                )
                self.read_image_url(item["output"]["image_url"], None, path, True)
                self.extend_prefix(item["output"])
            elif kind == "code_interpreter_call":
                is_expired = item["container_id"] in self.limits.expired_containers
                require_valid(not is_expired, "Container is expired.")
            elif kind == "reasoning":
                self.read_reasoning(item, items[n + 1] if n + 1 < len(items) else {}, path)
                continue
            else:
                require_valid(
                    kind in ("image_generation_call", "web_search_call"),
                    f"Invalid value: '{kind}'.",
                )
            self.extend_prefix(
                {key: item[key] for key in item.keys() - {"content", "output", "id"}}
            )
        self.require_results(open_calls)

    def require_results(self, open_calls):
        require_valid(
            not open_calls, f"No tool output found for function call {', '.join(open_calls)}."
        )

    def read_reasoning(self, item, following, path):
        name, signature = item["id"], item.get("encrypted_content")
        require_valid("summary" in item, f"Missing required parameter: '{path}.summary'.")
        require_valid(
            signature or self.request.json.get("store", True),
            f"Item with id '{name}' not found. Items are not persisted when `store` is set to "
            "false.",
            404,
        )
        if signature:
            self.verify_signature(signature, signature == hash_values("responses", name), item=name)
        # The ids of one response's items share a suffix. Ids from a real vendor vary in format.
        require_valid(
            following.get("id", "")[-16:] == name[-16:]
            or (signature in self.limits.trusts and "id" in following),
            f"Item '{name}' of type 'reasoning' was provided without its required following item.",
        )

    def read_content(self, content, role, path):
        text, nested = "output_text" if role == "assistant" else "input_text", role == "tool"
        parts = [{"type": text, "text": content}] if isinstance(content, str) else content
        for n, part in enumerate(parts):
            kind, location = part["type"], f"{path}[{n}]"
            if kind == text:
                self.add_text(part["text"])
            elif role == "assistant":
                require_valid(
                    kind == "refusal", f"Invalid value: '{kind}'. Supported: 'output_text'."
                )
            elif kind == "input_image":
                if not part.get("file_id"):
                    self.read_image_url(part["image_url"], part.get("detail"), location, nested)
            elif kind == "input_file":
                self.read_file(part, location, nested)
            elif kind == "input_audio":
                data, media_type = self.parse_data_url(part["audio_url"], location)
                self.add_audio_or_video(data, media_type, AUDIO, location, in_tool_result=nested)
            else:
                raise RequestRejected(
                    f"Invalid value: '{kind}' at '{location}'.", code="invalid_value"
                )
            self.extend_prefix(role, part)

    def encode_error_event(self, rejection):
        error = {
            "code": rejection.code or "server_error",
            "message": rejection.message,
            "param": None,
        }
        return encode_event({"type": "error", **error}, "error")

    def make_response(self, reply):
        output = []

        def add_item(kind, prefix, **fields):
            output.append({"type": kind, "id": f"{prefix}_{len(output)}{self.new_id()}", **fields})

        if reply.reasoning is not None:
            summary = [{"type": "summary_text", "text": reply.reasoning}] if reply.reasoning else []
            add_item("reasoning", "rs", summary=summary)
            output[0]["encrypted_content"] = hash_values("responses", output[0]["id"])
        for text, phase in (reply.commentary, "commentary"), (reply.text, "final_answer"):
            content = [{"type": "output_text", "text": text, "annotations": []}]
            fields = {"phase": phase} if reply.commentary else {}
            if text:
                add_item(
                    "message",
                    "msg",
                    role="assistant",
                    status="completed",
                    content=content,
                    **fields,
                )
        if reply.extra_block:
            add_item(reply.extra_block["type"], "item", **reply.extra_block)
        if reply.image:
            kind = read_image(reply.image)["matching_types"][0].removeprefix("image/")
            image = {"result": encode(reply.image), "output_format": kind}
            add_item("image_generation_call", "ig", status="completed", **image)
        for n, (name, arguments) in enumerate(reply.calls):
            call = {"call_id": f"call_{self.new_id(n)}", "arguments": to_json_text(arguments)}
            if name == "computer_call":
                fields = {"call_id": call["call_id"], "pending_safety_checks": [], **arguments}
                add_item(name, "cu", status="completed", **fields)
            else:
                add_item("function_call", "fc", name=name, status="completed", **call)
        reason = INCOMPLETE.get(reply.stop, reply.stop)
        compression = self.configured_limits.context_compression
        return {
            "id": f"resp_{self.new_id()}",
            "object": "response",
            "created_at": 1_800_000_000,
            "model": self.request.model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": output,
            "usage": self.make_usage(reply, "input", "output"),
        } | ({"image": {"context_compression": compression}} if compression else {})

    def make_events(self, response):
        events, numbers = [], itertools.count()

        def add_event(kind, **fields):
            data = {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
            events.append(encode_event(data, data["type"]))

        initial_fields = {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        add_event("created", response=response | initial_fields)
        add_event("in_progress", response=response | initial_fields)
        blank = {"content": [], "summary": [], "arguments": "", "encrypted_content": "partial"}
        for index, item in enumerate(response["output"]):
            location = {"output_index": index, "item_id": item["id"]}
            initial_item = item | {key: blank[key] for key in blank.keys() & item.keys()}
            add_event("output_item.added", output_index=index, item=initial_item)
            for part in item.get("summary", ()):
                for chunk in split_chunks(part["text"]):
                    add_event(
                        "reasoning_summary_text.delta", **location, summary_index=0, delta=chunk
                    )
            for part in item.get("content", ()):
                add_event(
                    "content_part.added", **location, content_index=0, part=part | {"text": ""}
                )
                for chunk in split_chunks(part["text"]):
                    add_event("output_text.delta", **location, content_index=0, delta=chunk)
                add_event("output_text.done", **location, content_index=0, text=part["text"])
                add_event("content_part.done", **location, content_index=0, part=part)
            for chunk in split_chunks(item.get("arguments", "")):
                add_event("function_call_arguments.delta", **location, delta=chunk)
            add_event("output_item.done", output_index=index, item=item)
        add_event(response["status"], response=response)
        return events[:-1], events[-1:]
