"""Functions that the Chat Completions and Responses codecs share."""

import hashlib
import re

from foveate.core.request import Request
from foveate.core.usage import Usage
from foveate.llm.codecs.decoding import JsonObject, build_usage
from foveate.llm.codecs.encoding import encode_json
from foveate.llm.codecs.schemas import build_strict_schema
from foveate.llm.model_profiles import is_openai_model, normalize_model_name


def enforces_schemas(model: str) -> bool:
    """Return whether `model` is an OpenAI model that supports structured outputs."""
    unsupported_pattern = r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)|.*audio"
    return is_openai_model(model) and not re.match(unsupported_pattern, normalize_model_name(model))


def build_output_format(schema: JsonObject) -> JsonObject:
    """Return the `json_schema` response format, in strict mode if `schema` allows it."""
    strict = build_strict_schema(schema, all_required=True)
    return {"name": "answer", "strict": strict is not None, "schema": strict or schema}


def resolve_cache_key(request: Request, key: str | bool) -> str | None:
    """Return the `prompt_cache_key`. If `key` is True, it is a hash of the prompt and tools."""
    if key is True:
        return hashlib.sha256(encode_json([request.system, request.tools])).hexdigest()[:24]
    return key or None


def parse_usage(counts: JsonObject, input_prefix: str, output_prefix: str) -> Usage | None:
    """Parse a `usage` object whose fields are `{input_prefix}_tokens`, and likewise for output."""
    input_details = counts.get(f"{input_prefix}_tokens_details") or {}
    output_details = counts.get(f"{output_prefix}_tokens_details") or {}
    cached_details = input_details.get("cached_tokens_details") or {}
    return build_usage(
        counts.get(f"{input_prefix}_tokens"),
        counts.get(f"{output_prefix}_tokens"),
        cache_read_input_tokens=input_details.get("cached_tokens")
        or counts.get("prompt_cache_hit_tokens"),
        cache_creation_input_tokens=input_details.get("cache_write_tokens"),
        reasoning_tokens=output_details.get("reasoning_tokens"),
        input_audio_tokens=input_details.get("audio_tokens"),
        input_image_tokens=input_details.get("image_tokens"),
        input_video_tokens=input_details.get("video_tokens"),
        cache_read_audio_tokens=cached_details.get("audio_tokens"),
        cache_read_image_tokens=cached_details.get("image_tokens"),
        output_audio_tokens=output_details.get("audio_tokens"),
        output_image_tokens=output_details.get("image_tokens"),
    )
