import pytest

from foveate import Agent, Budget, MockLLM, ModelPricing, PriceTable, ToolCall, Usage, tool
from foveate.core.usage import UsageRecord
from foveate.llm import AnthropicProvider, GeminiProvider, OpenAIProvider
from foveate.observe.cost import calculate_cost
from foveate.testing import Reply
from tests.support.fake_server import FakeServer

DOLLAR_PER_1000_TOKENS = PriceTable({"*": ModelPricing(1000, 1000)})


def make_reply(part, tokens=100, cost=None):
    stop = "tool_use" if isinstance(part, ToolCall) else "end_turn"
    return Reply((part,), stop, Usage(tokens - 10, 10), cost)


def do_work() -> str:
    return "worked"


def make_looping_model(**options):
    return MockLLM(lambda request: make_reply(ToolCall("do_work")), **options)


async def test_vendor_cost_overrides_the_price_table_even_when_zero():
    model = MockLLM(
        [
            make_reply(ToolCall("do_work"), cost=0.0),
            make_reply(ToolCall("do_work"), cost=2),
            make_reply("ok"),
        ]
    )
    result = await Agent(model, tools=[do_work], prices=DOLLAR_PER_1000_TOKENS).run("Go.")
    assert result.cost_usd == pytest.approx(2.1) and result.usage.total_tokens == 300


@pytest.mark.parametrize(
    ("provider", "model", "rates"),
    [
        (AnthropicProvider, "claude-sonnet-4-6", (3, 15)),
        (OpenAIProvider, "gpt-4o", (2.5, 10)),
        (GeminiProvider, "gemini-2.5-flash", (0.3, 2.5)),
    ],
)
async def test_price_table_overrides_the_published_price(provider, model, rates):
    with FakeServer() as vendor:
        for table, (input_price, output_price) in [("other-*", rates), (model, (7, 9))]:
            prices = PriceTable({table: ModelPricing(7, 9)})
            llm = provider(model, api_key="k", base_url=vendor.url)
            async with Agent(llm, prices=prices) as agent:
                result = await agent.run("Hello")
            expected_cost = (
                result.usage.input_tokens * input_price + result.usage.output_tokens * output_price
            ) / 1e6
            assert result.cost_usd == pytest.approx(expected_cost) and expected_cost > 0


def test_cached_tokens_use_cache_prices():
    usage = Usage(1000, 0, cache_read_input_tokens=2000, cache_creation_input_tokens=4000)
    published = calculate_cost(UsageRecord("anthropic", "claude-sonnet-4-6", 1.78e9, usage))
    assert published == pytest.approx(ModelPricing(3, 15, 0.3, 3.75).calculate_cost(usage))
    assert ModelPricing(1000, 0).calculate_cost(usage) == 7


def test_price_table_prefers_an_exact_name_then_the_longest_glob():
    names = ["gpt-*", "gpt-4o*", "gpt-4o", "gpt-4[o]-mini*"]
    table = PriceTable({name: ModelPricing(rate, 0) for rate, name in enumerate(names)})
    models = ["gpt-5", "gpt-4o-audio", "gpt-4o", "gpt-4o-mini", "claude"]
    assert [table.calculate_cost(model, Usage(10**6)) for model in models] == [0, 1, 2, 3, None]


@pytest.mark.parametrize(
    ("vendor", "model"), [("ollama", "llama3"), ("openai", "unlisted"), ("google", "gemma-3")]
)
def test_unknown_price_is_none(vendor, model):
    assert calculate_cost(UsageRecord(vendor, model, 1.78e9, Usage(1000, 1000))) is None


async def test_unknown_usage_makes_the_total_none_and_adds_a_budget_notice():
    model = MockLLM([Reply((ToolCall("do_work"),)), make_reply("ok", cost=1)])
    prices = DOLLAR_PER_1000_TOKENS
    agent = Agent(model, tools=[do_work], prices=prices, budget=Budget(max_cost_usd=5))
    result = await agent.run("Go.")
    assert result.cost_usd is None and [n.code for n in result.notices] == ["budget_unpriced"]


@pytest.mark.parametrize("budget", [Budget(max_tokens=350), Budget(max_cost_usd=0.35)])
async def test_exceeded_budget_ends_the_run_and_the_conversation_continues(budget):
    model = MockLLM([make_reply(ToolCall("do_work"))] * 3 + ["ok"])
    agent = Agent(model, tools=[do_work], budget=budget, prices=DOLLAR_PER_1000_TOKENS)
    result = await agent.run("Go.")
    assert (result.status, model.calls_made) == ("budget_exceeded", 3)
    assert [m.success for m in result.messages if m.role == "tool"] == [True, True, True]
    assert [notice.message[:3] for notice in result.notices] == ["50%", "75%"]
    assert (await agent.run("Sum up.", runs=[result.run_id])).answer == "ok"


async def test_final_answer_that_exceeds_the_budget_is_returned():
    result = await Agent(MockLLM([make_reply("ok")]), budget=Budget(max_tokens=50)).run("Go.")
    assert (result.status, result.answer) == ("success", "ok")


async def test_budget_includes_usage_before_a_pause(tmp_path):
    model, tools = make_looping_model(), [tool(approval=True)(do_work)]
    settings = {"budget": Budget(max_tokens=200), "database_url": f"sqlite:///{tmp_path}/a.db"}
    async with Agent(model, tools=tools, **settings) as agent:
        paused = await agent.run("Go.")
    async with Agent(model, tools=tools, **settings) as agent:
        result = await agent.submit_approval(paused.run_id, True)
    assert (result.status, result.usage.total_tokens) == ("budget_exceeded", 200)


def make_parent_agent(child, **settings):
    model = MockLLM([make_reply(ToolCall(child.name, {"task": "Work."})), make_reply("ok")])
    return Agent(model, tools=[child.as_tool()], **settings)


@pytest.mark.parametrize("budget", [Budget(max_tokens=450), Budget(max_cost_usd=0.45)])
async def test_budget_limits_and_includes_nested_sub_agents(budget):
    middle = make_parent_agent(
        Agent(model := make_looping_model(), name="low", tools=[do_work]), name="middle"
    )
    result = await make_parent_agent(middle, budget=budget, prices=DOLLAR_PER_1000_TOKENS).run(
        "Go."
    )
    assert (result.status, model.calls_made) == ("budget_exceeded", 2)
    assert result.usage.total_tokens == 400 and result.cost_usd == pytest.approx(0.4)


async def test_sub_agent_budget_ends_only_the_sub_agent():
    child = Agent(
        make_looping_model(), name="child", tools=[do_work], budget=Budget(max_tokens=200)
    )
    result = await make_parent_agent(child).run("Go.")
    assert (result.answer, result.usage.total_tokens) == ("ok", 400)
    assert "budget_exceeded" in result.messages[2].text


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 0}, {"max_cost_usd": -1}])
def test_budget_requires_a_positive_limit(limits):
    with pytest.raises(ValueError, match="greater than 0"):
        Budget(**limits)
