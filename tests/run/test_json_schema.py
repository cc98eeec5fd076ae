import json

import pytest
from jsonschema import Draft202012Validator

from foveate import Agent, MockLLM
from foveate.llm.codecs.openai import build_output_format

TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
SCHEMAS_AND_ANSWERS = [
    (TOTAL, {"total": 1.5}),
    ({"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": TOTAL}}, {"value": []}),
    ({"type": "array", "items": {"$ref": "#"}}, {"value": [[], [[]]]}),
    ({"enum": ["invoice", "receipt"]}, {"value": "receipt"}),
    ({"properties": {"a": TOTAL | {"type": ["object", "null"]}}, "required": ["a"]}, {"a": None}),
    (
        {
            "$schema": DRAFT_7,
            "properties": {"a": {"$ref": "#/definitions/a"}},
            "definitions": {"a": TOTAL},
        },
        {"a": {"total": 2}},
    ),
]


@pytest.mark.parametrize(
    "model", ["anthropic:claude-sonnet-4-6", "openai:gpt-4o", "gemini:gemini-3.5-flash"]
)
async def test_vendors_accept_json_schemas(vendor, model):
    server = vendor()
    for schema, answer in SCHEMAS_AND_ANSWERS:
        server.replies = lambda request, answer=answer: json.dumps(answer)
        async with Agent(model, output_type=schema) as agent:
            Draft202012Validator(agent.output.schema).validate(answer)
            assert (await agent.run("?")).output == answer.get("value", answer)
    assert len(server.requests) == len(SCHEMAS_AND_ANSWERS)


@pytest.mark.parametrize(
    ("invalid_answer", "expected_problem"),
    [('{"total": "1"}', "$.total: '1' is not of type"), ('{"total": NaN}', "malformed")],
)
async def test_invalid_answer_is_corrected(invalid_answer, expected_problem):
    model = MockLLM([invalid_answer, '{"total": 1}'])
    assert (await Agent(model, output_type=TOTAL).run("?")).output == {"total": 1}
    assert expected_problem in model.requests[1].turns[-1].text


@pytest.mark.parametrize(
    "schema",
    [{"type": "text"}, {"$ref": "#/$defs/missing"}, {"items": {"$ref": "other.json"}}],
)
def test_invalid_schema_is_rejected_before_any_request(schema):
    with pytest.raises(ValueError, match="The JSON Schema"):
        Agent(MockLLM([]), output_type=schema)


def test_optional_scalar_is_not_made_required():
    assert build_output_format(TOTAL)["strict"]
    assert not build_output_format(TOTAL | {"required": []})["strict"]
