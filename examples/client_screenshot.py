"""Pause a run for a client-side screenshot, and continue it with a second agent.

python examples/client_screenshot.py                     # a scripted model
python examples/client_screenshot.py --model anthropic:claude-sonnet-4-6
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from foveate import Agent, MockLLM, ToolCall, ToolResult, attach, tool


@tool(target="client")
def screenshot() -> None:
    """Capture what is on the user's screen."""


async def main(model: str | None, database_url: str) -> None:
    first_model = model or MockLLM([ToolCall("screenshot")])
    async with Agent(first_model, tools=[screenshot], database_url=database_url) as first:
        paused = await first.run("Take a screenshot, and tell me what is on my screen.")
    print(f"The first agent paused the run: {paused.status}")

    # The run is stored, so the code below could run hours later on another machine.
    screen = attach(Path(__file__).with_name("receipt.png"))
    results = [ToolResult(call.name, call.id, "Captured.", [screen]) for call in paused.pending]

    second_model = model or MockLLM(["A shop's receipt."])
    async with Agent(second_model, tools=[screenshot], database_url=database_url) as second:
        result = await second.submit_tool_results(paused.run_id, results)
    print(f"Resumed by the second agent: {result.answer}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="vendor:model")
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(parser.parse_args().model, f"sqlite:///{directory}/runs.db"))
