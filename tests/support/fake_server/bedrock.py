"""Amazon Bedrock: authentication, event streams, InvokeModel for Claude, and Converse."""

import functools
import hashlib
import json
import math
import re
import struct
import zlib

from tests.support.fake_server.anthropic import Anthropic
from tests.support.fake_server.api_format import (
    ApiFormat,
    RequestRejected,
    encode,
    hash_values,
    require_valid,
    split_chunks,
    to_json_text,
)

EXCEPTIONS = {
    200: "modelStreamErrorException",
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
UNSUPPORTED = "This model doesn't support the {} content block that you provided."
CORRUPT = 400, "The model returned the following errors: Could not process image"
BAD_DOCUMENT = 400, "The document source bytes could not be parsed as the specified format."
SIGNATURE = 400, "{path}: Invalid `signature` in `thinking` block"
ERRORS = {
    "auth": (403, "Missing Authentication Token"),
    "json": (400, "Malformed input request, please reformat your input and try again."),
    "body": (413, "Request Entity Too Large"),
    "vision": (400, UNSUPPORTED.format("image")),
    "no_audio": (400, UNSUPPORTED.format("audio")),
    "no_pdf": (400, "This model doesn't support documents."),
    "type": CORRUPT,
    "corrupt": CORRUPT,
    "mismatch": CORRUPT,
    "bytes": (400, "{path}: image exceeds {mb} MB maximum: {actual} bytes > {limit} bytes"),
    "side": (400, "{path}: image dimensions exceed max allowed size: {limit} pixels"),
    "count": (400, "Too many images in request: {actual}, maximum allowed: {limit}."),
    "pages": (400, "A maximum of {limit} PDF pages may be provided."),
    "locked": BAD_DOCUMENT,
    "bad_pdf": BAD_DOCUMENT,
    "bad_audio": (400, "The video source bytes could not be parsed as the specified format."),
    "context": (400, "Input is too long for requested model."),
    "moderated": (400, "The request was blocked by our content filters."),
    "signature": SIGNATURE,
    "stale": SIGNATURE,
    "tool": (
        400,
        "The json schema definition at toolConfig.tools.{index}.toolSpec.inputSchema is invalid.",
    ),
}
DOCUMENT_NAME_PATTERN = r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*"
STOPS = {"refusal": "content_filtered"}


def encode_frame(payload, name, message_type="event"):
    """Encode one message of an AWS event stream."""
    headers = b""
    for key, value in {f":{message_type}-type": name, ":message-type": message_type}.items():
        headers += struct.pack(">B", len(key)) + key.encode()
        headers += struct.pack(">BH", 7, len(value)) + value.encode()
    body = json.dumps(payload | {"p": "abc"}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


@functools.cache
def load_converse_shape():
    import botocore.session

    service = botocore.session.Session().get_service_model("bedrock-runtime")
    return service.operation_model("ConverseStream").input_shape


def validate_converse_body(body):
    """Validate `body`, including its `modelId`, against botocore's service model."""
    from botocore.validate import ParamValidator

    report = ParamValidator().validate(body, load_converse_shape())
    require_valid(not report.has_errors(), report.generate_report())
    _validate_strings(body, load_converse_shape(), "request")


def _validate_strings(value, shape, path):
    """Check the enumerations, patterns and maximum lengths, which `ParamValidator` ignores."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for key, item in value.items():
            _validate_strings(item, shape.members[key], f"{path}.{key}")
    elif shape.type_name == "list":
        for index, item in enumerate(value, 1):
            _validate_strings(item, shape.member, f"{path}.{index}.member")
    elif shape.type_name == "string":
        pattern, max_length = shape.metadata.get("pattern"), shape.metadata.get("max", math.inf)
        require_valid(
            value in (shape.enum or [value])
            and len(value) <= max_length
            and (not pattern or re.fullmatch(pattern, value)),
            f"1 validation error detected: Value at '{path}' failed to satisfy constraint",
        )


class Bedrock(ApiFormat):
    """The authentication, errors and framing that both of Bedrock's API formats share."""

    stream_content_type = "application/vnd.amazon.eventstream"

    def authenticate_request(self):
        headers = self.request.headers
        if not headers.get("authorization", "").startswith("AWS4-HMAC-SHA256"):
            return super().authenticate_request()
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        fields = dict(re.findall(r"(\w+)=([^,]+)", headers["authorization"]))
        key_id, _, region, service, _ = fields["Credential"].split("/")
        secret = self.configured_limits.aws_secret_keys.get(key_id)
        require_valid(secret, "The security token included in the request is invalid.", 403)
        signed_headers = {name: headers[name] for name in fields["SignedHeaders"].split(";")}
        url = f"http://{headers['host']}{self.request.raw_path}"
        request = AWSRequest("POST", url, signed_headers, self.request.body)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = SigV4Auth(Credentials(key_id, secret), "bedrock", region)
        canonical_request = signer.canonical_request(request)
        signature = signer.signature(signer.string_to_sign(request, canonical_request), request)
        body_digest = hashlib.sha256(self.request.body).hexdigest()
        require_valid(
            (signature, service) == (fields["Signature"], "bedrock")
            and canonical_request.endswith(body_digest),
            "The request signature we calculated does not match the signature you provided. "
            f"The Canonical String for this request should have been '{canonical_request}'",
            403,
            "InvalidSignatureException",
        )
        is_expired = headers.get("x-amz-security-token") in self.configured_limits.expired_keys
        message = "The security token included in the request is expired"
        return require_valid(not is_expired, message, 403, "ExpiredTokenException")

    def reject_expired_key(self, key):
        raise RequestRejected("Bearer Token has expired", 403)

    def make_error_body(self, rejection):
        return {"message": rejection.message}

    def make_error_headers(self, rejection):
        name = rejection.code or EXCEPTIONS.get(rejection.status, "InternalServerException")
        return {"x-amzn-errortype": f"{name}:http://internal.amazon.com/coral/com.amazon.bedrock/"}

    def encode_error_event(self, rejection):
        name = rejection.code or EXCEPTIONS[200]
        return encode_frame(self.make_error_body(rejection), name, "exception")


class BedrockInvoke(Bedrock, Anthropic):
    key_headers = ("authorization",)

    def get_default_limits(self):
        limits = {"max_body_bytes": 20_000_000, "max_image_bytes": 5 * 2**20}
        return super().get_default_limits() | limits

    def read_version(self, body):
        for name in body.keys() & {"model", "stream", "cache_control"}:
            raise RequestRejected(f"{name}: Extra inputs are not permitted")
        versions = ["bedrock-2023-05-31"] + ["2026-10-21"] * (self.version >= (4, 7))
        require_valid(body.get("anthropic_version") in versions, "anthropic_version: Invalid")
        return body["anthropic_version"]

    def encode_typed_event(self, kind, **fields):
        event = json.dumps({"type": kind, **fields}).encode()
        return encode_frame({"bytes": encode(event)}, "chunk")


class Converse(Bedrock):
    name = "converse"
    errors = ERRORS

    def get_default_limits(self):
        self.is_nova = "nova" in self.request.model
        return {
            "max_images": 20,
            "max_body_bytes": 25_000_000,
            "max_image_bytes": 5_000_000,
            "max_side": 8000,
            "context_window": 1_000_000,
            "image_types": ("image/jpeg", "image/png", "image/gif", "image/webp"),
        }

    def count_image_tokens(self, width, height, detail):
        return min(2600, max(200, width * height // 500))

    def read(self, body):
        validate_converse_body(body | {"modelId": self.request.model})
        self.document_names = []
        for tool in body.get("toolConfig", {}).get("tools", ()):
            self.add_tool(tool["toolSpec"]["name"], tool, tool["toolSpec"]["inputSchema"]["json"])
        require_valid(
            not (self.request.tools and self.request.stream and "llama3" in self.request.model),
            "This model doesn't support tool use in streaming mode.",
        )
        self.extend_prefix(body.get("toolConfig"))
        for block in body.get("system", ()):
            self.read_block(block, "system", "system")
        open_calls = []
        for n, message in enumerate(body["messages"]):
            role, blocks = message["role"], message["content"]
            require_valid(
                role == ("user", "assistant")[n % 2],
                "A conversation must start with a user message and alternate between the roles.",
            )
            require_valid(
                blocks, f"The content field in the Message object at messages.{n} is empty."
            )
            kinds = {kind for block in blocks for kind in block} - {"cachePoint"}
            require_valid(
                self.request.tools or not kinds & {"toolUse", "toolResult"},
                "The toolConfig field must be defined when using toolUse and toolResult blocks.",
            )
            require_valid(
                self.is_nova or "toolResult" not in kinds or len(kinds) == 1,
                "Conversation blocks and tool result blocks cannot be provided in the same turn.",
            )
            require_valid(
                "document" not in kinds or "text" in kinds,
                "A text block must be included when using documents.",
            )
            results = [
                block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block
            ]
            require_valid(results == open_calls, f"Expected toolResult blocks at messages.{n}")
            open_calls = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
            self.request.step += role == "assistant"
            for m, block in enumerate(blocks):
                self.read_block(block, role, f"messages.{n}.content.{m}")
        require_valid(not open_calls, "Expected toolResult blocks after the last message.")

    def read_block(self, block, role, path):
        ((kind, value),) = block.items()
        require_valid(
            role in ("user", "result") or kind not in ("image", "document", "video"),
            f"{path}: Only user messages can contain this block.",
        )
        require_valid(role != "result" or kind == "text" or self.is_nova, UNSUPPORTED.format(kind))
        match kind:
            case "text":
                require_valid(
                    value.strip(), f"The text field in the ContentBlock at {path} is blank."
                )
                self.add_text(value)
            case "image":
                data, media_type = value["source"]["bytes"], f"image/{value['format']}"
                self.add_image(data, media_type, path, in_tool_result=role == "result")
            case "video":
                media_type = f"video/{value['format']}"
                self.add_audio_or_video(value["source"]["bytes"], media_type, [media_type], path)
            case "document":
                self.read_document(value, path)
            case "toolUse":
                self.count_input_tokens([value["name"], value["input"]])
            case "toolResult":
                require_valid(
                    self.is_nova or "status" not in value,
                    "This model doesn't support the status field.",
                )
                for inner in value["content"]:
                    self.read_block(inner, "result", path)
            case "reasoningContent":
                text, signature = (value["reasoningText"].get(key) for key in ("text", "signature"))
                self.verify_signature(
                    signature, signature == hash_values("converse", text), path=path
                )
        if kind not in ("reasoningContent", "cachePoint"):
            self.extend_prefix(role, block)

    def read_document(self, document, path):
        name, data = document["name"], document["source"]["bytes"]
        require_valid(re.fullmatch(DOCUMENT_NAME_PATTERN, name), "The document name is invalid.")
        require_valid(
            name not in self.document_names, "Messages can't contain duplicate document names."
        )
        self.document_names.append(name)
        require_valid(
            len(self.document_names) <= 5, "You can't include more than 5 documents in a request."
        )
        require_valid(len(data) <= 6_000_000, "The maximum document size is 4.5 MB.")
        self.add_pdf(data, path)

    def make_response(self, reply):
        content, request = [], self.request
        if reply.reasoning is not None:
            signed = {
                "text": reply.reasoning,
                "signature": hash_values("converse", reply.reasoning),
            }
            content.append({"reasoningContent": {"reasoningText": signed}})
        content += [{"text": reply.text}] if reply.text else []
        content += [reply.extra_block] if reply.extra_block else []
        for n, (name, arguments) in enumerate(reply.calls):
            call = {"toolUseId": f"tooluse_{self.new_id(n)}", "name": name, "input": arguments}
            content.append({"toolUse": call})
        output_tokens = sum(self.count_output_tokens(reply))
        stop = STOPS.get(reply.stop, reply.stop) or ("tool_use" if reply.calls else "end_turn")
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": stop,
            "usage": {
                "inputTokens": request.input_tokens - request.cached_tokens,
                "cacheReadInputTokens": request.cached_tokens,
                "outputTokens": output_tokens,
                "totalTokens": request.input_tokens + output_tokens,
            },
        }

    def make_events(self, response):
        head = [encode_frame({"role": "assistant"}, "messageStart")]
        for index, block in enumerate(response["output"]["message"]["content"]):
            location = {"contentBlockIndex": index}
            match block:
                case {"text": text}:
                    deltas = [{"text": chunk} for chunk in split_chunks(text)]
                case {"toolUse": call}:
                    start = {"toolUse": {key: call[key] for key in ("toolUseId", "name")}}
                    head.append(encode_frame(location | {"start": start}, "contentBlockStart"))
                    chunks = split_chunks(to_json_text(call["input"]))
                    deltas = [{"toolUse": {"input": chunk}} for chunk in chunks]
                case {"reasoningContent": {"reasoningText": signed}}:
                    fields = [{"text": chunk} for chunk in split_chunks(signed["text"])]
                    fields.append({"signature": signed["signature"]})
                    deltas = [{"reasoningContent": item} for item in fields]
                case _:
                    deltas = [block]
            head += [
                encode_frame(location | {"delta": delta}, "contentBlockDelta") for delta in deltas
            ]
            head.append(encode_frame(location, "contentBlockStop"))
        return head, [
            encode_frame({"stopReason": response["stopReason"]}, "messageStop"),
            encode_frame({"usage": response["usage"], "metrics": {"latencyMs": 1}}, "metadata"),
        ]
