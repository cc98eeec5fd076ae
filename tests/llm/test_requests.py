"""Tests of request bodies, which are validated against the types in the vendors' SDKs."""

import functools
import json
import types
import typing
from collections import abc
from contextlib import suppress
from typing import Annotated, Any, Literal

import pytest
import typing_extensions as te
from pydantic import BaseModel, Field

from foveate.core.errors import ProviderError
from foveate.core.messages import ToolCall
from foveate.llm import Outcome, Request, ToolSpec, Turn, resolve_provider
from foveate.llm.codecs.schemas import build_strict_schema
from tests.llm.common import (
    AUDIO,
    IMAGE,
    MODEL_BY_API_FORMAT,
    PDF,
    collect_events,
    make_request,
    queue_replies,
)
from tests.support.fake_server import ScriptedReply
from tests.support.fake_server.api_format import RequestRejected
from tests.support.fake_server.bedrock import validate_converse_body

TOOLS = (ToolSpec("snap", "Capture an image.", {"properties": {"n": {"type": "integer"}}}),)


class Line(BaseModel):
    count: int = Field(gt=0, description="How many")
    unit: Literal["kg"] | None = None


class Receipt(BaseModel):
    lines: list[Line]


@functools.cache
def get_typed_dict_fields(annotation):
    hints = te.get_type_hints(annotation, include_extras=True)
    return hints, {key for key, hint in hints.items() if te.get_origin(hint) is te.Required}


def matches_type(value, annotation):
    """Check `value` more strictly than pydantic, which ignores unknown keys and lazy iterables."""
    origin, args = te.get_origin(annotation), te.get_args(annotation)
    if te.is_typeddict(annotation):
        hints, required = get_typed_dict_fields(annotation)
        if not (isinstance(value, dict) and required <= value.keys() <= hints.keys()):
            return False
        return all(matches_type(item, hints[key]) for key, item in value.items())
    if origin in (te.Required, te.NotRequired, Annotated):
        return matches_type(value, args[0])
    if origin in (typing.Union, types.UnionType):
        return any(matches_type(value, item) for item in args)
    if origin in (Literal, te.Literal):
        return value in args
    if origin is dict:
        return isinstance(value, dict) and all(
            matches_type(item, args[1]) for item in value.values()
        )
    if origin in (list, abc.Iterable, abc.Sequence):
        return isinstance(value, list) and all(matches_type(item, args[0]) for item in value)
    if hasattr(annotation, "__value__"):
        return matches_type(value, annotation.__value__)
    return annotation is Any or (origin is None and isinstance(value, annotation))


def matches_sdk_types(request):
    if request.api_format == "converse":
        with suppress(RequestRejected):
            validate_converse_body(request.json | {"modelId": request.model})
            return True
        return False
    if request.api_format == "gemini":
        sdk, body = pytest.importorskip("google.genai.types"), dict(request.json)
        typed_values = [(sdk.Content, item) for item in body.pop("contents")]
        typed_values += [(sdk.Content, body.pop("systemInstruction", {}))]
        typed_values += [(sdk.GenerationConfig, body.pop("generationConfig", {}))]
        typed_values += [(sdk.ToolConfig, body.pop("toolConfig", {}))]
        typed_values += [(sdk.Tool, item) for item in body.pop("tools", ())]
        return (
            all(
                annotation.model_validate_json(json.dumps(value))
                for annotation, value in typed_values
            )
            and not body
        )
    module, name = {
        "anthropic": ("anthropic.types.message_create_params", "Message"),
        "chat": ("openai.types.chat.completion_create_params", "Completion"),
        "responses": ("openai.types.responses.response_create_params", "Response"),
    }[request.api_format]
    if request.api_format == "anthropic" and "anthropic-beta" in request.headers:
        module = "anthropic.types.beta.message_create_params"
    return matches_type(
        request.json, getattr(pytest.importorskip(module), f"{name}CreateParamsStreaming")
    )


@pytest.mark.parametrize(
    "settings", [{}, {"thinking": True, "effort": "low", "max_tokens": 4000}, {"thinking": False}]
)
@pytest.mark.parametrize(
    "model",
    [
        *(MODEL_BY_API_FORMAT | {"chat": "openai:gpt-5.2"}).values(),
        "anthropic:claude-haiku-4-5",
        "anthropic:smolvlm",
        "openai:gpt-audio",
        "openai-responses:gpt-audio",
        "openai-responses:o3",
        "gemini:gemini-2.5-flash",
        "bedrock:us.meta.llama4-scout-17b-instruct-v1:0",
    ],
)
# Importing the three vendor SDKs takes several seconds.
@pytest.mark.parametrize("validator", ["fake_server", pytest.param("sdk", marks=pytest.mark.slow)])
async def test_full_request_is_valid(server, model, settings, validator):
    queue_replies(server, ScriptedReply("Looking.", [("snap", {"n": 1}), ("snap", {})], "Hm."))
    fields = {
        "system": "Be brief.",
        "tools": TOOLS,
        "output_schema": Receipt.model_json_schema(),
    }
    audio_parts = [AUDIO] if "audio" in model or "gemini" in model else []
    turns = [Turn("user", ("See this.", IMAGE, PDF, *audio_parts))]
    parts = (await collect_events(model, Request(turns, **fields), **settings))[-1].parts
    first, second = (part.id for part in parts if isinstance(part, ToolCall))
    results = (
        Outcome(first, "snap", True, ("Done.", "[label]", IMAGE, "[label]", PDF, *audio_parts)),
        Outcome(second, "snap", False, ("[label]", IMAGE)),
    )
    turns += [Turn("assistant", parts), Turn("tool", results), Turn("user", ("And?",))]
    await collect_events(model, Request(turns, **fields), **settings)
    last_request = server.requests[-1]
    assert (len(last_request.images), len(last_request.pdfs)) == (3, 2)
    assert len(last_request.audio) == 2 * len(audio_parts)
    assert [request.status for request in server.requests] == [200, 200]
    if validator == "sdk":
        assert all(map(matches_sdk_types, server.requests))


@pytest.mark.slow
@pytest.mark.parametrize("api_format", MODEL_BY_API_FORMAT)
async def test_sdk_validation_rejects_unknown_field(server, api_format):
    await collect_events(api_format)
    (request,) = server.requests
    assert matches_sdk_types(request)
    request.json["hologram"] = True
    assert not matches_sdk_types(request)


@pytest.mark.parametrize("api_format", MODEL_BY_API_FORMAT)
def test_turn_is_encoded_once_and_base64_is_not_copied(server, api_format, monkeypatch):
    codec = resolve_provider(MODEL_BY_API_FORMAT[api_format]).codec
    turns = [Turn("user", ("Text with a \0 in it.", IMAGE)), Turn("assistant", ("Yes.",))]
    before = codec.encode(Request(turns))
    encoded_turns, encode_turn = [], codec.encode_turn
    monkeypatch.setattr(
        codec, "encode_turn", lambda turn: encoded_turns.append(turn) or encode_turn(turn)
    )
    after = codec.encode(Request([*turns, new_turn := Turn("user", ("More.",))]))
    assert encoded_turns == [new_turn]
    assert any(fragment is IMAGE.base64 for fragment in after)
    assert b"".join(after).startswith(b"".join(before[:-1]))
    assert "Text with a \\u0000 in it." in json.dumps(json.loads(b"".join(after)))


async def test_media_without_content_block_raises_before_request(server):
    with pytest.raises(ProviderError, match="no content block for audio") as caught:
        await collect_events("anthropic", make_request(AUDIO))
    assert (caught.value.refusal.modality, server.requests) == ("audio", [])


@pytest.mark.parametrize(
    ("model", "settings", "native"),
    [
        ("anthropic", {}, True),
        ("anthropic:smolvlm", {}, False),
        ("chat", {}, False),
        ("responses", {"tool_result_images": "native"}, True),
        ("responses", {}, False),
        ("converse", {}, True),
        ("bedrock:us.meta.llama4-scout-17b-instruct-v1:0", {}, False),
        ("gemini", {}, True),
        ("gemini:gemini-2.5-flash", {}, False),
    ],
)
async def test_tool_image_is_inside_result_only_where_supported(server, model, settings, native):
    turns = [
        Turn("user", ("Go.",)),
        Turn("assistant", (ToolCall("snap", {}, "an id that no vendor allows" * 3),)),
        Turn("tool", (Outcome("an id that no vendor allows" * 3, "snap", True, ("[l]", IMAGE)),)),
    ]
    await collect_events(model, Request(turns), **settings)
    assert [image.in_tool_result for image in server.requests[0].images] == [native]


@pytest.mark.parametrize(
    ("model", "thinking", "field"),
    [
        ("claude-haiku-4-5", True, {"type": "enabled", "budget_tokens": 8000}),
        ("claude-sonnet-4-6", 2000, {"type": "enabled", "budget_tokens": 2000}),
        ("claude-sonnet-4-6", True, {"type": "adaptive", "display": "summarized"}),
        ("claude-opus-4-7", 2000, {"type": "adaptive", "display": "summarized"}),
        ("claude-opus-4-7", False, {"type": "disabled"}),
        ("claude-fable-5", False, None),
    ],
)
async def test_thinking_field_depends_on_claude_version(server, model, thinking, field):
    await collect_events(f"anthropic:{model}", thinking=thinking)
    assert server.requests[0].json.get("thinking") == field


async def test_thinking_budget_is_omitted_in_tool_loop_started_without_thinking(server):
    turns = [
        Turn("user", ("Go.",)),
        Turn("assistant", (ToolCall("snap", {}, "1"),)),
        Turn("tool", (Outcome("1", "snap", True, ("Done.",)),)),
    ]
    for request_turns in turns, [*turns, Turn("user", ("More.",))]:
        await collect_events("anthropic:claude-haiku-4-5", Request(request_turns), thinking=True)
    assert ["thinking" in request.json for request in server.requests] == [False, True]


@pytest.mark.parametrize("model", ["anthropic", "openrouter:anthropic/claude-sonnet-4.6"])
async def test_claude_prompt_caching_is_enabled_by_default(server, model):
    for settings in {}, {"cache": "1h"}, {"cache": False}:
        await collect_events(model, make_request(system="Be brief."), **settings)
    cache_marker_counts = [
        (request.body.count(b"cache_control"), request.body.count(b'"1h"'))
        for request in server.requests
    ]
    assert cache_marker_counts == [(2, 0), (2, 2), (0, 0)]


def test_strict_schema_moves_bounds_into_descriptions():
    line = build_strict_schema(Receipt.model_json_schema(), all_required=True)["$defs"]["Line"]
    assert line["properties"]["count"]["description"] == "How many (exclusiveMinimum: 0)"
    assert (line["required"], line["additionalProperties"]) == (["count", "unit"], False)


class Tree(BaseModel):
    branches: list["Tree"]


def test_recursive_schema_is_strict_only_if_recursion_is_allowed():
    assert build_strict_schema(Tree.model_json_schema())["additionalProperties"] is False
    assert build_strict_schema(Tree.model_json_schema(), allow_recursion=False) is None


class Tally(BaseModel):
    counts: dict[str, int]


@pytest.mark.parametrize("output_type", [Tree, Tally])
@pytest.mark.parametrize("model", [*MODEL_BY_API_FORMAT, "deepseek:deepseek-chat"])
async def test_unenforceable_schema_is_still_sent(server, model, output_type):
    await collect_events(model, make_request(output_schema=output_type.model_json_schema()))
    assert next(iter(output_type.model_fields)) in server.requests[0].body.decode()
