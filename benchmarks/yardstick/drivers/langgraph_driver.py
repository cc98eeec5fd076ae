import base64
import uuid
from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver


def make_image_block(data, media_type):
    return {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": media_type}


@asynccontextmanager
async def open_agent(url, state_directory, read_screenshot):
    async def screenshot(index: int) -> list:
        """Capture the page."""
        return [
            {"type": "text", "text": "Captured."},
            make_image_block(read_screenshot(index), "image/png"),
        ]

    async def lookup(index: int) -> str:
        """Look a record up."""
        return f"record {index} " * 40

    model = ChatAnthropic(model="claude-sonnet-4-6", api_key="none", base_url=url, max_tokens=4096)
    async with AsyncSqliteSaver.from_conn_string(f"{state_directory}/runs.db") as saver:
        agent = create_agent(
            model, [screenshot, lookup], system_prompt="Follow the script.", checkpointer=saver
        )

        async def run(text, photo, conversation):
            content = (
                [{"type": "text", "text": text}, make_image_block(photo, "image/jpeg")]
                if photo
                else text
            )
            thread_id = uuid.uuid4().hex if conversation is None else "chat"
            config = {"configurable": {"thread_id": thread_id}, "recursion_limit": 300}
            result = await agent.ainvoke(
                {"messages": [{"role": "user", "content": content}]}, config
            )
            return result["messages"][-1].text

        yield run
