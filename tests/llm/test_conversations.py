"""End-to-end tests of agents against the fake server, which validates every request."""

import itertools
import json
import re

import pytest
from pydantic import BaseModel, Field

from foveate import Agent, File, Image, MediaNotSeenError, ToolOutput, tool
from foveate.llm import resolve_provider
from tests.llm.common import MODEL_BY_API_FORMAT, make_image_bytes, make_pdf_bytes, queue_replies
from tests.support.fake_server import ScriptedReply, TruncatedReply

MODELS = MODEL_BY_API_FORMAT | {
    "openrouter": "openrouter:anthropic/claude-sonnet-4.6",
    "deepseek": "deepseek:deepseek-v4",
    "mistral": "mistral:mistral-medium-latest",
    "gemini-2": "gemini:gemini-2.5-flash",
    "bedrock-claude": "bedrock:us.anthropic.claude-sonnet-4-6",
    "bedrock-llama": "bedrock:us.meta.llama4-maverick-17b-instruct-v1:0",
}
SIGNING_MODELS = (
    "anthropic",
    "responses",
    "gemini",
    "openrouter",
    "gemini-2",
    "converse",
    "bedrock-claude",
    "bedrock-llama",
)
TWO_SNAP_CALLS = ScriptedReply(
    "Two looks.", [("snap", {"width": 300}), ("snap", {"width": 310})], "I need both."
)
for_each_api_format = pytest.mark.parametrize("api_format", MODEL_BY_API_FORMAT)


@tool()
async def snap(width: int) -> ToolOutput:
    """Capture an image."""
    return ToolOutput({"taken": width}, parts=[Image.from_bytes(make_image_bytes(width))])


@pytest.fixture
def run_turn(tmp_path, server):
    """Return a function that runs the next turn of one conversation with a new agent."""
    runs = []

    async def run_next_turn(api_format, message, *replies, tools=(snap,), **settings):
        queue_replies(server, *replies)
        provider = resolve_provider(MODELS[api_format], **settings)
        url = f"sqlite:///{tmp_path / 'runs.db'}"
        async with Agent(provider, prompt="Help.", tools=tools, database_url=url) as agent:
            result = await agent.run(message, runs=runs)
        runs.append(result.run_id)
        return result

    return run_next_turn


def get_request_errors(server):
    return [request.error for request in server.requests if request.error]


def extract_signatures(request):
    pattern = r'"(?:signature|encrypted_content|thoughtSignature)":"([^"]+)"'
    return [
        signature
        for signature in re.findall(pattern, request.body.decode())
        if not signature.startswith("Y29udGV4")
    ]


@pytest.mark.parametrize(
    ("first_format", "second_format"),
    [
        *itertools.permutations(MODEL_BY_API_FORMAT, 2),
        *(
            pair
            for host in MODELS
            if host not in MODEL_BY_API_FORMAT
            for pair in [(host, "chat"), ("chat", host)]
        ),
    ],
)
async def test_conversation_switches_api_format_and_back(
    server, run_turn, first_format, second_format
):
    server.catalogue = [
        {"id": "anthropic/claude-sonnet-4.6", "architecture": {"modality": "text+image+file->text"}}
    ]
    first_message = [
        "Compare.",
        Image.from_bytes(make_image_bytes()),
        File.from_bytes(make_pdf_bytes()),
    ]
    last_requests = []
    for index, (api_format, message) in enumerate(
        [(first_format, first_message), (second_format, "Again."), (first_format, "Once more.")]
    ):
        result = await run_turn(
            api_format,
            message,
            TWO_SNAP_CALLS,
            ScriptedReply(f"Answer {index}.", reasoning="Seen."),
        )
        last_requests.append(last_request := server.requests[-1])
        assert (result.answer, get_request_errors(server)) == (f"Answer {index}.", [])
        assert {320, 300, 310} <= {image.size[0] for image in last_request.images}
        assert len(last_request.pdfs) == (
            api_format not in ("deepseek", "mistral", "bedrock-llama")
        )
        assert all(f"Answer {earlier}." in last_request.text for earlier in range(index))
        assert last_request.body.count(b"taken") == 2 * (index + 1)
    first, second, third = map(extract_signatures, last_requests)
    assert (bool(first), bool(second)) == (
        first_format in SIGNING_MODELS,
        second_format in SIGNING_MODELS,
    )
    assert set(first) <= set(third)
    assert not set(second) & set(third)


async def test_signature_is_sent_only_to_its_issuer(server, run_turn):
    await run_turn("anthropic", "Look.", TWO_SNAP_CALLS)
    (signature,) = extract_signatures(server.requests[-1])
    await run_turn("gemini", "And you?")
    gemini_request = server.requests[-1]
    assert (
        signature not in gemini_request.body.decode()
        and TWO_SNAP_CALLS.reasoning not in gemini_request.body.decode()
    )
    calls = [part for part in gemini_request.json["contents"][1]["parts"] if "functionCall" in part]
    placeholder = "Y29udGV4dF9lbmdpbmVlcmluZ19pc190aGVfd2F5X3RvX2dv"
    assert [call.get("thoughtSignature") for call in calls] == [placeholder, None]
    await run_turn("anthropic", "Back.")
    assert (extract_signatures(server.requests[-1]), get_request_errors(server)) == (
        [signature],
        [],
    )


@pytest.mark.parametrize("api_format", SIGNING_MODELS)
async def test_rejected_reasoning_is_dropped_after_one_error(server, run_turn, api_format):
    await run_turn(api_format, "Look.", TWO_SNAP_CALLS, ScriptedReply("Seen.", reasoning="Yes."))
    server.limits.stale_reasoning = True
    server.requests.clear()
    assert (
        (await run_turn(api_format, "Again.")).answer
        == (await run_turn(api_format, "More.")).answer
        == "ok"
    )
    assert [request.status for request in server.requests] == [400, 200, 200]
    retried = server.requests[1]
    assert (retried.signatures, retried.body.count(b"taken")) == (0, 2)
    assert "Two looks." in retried.text and "Seen." in retried.text


async def test_chat_tool_results_are_adjacent_and_precede_their_images(server, run_turn):
    await run_turn("chat", "Look.", TWO_SNAP_CALLS)
    *_, assistant_message, first, second, image_message = server.requests[-1].json["messages"]
    assert [message["role"] for message in (first, second, image_message)] == [
        "tool",
        "tool",
        "user",
    ]
    flattened_text = "".join(block.get("text", "<IMAGE>") for block in image_message["content"])
    frames = re.findall(
        r'<tool_output tool="snap" call="(\w+)">.*?<IMAGE></tool_output>', flattened_text, re.S
    )
    assert frames == [call["id"] for call in assistant_message["tool_calls"]]
    assert [image.size[0] for image in server.requests[-1].images] == [300, 310]


@for_each_api_format
@pytest.mark.parametrize("caption", ["", " \n"])
async def test_blank_text_is_never_sent(server, run_turn, api_format, caption):
    await run_turn(api_format, [caption, Image.from_bytes(make_image_bytes())], caption)
    await run_turn(api_format, "And?")
    assert [len(request.images) for request in server.requests] == [1, 1]
    assert all(text.strip() for request in server.requests for text in request.texts)


@for_each_api_format
async def test_tool_call_in_truncated_stream_is_not_executed(server, run_turn, api_format):
    truncated_reply = TruncatedReply(
        0.9, ScriptedReply(calls=[("snap", {"width": 300, "reason": "a long argument value " * 9})])
    )
    result = await run_turn(api_format, "Look.", truncated_reply, "Never mind.")
    assert [message.role for message in result.messages] == ["user", "assistant"]
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize("api_format", ["anthropic", "chat", "responses", "converse"])
@pytest.mark.parametrize("arguments", ['{"width": 30', '{"width": 30}', ""])
async def test_tool_call_truncated_by_max_tokens_is_not_executed(
    server, run_turn, api_format, arguments
):
    await run_turn(
        api_format, "Look.", ScriptedReply(calls=[("snap", arguments)], stop="max_tokens")
    )
    last_request = server.requests[-1]
    assert "cut off by the output limit" in last_request.text
    assert (last_request.images, b": 30" in last_request.body, get_request_errors(server)) == (
        [],
        False,
        [],
    )


class Receipt(BaseModel):
    total: float = Field(gt=0)
    shop: str | None = None


@pytest.mark.parametrize("api_format", MODELS)
@pytest.mark.parametrize("tools", [[], [snap]], ids=["without tools", "with tools"])
async def test_output_type_is_parsed_by_run_and_stream(server, api_format, tools):
    answer = json.dumps({"total": 12.5, "shop": "The corner shop"})
    server.replies = lambda request: (
        TWO_SNAP_CALLS if request.tools and not request.step else answer
    )
    async with Agent(MODELS[api_format], tools=tools, output_type=Receipt) as agent:
        plain_result = await agent.run("Total?")
        events = [event async for event in agent.stream("Total?", run_id="streamed")]
        streamed = await agent.resume("streamed")
    assert plain_result.output == streamed.output == Receipt(total=12.5, shop="The corner shop")
    deltas = [event.text for event in events if event.type == "text_delta"]
    assert len(deltas) > 1 and "".join(deltas).endswith(answer)
    last_request = server.requests[-1]
    assert (
        last_request.schema
        if api_format in ("anthropic", "chat", "responses", "gemini")
        else last_request.schema or '"total"' in last_request.text
    )
    assert get_request_errors(server) == []


@pytest.mark.parametrize("api_format", ["openrouter", "responses", "gemini"])
async def test_generated_image_is_returned_and_included_in_later_turns(
    server, run_turn, api_format
):
    result = await run_turn(
        api_format,
        "Draw.",
        ScriptedReply("Here.", image=make_image_bytes(333), reasoning="Orange."),
    )
    assert [(ref.media_type, ref.width) for ref in result.parts] == [("image/png", 333)]
    for later_format in api_format, "anthropic":
        await run_turn(later_format, "Describe it.")
        assert [image.size for image in server.requests[-1].images] == [(333, 240)]
    assert get_request_errors(server) == []


@for_each_api_format
async def test_run_and_stream_send_identical_bodies(server, api_format, monkeypatch):
    monkeypatch.setattr(
        "tests.support.fake_server.api_format.ApiFormat.new_id",
        lambda _, index="": f"{'a' * 20}{index}",
    )
    server.replies = lambda request: None if request.step else TWO_SNAP_CALLS
    message = ["Look.", Image.from_bytes(make_image_bytes())]
    async with Agent(MODEL_BY_API_FORMAT[api_format], tools=[snap]) as agent:
        await agent.run(message)
        assert [event async for event in agent.stream(message)]
    bodies = [request.body for request in server.requests]
    assert len(bodies) == 4 and bodies[:2] == bodies[2:]


@for_each_api_format
async def test_usage_and_stop_reason_are_normalized(server, run_turn, api_format):
    await run_turn(api_format, "word " * 3000)
    result = await run_turn(api_format, "Go on.", ScriptedReply("Half a", stop="max_tokens"))
    request, usage = server.requests[-1], result.usage
    assert usage.total_input_tokens == request.input_tokens
    assert usage.cache_read_input_tokens == request.cached_tokens > 3000
    assert (usage.output_tokens, result.stop_reason) == (2, "max_tokens")


@for_each_api_format
async def test_silently_discarded_image_raises(server, run_turn, api_format):
    server.limits.drops_images = True
    with pytest.raises(MediaNotSeenError):
        await run_turn(
            api_format, ["What is it?", Image.from_bytes(make_image_bytes(900, 900))], tools=()
        )


@for_each_api_format
@pytest.mark.parametrize(
    ("limits", "expected_image_count"),
    [
        ({"vision": False}, 0),
        ({"max_images": 1}, 1),
        ({"max_side": 250}, 2),
        ({"rejects": lambda image: image.size[0] == 300}, 1),
        ({"moderates": lambda image: image.size[0] == 300}, 1),
        ({"moderates": lambda image: image.size[0] == 300, "moderation_status": 500}, 1),
    ],
    ids=[
        "no vision",
        "image count",
        "image side",
        "corrupt image",
        "moderated",
        "moderated with a 500",
    ],
)
async def test_provider_error_is_recorded_for_later_turns(
    server, run_turn, api_format, limits, expected_image_count
):
    vars(server.limits).update(limits)
    assert (await run_turn(api_format, "Look.", TWO_SNAP_CALLS)).answer == "ok"
    rejected_bodies = [request.body for request in server.requests if request.error]
    assert rejected_bodies and len(set(rejected_bodies)) == len(rejected_bodies)
    server.requests.clear()
    await run_turn(api_format, "Again.")
    (request,) = server.requests
    # Gemini reports an oversized image only as unreadable, so foveate cannot infer the limit.
    assert len(request.images) == (
        0 if api_format == "gemini" and "max_side" in limits else expected_image_count
    )


@for_each_api_format
async def test_rejected_pdf_is_resent_in_another_representation(server, run_turn, api_format):
    server.limits.pdf = False
    assert (
        await run_turn(api_format, ["Read it.", File.from_bytes(make_pdf_bytes())])
    ).answer == "ok"
    assert [len(request.pdfs) for request in server.requests] == [1, 0]
