"""The code shared by all API formats: the request record, the limits and media validation."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import pybase64

from tests.support.fake_server.media import (
    Part,
    hash_text,
    inspect_part,
    read_audio_or_video,
    read_image,
    read_pdf,
)

MB = 2**20


@dataclass
class Limits:
    """The limits and faults that the server applies. `None` selects the vendor's value.

    Where sources disagree about a vendor's limit, the default is the lowest one.
    """

    vision: bool = True
    audio: bool | None = None
    pdf: bool = True
    auth: bool = True
    """Whether an API key is required. Local servers require none."""
    max_images: int | None = None
    max_body_bytes: int | None = None
    max_image_bytes: int | None = None
    """The maximum length of one image's base64."""
    max_side: int | None = None
    many_image_side: int | None = None
    """The maximum side in pixels when a request has more than 20 images."""
    max_pages: int | None = None
    context_window: int | None = None
    image_types: Collection[str] | None = None
    rejects: Callable[[Part], bool] | None = None
    """Selects images to reject as corrupt, with an error that does not identify the image."""
    moderates: Callable[[Part], bool] | None = None
    moderation_status: int = 400
    drops_images: bool | str = False
    """Respond with 200 but count no image tokens. "tool" drops only images in tool results."""
    stale_reasoning: bool = False
    """Reject every reasoning signature in a request."""
    trusts: Collection[str] = ()
    """Signatures issued by a real vendor, which are accepted without verification."""
    expired_keys: Collection[str] = ()
    """The API keys, bearer tokens and AWS session tokens to reject."""
    aws_secret_keys: dict[str, str] = field(
        default_factory=lambda: {"AKIAFAKESERVER": "fake-secret"}
    )
    """The secret key for each AWS access key id, for verifying SigV4 signatures."""
    deployments: dict[str, str] = field(default_factory=dict)
    """The model behind each Azure deployment name or gateway alias."""
    rejected_tools: Collection[str] = ()
    """The names of tools whose schemas are rejected, although they break no known rule."""
    expired_containers: Collection[str] = ()
    """The ids of the code sandboxes that no longer exist."""
    rejects_output_schema: bool = False
    """Reject every output schema as too large to compile."""
    threads: str = "supported"
    """The treatment of `thread`: "supported", "unsupported" for the organisation, rejected as an
    "unknown" field, or silently "discarded", as by some gateways."""
    thread_seconds: float = 300
    websocket_status: int | None = 101
    """The status of a WebSocket handshake, or None to leave it unanswered."""
    websocket_seconds: float = 3600
    max_websocket_message_bytes: int = 16 * MB
    context_compression: str | None = None
    """The `image.context_compression` of each Responses reply."""


@dataclass
class ReceivedRequest:
    """One request and the status that the server responded with."""

    api_format: str
    """The API format: anthropic, chat, responses, gemini or converse."""
    path: str
    headers: dict[str, str] = field(repr=False)
    """The headers, with lower-case names."""
    body: bytes = field(repr=False)
    size: int
    json: dict | None = field(default=None, repr=False)
    """The model's effective input, which includes the conversation that the request continues."""
    incremental: str | None = None
    """Either "create" or "continue" in a message thread or on a WebSocket."""
    raw_path: str = field(default="", repr=False)
    """The path and query, percent-encoded as they were sent."""
    status: int | None = None
    error: str | None = None
    model: str = ""
    stream: bool = False
    step: int = 0
    """The number of assistant turns in the request."""
    texts: list[str] = field(default_factory=list, repr=False)
    images: list[Part] = field(default_factory=list, repr=False)
    pdfs: list[Part] = field(default_factory=list, repr=False)
    audio: list[Part] = field(default_factory=list, repr=False)
    videos: list[Part] = field(default_factory=list, repr=False)
    tools: list[str] = field(default_factory=list)
    schema: dict | None = field(default=None, repr=False)
    signatures: int = 0
    """The number of signed reasoning blocks in the request."""
    input_tokens: int = 0
    """The number of input tokens, including cached tokens."""
    cached_tokens: int = 0
    repeats_prefix: bool = False
    """Whether the last accepted request is a prefix, ignoring cache markers and reasoning."""

    @property
    def text(self):
        return "\n".join(self.texts)

    def discard_body(self):
        self.body, self.json, self.texts = b"", None, []
        self.images, self.pdfs, self.audio, self.videos = [], [], [], []


class RequestRejected(Exception):
    """Raised during validation to respond with an error in the vendor's format."""

    def __init__(self, message, status=400, code=None):
        self.message, self.status, self.code = message, status, code


def require_valid(condition, message, status=400, code=None):
    if not condition:
        raise RequestRejected(message, status, code)


def count_tokens(text):
    return math.ceil(len(text or "") / 4)


def split_chunks(text):
    return re.findall(r"\s*\S{1,12}|\s+", text)


def to_json_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def encode_event(data, name=None, newline="\n"):
    name_line = f"event: {name}{newline}" if name else ""
    return f"{name_line}data: {json.dumps(data, ensure_ascii=False)}{newline}{newline}".encode()


def hash_values(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def encode(data):
    return pybase64.b64encode_as_string(data)


def iter_object_schemas(schema):
    """Yield every object schema within the JSON schema `schema`."""
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            yield schema
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        yield from iter_object_schemas(child)


def has_array_without_items(schema):
    if isinstance(schema, dict):
        if schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
            return True
        schema = list(schema.values())
    return isinstance(schema, list) and any(map(has_array_without_items, schema))


def _normalize_value(value):
    """Return `value` with sorted keys, hashed long strings and no cache markers."""
    if isinstance(value, str):
        return hash_text(value) if len(value) > 500 else value
    if isinstance(value, dict):
        markers = ("cache_control", "prompt_cache_breakpoint")
        return {key: _normalize_value(value[key]) for key in sorted(value) if key not in markers}
    return [_normalize_value(item) for item in value] if isinstance(value, list) else value


class ApiFormat:
    """Validates one request and encodes its reply in one API format.

    A subclass defines `errors`, which maps each kind of rejection to its status, message and
    optional code, and these methods: `get_default_limits`, `read`, `count_image_tokens`,
    `make_error_body`, `make_response` and `make_events`. `make_events` returns the stream as two
    lists: the events before the terminal event, and the remaining events.
    """

    name: str
    errors: dict[str, tuple]
    key_headers = ("authorization",)
    stream_content_type = "text/event-stream"
    rejects_animation = False
    page_tokens = 1600
    audio_tokens_per_second = 10
    min_cached_tokens = 1024

    def __init__(self, request, limits, serial):
        self.request, self.configured_limits, self.serial = request, limits, serial
        self.prefixes = []  # The prefix hash and the token count after each block.
        self.written_tokens = 0
        self._hash = hashlib.sha256()

    def authenticate_request(self):
        values = (self.request.headers.get(name, "") for name in self.key_headers)
        keys = list(filter(None, (value.removeprefix("Bearer").strip() for value in values)))
        if self.configured_limits.auth and not keys:
            self.reject_request("auth")
        for key in set(keys) & set(self.configured_limits.expired_keys):
            self.reject_expired_key(key)

    def reject_expired_key(self, key):
        raise RequestRejected(f"The credential {key} has expired.", 401)

    def make_error_headers(self, rejection):
        return {}

    def store_reply(self, response):
        """Retain `response` for a continuation. An incremental request replaces this method."""

    def end_request(self):
        """Release the continued conversation. An incremental request replaces this method."""

    def validate_request(self):
        request = self.request
        self.authenticate_request()
        if not isinstance(request.json, dict):
            self.reject_request("json")
        try:
            request.model = request.model or request.json["model"]
            request.model = self.configured_limits.deployments.get(request.model, request.model)
            request.stream = request.stream or bool(request.json.get("stream"))
            defaults = {
                k: v
                for k, v in self.get_default_limits().items()
                if getattr(self.configured_limits, k) is None
            }
            limits = self.limits = replace(self.configured_limits, **defaults)
            if request.size > limits.max_body_bytes:
                self.reject_request("body", limit=limits.max_body_bytes)
            self.read(request.json)
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise RequestRejected(f"A field is missing or has the wrong type: {error!r}") from error
        if request.schema and limits.rejects_output_schema:
            self.reject_request("schema")
        if (count := len(request.images)) > limits.max_images:
            self.reject_request("count", actual=count, limit=limits.max_images)
        side = limits.many_image_side
        if side and count > 20 and any(max(image.size) > side for image in request.images):
            self.reject_request("many", limit=side)
        if limits.max_pages and (pages := sum(p.pages for p in request.pdfs)) > limits.max_pages:
            self.reject_request("pages", actual=pages, limit=limits.max_pages)
        if request.input_tokens > limits.context_window:
            self.reject_request("context", actual=request.input_tokens, limit=limits.context_window)
        if limits.rejects and any(map(limits.rejects, request.images)):
            self.reject_request("corrupt")
        if limits.moderates and any(map(limits.moderates, request.images)):
            self.reject_request("moderated", status=limits.moderation_status)

    def reject_request(self, kind, status=None, **values):
        default_status, message, *code = self.errors[kind]
        raise RequestRejected(
            message.format(model=self.request.model, **values), status or default_status, *code
        )

    def add_text(self, text):
        require_valid(isinstance(text, str), "Invalid type: expected a string.")
        self.request.texts.append(text)
        self.request.input_tokens += count_tokens(text)

    def count_input_tokens(self, value):
        self.request.input_tokens += count_tokens(to_json_text(value))

    def add_tool(self, name, declaration, schema=None):
        """Validate a tool. The rules for `schema` are the union of all vendors' rules."""
        if schema is not None and (
            schema.get("type") != "object"
            or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}
            or has_array_without_items(schema)
            or name in self.limits.rejected_tools
        ):
            self.reject_request("tool", name=name, index=len(self.request.tools))
        pattern = "^[a-zA-Z0-9_-]{1,64}$"
        require_valid(re.fullmatch(pattern, name), f"tools: name should match pattern '{pattern}'")
        require_valid(name not in self.request.tools, "tools: Tool names must be unique.")
        self.request.tools.append(name)
        self.count_input_tokens(declaration)

    def add_image(self, base64, media_type, path, **declared):
        limits = self.limits
        image = inspect_part(read_image, base64, media_type=media_type, **declared)
        self.request.images.append(image)
        if not limits.vision:
            self.reject_request("vision")
        if media_type not in limits.image_types:
            self.reject_request("type", path=path, declared=media_type)
        if limits.max_image_bytes and len(base64) > limits.max_image_bytes:
            limit = limits.max_image_bytes
            self.reject_request("bytes", path=path, actual=len(base64), limit=limit, mb=limit // MB)
        if not image.matching_types:
            self.reject_request("corrupt")
        if media_type not in image.matching_types:
            self.reject_request(
                "mismatch", path=path, declared=media_type, actual=image.matching_types[0]
            )
        if image.animated and self.rejects_animation:
            self.reject_request("type", path=path, declared=media_type)
        if limits.max_side and max(image.size) > limits.max_side:
            self.reject_request("side", path=path, limit=limits.max_side)
        token_count = self.count_image_tokens(*image.size, image.detail)
        if not (image.in_tool_result if limits.drops_images == "tool" else limits.drops_images):
            self.request.input_tokens += token_count

    def add_pdf(self, base64, path, **declared):
        pdf = inspect_part(read_pdf, base64, media_type="application/pdf", **declared)
        self.request.pdfs.append(pdf)
        if not (self.limits.pdf and self.limits.vision):
            self.reject_request("no_pdf", path=path)
        if not pdf.pages:
            self.reject_request("locked" if pdf.encrypted else "bad_pdf", path=path)
        self.request.input_tokens += pdf.pages * self.page_tokens

    def add_audio_or_video(self, base64, media_type, accepted, path, **declared):
        part = inspect_part(read_audio_or_video, base64, media_type=media_type, **declared)
        is_video = media_type.startswith("video/")
        (self.request.videos if is_video else self.request.audio).append(part)
        if not (self.limits.vision if is_video else self.limits.audio):
            self.reject_request("vision" if is_video else "no_audio", path=path)
        if media_type not in accepted or media_type not in part.matching_types:
            self.reject_request("bad_audio", path=path, declared=media_type)
        rate = 300 if is_video else self.audio_tokens_per_second
        self.request.input_tokens += math.ceil(part.seconds * rate)

    def verify_signature(self, signature, is_valid, **values):
        """Reject `signature` unless it is trusted, or is valid and `stale_reasoning` is off."""
        self.request.signatures += 1
        if signature in self.limits.trusts:
            return
        if not is_valid:
            self.reject_request("signature", **values)
        if self.limits.stale_reasoning:
            self.reject_request("stale", **values)

    def extend_prefix(self, *block):
        """Append `block` to the prefix that prompt caching and signatures depend on."""
        self._hash.update(repr(_normalize_value(list(block))).encode())
        self.prefixes.append((self.prefix, self.request.input_tokens))

    @property
    def prefix(self):
        return self._hash.hexdigest()[:24]

    def use_cache(self, cache):
        cached_counts = [count for prefix, count in self.prefixes if prefix in cache]
        self.request.cached_tokens = max(cached_counts, default=0)
        cache.update(prefix for prefix, count in self.prefixes if count >= self.min_cached_tokens)

    def new_id(self, index=""):
        return hash_values(self.serial, self.prefix)[:20] + str(index)

    def count_output_tokens(self, reply):
        """Return the token counts of the answer and of the reasoning in `reply`."""
        calls = sum(count_tokens(name + to_json_text(arguments)) for name, arguments in reply.calls)
        return max(1, count_tokens(reply.text) + calls + 1290 * bool(reply.image)), count_tokens(
            reply.reasoning
        )

    def encode_error_event(self, rejection):
        return encode_event(self.make_error_body(rejection))
