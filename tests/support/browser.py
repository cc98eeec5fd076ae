"""Serves the viewer on a loopback port, and launches headless Chromium."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn
from playwright.async_api import async_playwright

from foveate.serve.viewer import make_viewer
from tests.support import find_program

TOKEN = "viewer-token-for-tests"
CHROMIUM_ARGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@asynccontextmanager
async def serve_viewer(store):
    """Serve the viewer for `store`, and yield a URL that includes the access token."""
    app = make_viewer(store, token=TOKEN)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/#token={TOKEN}"
        finally:
            server.should_exit = True
            await server_task


@asynccontextmanager
async def open_browser(width=1280, height=800, pixel_ratio=1):
    """Yield a page. On exit, fail if it had a script error or a CSP violation."""
    chromium, errors = find_program("chromium"), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGS)
        context = await browser.new_context(
            viewport={"width": width, "height": height}, device_scale_factor=pixel_ratio
        )
        context.set_default_timeout(60_000)
        page = await context.new_page()
        page.on("pageerror", errors.append)
        page.on(
            "console",
            lambda message: "Security Policy" in message.text and errors.append(message.text),
        )
        yield page
        await browser.close()
    assert not errors
