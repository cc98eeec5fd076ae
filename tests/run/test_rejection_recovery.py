"""Recovery from provider errors: corrected limits, rejected content and transient errors."""

import asyncio
import hashlib
import random
from collections import Counter

import pytest

from foveate import (
    Agent,
    FoveateError,
    MediaNotSeenError,
    MediaPolicy,
    MediaRejectedError,
    ProviderError,
    UnsupportedModalityError,
    look,
)
from foveate.llm import resolve_provider
from tests.support.fake_server import ErrorReply, ScriptedReply, StalledReply, TruncatedReply
from tests.support.fixtures import (
    make_image,
    make_png,
    make_screenshot_script,
    make_screenshot_tool,
)

CLAUDE = "anthropic:claude-sonnet-4-6"
MODELS = [CLAUDE, "openai:gpt-4o", "openai-responses:gpt-5", "gemini:gemini-3-flash"]
for_each_api_format = pytest.mark.parametrize("model", MODELS)


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


def match_images(*seeds):
    return lambda part: part.bytes in map(make_png, seeds)


def get_rejected_requests(server):
    return [request for request in server.requests if request.status != 200]


@for_each_api_format
async def test_rejected_image_is_isolated_and_stays_excluded_after_a_restart(
    vendor, database_url, model
):
    calls = [("shoot", {"n": n}) for n in range(3)]
    server = vendor([ScriptedReply(calls=calls)], rejects=match_images(1))
    async with Agent(model, tools=[make_screenshot_tool()], database_url=database_url) as agent:
        first = await agent.run("Go.")
    assert [notice.code for notice in first.notices] == ["rejected"]
    assert len(server.requests) <= 8
    server.requests.clear()
    async with Agent(model, tools=[make_screenshot_tool()], database_url=database_url) as agent:
        await agent.run(["And this?", make_image(5)], runs=[first.run_id])
    [request] = server.requests
    assert [image.bytes for image in request.images] == [make_png(0), make_png(2), make_png(5)]


@for_each_api_format
async def test_rejected_user_image_raises_then_becomes_placeholder(vendor, model):
    server = vendor(rejects=match_images(1))
    async with Agent(model) as agent:
        with pytest.raises(MediaRejectedError) as raised:
            await agent.run([make_image(0), make_image(1)])
        rejection_count = len(get_rejected_requests(server))
        await agent.run("Never mind.", runs=[raised.value.run_id])
    assert f"{raised.value.media_ids[0]} was rejected" in server.requests[-1].text
    assert (len(server.requests[-1].images), len(get_rejected_requests(server))) == (
        1,
        rejection_count,
    )


@for_each_api_format
async def test_lower_image_count_limit_is_recorded_and_the_newest_images_are_sent(
    vendor, database_url, model
):
    server = vendor(make_screenshot_script(11), max_images=10)
    async with Agent(model, tools=[make_screenshot_tool()], database_url=database_url) as agent:
        first = await agent.run("Go.")
    assert [image.bytes for image in server.requests[-1].images] == [
        make_png(n) for n in range(1, 11)
    ]
    async with Agent(model, tools=[make_screenshot_tool()], database_url=database_url) as agent:
        await agent.run(make_image(50), runs=[first.run_id])
        assert await agent.blobs.read(first.messages[2].media[0]) == make_png(0)
    assert len(get_rejected_requests(server)) == 1


@for_each_api_format
@pytest.mark.parametrize(
    "limit",
    [
        {"max_side": 300},
        {"max_image_bytes": 50_000},
        {"max_body_bytes": 300_000},
        {"context_window": 4000},
    ],
    ids=lambda limit: next(iter(limit)),
)
async def test_lower_limit_is_recorded_within_three_rejections(vendor, model, limit):
    if model.startswith("gemini") and limit.keys() & {"max_side", "max_image_bytes"}:
        model = "openrouter:openai/gpt-4o"  # Gemini's errors do not state these limits.
    server = vendor(make_screenshot_script(14), **limit)
    async with Agent(model, tools=[make_screenshot_tool(size=(640, 400), noise=60_000)]) as agent:
        assert (await agent.run("Go.")).answer == "done"
    assert 1 <= len(get_rejected_requests(server)) <= 3
    assert server.requests[-1].images


@for_each_api_format
async def test_missing_image_support_is_recorded_after_one_rejection(vendor, model):
    server = vendor(make_screenshot_script(3), vision=False)
    async with Agent(model, tools=[make_screenshot_tool()]) as agent:
        assert (await agent.run("Go.")).answer == "done"
        with pytest.raises(UnsupportedModalityError):
            await agent.run(make_image())
    assert len(get_rejected_requests(server)) == 1


@for_each_api_format
@pytest.mark.parametrize("status", [400, 500])
async def test_moderated_image_in_history_becomes_a_placeholder(vendor, model, status):
    server = vendor(moderation_status=status)
    async with Agent(model) as agent:
        first = await agent.run([make_image(0), make_image(1)])
        server.limits.moderates = match_images(0)
        second = await agent.run("Thanks.", runs=[first.run_id])
        rejection_count = len(get_rejected_requests(server))
        await agent.run("Bye.", runs=[first.run_id, second.run_id])
    [notice] = second.notices
    assert (notice.code, notice.media_id) == ("rejected", first.messages[0].media[0].id)
    bodies = [request.body for request in get_rejected_requests(server)]
    assert len(set(bodies)) == len(bodies) == rejection_count
    assert [image.bytes for image in server.requests[-1].images] == [make_png(1)]


@for_each_api_format
async def test_endpoint_that_drops_images_is_detected(vendor, model):
    vendor(["Invented.", ScriptedReply(calls=[("shoot", {"n": 1})])], drops_images=True)
    async with Agent(model, prompt="Answer as an art historian would. " * 3) as agent:
        with pytest.raises(MediaNotSeenError):
            await agent.run(["What is it?", make_image(size=(800, 600))])
    async with Agent(model, tools=[make_screenshot_tool(size=(800, 600))]) as agent:
        assert [notice.code for notice in (await agent.run("Go.")).notices] == ["not_seen"]
    async with Agent(model, media=MediaPolicy(verify_seen=False)) as agent:
        assert (await agent.run(make_image(size=(800, 600)))).answer == "ok"


@for_each_api_format
async def test_next_turn_works_after_a_stalled_reply(vendor, database_url, model):
    # The reply never completes, so the timeout expires however fast the machine is.
    vendor(lambda request: "ok" if "Next." in request.text else StalledReply(TruncatedReply()))
    provider = resolve_provider(model)
    provider = type(provider)(provider.model, timeout=0.05, max_retries=1)
    async with Agent(provider, database_url=database_url) as agent:
        with pytest.raises(ProviderError) as raised:
            await agent.run(["First.", make_image()])
    async with Agent(model, database_url=database_url) as agent:
        assert (await agent.run("Next.", runs=[raised.value.run_id])).answer == "ok"


TRANSIENT_ERRORS = [
    ErrorReply(429, headers={"Retry-After": "0"}),
    ErrorReply(500),
    ErrorReply(529),
    ErrorReply(200),
    TruncatedReply(),
    TruncatedReply(abort=True),
]


@for_each_api_format
@pytest.mark.parametrize("conversation_count", [1, pytest.param(10, marks=pytest.mark.slow)])
async def test_next_turn_works_after_any_fault_and_no_rejected_body_is_resent(
    vendor, database_url, model, conversation_count
):
    """Inject a random fault on every even turn. Every odd turn must succeed."""
    rng, rejected_hashes, faults = random.Random(model), set(), []
    rejected_bodies, error_count = Counter(), 0

    def choose_reply(request):
        if faults:
            return faults.pop()
        if request.tools and rng.random() < 0.4:
            calls = [("shoot", {"n": rng.randrange(40)}) for _ in range(rng.randint(1, 2))]
            return ScriptedReply(calls=calls, reasoning="Thinking.")
        return ScriptedReply("Fine. " * rng.randint(1, 60), reasoning="Done.")

    def inject_fault():
        match rng.randrange(8):
            case 0 | 1 | 2:
                faults.extend(rng.choices(TRANSIENT_ERRORS, k=rng.randint(1, 4)))
            case 3 if server.requests and server.requests[-1].images:
                rejected_hashes.add(rng.choice(server.requests[-1].images).sha256)
            case 4:
                limits.max_images = rng.randint(2, 5)
            case 5:
                limits.context_window = rng.randint(5000, 9000)
            case 6:
                limits.stale_reasoning = True
            case 7:
                faults.append(ErrorReply(400, "Unrecognized error."))

    server = vendor(choose_reply, rejects=lambda part: part.sha256 in rejected_hashes)
    limits = server.limits
    for conversation in range(conversation_count):
        rejected_hashes.clear()
        limits.max_images = limits.context_window = None
        # The provider keeps its default timeout, because a short one also expires on healthy
        # requests when the machine is busy. Stalled replies have their own test above.
        provider, runs = resolve_provider(model), []
        provider = type(provider)(provider.model, max_retries=2)
        async with Agent(
            provider, tools=[make_screenshot_tool(), look], database_url=database_url
        ) as agent:
            for turn in range(25):
                limits.stale_reasoning = False
                if turn % 2 == 0:
                    inject_fault()
                images = [make_image(100 + turn)] if turn % 4 == 0 else []
                try:
                    result = await agent.run([f"Turn {conversation}.{turn}.", *images], runs=runs)
                    runs.append(result.run_id)
                except FoveateError as error:
                    assert turn % 2 == 0, error
                    if error.run_id:
                        runs.append(error.run_id)
                faults.clear()
        for request in server.requests:
            error_count += request.error is not None
            if request.status in (400, 413) and request.tools:
                rejected_bodies[hashlib.sha256(request.body).digest()] += 1
        server.requests.clear()
    assert error_count > 6 * conversation_count
    assert set(rejected_bodies.values()) == {1}


MODERATION_ERROR = ErrorReply(400, "Your input was flagged by our content policy.")


async def test_moderated_text_in_history_becomes_a_placeholder(vendor):
    server = vendor(
        lambda request: (
            MODERATION_ERROR
            if "RUDE" in request.text
            else "RUDE"
            if "Quote" in request.text
            else "ok"
        )
    )
    async with Agent("openai:gpt-4o") as agent:
        first = await agent.run(["Quote the villain.", make_image()])
        server.replies = lambda request: MODERATION_ERROR if "RUDE" in request.text else "ok"
        second = await agent.run("Hello.", runs=[first.run_id])
    assert [notice.code for notice in second.notices] == ["rejected_text"]
    assert "Quote the villain." in server.requests[-1].text
    assert len(server.requests[-1].images) == 1


async def test_moderated_text_does_not_exclude_its_image_or_its_own_retry(vendor):
    server = vendor(lambda request: MODERATION_ERROR if "RUDE" in request.text else "ok")
    async with Agent("openai:gpt-4o") as agent:
        with pytest.raises(ProviderError) as raised:
            await agent.run(["RUDE", make_image()])
        await agent.run(["Sorry. What is this?", make_image()], runs=[raised.value.run_id])
        assert len(server.requests[-1].images) == 1
        server.replies = lambda request: "ok"
        await agent.retry(raised.value.run_id)
    assert "RUDE" in server.requests[-1].text


async def test_next_turn_works_after_an_image_causes_an_unclassified_400(vendor):
    vendor(lambda request: ErrorReply(400, "Provider returned error") if request.images else "ok")
    async with Agent("openai:gpt-4o") as agent:
        with pytest.raises(ProviderError) as raised:
            await agent.run(["Hi.", make_image()])
        result = await agent.run("Never mind.", runs=[raised.value.run_id])
    assert [notice.code for notice in result.notices] == ["rejected"]


@pytest.mark.parametrize(
    "error_message",
    [
        "Invalid schema for function 'crop': 'image' must have a 'type' key.",
        "Unsupported value: temperature.",
        "This model's maximum context length is 8192 tokens. However, you requested 9100 tokens.",
    ],
)
async def test_configuration_error_records_no_override(vendor, error_message):
    server = vendor()
    async with Agent("openai:gpt-4o", tools=[make_screenshot_tool()]) as agent:
        runs = [(await agent.run(["I am Ada.", make_image()])).run_id]
        server.replies = lambda request: ErrorReply(400, error_message) if request.tools else "ok"
        with pytest.raises(ProviderError) as raised:
            await agent.run("Hello.", runs=runs)
        server.replies = lambda request: "ok"
        result = await agent.run(make_image(1), runs=[*runs, raised.value.run_id])
    assert (result.notices, len(server.requests[-1].images)) == ([], 2)


async def test_image_purged_during_retry_backoff_is_not_resent(vendor):
    def purge_then_fail(request):
        if request.images:
            asyncio.run_coroutine_threadsafe(agent.blobs.purge(ref), loop).result()
            return ErrorReply(429, headers={"Retry-After": "0.05"})
        return "ok"

    server, loop = vendor(), asyncio.get_running_loop()
    async with Agent(CLAUDE) as agent:
        first = await agent.run(make_image())
        ref, server.replies = first.messages[0].media[0], purge_then_fail
        await agent.run("Again.", runs=[first.run_id])
    assert [len(request.images) for request in server.requests] == [1, 1, 0]
