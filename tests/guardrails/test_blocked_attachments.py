"""No model, tool or hook can retrieve an attachment that was redacted or purged.

Each access path also runs with an available attachment, to prove that the path otherwise works.
"""

import hashlib
from contextlib import suppress

import pytest
from msgspec.structs import replace
from PIL import Image as Pillow

from foveate import (
    Agent,
    ChatMessage,
    Compaction,
    Image,
    InvalidMediaError,
    MediaPolicy,
    Message,
    MockLLM,
    ToolCall,
    ToolOutput,
    look,
)
from tests.guardrails.helpers import RedPixelGuardrail, dump_requests, get_sent_media
from tests.media.samples import encode_image

_image = Pillow.new("RGB", (200, 200), "green")
_image.paste("red", (0, 0, 50, 50))
DATA = encode_image(_image)
SHA256 = hashlib.sha256(DATA).hexdigest()
ID = f"img_{SHA256[:12]}"
CLEAN_REGION = [0.5, 0.5, 1, 1]


class Conversation:
    """A first run that ingests the image, and a second agent that tries to retrieve it."""

    def __init__(self, state, database_url):
        self.state, self.database_url = state, database_url
        self.is_available = state == "available"

    def make_agent(self, model, **settings):
        guardrails = [RedPixelGuardrail()] if self.state == "redacted" else []
        return Agent(model, guardrails=guardrails, database_url=self.database_url, **settings)

    async def run_first_turn(self, model=None, **settings):
        async with self.make_agent(model or MockLLM(["ok"]), **settings) as agent:
            self.first_result = await agent.run(["Keep this.", Image.from_bytes(DATA)])
            [self.ref] = self.first_result.messages[0].media
            if self.state == "purged":
                assert await agent.blobs.purge(SHA256)

    async def run_next_turn(self, model, **settings):
        async with self.make_agent(model, **settings) as agent:
            return await agent.run("Show it.", runs=[self.first_result.run_id])

    def assert_sent_only_if_available(self, model):
        """An available image is in the latest turn. Any other image is in no turn."""
        assert bool(model.requests[-1].turns[-1].media) is self.is_available
        assert self.is_available or not get_sent_media(model)


@pytest.fixture(params=["available", "redacted", "redacted by a guardrail since removed", "purged"])
async def conversation(request, tmp_path):
    conversation = Conversation(request.param.split()[0], f"sqlite:///{tmp_path}/runs.db")
    await conversation.run_first_turn()
    if request.param.endswith("removed"):
        conversation.state = "guardrail removed"
    return conversation


@pytest.mark.parametrize("selection", [{}, {"region": CLEAN_REGION}, {"id": f" {ID}.0a1b"}])
async def test_access_through_look(conversation, selection):
    model = MockLLM([ToolCall("look", {"id": ID} | selection), "ok"])
    await conversation.run_next_turn(model, tools=[look])
    conversation.assert_sent_only_if_available(model)
    reason = "was deleted" if conversation.state == "purged" else "removed by a guardrail"
    assert conversation.is_available or reason in model.requests[-1].turns[-1].text


async def test_access_through_typed_tool_parameter(conversation):
    received = []

    def print_images(pages: list[Image]):
        received.extend(page.data for page in pages)

    await conversation.run_next_turn(
        MockLLM([ToolCall("print_images", {"pages": [ID]}), "ok"]), tools=[print_images]
    )
    assert received == [DATA] * conversation.is_available


@pytest.mark.parametrize("form", ["reference", "bytes"])
async def test_access_through_tool_that_retained_the_image(conversation, form):
    def return_image():
        return ToolOutput(
            parts=[conversation.ref if form == "reference" else Image.from_bytes(DATA)]
        )

    await conversation.run_next_turn(
        model := MockLLM([ToolCall("return_image"), "ok"]), tools=[return_image]
    )
    conversation.assert_sent_only_if_available(model)


async def test_access_through_subagent(conversation):
    child = MockLLM([ToolCall("look", {"id": ID}), f"It is {ID}."])
    model = MockLLM([ToolCall("helper", {"task": "See.", "attachments": [ID]}), "ok"])
    await conversation.run_next_turn(
        model, tools=[Agent(child, name="helper", tools=[look]).as_tool()]
    )
    assert bool(get_sent_media(child)) is conversation.is_available
    conversation.assert_sent_only_if_available(model)


@pytest.mark.parametrize("form", ["reference", "bytes"])
async def test_access_through_subagent_tool_that_retained_the_image(conversation, form):
    def return_image():
        return conversation.ref if form == "reference" else Image.from_bytes(DATA)

    child = MockLLM([ToolCall("return_image"), f"It is {ID}."])
    model = MockLLM([ToolCall("helper", {"task": "Find it."}), "ok"])
    await conversation.run_next_turn(
        model, tools=[Agent(child, name="helper", tools=[return_image]).as_tool()]
    )
    assert bool(get_sent_media(child)) is conversation.is_available
    conversation.assert_sent_only_if_available(model)


async def test_access_through_describer(conversation):
    def describe_image(request):
        received.append(request.data)
        return "A red corner."

    received = []
    model = MockLLM(
        [ToolCall("look", {"id": ID, "region": CLEAN_REGION}), "ok"], image_support="no"
    )
    await conversation.run_next_turn(
        model, tools=[look], media=MediaPolicy(on_unsupported=describe_image)
    )
    assert (
        received == [DATA] * conversation.is_available
        and ("A red corner." in dump_requests(model)) is conversation.is_available
    )


@pytest.mark.parametrize("state", ["available", "redacted", "purged"])
async def test_access_through_cached_description(tmp_path, state):
    media = MediaPolicy(on_unsupported=lambda request: "A red corner.")
    conversation = Conversation(
        "available" if state == "redacted" else state, f"sqlite:///{tmp_path}/runs.db"
    )
    await conversation.run_first_turn(first := MockLLM(["ok"], image_support="no"), media=media)
    conversation.state = state
    await conversation.run_next_turn(model := MockLLM(["ok"], image_support="no"), media=media)
    assert "A red corner." in dump_requests(first) and (
        "A red corner." in dump_requests(model)
    ) is (state == "available")


@pytest.mark.parametrize("purged", [False, True])
async def test_access_through_summary(tmp_path, purged):
    """A model that copies its input writes the summary before the image is blocked or purged."""
    summarizer = MockLLM(lambda request: request.turns[0].text[-400:])
    settings = {
        "media": MediaPolicy(on_unsupported=lambda request: "A red corner."),
        "compaction": Compaction(2000, summarizer, "Copy."),
        "tools": [look],
        "database_url": f"sqlite:///{tmp_path}/runs.db",
    }
    async with Agent(first_model := MockLLM(["ok", "ok"], image_support="no"), **settings) as agent:
        runs = [(await agent.run(["word " * 1000, Image.from_bytes(DATA)])).run_id]
        runs.append((await agent.run("more " * 800, runs=runs[:])).run_id)
        assert not purged or await agent.blobs.purge(SHA256)
    model = MockLLM([ToolCall("look", {"id": ID}), "ok"], image_support="no")
    async with Agent(
        model, guardrails=[] if purged else [RedPixelGuardrail()], **settings
    ) as agent:
        await agent.run("Show it.", runs=runs)
    assert "A red corner." in dump_requests(first_model) and f"[attachment {ID}]" in dump_requests(
        model
    )
    assert "A red corner." not in dump_requests(model) + dump_requests(
        summarizer
    ) and not get_sent_media(summarizer)


MESSAGE_FACTORIES = {
    "reference": lambda ref: Message("user", (ref,)),
    "renamed": lambda ref: Message("user", (replace(ref, name="other.png"),), origin="tool"),
    "bytes": lambda ref: ChatMessage.user(Image.from_bytes(DATA)),
}


@pytest.mark.parametrize("form", MESSAGE_FACTORIES)
async def test_access_through_before_model_hook(conversation, form):
    model = MockLLM(["ok"])
    try:
        await conversation.run_next_turn(
            model,
            before_model=lambda messages: [*messages, MESSAGE_FACTORIES[form](conversation.ref)],
        )
    except InvalidMediaError as error:
        assert (error.reason, conversation.state, model.calls_made) == ("purged", "purged", 0)
    else:
        conversation.assert_sent_only_if_available(model)


@pytest.mark.parametrize("form", ["reference", "bytes"])
async def test_access_through_custom_loop(conversation, form):
    async def custom_loop(run):
        with suppress(InvalidMediaError):
            await run.say(conversation.ref if form == "reference" else Image.from_bytes(DATA))
        await run.ask_model()

    await conversation.run_next_turn(model := MockLLM(["ok"]), loop=custom_loop)
    conversation.assert_sent_only_if_available(model)


async def test_custom_loop_cannot_suppress_a_block():
    async def custom_loop(run):
        await run.say(Image.from_bytes(DATA))
        for _ in range(3):
            with suppress(Exception):
                await run.ask_model()

    model = MockLLM(lambda request: "ok")
    result = await Agent(model, guardrails=[RedPixelGuardrail("block")], loop=custom_loop).run(
        "Go."
    )
    assert result.status == "blocked" and model.calls_made == 0


async def test_purge_takes_effect_during_a_run():
    async def purge_image():
        await agent.blobs.purge(SHA256)

    model = MockLLM([ToolCall("purge_image"), ToolCall("look", {"id": ID}), "ok"])
    agent = Agent(model, tools=[purge_image, look])
    await agent.run(Image.from_bytes(DATA))
    assert [len(turn.media) for r in model.requests for turn in r.turns] == [1] + [0] * 8


@pytest.mark.parametrize("tool_name", ["look", "print_images"])
async def test_image_that_was_never_sent_is_scanned_in_full_before_access(tool_name):
    received = []

    def print_images(id: Image, region: list[float]):
        received.append(id)

    model = MockLLM([ToolCall(tool_name, {"id": ID, "region": CLEAN_REGION}), "ok"])
    media = MediaPolicy(max_images_per_message=1)
    agent = Agent(
        model,
        tools=[look, print_images],
        guardrails=[guardrail := RedPixelGuardrail()],
        media=media,
    )
    images = [Image.from_bytes(data) for data in (encode_image(Pillow.new("RGB", (60, 60))), DATA)]
    await agent.run("Go.", history=[ChatMessage.user(images), ChatMessage.assistant("ok")])
    assert not received and ID not in {part.id for part in get_sent_media(model)}
    assert [image.origin for image in guardrail.scanned if image.id == ID] == ["user"]
