"""A real uvicorn server on loopback, and an agent whose behaviour is selected by its input."""

import asyncio
import hashlib
import io
import json
import socket
import ssl
import threading
import time
from contextlib import contextmanager

import httpx
import PIL.Image
import uvicorn
from fastapi import HTTPException

from foveate import Agent, Image, MockLLM, ProviderError, ToolCall, tool
from foveate.core.attachments import MEDIA_ID
from foveate.serve import make_app

# By default every httpx client loads the CA bundle, which is slow and unnecessary for plain HTTP.
CLIENT_OPTIONS = {
    "timeout": 120,
    "trust_env": False,
    "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
}


def make_image(size, colour, format):
    PIL.Image.new("RGB", size, colour).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


PHOTO = make_image((64, 48), "teal", "JPEG")
CHART = make_image((90, 60), "red", "PNG")
PHOTO_SHA = hashlib.sha256(PHOTO).hexdigest()


def authorize_by_header(request):
    if "x-tenant" not in request.headers:
        raise HTTPException(401)
    return request.headers["x-tenant"]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition was false for {timeout_seconds} seconds."
        time.sleep(0.02)


def parse_sse(lines):
    """Yield each server-sent event in `lines` as (id, type, data)."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield fields.get("id"), fields["event"], json.loads(fields["data"])
            fields = {}


@contextmanager
def serve_app(app):
    """Serve an ASGI app in a thread, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


def generate_reply(request):
    """Call the tool NAME for the input "call NAME". By default, list the request's image sizes."""
    last_turn = request.turns[-1]
    sizes = " ".join(f"{ref.width}x{ref.height}" for turn in request.turns for ref in turn.media)
    if last_turn.role == "tool":
        media_ids = MEDIA_ID.findall(last_turn.text)
        return f"made {media_ids[0]} [{sizes}]" if media_ids else f"got {last_turn.text}"
    if last_turn.text.startswith("call "):
        return ToolCall(last_turn.text.split()[1])
    if last_turn.text == "vendor down":
        return ProviderError("The vendor is down.", status_code=500)
    if last_turn.text == "bug":
        return KeyError("a secret")
    return f"{len(request.turns)} turns [{sizes}]"


def make_agent(release_event=None, **agent_options):
    @tool(idempotent=True)
    async def wait():
        """Block until the test sets `release_event`."""
        while not release_event.is_set():
            await asyncio.sleep(0.02)
        return "waited"

    @tool()
    def chart():
        return Image.from_bytes(CHART, name="chart.png")

    @tool(approval=True)
    def pay():
        return "paid"

    @tool(target="client")
    def capture(): ...

    @tool(target="human")
    def ask(): ...

    return Agent(MockLLM(generate_reply), tools=[wait, chart, pay, capture, ask], **agent_options)


@contextmanager
def serve_agent(agent=None, *, agent_options=None, headers=None, **app_options):
    """Serve `agent`, or by default `make_agent(**agent_options)`, and yield an httpx client.

    The client also has the attributes `url`, `agent` and `release_event`.
    """
    release_event = threading.Event()
    agent = agent or make_agent(release_event, **(agent_options or {}))
    with (
        serve_app(make_app(agent, **{"grace_seconds": 0} | app_options)) as url,
        httpx.Client(base_url=url, headers=headers, **CLIENT_OPTIONS) as client,
    ):
        client.url, client.agent, client.release_event = url, agent, release_event
        yield client
