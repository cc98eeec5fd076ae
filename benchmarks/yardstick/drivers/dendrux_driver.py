import os
from contextlib import asynccontextmanager

from dendrux import Agent, Image, ToolOutput, tool
from dendrux.llm.anthropic import AnthropicProvider


@asynccontextmanager
async def open_agent(url, state_directory, read_screenshot):
    @tool()
    async def screenshot(index: int) -> ToolOutput:
        """Capture the page."""
        return ToolOutput("Captured.", images=[Image.from_bytes(read_screenshot(index))])

    @tool()
    async def lookup(index: int) -> str:
        """Look a record up."""
        return f"record {index} " * 40

    os.environ["ANTHROPIC_BASE_URL"] = url
    async with Agent(
        name="Bench",
        provider=AnthropicProvider(model="claude-sonnet-4-6", api_key="none"),
        prompt="Follow the script.",
        tools=[screenshot, lookup],
        max_iterations=100,
        database_url=f"sqlite+aiosqlite:///{state_directory}/runs.db",
    ) as agent:

        async def run(text, photo, conversation):
            result = await agent.run(
                [text, Image.from_bytes(photo)] if photo else text, runs=conversation or None
            )
            if conversation is not None:
                conversation.append(result.run_id)
            return result.answer

        yield run
