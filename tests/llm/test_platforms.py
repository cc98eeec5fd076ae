"""Tests of Bedrock, Vertex AI and Azure. All credentials are dummies for a loopback server."""

import base64
import itertools
import json
import logging
import time
import traceback
import zlib
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from foveate import Agent, File, Image, tool
from foveate.core.errors import ProviderError
from foveate.core.messages import Reasoning, ToolCall
from foveate.core.request import request_reply
from foveate.llm import Outcome, Request, ToolSpec, Turn, resolve_provider
from foveate.llm.codecs.anthropic import MessagesDecoder
from foveate.llm.codecs.converse import ConverseDecoder
from foveate.llm.codecs.framing import AwsEventStreamFraming, TextFraming, parse_error_body
from foveate.llm.codecs.gemini import GeminiDecoder
from foveate.llm.codecs.responses import ResponsesDecoder
from foveate.llm.error_classification import AttemptError, classify_error
from tests.llm.common import (
    PDF,
    collect_events,
    decode_body,
    join_deltas,
    make_image_bytes,
    make_pdf_bytes,
    make_request,
    queue_replies,
)
from tests.llm.recordings import get_body, parse_expected_reply
from tests.support import get_shared_path
from tests.support.fake_server import ScriptedReply
from tests.support.fake_server.bedrock import encode_frame

BEDROCK_CLAUDE = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
BEDROCK_NOVA = "bedrock:us.amazon.nova-2-lite-v1:0"
BEDROCK_LLAMA = "bedrock:us.meta.llama4-scout-17b-instruct-v1:0"
PLATFORM_MODELS = [
    BEDROCK_CLAUDE,
    BEDROCK_NOVA,
    "bedrock:global.anthropic.claude-opus-5-5",
    "vertex:gemini-3.5-flash",
    "vertex:claude-sonnet-4-5@20250929",
    "azure:gpt-5.6-sol",
    "azure:claude-sonnet-4-6",
]
RECORDINGS = {
    "bedrock_converse": (
        "cache documents error_400_s3 thinking_stream tool_result_image tool_result_s3 "
        "tool_result_s3_ignored tool_stream video"
    ),
    "bedrock_invoke": "image_and_error_400_url tool_stream",
    "vertex": "image_generation text_stream tool_result_gs",
    "openai_responses": "bedrock_mantle_stream",
}
DECODERS = {
    "bedrock_converse": ConverseDecoder,
    "bedrock_invoke": MessagesDecoder,
    "vertex": GeminiDecoder,
    "openai_responses": ResponsesDecoder,
}


def get_statuses(server):
    return [request.status for request in server.requests]


def read_aws_events(body):
    """Split an event stream into its JSON payloads, independently of the code under test."""
    while body:
        length, header_length = (int.from_bytes(body[start : start + 4]) for start in (0, 4))
        yield json.loads(body[12 + header_length : length - 4])
        body = body[length:]


def parse_expected_values(directory, exchange, body):
    """Return the text, the tool calls, and the input and output token counts of a recording."""
    if directory == "bedrock_invoke":
        events = (base64.b64decode(event["bytes"]).decode() for event in read_aws_events(body))
        exchange = {"response": "".join(f"data: {event}\n\n" for event in events)}
    if directory != "bedrock_converse":
        api_format = {"bedrock_invoke": "anthropic", "vertex": "gemini"}.get(directory, directory)
        expected = parse_expected_reply(api_format, exchange)
        return expected.text, [call[:2] for call in expected.calls], expected.token_counts[:2]
    if exchange.get("response_encoding"):
        *events, last = read_aws_events(body)
        blocks = [event.get("start") or event.get("delta") or {} for event in events]
        fragments = [block["toolUse"] for block in blocks if "toolUse" in block]
        arguments = "".join(fragment.get("input", "") for fragment in fragments)
        calls = [(fragments[0]["name"], json.loads(arguments))] if fragments else []
    else:
        last = exchange["response"]
        blocks = last["output"]["message"]["content"]
        calls = [
            (call["name"], call["input"]) for block in blocks if (call := block.get("toolUse"))
        ]
    output_tokens = last["usage"]["outputTokens"]
    text = "".join(block.get("text", "") for block in blocks)
    return text, calls, (last["usage"]["totalTokens"] - output_tokens, output_tokens)


@pytest.mark.parametrize(
    "name",
    [f"{directory}/{stem}" for directory, stems in RECORDINGS.items() for stem in stems.split()],
)
def test_recording_decodes_whole_and_byte_by_byte(name):
    directory = name.partition("/")[0]
    recording = json.loads(get_shared_path(f"wire/platforms/{name}.json").read_bytes())
    for exchange in recording["exchanges"]:
        body, framing = get_body(exchange), TextFraming
        if exchange["status"] != 200:
            failure = classify_error(parse_error_body(body), 400, exchange.get("response_headers"))
            assert (failure.text, failure.transient) == (exchange["response"]["message"], False)
            continue
        if exchange.get("response_encoding"):
            body, framing = base64.b64decode(body), AwsEventStreamFraming
        *deltas, reply = decode_body(DECODERS[directory], body, (), framing)
        *split_deltas, split_reply = decode_body(
            DECODERS[directory], body, range(len(body)), framing
        )
        for first, second in zip(reply.parts, split_reply.parts, strict=True):
            assert getattr(first, "data", first) == getattr(second, "data", second)
        assert (deltas, reply.usage) == (split_deltas, split_reply.usage)
        calls = [(part.name, part.params) for part in reply.parts if isinstance(part, ToolCall)]
        token_counts = reply.usage.total_input_tokens, reply.usage.output_tokens
        assert (reply.text, calls, token_counts) == parse_expected_values(directory, exchange, body)
        assert (join_deltas(deltas), reply.notices) == (reply.text, ())
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        if name.endswith("thinking_stream"):
            assert isinstance(reply.parts[0], Reasoning) and reply.parts[0].data["signature"]


def test_event_with_a_truncated_header_raises_a_transient_error():
    frame = b""
    for section in (18).to_bytes(4) + (2).to_bytes(4), b"\x01a":  # The header has only a name.
        frame += section + zlib.crc32(frame + section).to_bytes(4)
    with pytest.raises(AttemptError) as caught:
        decode_body(ConverseDecoder, frame, (), AwsEventStreamFraming)
    assert caught.value.transient


def test_corrupt_event_stream_raises_a_transient_error():
    frame = encode_frame({"contentBlockIndex": 0, "delta": {"text": "Hi"}}, "contentBlockDelta")
    with pytest.raises(AttemptError) as caught:
        decode_body(ConverseDecoder, frame.replace(b"Hi", b"Ho"), (), AwsEventStreamFraming)
    assert caught.value.transient


@pytest.mark.parametrize("model", PLATFORM_MODELS)
async def test_expired_token_is_replaced_in_mid_run_and_never_stored(
    server, model, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    # The function still returns the expired token once, as a cache would.
    tokens = iter(["first-secret-token", "first-secret-token", "second-secret-token"])

    @tool()
    async def expire_token():
        """Expire the first token."""
        server.limits.expired_keys = {"first-secret-token"}
        return Image.from_bytes(make_image_bytes())

    queue_replies(server, ScriptedReply(calls=[("expire_token", {})], reasoning="Hm."), "Done.")
    provider = resolve_provider(model, api_key=lambda: next(tokens), max_retries=0)
    async with Agent(
        provider, tools=[expire_token], database_url=f"sqlite:///{tmp_path}/runs.db"
    ) as agent:
        result = await agent.run("Go.")
    assert (result.answer, len(server.requests[-1].images)) == ("Done.", 1)
    assert result.cost_usd > 0
    assert [request.headers["authorization"] for request in server.requests] == [
        "Bearer first-secret-token",
        "Bearer first-secret-token",
        "Bearer second-secret-token",
    ]
    assert not any(
        b"secret-token" in path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file()
    )
    assert "secret-token" not in caplog.text


async def test_rejected_key_is_requested_twice_and_removed_from_the_error(server):
    server.limits.expired_keys = {"short-lived"}

    async def get_key():
        return "short-lived"

    with pytest.raises(ProviderError, match="has expired") as caught:
        await collect_events("anthropic", api_key=get_key)
    assert [request.headers["x-api-key"] for request in server.requests] == ["short-lived"] * 2
    assert "short-lived" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("get_key", "message"),
    [(lambda: {}["hunter" + "2"], "KeyError"), (lambda: None, "got NoneType")],
)
async def test_failing_key_function_raises_without_its_message(server, get_key, message):
    with pytest.raises(ProviderError, match=message) as caught:
        await collect_events("chat", api_key=get_key)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert (server.requests, caught.value.__context__) == ([], None)


@pytest.fixture
def aws_environment(server, monkeypatch):
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAFAKESERVER")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake-secret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "first-session")


@pytest.mark.parametrize(
    "model",
    [
        BEDROCK_CLAUDE,
        BEDROCK_NOVA,
        "bedrock:arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2",
    ],
)
async def test_sigv4_signature_verifies(server, aws_environment, model):
    await collect_events(model, make_request("word " * 60_000), region="eu-west-1")
    (request,) = server.requests
    assert "/eu-west-1/bedrock/aws4_request" in request.headers["authorization"]
    assert request.model == model.removeprefix("bedrock:") and ":" not in request.raw_path


async def test_signature_error_omits_the_session_token(server, aws_environment, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(ProviderError, match="signature we calculated") as caught:
        await collect_events(BEDROCK_NOVA)
    assert "first-session" in server.requests[0].error
    assert "x-amz-security-token:[removed]" in str(caught.value)


async def test_expired_aws_session_is_resolved_again(server, aws_environment, monkeypatch):
    async with resolve_provider(BEDROCK_NOVA) as provider:
        await request_reply(provider, make_request())
        server.limits.expired_keys = {"first-session"}
        monkeypatch.setenv("AWS_SESSION_TOKEN", "second-session")
        await request_reply(provider, make_request())
    assert get_statuses(server) == [200, 403, 200]


async def test_refreshable_aws_credentials_take_priority_over_the_key_variable(server):
    from botocore.credentials import RefreshableCredentials

    numbers = itertools.count()

    def issue_credentials():
        expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        keys = {"access_key": "AKIAFAKESERVER", "secret_key": "fake-secret"}
        return keys | {"token": f"session-{next(numbers)}", "expiry_time": expiry}

    credentials = RefreshableCredentials.create_from_metadata(
        issue_credentials(), issue_credentials, "test"
    )
    async with resolve_provider(BEDROCK_CLAUDE, credentials=credentials) as provider:
        for _ in range(2):
            await request_reply(provider, make_request())
    assert len({request.headers["x-amz-security-token"] for request in server.requests}) == 2


@pytest.mark.parametrize(
    ("model", "unset_variables", "settings", "message"),
    [
        (BEDROCK_NOVA, ["AWS_BEARER_TOKEN_BEDROCK"], {}, "no AWS credentials"),
        (BEDROCK_NOVA, ["AWS_BEARER_TOKEN_BEDROCK", "AWS_DEFAULT_REGION"], {}, "Set AWS_REGION"),
        ("vertex:gemini-3.5-flash", [], {}, "no Google credentials"),
        ("vertex:claude-sonnet-4-6", ["GOOGLE_CLOUD_PROJECT"], {"api_key": "k"}, "no project"),
    ],
)
async def test_missing_platform_setting_is_named(
    server, monkeypatch, model, unset_variables, settings, message
):
    for name in unset_variables:
        monkeypatch.delenv(name)
    with pytest.raises(ProviderError, match=message) as caught:
        await collect_events(model, **settings)
    assert (server.requests, caught.value.category) == ([], None)


@pytest.mark.parametrize("model", [BEDROCK_CLAUDE, "vertex:claude-sonnet-4-6"])
async def test_claude_on_a_platform_reads_the_cached_conversation(server, model):
    turns = [Turn("user", ("word " * 3000,))]
    async with resolve_provider(model, api_key="token", temperature=0) as provider:
        for _ in range(3):
            reply = await request_reply(provider, Request(turns, "Be brief."))
            turns += [Turn("assistant", reply.parts), Turn("user", ("More.",))]
    assert reply.usage.cache_read_input_tokens > 3000
    assert [request.body.count(b"cache_control") for request in server.requests] == [2, 2, 2]


async def test_bedrock_receives_beta_names_in_the_body(server):
    await collect_events(BEDROCK_CLAUDE, headers={"Anthropic-Beta": "first-beta, second-beta"})
    assert server.requests[0].json["anthropic_beta"] == ["first-beta", "second-beta"]


@pytest.mark.parametrize("model", [BEDROCK_NOVA, BEDROCK_LLAMA])
@pytest.mark.parametrize("cache", [False, True])
async def test_any_turn_order_is_valid_for_converse(server, model, cache):
    def make_tool_turns(*parts):
        call = Turn("assistant", (ToolCall("snap", {}, "1"),))
        return call, Turn("tool", (Outcome("1", "snap", True, parts),))

    turns = [
        Turn("assistant", ('Greeting "},"name":"Document [',)),
        Turn("assistant", (Reasoning("Unsigned."),)),
        Turn("assistant", ("Second greeting.",)),
        Turn("user", (PDF,)),
        Turn("user", (PDF,)),
        *make_tool_turns("Done."),
        Turn("user", ("After text.",)),
        *make_tool_turns("[label]", PDF),
        Turn("user", ("After a document.",)),
    ]
    async with resolve_provider(model, cache=cache) as provider:
        for _ in range(2):
            await request_reply(provider, Request(turns, "Be brief."))
    first, second = server.requests
    assert (first.body, len(first.pdfs)) == (second.body, 3)
    assert first.body.count(b"cachePoint") == 2 * cache
    assert all(turn.text in first.text for turn in turns if turn.role != "tool")


async def test_converse_never_receives_a_sixth_document(server, tmp_path):
    async with Agent(BEDROCK_NOVA, database_url=f"sqlite:///{tmp_path}/runs.db") as agent:
        runs = []
        for index in range(7):
            file = File.from_bytes(make_pdf_bytes(200 + index))
            runs.append((await agent.run(["Read it.", file], runs=runs)).run_id)
    assert get_statuses(server) == [200] * 7
    assert max(len(request.pdfs) for request in server.requests) == 5


async def test_model_without_streamed_tool_use_is_called_unstreamed(server):
    async with resolve_provider("bedrock:us.meta.llama3-3-70b-instruct-v1:0") as provider:
        for _ in range(2):
            await request_reply(provider, make_request(tools=(ToolSpec("snap", "", {}),)))
    assert [(r.stream, r.status) for r in server.requests] == [
        (True, 400),
        (False, 200),
        (False, 200),
    ]


@pytest.mark.parametrize("model", ["gemini-3.5-flash", "claude-sonnet-4-6"])
async def test_vertex_default_credentials_are_loaded_and_refreshed(
    server, model, monkeypatch, tmp_path
):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    private_key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "from-credentials",
        "client_email": "account@example.test",
        "private_key": private_key.decode(),
        "token_uri": f"{server.url}/token",
    }
    (path := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    async with resolve_provider(f"vertex:{model}", location="europe-west1") as provider:
        for _ in range(2):
            await request_reply(provider, make_request())
        server.limits.expired_keys = list(server.issued_tokens)
        await request_reply(provider, make_request())
    assert (get_statuses(server), len(server.issued_tokens)) == ([200, 200, 401, 200], 2)
    assert "/projects/from-credentials/locations/europe-west1/" in server.requests[0].path


async def test_vertex_api_key_needs_no_project(server, monkeypatch):
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    await collect_events("vertex:gemini-3.5-flash", api_key="key")
    (request,) = server.requests
    assert request.path.startswith("/v1beta1/publishers/google/models/")
    assert request.headers["x-goog-api-key"] == "key"


@pytest.mark.parametrize(
    ("model", "scope"),
    [
        ("azure:gpt-5.6-sol", "https://cognitiveservices.azure.com/.default"),
        ("azure:claude-sonnet-4-6", "https://ai.azure.com/.default"),
    ],
)
async def test_entra_token_is_cached_until_it_is_about_to_expire(server, model, scope):
    scopes, lifetimes = [], iter([60, 3600])

    def get_token(requested_scope):
        scopes.append(requested_scope)
        return SimpleNamespace(token=f"t{len(scopes)}", expires_on=time.time() + next(lifetimes))

    async with resolve_provider(
        model, credentials=SimpleNamespace(get_token=get_token)
    ) as provider:
        for _ in range(3):
            await request_reply(provider, make_request())
    assert [r.headers["authorization"] for r in server.requests] == [
        "Bearer t1",
        "Bearer t2",
        "Bearer t2",
    ]
    assert scopes == [scope] * 2 and not server.requests[0].headers.keys() & {
        "api-key",
        "x-api-key",
    }


@pytest.mark.parametrize(
    ("name", "settings", "expected_url"),
    [
        (
            "bedrock:m:0",
            {"region": "eu-west-1"},
            "bedrock-runtime.eu-west-1.amazonaws.com/model/m%3A0/",
        ),
        ("vertex:m", {}, "aiplatform.googleapis.com/v1beta1/"),
        ("vertex:m", {"location": "eu"}, "aiplatform.eu.rep.googleapis.com/v1beta1/"),
        (
            "vertex:claude-opus-5",
            {"location": "us-east5"},
            "us-east5-aiplatform.googleapis.com/v1/",
        ),
        (
            "azure:gpt-6-sol",
            {"base_url": "https://r.openai.azure.com"},
            "r.openai.azure.com/openai/v1/responses",
        ),
        (
            "azure:claude-opus-5",
            {"base_url": "https://r.openai.azure.com/openai/v1/"},
            "r.services.ai.azure.com/anthropic/v1/messages",
        ),
    ],
)
def test_platform_url_follows_the_settings(name, settings, expected_url):
    provider = resolve_provider(name, **settings)
    assert provider._transport.build_url(provider.route.path).startswith(f"https://{expected_url}")
