"""How `MediaPolicy` and the model's profile determine what a request contains."""

import logging

import pytest

from foveate import (
    Agent,
    ChatMessage,
    Image,
    InvalidMediaError,
    MediaLimitError,
    MediaPolicy,
    MockLLM,
    ToolCallContext,
    UnsupportedModalityError,
    estimate_image_tokens,
    look,
    tool,
)
from foveate.llm import Sizing
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
    make_screenshot_tool,
)


async def test_unknown_model_receives_images_unless_the_policy_forbids_it(vendor):
    server = vendor()
    async with Agent("vllm:house-model") as agent:
        await agent.run(make_image())
    assert len(server.requests[0].images) == 1
    for policy in (
        {"unknown_capability": "error"},
        {"capability_overrides": {"house-model": "no"}},
    ):
        with pytest.raises(UnsupportedModalityError):
            await Agent("vllm:house-model", media=MediaPolicy(**policy)).run(make_image())
    assert len(server.requests) == 1


async def test_text_only_model_gets_placeholders_and_a_vision_model_gets_the_images_again(tmp_path):
    database_url = f"sqlite:///{tmp_path}/a"
    vision_llm = MockLLM([make_call("shoot", n=2), "one", "three"])
    text_llm = MockLLM(["two"], model="text-only", image_support="no")
    agent = Agent(vision_llm, tools=[make_screenshot_tool()], database_url=database_url)
    first = await agent.run(make_image(1))
    second = await Agent(text_llm, database_url=database_url).run("And?", runs=[first.run_id])
    assert get_media(text_llm.requests[0]) == []
    assert get_text(text_llm.requests[0]).count("is not shown") == 2
    assert [notice.code for notice in second.notices] == ["unsupported"] * 2
    await agent.run("Again.", runs=[first.run_id, second.run_id])
    assert [part.data for part in get_media(vision_llm.requests[-1])] == [make_png(1), make_png(2)]


@pytest.mark.parametrize("origin", ["user", "tool", "history"])
@pytest.mark.parametrize("mode", ["auto", "error", "placeholder", lambda request: "A red kite."])
async def test_unsupported_attachment_handling_depends_on_its_origin(origin, mode):
    llm = MockLLM([make_call("shoot", n=1)] * (origin == "tool") + ["done"], image_support="no")
    agent = Agent(llm, tools=[make_screenshot_tool()], media=MediaPolicy(on_unsupported=mode))
    history = [ChatMessage.user(make_image()), ChatMessage.assistant("Seen.")] * (
        origin == "history"
    )
    run_coroutine = agent.run(make_image() if origin == "user" else "Go.", history=history)
    if (origin, mode) in [("user", "auto"), ("user", "error"), ("tool", "error")]:
        with pytest.raises(UnsupportedModalityError):
            await run_coroutine
    else:
        assert len((await run_coroutine).notices) == 1
        assert ("A red kite." if callable(mode) else "is not shown") in get_text(llm.requests[-1])


async def test_repeated_unsupported_images_log_one_warning(caplog):
    llm = MockLLM([*(make_call("shoot", n=n) for n in range(4)), "done"], image_support="no")
    with caplog.at_level(logging.WARNING, "foveate"):
        result = await Agent(llm, tools=[make_screenshot_tool()]).run("Go.")
    assert (len(caplog.records), len(result.notices)) == (1, 4)


@pytest.mark.parametrize(
    ("policy", "scope"),
    [
        ({"max_images_per_message": 2}, "message_count"),
        ({"max_images_per_request": 2}, "request_count"),
        ({"max_request_image_bytes": 100_000, "fit": False}, "request_bytes"),
        ({"max_estimated_image_tokens_per_request": 200}, "estimated_tokens"),
        ({"max_source_bytes": 1000}, "source_bytes"),
        ({"max_image_bytes": 1000, "fit": False}, "image_bytes"),
        ({"max_long_side": 100, "fit": False}, "image_side"),
        ({"max_pixels": 1000, "fit": False}, "image_pixels"),
    ],
)
async def test_each_limit_raises_with_its_scope_before_any_row_or_request(policy, scope):
    agent = Agent(llm := MockLLM(["unused"]), media=MediaPolicy(**policy))
    with pytest.raises(MediaLimitError) as raised:
        await agent.run([make_image(n, noise=40_000) for n in range(3)])
    assert (raised.value.scope, llm.calls_made, await agent.store.count_runs()) == (scope, 0, 0)


async def test_images_are_compressed_until_they_fit_in_one_request():
    llm = MockLLM(["done"], max_request_bytes=1_000_000)
    result = await Agent(llm).run([make_image(n, size=(600, 400), noise=400_000) for n in range(5)])
    assert len(get_media(llm.requests[0])) == 5
    assert sum(len(part.base64) for part in get_media(llm.requests[0])) < 1_000_000
    assert len({notice.media_id for notice in result.notices}) == 5


async def test_allowed_media_types_accepts_aliases_and_rejects_other_types():
    policy = MediaPolicy(allowed_media_types={"IMAGE/x-png"})
    assert (await Agent(MockLLM(["ok"]), media=policy).run(make_image())).answer == "ok"
    policy = MediaPolicy(allowed_media_types={"image/jpeg"})
    with pytest.raises(InvalidMediaError) as raised:
        await Agent(MockLLM([]), media=policy).run(make_image())
    assert raised.value.reason == "unsupported_type"


async def test_point_on_a_scaled_or_cropped_image_maps_to_the_original():
    points = []

    @tool
    def click(id: str, x: int, y: int, context: ToolCallContext):
        points.append(context.to_original(id, x, y))

    def click_on_crop(request):
        return make_call("click", id=get_tool_results(request)[-1][1][1:].split(",")[0], x=10, y=20)

    script = [
        lambda request: make_call("click", id=get_media(request)[0].id, x=303, y=640),
        lambda request: make_call(
            "look", id=get_media(request)[0].id, region=[0.5, 0.5, 0.75, 0.75]
        ),
        click_on_crop,
        "done",
    ]
    llm = MockLLM(script, sizing=Sizing(1280))
    result = await Agent(llm, tools=[click, look]).run(make_image(size=(1440, 3040)))
    assert "1440x3040 scaled to 606x1280" in get_text(llm.requests[0])
    assert "scaled" in [notice.code for notice in result.notices]
    assert points == [(720, 1520), (730, 1540)]


async def test_image_tokens_are_estimated_from_pixels_rather_than_bytes():
    history = [ChatMessage.user("Remember 42. " * 200), ChatMessage.assistant("I will.")]
    agent = Agent(llm := MockLLM(["done"], context_window=3000))
    large_image = Image.from_bytes(make_png(size=(700, 560), noise=1_000_000))
    result = await agent.run(large_image, history=history)
    assert (result.notices, get_text(llm.requests[0]).count("42")) == ([], 200)
    ref = result.messages[0].media[0]
    assert (
        estimate_image_tokens(ref, provider_family="anthropic", model="claude-sonnet-4-6")
        == 25 * 20
    )
    assert estimate_image_tokens(ref, provider_family="openai", model="house-model") is None
