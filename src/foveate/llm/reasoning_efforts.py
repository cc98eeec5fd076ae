"""The reasoning effort levels that models accept for `thinking=True` and `thinking=False`.

Each function returns candidates in order of preference. The first is the level that the model is
known to accept. The others apply if a server rejects it, as it may for an unrecognized model.
"""

import re

from foveate.llm.model_profiles import (
    is_openai_model,
    normalize_model_name,
    parse_claude_version,
    parse_gemini_version,
    parse_gpt_version,
)

# Each row is (name prefix pattern, candidates), and the first match wins. Sources: the vendors'
# model pages and reported errors.
_LOWEST_EFFORTS = (
    (r"gpt-5-pro", ("high",)),
    (r"gpt-[\d.]+-pro|.*deep-research", ("medium", "high")),
    (r"o\d|gpt-oss|.*codex", ("low", "medium")),
    (r"gpt-5(-|$)", ("minimal", "low")),
    (r"gpt-5\.|gpt-6-(sol|luna)", ("none", "low")),
    (r"gpt-", ("low", "medium")),
    (r"gemini-2\.5-flash", ("none", "low")),
    (r"gemini-2\.5", ("minimal", "low")),
    (r"gemini-3(\.[156])?-flash", ("minimal", "low")),
    (r"gemini-", ("low",)),
    (r"claude-(fable|mythos)", ("low",)),
)
_HIGH_ONLY_PATTERN = r"gpt-5-pro|(mi|magi|mini|dev|code)stral"


def is_reasoning_model(model: str) -> bool:
    """Return whether `model` is an OpenAI model that accepts a reasoning effort."""
    name = normalize_model_name(model)
    if re.search("chat|search-api|o1-(mini|preview)", name):
        return False
    return bool(re.match(r"o\d\b|codex-", name)) or (parse_gpt_version(model) or (0, 0)) >= (5, 0)


def list_efforts(model: str, thinking: bool | int | None) -> tuple[str, ...]:
    """Return the effort levels for `thinking`. With no level, the request omits the field."""
    name = normalize_model_name(model)
    if thinking is None or (is_openai_model(model) and not is_reasoning_model(model)):
        return ()
    if parse_gemini_version(model) and re.search(r"gemini-(1|2\.0)|image|banana|tts", name):
        return ()
    if thinking:
        return ("high",) if re.match(_HIGH_ONLY_PATTERN, name) else ("medium", "high")
    if "opus" in name and (parse_claude_version(model) or (0, 0)) >= (5, 5):
        return ("low",)
    rows = (efforts for pattern, efforts in _LOWEST_EFFORTS if re.match(pattern, name))
    return next(rows, ("none", "low"))
