"""Compares the built-in profiles with the vendors' model lists and with genai-prices."""

import re
import typing

import pytest

from foveate.core.usage import Usage, UsageRecord
from foveate.llm import default_model, resolve_provider
from foveate.llm.model_profiles import get_bedrock_limits, get_model_limits
from foveate.observe.cost import calculate_cost

SPECIAL_PURPOSE_PATTERN = (
    r"audio|tts|live|realtime|transcribe|embed|image|decision|computer-use|sonic|search-"
)


def get_literal_values(annotation):
    arguments = typing.get_args(annotation)
    return [
        value
        for argument in arguments
        for value in ([argument] if isinstance(argument, str) else get_literal_values(argument))
    ]


@pytest.mark.slow  # Importing the SDKs takes several seconds.
def test_every_model_in_the_sdks_has_a_profile():
    from anthropic.types import Model
    from openai.types import ResponsesModel

    names = [*get_literal_values(Model), *get_literal_values(ResponsesModel)]
    profiles = {
        name: get_model_limits(name)
        for name in names
        if not re.search(SPECIAL_PURPOSE_PATTERN, name)
    }
    assert len(profiles) > 100
    assert [
        name
        for name, fields in profiles.items()
        if fields["vision"] == "unknown" or not fields["context_window"]
    ] == []


@pytest.mark.parametrize(
    ("provider_id", "name_pattern"),
    [
        ("anthropic", r"claude-(?!2|v1)"),
        ("openai", r"gpt-[4-9]|o\d"),
        ("google", r"gemini-[2-9]|claude"),
        ("aws", r".*(claude|nova|gpt-\d)"),
    ],
)
def test_context_windows_agree_with_genai_prices(provider_id, name_pattern):
    from genai_prices.data import providers

    (provider,) = (provider for provider in providers if provider.id == provider_id)
    get_limits = get_bedrock_limits if provider_id == "aws" else get_model_limits
    ratios = {
        model.id: get_limits(model.id).get("context_window", 0) / model.context_window
        for model in provider.models
        if model.context_window
        and re.match(name_pattern, model.id)
        and not re.search(SPECIAL_PURPOSE_PATTERN, model.id)
    }
    # A published window includes the output tokens that some vendors reserve.
    assert len(ratios) > 10
    assert {name: ratio for name, ratio in ratios.items() if not 0.6 <= ratio <= 1} == {}


@pytest.mark.parametrize(
    ("unknown_name", "newest_name"),
    [
        ("gpt-7", "gpt-6.3-astra"),
        ("gpt-10.2-nova", "gpt-6.3-astra"),
        ("gpt-daybreak-blue-latest", "gpt-6.3-astra"),
        ("claude-ballad-10", "claude-opus-5-6"),
        ("gemini-12-argon", "gemini-4-argon"),
        ("gemini-helium", "gemini-4-argon"),
    ],
)
def test_unknown_name_in_a_known_family_has_the_newest_profile(unknown_name, newest_name):
    assert get_model_limits(unknown_name) == get_model_limits(newest_name)
    assert get_model_limits(unknown_name)["pdf"]


def test_gpt_window_excludes_the_reserved_output():
    assert resolve_provider("openai:gpt-5.6-sol").known_profile.context_window <= 922_000


@pytest.mark.parametrize("name", ["gemini-3-pro-image-preview", "gemini-nano-banana-2.1"])
def test_gemini_image_model_has_no_tools(name):
    assert not resolve_provider(f"gemini:{name}").known_profile.tools


def test_converse_profile_has_the_api_limits():
    profile = resolve_provider("bedrock:us.amazon.nova-pro-v1:0").known_profile
    assert (profile.key, profile.max_images, profile.max_documents) == (
        "bedrock:us.amazon.nova-pro-v1:0",
        20,
        5,
    )
    assert (profile.max_part_bytes * 3 / 4, profile.max_file_bytes * 3 / 4) == (3.75e6, 4.5e6)


@pytest.mark.parametrize("vendor", ["ANTHROPIC", "OPENAI", "GEMINI", "OPENROUTER", "MISTRAL"])
def test_default_model_has_a_published_price(vendor, monkeypatch):
    monkeypatch.setenv(f"{vendor}_API_KEY", "k")
    profile = resolve_provider(default_model()).known_profile
    assert calculate_cost(UsageRecord(profile.vendor, profile.model, 1.8e9, Usage(1000))) > 0
