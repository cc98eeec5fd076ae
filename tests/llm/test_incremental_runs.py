"""Tests that an agent's model receives the same input with `incremental=True` as without it."""

import asyncio
import hashlib
import random

import pytest
from msgspec.structs import replace

from foveate import PII, Agent, DropPolicy, MediaPolicy, ToolOutput, tool
from foveate.llm import FallbackProvider, resolve_provider
from tests.llm.common import MODEL_BY_API_FORMAT, queue_replies
from tests.llm.incremental_support import VerifiedProvider, get_last_request, list_attempts
from tests.support.fake_server import ErrorReply, ScriptedReply, TruncatedReply
from tests.support.fixtures import (
    make_image,
    make_png,
    make_screenshot_script,
    make_screenshot_tool,
)

pytestmark = pytest.mark.parametrize("api_format", ["anthropic", "responses"])
SIZE = 64, 64


def create_agent(provider, tmp_path, **options):
    options.setdefault("tools", [make_screenshot_tool(size=SIZE)])
    return Agent(provider, database_url=f"sqlite:///{tmp_path}/runs.db", **options)


def hash_image(seed):
    return hashlib.sha256(make_png(seed, size=SIZE)).hexdigest()


def request_screenshot(n, **fields):
    return ScriptedReply(calls=[("shoot", {"n": n})], **fields)


async def test_following_turn_continues_and_eviction_replays(server, api_format, tmp_path):
    server.replies = make_screenshot_script(5)
    media = MediaPolicy(drop=DropPolicy(keep_recent=1, interval=3))
    async with create_agent(VerifiedProvider(server, api_format), tmp_path, media=media) as agent:
        first = await agent.run(["Look.", make_image(99, size=SIZE)])
        await agent.run("Thanks.", runs=first.runs)
    requests = server.requests[-7:]
    assert [r.incremental for r in requests[1:]] == [
        "continue" if r.repeats_prefix else "create" for r in requests[1:]
    ]
    assert list_attempts(server).count("create") == 2 and requests[-1].incremental == "continue"


async def test_guardrail_replays_only_if_it_masks_the_reply(server, api_format, tmp_path):
    def choose_reply(request):
        placeholder = request.text.partition("Write to ")[2].split()[0]
        texts = [f"Writing to {placeholder} now.", "Also eve@example.com.", "Next."]
        return (
            request_screenshot(request.step, text=texts[request.step]) if request.step < 3 else "ok"
        )

    server.replies = choose_reply
    provider = VerifiedProvider(server, api_format)
    async with create_agent(provider, tmp_path, guardrails=[PII()]) as agent:
        await agent.run(["Write to ann@example.com please.", make_image(99, size=SIZE)])
    assert list_attempts(server) == ["create", "continue", "create", "continue"]
    assert "@example.com" not in get_last_request(server).text


@pytest.mark.parametrize("during_continuation", [False, True])
async def test_purged_file_is_not_reachable(server, api_format, tmp_path, during_continuation):
    image = make_image(99, size=SIZE)
    provider = VerifiedProvider(server, api_format)
    async with create_agent(provider, tmp_path) as agent:
        first = await agent.run(["Look.", image])
        if during_continuation:
            loop = asyncio.get_running_loop()

            async def purge_and_fail(request):
                queue_replies(server)
                purge = agent.blobs.purge(hash_image(99), reason="erasure")
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(purge, loop))
                await asyncio.sleep(0.05)  # A run does not check again within 20 ms of a commit.
                return ErrorReply(404, "Not found.", code="thread_not_found")

            server.replies = purge_and_fail
        else:
            await agent.blobs.purge(hash_image(99), reason="erasure")
        await agent.run("Again.", runs=first.runs)
    assert list_attempts(server) == ["create", *["continue!"] * during_continuation, "create"]
    assert not get_last_request(server).images


async def test_rejected_image_is_isolated(server, api_format, tmp_path):
    server.replies = lambda r: request_screenshot(r.step) if r.step < 3 else "done"
    server.limits.rejects = lambda part: part.size == (80, 80)

    @tool()
    def shoot(n: int) -> ToolOutput:
        """Take a screenshot."""
        return ToolOutput("Captured.", parts=[make_image(n, size=(80, 80) if n == 1 else SIZE)])

    async with create_agent(VerifiedProvider(server, api_format), tmp_path, tools=[shoot]) as agent:
        assert (await agent.run("Look.")).answer == "done"
    assert [image.size for image in get_last_request(server).images] == [SIZE] * 2


async def test_fallback_replays_on_the_next_model(server, api_format, tmp_path):
    queue_replies(server, request_screenshot(0), ErrorReply(529), request_screenshot(1))
    other_format = "responses" if api_format == "anthropic" else "anthropic"
    providers = [
        resolve_provider(MODEL_BY_API_FORMAT[name], incremental=True, max_retries=0)
        for name in (api_format, other_format)
    ]
    async with create_agent(FallbackProvider(providers), tmp_path) as agent:
        await agent.run(["Look.", make_image(99, size=SIZE)])
    assert list_attempts(server) == ["create", "continue!", "create", "continue"]
    assert len(get_last_request(server).images) == 3


ERRORS = [
    ErrorReply(400, "Already continued.", code="thread_already_continued"),
    ErrorReply(400, "Not found.", code="previous_response_not_found"),
    ErrorReply(429, "Slow down."),
    ErrorReply(500),
    ErrorReply(200),
    TruncatedReply(),
    TruncatedReply(abort=True),
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
async def test_random_events_never_change_the_input(
    server, api_format, tmp_path, seed, monkeypatch
):
    monkeypatch.setattr("foveate.llm.incremental.sender.SUSPENSION_SECONDS", 0)
    rng, provider = random.Random(seed), VerifiedProvider(server, api_format, thinking=True)
    stored_images, edited_ids = [], set()

    def choose_reply(request):
        if request.incremental == "continue" and rng.random() < 0.15:
            return rng.choice(ERRORS)
        text = rng.choice(["", "", "Next.", " ", f"Ask user{rng.randrange(99)}@example.com."])
        reasoning = rng.choice([None, "Hm."])
        if rng.random() < 0.25:
            return ScriptedReply(
                "Done.", reasoning=reasoning, stop=rng.choice([None, "max_tokens"])
            )
        calls = [("shoot", {"n": rng.randrange(10**6)}) for _ in range(rng.randint(1, 2))]
        return ScriptedReply(text.strip() if api_format == "anthropic" else text, calls, reasoning)

    @tool()
    async def shoot(n: int) -> ToolOutput:
        """Take a screenshot."""
        return ToolOutput("Captured.", parts=[make_image(n, size=SIZE)])

    async def cause_event(messages):
        match rng.randrange(16):
            case 0:
                server.expire_conversations()
            case 1:
                server.disconnect_websockets()
            case 2:
                await provider.aclose()
                provider.replace_provider()
            case 3 if stored_images:
                await agent.blobs.purge(stored_images.pop(), reason="erasure", tenant_id="a")
            case 4:
                edited_ids.add(rng.choice(messages[-3:]).id)
        return [
            replace(m, parts=(*m.parts, "Edited.")) if m.id in edited_ids else m for m in messages
        ]

    server.replies = choose_reply
    options = {
        "tools": [shoot],
        "guardrails": [PII()],
        "before_model": cause_event,
        "media": MediaPolicy(drop=DropPolicy(keep_recent=2, interval=5)),
        "max_iterations": 100,
    }
    async with create_agent(provider, tmp_path, **options) as agent:
        conversations = [("a", []), ("b", [])]
        for index in range(12 if seed else 4):
            # Choosing an earlier state forks its conversation.
            tenant_id, runs = rng.choice(conversations[-3:])
            image = make_image(-index - 1, size=SIZE)
            result = await agent.run(["Look.", image], runs=runs, tenant_id=tenant_id)
            conversations.append((tenant_id, result.runs))
            stored_images += [hash_image(-index - 1)] * (tenant_id == "a")
    assert {"create", "continue"} <= set(list_attempts(server))
