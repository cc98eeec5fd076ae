"""The code shared by OpenAI's two APIs: limits, errors, data URLs and image token counts."""

import math
import re

from tests.support.fake_server.api_format import MB, ApiFormat, iter_object_schemas, require_valid
from tests.support.fake_server.media import decode

UNSUPPORTED = (
    400,
    "You uploaded an unsupported image. Please make sure your image has of one the following "
    "formats: ['png', 'jpeg', 'gif', 'webp'].",
    "invalid_image_format",
)
INVALID = 400, "The image data you provided does not represent a valid image.", "invalid_image"
BAD_FILE = 400, "The file you uploaded is badly formatted or corrupted.", "invalid_file"
ERRORS = {
    "auth": (401, "You didn't provide an API key."),
    "json": (400, "We could not parse the JSON body of your request."),
    "body": (413, "Request Entity Too Large"),
    "type": UNSUPPORTED,
    "corrupt": INVALID,
    "mismatch": INVALID,
    "bytes": (400, "Image exceeds the maximum size of {limit} bytes.", "image_file_too_large"),
    "side": (400, "Image dimensions exceed max allowed size: {limit} pixels", "image_too_large"),
    "many": (400, "Image exceeds max allowed size for many-image requests: {limit} pixels"),
    "count": (400, "Too many images in request: {actual}, maximum allowed: {limit}."),
    "pages": (400, "A maximum of {limit} PDF pages may be provided."),
    "no_pdf": (400, "Invalid '{path}'. This model does not support file content types."),
    "tool": (400, "Invalid schema for function '{name}'.", "invalid_function_parameters"),
    "schema": (400, "Invalid schema for response_format 'answer': it is too complex."),
    "locked": BAD_FILE,
    "bad_pdf": BAD_FILE,
    "bad_audio": (
        400,
        "Invalid '{path}'. The data is not of a valid audio format.",
        "invalid_value",
    ),
    "moderated": (
        400,
        "Your input image may contain content that is not allowed by our safety system.",
        "image_content_policy_violation",
    ),
}
# The base token count and the tokens per tile of the models that use 512 px tiles.
TILED = {
    r"gpt-4o-mini": (2833, 5667),
    r"gpt-4o|gpt-4\.1(?!-mini|-nano)": (85, 170),
    r"gpt-5(\.1)?(?![.\d]|-mini|-nano)": (70, 140),
    r"o[13]": (75, 150),
}
PER_PATCH = {"gpt-4.1-mini": 1.62, "gpt-4.1-nano": 2.46, "gpt-5-nano": 1.5, "o4-mini": 1.72}
# The reasoning efforts that each model accepts. The first match wins.
EFFORTS = {
    r"gpt-[34]|(pix|codes)tral|mistral-large": (),
    r"gpt-5-pro": ("high",),
    r"gpt-5\.\d-pro": ("medium", "high", "xhigh"),
    r"o\d|gpt-oss|.*codex": ("low", "medium", "high"),
    r"gpt-5(-|$)": ("minimal", "low", "medium", "high"),
    r"gpt-5\.": ("none", "low", "medium", "high", "xhigh"),
    r"gpt-6.*astra": ("low", "medium", "high", "xhigh", "max"),
    r"(mis|magis)tral": ("none", "high"),
}


def count_patches(width, height, side, budget):
    scale = min(1, side / max(width, height))
    columns, rows = width * scale / 32, height * scale / 32
    if math.ceil(columns) * math.ceil(rows) > budget:
        scale = math.sqrt(budget / (columns * rows))
        columns, rows = columns * scale, rows * scale
        scale = min(max(1, int(columns)) / columns, max(1, int(rows)) / rows)
        columns, rows = columns * scale, rows * scale
    return math.ceil(round(columns, 6)) * math.ceil(round(rows, 6))


class OpenAI(ApiFormat):
    key_headers = ("authorization", "api-key")
    rejects_animation = True
    page_tokens = 220

    def get_default_limits(self):
        return {
            "audio": "audio" in self.request.model,
            "max_images": 1500,
            "max_body_bytes": 512 * MB,
            "max_image_bytes": 20 * MB,
            "context_window": 128_000 if "gpt-4o" in self.request.model else 1_000_000,
            "image_types": ("image/jpeg", "image/png", "image/gif", "image/webp"),
        }

    def count_image_tokens(self, width, height, detail):
        model = self.request.model.rpartition("/")[2]
        for pattern, (base, tile) in TILED.items():
            if re.match(pattern, model):
                scale = min(1, 2048 / max(width, height), 768 / min(width, height))
                tiles = math.ceil(width * scale / 512) * math.ceil(height * scale / 512)
                return base + tile * tiles * (detail != "low")
        side, budget = 2048, 6144
        if re.match(r"gpt-(5\.[4-9]|6)", model):
            if detail == "low":
                side = 2048 if "5.4" in model else 512
            elif detail == "high" or ("5.4" in model and detail != "original"):
                side, budget = 65535 if "gpt-6" in model else 2048, 2500
            else:
                side, budget = (6000, 10_000) if re.search(r"5\.[45]", model) else (65535, math.inf)
        count = count_patches(width, height, side, budget)
        message = (
            f"The image requires {count} patches after processing, exceeding the limit of 30000"
        )
        require_valid(count <= 30_000, message, code="image_too_large")
        rate = next((rate for name, rate in PER_PATCH.items() if model.startswith(name)), 1.2)
        return math.ceil(round(count * rate, 6))

    def validate_effort(self, effort, parameter):
        for pattern, efforts in EFFORTS.items():
            if effort and re.match(pattern, self.request.model):
                require_valid(
                    effort in efforts,
                    f"Unsupported value: '{parameter}' does not support '{effort}' with this "
                    f"model. Supported values are: {', '.join(map(repr, efforts))}.",
                    code="unsupported_value",
                )
                return

    def parse_data_url(self, url, path):
        match = re.match(r"data:([\w.+/-]+);base64,", url)
        message = f"Invalid '{path}'. Expected a base64-encoded data URL."
        require_valid(match, message, code="invalid_value")
        return url[match.end() :], match[1]

    def read_image_url(self, url, detail, path, nested=False):
        require_valid(
            detail in (None, "auto", "low", "high", "original"), f"Invalid '{path}.detail'."
        )
        if not url.startswith(("http://", "https://")):
            self.add_image(
                *self.parse_data_url(url, path), path, detail=detail, in_tool_result=nested
            )

    def read_file(self, file, path, nested=False):
        if file.get("file_id") or file.get("file_url"):
            return
        require_valid(file.get("filename"), f"Missing required parameter: '{path}.filename'.")
        data, media_type = self.parse_data_url(file["file_data"], path)
        require_valid(len(data) * 3 // 4 <= 50 * MB, f"Invalid '{path}'. The file is over 50 MB.")
        if media_type.startswith("text/") and self.name == "responses":
            self.add_text(decode(data).decode())
            return
        require_valid(
            media_type == "application/pdf",
            f"Invalid file data: '{path}.file_data'. Expected a base64-encoded data URL with a "
            f"valid file MIME type, but got unsupported MIME type '{media_type}'.",
            code="invalid_value",
        )
        self.add_pdf(data, path, in_tool_result=nested)

    def read_schema(self, holder, key):
        """Return `holder[key]`, after validating it as a strict schema if `holder` is strict."""
        for schema in iter_object_schemas(holder.get(key) if holder.get("strict") else None):
            require_valid(
                schema.get("additionalProperties") is False,
                "Invalid schema: 'additionalProperties' is required to be supplied and be false.",
            )
            require_valid(
                set(schema.get("required", ())) == set(schema.get("properties", ())),
                "Invalid schema: 'required' must be an array including every key in properties.",
            )
        return holder.get(key)

    def read_call(self, call_id, function, path, max_length):
        message = f"Invalid '{path}': expected a string of 1 to {max_length} characters."
        require_valid(0 < len(call_id) <= max_length, message, code="string_above_max_length")
        require_valid(
            isinstance(function["arguments"], str), f"Invalid type for '{path}.arguments'."
        )
        self.count_input_tokens(function["name"] + function["arguments"])

    def make_error_body(self, rejection):
        kind = "invalid_request_error" if 400 <= rejection.status < 500 else "server_error"
        code = rejection.code or ("rate_limit_exceeded" if rejection.status == 429 else None)
        return {"error": {"message": rejection.message, "type": kind, "param": None, "code": code}}

    def make_usage(self, reply, input_name, output_name):
        answer, reasoning = self.count_output_tokens(reply)
        return {
            f"{input_name}_tokens": self.request.input_tokens,
            f"{input_name}_tokens_details": {"cached_tokens": self.request.cached_tokens},
            f"{output_name}_tokens": answer + reasoning,
            f"{output_name}_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": self.request.input_tokens + answer + reasoning,
        }
