"""`query_table` and table previews, through an agent."""

import pytest

from foveate import PII, Agent, MockLLM, ToolCall, attach, query_table
from foveate.media import inspect_attachment
from tests.attachments.large_samples import count_input_tokens, make_ledger
from tests.guardrails.helpers import dump_requests

CUSTOMERS = (
    b"name,email,phone,amount\nJane,jane@example.com,4155552671,10\n"
    b"Bob,bob@example.org,2125550199,5\nJane,jane@example.com,4155552671,7\n"
)


async def run_query(data, sql, question="Compute it.", name="a.csv", **options):
    file = attach(data, name=name)
    arguments = {"id": inspect_attachment(file).id, "sql": sql}
    model = MockLLM([ToolCall("query_table", arguments), "Done."])
    async with Agent(model, tools=[query_table], **options) as agent:
        result = await agent.run([question, file])
    return result, model


async def test_grouped_sum_over_50000_rows_is_exact_in_under_8000_tokens():
    data, totals = make_ledger(50_000)
    result, model = await run_query(data, "SELECT region, sum(amount) FROM data GROUP BY 1")
    assert 'Table "data", 50,000 rows' in model.requests[0].turns[0].text
    rows = [f"| {region} | {cents // 100}.{cents % 100:02} |" for region, cents in totals.items()]
    assert all(row in model.requests[1].turns[-1].text for row in rows)
    assert rows[0] not in repr(result.messages) and count_input_tokens(model) < 8000


async def test_error_fails_the_call_and_its_values_are_not_journalled():
    result, model = await run_query(CUSTOMERS, "SELECT name::INT FROM data")
    assert "Could not convert string 'Jane'" in model.requests[1].turns[-1].text
    assert not result.messages[2].success and "Jane" not in repr(result.messages)


async def test_file_that_is_not_a_table_fails_the_call():
    result, _ = await run_query(b"Some prose.", "SELECT 1", name="a.txt")
    assert not result.messages[2].success and "not CSV" in result.messages[2].text


@pytest.mark.parametrize(
    ("expression", "forbidden"),
    [
        ("reverse(email)", "elpmaxe"),
        ("replace(email, '@', ' at ')", "example"),
        ("hex(email)", "6A616E65"),
        ("phone AS x", "4155552671"),
        ("left(phone::VARCHAR, 6) AS x", "415555"),
        ("email::INT", "jane@"),
    ],
)
async def test_sql_cannot_transform_a_value_past_a_guardrail(expression, forbidden):
    _, model = await run_query(CUSTOMERS, f"SELECT {expression} FROM data", guardrails=[PII()])
    assert "query result" in dump_requests(model) and forbidden not in dump_requests(model)


async def test_masked_values_can_be_filtered_and_grouped():
    sql = "SELECT email, sum(amount) FROM data WHERE email = '<<EMAIL_ADDRESS_1>>' GROUP BY 1"
    _, model = await run_query(CUSTOMERS, sql, "Total for jane@example.com?", guardrails=[PII()])
    assert "| <<EMAIL_ADDRESS_1>> | 17 |" in model.requests[1].turns[-1].text
