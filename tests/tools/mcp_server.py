"""A test server built on the MCP SDK. It serves stdio, or HTTP on an inherited socket."""

import base64
import io
import os
import random
import socket
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, ImageContent
from PIL import Image
from starlette.responses import JSONResponse

server = MCPServer("test", instructions=f"Process {os.getpid()}", log_level="CRITICAL")
server.add_tool(lambda: "", name="app_only", meta={"ui": {"visibility": ["app"]}})
server.add_tool(lambda: "", name="app_and_model", meta={"ui": {"visibility": ["app", "model"]}})
if Path("upgraded").exists():
    server.add_tool(lambda: "new", name="upgraded")


@server.tool(name="process.id")
def get_pid() -> str:
    return str(os.getpid())


@server.tool(name="make_image")
def make_image(side: int) -> CallToolResult:
    noise = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    noise.save(buffer := io.BytesIO(), "PNG", compress_level=0)
    data = base64.b64encode(buffer.getvalue()).decode()
    block = ImageContent(data=data, mime_type="image/jpeg")
    return CallToolResult(content=[block], structured_content={"png": data, "side": side})


@server.tool()
def get_result() -> CallToolResult:
    return CallToolResult.model_validate_json(Path("result.json").read_bytes())


@server.tool()
async def sleep_async() -> str:
    await anyio.sleep(60)
    return "late"


typed_characters = []


@server.tool()
async def type_text(text: str) -> str:
    for character in text:
        typed_characters.append(character)
        await anyio.sleep(0.01)
    return "".join(typed_characters)


@server.tool()
async def block_event_loop() -> str:
    time.sleep(60)
    return "late"


@server.tool()
def exit_process() -> str:
    os._exit(1)


@server.tool()
def raise_error(message: str) -> str:
    raise MCPError(-32602, message)


@server.tool()
async def add_tool(context: Context) -> str:
    server.add_tool(lambda: "new", name="added")
    await context.session.send_tool_list_changed()
    await context.notify_tools_changed()
    return "done"


def get_oauth_response(path, headers):
    """Serve the metadata and the token endpoint of the client credentials grant."""
    origin = f"http://{headers[b'host'].decode()}"
    if path == "/token":
        if headers.get(b"authorization") != b"Basic " + base64.b64encode(b"agent:secret-marker"):
            return JSONResponse({"error": "invalid_client"}, 401)
        return JSONResponse({"access_token": "header-marker", "token_type": "Bearer"})
    if "protected-resource" in path:
        return JSONResponse({"resource": f"{origin}/mcp", "authorization_servers": [origin]})
    endpoints = {"authorization_endpoint": f"{origin}/login", "token_endpoint": f"{origin}/token"}
    return JSONResponse({"issuer": origin, "response_types_supported": ["code"], **endpoints})


if len(sys.argv) == 1:
    print("\x1b]0;title\x07starting", file=sys.stderr, flush=True)
    server.run()
else:
    mcp_app = server.streamable_http_app()

    async def handle_request(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = None
        if scope["type"] == "http" and scope["path"].startswith(("/.well-known/", "/token")):
            return await get_oauth_response(scope["path"], headers)(scope, receive, send)
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer header-marker":
            status = 401
        elif "handshake" in sys.argv and headers.get(b"mcp-method") == b"server/discover":
            status = 400  # Imitates a server that predates the stateless protocol.
        if not status:
            return await mcp_app(scope, receive, send)
        await send({"type": "http.response.start", "status": status, "headers": []})
        return await send({"type": "http.response.body"})

    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(handle_request, log_level="critical")).run([listener])
