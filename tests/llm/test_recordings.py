"""Tests of the codecs against traffic recorded from the real vendor APIs."""

import itertools
import json
import random
import re

import msgspec
import pytest
from msgspec.structs import replace

from foveate import Agent, Image, MediaNotSeenError, MockLLM, ToolOutput
from foveate.core.messages import Part, Reasoning, ServerPart, ToolCall
from foveate.core.notices import NoticeCode
from foveate.core.request import ServerBlock
from foveate.core.usage import Usage
from foveate.llm import HOSTS, Reply, Turn, resolve_provider
from foveate.llm.codecs.anthropic import MessagesCodec
from foveate.llm.codecs.chat import ChatCodec
from foveate.llm.codecs.encoding import CodecOptions, encode_json
from foveate.llm.codecs.framing import parse_error_body
from foveate.llm.codecs.gemini import GeminiCodec
from foveate.llm.codecs.responses import ResponsesCodec
from foveate.llm.error_classification import AttemptError, classify_error
from tests.llm.common import decode_body, join_deltas, make_image_bytes
from tests.llm.recordings import (
    extract_contents,
    for_each_recording,
    get_body,
    get_model_name,
    get_turns,
    load_exchanges,
    normalize_json,
    parse_expected_reply,
)
from tests.support import get_shared_path


def make_codec(name, exchange):
    api_format, _, case = name.partition("/")
    options = CodecOptions(get_model_name(exchange))
    if api_format == "openai_chat":
        return ChatCodec(options, HOSTS.get(case.partition("_")[0], HOSTS["openai"]))
    codecs = {"anthropic": MessagesCodec, "openai_responses": ResponsesCodec, "gemini": GeminiCodec}
    return codecs[api_format](options)


def decode_reply(name, exchange):
    return decode_body(make_codec(name, exchange).decoder_class, get_body(exchange))[-1]


def test_all_recordings_are_present():
    assert len(list(get_shared_path("wire/recordings").glob("*/*.json"))) == 95


@for_each_recording
def test_recording_decodes_identically_for_any_chunking(name):
    assert load_exchanges(name) or name == "openai_responses/count_tokens"
    for exchange in load_exchanges(name):
        body, decoder = get_body(exchange), make_codec(name, exchange).decoder_class
        splits = (), range(len(body)), random.Random(name).sample(range(len(body)), 20)
        if exchange["status"] != 200:
            failure = classify_error(parse_error_body(body), exchange["status"])
            assert json.dumps(failure.text[:20])[1:-1] in body.decode()
        elif (expected := parse_expected_reply(name.partition("/")[0], exchange)) is None:
            for split_offsets in splits:
                with pytest.raises(AttemptError) as caught:
                    decode_body(decoder, body, split_offsets)
                assert caught.value.text[:19] in body.decode()
        else:
            events, *split_results = (
                decode_body(decoder, body, split_offsets) for split_offsets in splits
            )
            assert split_results == [events, events]
            parts, usage = events[-1].parts, events[-1].usage
            assert (
                "".join(part for part in parts if isinstance(part, str))
                == join_deltas(events)
                == expected.text
            )
            calls = [
                (part.name, part.params, part.id) for part in parts if isinstance(part, ToolCall)
            ]
            assert calls == expected.calls
            assert (events[-1].stop_reason == "tool_use") == bool(calls)
            reasoning_text = "".join(part.text for part in parts if isinstance(part, Reasoning))
            assert join_deltas(events, "reasoning_delta") == reasoning_text
            prefixes = "total_input", "output", "cache_read_input", "reasoning"
            token_counts = tuple(getattr(usage, f"{prefix}_tokens", 0) for prefix in prefixes)
            assert token_counts == expected.token_counts


# In these recordings, a request does not continue from the previous response.
NOT_CONTINUED = {
    "gemini/cache",
    "openai_chat/openai_cache",
    "openai_responses/cache",
    "openai_responses/error_400_orphan_reasoning",
}
# In these recordings, the recording client encoded one field differently from foveate.
DIFFERING_FIELDS = {
    "openai_chat/gemini_compat_empty_tool_id": "extra_content",  # The client omitted the signature.
    "openai_chat/groq_error_400_tool_use_failed": "content",  # The client sent reasoning as text.
    "openai_chat/groq_error_mid_stream": "content",
    "openai_responses/tool_stream": "call_id",  # The client sent the item id.
}


@for_each_recording
def test_reencoded_reply_matches_next_recorded_request(name):
    recorded = load_exchanges(name)
    for exchange, next_exchange in itertools.pairwise(recorded):
        api_format = name.partition("/")[0]
        if (
            name in NOT_CONTINUED
            or exchange["status"] != 200
            or not parse_expected_reply(api_format, exchange)
        ):
            continue
        added_turns = get_turns(next_exchange["request"])[len(get_turns(exchange["request"])) :]
        # Round-trip the parts through JSON as the journal does, and assign missing call ids as a
        # run does.
        stored = msgspec.json.encode(decode_reply(name, exchange).parts)
        generated_ids = iter(re.findall(r'"id": "(pyd_ai_\w+)"', json.dumps(added_turns)))
        parts = [
            replace(part, id=next(generated_ids))
            if isinstance(part, ToolCall) and not part.id
            else part
            for part in msgspec.json.decode(stored, type=list[Part])
        ]
        parts = [ServerBlock(p.data) if isinstance(p, ServerPart) else p for p in parts]
        turn = Turn("assistant", tuple(parts))
        actual = normalize_json(
            json.loads(encode_json(make_codec(name, exchange).encode_turn(turn)))
        )
        expected = normalize_json(added_turns)[: len(actual)]
        assert actual
        if key := DIFFERING_FIELDS.get(name):
            assert actual[0].pop(key, None) != expected[0].pop(key, None)
        assert actual == expected


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("gemini/max_tokens_empty", "max_tokens"),
        ("gemini/refusal_prompt_blocked", "content_filter"),
        ("gemini/refusal_safety", "content_filter"),
        ("openai_chat/openrouter_cache", "max_tokens"),
        ("openai_chat/openai_moderation", "end_turn"),
        ("openai_responses/moderation", "end_turn"),
    ],
)
def test_recorded_stop_reasons_are_normalized(name, stop):
    assert decode_reply(name, load_exchanges(name)[0]).stop_reason == stop


def test_openrouter_reported_cost_is_returned():
    exchange = load_exchanges(name := "openai_chat/openrouter_cache")[0]
    assert decode_reply(name, exchange).cost_usd == exchange["response"]["usage"]["cost"] > 0


@pytest.mark.parametrize(
    ("name", "refusal", "transient"),
    [
        ("anthropic/error_400_effort", None, False),
        ("anthropic/error_404_model", None, False),
        ("gemini/error_404_model", None, False),
        ("openai_chat/groq_error_400_tool_use_failed", None, True),
        ("openai_chat/openai_error_400_audio", "modality", False),
        ("openai_chat/openai_error_400_role", None, False),
        ("openai_chat/openrouter_error_429", None, True),
        ("openai_responses/deepseek_error_400_order", None, False),
        ("openai_responses/error_400_audio", "bad_media", False),
        ("openai_responses/error_400_model", None, False),
        ("openai_responses/error_400_orphan_reasoning", "stale_reasoning", False),
    ],
)
def test_recorded_errors_are_classified(name, refusal, transient):
    exchange = next(exchange for exchange in load_exchanges(name) if exchange["status"] != 200)
    failure = classify_error(parse_error_body(get_body(exchange)), exchange["status"])
    classified = failure.classify_refusal(["audio"] if "audio" in name else [])
    assert (classified and classified.kind, failure.transient) == (refusal, transient)


@for_each_recording
def test_truncated_recording_raises_failure(name):
    for exchange in load_exchanges(name):
        body, decoder = get_body(exchange), make_codec(name, exchange).decoder_class
        terminal = re.search(
            rb'message_stop|"finish_reason": ?"|response.completed|finishReason', body
        )
        end = terminal.start() if terminal and isinstance(exchange["response"], str) else len(body)
        for size in random.Random(name).sample(range(end), 10) if exchange["status"] == 200 else ():
            with pytest.raises(AttemptError):
                decode_body(decoder, body[:size])


RECORDINGS_WITH_IMAGES = [
    "anthropic/image_base64",
    "anthropic/image_url",
    "anthropic/tool_result_file_id",
    "anthropic/tool_result_image",
    "anthropic/tool_result_mixed",
    "gemini/image",
    "gemini/tool_result_image_v25",
    "gemini/tool_result_image_v3",
    "openai_chat/groq_tool_result_image",
    "openai_chat/mistral_tool_result_image",
    "openai_chat/openai_image",
    "openai_chat/openai_tool_result_image",
    "openai_responses/image",
    "openai_responses/tool_result_file_id",
    "openai_responses/tool_result_image",
]


@for_each_recording
def test_list_of_recordings_with_images_is_complete(name):
    contents = [
        content
        for exchange in load_exchanges(name)
        for content in extract_contents(exchange["request"])
    ]
    assert (None in contents) == (name in RECORDINGS_WITH_IMAGES)


@pytest.mark.parametrize("name", RECORDINGS_WITH_IMAGES)
async def test_image_verification_has_no_false_positive_on_recordings(name):
    """Use a large image, which gives the check its highest minimum token count."""
    *earlier, last = load_exchanges(name)
    image = Image.from_bytes(make_image_bytes(1024, 1024))
    contents = [
        image if content is None else content for content in extract_contents(last["request"])
    ]
    usage = decode_reply(name, last).usage

    def return_image() -> ToolOutput:
        """Return the image."""
        return ToolOutput(parts=[image])

    async def get_not_seen_notices(message, *replies):
        model = MockLLM(replies)
        model.known_profile = resolve_provider(f"openai:{get_model_name(last)}").known_profile
        async with Agent(model, tools=[return_image]) as agent:
            return [
                notice
                for notice in (await agent.run(message)).notices
                if notice.code == NoticeCode.NOT_SEEN
            ]

    assert not await get_not_seen_notices(contents, Reply(("ok",), usage=usage))
    with pytest.raises(MediaNotSeenError):
        await get_not_seen_notices(contents, Reply(("ok",), usage=Usage(20, 1)))
    if earlier:
        earlier_usage = decode_reply(name, earlier[-1]).usage
        earlier_contents = extract_contents(earlier[-1]["request"])
        call = Reply((ToolCall("return_image"),), "tool_use", earlier_usage)
        assert not await get_not_seen_notices(earlier_contents, call, Reply(("ok",), usage=usage))
        assert await get_not_seen_notices(
            earlier_contents, call, Reply(("ok",), usage=earlier_usage + Usage(20))
        )
