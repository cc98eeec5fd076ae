"""Tool schemas, argument validation, execution and result encoding."""

import asyncio
import datetime
import sqlite3
import threading
from typing import Literal

import pytest
from pydantic import BaseModel

from foveate import Agent, Audio, Image, MockLLM, ToolCall, ToolCallContext, ToolOutput, tool
from tests.support.fake_server import ScriptedReply
from tests.support.fixtures import get_media, get_tool_results, make_call, make_image, make_png


async def execute_tool(function, **params):
    """Call `function` once through an agent, and return its result as (success, text)."""
    function_tool = function if hasattr(function, "spec") else tool(function)
    llm = MockLLM([ToolCall(function_tool.name, params), "done"])
    assert (await Agent(llm, tools=[function_tool]).run("Go.")).status == "success"
    return get_tool_results(llm.requests[1])[0]


def test_schema_comes_from_type_hints_and_the_docstring():
    @tool()
    def crop(image: Image, side: Literal["l", "r"], context: ToolCallContext, json: int = 3):
        """Crop an image.

        Args:
            side: Which half.
        """

    schema = crop.spec.parameters
    assert crop.spec.description == "Crop an image."
    assert list(schema["properties"]) == ["image", "side", "json"]
    assert schema["required"] == ["image", "side"]
    assert schema["properties"]["image"]["type"] == "string"
    assert schema["properties"]["side"]["description"] == "Which half."


class Place(BaseModel):
    name: str
    since: datetime.date


async def test_arguments_are_validated_and_results_are_json():
    def uppercase_name(place: Place) -> Place:
        return place.model_copy(update={"name": place.name.upper()})

    good = await execute_tool(uppercase_name, place={"name": "zoë", "since": "2020-01-02"})
    assert good == (True, '{"name":"ZOË","since":"2020-01-02"}')
    success, text = await execute_tool(uppercase_name, place={"name": "x"}, extra=1)
    assert not success
    assert "place.since" in text
    assert "extra" in text


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), StopIteration()])
async def test_exception_becomes_a_failed_result(error):
    def raise_error():
        raise error

    success, text = await execute_tool(raise_error)
    assert not success
    assert type(error).__name__ in text


async def test_unknown_tool_result_lists_the_available_tools():
    llm = MockLLM([make_call("nope"), "done"])
    await Agent(llm, tools=[tool(name="real")(lambda: 1)]).run("Go.")
    assert get_tool_results(llm.requests[1]) == [
        (False, "There is no tool named 'nope'. There are: real.")
    ]


async def test_sync_and_async_tools_time_out():
    release_event = threading.Event()

    async def wait_forever():
        await asyncio.Event().wait()

    for function in (wait_forever, lambda: release_event.wait()):
        success, text = await execute_tool(tool(timeout_seconds=0.05, name="slow")(function))
        assert not success
        assert "timed out" in text
    release_event.set()


async def test_parallel_calls_run_concurrently_and_results_keep_call_order():
    barrier = threading.Barrier(3, timeout=120)

    def wait_for_peers(n: int) -> int:
        barrier.wait()
        return n

    llm = MockLLM([[make_call("wait_for_peers", n=n) for n in range(3)], "done"])
    await Agent(llm, tools=[wait_for_peers]).run("Go.")
    assert get_tool_results(llm.requests[1]) == [(True, "0"), (True, "1"), (True, "2")]


@pytest.mark.parametrize("value", [b"\x89PNG", {"shot": [b"raw"]}, iter([b"raw"]), object()])
async def test_bytes_never_become_text(value):
    success, text = await execute_tool(tool(name="odd")(lambda: value))
    assert not success
    assert "not JSON serialisable" in text


async def test_corrupt_image_fails_only_its_own_call():
    @tool
    def shoot(good: bool):
        return [Image.from_bytes(make_png() if good else make_png()[:200])]

    llm = MockLLM([[make_call("shoot", good=False), make_call("shoot", good=True)], "done"])
    result = await Agent(llm, tools=[shoot]).run("Go.")
    assert [success for success, _ in get_tool_results(llm.requests[1])] == [False, True]
    assert len(get_media(llm.requests[1])) == 1
    assert [notice.code for notice in result.notices] == ["unusable"]


async def test_attachment_parameter_resolves_an_id_to_the_original():
    original, received = make_png(size=(3000, 2000)), []

    def save_images(images: list[Image]):
        received.extend(image.data for image in images)

    def play_audio(audio: Audio): ...

    def make_calls(request):
        media_id = get_media(request)[0].id
        return [
            make_call("save_images", images=[media_id]),
            make_call("save_images", images=["img_0"]),
            make_call("play_audio", audio=media_id),
        ]

    llm = MockLLM([make_calls, "done"])
    await Agent(llm, tools=[save_images, play_audio]).run(Image.from_bytes(original))
    assert received == [original]
    assert [success for success, _ in get_tool_results(llm.requests[1])] == [True, False, False]


async def test_id_from_another_conversation_does_not_resolve():
    def save_images(image: Image): ...

    llm = MockLLM(["seen", lambda request: make_call("save_images", image=media_id), "done"])
    agent = Agent(llm, tools=[save_images])
    media_id = (await agent.run(make_image())).messages[0].media[0].id
    await agent.run("Go.")
    [(success, text)] = get_tool_results(llm.requests[-1])
    assert (success, text) == (False, "This conversation has no attachment with that id.")


async def test_method_can_be_a_tool():
    class Counter:
        total = 0

        @tool()
        def add(self, n: int) -> int:
            self.total += n
            return self.total

    assert await execute_tool(Counter().add, n=2) == (True, "2")


async def test_lone_surrogate_is_replaced_before_it_is_stored_or_sent(vendor):
    def return_half_emoji() -> ToolOutput:
        return ToolOutput({"text": "smile \ud83d"}, parts=[])

    server = vendor([ScriptedReply(calls=[("return_half_emoji", {})]), "done"])
    async with Agent("anthropic:claude-sonnet-4-6", tools=[return_half_emoji]) as agent:
        result = await agent.run("Hi \udc00.", metadata={"k": "\ud83d"})
    assert "smile \ufffd" in server.requests[-1].body.decode()
    assert "smile \ufffd" in result.messages[2].text


async def test_lazy_result_is_consumed_on_the_tool_thread_and_may_fail():
    def select_rows():
        return sqlite3.connect(":memory:").execute("SELECT 1, 2")

    def raise_error():
        return {"rows": (1 / n for n in (1, 0))}

    assert await execute_tool(select_rows) == (True, "[[1,2]]")
    assert await execute_tool(raise_error) == (False, "ZeroDivisionError: division by zero")
