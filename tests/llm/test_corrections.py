"""Tests of the API, schemas and reasoning effort that a model receives, and their corrections."""

from dataclasses import replace

import pytest
from pydantic import BaseModel, create_model

from foveate import Agent, tool
from foveate.core.errors import ProviderError
from foveate.core.notices import NoticeCode
from foveate.core.request import request_reply
from foveate.llm import HOSTS, ToolSpec, resolve_provider
from foveate.llm.codecs.tool_schemas import normalize_tool_schema
from tests.llm.common import (
    MODEL_BY_API_FORMAT,
    collect_events,
    join_deltas,
    make_request,
    queue_replies,
)
from tests.support.fake_server import ErrorReply, ScriptedReply

TOOLS = (ToolSpec("first", "", {}), ToolSpec("second", "", {}), ToolSpec("third", "", {}))
STRING = {"type": "string"}
for_each_api_format = pytest.mark.parametrize("api_format", MODEL_BY_API_FORMAT)


class Total(BaseModel):
    total: int


@tool()
async def get_rate() -> int:
    """Return the rate."""
    return 7


def get_statuses(server):
    return [request.status for request in server.requests]


def get_api_formats(server):
    return [request.api_format for request in server.requests]


@pytest.mark.parametrize("vendor", ["openai", "azure"])
@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("gpt-5.6-sol", {}, "responses"),
        ("gpt-6-astra", {"thinking": False}, "responses"),
        ("gpt-7", {}, "responses"),
        ("gpt-5.4-pro", {}, "responses"),
        ("gpt-5.4", {"thinking": True}, "responses"),
        ("gpt-5.4-mini", {"effort": "low"}, "responses"),
        ("gpt-5.4", {}, "chat"),
        ("gpt-5.4", {"thinking": False}, "chat"),
        ("gpt-audio", {}, "chat"),
    ],
)
async def test_first_request_with_tools_uses_an_api_that_accepts_it(
    server, vendor, model, settings, expected
):
    # With this host, the fake server's address is the vendor's own.
    host = replace(HOSTS[vendor], base_url=f"{server.url}/v1")
    await collect_events(f"{vendor}:{model}", make_request(tools=TOOLS), host=host, **settings)
    assert (get_api_formats(server), get_statuses(server)) == ([expected], [200])


def test_profile_key_does_not_depend_on_the_selected_api():
    names = "openai:gpt-5.6-sol", "openai-chat:gpt-5.6-sol", "openai-responses:gpt-5.6-sol"
    providers = [resolve_provider(name) for name in names]
    assert [(provider.codec.name, provider.known_profile.key) for provider in providers] == [
        ("responses", "openai:gpt-5.6-sol"),
        ("chat", "openai:gpt-5.6-sol"),
        ("responses", "openai:gpt-5.6-sol@responses"),
    ]


@pytest.mark.parametrize("name", ["azure:production", "openai:gpt-5.6-sol"])
async def test_server_that_requests_responses_api_receives_it_from_then_on(server, name):
    server.limits.deployments = {"production": "gpt-5.6-sol"}
    queue_replies(server, ScriptedReply(calls=[("get_rate", {})], reasoning="Hm."), "Seven.")
    async with Agent(name, tools=[get_rate]) as agent:
        assert (await agent.run("Rate?")).answer == "Seven."
    assert get_api_formats(server) == ["chat", "responses", "responses"]


async def test_openai_chat_never_changes_api(server):
    with pytest.raises(ProviderError, match="Function tools with reasoning_effort"):
        await collect_events("openai-chat:gpt-5.6-sol", make_request(tools=TOOLS))
    assert get_api_formats(server) == ["chat"]


async def test_commentary_is_replayed_and_is_not_part_of_the_answer(server):
    queue_replies(
        server, ScriptedReply('{"total": 3}', commentary="Adding the lines.", reasoning="")
    )
    async with Agent("openai-responses:gpt-5.6-sol", output_type=Total) as agent:
        events = [event async for event in agent.stream("Total?", run_id="first")]
        assert (await agent.resume("first")).output == Total(total=3)
        await agent.run("Again.", runs=["first"])
    assert join_deltas(events) == '{"total": 3}'
    assert join_deltas(events, "reasoning_delta") == "Adding the lines."
    messages = [item for item in server.requests[-1].json["input"] if "phase" in item]
    assert [(item["phase"], item["content"][0]["text"]) for item in messages] == [
        ("commentary", "Adding the lines."),
        ("final_answer", '{"total": 3}'),
    ]
    assert get_statuses(server) == [200, 200]


async def test_commentary_alone_is_the_answer(server):
    queue_replies(server, ScriptedReply(commentary="It is three."))
    assert (await collect_events("responses"))[-1].text == "It is three."


@pytest.mark.parametrize(
    ("field", "count", "is_enforced"),
    [
        ((int | None, ...), 16, True),
        ((int | None, ...), 17, False),
        ((int, 0), 24, True),
        ((int, 0), 25, False),
    ],
)
async def test_schema_over_claude_limits_is_in_the_first_prompt(server, field, count, is_enforced):
    row = create_model("Row", **{f"field_{index}": field for index in range(count)})
    schema = create_model("Table", rows=(list[row], ...)).model_json_schema()
    await collect_events("anthropic", make_request(output_schema=schema))
    (request,) = server.requests
    assert (bool(request.schema), "field_0" in request.text) == (is_enforced, not is_enforced)


@pytest.mark.parametrize("api_format", ["anthropic", "chat", "responses", "gemini"])
async def test_rejected_output_schema_moves_to_the_prompt_after_one_error(server, api_format):
    server.limits.rejects_output_schema = True
    server.replies = lambda _: '{"total": 3}'
    async with Agent(MODEL_BY_API_FORMAT[api_format], output_type=Total) as agent:
        assert [(await agent.run("Total?")).output.total for _ in range(2)] == [3, 3]
    assert get_statuses(server) == [400, 200, 200]
    assert '"total"' in server.requests[-1].text


NONSTANDARD_SCHEMAS = [
    {"properties": {"a": STRING}},
    {"type": ["object", "null"], "properties": None},
    {
        "type": "object",
        "properties": {"a": {"type": "array"}, "items": {"anyOf": [{"type": "array"}]}},
    },
    {"type": "object", "properties": {"a": {"type": "array", "items": [STRING, STRING]}}},
    {"anyOf": [{"properties": {"a": STRING}}, {"type": "null"}]},
    {"allOf": [{"$ref": "#/$defs/A"}], "$defs": {"A": {"oneOf": [{"$ref": "#/$defs/A"}, {}]}}},
    {"type": "object", "not": {"required": ["a"]}},
]


@for_each_api_format
async def test_nonstandard_tool_schemas_are_accepted_on_the_first_request(server, api_format):
    tools = tuple(
        ToolSpec(f"t{index}", "", schema) for index, schema in enumerate(NONSTANDARD_SCHEMAS)
    )
    await collect_events(api_format, make_request(tools=tools))
    assert [len(request.tools) for request in server.requests] == [len(tools)]


def test_root_alternatives_are_merged_without_losing_properties():
    by_id = {"properties": {"kind": {"const": "id"}, "id": STRING}, "required": ["kind", "id"]}
    by_url = {"properties": {"kind": {"const": "url"}, "url": STRING}, "required": ["kind", "url"]}
    schema = {"oneOf": [by_id, {"$ref": "#/$defs/Url"}], "$defs": {"Url": by_url}}
    assert normalize_tool_schema(schema) == {
        "type": "object",
        "properties": {
            "kind": {"anyOf": [{"const": "id"}, {"const": "url"}]},
            "id": STRING,
            "url": STRING,
        },
        "required": ["kind"],
        "description": "Provide (kind, id) or (kind, url).",
        "$defs": {"Url": by_url},
    }


def test_valid_tool_schema_is_unchanged():
    properties = {"required": STRING, "anyOf": {"default": {"type": "array"}, "anyOf": [STRING]}}
    schema = {"type": "object", "properties": properties, "required": ["anyOf"]}
    assert normalize_tool_schema(schema) == schema


@for_each_api_format
async def test_rejected_tools_are_withheld_and_reported_on_each_reply(server, api_format):
    server.limits.rejected_tools = {"second", "third"}
    async with resolve_provider(MODEL_BY_API_FORMAT[api_format], max_retries=0) as provider:
        for _ in range(2):
            notices = (await request_reply(provider, make_request(tools=TOOLS))).notices
            assert [notice.code for notice in notices] == [NoticeCode.TOOL_WITHHELD] * 2
            assert "'second'" in notices[0].message and "'third'" in notices[1].message
        assert (get_statuses(server), server.requests[-1].tools) == (
            [400, 400, 200, 200],
            ["first"],
        )
        # Another agent's tool with the same name is unaffected.
        server.limits.rejected_tools = ()
        request = make_request(tools=(ToolSpec("second", "Another tool.", {}),))
        assert (await request_reply(provider, request)).notices == ()
    assert server.requests[-1].tools == ["second"]


async def test_run_succeeds_with_a_notice_that_names_the_withheld_tool(server):
    server.limits.rejected_tools = {"get_rate"}
    async with Agent(MODEL_BY_API_FORMAT["anthropic"], tools=[get_rate]) as agent:
        result = await agent.run("Rate?")
    (notice,) = result.notices
    assert (result.status, notice.code) == ("success", "tool_withheld")
    assert "get_rate" in notice.message


async def test_correction_is_discarded_if_the_corrected_request_fails(server):
    queue_replies(
        server, ErrorReply(400, "tools.0.custom.input_schema: invalid"), ErrorReply(400, "No.")
    )
    async with resolve_provider(MODEL_BY_API_FORMAT["anthropic"]) as provider:
        with pytest.raises(ProviderError, match="No"):
            await request_reply(provider, make_request(tools=TOOLS))
        await request_reply(provider, make_request(tools=TOOLS))
    assert [len(request.tools) for request in server.requests] == [3, 2, 3]


LOWEST_EFFORTS = [
    ("openai:gpt-5.4", '"reasoning_effort":"none"'),
    ("openai:gpt-5-mini", '"reasoning_effort":"minimal"'),
    ("openai:o3", '"reasoning_effort":"low"'),
    ("openai:gpt-4.1", '"stream":true'),
    ("openai-responses:gpt-6-astra", '"reasoning":{"effort":"low"}'),
    ("openai-responses:gpt-5.5-pro", '"reasoning":{"effort":"medium"}'),
    ("groq:openai/gpt-oss-120b", '"reasoning_effort":"low"'),
    ("mistral:mistral-medium-latest", '"reasoning_effort":"none"'),
    ("openrouter:google/gemini-3.1-pro-preview", '"reasoning":{"effort":"low"}'),
    ("openrouter:anthropic/claude-sonnet-4.6", '"reasoning":{"enabled":false}'),
    ("anthropic:gpt-4.1", '"thinking":{"type":"disabled"}'),
    ("anthropic:claude-sonnet-5", '"thinking":{"type":"disabled"}'),
    ("anthropic:claude-sonnet-5-5", '"thinking":{"type":"between_tools"}'),
    ("anthropic:claude-fable-5-2", '"output_config":{"effort":"low"}'),
    ("gemini:gemini-2.5-flash", '"thinkingConfig":{"thinkingBudget":0}'),
    ("gemini:gemini-2.5-pro", '"thinkingConfig":{"thinkingBudget":128}'),
    ("gemini:gemini-3.5-flash", '"thinkingConfig":{"thinkingLevel":"MINIMAL"}'),
    ("gemini:gemini-3.8-flash", '"thinkingConfig":{"thinkingLevel":"LOW"}'),
    ("bedrock:openai.gpt-oss-120b-1:0", '"reasoning_effort":"low"'),
]


@pytest.mark.parametrize(("model", "expected_field"), LOWEST_EFFORTS)
async def test_disabled_and_minimal_reasoning_select_the_lowest_effort(
    server, model, expected_field
):
    await collect_events(model, thinking=False)
    await collect_events(model, make_request(minimal_reasoning=True), thinking=True, effort="high")
    disabled, minimal = server.requests
    assert disabled.body == minimal.body and expected_field in minimal.body.decode()


async def test_thinking_on_mistral_selects_its_only_level(server):
    await collect_events("mistral:mistral-medium-latest", thinking=True)
    assert [request.json["reasoning_effort"] for request in server.requests] == ["high"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [("gpt-6-astra", ["none", "low", "low"]), ("gpt-4.1", ["none", "low", None, None])],
)
async def test_unrecognized_model_receives_the_nearest_accepted_effort(server, model, expected):
    server.limits.deployments = {"production": model}
    async with resolve_provider("azure:production", thinking=False) as provider:
        for _ in range(2):
            await request_reply(provider, make_request())
    assert [request.json.get("reasoning_effort") for request in server.requests] == expected


async def test_rejected_explicit_effort_raises(server):
    with pytest.raises(ProviderError, match="does not support 'none'"):
        await collect_events("openai-responses:gpt-6-astra", effort="none")
    assert len(server.requests) == 1
