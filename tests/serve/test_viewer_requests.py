"""The viewer's requests, compared with the bodies that the fake server received."""

import asyncio
import base64
import hashlib
import json
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from foveate import (
    PII,
    Agent,
    ChatMessage,
    Compaction,
    ContextBlock,
    DropPolicy,
    FoveateError,
    MediaPolicy,
    MockLLM,
    PromptInjection,
    ProviderError,
    RunStore,
    SecretDetection,
    ToolCall,
    WebFetch,
    attach,
)
from foveate.core.messages import Message
from foveate.core.request_details import Mask, apply_masks, decode_edits, encode_edits
from foveate.llm import AnthropicProvider, FallbackProvider
from foveate.request.history import find_truncation
from foveate.request.turn_builder import TextEdit
from foveate.serve.viewer.text_changes import describe_edit
from tests.media.office_samples import make_docx, make_paragraph
from tests.media.samples import make_pdf
from tests.support.fake_server import ErrorReply, FakeServer, ScriptedReply, VerbatimReply
from tests.support.fixtures import make_image
from tests.support.viewer import (
    EMAIL,
    INJECTION,
    PROMPT,
    dump,
    edit_messages,
    fail,
    open_api,
    read_requests,
    shoot,
)

CORRUPT_IMAGE = attach(b"\x89PNG\r\n\x1a\n")


def call(name, **params):
    return ScriptedReply(calls=[(name, params)])


def join_text(sent, field="text"):
    return "".join(segment.get(field, segment["text"]) for segment in sent["segments"])


def flatten_view(view):
    """Return the role and the text, call or image hash of each part, in order."""
    items = [("system", join_text(view["prompt"]))] if view["prompt"] else []
    for message in view["messages"]:
        role = "assistant" if message["role"] == "assistant" else "user"
        for part in message["parts"]:
            for entry in part.get("renditions", ()):
                items.append((role, join_text(entry["sent"])))
                if entry["rendition"]["kind"] != "text":
                    items.append((role, entry["rendition"]["sha256"]))
            texts = [part.get("text"), part.get("call"), *part.get("sent_notes", ())]
            items += [(role, join_text(sent)) for sent in texts if sent]
            items += [(role, part["reasoning"])] if "reasoning" in part else []
    return items


def flatten_body(body):
    """Return the same list for an Anthropic request, using nothing from foveate."""

    def flatten_blocks(blocks):
        for block in [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks:
            if block["type"] == "tool_result":
                yield from flatten_blocks(block["content"])
            elif block["type"] == "tool_use":
                yield f"{block['name']}({json.dumps(block['input'], separators=(',', ':'))})"
            elif "source" in block:
                yield hashlib.sha256(base64.b64decode(block["source"]["data"])).hexdigest()
            else:
                yield block.get("text", block.get("thinking"))

    items = [("system", text) for text in flatten_blocks(body.get("system", ()))]
    for message in body["messages"]:
        items += [(message["role"], text) for text in flatten_blocks(message["content"])]
    return items


def make_provider(server):
    return AnthropicProvider("claude-sonnet-4-6", api_key="key", base_url=server.url)


async def assert_views_match(store, server, *run_ids):
    async with open_api(store) as get:
        views = await read_requests(get, *run_ids)
    assert len(views) == len(server.requests)
    for view, request in zip(views, server.requests, strict=True):
        assert flatten_view(view) == flatten_body(request.json)
        tools = [(t["name"], t["description"]) for t in view["declarations"].get("tools", ())]
        assert tools == [(t["name"], t["description"]) for t in request.json.get("tools", ())]
        assert view["is_exact"]
    return views


@pytest.mark.parametrize("hook", [None, edit_messages], ids=["plain", "hook"])
@pytest.mark.parametrize("guardrails", [[], [PII()]], ids=["unguarded", "pii"])
async def test_every_attempt_equals_the_body_that_the_server_received(hook, guardrails, tmp_path):
    script = [
        ScriptedReply("Looking.", [("shoot", {"number": n}) for n in (1, 2)], reasoning="Hm."),
        ErrorReply(529, "Overloaded"),
        call("dump", size=88_000, owner="<<EMAIL_ADDRESS_1>>"),
        *(call("shoot", number=number) for number in range(3, 8)),
        "Sent to <<EMAIL_ADDRESS_2>>. " + "Wordy. " * 4000,
        call("dump", size=88_000),
        call("dump", size=88_000),
        ErrorReply(401, "invalid x-api-key"),
    ]
    options = {
        "tools": [shoot, dump],
        "guardrails": guardrails,
        "before_model": hook,
        "media": MediaPolicy(
            drop=DropPolicy(1, 4),
            capability_overrides={"claude-sonnet-4-6": {"context_window": 30_000}},
        ),
        "compaction": Compaction(provider=MockLLM(lambda request: "About <<EMAIL_ADDRESS_1>>.")),
        "database_url": f"sqlite:///{tmp_path}/runs.db",
    }
    question = [f"Ask {EMAIL}.", attach(b"To: eve@example.com", name="a.txt"), make_image(9)]
    context = [ContextBlock(f"Of {EMAIL}", placement="stable"), ContextBlock("Today.")]
    with FakeServer(script, max_images=2) as server:
        async with Agent(make_provider(server), prompt=PROMPT, **options) as agent:
            await agent.run(question, run_id="a", context=context)
        async with Agent(make_provider(server), prompt="Be brief.", **options) as agent:
            with pytest.raises(ProviderError):
                await agent.run(f"Again, for {EMAIL}.", run_id="b", runs=["a"])
            views = await assert_views_match(agent.store, server, "a", "b")
    assert {400, 401, 529} < {request.status for request in server.requests}
    sent = "\n".join(request.text for request in server.requests)
    assert all(text in sent for text in ("left out here", "in short", "to make room"))
    assert (EMAIL in sent) != bool(guardrails)
    assert join_text(views[0]["prompt"], "original") == PROMPT
    reasons = set(re.findall(r'"reason": "(edited|masked|truncated)"', json.dumps(views)))
    assert reasons == {"truncated", *["edited"] * bool(hook), *["masked"] * bool(guardrails)}


async def test_turns_of_a_cached_conversation_equal_the_received_bodies():
    guardrails = [PromptInjection(), SecretDetection()]
    with FakeServer([call("shoot", number=1)]) as server:
        options = {"tools": [shoot], "prompt": "Be brief.", "guardrails": guardrails}
        async with Agent(make_provider(server), **options) as agent:
            for run_id, text in zip(
                "abcde", ["One.", "Two.", INJECTION, "Four.", "Five."], strict=True
            ):
                context = [ContextBlock("Prices.", placement="stable"), ContextBlock(run_id)]
                await agent.run(text, run_id=run_id, conversation_id="c", context=context)
            views = await assert_views_match(agent.store, server, *"abcde")
    assert "[text removed by a guardrail]" in server.requests[-1].text
    assert [view["is_header_new"] for view in views] == [True, False, False, False, False]


async def test_hook_that_drops_reorders_and_adds_messages_is_rebuilt_and_searched():
    added = ChatMessage.user(["Use this style.", make_image(7), attach(EMAIL.encode())])
    hooks = iter(
        [
            lambda messages: None,
            lambda messages: [added, *messages[2:]],
            lambda messages: [*messages[2::-1], *messages[3:]],
            lambda messages: [messages[0], *messages],
        ]
    )
    options = {"guardrails": [PII()], "before_model": lambda messages: next(hooks)(messages)}
    with FakeServer(["ok", call("shoot", number=1), call("shoot", number=2)]) as server:
        async with Agent(make_provider(server), tools=[shoot], **options) as agent:
            await agent.run(f"Ask {EMAIL}.", run_id="a", conversation_id="c")
            await agent.run("Again.", run_id="b", conversation_id="c")
            views = await assert_views_match(agent.store, server, "a", "b")
            async with open_api(agent.store) as get:
                assert await get("steps", run="b", q="this style") == [1]
    assert [view["is_reordered"] for view in views] == [False, False, True, False]


async def test_history_corrections_retry_and_replaced_turns_equal_the_received_bodies():
    script = ["Not JSON.", ErrorReply(401, "invalid x-api-key")]
    history = [ChatMessage.user([f"Screen of {EMAIL}", make_image(1)]), ChatMessage.assistant("ok")]
    options = {"guardrails": [PII()], "before_model": edit_messages, "output_type": list[int]}
    with FakeServer(script) as server:
        async with Agent(make_provider(server), prompt=PROMPT, **options) as agent:
            with pytest.raises(ProviderError):
                await agent.run("Count.", run_id="a", history=history)
            retry_id = (await agent.retry("a")).run_id
            await agent.run("More.", run_id="b", conversation_id="c", runs=[retry_id])
            await agent.with_options(prompt="Be brief.", guardrails=[]).run(
                f"Ask {EMAIL}.", run_id="c", conversation_id="c", replaces_run_id="b"
            )
            await assert_views_match(agent.store, server, "a", retry_id, "b", "c")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["openai:gpt-5.4", "openai-chat:gpt-4o", "gemini:gemini-3.5-flash"]
)
async def test_documents_are_displayed_masked_before_and_after_a_fallback(model, monkeypatch):
    files = [make_docx(make_paragraph(f"To {EMAIL}")), make_pdf(["To ben@example.com"])]
    outage = [ErrorReply(529, "Overloaded", {"retry-after": "0"})] * 2
    with FakeServer([call("shoot", number=1), *outage]) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        provider = FallbackProvider(["anthropic:claude-sonnet-4-6", model])
        async with Agent(provider, tools=[shoot], guardrails=[PII()]) as agent:
            await agent.run(list(map(attach, files)), run_id="r")
            async with open_api(agent.store) as get:
                views = await read_requests(get, "r")
    assert [view["is_exact"] for view in views] == [True] * 4
    for view, request in zip(views, server.requests, strict=True):
        items = [item for role, item in flatten_view(view) if role == "user"]
        assert "To <<EMAIL_ADDRESS_1>>" in items[0] and "To <<EMAIL_ADDRESS_2>>" in items[1]
        assert [i for i in items if i not in request.text] == [p.sha256 for p in request.images]


@pytest.mark.parametrize("guardrails", [[], [PII()]], ids=["unguarded", "pii"])
async def test_fetched_file_is_displayed_as_its_block_contained_it(guardrails):
    data = base64.b64encode(make_pdf([f"To {EMAIL}"])).decode()
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    document = {"type": "document", "source": source}
    result = {"type": "web_fetch_result", "url": "https://example.com/", "content": document}
    content = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}},
        {"type": "web_fetch_tool_result", "tool_use_id": "srvtoolu_1", "content": result},
        {"type": "text", "text": "Done."},
    ]
    reply = VerbatimReply({"content": content, "stop_reason": "end_turn", "usage": {}})
    with FakeServer([reply]) as server:
        async with Agent(make_provider(server), tools=[WebFetch()], guardrails=guardrails) as agent:
            await agent.run("Fetch.", run_id="a")
            await agent.run("Again.", run_id="b", runs=["a"])
            async with open_api(agent.store) as get:
                [view] = await read_requests(get, "b")
    [file] = [part for part in view["messages"][1]["parts"] if "ref" in part]
    sent = server.requests[1].json["messages"][1]["content"][1]["content"]["content"]["source"]
    if guardrails:
        assert (file["renditions"], list(map(join_text, file["sent_notes"]))) == (
            [],
            [sent["data"]],
        )
        assert EMAIL not in sent["data"] and EMAIL in join_text(file["sent_notes"][0], "original")
    else:
        displayed = [(entry["rendition"]["sha256"], entry["label"]) for entry in file["renditions"]]
        assert displayed == [(server.requests[1].pdfs[0].sha256, None)]


async def test_prompt_and_edits_are_stored_once_and_are_in_no_event(tmp_path):
    events, model = [], MockLLM(lambda request: "ok")
    options = {"before_model": edit_messages, "tools": [shoot], "notifiers": [events.append]}
    for run_id in "abc":  # Each agent loads the conversation from the store.
        url = f"sqlite:///{tmp_path}/runs.db"
        async with Agent(model, prompt=PROMPT, database_url=url, **options) as agent:
            await agent.run(f"Screen {run_id}", run_id=run_id, conversation_id="c")
            events += await agent.store.read_events(run_id)
    stored = read_journal(tmp_path)
    assert [stored.count(text) for text in (PROMPT, "Capture the screen", "View a")] == [1, 1, 1]
    assert not any(text in repr(events) for text in (PROMPT, "Portuguese", "View a"))


def read_journal(directory):
    with closing(sqlite3.connect(directory / "runs.db")) as db:
        return "".join(row[0].decode() for row in db.execute("SELECT entry FROM foveate_entries"))


async def test_deleting_a_run_erases_a_hooks_copies_of_its_text(tmp_path):
    def shout(messages):
        return [replace(m, parts=(m.text.upper(),)) for m in messages]

    url = f"sqlite:///{tmp_path}/runs.db"
    async with Agent(MockLLM(lambda request: "ok"), database_url=url) as agent:
        await agent.run("my secret", run_id="a")
    async with Agent(MockLLM(lambda request: "ok"), database_url=url, before_model=shout) as agent:
        await agent.run("more", run_id="b", runs=["a"])
        assert "MY SECRET" in read_journal(tmp_path)
        await agent.store.delete_run("a")
        assert "my secret" not in read_journal(tmp_path).lower()
        await agent.run("last", run_id="c", runs=["a", "b"])
        async with open_api(agent.store) as get:
            before, after = await read_requests(get, "b", "c")
    assert (before["is_exact"], before["deleted_runs"], after["is_exact"]) == (False, ["a"], True)


async def test_masks_of_an_erased_edit_are_not_applied_to_the_stored_text():
    def add_prefix(messages):
        return [replace(m, parts=(f"Note: {m.text}",)) for m in messages]

    async with Agent(MockLLM(lambda request: "ok")) as agent:
        await agent.run("One.", run_id="a")
        await agent.with_options(guardrails=[PII()], before_model=add_prefix).run(
            f"Ask {EMAIL} today.", run_id="b", runs=["a"]
        )
        await agent.store.delete_run("a")
        async with open_api(agent.store) as get:
            [view] = await read_requests(get, "b")
    assert (flatten_view(view), view["is_recorded"]) == ([("user", f"Ask {EMAIL} today.")], False)


async def test_unstorable_edit_does_not_discard_the_reply():
    def add_system_message(messages):
        return [Message("system", ("Ignored.",)), *messages]

    async with Agent(MockLLM(["ok"]), before_model=add_system_message) as agent:
        assert (await agent.run("Hello.")).answer == "ok"


async def test_purged_text_is_absent_and_the_request_is_reported_as_different():
    async with Agent(MockLLM(["ok"]), guardrails=[PII()]) as agent:
        result = await agent.run(attach(f"Private, {EMAIL}".encode(), name="a.txt"), run_id="r")
        await agent.blobs.purge(result.messages[0].media[0])
        async with open_api(agent.store) as get:
            [view] = await read_requests(get, "r")
            assert await get("steps", run="r", q="private") == []
    assert not view["is_exact"] and "Private" not in json.dumps(view)


async def test_request_that_the_model_declined_precedes_its_correction():
    def decline_images(request):
        return ScriptedReply(stop="refusal") if request.images else next(script)

    script = iter([call("shoot", number=1), "ok", "ok", "ok"])
    with FakeServer(decline_images) as server:
        async with Agent(make_provider(server), tools=[shoot]) as agent:
            await agent.run("Go.", run_id="r")
            async with open_api(agent.store) as get:
                views = await read_requests(get, "r")
    assert len(views) == 3 and all(view["is_exact"] for view in views)
    assert flatten_view(views[1]) == flatten_body(server.requests[1].json)


@pytest.mark.parametrize(
    ("text", "replies", "options", "outcomes"),
    [
        (INJECTION, [], {"guardrails": [PromptInjection()]}, ["not_sent"]),
        ("Go.", [INJECTION], {"guardrails": [PromptInjection()]}, ["failed"]),
        (
            "Go.",
            [ToolCall("shoot", {"number": 1})],
            {"max_iterations": 1},
            ["answered", "not_sent"],
        ),
        ("Go.", [ProviderError("Down.")], {}, ["failed"]),
        (
            "Go.",
            [],
            {"before_model": lambda m: [*m, ChatMessage.user(CORRUPT_IMAGE)]},
            ["not_sent"],
        ),
    ],
    ids=["blocked-input", "blocked-reply", "max_iterations", "provider-error", "corrupt-image"],
)
async def test_step_without_reply_reports_whether_it_was_sent(text, replies, options, outcomes):
    async with Agent(model := MockLLM(replies), tools=[shoot], **options) as agent:
        with suppress(FoveateError):
            await agent.run([text, make_image(1)], run_id="r")
        async with open_api(agent.store) as get:
            overview = await get("run", run="r")
            assert len(await read_requests(get, "r")) == len(model.requests)
    assert [step["outcome"] for step in overview["steps"]] == outcomes
    assert overview["step_count"] == outcomes.count("answered")


async def test_cancelled_request_is_recorded_as_sent():
    was_sent = asyncio.Event()

    async def stall(request):
        was_sent.set()
        await asyncio.Event().wait()

    async with Agent(MockLLM(stall)) as agent:
        task = asyncio.create_task(agent.run("Go.", run_id="r"))
        await was_sent.wait()
        await agent.cancel("r")
        await task
        async with open_api(agent.store) as get:
            [view] = await read_requests(get, "r")
    assert (view["is_exact"], view["failures"]) == (True, [])


async def test_version_1_steps_are_reported_as_unrecorded(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((Path(__file__).parents[1] / "formats/version1.sql").read_text("utf-8"))
    async with RunStore(f"sqlite:///{tmp_path}/old.db") as store, open_api(store) as get:
        views = await read_requests(get, "erased", "client", "approval", "crashed")
    assert len(views) > 4 and not any(view["is_recorded"] or view["is_exact"] for view in views)


texts = st.text("ab é\n", max_size=40)


@given(texts, texts, st.lists(st.integers(0, 40), max_size=6, unique=True), st.integers(1, 60))
def test_segments_join_to_both_the_sent_and_the_stored_text(stored, edited, offsets, max_bytes):
    offsets = sorted(offset for offset in offsets if offset <= len(edited))
    masks = tuple(Mask(a, b, "<<X>>") for a, b in zip(offsets[::2], offsets[1::2], strict=False))
    sent = apply_masks(edited, masks)
    if truncation := find_truncation(sent, max_bytes):
        sent = apply_masks(sent, [truncation])
    segments = describe_edit(TextEdit(edited, masks, truncation), stored).segments
    assert "".join(segment.text for segment in segments) == sent
    assert "".join(s.text if s.original is None else s.original for s in segments) == stored


messages = st.lists(st.builds(Message, st.just("user"), st.tuples(texts), st.sampled_from("abc")))


@given(messages, st.data())
def test_edits_round_trip_and_store_no_known_message(known, data):
    edited = data.draw(st.permutations(known + data.draw(messages)))
    items = encode_edits(edited, known)
    assert decode_edits(items, known) == edited
    assert not any(item in known for item in items)


@pytest.mark.parametrize(
    ("script", "options", "expected_count"),
    [
        ([ScriptedReply(calls=[("fail", {})] * 2), call("unknown")], {}, 3),
        ([ErrorReply(529, "Overloaded", {"retry-after": "0"})] * 2, {}, 2),
        ([call("fail"), ErrorReply(401, "invalid x-api-key")], {}, 2),
        (["Not JSON."] * 3, {"output_type": list[int]}, 1),
        ([INJECTION], {"guardrails": [PromptInjection()]}, 1),
    ],
    ids=["tools", "retried", "provider-error", "run-error", "blocked"],
)
async def test_run_list_and_run_page_count_the_same_failures(script, options, expected_count):
    with FakeServer(script) as server:
        async with Agent(make_provider(server), tools=[fail], **options) as agent:
            with suppress(FoveateError):
                await agent.run("Go.", run_id="r")
            async with open_api(agent.store) as get:
                [[row]] = [group["runs"] for group in (await get("runs"))["groups"]]
                overview = await get("run", run="r")
    assert row["failure_count"] == overview["failure_count"] == expected_count
