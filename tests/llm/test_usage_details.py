"""Tests that the usage details which affect the price are decoded and priced."""

import json

import pytest

from foveate import ModelPricing
from foveate.core.usage import Usage, UsageRecord
from foveate.llm.codecs.anthropic import MessagesDecoder
from foveate.llm.codecs.chat import ChatDecoder
from foveate.llm.codecs.converse import ConverseDecoder
from foveate.llm.codecs.gemini import GeminiDecoder
from foveate.observe.cost import calculate_cost
from tests.llm.common import decode_body
from tests.llm.recordings import get_body
from tests.support import get_shared_path


def calculate_micro_usd(vendor, model, usage):
    return pytest.approx(calculate_cost(UsageRecord(vendor, model, 1.78e9, usage)) * 1e6)


def decode_usage(decoder_class, body):
    return decode_body(decoder_class, json.dumps(body).encode())[-1].usage


@pytest.mark.parametrize(
    ("name", "decoder_class", "vendor", "model", "field", "count", "prices"),
    [
        (
            "recordings/openai_chat/openai_audio",
            ChatDecoder,
            "openai",
            "gpt-audio",
            "input_audio_tokens",
            44,
            ModelPricing(2.5, 10, input_audio=32),
        ),
        (
            "recordings/gemini/tool_result_audio_v3",
            GeminiDecoder,
            "google",
            "gemini-3-flash-preview",
            "input_audio_tokens",
            113,
            ModelPricing(0.5, 3, input_audio=1),
        ),
        (
            "platforms/vertex/image_generation",
            GeminiDecoder,
            "vertex",
            "gemini-2.5-flash-image",
            "output_image_tokens",
            1290,
            ModelPricing(0.3, 2.5, output_image=30),
        ),
    ],
)
def test_recorded_modality_is_priced_at_its_own_rate(
    name, decoder_class, vendor, model, field, count, prices
):
    exchange = json.loads(get_shared_path(f"wire/{name}.json").read_bytes())["exchanges"][-1]
    usage = decode_body(decoder_class, get_body(exchange))[-1].usage
    assert getattr(usage, field) == count
    assert calculate_micro_usd(vendor, model, usage) == prices.calculate_cost(usage) * 1e6


def test_one_hour_cache_write_costs_twice_the_input_price():
    messages_usage = {
        "input_tokens": 10,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
    }
    usage = decode_usage(
        MessagesDecoder, {"content": [], "stop_reason": None, "usage": messages_usage}
    )
    converse_usage = {
        "inputTokens": 10,
        "cacheWriteInputTokens": 300,
        "cacheDetails": [{"ttl": "1h", "inputTokens": 200}, {"ttl": "5m", "inputTokens": 100}],
    }
    body = {
        "output": {"message": {"content": []}},
        "stopReason": "end_turn",
        "usage": converse_usage,
    }
    assert decode_usage(ConverseDecoder, body) == usage
    expected = 10 * 3 + 100 * 3.75 + 200 * 6
    assert calculate_micro_usd("anthropic", "claude-sonnet-4-6", usage) == expected
    assert ModelPricing(3, 15, 0.3, 3.75, 6).calculate_cost(usage) * 1e6 == pytest.approx(expected)


@pytest.mark.parametrize("cache_details", [[{"modality": "AUDIO", "tokenCount": 800}], None])
def test_cached_audio_is_priced_with_or_without_cache_details(cache_details):
    counts = {
        "promptTokenCount": 1000,
        "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 1000}],
        "cachedContentTokenCount": 800,
        "cacheTokensDetails": cache_details,
    }
    usage = decode_usage(
        GeminiDecoder, {"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts}
    )
    assert calculate_micro_usd("google", "gemini-2.5-flash", usage) == 200 * 1 + 800 * 0.1


def test_contradictory_details_fall_back_to_the_totals():
    assert calculate_micro_usd("openai", "gpt-audio", Usage(0, 10, output_audio_tokens=99)) == 100


@pytest.mark.parametrize(
    ("vendor", "model", "input_price"),
    [
        ("bedrock", "us.anthropic.claude-sonnet-4-6", 3.3),
        ("bedrock", "global.anthropic.claude-sonnet-4-6", 3),
        ("bedrock", "us.amazon.nova-pro-v1:0", 0.8),
        ("vertex", "claude-sonnet-4-5@20250929", 3),
        ("azure", "claude-sonnet-4-6", 3),
        ("azure", "gpt-5.4", 2.5),
    ],
)
def test_platform_has_its_own_prices(vendor, model, input_price):
    assert calculate_micro_usd(vendor, model, Usage(1000)) == 1000 * input_price
