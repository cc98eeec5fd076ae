"""Tests of how a reply ends: stop reasons, continuations, unknown content and error categories."""

import pytest

from foveate.core.errors import ProviderError, Refusal
from foveate.core.notices import NoticeCode
from foveate.llm import Request, Turn
from foveate.llm.error_classification import classify_error
from tests.llm.common import MODEL_BY_API_FORMAT, collect_events, join_deltas, queue_replies
from tests.support.fake_server import ErrorReply, ScriptedReply, TruncatedReply

UNKNOWN_BLOCKS = {
    "anthropic": ("hologram", {"type": "hologram", "text": "Hidden."}),
    "chat": ("audio", {"audio": {"data": "AAAA"}}),
    "responses": ("local_shell_call", {"type": "local_shell_call", "call_id": "1", "action": {}}),
    "gemini": ("hologram", {"hologram": {"text": "Hidden."}}),
    "converse": ("searchResult", {"searchResult": {"title": "A"}}),
}
for_each_api_format = pytest.mark.parametrize("api_format", MODEL_BY_API_FORMAT)


@for_each_api_format
async def test_unknown_block_is_reported_and_raises_if_it_is_the_only_content(server, api_format):
    block_type, block = UNKNOWN_BLOCKS[api_format]
    queue_replies(
        server,
        ScriptedReply("Done.", extra_block=block),
        ScriptedReply(reasoning="Hm.", extra_block=block),
    )
    *deltas, reply = await collect_events(api_format)
    ((code, message),) = [(notice.code, notice.message) for notice in reply.notices]
    assert (reply.text, join_deltas(deltas), code) == ("Done.", "Done.", NoticeCode.UNKNOWN_CONTENT)
    assert block_type in message
    with pytest.raises(ProviderError, match=block_type) as caught:
        await collect_events(api_format)
    assert (len(server.requests), caught.value.category) == (2, None)


async def test_unanswered_unknown_call_is_not_replayed(server):
    queue_replies(
        server,
        ScriptedReply("Clicking.", reasoning="Hm.", extra_block=UNKNOWN_BLOCKS["responses"][1]),
    )
    reply = (await collect_events("responses"))[-1]
    turns = [Turn("user", ("Go.",)), Turn("assistant", reply.parts), Turn("user", ("And?",))]
    assert (await collect_events("responses", Request(turns)))[-1].text == "ok"


@pytest.mark.parametrize(
    ("api_format", "vendor_reason", "expected"),
    [
        *((api_format, "a_new_reason", "other") for api_format in MODEL_BY_API_FORMAT),
        *(("chat", reason, "end_turn") for reason in ("eos_token", "STOP", "function_call")),
        ("anthropic", "stop", "end_turn"),
        ("gemini", "ESCALATION", "content_filter"),
        ("gemini", "MODEL_ARMOR", "content_filter"),
        ("gemini", "TOO_MANY_TOOL_CALLS", "other"),
        ("gemini", "CONTINUATION", "max_tokens"),
        ("converse", "guardrail_intervened", "content_filter"),
        ("converse", "model_context_window_exceeded", "max_tokens"),
    ],
)
async def test_stop_reason_is_normalized(server, api_format, vendor_reason, expected):
    queue_replies(server, ScriptedReply("Half", stop=vendor_reason))
    assert (await collect_events(api_format))[-1].stop_reason == expected


@pytest.mark.parametrize(
    ("api_format", "reason"), [("gemini", "MALFORMED_RESPONSE"), ("converse", "malformed_tool_use")]
)
async def test_malformed_model_output_is_retried_and_is_not_an_outage(server, api_format, reason):
    server.replies = lambda _: ScriptedReply("Half", stop=reason)
    with pytest.raises(ProviderError, match=reason) as caught:
        await collect_events(api_format, max_retries=1)
    assert (len(server.requests), caught.value.category) == (2, None)


async def test_gemini_continuation_yields_one_reply_with_the_summed_usage(server):
    queue_replies(
        server,
        ScriptedReply("One, ", continuation_token="QQ=="),
        ScriptedReply("two, ", continuation_token="Qg=="),
        "three.",
    )
    *deltas, reply = await collect_events("gemini")
    assert (reply.parts, reply.stop_reason) == ((join_deltas(deltas),), "end_turn")
    assert reply.text == "One, two, three."
    bodies = [request.json for request in server.requests]
    assert [body.pop("continuationToken", None) for body in bodies] == [None, "QQ==", "Qg=="]
    assert bodies[0] == bodies[1] == bodies[2]
    assert reply.usage.input_tokens == sum(request.input_tokens for request in server.requests)


async def test_repeated_continuation_token_ends_the_reply_as_truncated(server):
    server.replies = lambda _: ScriptedReply("More ", continuation_token="QQ==")
    assert (await collect_events("gemini"))[-1].stop_reason == "max_tokens"
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("api_format", "error", "category", "request_count"),
    [
        *((name, ErrorReply(503), "outage", 2) for name in MODEL_BY_API_FORMAT),
        *((name, ErrorReply(200), "outage", 2) for name in MODEL_BY_API_FORMAT),
        *((name, TruncatedReply(), "outage", 2) for name in MODEL_BY_API_FORMAT),
        *((name, ErrorReply(429), "rate_limit", 2) for name in MODEL_BY_API_FORMAT),
        ("chat", ErrorReply(400), None, 1),
        ("chat", ErrorReply(401), None, 1),
        ("chat", ErrorReply(402), "quota", 1),
        ("chat", ErrorReply(429, code="insufficient_quota"), "quota", 1),
        ("responses", ErrorReply(200, code="rate_limit_exceeded"), "rate_limit", 2),
        ("responses", ErrorReply(200, code="bio_policy"), None, 1),
        ("responses", ErrorReply(200, code="misalignment_policy_violation"), None, 1),
        ("responses", ErrorReply(200, code="data_residency_mismatch"), None, 1),
        (
            "anthropic",
            ErrorReply(429, headers={"retry-after": "0"}, code="enforced_spend_limit_reached"),
            "quota",
            1,
        ),
        ("anthropic", ErrorReply(429, code="ramp_limit_exceeded"), "rate_limit", 2),
        ("anthropic", ErrorReply(400, code="cmek_key_unreachable"), None, 2),
        ("converse", ErrorReply(200, code="throttlingException"), "rate_limit", 2),
        ("converse", ErrorReply(200, code="validationException"), None, 1),
        ("converse", ErrorReply(400, code="ServiceQuotaExceededException"), "quota", 1),
    ],
)
async def test_error_has_category_and_is_retried_only_if_transient(
    server, api_format, error, category, request_count
):
    server.replies = lambda _: error
    with pytest.raises(ProviderError) as caught:
        await collect_events(api_format, max_retries=1)
    assert (caught.value.category, len(server.requests)) == (category, request_count)


async def test_error_reports_the_requested_delay(server):
    queue_replies(server, ErrorReply(429, headers={"retry-after": "3600"}))
    with pytest.raises(ProviderError) as caught:
        await collect_events("chat")
    assert (caught.value.category, caught.value.retry_after) == ("rate_limit", 3600)


def test_gemini_daily_quota_is_not_a_rate_limit():
    details = [
        {"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]},
        {"retryDelay": "9s"},
    ]
    failure = classify_error({"error": {"status": "RESOURCE_EXHAUSTED", "details": details}}, 429)
    assert (failure.transient, failure.to_provider_error("m", (), ()).category) == (False, "quota")


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        (
            {"error_code": "image_dimensions_too_large", "max_side_length_pixels": 3000},
            Refusal("image_side", 3000),
        ),
        ({"error_code": "media_processing_failed"}, Refusal("bad_media")),
        ({"error_code": "request_body_too_large_after_decoding"}, Refusal("request_bytes")),
    ],
)
def test_anthropic_error_code_classifies_an_unknown_message(details, expected):
    body = {"error": {"type": "invalid_request_error", "message": "No.", "details": details}}
    error = classify_error(body, 400).to_provider_error("m", (), {"image"})
    assert (error.refusal, error.provider_code) == (expected, details["error_code"])
