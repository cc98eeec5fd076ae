"""Tests of `incremental=True` at the provider: continuation, recovery and connections."""

import asyncio
import contextvars
import subprocess
import sys
import time
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from msgspec.structs import replace

from foveate import ProviderError
from foveate.core.messages import Reasoning, ServerPart, ToolCall
from foveate.core.request import ServerBlock, request_reply
from foveate.llm import Outcome, Reply, Request, ToolSpec, Turn, resolve_provider
from foveate.llm.codecs.framing import decode_json
from foveate.llm.incremental import responses, sender
from foveate.llm.incremental.responses import SocketSender
from foveate.llm.incremental.threads import ThreadSender
from tests.llm.common import IMAGE, MODEL_BY_API_FORMAT, queue_replies
from tests.llm.incremental_support import VerifiedProvider, is_probe, list_attempts
from tests.llm.recordings import get_body, load_exchanges
from tests.support import get_shared_path
from tests.support.fake_server import ErrorReply, ScriptedReply, StalledReply, TruncatedReply

TOOL = ToolSpec("look", "Look.", {"type": "object", "properties": {}})
for_both_formats = pytest.mark.parametrize("api_format", ["anthropic", "responses"])


class Conversation:
    def __init__(self, provider, text="Start."):
        self.provider, self.deltas = provider, []
        self.request = Request([Turn("user", (text, IMAGE))], "Be brief.", (TOOL,))

    @property
    def turns(self):
        return self.request.turns

    async def run_steps(self, count=1):
        """Request `count` replies, and follow each with its tool results or a user message."""
        for _ in range(count):
            *deltas, reply = [event async for event in self.provider.stream(self.request)]
            self.deltas += deltas
            self.turns.append(Turn("assistant", reply.parts))
            calls = [part for part in reply.parts if isinstance(part, ToolCall)]
            outcomes = tuple(Outcome(c.id, c.name, True, ("Seen.", IMAGE)) for c in calls)
            self.turns.append(Turn("tool", outcomes) if calls else Turn("user", ("Go on.",)))
        return self


@pytest.fixture
async def start(server):
    """Yield a function that starts a conversation on a new, verified provider."""
    providers = []

    def start_conversation(api_format, **settings):
        providers.append(VerifiedProvider(server, api_format, **{"max_retries": 0, **settings}))
        return Conversation(providers[-1])

    yield start_conversation
    for provider in providers:
        await provider.aclose()


async def wait_until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


@for_both_formats
async def test_only_new_turns_are_uploaded(server, start, api_format):
    calls = [("look", {"b": 1, "a": [2.5, "é"]}), ("look", {})]
    queue_replies(
        server,
        ScriptedReply("Looking.", calls, reasoning="Hm."),
        ScriptedReply(calls=calls[:1]),
        ScriptedReply("Done.", commentary="One moment." if api_format == "responses" else None),
    )
    conversation = await start(api_format, thinking=True).run_steps(4)
    assert list_attempts(server) == ["create", "continue", "continue", "continue"]
    assert [r.body.count(IMAGE.base64) for r in server.requests[-4:]] == [1, 2, 1, 0]
    assert len(server.requests[-1].images) == 4
    assert all(delta.type != "retry" for delta in conversation.deltas)


@for_both_formats
async def test_large_turn_is_compared_to_its_last_byte(server, start, api_format):
    conversation, text = start(api_format), "x" * 2**21
    conversation.turns[0] = Turn("user", (text + "a",))
    await conversation.run_steps(2)
    conversation.turns[0] = Turn("user", (text + "b",))
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "continue", "create"]


async def test_thread_retains_cache_breakpoints(server, start):
    conversation = start("anthropic")
    conversation.request = replace(conversation.request, system="Be brief. " * 600)
    await conversation.run_steps(3)
    previous, last = server.requests[-2:]
    assert last.incremental == "continue" and last.cached_tokens == previous.input_tokens


async def test_thread_continues_paused_turn_and_unstreamed_reply(server, start):
    block = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    queue_replies(server, ScriptedReply(extra_block=block, stop="pause_turn"))
    conversation = start("anthropic", extra_body={"stream": False})
    (call,) = (await request_reply(conversation.provider, conversation.request)).parts
    conversation.turns.append(Turn("assistant", (ServerBlock(call.data),)))
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "continue"]
    assert decode_json(server.requests[1].body)["messages"] == []


async def test_first_image_creates_new_thread(server, start):
    conversation = start("anthropic")
    conversation.turns[0] = Turn("user", ("Start.",))
    queue_replies(server, *[ScriptedReply(calls=[("look", {})])] * 2)
    await conversation.run_steps(3)
    assert list_attempts(server) == ["create", "create", "continue"]


def edit_reply(edit_part):
    def edit_request(request):
        parts = tuple(filter(None, map(edit_part, request.turns[1].parts)))
        request.turns[1] = Turn("assistant", parts)
        return request

    return edit_request


def rename_call(request):
    edit_reply(lambda p: replace(p, id="renamed") if isinstance(p, ToolCall) else p)(request)
    request.turns[2] = Turn("tool", (replace(request.turns[2].parts[0], call_id="renamed"),))
    return request


def drop_reasoning(request):
    return edit_reply(lambda p: None if isinstance(p, Reasoning) else p)(request)


EDITS = {
    "text": edit_reply(lambda p: "Masked." if isinstance(p, str) else p),
    "arguments": edit_reply(lambda p: replace(p, params={}) if isinstance(p, ToolCall) else p),
    "call_id": rename_call,
    "reasoning": drop_reasoning,
    "history": lambda r: replace(
        r, turns=[Turn("user", ("Start.",)), *drop_reasoning(r).turns[1:]]
    ),
    "system": lambda r: replace(drop_reasoning(r), system="Be verbose."),
    "tools": lambda r: replace(drop_reasoning(r), tools=(replace(TOOL, description="See."),)),
}


@for_both_formats
@pytest.mark.parametrize("edit", EDITS)
async def test_changed_request_is_sent_in_full(server, start, api_format, edit):
    reasoning = "Hm." if edit == "reasoning" else None
    queue_replies(server, ScriptedReply("Looking.", [("look", {"n": 1})], reasoning))
    conversation = await start(api_format).run_steps()
    conversation.request = EDITS[edit](conversation.request)
    await conversation.run_steps(2)
    assert list_attempts(server) == ["create", "create", "continue"]
    if api_format == "responses" and edit != "call_id":
        await wait_until(lambda: len(server.websockets) == 1)


@pytest.mark.parametrize(
    ("api_format", "reply"),
    [
        ("anthropic", ScriptedReply("Cut", stop="max_tokens")),
        ("anthropic", ScriptedReply("No.", stop="refusal")),
        ("anthropic", ScriptedReply(calls=[("look", "{invalid")])),
        ("responses", ScriptedReply("Cut", stop="max_tokens")),
        ("responses", ScriptedReply(calls=[("look", "{invalid")])),
        ("responses", ScriptedReply("Drawn.", image=IMAGE.data)),
        ("responses", ScriptedReply("Text.", extra_block={"type": "future_call"})),
    ],
)
async def test_reply_that_cannot_be_replayed_is_not_continued(server, start, api_format, reply):
    queue_replies(server, reply)
    conversation = await start(api_format).run_steps()
    edit_reply(lambda p: p if isinstance(p, str | ToolCall) else None)(conversation.request)
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "create"]


@for_both_formats
async def test_fork_continues_once_and_concurrent_conversations_stay_separate(
    server, start, api_format
):
    first = await start(api_format).run_steps()
    others = [Conversation(first.provider, f"Task {n % 2}.") for n in range(4)]
    await asyncio.gather(*(other.run_steps(3) for other in others))
    assert sorted(list_attempts(server)) == ["continue"] * 8 + ["create"] * 5
    server.requests.clear()
    fork = Conversation(first.provider)
    fork.turns[:] = [*first.turns[:-1], Turn("user", ("Another way.",))]
    await asyncio.gather(first.run_steps(), fork.run_steps())
    assert sorted(list_attempts(server)) == ["continue", "create"]


@for_both_formats
async def test_other_credentials_do_not_continue_a_conversation(server, start, api_format):
    key = contextvars.ContextVar("key")

    async def get_key():
        return key.get()

    conversation = start(api_format, api_key=get_key)
    for value in "key-of-a", "key-of-b", "key-of-b":
        key.set(value)
        await conversation.run_steps()
        assert value in str(server.requests[-1].headers)
    assert list_attempts(server) == ["create", "create", "continue"]


@for_both_formats
async def test_probe_or_summary_is_not_stored(server, start, api_format):
    conversation = await start(api_format).run_steps()
    await request_reply(conversation.provider, replace(conversation.request, max_tokens=16))
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "plain", "continue"]


CONTINUATION_ERRORS = [
    ("anthropic", ErrorReply(404, "Not found.", code="thread_not_found")),
    ("anthropic", ErrorReply(400, "Continued.", code="thread_already_continued")),
    ("anthropic", ErrorReply(400, "In flight.", code="thread_continue_in_flight")),
    ("anthropic", ErrorReply(400, "Mismatch.", code="thread_fingerprint_mismatch")),
    ("responses", ErrorReply(400, "Not found.", code="previous_response_not_found")),
    ("responses", ErrorReply(400, "Limit.", code="websocket_connection_limit_reached")),
    *[
        (api_format, error)
        for api_format in ("anthropic", "responses")
        for error in (ErrorReply(400, "?"), ErrorReply(500), ErrorReply(200), TruncatedReply())
    ],
    ("anthropic", TruncatedReply(abort=True)),
    ("responses", TruncatedReply(abort=True)),
]


@pytest.mark.parametrize(("api_format", "error"), CONTINUATION_ERRORS)
async def test_failed_continuation_costs_one_full_request_and_no_retry(
    server, start, api_format, error
):
    conversation = await start(api_format).run_steps(2)
    server.requests.clear()
    queue_replies(server, error, "Two.")
    await conversation.run_steps(2)
    attempts = [attempt.rstrip("!") for attempt in list_attempts(server)]
    assert attempts == ["continue", "create", "continue"]
    types = [delta.type for delta in conversation.deltas]
    assert (
        types.count("retry") == 1 and conversation.deltas[types.index("retry") + 1].text == "Two."
    )


@for_both_formats
async def test_expired_conversation_is_sent_in_full(server, start, api_format, monkeypatch):
    conversation = await start(api_format).run_steps()
    server.expire_conversations()
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "continue!", "create"]
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 301)
    await conversation.run_steps()
    assert list_attempts(server)[3:] == ["create"]


@for_both_formats
async def test_repeated_failures_suspend_the_mechanism(server, start, api_format, monkeypatch):
    conversation = start(api_format)
    for _ in range(5):
        await conversation.run_steps()
        server.expire_conversations()
    assert list_attempts(server) == ["create", *["continue!", "create"] * 3, "plain"]
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sender.SUSPENSION_SECONDS)
    await conversation.run_steps()
    assert list_attempts(server)[-1] == "create"


@for_both_formats
async def test_rate_limit_uses_retries_and_retry_after(server, start, api_format):
    queue_replies(server, "One.", ErrorReply(429, "Slow down.", {"Retry-After": "900"}))
    conversation = await start(api_format, max_retries=2).run_steps()
    with pytest.raises(ProviderError) as caught:
        await conversation.run_steps()
    assert (caught.value.category, caught.value.retry_after) == ("rate_limit", 900)
    assert list_attempts(server) == ["create", "continue!"]


@for_both_formats
async def test_rejection_is_that_of_the_full_request(server, start, api_format):
    queue_replies(server, ScriptedReply(calls=[("look", {})]))
    conversation = await start(api_format).run_steps()
    server.limits.max_images = 1
    with pytest.raises(ProviderError) as caught:
        await conversation.run_steps()
    assert (caught.value.refusal.kind, caught.value.refusal.limit) == ("image_count", 1)
    assert list_attempts(server) == ["create", "continue!", "create!"]


@for_both_formats
async def test_rejected_tool_is_corrected(server, api_format):
    server.limits.rejected_tools = ["look"]
    async with resolve_provider(MODEL_BY_API_FORMAT[api_format], incremental=True) as provider:
        await Conversation(provider).run_steps(2)
    assert list_attempts(server) == ["create!", "plain!", "create", "continue"]


@pytest.mark.parametrize(
    ("treatment", "reply", "expected_statuses"),
    [
        ("unsupported", "One.", [400, 200]),
        ("unknown", "One.", [400, 200]),
        ("discarded", "One.", [200, 200]),
        ("discarded", ScriptedReply(calls=[("look", {})]), [200, 400]),
    ],
)
async def test_endpoint_without_threads_costs_one_attempt(
    server, start, monkeypatch, treatment, reply, expected_statuses
):
    monkeypatch.setattr(sender, "SUSPENSION_SECONDS", 0)
    server.limits.threads = treatment
    queue_replies(server, reply)
    await start("anthropic").run_steps(4)
    assert [r.status for r in server.requests] == [*expected_statuses, 200, 200, 200]
    assert not any("anthropic-beta" in request.headers for request in server.requests[2:])


async def test_gateway_that_fails_on_the_thread_field_costs_one_attempt(server, start):
    queue_replies(server, ErrorReply(500))
    await start("anthropic").run_steps(2)
    assert list_attempts(server) == ["create!", "plain", "plain"]


@pytest.mark.parametrize("reply", ["One.", ScriptedReply(calls=[("look", {})])])
async def test_reply_that_shows_the_thread_needs_no_probe(server, start, reply):
    queue_replies(server, reply, reply)
    conversation = start("anthropic")
    conversation.request = replace(conversation.request, system="Be brief. " * 50)
    await conversation.run_steps(3)
    assert [r.incremental for r in server.requests] == ["create", "continue", "continue"]


@pytest.mark.parametrize("parts", [("Long text. " * 500,), (IMAGE,) * 20], ids=["text", "images"])
@pytest.mark.parametrize("is_discarded", [False, True])
async def test_inconclusive_reply_is_verified_by_one_probe(server, start, parts, is_discarded):
    conversation = await start("anthropic").run_steps()
    if is_discarded:
        server.limits.threads = "discarded"
    queue_replies(server, "Unverified.")
    for _ in range(2):
        conversation.turns[-1] = Turn("user", parts)
        await conversation.run_steps()
    assert [index for index, r in enumerate(server.requests) if is_probe(r)] == [2]
    assert len(server.requests) == 4 + is_discarded
    assert conversation.turns[3].parts == ("ok" if is_discarded else "Unverified.",)


async def test_concurrent_first_requests_each_create_a_thread(server, start):
    provider = start("anthropic").provider
    conversations = [Conversation(provider, f"Task {n}.") for n in range(3)]
    await asyncio.gather(*(conversation.run_steps(2) for conversation in conversations))
    assert sorted(list_attempts(server)) == ["continue"] * 3 + ["create"] * 3


async def test_rejected_content_does_not_disable_unverified_threads(server, start):
    queue_replies(server, "One.", *[ErrorReply(400, "?")] * 2)
    conversation = await start("anthropic").run_steps()
    with pytest.raises(ProviderError):
        await conversation.run_steps()
    await conversation.run_steps(2)
    assert list_attempts(server) == ["create", "continue!", "plain!", "create", "continue"]


async def test_request_that_threads_do_not_support_costs_one_attempt(server, start):
    await start("anthropic", extra_body={"context_management": {"edits": []}}).run_steps(2)
    assert list_attempts(server) == ["create!", "plain", "plain"]


@pytest.mark.parametrize("status", [200, 400, 403, 404, 426, 502])
async def test_endpoint_without_websockets_costs_one_attempt(server, start, status):
    server.limits.websocket_status = status
    await start("responses").run_steps(3)
    assert (list_attempts(server), server.handshake_count) == (["plain"] * 3, 1)


async def test_unanswered_handshake_costs_one_attempt(server, start, monkeypatch):
    monkeypatch.setattr(responses, "HANDSHAKE_TIMEOUT_SECONDS", 0.2)
    server.limits.websocket_status = None
    await start("responses").run_steps(2)
    assert list_attempts(server) == ["plain"] * 2 and server.handshake_count <= 1


async def test_handshake_does_not_follow_a_redirect(server):
    async def redirect_request(request):
        raise web.HTTPTemporaryRedirect(f"{server.url}/v1/responses")

    (app := web.Application()).router.add_route("*", "/v1/responses", redirect_request)
    async with LoopbackServer(app) as gateway:
        settings = {"incremental": True, "base_url": str(gateway.make_url("/v1"))}
        async with resolve_provider("openai-responses:gpt-5.4", **settings) as provider:
            with pytest.raises(ProviderError, match="redirects are not followed"):
                await Conversation(provider).run_steps()
    assert server.handshake_count == 0


@for_both_formats
async def test_expired_key_is_refreshed_and_not_reported(server, start, api_format):
    keys = ["first-secret", "second-secret"]
    conversation = await start(api_format, api_key=lambda: keys[0]).run_steps()
    server.limits.expired_keys = list(keys)
    with pytest.raises(ProviderError) as caught:
        await conversation.run_steps()
    assert caught.value.status_code == 401 and "secret" not in str(caught.value)
    keys[0] = "third-secret"
    await conversation.run_steps(2)
    assert list_attempts(server)[-2:] == ["create", "continue"]


async def test_disconnect_and_connection_limit(server, start, monkeypatch):
    conversation = await start("responses").run_steps()
    server.disconnect_websockets()
    await conversation.run_steps()
    server.limits.websocket_seconds = 0
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "create", "continue!", "create!", "plain"]
    server.limits.websocket_seconds = 3600
    monkeypatch.setattr(responses, "MAX_CONNECTION_SECONDS", 0)
    await conversation.run_steps(2)
    assert list_attempts(server)[5:] == ["create", "create"]


@pytest.mark.parametrize("is_known_limit", [True, False])
async def test_oversized_message_uses_http(server, start, monkeypatch, is_known_limit):
    server.limits.max_websocket_message_bytes = 500
    if is_known_limit:
        monkeypatch.setattr(responses, "MAX_MESSAGE_BYTES", 500)
    await start("responses").run_steps(2)
    assert (list_attempts(server), server.handshake_count) == (["plain"] * 2, not is_known_limit)


async def test_full_request_repeats_context_compression(server, start):
    server.limits.context_compression = "enabled"
    conversation = await start("responses").run_steps()
    server.expire_conversations()
    await conversation.run_steps()
    assert server.requests[-1].json["image"] == {"context_compression": "enabled"}


async def test_stalled_socket_times_out(server, start):
    queue_replies(server, StalledReply())
    with pytest.raises(ProviderError, match="Increase `timeout`"):
        await start("responses", timeout=0.2).run_steps()
    await wait_until(lambda: not server.websockets)


@for_both_formats
async def test_abandoned_reply_is_not_continued(server, start, api_format):
    queue_replies(server, "One.", StalledReply(TruncatedReply()))
    conversation = await start(api_format).run_steps()
    async with aclosing(conversation.provider.stream(conversation.request)) as events:
        await anext(events)
    await wait_until(lambda: not server.websockets)
    await conversation.run_steps()
    assert list_attempts(server) == ["create", "continue", "create"]


async def test_sockets_close_at_the_limit_when_idle_and_with_the_provider(
    server, start, monkeypatch
):
    monkeypatch.setattr(SocketSender, "max_checkpoint_count", 2)
    provider = start("responses").provider
    for index in range(4):
        await Conversation(provider, f"Task {index}.").run_steps()
    await wait_until(lambda: len(server.websockets) == 2)
    async with aclosing(provider.stream(Conversation(provider).request)) as events:
        await anext(events)
        await provider.aclose()
        assert isinstance([event async for event in events][-1], Reply)
    await wait_until(lambda: not server.websockets)
    monkeypatch.setattr(SocketSender, "max_idle_seconds", 0.01)
    await Conversation(provider).run_steps()
    await wait_until(lambda: not server.websockets)


@pytest.mark.parametrize(
    ("api_format", "second_attempt"), [("anthropic", "continue"), ("responses", "create")]
)
def test_provider_works_on_successive_event_loops(server, api_format, second_attempt):
    conversation = Conversation(VerifiedProvider(server, api_format))
    for _ in range(2):
        asyncio.run(conversation.run_steps())
    assert list_attempts(server) == ["create", second_attempt]
    asyncio.run(wait_until(lambda: not server.websockets))


FORK_PROGRAM = """
import asyncio, gc, os, sys
from foveate.llm import Request, Turn, resolve_provider
from foveate.core.request import request_reply

resolve_provider(sys.argv[1])
assert not [name for name in sys.modules if "llm.incremental" in name]
provider, turns = resolve_provider(sys.argv[1], incremental=True), []

async def run_step():
    turns.append(Turn("user", ("Hello",)))
    turns.append(Turn("assistant", (await request_reply(provider, Request(turns))).parts))

with asyncio.Runner() as runner:
    runner.run(run_step())
    if not os.fork():
        asyncio.run(run_step())
        asyncio.run(provider.aclose())
        gc.collect()
        os._exit(0)
    assert os.wait()[1] == 0
    runner.run(run_step())
"""


@pytest.mark.slow
@for_both_formats
def test_forked_child_leaves_the_conversation_to_its_parent(server, api_format):
    options = ["-X", "dev", "-W", "ignore::DeprecationWarning"]
    command = [sys.executable, *options, "-c", FORK_PROGRAM, MODEL_BY_API_FORMAT[api_format]]
    process = subprocess.run(command, capture_output=True, text=True)
    errors = [line for line in process.stderr.splitlines() if not line.startswith("Executing <")]
    assert (process.returncode, errors) == (0, [])
    assert list_attempts(server) == ["create", "create", "continue"]


@pytest.mark.parametrize("name", ["openai:gpt-5.4", "azure:gpt-5.4", "foundry:claude-sonnet-4-6"])
async def test_other_providers_of_these_formats(server, name):
    async with resolve_provider(name, incremental=True) as provider:
        await Conversation(provider.copy_for_fallback()).run_steps(2)
    assert list_attempts(server) == ["create", "continue"]
    await wait_until(lambda: not server.websockets)


@pytest.mark.parametrize(
    ("name", "extra_body", "message"),
    [
        ("openai-chat:gpt-5.4", {}, "requires the Responses API"),
        ("groq:llama", {}, "requires the Responses API"),
        ("anthropic:claude-sonnet-4-6", {"thread": {"type": "create"}}, "'thread'"),
        ("openai-responses:gpt-5.4", {"conversation": "conv_1"}, "'conversation'"),
    ],
)
def test_conflicting_settings_are_rejected(name, extra_body, message):
    with pytest.raises(ValueError, match=message):
        resolve_provider(name, incremental=True, extra_body=extra_body)


@pytest.mark.parametrize(
    ("directory", "api_format"), [("anthropic", "anthropic"), ("openai_responses", "responses")]
)
def test_recorded_replies_equal_their_replay(directory, api_format):
    """A vendor's field that the replay omits would turn every request into a full one."""
    codec = resolve_provider(MODEL_BY_API_FORMAT[api_format]).codec
    normalizer = ThreadSender(codec, True) if api_format == "anthropic" else SocketSender(codec, 1)
    normalize_message, results = normalizer.normalize_message, {}
    for path in sorted(get_shared_path("wire/recordings").glob(f"{directory}/*.json")):
        for index, exchange in enumerate(load_exchanges(f"{directory}/{path.stem}")):
            if exchange["status"] != 200 or "error" in path.stem:
                continue
            (decoder := codec.decoder_class()).feed(get_body(exchange))
            parts = decoder.close()[-1].parts
            if not any(isinstance(part, ServerPart) for part in parts):
                stored = normalizer.convert_raw_reply(decoder.get_raw_reply())
                replayed = codec.encode_turn(Turn("assistant", parts))
                results[path.stem, index] = [
                    list(map(normalize_message, messages)) for messages in (stored, replayed)
                ]
    assert len(results) > 15
    assert {key: pair for key, pair in results.items() if pair[0] != pair[1]} == {}
