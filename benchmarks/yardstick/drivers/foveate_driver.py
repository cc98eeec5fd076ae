from contextlib import asynccontextmanager

from foveate import Agent, Image, ToolOutput, tool
from foveate.llm import AnthropicProvider


@asynccontextmanager
async def open_agent(url, state_directory, read_screenshot):
    @tool()
    async def screenshot(index: int) -> ToolOutput:
        """Capture the page."""
        return ToolOutput("Captured.", parts=[Image.from_bytes(read_screenshot(index))])

    @tool()
    async def lookup(index: int) -> str:
        """Look a record up."""
        return f"record {index} " * 40

    async with Agent(
        name="Bench",
        provider=AnthropicProvider(model="claude-sonnet-4-6", api_key="none", base_url=url),
        prompt="Follow the script.",
        tools=[screenshot, lookup],
        max_iterations=100,
        database_url=f"sqlite:///{state_directory}/runs.db",
    ) as agent:

        async def run(text, photo, conversation):
            result = await agent.run(
                [text, Image.from_bytes(photo)] if photo else text, runs=conversation
            )
            if conversation is not None:
                conversation[:] = result.runs
            return result.answer

        yield run
