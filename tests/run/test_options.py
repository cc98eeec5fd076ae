"""`Agent.with_options`, and the `deps` and `metadata` that tools receive."""

import asyncio
from dataclasses import dataclass

import pytest

from foveate import Agent, MockLLM, ToolCall, ToolCallContext


@dataclass
class Account:
    api_key: str


def read_account(context: ToolCallContext[Account]) -> str:
    """Read the account."""
    return f"{len(context.deps.api_key)} {context.metadata}"


def call_then_echo(name, **params):
    def create_reply(request):
        last = request.turns[-1]
        return last.text if last.role == "tool" else ToolCall(name, params)

    return MockLLM(create_reply)


async def test_copy_has_its_own_options_and_shares_the_store():
    agent, other = Agent(MockLLM(["plain"]), prompt="A"), MockLLM(['{"api_key": "k"}'])
    copy = agent.with_options(provider=other, prompt="B").with_options(output_type=Account)
    assert (await copy.run("Hi")).output == Account("k")
    assert (await agent.run("Hi")).output is None
    assert (agent.provider.requests[0].system, other.requests[0].system) == ("A", "B")
    assert await agent.store.count_runs() == 2


def test_copies_share_the_provider_of_a_model_name(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    agent = Agent(MockLLM([]))
    first, second = (agent.with_options(provider="openai:gpt-5") for _ in range(2))
    assert first.provider is second.provider


@pytest.mark.parametrize("options", [{"database_url": "x"}, {"prompt": 1}, {"budget": 5}])
def test_invalid_option_raises(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        Agent(MockLLM([])).with_options(**options)


async def test_concurrent_copies_pass_their_own_deps_which_are_not_stored():
    seen = []
    agent = Agent(
        call_then_echo("read_account"),
        tools=[read_account],
        before_tool=lambda context: seen.append(context.deps.api_key),
        tool_result_transform=lambda context: f"{context.result} {context.deps.api_key[0]}",
    )
    keys = ["secret", "other-secret"]
    results = await asyncio.gather(
        *(agent.with_options(deps=Account(key)).run("Go", metadata={"n": 1}) for key in keys)
    )
    assert [result.answer for result in results] == ["6 {'n': 1} s", "12 {'n': 1} o"]
    assert sorted(seen) == sorted(keys)
    assert agent.provider.requests[0].tools[0].parameters["properties"] == {}
    assert "secret" not in repr(await agent.store.read_events(results[0].run_id))


async def test_subagent_inherits_deps_and_metadata():
    child = Agent(call_then_echo("read_account"), name="child", tools=[read_account])
    parent = Agent(call_then_echo("child", task="Read"), tools=[child.as_tool()])
    result = await parent.with_options(deps=Account("abc")).run("Go", metadata={"n": 1})
    assert result.answer == "3 {'n': 1}"


async def test_closing_a_copy_does_not_suspend_other_runs():
    started, release = asyncio.Event(), asyncio.Event()

    async def wait_for_release() -> str:
        """Wait."""
        started.set()
        await release.wait()
        return "released"

    agent = Agent(call_then_echo("wait_for_release"), tools=[wait_for_release])
    task = asyncio.create_task(agent.run("Go"))
    await started.wait()
    await agent.with_options(prompt="B").aclose()
    release.set()
    assert (await task).answer == "released"
