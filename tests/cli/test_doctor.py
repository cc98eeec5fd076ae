import shlex

import pytest

from tests.support.fake_server import ErrorReply


def get_probe_results(report):
    return [probe["result"] for probe in report["probes"]]


@pytest.mark.parametrize(
    ("model", "audio"),
    [
        ("anthropic:claude-sonnet-4-6", "not sent"),
        ("openai:gpt-4o", "refused"),
        ("openai-responses:gpt-5.4", "refused"),
        ("gemini:gemini-3.5-flash", "arrived"),
    ],
)
def test_healthy_endpoint_needs_no_override(foveate, model, audio):
    pytest.importorskip("av")  # The fake server decodes audio with PyAV.
    report = foveate.run_json("doctor", "-m", model)
    assert get_probe_results(report) == ["arrived", "arrived", "arrived", audio]
    assert (report["healthy"], report["advice"]) == (True, [])
    assert len(foveate.server.requests) <= 6


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-6", "openai:gpt-4o"])
def test_silently_dropped_images_are_detected(foveate, model):
    foveate.server.limits.drops_images = True
    report = foveate.run_json("doctor", "-m", model, exit_code=1)
    assert get_probe_results(report)[:2] == ["dropped", "dropped"]
    assert report["capability_overrides"] == {"vision": "no"}


def test_dropped_tool_images_suggest_chat_completions(foveate):
    foveate.server.limits.drops_images = "tool"
    text = foveate("doctor", exit_code=1).stdout
    assert "user image  arrived" in text and "tool image  dropped" in text
    assert "Chat Completions" in text


def test_printed_override_works_with_ask(foveate):
    foveate.server.limits.pdf = False
    advice = foveate("doctor", "-m", "openai:gpt-4o", exit_code=1).stdout
    assert "capability_overrides={'gpt-4o': {'pdf': False}}" in advice
    foveate.server.requests.clear()
    flags = shlex.split(advice.partition("For foveate ask:")[2])
    foveate("ask", "Sum up", "report.pdf", "-m", "openai:gpt-4o", *flags)
    assert [request.status for request in foveate.server.requests] == [200]


def test_capabilities_of_an_unknown_model_are_detected(foveate):
    pytest.importorskip("av")
    foveate.server.limits.audio = True
    report = foveate.run_json("doctor", "-m", "openai:something-new")
    assert report["capability_overrides"] == {"pdf": True, "audio_types": ["audio/wav"]}


def test_server_error_is_reported_as_unknown(foveate):
    foveate.server.replies = lambda r: (
        ErrorReply(503, headers={"Retry-After": "0"}) if r.images else None
    )
    report = foveate.run_json("doctor", exit_code=1)
    assert (get_probe_results(report)[0], report["capability_overrides"]) == ("unknown", {})


def test_authentication_failure_prints_one_error(foveate):
    foveate.set_replies(ErrorReply(401, "Invalid key."))
    assert "401" in foveate.expect_error("doctor")
