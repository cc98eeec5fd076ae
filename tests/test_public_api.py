"""Documented behaviour of the public API that the tests of individual features do not cover."""

import base64
import io
import json
import os
import pickle

import pytest
from PIL import Image as Pillow

import foveate
from foveate import (
    Agent,
    Budget,
    ChatMessage,
    ContextBlock,
    DropPolicy,
    File,
    Finding,
    Image,
    InMemoryBlobStore,
    InvalidMediaError,
    MediaLimitError,
    MediaPolicy,
    MediaRef,
    MockLLM,
    RunStore,
    ToolDecision,
    ToolOutput,
    ToolResult,
    attach,
    tool,
)
from foveate.llm import Profile, Reply
from tests.support.fake_server import ErrorReply, ScriptedReply
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
    make_screenshot_tool,
)


@tool(target="client")
def capture(): ...


@tool(target="human")
def ask(): ...


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite+aiosqlite:///{tmp_path}/app.db"


def get_media_bytes(request):
    return [part.data for part in get_media(request)]


def test_every_byte_source_produces_the_same_attachment():
    encoded = base64.b64encode(make_png())
    for attachment in (
        Image.from_base64(encoded.decode()),
        Image.from_base64(base64.encodebytes(make_png())),
        Image.from_base64(f"data:image/png;base64,{encoded.decode()}"),
        Image.from_bytes(memoryview(make_png())),
        attach(io.BytesIO(make_png())),
    ):
        assert (type(attachment), attachment.data) == (Image, make_png())
    with pytest.raises(InvalidMediaError) as raised:
        Image.from_base64("not base64!")
    assert raised.value.reason == "bad_base64"


def test_only_a_regular_file_is_read(tmp_path):
    for path in (tmp_path, tmp_path / "absent.png", os.devnull):
        with pytest.raises(InvalidMediaError) as raised:
            Image.from_path(path)
        assert raised.value.reason == "path"


async def test_string_that_names_a_file_is_only_text(tmp_path):
    (path := tmp_path / "a.png").write_bytes(make_png())
    await Agent(llm := MockLLM(["done"])).run(["Read", str(path)])
    assert (get_media_bytes(llm.requests[0]), get_text(llm.requests[0])) == ([], f"Read\n{path}")


@pytest.mark.parametrize(
    ("model", "expected_detail"),
    [
        ("openai:gpt-4o", "low"),
        ("openai-responses:gpt-5", "low"),
        ("anthropic:claude-sonnet-4-6", None),
    ],
)
async def test_detail_is_sent_only_to_openai(vendor, model, expected_detail):
    server = vendor()
    async with Agent(model) as agent:
        await agent.run(Image.from_bytes(make_png(), detail="low"))
    assert [image.detail for image in server.requests[0].images] == [expected_detail]


async def test_stream_raises_on_first_iteration_with_the_index_of_the_corrupt_file():
    agent = Agent(MockLLM([]))
    stream = agent.stream(["Compare.", make_image(), Image.from_bytes(make_png()[:200])])
    with pytest.raises(InvalidMediaError) as raised:
        await anext(stream)
    assert raised.value.reason == "corrupt"
    assert (raised.value.index, await agent.store.count_runs()) == (2, 0)


def test_every_error_pickles_with_its_fields():
    errors = [getattr(foveate, name) for name in foveate.__all__ if name.endswith("Error")]
    for error in errors:
        copy = pickle.loads(pickle.dumps(error("Message.", run_id="r")))
        assert isinstance(copy, foveate.FoveateError)
        assert (type(copy), str(copy), copy.run_id) == (error, "Message.", "r")


def test_assistant_messages_and_context_reject_attachments():
    with pytest.raises(ValueError):
        ChatMessage(role="assistant", parts=["Look.", make_image()])
    with pytest.raises(TypeError):
        ContextBlock(make_image())


def test_invalid_context_placement_raises():
    with pytest.raises(ValueError, match="placement"):
        ContextBlock("Prices.", placement="static")


async def test_media_ref_round_trips_as_json_and_is_accepted_as_an_attachment(database_url):
    first = await Agent(MockLLM(["seen"]), database_url=database_url).run(make_image())
    ref = MediaRef.from_dict(json.loads(json.dumps(first.messages[0].media[0].to_dict())))
    assert ref == first.messages[0].media[0]
    return_ref = tool(name="return_ref")(lambda: ToolOutput(parts=[ref]))
    llm = MockLLM([[make_call("return_ref"), make_call("capture")], "done"])
    agent = Agent(llm, tools=[return_ref, capture], database_url=database_url)
    paused = await agent.run(ref, history=[ChatMessage.user(ref), ChatMessage.assistant("Seen.")])
    answer = ToolResult(name="capture", call_id=paused.pending[0].id, parts=(ref,))
    await agent.submit_tool_results(paused.run_id, [answer])
    assert get_media_bytes(llm.requests[1]) == [make_png()] * 4
    with pytest.raises(ValueError, match="sha256"):
        MediaRef.from_dict({"size": 1})


@pytest.mark.parametrize("value", ["Captured.", {"points": 120}, [1, 2], None])
async def test_tool_output_is_encoded_like_a_plain_result(value):
    tools = [tool(name="plain")(lambda: value), tool(name="wrapped")(lambda: ToolOutput(value))]
    await Agent(
        llm := MockLLM([[make_call("plain"), make_call("wrapped")], "done"]), tools=tools
    ).run("Go.")
    plain, wrapped = get_tool_results(llm.requests[1])
    assert plain == wrapped


async def test_substituted_result_attachments_are_validated_and_sent():
    def substitute_result(context):
        data = make_png(5) if context.params["n"] == 1 else make_png()[:200]
        return ToolDecision.substitute(ToolOutput("Cached.", parts=[Image.from_bytes(data)]))

    llm = MockLLM([[make_call("shoot", n=1), make_call("shoot", n=2)], "done"])
    await Agent(llm, tools=[make_screenshot_tool()], before_tool=substitute_result).run("Go.")
    assert [success for success, _ in get_tool_results(llm.requests[1])] == [True, False]
    assert get_media_bytes(llm.requests[1]) == [make_png(5)]


async def test_client_result_passes_through_the_ingest_hook_but_not_the_transform():
    origins = []

    async def record_origin(request):
        origins.append((request.origin, request.tool_name))

    agent = Agent(
        llm := MockLLM([make_call("capture"), "done"]),
        tools=[capture],
        tool_result_transform=lambda context: "Swapped.",
        media=MediaPolicy(ingest_hook=record_origin, ingest_hook_version="1"),
    )
    paused = await agent.run("Go.")
    answer = ToolResult("capture", paused.pending[0].id, json.dumps("Captured."), (make_image(),))
    await agent.submit_tool_results(paused.run_id, [answer])
    assert (origins, get_media_bytes(llm.requests[1])) == (
        [("client_tool", "capture")],
        [make_png()],
    )
    assert get_tool_results(llm.requests[1])[0][1].startswith('"Captured."')


async def test_ingest_hook_error_affects_only_its_file():
    def raise_decode_error(request):
        raise OSError("image file is truncated")

    policy = MediaPolicy(ingest_hook=raise_decode_error, ingest_hook_version="1")
    agent = Agent(
        llm := MockLLM([make_call("shoot", n=1), "done"]),
        tools=[make_screenshot_tool()],
        media=policy,
    )
    result = await agent.run("Go.", history=[ChatMessage.user(make_image())])
    [(success, text)] = get_tool_results(llm.requests[1])
    assert (result.answer, success, get_media_bytes(llm.requests[1])) == ("done", False, [])
    assert "ingest_hook" in text
    with pytest.raises(InvalidMediaError, match="OSError") as raised:
        await agent.run(make_image())
    assert (raised.value.reason, raised.value.__context__) == ("ingest_hook", None)


@pytest.mark.parametrize("version", [None, "", "v" * 101])
def test_ingest_hook_requires_a_version(version):
    with pytest.raises(ValueError, match="ingest_hook_version"):
        MediaPolicy(ingest_hook=print, ingest_hook_version=version)


async def test_resume_accepts_human_input_with_an_image():
    agent = Agent(llm := MockLLM([make_call("ask"), "done"]), tools=[ask])
    paused = await agent.run("Go.")
    await agent.resume(paused.run_id, user_input=["This one.", make_image()])
    assert get_media_bytes(llm.requests[1]) == [make_png()]


async def test_every_run_command_can_be_streamed():
    async def collect_text(stream):
        return "".join([chunk async for chunk in stream.text()])

    pay = tool(approval=True, name="pay")(lambda: "paid")
    script = [
        ["a", make_call("pay")],
        ["b", make_call("capture")],
        ["c", make_call("ask")],
        "d",
        "e",
    ]
    agent = Agent(MockLLM(script), tools=[pay, capture, ask])
    run_id = await agent.create_run("Go.")
    assert await collect_text(agent.resume_stream(run_id)) == "a"
    stream = agent.submit_approval_stream(run_id, approved=True)
    assert await collect_text(stream) == "b"
    answer = ToolResult("capture", stream.result.pending[0].id)
    assert await collect_text(agent.submit_tool_results_stream(run_id, [answer])) == "c"
    assert await collect_text(agent.submit_input_stream(run_id, "Yes.")) == "d"
    assert await collect_text(agent.retry_stream(run_id)) == "e"


async def test_policy_tightened_during_a_pause_omits_the_old_image_and_rejects_a_new_one(
    database_url,
):
    paused = await Agent(MockLLM([make_call("ask")]), tools=[ask], database_url=database_url).run(
        make_image()
    )
    policy = MediaPolicy(fit=False, max_long_side=100)
    agent = Agent(llm := MockLLM(["done"]), tools=[ask], database_url=database_url, media=policy)
    with pytest.raises(MediaLimitError):
        await agent.submit_input(paused.run_id, make_image(2))
    await agent.submit_input(paused.run_id, "Go on.")
    assert (get_media_bytes(llm.requests[0]), "exceeds a limit" in get_text(llm.requests[0])) == (
        [],
        True,
    )


async def test_max_part_bytes_applies_to_tool_files_without_failing_the_run():
    llm = MockLLM([make_call("shoot", n=1), "done"])
    policy = MediaPolicy(fit=False, max_part_bytes=10_000)
    agent = Agent(llm, tools=[make_screenshot_tool(noise=40_000)], media=policy)
    result = await agent.run("Go.")
    assert (get_media_bytes(llm.requests[1]), [notice.code for notice in result.notices]) == (
        [],
        ["policy"],
    )
    with pytest.raises(MediaLimitError) as raised:
        await agent.run(make_image(noise=40_000))
    assert raised.value.scope == "part_bytes"
    exact = Agent(MockLLM(["done"]), media=MediaPolicy(fit=False, max_part_bytes=len(make_png())))
    assert (
        await exact.run(File.from_bytes(make_png(), max_part_bytes=len(make_png())))
    ).notices == []


async def test_anthropic_many_image_limit_raises_before_any_request_when_fit_is_off(vendor):
    server = vendor()
    wide_images = [make_image(n, size=(2100, 40)) for n in range(21)]
    policy = MediaPolicy(fit=False, max_images_per_message=21)
    async with Agent("anthropic:claude-sonnet-4-6", media=policy) as agent:
        with pytest.raises(MediaLimitError) as raised:
            await agent.run(wide_images)
        assert (raised.value.scope, server.requests) == ("many_image_dimension", [])
        await agent.run(wide_images[:20])
    async with Agent("openai:gpt-4o", media=policy) as agent:
        await agent.run(wide_images)
    assert [len(request.images) for request in server.requests] == [20, 21]


async def test_estimated_token_limit_is_not_applied_to_an_unknown_model(vendor):
    server = vendor()
    policy = MediaPolicy(max_estimated_image_tokens_per_request=1)
    async with Agent("vllm:house-model", media=policy) as agent:
        await agent.run(make_image())
    assert len(server.requests[0].images) == 1


async def test_capability_override_sends_images_to_a_text_only_model():
    llm = MockLLM(["done"], image_support="no")
    await Agent(llm, media=MediaPolicy(capability_overrides={"mock": "yes"})).run(make_image())
    assert get_media_bytes(llm.requests[0]) == [make_png()]


async def test_disallowed_animation_raises_before_any_run():
    frames = [Pillow.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    frames[0].save(gif := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    agent = Agent(MockLLM([]), media=MediaPolicy(allow_animated=False))
    with pytest.raises(InvalidMediaError) as raised:
        await agent.run(attach(gif.getvalue()))
    assert (raised.value.reason, await agent.store.count_runs()) == ("animated", 0)


async def test_dropped_user_images_stay_dropped_in_a_retry_and_a_replay():
    policy = MediaPolicy(drop=DropPolicy(keep_recent=1, interval=2, scope="all"))
    turns = [(ChatMessage.user(make_image(n)), ChatMessage.assistant("Seen.")) for n in range(3)]
    agent = Agent(llm := MockLLM(lambda request: "done"), media=policy)
    first = await agent.run(make_image(3), history=[message for turn in turns for message in turn])
    await agent.retry(first.run_id)
    await agent.run("And?", runs=[first.run_id])
    assert [get_media_bytes(request) for request in llm.requests] == [
        [make_png(2), make_png(3)]
    ] * 3
    assert await agent.blobs.read(first.notices[0].media_id) == make_png(0)


async def test_retry_never_resends_a_rejected_image(vendor):
    server = vendor(
        [ScriptedReply(calls=[("shoot", {"n": 1})]), ErrorReply(400, "Could not process image")]
    )
    async with Agent("anthropic:claude-sonnet-4-6", tools=[make_screenshot_tool()]) as agent:
        first = await agent.run("Go.")
        await agent.retry(first.run_id)
    assert [len(request.images) for request in server.requests] == [0, 1, 0, 0]


async def test_one_guardrail_can_warn_about_text_and_images():
    class LogoGuardrail:
        action = "warn"

        async def scan(self, text):
            return [Finding("NAME", 0, 4, 1.0, "Acme")] if text.startswith("Acme") else []

        async def scan_image(self, image):
            return [Finding("LOGO", 0, 0, 1.0, "")]

    agent = Agent(llm := MockLLM(["done"]), guardrails=[LogoGuardrail()])
    result = await agent.run(["Acme's?", make_image()])
    events = await agent.store.read_events(result.run_id)
    entities = {entity for event in events for entity in getattr(event.entry, "entities", ())}
    assert (entities, get_media_bytes(llm.requests[0])) == ({"NAME", "LOGO"}, [make_png()])


async def test_each_tenant_has_its_own_object_with_a_safe_name(database_url):
    bucket = InMemoryBlobStore()
    agent = Agent(MockLLM(lambda request: "done"), database_url=database_url, blob_store=bucket)
    await agent.run(make_image(), tenant_id="Acme / Sales")
    result = await agent.run(make_image())
    sha256 = result.messages[0].media[0].sha256
    names = [key.object_name.split("/") for key in bucket.objects]
    assert [(scope.isalnum(), digest) for scope, digest, _ in names] == [(True, sha256)] * 2
    async with RunStore(database_url, blob_store=bucket) as store:
        assert await store.read_media(result.run_id, sha256) == make_png()
    async with RunStore(database_url) as store:
        with pytest.raises(foveate.StoreError, match="blob_store"):
            await store.blobs.read(sha256)


async def test_custom_provider_is_text_only_by_default():
    class EchoProvider:
        async def profile(self):
            return Profile(vendor="own", model="echo")

        async def stream(self, request):
            yield Reply((request.turns[-1].text,))

    assert (await Agent(EchoProvider()).run("Hello.")).answer == "Hello."
    with pytest.raises(foveate.UnsupportedModalityError):
        await Agent(EchoProvider()).run(make_image())


async def test_mock_records_requests_and_raises_when_exhausted():
    agent = Agent(llm := MockLLM(["done"]))
    assert not llm.exhausted
    await agent.run(["Look.", make_image()])
    [[turn]] = llm.wire_messages
    assert (llm.exhausted, llm.calls_made, turn.media[0].data) == (True, 1, make_png())
    with pytest.raises(IndexError):
        await agent.run("More.")


async def test_budget_can_warn_without_stopping():
    budget = Budget(max_tokens=1, warn_at=(), on_exceed="warn")
    llm = MockLLM([make_call("shoot", n=1), make_call("shoot", n=2), "done"])
    result = await Agent(llm, tools=[make_screenshot_tool()], budget=budget).run("Go.")
    assert (result.answer, [notice.code for notice in result.notices]) == ("done", ["budget"])
    with pytest.raises(ValueError, match="on_exceed"):
        Budget(max_tokens=1, on_exceed="pause")


def test_plain_dict_of_prices_raises_at_construction():
    with pytest.raises(TypeError, match="PriceTable"):
        Agent(MockLLM([]), prices={"mock": foveate.ModelPricing(1, 1)})
