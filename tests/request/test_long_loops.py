"""Long tool loops and conversations: eviction, prefix stability, truncation and compaction."""

import pytest

from foveate import Agent, Compaction, DropPolicy, MediaPolicy, MockLLM, look
from tests.support.fake_server import ScriptedReply
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
    make_screenshot_script,
    make_screenshot_tool,
)

CLAUDE = "anthropic:claude-sonnet-4-6"


def count_prefix_changes(server):
    """Count the requests that do not start with the previous request, and so miss the cache."""
    return sum(not request.repeats_prefix for request in server.requests[1:])


@pytest.mark.slow
@pytest.mark.parametrize("model", [CLAUDE, "openai:gpt-4o", "gemini:gemini-2.5-flash"])
async def test_long_loop_is_never_rejected_and_rarely_changes_its_prefix(vendor, model):
    server = vendor(make_screenshot_script(230), keep_bodies=False)
    async with Agent(
        model, tools=[make_screenshot_tool(size=(96, 64))], max_iterations=300
    ) as agent:
        result = await agent.run(["Match this.", make_image(999)])
    assert {request.status for request in server.requests} == {200}
    assert count_prefix_changes(server) == 2
    assert server.requests[-1].images[0].bytes == make_png(999)
    assert sum(n.code == "dropped" for n in result.notices) == 231 - len(server.requests[-1].images)


@pytest.mark.slow
async def test_21st_tall_screenshot_does_not_change_earlier_images(vendor, tmp_path):
    server, runs = vendor(), []
    for turn in range(23):
        async with Agent(
            "anthropic:claude-opus-4-7", database_url=f"sqlite:///{tmp_path}/a"
        ) as agent:
            runs.append((await agent.run(make_image(turn, size=(1170, 2532)), runs=runs)).run_id)
    assert [request.status for request in server.requests] == [200] * 23
    assert (len(server.requests[-1].images), count_prefix_changes(server)) == (23, 0)


@pytest.mark.slow
async def test_request_bytes_are_limited_independently_of_tokens(vendor):
    server = vendor(make_screenshot_script(42), keep_bodies=False)
    shoot = make_screenshot_tool(size=(800, 600), noise=800_000)
    policy = MediaPolicy(max_request_image_bytes=2**30)
    async with Agent(CLAUDE, tools=[shoot], media=policy) as agent:
        await agent.run("Go.")
    assert {request.status for request in server.requests} == {200}
    assert 30e6 < max(request.size for request in server.requests) < 32e6
    assert "omitted from context" in server.requests[-1].text


async def test_drop_policy_retains_recent_tool_images_and_user_images():
    llm = MockLLM([*(make_call("shoot", n=n) for n in range(12)), "done"])
    policy = MediaPolicy(drop=DropPolicy(keep_recent=2, interval=4))
    await Agent(llm, tools=[make_screenshot_tool()], media=policy).run(make_image(99))
    counts = [len(get_media(request)) - 1 for request in llm.requests]
    assert counts == [0, 1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 4]
    assert get_media(llm.requests[-1])[0].data == make_png(99)


async def test_look_restores_a_dropped_image():
    def look_at_first_image(request):
        assert "Call look" in get_tool_results(request)[0][1]
        return make_call("look", id=get_media(llm.requests[1])[0].id)

    llm = MockLLM(
        [*(make_call("shoot", n=n) for n in range(3)), look_at_first_image, "done"], max_images=2
    )
    await Agent(llm, tools=[make_screenshot_tool(), look]).run("Go.")
    assert get_media(llm.requests[-1])[-1].data == make_png(0)


@pytest.mark.parametrize(
    ("step_count", "context_window"),
    [
        (150, 8000),
        # 2,000 steps can exceed the default test timeout on a busy machine.
        pytest.param(2000, 32_000, marks=[pytest.mark.slow, pytest.mark.timeout(1200)]),
    ],
)
async def test_loop_longer_than_the_context_window_finishes(
    vendor, tmp_path, step_count, context_window
):
    steps = iter(range(step_count))

    def choose_reply(request):
        if not request.tools:
            return "Records were read. " * 50
        return next((ScriptedReply(calls=[("read_record", {"n": n})]) for n in steps), "done")

    def read_record(n: int):
        return [f"record {n} " * 30, make_image(n, size=(64, 48))] if n % 20 == 0 else f"{n} " * 90

    server = vendor(choose_reply, context_window=context_window, keep_bodies=False)
    database_url = f"sqlite:///{tmp_path}/a"
    async with Agent(
        CLAUDE, tools=[read_record], max_iterations=step_count + 1, database_url=database_url
    ) as agent:
        result = await agent.run("Read every record.")
    assert (result.answer, len(result.messages)) == ("done", 2 * step_count + 2)
    assert sum(request.status != 200 for request in server.requests) <= 2
    assert "Read every record." in server.requests[-1].text
    assert count_prefix_changes(server) < step_count / 20


async def test_summary_is_reused_and_look_resolves_summarised_images():
    summariser = MockLLM(lambda request: "They sent an image.")
    llm = MockLLM(
        lambda request: (
            make_call("look", id=media_id)
            if request.turns[-1].text == "Show it."
            else "Noted. " * 100
        )
    )
    agent = Agent(llm, tools=[look], compaction=Compaction(max_tokens=1500, provider=summariser))
    first = await agent.run(["Keep this.", make_image()])
    runs, media_id = [first.run_id], first.messages[0].media[0].id
    while not summariser.calls_made:
        runs.append((await agent.run("More. " * 50, runs=runs)).run_id)
    assert get_media(summariser.requests[0]) == get_media(llm.requests[-1]) == []
    assert media_id in get_text(llm.requests[-1])
    summary_count = summariser.calls_made
    await agent.run("Show it.", runs=runs)
    assert summariser.calls_made == summary_count
    assert get_media(llm.requests[-1])[0].data == make_png()
    await agent.run("Without the first run.", runs=runs[-1:])
    assert "They sent an image." not in get_text(llm.requests[-1])


async def test_large_result_is_truncated_in_the_request_but_not_in_the_journal():
    def dump_text():
        return "start " + "x" * 200_000 + " end"

    llm = MockLLM([make_call("dump_text"), "done"], context_window=8000)
    result = await Agent(llm, tools=[dump_text]).run("Go.")
    [(_, text)] = get_tool_results(llm.requests[1])
    assert (text[:5], text[-3:], len(text) < 32_000) == ("start", "end", True)
    assert result.messages[2].text == dump_text()
    assert [notice.code for notice in result.notices] == ["shortened"]


async def test_summary_is_discarded_when_a_summarised_run_is_replaced():
    summariser, llm = (
        MockLLM(lambda request: "OLD SUMMARY"),
        MockLLM(lambda request: "Noted. " * 100),
    )
    agent, runs = Agent(llm, compaction=Compaction(max_tokens=1500, provider=summariser)), []
    while not summariser.calls_made:
        runs.append((await agent.run("More. " * 50, runs=runs)).run_id)
    runs[0] = (await agent.run("An edited opening.")).run_id
    await agent.run("Go on.", runs=runs)
    assert "An edited opening." in "".join(map(get_text, [*summariser.requests, llm.requests[-1]]))


async def test_tool_result_over_the_image_limit_is_partly_sent():
    def list_images():
        return [make_image(n, size=(40, 40)) for n in range(30)]

    llm = MockLLM([make_call("list_images"), "done"], max_images=8)
    result = await Agent(llm, tools=[list_images]).run("Go.")
    assert (len(get_media(llm.requests[1])), len(result.notices)) == (8, 22)


async def test_long_user_message_does_not_cause_compaction_at_every_step():
    def read(n: int):
        return "word " * (30_000 if n == 0 else 100)

    summariser = MockLLM(lambda request: "Read on.")
    llm = MockLLM([*(make_call("read", n=n) for n in range(40)), "done"], context_window=8000)
    agent = Agent(llm, tools=[read], compaction=Compaction(provider=summariser))
    await agent.run("some text " * 2000)
    assert max(len(get_text(request)) for request in llm.requests) < 4 * 8000
    assert summariser.calls_made <= 8


async def test_text_that_fits_is_not_truncated_on_the_next_turn():
    agent = Agent(llm := MockLLM(["one", "two"], context_window=10_000))
    first = await agent.run(["a", "b", "c", "long " * 2400])
    assert (await agent.run("More.", runs=[first.run_id])).notices == []
    assert llm.requests[1].turns[0].parts == llm.requests[0].turns[0].parts


async def test_later_turn_does_not_rescan_or_reconvert_history():
    scanned = []

    class RecordingGuardrail:
        action = "warn"

        def scan(self, text):
            scanned.append(text)
            return []

    llm, runs = MockLLM(lambda request: "ok", image_support="no"), []
    policy = MediaPolicy(on_unsupported="placeholder")
    agent = Agent(llm, guardrails=[RecordingGuardrail()], media=policy)
    for turn in range(6):
        scanned.clear()
        result = await agent.run([f"Turn {turn}.", *[make_image()] * (turn == 0)], runs=runs)
        runs.append(result.run_id)
    assert [text for text in scanned if text.startswith("Turn")] == ["Turn 5."]
    assert len(await agent.store.read_events(result.run_id)) == 3
