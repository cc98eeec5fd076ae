from contextlib import asynccontextmanager

import toolnexus as tn


@asynccontextmanager
async def open_agent(url, state_directory, read_screenshot):
    async def screenshot(index: int):
        """Capture the page."""
        return tn.ToolResult(
            "Captured.", False, parts=[tn.image(read_screenshot(index), mime_type="image/png")]
        )

    async def lookup(index: int) -> str:
        """Look a record up."""
        return f"record {index} " * 40

    tools = [tn.define_tool(screenshot), tn.define_tool(lookup)]
    client = tn.create_client(
        base_url=f"{url}/v1",
        style="anthropic",
        model="claude-sonnet-4-6",
        api_key="none",
        system_prompt="Follow the script.",
        max_turns=100,
    )
    async with await tn.create_toolkit(extra_tools=tools, builtins=False) as toolkit:

        async def run(text, photo, conversation):
            prompt = [tn.text(text), tn.image(photo, mime_type="image/jpeg")] if photo else text
            result = await client.run(prompt, toolkit, history=conversation or None)
            if conversation is not None:
                conversation[:] = result.messages
            return result.text

        yield run
