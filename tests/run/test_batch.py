import asyncio
from contextlib import aclosing

import pytest

from foveate import (
    Agent,
    Budget,
    InvalidMediaError,
    MockLLM,
    ModelPricing,
    OutputError,
    PriceTable,
    ProviderError,
    ToolCall,
    UnpricedModelError,
    Usage,
    tool,
)
from foveate.testing import Reply

INPUTS = {f"key{index}": f"question {index}" for index in range(6)}


def echo_question(request):
    return Reply((request.turns[0].text,), "end_turn", Usage(10, 90))


def count_items() -> int:
    return 3


async def collect_items(agent, inputs=INPUTS, batch_id="batch", **options):
    return {item.key: item async for item in agent.run_batch(inputs, batch_id=batch_id, **options)}


async def test_repeated_batch_sends_only_new_and_changed_inputs():
    agent = Agent(model := MockLLM(echo_question))
    first = await collect_items(agent)
    assert {key: item.output for key, item in first.items()} == INPUTS
    second = await collect_items(agent, INPUTS | {"key0": "changed", "new": "added"})
    assert {key for key, item in second.items() if not item.reused} == {"key0", "new"}
    assert (second["key0"].output, second["key1"].output) == ("changed", "question 1")
    assert model.calls_made == 8
    await collect_items(agent, batch_id="other")
    await collect_items(agent, tenant_id="acme")
    assert model.calls_made == 20
    assert await agent.store.count_runs(metadata={"batch_id": "batch", "batch_key": "key1"}) == 1


async def test_items_are_yielded_in_order_of_completion():
    second_was_yielded = asyncio.Event()

    async def delay_first(request):
        if request.turns[0].text == "first":
            await second_was_yielded.wait()
        return "ok"

    async def generate_inputs():
        yield "first", "first"
        yield "second", "second"

    keys = []
    async for item in Agent(MockLLM(delay_first)).run_batch(generate_inputs(), batch_id="batch"):
        keys.append(item.key)
        second_was_yielded.set()
    assert keys == ["second", "first"]


async def test_inputs_are_read_lazily():
    read_keys = []
    inputs = ((read_keys.append(key) or key, text) for key, text in INPUTS.items())
    items = Agent(MockLLM(echo_question)).run_batch(inputs, batch_id="batch", concurrency=2)
    async with aclosing(items):
        await anext(items)
        await asyncio.sleep(0.02)
        assert len(read_keys) == 3


async def test_unusable_input_fails_only_its_item(tmp_path):
    (tmp_path / "valid.txt").write_text("text")
    (tmp_path / "corrupt.png").write_bytes(b"\x89PNG\r\n\x1a\n corrupt")
    inputs = {name: [tmp_path / name, "?"] for name in ("corrupt.png", "missing.png", "valid.txt")}
    items = await collect_items(Agent(MockLLM(["ok"])), inputs | {"function": lambda: 1 / 0})
    assert {key: type(item.error) for key, item in items.items()} == {
        "corrupt.png": InvalidMediaError,
        "missing.png": InvalidMediaError,
        "valid.txt": type(None),
        "function": ZeroDivisionError,
    }


async def test_iterator_error_is_raised_after_the_started_items():
    def generate_inputs():
        yield "first", "question"
        raise OSError("listing failed")

    items = Agent(MockLLM(["ok"])).run_batch(generate_inputs(), batch_id="batch")
    assert (await anext(items)).output == "ok"
    with pytest.raises(OSError, match="listing failed"):
        await anext(items)


async def test_max_iterations_is_an_error():
    agent = Agent(MockLLM([ToolCall("count_items")]), tools=[count_items], max_iterations=1)
    for _ in range(2):
        item = (await collect_items(agent, {"key": "?"}))["key"]
        assert (item.status, item.output) == ("max_iterations", None)
        assert "max_iterations=1" in str(item.error)


async def test_billed_failure_is_repeated_only_on_request():
    agent = Agent(MockLLM(["invalid"] * 3 + ['{"value": 7}']), output_type=int)
    for expected_reused in (False, True):
        item = (await collect_items(agent, {"key": "?"}))["key"]
        assert (type(item.error), item.reused) == (OutputError, expected_reused)
    item = (await collect_items(agent, {"key": "?"}, retry_failed=True))["key"]
    assert (item.output, len(item.usage_records)) == (7, 4)
    assert (await collect_items(agent, {"key": "?"}, retry_failed=True))["key"].reused


@pytest.mark.parametrize("status_code", [401, 503])
async def test_provider_error_is_retried_from_the_last_step(status_code):
    error = ProviderError("Failed.", status_code=status_code)
    agent = Agent(model := MockLLM([ToolCall("count_items"), error, "ok"]), tools=[count_items])
    assert (await collect_items(agent, {"key": "?"}))["key"].error.status_code == status_code
    assert (await collect_items(agent, {"key": "?"}))["key"].output == "ok"
    assert model.requests[-1].turns[-1].text == "3"


async def test_cancelled_batch_continues_after_its_last_step():
    second_request_started = asyncio.Event()

    async def stall_request(request):
        second_request_started.set()
        await asyncio.Event().wait()

    agent = Agent(
        model := MockLLM([ToolCall("count_items"), stall_request, "ok"]), tools=[count_items]
    )
    task = asyncio.create_task(collect_items(agent, {"key": "?"}))
    await second_request_started.wait()
    task.cancel()
    await asyncio.wait([task])
    (run,) = await agent.store.list_runs(abandoned=True)
    item = (await collect_items(agent, {"key": "?"}))["key"]
    assert (item.output, item.result.run_id, model.calls_made) == ("ok", run.run_id, 3)


async def test_concurrent_calls_execute_each_item_once(monkeypatch):
    monkeypatch.setattr("foveate.run.batch._LEASE_POLL_SECONDS", 0.01)
    agent = Agent(model := MockLLM(echo_question))
    for items in await asyncio.gather(collect_items(agent), collect_items(agent)):
        assert {key: item.output for key, item in items.items()} == INPUTS
    assert model.calls_made == len(INPUTS)


async def test_paused_item_is_finished_by_a_submission():
    guarded_tool = tool(approval=True)(count_items)
    agent = Agent(MockLLM([ToolCall("count_items"), "ok"]), tools=[guarded_tool])
    item = (await collect_items(agent, {"key": "?"}))["key"]
    assert "waiting_approval" in str(item.error)
    await agent.submit_approval(item.result.run_id, True)
    assert (await collect_items(agent, {"key": "?"}))["key"].output == "ok"


@pytest.mark.parametrize("field", ["max_tokens", "max_cost_usd"])
async def test_budget_covers_all_items_and_earlier_calls(field):
    prices = PriceTable({"mock": ModelPricing(1e6, 1e6)})
    agent = Agent(model := MockLLM(echo_question), prices=prices)
    for limit, expected_count in ((300, 3), (300, 3), (500, 5), (1000, 6)):
        items = await collect_items(agent, budget=Budget(**{field: limit}), concurrency=1)
        expected = ["success"] * expected_count + ["budget_exceeded"] * (6 - expected_count)
        assert [item.status for item in items.values()] == expected
        assert model.calls_made == expected_count


async def test_budget_counts_requests_in_progress():
    agent = Agent(model := MockLLM(lambda request: asyncio.sleep(0.01, "ok")))
    inputs = dict.fromkeys(INPUTS, "word " * 800)
    items = await collect_items(agent, inputs, budget=Budget(max_tokens=2900))
    assert 0 < sum(item.usage.total_tokens for item in items.values()) <= 3100
    items = await collect_items(agent, inputs)
    assert [item.error for item in items.values()] == [None] * 6
    assert model.calls_made == await agent.store.count_runs() == 6


async def test_budget_stops_a_subagent_and_a_larger_one_continues():
    child_model = MockLLM([Reply((ToolCall("count_items"),), "tool_use", Usage(10, 9000)), "3"])
    child = Agent(child_model, name="child", tools=[count_items])
    parent_model = MockLLM([ToolCall("child", {"task": "Count."}), "ok"])
    agent = Agent(parent_model, tools=[child.as_tool()])
    item = (await collect_items(agent, {"key": "?"}, budget=Budget(max_tokens=5000)))["key"]
    assert (item.status, child_model.calls_made) == ("budget_exceeded", 1)
    item = (await collect_items(agent, {"key": "?"}, budget=Budget(max_tokens=12000)))["key"]
    assert item.output == "ok"
    assert "ended as budget_exceeded" in parent_model.requests[-1].turns[-1].text


async def test_warning_budget_records_one_notice():
    budget = Budget(max_tokens=100, warn_at=(), on_exceed="warn")
    items = await collect_items(Agent(MockLLM(echo_question)), budget=budget, concurrency=1)
    assert [len(item.result.notices) for item in items.values()] == [0, 1, 0, 0, 0, 0]


async def test_invalid_arguments_fail_the_batch():
    agent = Agent(MockLLM([]))
    with pytest.raises(UnpricedModelError):
        await collect_items(agent, budget=Budget(max_cost_usd=1))
    with pytest.raises(TypeError, match="key, input"):
        await collect_items(agent, ["ab"])
    for options in ({"concurrency": 0}, {"batch_id": ""}, {"tenant_id": ""}):
        with pytest.raises(ValueError, match=next(iter(options))):
            await collect_items(agent, **options)
