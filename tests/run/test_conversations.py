"""Named conversations, the storage of run chains, and the state that is cached between turns."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

from foveate import (
    PII,
    Agent,
    Compaction,
    ContextBlock,
    ConversationNotFoundError,
    MediaPolicy,
    MockLLM,
    ModelPricing,
    PriceTable,
    ProviderError,
    RunBusyError,
    RunConflictError,
    RunNotFoundError,
    RunStateError,
    RunStore,
    ToolCall,
    tool,
)
from foveate.request.history import History
from foveate.store import journal
from tests.support import services
from tests.support.fixtures import get_media, get_text, make_image


@pytest.fixture(params=services.make_backend_params(["sqlite", "postgres"]))
async def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/runs.db"
    store = RunStore(url := services.get_shared_server(services.postgres).create_database())
    await store.migrate()
    await store.aclose()
    return url


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


def create_reply(request):
    text = request.turns[-1].text
    return ToolCall("pay", {}) if text.endswith("pay") else f"re {text[-8:]}"


@pytest.fixture
async def agent(database_url):
    async with Agent(MockLLM(create_reply), tools=[pay], database_url=database_url) as agent:
        yield agent


async def send_all(agent, texts, **options):
    return [await agent.run(text, conversation_id="c", **options) for text in texts]


def get_user_texts(agent):
    return "".join(turn.text for turn in agent.provider.requests[-1].turns if turn.role == "user")


async def test_turns_are_appended_listed_and_totalled(agent):
    priced = agent.with_options(prices=PriceTable({"*": ModelPricing(1, 2)}))
    results = await send_all(priced, "abc", tenant_id="t", metadata={"user": 1})
    await agent.run("x", conversation_id="d", tenant_id="t")
    store = agent.store
    conversation = await store.get_conversation("c", tenant_id="t")
    assert [m.text for m in conversation.messages] == ["a", "re a", "b", "re b", "c", "re c"]
    assert [turn.run_id for turn in conversation.turns] == results[-1].runs
    assert conversation.usage.input_tokens == sum(r.usage.input_tokens for r in results) > 0
    assert conversation.cost_usd == pytest.approx(sum(r.cost_usd for r in results))
    assert [c.conversation_id for c in await store.list_conversations(tenant_id="t")] == ["d", "c"]
    [match] = await store.list_conversations(tenant_id="t", metadata={"user": 1})
    assert (match.conversation_id, match.last_run_id) == ("c", results[-1].run_id)
    assert await store.list_conversations() == []
    for method in (store.get_conversation, store.delete_conversation):
        with pytest.raises(ConversationNotFoundError):
            await method("c", tenant_id="other")


async def test_replaced_branch_stays_readable_until_the_conversation_is_deleted(agent):
    _, second, third = await send_all(agent, "abc")
    await agent.run("B", conversation_id="c", replaces_run_id=second.run_id)
    [last] = await send_all(agent, "d")
    assert get_user_texts(agent) == "aBd"
    retried = await agent.retry(last.run_id)
    current = await agent.store.get_conversation("c")
    assert [turn.run_id for turn in current.turns] == [*last.runs[:2], retried.run_id]
    old = await agent.store.get_conversation("c", last_run_id=third.run_id)
    assert [m.text for m in old.messages[::2]] == list("abc") and len(old.usage_records) == 6
    with pytest.raises(RunNotFoundError, match="has no run"):
        await agent.run("x", conversation_id="other", replaces_run_id=second.run_id)
    await agent.store.delete_conversation("c")
    assert await agent.store.count_runs() == 0
    await send_all(agent, "e")
    assert get_user_texts(agent) == "e"


@pytest.mark.parametrize("earlier", ["", "ab"])
async def test_one_of_two_concurrent_turns_is_busy(agent, earlier):
    await send_all(agent, earlier)

    async def wait_for_other_turn(messages):
        """Otherwise this turn could end while the other still waits for a connection."""
        await asyncio.wait(turns, return_when=asyncio.FIRST_COMPLETED, timeout=60)

    waiting_agent = agent.with_options(before_model=wait_for_other_turn)
    turns = [asyncio.create_task(waiting_agent.run(text, conversation_id="c")) for text in "xy"]
    results = await asyncio.gather(*turns, return_exceptions=True)
    assert sum(isinstance(result, RunBusyError) for result in results) == 1
    assert await agent.store.count_runs() == len(earlier) + 1


async def test_unfinished_turn_must_be_answered_or_cancelled(agent):
    *_, paused = await send_all(agent, ["a", "b", "pay"])
    with pytest.raises(RunStateError, match="Answer or cancel"):
        await send_all(agent, "c")
    assert (await agent.submit_approval(paused.run_id, True)).answer == "re paid"
    queued = await agent.create_run("c", conversation_id="c")
    with pytest.raises(RunBusyError, match="resume it"):
        await send_all(agent, "d")
    await agent.resume(queued)
    await send_all(agent, "d")
    assert get_user_texts(agent) == "abpaycd"


async def test_repeated_run_id_does_not_append_a_turn(agent):
    await send_all(agent, "aa", run_id="r")
    assert len((await agent.store.get_conversation("c")).turns) == 1
    with pytest.raises(RunConflictError):
        await agent.run("a", conversation_id="other", run_id="r")


async def test_runs_begin_a_conversation(agent):
    first = await agent.run("a")
    await send_all(agent, "b", runs=first.runs)
    await send_all(agent, "c")
    assert get_user_texts(agent) == "abc"
    with pytest.raises(RunConflictError, match="Omit runs"):
        await send_all(agent, "d", runs=first.runs)


@pytest.mark.parametrize("deleted", [[0], [2], [4], [1, 2, 3], [3, 2, 1], [4, 3]])
async def test_cached_state_notices_deletion_by_another_store(agent, database_url, deleted):
    results = await send_all(agent, "abcde")
    async with RunStore(database_url) as other:
        for index in deleted:
            await other.delete_run(results[index].run_id)
    if 4 not in deleted:
        assert (await agent.get_result(results[4].run_id)).runs == results[4].runs
    await send_all(agent, "fg")
    assert get_user_texts(agent) == "".join(t for i, t in enumerate("abcdefg") if i not in deleted)


async def test_cached_state_notices_a_purge_and_a_turn_by_another_agent(agent, database_url):
    first, *_ = await send_all(agent, [["a", make_image(1)], "b", "c"])
    async with Agent(MockLLM(create_reply), database_url=database_url) as other:
        await send_all(other, "d")
        await send_all(agent, "e")
        assert get_user_texts(agent).endswith("bcde") and get_media(agent.provider.requests[-1])
        await other.blobs.purge(first.messages[0].media[0])
    await send_all(agent, "f")
    assert not get_media(agent.provider.requests[-1])


async def test_cached_state_notices_that_a_replayed_run_continued(agent):
    paused = await agent.run("pay")
    second = await agent.run("b", runs=paused.runs)
    await agent.submit_approval(paused.run_id, True)
    await agent.run("c", runs=second.runs)
    assert "re paid" in get_text(agent.provider.requests[-1])


@pytest.mark.parametrize("use_runs", [False, True])
async def test_warm_turn_stores_reads_and_builds_only_what_is_new(tmp_path, monkeypatch, use_runs):
    added, add_message = [], History.add_message
    monkeypatch.setattr(History, "add_message", lambda h, m: added.append(m) or add_message(h, m))
    async with Agent(MockLLM(create_reply), database_url=f"sqlite:///{tmp_path}/a") as agent:
        runs = []
        for index in range(30):
            if index == 3:
                monkeypatch.setattr(journal, "decode_entry", None)
            added.clear()
            options = {"runs": runs} if use_runs else {"conversation_id": "c"}
            runs = (await agent.run("Hello", **options)).runs
        assert len(added) == 4 and len(agent.provider.requests[-1].turns) == 59
        [started] = await agent.store.read_events(runs[-1], limit=1)
        assert list(started.entry.runs) == runs[:-1]
    with closing(sqlite3.connect(tmp_path / "a")) as db:
        rows = db.execute("SELECT length(entry) FROM foveate_entries WHERE seq = 1").fetchall()
    assert len(set(rows)) == 2


@pytest.mark.parametrize("seed", range(6))
async def test_warm_requests_and_notices_equal_cold_ones(seed):
    async def run_conversation(is_warm):
        generator, log = random.Random(seed), []
        agent = Agent(
            MockLLM(create_reply),
            tools=[pay],
            media=MediaPolicy(max_images_per_request=3, max_images_per_message=3),
            guardrails=[PII()] if seed % 2 else [],
            compaction=Compaction(max_tokens=600) if seed % 3 == 0 else True,
        )
        for index in range(20):
            text = generator.choice(["pay", "hi", "long " * 60, f"turn {index}"])
            parts = [make_image(index, size=(32, 32))] * (generator.random() < 0.4)
            parts.append("ana@example.com" if index == 15 else text)
            context = [ContextBlock(f"now {index}")] * (generator.random() < 0.3)
            context += [ContextBlock(f"rules {index // 8}", placement="stable")] * (seed > 2)
            result = await agent.run(parts, conversation_id="c", context=context)
            if result.pending:
                if not is_warm:
                    agent._caches.conversations.pop((None, result.run_id))
                result = await agent.submit_approval(result.run_id, True)
            if not is_warm:
                agent._caches.conversations.pop((None, result.run_id))
            log.append(result.notices)
        return log, [[(t.role, t.contents) for t in r.turns] for r in agent.provider.requests]

    assert await run_conversation(True) == await run_conversation(False)


async def test_continuation_uses_the_original_prompt_and_model(agent, database_url):
    original = MockLLM(create_reply, model="original")
    copy = agent.with_options(prompt="Original.", provider=original)
    first, second, third = [await copy.run("pay") for _ in range(3)]
    await agent.submit_approval(first.run_id, True)
    assert (original.requests[-1].system, agent.provider.requests) == ("Original.", [])
    assert "Original." not in repr(await agent.store.read_events(second.run_id))
    other = Agent(MockLLM(create_reply), prompt="Other.", tools=[pay], database_url=database_url)
    async with other:
        with pytest.raises(RunStateError, match=r"original.*with_options"):
            await other.submit_approval(second.run_id, True)
        explicit = other.with_options(provider=other.provider)
        await explicit.submit_approval(second.run_id, True)
        await explicit.with_options(prompt="New.").submit_approval(third.run_id, True)
    assert [request.system for request in other.provider.requests] == ["Original.", "New."]
    assert await agent.store.journal.find_settings(None, third.run_id) is None


async def test_other_agent_resolves_the_model_name_of_a_queued_run(tmp_path, vendor):
    vendor()
    database_url = f"sqlite:///{tmp_path}/runs.db"
    async with Agent("anthropic:claude-sonnet-4-6", database_url=database_url) as first:
        run_id = await first.create_run("Hi")
    async with Agent(MockLLM([]), database_url=database_url) as second:
        result = await second.resume(run_id)
    assert [record.vendor for record in result.usage_records] == ["anthropic"]


async def test_replaced_turn_cannot_be_resumed(agent):
    failing = agent.with_options(provider=MockLLM([ProviderError("Down.", status_code=500)]))
    with pytest.raises(ProviderError):
        await failing.run("a", conversation_id="c", run_id="failed")
    await agent.run("b", conversation_id="c", replaces_run_id="failed")
    assert (await agent.resume("failed")).status == "error"
