"""Tests of provider resolution, settings, hosts and model profiles."""

import asyncio
import subprocess
import sys

import pytest

from foveate.core.attachments import MediaRef
from foveate.core.errors import ProviderError
from foveate.llm import (
    HOSTS,
    Host,
    LocalProvider,
    OpenAIProvider,
    OpenRouterProvider,
    default_model,
    estimate_image_tokens,
    resolve_provider,
)
from tests.llm.common import collect_events, join_deltas

PATH_BY_VENDOR = {
    "anthropic": "/v1/messages",
    "openai-responses": "/v1/responses",
    "gemini": "/v1beta/models/m:streamGenerateContent?alt=sse",
    "azure": "/openai/v1/chat/completions",
    "foundry": "/anthropic/v1/messages",
    "bedrock": "/model/m/converse-stream",
}


@pytest.mark.parametrize("vendor", [name for name in HOSTS if HOSTS[name].key_variables])
async def test_host_reads_url_and_key_from_environment(server, vendor, monkeypatch):
    monkeypatch.setenv(HOSTS[vendor].key_variables[0], " its-own-key\n")
    events = await collect_events(f"{vendor}:m")
    (request,) = server.requests
    assert request.path == PATH_BY_VENDOR.get(vendor, "/v1/chat/completions")
    assert request.headers[HOSTS[vendor].key_header] in ("its-own-key", "Bearer its-own-key")
    assert join_deltas(events) == "ok"


async def test_custom_host_can_be_registered(server, monkeypatch):
    host = Host("acme", f"{server.url}/v1", ("ACME_API_KEY",), limits={"max_images": 3})
    monkeypatch.setitem(HOSTS, "acme", host)
    with pytest.raises(ProviderError, match="Set ACME_API_KEY"):
        await collect_events("acme:m")
    monkeypatch.setenv("ACME_API_KEY", "k")
    assert join_deltas(await collect_events("acme:org/m:free")) == "ok"
    assert [request.model for request in server.requests] == ["org/m:free"]
    assert resolve_provider("acme:m").known_profile.max_images == 3


async def test_self_hosted_server_needs_no_key_or_base_path(server):
    server.limits.auth = False
    await collect_events("ollama:qwen3:8b", base_url=server.url, api_key="")
    (request,) = server.requests
    assert (request.path, request.model) == ("/v1/chat/completions", "qwen3:8b")
    assert "authorization" not in request.headers


def test_known_base_url_selects_host_and_accepts_either_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    provider = OpenAIProvider("m", base_url=HOSTS["groq"].base_url)
    assert (provider.known_profile.key, provider.known_profile.max_images) == ("groq:m", 5)
    assert provider._has_key


@pytest.mark.parametrize("api_format", ["anthropic", "chat", "responses", "gemini"])
async def test_settings_headers_and_body_fields_reach_the_server(server, api_format):
    extra_body = {"labels": {"a": "b"}, "generationConfig": {"topK": 3}}
    await collect_events(
        api_format, max_tokens=77, temperature=0, headers={"X-Team": "7"}, extra_body=extra_body
    )
    (request,) = server.requests
    fields = request.json | request.json["generationConfig"]
    assert (request.headers["x-team"], fields["labels"], fields["topK"]) == ("7", {"a": "b"}, 3)
    assert fields["temperature"] == 0
    assert [value for key, value in fields.items() if key.startswith("max")] == [77]


@pytest.mark.parametrize(
    "api_format", ["anthropic", "chat", "responses", "converse", "bedrock:claude-sonnet-4-6"]
)
async def test_streaming_can_be_disabled(server, api_format):
    events = await collect_events(
        api_format, extra_body={"stream": False, "max_completion_tokens": None}
    )
    assert (join_deltas(events), server.requests[0].stream) == ("ok", False)


async def test_base_url_query_is_preserved(server):
    await collect_events(
        "azure:my-deployment", base_url=f"{server.url}/openai/v1/?api-version=preview"
    )
    assert server.requests[0].path == "/openai/v1/chat/completions?api-version=preview"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt-4o", {}, "vendor:model"),
        ("openai:", {}, "vendor:model"),
        ("acme:m", {}, "The vendors are"),
        ("bedrock:m", {"region": "example.com/"}, "region must contain only letters"),
        ("vertex:m", {"location": "example.com/"}, "location must contain only letters"),
        ("azure:claude-sonnet-4-6", {}, "ANTHROPIC_FOUNDRY_BASE_URL"),
        ("openai:m", {"api_key": 7}, "api_key must be a str or a function, got int"),
        ("azure:m", {}, "AZURE_OPENAI_ENDPOINT"),
        ("openai:m", {"base_url": "localhost:8080"}, "http://"),
        ("openai:m", {"base_url": "http://localhost:port"}, "http://"),
        ("openai:m", {"top_p": 1}, "extra_body"),
        ("openai:m", {"max_tokens": 0}, "max_tokens must be greater than 0 or None, got 0"),
        ("openai:m", {"max_retries": -1}, "max_retries must be at least 0, got -1"),
        ("anthropic:m", {"cache": "2h"}, "'1h'"),
        ("openai-responses:m", {"tool_result_images": "yes"}, "portable"),
    ],
)
def test_invalid_setting_error_names_the_remedy(name, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        resolve_provider(name, **settings)


def test_default_model_follows_api_keys_and_falls_back_to_local(monkeypatch):
    assert isinstance(resolve_provider(default_model()), LocalProvider)
    assert resolve_provider("local:org/name").model == "org/name"
    for name in "MISTRAL", "OPENROUTER", "GEMINI", "OPENAI", "ANTHROPIC":
        monkeypatch.setenv(f"{name}_API_KEY", "k")
        assert default_model().startswith(f"{name.lower()}:")


def test_profile_key_is_unique_per_endpoint_and_omits_url_path():
    providers = [
        resolve_provider("openai:m"),
        resolve_provider("openai-responses:m"),
        *(OpenAIProvider("m", base_url=f"http://gateway/token{index}/v1") for index in (1, 2)),
    ]
    keys = {provider.known_profile.key for provider in providers}
    assert len(keys) == 4 and "token" not in str(keys)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("anthropic:claude-sonnet-4-6", ("yes", True, False, False)),
        ("openai:gpt-4o", ("yes", True, False, False)),
        ("openai:ft:gpt-4.1:acme::1", ("yes", True, False, False)),
        ("openai:o3-mini", ("no", False, False, False)),
        ("openai:gpt-audio", ("unknown", False, True, False)),
        ("openai:gemini-3.5-flash", ("yes", True, True, False)),
        ("gemini:gemini-3.5-flash", ("yes", True, True, True)),
        ("llamacpp:gpt-4o", ("yes", False, False, False)),
        ("ollama:a-new-model", ("unknown", False, False, False)),
    ],
)
def test_profile_lists_modalities_that_model_and_api_format_support(name, expected):
    profile = resolve_provider(name).known_profile
    assert (
        profile.vision,
        profile.pdf,
        bool(profile.audio_types),
        bool(profile.video_types),
    ) == expected


@pytest.mark.parametrize(
    ("family", "model", "size", "detail", "expected_tokens"),
    [
        ("anthropic", "claude-sonnet-4-5", (1000, 1000), None, 1296),
        ("anthropic", "claude-sonnet-4-5", (1920, 1080), None, 1560),
        ("anthropic", "claude-opus-4-7", (1920, 1080), None, 2691),
        ("anthropic", "claude-opus-4-7", (3840, 2160), None, 4784),
        ("openai", "gpt-4o", (1024, 1024), None, 765),
        ("openai", "gpt-4o", (1024, 1024), "low", 85),
        ("openai", "gpt-6-astra", (1024, 1024), "high", 1229),
        ("openai", "gpt-6-astra", (2048, 2048), "high", 3000),
        ("openai", "gpt-6-astra", (4096, 512), "high", 2458),
        ("gemini", "gemini-3.5-flash", (600, 600), None, 1120),
        ("openai", "a-new-model", (600, 600), None, None),
        ("ollama", "gpt-4o", (600, 600), None, None),
    ],
)
def test_token_estimates_match_vendor_examples(family, model, size, detail, expected_tokens):
    ref = MediaRef("0" * 64, "image/png", 1, "image", None, *size)
    assert (
        estimate_image_tokens(ref, provider_family=family, model=model, detail=detail)
        == expected_tokens
    )


CATALOGUE = [
    {"id": "a/omni", "architecture": {"input_modalities": ["text", "image", "file", "audio"]}},
    {"id": "a/old", "architecture": {"modality": "text+image->text"}},
    {"id": "a/painter", "architecture": {"modality": "text->image"}, "context_length": 50_000},
    {"id": "a/plain", "supported_parameters": ["temperature"], "architecture": None},
]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("a/omni", ("yes", True, True, True, None)),
        ("a/old:nitro", ("yes", False, False, True, None)),
        ("a/painter", ("no", False, False, True, 34_000)),
        ("a/plain", ("unknown", False, False, False, None)),
        ("a/unlisted", ("unknown", False, False, True, None)),
    ],
)
async def test_openrouter_profile_is_read_from_catalogue(server, model, expected):
    server.catalogue = CATALOGUE
    async with OpenRouterProvider(model) as provider:
        profile, concurrent_profile = await asyncio.gather(provider.profile(), provider.profile())
        server.catalogue = []
        assert profile == concurrent_profile == await provider.profile()
    flags = profile.pdf, bool(profile.audio_types), profile.tools
    assert (profile.vision, *flags, profile.context_window) == expected


async def test_invalid_catalogue_leaves_vision_unknown(server):
    server.catalogue = ["nonsense"]
    async with OpenRouterProvider("a/omni") as provider:
        assert (await provider.profile()).vision == "unknown"


def test_importing_llm_loads_no_http_client_or_sdk():
    heavy_modules = (
        "{'aiohttp', 'anthropic', 'botocore', 'google.auth', 'openai', 'torch', 'transformers'}"
    )
    program = f"import sys, foveate.llm; print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
