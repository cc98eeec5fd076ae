"""Dumps a store that contains every entry type: `python -m tests.formats.write 2` for version 2.

Run it once, when a schema version is added. Never regenerate the dump of an existing version.
"""

import asyncio
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from foveate import (
    PII,
    Agent,
    ChatMessage,
    Compaction,
    MockLLM,
    ProviderError,
    ToolResult,
    look,
    tool,
)
from foveate.llm import Reasoning, Refusal
from tests.support.fixtures import make_call, make_image, make_screenshot_tool


@tool(target="client")
def capture(): ...


@tool(approval=True)
def pay():
    return "paid"


@tool()
async def stuck():
    await asyncio.Event().wait()


def build_agent(url, script, child_script=(), **options):
    scout = Agent(MockLLM(child_script), name="scout", tools=[capture]).as_tool()
    tools = [make_screenshot_tool(size=(64, 48)), look, capture, pay, stuck, scout]
    return Agent(MockLLM(script), tools=tools, database_url=url, **options)


async def populate_store(url):
    def make_provider_error(kind, limit=None):
        return ProviderError("Refused.", status_code=400, refusal=Refusal(kind, limit))

    async def answer_twice(run):
        while not run.answered:
            await run.call_tools()
            await run.ask_model()
        await run.say("Check it. " * 100)
        await run.ask_model()

    script = [
        [Reasoning("Hm.", {"signature": "s"}), make_call("shoot", n=2)],
        make_provider_error("image_count", 1),
        make_provider_error("bad_media"),
        "Seen. " * 200 + "For <<EMAIL_ADDRESS_1>>.",
        "Checked.",
    ]
    options = {
        "compaction": Compaction(600, MockLLM(lambda request: "In short.")),
        "loop": answer_twice,
        "prompt": "Sign as ben@example.com.",
        "before_model": lambda messages: [*messages, ChatMessage.user("Be brief.")],
    }
    async with build_agent(url, script, guardrails=[PII()], **options) as agent:
        message = ["For ana@example.com:", make_image(1, size=(2400, 90))]
        await agent.run(message, run_id="finished", tenant_id="acme", metadata={"ticket": 7})

    async with build_agent(url, ["Seen.", make_call("capture"), make_call("pay")]) as agent:
        erased = await agent.run(
            [make_image(3, size=(64, 48)), make_image(4, size=(64, 48))], run_id="erased"
        )
        await agent.blobs.purge(erased.messages[0].media[0], reason="asked")
        await agent.run("Capture.", run_id="client", runs=["erased"])
        await agent.run("Pay.", run_id="approval")

    script = [make_call("scout", task="Look."), make_call("pay"), make_call("stuck")]
    async with build_agent(url, script, [make_call("capture"), "Found."]) as agent:
        paused = await agent.run("Go.", run_id="crashed")
        await agent.submit_tool_results("crashed", [ToolResult("capture", paused.pending[0].id)])
        stream = agent.submit_approval_stream("crashed", True)
        while getattr((await anext(stream)).entry, "name", "") != "stuck":
            pass
        await stream.suspend()


if __name__ == "__main__":
    dump_path = Path(__file__).with_name(f"version{sys.argv[1]}.sql")
    with (
        tempfile.TemporaryDirectory() as directory,
        dump_path.open("x", encoding="utf-8") as output,
    ):
        asyncio.run(populate_store(f"sqlite:///{directory}/a"))
        with closing(sqlite3.connect(f"{directory}/a")) as db:
            output.writelines(f"{statement}\n" for statement in db.iterdump())
