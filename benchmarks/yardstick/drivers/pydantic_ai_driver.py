from contextlib import asynccontextmanager

from pydantic_ai import Agent, BinaryContent, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider


@asynccontextmanager
async def open_agent(url, state_directory, read_screenshot):
    async def screenshot(index: int) -> list:
        """Capture the page."""
        return ["Captured.", BinaryContent(read_screenshot(index), media_type="image/png")]

    async def lookup(index: int) -> str:
        """Look a record up."""
        return f"record {index} " * 40

    provider = AnthropicProvider(api_key="none", base_url=url)
    model = AnthropicModel("claude-sonnet-4-6", provider=provider)
    agent = Agent(model, instructions="Follow the script.", tools=[screenshot, lookup])

    async def run(text, photo, conversation):
        prompt = [text, BinaryContent(photo, media_type="image/jpeg")] if photo else text
        result = await agent.run(
            prompt, message_history=conversation, usage_limits=UsageLimits(request_limit=100)
        )
        if conversation is not None:
            conversation[:] = result.all_messages()
        return result.output

    yield run
