"""The capabilities and limits of each model family.

Vendors change their limits, so these values are the lowest that recently applied. Provider errors
correct them for a conversation, and `MediaPolicy.capability_overrides` corrects them for an agent.
"""

import re
from typing import Any

from msgspec.structs import replace

from foveate.core.attachments import Detail, MediaRef
from foveate.core.profile import WEB_IMAGE_TYPES, Sizing

ProfileFields = dict[str, Any]
"""Keyword arguments for `Profile`. Here `context_window` still includes the output tokens."""

_MB = 1_000_000
WAV_AND_MP3 = ("audio/wav", "audio/mpeg")

# Source: Anthropic's "Vision", "PDF support" and "Errors" pages, August 2026. Anthropic accepts 10
# MB per image, but the cloud platforms behind many gateways accept 5 MB, so the default of 5 MB
# applies.
_CLAUDE: ProfileFields = {
    "vision": "yes",
    "image_types": WEB_IMAGE_TYPES,
    "pdf": True,
    "sizing": Sizing(1568, cell=28, max_cells=1568),
    "many_images": 20,
    "many_image_side": 2000,
    "max_request_bytes": 32 * _MB,
    "max_file_bytes": 30 * _MB,
    "context_window": 200_000,
}
_CLAUDE_4_6 = _CLAUDE | {"context_window": 1_000_000, "max_images": 600, "max_pages": 600}
_CLAUDE_4_7 = _CLAUDE_4_6 | {"sizing": Sizing(2576, cell=28, max_cells=4784)}

# Source: OpenAI's "Images and vision" guide, late 2026. The byte limits are the lower values that
# OpenAI's errors and resellers still report. No page limit is documented, so the context window is
# the effective limit.
_GPT: ProfileFields = {
    "vision": "yes",
    "image_types": WEB_IMAGE_TYPES,
    "pdf": True,
    "max_images": 1500,
    "max_part_bytes": 20 * _MB,
    "max_file_bytes": 45 * _MB,
    "max_request_bytes": 50 * _MB,
    "max_pages": 1000,
    "page_tokens": 1500,
}

# Source: Google's "File input methods", "Image understanding" and "Audio" pages. They give the
# request limit as either 100 MB or 20 MB, so the default of 20 MB applies.
_GEMINI: ProfileFields = {
    "vision": "yes",
    "image_types": ("image/png", "image/jpeg", "image/webp"),
    "audio_types": (*WAV_AND_MP3, "audio/aiff", "audio/aac", "audio/ogg", "audio/flac"),
    "video_types": ("video/mp4", "video/webm", "video/mpeg"),
    "pdf": True,
    "max_images": 3600,
    "max_file_bytes": 19 * _MB,
    "max_pages": 1000,
    "max_audio_seconds": 9.5 * 3600,
    "context_window": 1_000_000,
    # Gemini charges a fixed token count per image and documents no size, so foveate chooses the
    # long side.
    "sizing": Sizing(2048, base=1120),
    "page_tokens": 1120,
}
_GEMINI_2 = _GEMINI | {"sizing": Sizing(1536, cell=768, per_cell=258), "page_tokens": 258}
# The models that generate images call no tools and have small context windows.
_GEMINI_IMAGE: ProfileFields = {
    "tools": False,
    "audio_types": (),
    "video_types": (),
    "context_window": 65_536,
}

# Source: botocore's service model. The limits of 3.75 MB for an image and 4.5 MB for a document
# apply to the decoded bytes. Except for Nova, models receive only the text of a PDF.
_CONVERSE: ProfileFields = {
    "image_types": WEB_IMAGE_TYPES,
    "pdf": False,
    "max_images": 20,
    "max_documents": 5,
    "max_part_bytes": 5 * _MB,
    "max_file_bytes": 6 * _MB,
    "max_request_bytes": 20 * _MB,
}
_NOVA: ProfileFields = {"vision": "yes", "pdf": True, "video_types": ("video/mp4", "video/webm")}
# Each row is (name prefix pattern, fields), and the first match wins.
_CONVERSE_MODELS: tuple[tuple[str, ProfileFields], ...] = (
    (r"nova-micro", {"vision": "no", "context_window": 128_000}),
    (r"nova-(lite|pro)", _NOVA | {"context_window": 300_000}),
    (r"nova", _NOVA | {"context_window": 1_000_000}),
    (r"llama4|llama3-2-(11|90)b|pixtral|qwen3-vl|gemma-3", {"vision": "yes"}),
    (r"llama3|mistral-7b|mixtral|titan-text", {"vision": "no"}),
)


def _build_tile_sizing(base: int, per_tile: int) -> Sizing:
    return Sizing(2048, 768, cell=512, per_cell=per_tile, base=base, low=Sizing(512, base=base))


def _build_patch_sizing(max_patches: int, factor: float = 1.2, low: Sizing | None = None) -> Sizing:
    return Sizing(2048, cell=32, max_cells=max_patches, per_cell=factor, low=low)


_HIGH_DETAIL_SIZING = _build_patch_sizing(2500, low=Sizing(512, cell=32, per_cell=1.2))
# Each row is (name prefix pattern, sizing, context window), and the first match wins. A sizing of
# None means no image support. The context windows come from genai-prices 0.4.2. From gpt-5.5 on,
# OpenAI barely downscales images, so foveate sends the size of the "high" detail level.
_OPENAI_MODELS: tuple[tuple[str, Sizing | None, int], ...] = (
    (r"gpt-3", None, 16_385),
    (r"gpt-4-32k", None, 32_000),
    (r"gpt-4(-0314|-0613)?$", None, 8192),
    (r"o1-(mini|preview)|o3-mini|gpt-oss|gpt-4-(turbo|\d{4})-preview", None, 128_000),
    (r"gpt-4o-mini", _build_tile_sizing(2833, 5667), 128_000),
    (r"(chat)?gpt-4o|gpt-4-|gpt-4\.5", _build_tile_sizing(85, 170), 128_000),
    (r"gpt-4\.1-mini", _build_patch_sizing(6144, 1.62), 1_000_000),
    (r"gpt-4\.1-nano", _build_patch_sizing(6144, 2.46), 1_000_000),
    (r"gpt-4\.1", _build_tile_sizing(85, 170), 1_000_000),
    (r"o4-mini|codex-mini", _build_patch_sizing(6144, 1.72), 200_000),
    (r"o\d\b", _build_tile_sizing(75, 150), 200_000),
    (r"gpt-5(\.1)?-chat", _build_tile_sizing(70, 140), 128_000),
    (r"gpt-([\d.]+-)?chat|gpt-5\.3$", _build_patch_sizing(6144), 128_000),
    # These models have a 400,000-token window, of which 128,000 are reserved for output.
    (r"gpt-5-nano", _build_patch_sizing(6144, 1.5), 272_000),
    (r"gpt-5-mini|gpt-5\.[23]\b", _build_patch_sizing(6144), 272_000),
    (r"gpt-5(\.1)?(-|$)", _build_tile_sizing(70, 140), 272_000),
    (r"gpt-5\.4-(mini|nano)", _build_patch_sizing(2500, low=_build_patch_sizing(6144)), 272_000),
    # These models have a window of about 1,050,000 tokens, with the same reservation.
    (r"gpt-5\.4", _build_patch_sizing(2500, low=_build_patch_sizing(6144)), 922_000),
    (r"gpt-5\.5", _HIGH_DETAIL_SIZING, 872_000),
    (r"gpt-", _HIGH_DETAIL_SIZING, 922_000),
)
_OTHER_GPT_PATTERN = r"gpt-(oss|audio|image|realtime|live|transcribe|[2j]\b|neo|sw3)"
"""The names that start with "gpt-" but are not in OpenAI's hosted GPT series."""
_NEWEST_GPT_VERSION = (6, 3)


def parse_claude_version(model: str) -> tuple[int, int] | None:
    """Return (4, 6) for "claude-sonnet-4-6" with any gateway prefix, or None if not Claude."""
    pattern = r"claude-(?:[a-z]+-)?(?:(\d\d?)(?!\d)(?:[-.](\d\d?)(?!\d))?)?"
    if not (match := re.search(pattern, model.lower())):
        return None
    return int(match[1] or 5), int(match[2] or 0)


def parse_gpt_version(model: str) -> tuple[int, int] | None:
    """Return (5, 6) for "gpt-5.6-sol", the newest version for a name without one, or None."""
    name = normalize_model_name(model).replace("gpt-35", "gpt-3.5")  # This is Azure's spelling.
    match = re.match(r"gpt-(?:(\d+)(?:\.(\d+))?)?", name)
    if not match or re.match(_OTHER_GPT_PATTERN, name):
        return None
    return (int(match[1]), int(match[2] or 0)) if match[1] else _NEWEST_GPT_VERSION


def parse_gemini_version(model: str) -> int | None:
    """Return the major version (3 for an alias like "gemini-flash-latest"), or None."""
    match = re.match(r"gemini-(\d+)?", normalize_model_name(model))
    return int(match[1] or 3) if match else None


def is_openai_model(model: str) -> bool:
    """Return whether `model` names one of OpenAI's hosted models."""
    pattern = r"chatgpt-|gpt-audio|codex-|o\d\b"
    return bool(parse_gpt_version(model) or re.match(pattern, normalize_model_name(model)))


def is_gemini_image_model(model: str) -> bool:
    """Return whether `model` is a Gemini model that generates images."""
    return bool(re.match(r"gemini-.*(image|banana)", normalize_model_name(model)))


def requires_responses_api(model: str, has_reasoning: bool) -> bool:
    """Return whether OpenAI's Chat Completions API rejects `model`, or rejects tools for it."""
    name, version = normalize_model_name(model), parse_gpt_version(model) or (0, 0)
    if not is_openai_model(model) or re.search("audio|search-(api|preview)", name):
        return False
    if re.search(r"-pro\b|codex|deep-research", name):
        return True
    return version >= ((5, 4) if has_reasoning else (5, 6))


def get_model_limits(model: str) -> ProfileFields:
    """Return the `Profile` fields for `model`.

    An unknown name in a known family has the newest profile of that family. Any other model may
    support images, so its `vision` is "unknown" and images are sent as PNG or JPEG.
    """
    name = normalize_model_name(model)
    if claude := parse_claude_version(model):
        return _CLAUDE_4_7 if claude >= (4, 7) else _CLAUDE_4_6 if claude >= (4, 6) else _CLAUDE
    if gemini := parse_gemini_version(model):
        limits = _GEMINI_2 if gemini < 3 else _GEMINI
        if not is_gemini_image_model(model):
            return limits
        return limits | _GEMINI_IMAGE | ({"context_window": 32_768} if gemini < 3 else {})
    if re.match(r"gpt-(4o-(mini-)?)?audio", name):
        # The token rate was measured from a recorded request.
        return {
            "vision": "unknown",
            "audio_types": WAV_AND_MP3,
            "audio_tokens_per_second": 10,
            "context_window": 128_000,
        }
    if not (is_openai_model(model) or name.startswith("gpt-oss")):
        return {"vision": "unknown"}
    for pattern, sizing, context_window in _OPENAI_MODELS:
        if re.match(pattern, name) and not re.search("realtime|transcribe|tts", name):
            if sizing:
                return _GPT | {"sizing": sizing, "context_window": context_window}
            # The context window of an open-weight model depends on its server's configuration.
            return {"vision": "no", "context_window": None if "oss" in name else context_window}
    return {"vision": "unknown"}


def get_bedrock_limits(model: str) -> ProfileFields:
    """Return the `Profile` fields for `model` on Amazon Bedrock."""
    limits = get_model_limits(model)
    if parse_claude_version(model):
        return limits | {"max_request_bytes": 20 * _MB, "max_file_bytes": 19 * _MB}
    name = normalize_model_name(model)
    rows = (fields for pattern, fields in _CONVERSE_MODELS if re.match(pattern, name))
    return limits | _CONVERSE | next(rows, {})


def get_vertex_limits(model: str) -> ProfileFields:
    """Return the `Profile` fields for `model` on Google Vertex AI."""
    limits = get_model_limits(model)
    if parse_claude_version(model):
        return limits | {"max_request_bytes": 30 * _MB, "max_file_bytes": 28 * _MB}
    return limits


def estimate_image_tokens(
    ref: MediaRef, *, provider_family: str, model: str, detail: Detail | None = None
) -> int | None:
    """Estimate the input tokens that a vendor charges for an image at its original size.

    Args:
        ref: The image.
        provider_family: The vendor name, such as "anthropic". For a gateway, `model` selects the
            formula.
        model: The model name.
        detail: The detail level. The default is `ref.detail`.

    Returns:
        The token count, or None if no formula is known or `ref` is not an image with dimensions.
    """
    family = provider_family.lower().partition("-")[0]
    version_parsers = {
        "anthropic": parse_claude_version,
        "gemini": parse_gemini_version,
        "google": parse_gemini_version,
    }
    is_known_family = (
        version_parsers[family](model)
        if family in version_parsers
        else family in ("openai", "azure", "openrouter", "bedrock", "vertex")
    )
    sizing: Sizing | None = get_model_limits(model).get("sizing")
    if not (is_known_family and sizing and ref.kind == "image" and ref.width and ref.height):
        return None
    detail, name = detail or ref.detail, normalize_model_name(model)
    if sizing is _HIGH_DETAIL_SIZING and detail in (None, "auto"):
        long_side, max_patches = (6000, 10_000) if name.startswith("gpt-5.5") else (65_535, None)
        sizing = replace(sizing, long_side=long_side, max_cells=max_patches)
    elif sizing is _HIGH_DETAIL_SIZING and name.startswith("gpt-6"):
        sizing = replace(sizing, long_side=65_535)
    return sizing.for_detail(detail).count_tokens(ref.width, ref.height)


def normalize_model_name(model: str) -> str:
    """Return `model` in lowercase, without a gateway or Bedrock prefix or fine-tune markers."""
    name = model.lower().rpartition("/")[2].removeprefix("ft:").partition(":")[0]
    return re.sub(r"^([a-z-]+\.){1,2}(?=[a-z])", "", name)
