"""Measures the CPU time and storage of a conversation's turns on SQLite.

    python -m benchmarks.conversation

The provider ignores the request, so the figures exclude sending the body. Samples of the two
lengths alternate, so that machine load affects both equally.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_header, print_row
from foveate import Agent, MockLLM
from foveate.llm import Reply

SAMPLE_COUNT = 40


class ConstantProvider(MockLLM):
    async def stream(self, request):
        yield Reply(("A short answer.",))


async def measure_conversation(option_name):
    runs_by_conversation = {}

    async def measure_turn(agent, name):
        option = {option_name: runs_by_conversation.get(name) if option_name == "runs" else name}
        start = time.process_time()
        runs_by_conversation[name] = (await agent.run("A short question?", **option)).runs
        return 1000 * (time.process_time() - start)

    with tempfile.TemporaryDirectory() as directory:
        agent = Agent(ConstantProvider([]), database_url=f"sqlite:///{directory}/a")
        async with agent:
            for _ in range(1000):
                await measure_turn(agent, "long")
        size = sum(path.stat().st_size for path in Path(directory).iterdir())
        samples = []
        async with agent:
            for index in range(SAMPLE_COUNT):
                first_turns = [await measure_turn(agent, f"short{index}") for _ in range(10)]
                samples.append((first_turns[-1], await measure_turn(agent, "long")))
    early, late = map(statistics.median, zip(*samples, strict=True))
    print_row(f"With `{option_name}=`", f"{early:.1f}", f"{late:.1f}", f"{size / 1e6:.1f}")


if __name__ == "__main__":
    print_header("One text turn on SQLite, CPU ms", "Turn 10", "Turn 1,000", "Stored, MB")
    for name in ("conversation_id", "runs"):
        asyncio.run(measure_conversation(name))
