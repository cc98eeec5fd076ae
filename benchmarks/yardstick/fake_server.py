"""A fake Anthropic Messages API server that drives a tool loop.

The prompt scripts the run: `TOOL=name STEPS=n FIRST=k` requests n calls of that tool,
with index k, k+1, ..., then a final answer. GET /stats reports the traffic since the
previous call. It decodes every image in each run's final request, so that a client
cannot appear faster by sending less.
"""

import base64
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from PIL import Image

SCRIPT = re.compile(rb"TOOL=(\w+) STEPS=(\d+) FIRST=(\d+)")
CALL_ID = re.compile(rb"toolu_(\d{6})")
traffic: dict[str, Any] = {"requests": 0, "wire_bytes": 0, "finals": []}


def build_next_block(body: bytes) -> tuple[dict[str, Any], int]:
    """Return the reply's only content block, and the number of steps that preceded it."""
    script = SCRIPT.search(body)
    if script is None:
        raise web.HTTPBadRequest(text="the prompt contains no script")
    first, steps = int(script[3]), int(script[2])
    last_call = body.rfind(b'"toolu_')
    index = int(CALL_ID.match(body, last_call + 1)[1]) + 1 if last_call >= 0 else first
    if index >= first + steps:
        traffic["finals"].append(body)
        return {"type": "text", "text": "done"}, steps
    call = {"id": f"toolu_{index:06}", "name": script[1].decode(), "input": {"index": index}}
    return {"type": "tool_use", **call}, index - first


def iter_stream_events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    block = message["content"][0]
    if block["type"] == "text":
        empty, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    yield {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}}
    yield {"type": "content_block_start", "index": 0, "content_block": empty}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
        "usage": {"output_tokens": 10},
    }
    yield {"type": "message_stop"}


async def handle_messages(request: web.Request) -> web.Response:
    body = await request.read()
    traffic["requests"] += 1
    traffic["wire_bytes"] += len(body)
    block, steps_done = build_next_block(body)
    message = {
        "id": f"msg_{traffic['requests']}",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-6",
        "content": [block],
        "stop_reason": "end_turn" if block["type"] == "text" else "tool_use",
        "stop_sequence": None,
        # This covers one image per step, because a client may verify that images were counted.
        "usage": {"input_tokens": 1700 * (steps_done + 1), "output_tokens": 10},
    }
    if not re.search(rb'"stream": ?true', body[:4096] + body[-4096:]):
        return web.json_response(message)
    text = "".join(
        f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in iter_stream_events(message)
    )
    return web.Response(text=text, content_type="text/event-stream")


def iter_image_sizes(node: Any) -> Iterator[tuple[int, int]]:
    if isinstance(node, dict) and node.get("type") == "image":
        image = Image.open(io.BytesIO(base64.b64decode(node["source"]["data"], validate=True)))
        image.load()
        yield image.size
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iter_image_sizes(child)


async def handle_stats(_: web.Request) -> web.Response:
    sizes = [size for body in traffic["finals"] for size in iter_image_sizes(json.loads(body))]
    report = {
        "requests": traffic["requests"],
        "wire_mb": traffic["wire_bytes"] / 1e6,
        "images": len(sizes),
        "min_long_side": min((max(size) for size in sizes), default=0),
    }
    traffic.update(requests=0, wire_bytes=0, finals=[])
    return web.json_response(report)


if __name__ == "__main__":
    app = web.Application(client_max_size=32 * 1024 * 1024)
    app.add_routes([web.post("/v1/messages", handle_messages), web.get("/stats", handle_stats)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None)
