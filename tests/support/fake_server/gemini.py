"""Gemini's native API."""

import base64
import re

from tests.support.fake_server.api_format import (
    MB,
    ApiFormat,
    RequestRejected,
    encode,
    encode_event,
    hash_values,
    require_valid,
    split_chunks,
)
from tests.support.fake_server.media import CONTAINERS, decode, read_image

UNREADABLE = 400, "Unable to process input image. Please retry or report in the developer forum."
INVALID = 400, "Request contains an invalid argument."
ERRORS = {
    "auth": (403, "Method doesn't allow unregistered callers. Please use an API key."),
    "json": (400, "Invalid JSON payload received."),
    "body": (400, "Request payload size exceeds the limit: {limit} bytes."),
    "vision": (400, "Image input modality is not enabled for models/{model}"),
    "no_audio": (400, "Audio input modality is not enabled for models/{model}"),
    "no_pdf": (400, "Unsupported MIME type: application/pdf"),
    "type": (400, "Unsupported MIME type: {declared}"),
    "corrupt": UNREADABLE,
    "mismatch": (400, "Provided image is not valid."),
    "bytes": INVALID,
    "side": UNREADABLE,
    "many": UNREADABLE,
    "bad_audio": INVALID,
    "count": (400, "Too many images in request: {actual}, maximum allowed: {limit}."),
    "pages": (400, "The document contains {actual} pages which exceeds the page limit of {limit}."),
    "locked": (400, "The document has no pages."),
    "bad_pdf": (400, "The document has no pages."),
    "context": (
        400,
        "The input token count ({actual}) exceeds the maximum number of tokens allowed ({limit}).",
    ),
    "moderated": (400, "The request was blocked by the safety filters: PROHIBITED_CONTENT."),
    "tool": (
        400,
        "* GenerateContentRequest.tools[0].function_declarations[{index}].parameters: invalid.",
    ),
    "schema": (
        400,
        "The specified schema produces a constraint that has too many states for serving.",
    ),
    "signature": (400, "Corrupted thought signature."),
    "stale": (400, "Thought signature is not valid."),
}
STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
PLACEHOLDERS = b"context_engineering_is_the_way_to_go", b"skip_thought_signature_validator"
AUDIO_VIDEO_TYPES = {kind for kinds in CONTAINERS.values() for kind in kinds}
AUDIO_VIDEO_TYPES -= {"audio/mp4", "audio/m4a", "audio/webm"}
TOOL_RESULT_TYPES = "image/png", "image/jpeg", "image/webp", "application/pdf", "text/plain"
DATA_FIELDS = {"text", "inlineData", "fileData", "functionCall", "functionResponse"}
DATA_FIELDS |= {"executableCode", "codeExecutionResult", "toolCall", "toolResponse"}
METADATA_FIELDS = {"thought", "thoughtSignature", "mediaResolution", "videoMetadata"}
REQUEST_FIELDS = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig"}
REQUEST_FIELDS |= {"safetySettings", "cachedContent", "modelArmorConfig", "labels", "serviceTier"}
REQUEST_FIELDS |= {"continuationToken"}
RESOLUTIONS = {"LOW": 280, "MEDIUM": 560, "ULTRA_HIGH": 2240}
STOPS = {None: "STOP", "end_turn": "STOP", "max_tokens": "MAX_TOKENS", "refusal": "SAFETY"}


def normalize_fields(message, allowed_keys=None):
    """Return `message` with camelCase keys, and reject unknown ones.

    Protobuf accepts both camelCase and snake_case.
    """
    fields = {re.sub("_(.)", lambda m: m[1].upper(), key): value for key, value in message.items()}
    for key in fields.keys() - allowed_keys if allowed_keys else ():
        raise RequestRejected(
            f'Invalid JSON payload received. Unknown name "{key}": Cannot find field.'
        )
    return fields


def to_standard_base64(text):
    return text.replace("-", "+").replace("_", "/")


def sign_part(part):
    call = part.get("functionCall", {})
    return encode(hash_values("gemini", call.get("name"), call.get("args") or {}).encode())


class Gemini(ApiFormat):
    name = "gemini"
    errors = ERRORS
    key_headers = ("x-goog-api-key",)
    audio_tokens_per_second = 25
    min_cached_tokens = 2048

    def get_default_limits(self):
        self.is_gemini_3 = not re.search(r"gemini-[12]\.", self.request.model)
        self.page_tokens = 560 if self.is_gemini_3 else 258
        return {
            "audio": True,
            "max_images": 3600,
            "max_pages": 1000,
            "max_body_bytes": 20 * MB,
            "context_window": 1_048_576,
            "image_types": ("image/jpeg", "image/png", "image/webp", "image/heic", "image/heif"),
        }

    def count_image_tokens(self, width, height, detail):
        # Gemini 2.5 charged a flat 258 for a recorded image that its tile rule puts at 1032.
        level = (detail or "").removeprefix("MEDIA_RESOLUTION_")
        return RESOLUTIONS.get(level, 1120) if self.is_gemini_3 else 258

    def read(self, body):
        body = normalize_fields(body, REQUEST_FIELDS)
        config = normalize_fields(body.get("generationConfig", {}))
        self.resolution = config.get("mediaResolution")
        self.request.schema = config.get("responseJsonSchema")
        for tool in body.get("tools", ()):
            for declaration in normalize_fields(tool).get("functionDeclarations", ()):
                self.add_tool(
                    declaration["name"], declaration, declaration.get("parametersJsonSchema")
                )
        self.validate_built_in_tools(body)
        self.validate_model_features(normalize_fields(config.get("thinkingConfig", {})))
        require_valid(
            self.is_gemini_3 or not (self.request.tools and self.request.schema),
            "Function calling with a response mime type: 'application/json' is unsupported",
        )
        for part in body.get("systemInstruction", {}).get("parts", ()):
            self.add_text(part["text"])
        self.extend_prefix(body.get("tools"), body.get("systemInstruction"))
        require_valid(
            body.get("contents"), "* GenerateContentRequest.contents: contents is not specified"
        )
        role, open_calls, unsigned = None, [], False
        for n, content in enumerate(body["contents"]):
            previous, role = role, content.get("role", "user")
            require_valid(role in ("user", "model"), "Please use a valid role: user, model.")
            require_valid(
                content["parts"], f"* contents[{n}].parts: contents.parts must not be empty."
            )
            parts = [
                normalize_fields(part, DATA_FIELDS | METADATA_FIELDS) for part in content["parts"]
            ]
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            self.require_results(open_calls, results)
            calls = [part for part in parts if "functionCall" in part]
            require_valid(not (results if role == "model" else calls), INVALID[1])
            open_calls = [part["functionCall"] for part in calls]
            self.request.step += role == "model" != previous
            if calls and not calls[0].get("thoughtSignature"):
                unsigned = True
            elif role == "user" and not results:
                unsigned = False
            for part in parts:
                self.read_part(part, f"contents[{n}]")
                if not part.get("thought"):
                    self.extend_prefix(role, part | {"thoughtSignature": None})
        self.require_results(open_calls, [])
        require_valid(
            not (unsigned and self.is_gemini_3),
            "Function call is missing a thought_signature in functionCall parts. This is required "
            "for tools to work correctly.",
        )

    def validate_built_in_tools(self, body):
        kinds = {kind for tool in body.get("tools", ()) for kind in normalize_fields(tool)}
        self.has_computer = "computerUse" in kinds
        if "functionDeclarations" in kinds and kinds & {
            "googleSearch",
            "urlContext",
            "codeExecution",
        }:
            require_valid(self.is_gemini_3, "Tool use with function calling is unsupported")
            require_valid(
                body.get("toolConfig", {}).get("includeServerSideToolInvocations"),
                "Please enable tool_config.include_server_side_tool_invocations to use built-in "
                "tools with function calling.",
            )

    def validate_model_features(self, thinking):
        model = self.request.model
        require_valid(
            not (self.request.tools and "image" in model),
            f"Function calling is not enabled for models/{model}",
        )
        always_reasons = re.search(r"-pro|gemini-(3\.[7-9]|[4-9])", model)
        require_valid(
            not (always_reasons and thinking.get("thinkingBudget") == 0),
            "Budget 0 is invalid. This model only works in thinking mode.",
        )
        level = thinking.get("thinkingLevel")
        require_valid(
            not level or (self.is_gemini_3 and not (always_reasons and level == "MINIMAL")),
            f"Thinking level is unsupported: THINKING_LEVEL_{level}",
        )

    def require_results(self, calls, results):
        def get_call_keys(items):
            return sorted((item["name"], item.get("id") or "") for item in items)

        require_valid(
            get_call_keys(calls) == get_call_keys(results),
            "Please ensure that the number of function response parts is equal to the number of "
            "function call parts of the function call turn.",
        )
        for call, result in zip(calls, results, strict=True):
            require_valid(
                "safety_decision" not in call.get("args", {})
                or result["response"].get("safety_acknowledgement"),
                "The safety decision in the function call must be acknowledged.",
            )
            is_action = self.has_computer and call["name"] not in (*self.request.tools, "computer")
            require_valid(
                not is_action or "url" in result["response"],
                "Computer Use Model requires function response to contain the URL of the web page.",
            )

    def read_part(self, part, path):
        require_valid(
            len(DATA_FIELDS & part.keys()) == 1, f"* {path}.parts.data: required oneof field 'data'"
        )
        if signature := part.get("thoughtSignature"):
            padded = to_standard_base64(signature) + "=="
            if (
                signature.encode() not in PLACEHOLDERS
                and base64.b64decode(padded) not in PLACEHOLDERS
            ):
                self.verify_signature(signature, to_standard_base64(signature) == sign_part(part))
        if "text" in part:
            self.add_text(part["text"])
        elif "inlineData" in part:
            self.read_inline_data(part, path, nested=False)
        elif "functionCall" in part:
            call = normalize_fields(part["functionCall"], {"id", "name", "args"})
            require_valid(isinstance(call.get("args", {}), dict), f"Invalid value at '{path}.args'")
            self.count_input_tokens(call)
        elif "functionResponse" in part:
            result = normalize_fields(part["functionResponse"], {"id", "name", "response", "parts"})
            require_valid(
                isinstance(result["response"], dict), f"Invalid value at '{path}.response'"
            )
            for value in result["response"].values():
                self.add_text(value if isinstance(value, str) else repr(value))
            for inner in result.get("parts", ()):
                require_valid(
                    self.is_gemini_3,
                    "Multimodal function responses are not supported for this model.",
                )
                if "inlineData" in (inner := normalize_fields(inner, {"inlineData", "fileData"})):
                    self.read_inline_data(inner, path, nested=True)

    def read_inline_data(self, part, path, nested):
        blob = normalize_fields(part["inlineData"], {"mimeType", "data", "displayName"})
        data, kind = to_standard_base64(blob["data"]), blob["mimeType"]
        if nested and kind not in TOOL_RESULT_TYPES:
            self.reject_request("type", declared=kind)
        if kind.startswith("image/"):
            detail = part.get("mediaResolution", {}).get("level", self.resolution)
            self.add_image(data, kind, path, in_tool_result=nested, detail=detail)
        elif kind == "application/pdf":
            self.add_pdf(data, path, in_tool_result=nested)
        elif kind.startswith("text/"):
            self.add_text(decode(data).decode())
        elif kind in AUDIO_VIDEO_TYPES:
            self.add_audio_or_video(data, kind, AUDIO_VIDEO_TYPES, path)
        else:
            self.reject_request("type", declared=kind)

    def make_error_body(self, rejection):
        code = 503 if rejection.status == 200 else rejection.status
        status = STATUSES.get(code, "INTERNAL")
        return {"error": {"code": code, "message": rejection.message, "status": status}}

    def encode_error_event(self, rejection):
        return encode_event(self.make_error_body(rejection), newline="\r\n")

    def make_response(self, reply):
        parts = [{"text": reply.text}] if reply.text else []
        if reply.image:
            blob = {
                "mimeType": read_image(reply.image)["matching_types"][0],
                "data": encode(reply.image),
            }
            parts.append({"inlineData": blob})
        parts += [reply.extra_block] if reply.extra_block else []
        calls = [{"functionCall": {"name": name, "args": args}} for name, args in reply.calls]
        for n, part in enumerate(calls if self.is_gemini_3 else ()):
            part["functionCall"]["id"] = self.new_id(n)[-8:]
        if reply.reasoning is not None or (calls and self.is_gemini_3):
            for part in calls[:1] or parts[-1:]:
                part["thoughtSignature"] = sign_part(part)
        thoughts = [{"text": reply.reasoning, "thought": True}] if reply.reasoning else []
        answer, reasoning = self.count_output_tokens(reply)
        usage = {
            "promptTokenCount": self.request.input_tokens,
            "cachedContentTokenCount": self.request.cached_tokens,
            "candidatesTokenCount": answer,
            "thoughtsTokenCount": reasoning,
            "totalTokenCount": self.request.input_tokens + answer + reasoning,
        }
        content = {"role": "model", "parts": thoughts + parts + calls}
        stop = STOPS.get(reply.stop, reply.stop)
        ending = {"finishReason": stop}
        if reply.continuation_token:
            ending = {"finishReason": "CONTINUATION", "continuationToken": reply.continuation_token}
        return {
            "candidates": [{"content": content, "index": 0, **ending}],
            "usageMetadata": {name: count for name, count in usage.items() if count},
            "modelVersion": self.request.model,
            "responseId": self.new_id(),
        }

    def make_events(self, answer):
        def encode_chunk(part, **candidate_fields):
            candidate = {
                "content": {"role": "model", "parts": [part]},
                "index": 0,
                **candidate_fields,
            }
            return encode_event(answer | {"candidates": [candidate]}, newline="\r\n")

        (candidate,) = answer["candidates"]
        head, last = [], {"text": ""}
        for part in candidate["content"]["parts"]:
            if "text" not in part:
                head.append(encode_chunk(part))
                continue
            # The signature of streamed text follows the text, on an empty part.
            if "thoughtSignature" in part:
                last["thoughtSignature"] = part.pop("thoughtSignature")
            head += [encode_chunk(part | {"text": chunk}) for chunk in split_chunks(part["text"])]
        ending = {key: candidate[key] for key in candidate.keys() - {"content", "index"}}
        return head, [encode_chunk(last, **ending)]
