"""Budgets are checked before a request, and describers are counted and cached correctly."""

from functools import partial

import pytest

from foveate import (
    Agent,
    Budget,
    Compaction,
    MediaPolicy,
    MockLLM,
    ModelPricing,
    PriceTable,
    ProviderDescriber,
    UnpricedModelError,
    Usage,
)
from foveate.llm import FallbackProvider, Reply
from tests.support.fixtures import get_text, make_image

PRICES = PriceTable({"mock": ModelPricing(3, 15), "captioner": ModelPricing(1000, 0)})


@pytest.mark.parametrize("budget", [Budget(max_cost_usd=0.25), Budget(max_tokens=50_000)])
async def test_request_whose_input_would_exceed_the_budget_is_not_sent(budget):
    model = MockLLM(["Done."])
    agent = Agent(model, budget=budget, prices=PRICES)
    result = await agent.run("word " * 200_000)
    assert (result.status, model.calls_made) == ("budget_exceeded", 0)
    assert "was not sent" in result.error
    assert (await agent.run("word " * 2000)).status == "success"


@pytest.mark.parametrize("role", ["main", "fallback", "summary"])
async def test_cost_budget_with_an_unpriced_model_raises_before_any_request(role):
    priced, unpriced = MockLLM([]), MockLLM([], model="unlisted")
    provider = {"main": unpriced, "fallback": FallbackProvider([priced, unpriced])}.get(
        role, priced
    )
    compaction = Compaction(provider=unpriced if role == "summary" else None)
    agent = Agent(provider, budget=Budget(max_cost_usd=1), prices=PRICES, compaction=compaction)
    with pytest.raises(UnpricedModelError, match="unlisted"):
        await agent.run("Go.")
    assert await agent.store.list_runs() == []


@pytest.mark.parametrize(("max_cost_usd", "status"), [(5, "success"), (1, "budget_exceeded")])
async def test_describer_requests_count_in_cost_and_budget(max_cost_usd, status):
    captioner = MockLLM([Reply(("A heron.",), usage=Usage(2000))], model="captioner")
    agent = Agent(
        MockLLM([Reply(("Done.",), usage=Usage())], image_support="no"),
        media=MediaPolicy(on_unsupported=ProviderDescriber(captioner)),
        budget=Budget(max_cost_usd=max_cost_usd),
        prices=PRICES,
    )
    result = await agent.run(make_image())
    assert (result.status, result.cost_usd, result.usage.input_tokens) == (status, 2, 2000)


async def test_describers_share_text_only_under_an_explicit_id(tmp_path):
    async def describe_with(caption, describer_id=None):
        describer = partial(lambda caption, request: caption, caption)
        if describer_id:
            describer.describer_id = describer_id
        model, policy = (
            MockLLM(["Done."], image_support="no"),
            MediaPolicy(on_unsupported=describer),
        )
        async with Agent(model, media=policy, database_url=f"sqlite:///{tmp_path}/a.db") as agent:
            await agent.run(make_image())
        return get_text(model.requests[0]).splitlines()[1]

    assert [await describe_with("English"), await describe_with("French")] == ["English", "French"]
    assert [await describe_with("One", "v1"), await describe_with("Two", "v1")] == ["One", "One"]


async def test_aclose_closes_the_summary_and_describer_providers():
    closed = []

    class ClosableModel(MockLLM):
        async def aclose(self):
            closed.append(self.model)

    await Agent(
        FallbackProvider([ClosableModel([], model="main")]),
        compaction=Compaction(provider=ClosableModel([], model="summary")),
        media=MediaPolicy(on_unsupported=ProviderDescriber(ClosableModel([], model="describer"))),
    ).aclose()
    assert closed == ["main", "summary", "describer"]


@pytest.mark.parametrize(
    ("construct", "expected_message"),
    [
        (lambda: Agent(None), "provider must be"),
        (lambda: Agent(MockLLM), "got the class MockLLM"),
        (lambda: Agent(MockLLM([]), prompt=["Be brief."]), "prompt must be a string"),
        (lambda: Agent(MockLLM([]), budget=5), "budget must be a Budget"),
        (lambda: MediaPolicy(capability_overrides={"m": {"max_image": 5}}), "field 'max_image'"),
        (lambda: MediaPolicy(capability_overrides={"m": {"pdf": "no"}}), "cannot set pdf"),
        (lambda: MediaPolicy(capability_overrides={"m": {"vision": True}}), "cannot set vision"),
    ],
)
def test_invalid_setting_is_reported_at_construction(construct, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        construct()
