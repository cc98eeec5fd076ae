"""The two channels of a reply: an HTTP response, and a WebSocket of the Responses API."""

import json
import time

from aiohttp import web

from tests.support.fake_server.api_format import require_valid


class HttpChannel:
    def __init__(self, http_request):
        self.http_request = http_request

    async def send_error(self, body, status, headers):
        return web.json_response(body, status=status, headers=headers)

    async def send_chunks(self, content_type, chunks, keeps_open=True):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(self.http_request)
        for chunk in filter(None, chunks):
            await response.write(chunk)
        return response


class SocketChannel:
    """One connection, which retains only its latest response, and only until a turn fails."""

    def __init__(self, http_request, socket):
        self.http_request, self.socket = http_request, socket
        self.opened_at = time.monotonic()
        self.items_by_response_id = {}
        self.is_expired = False

    def expand_request(self, handler):
        """Replace `request.json` with the full request, and arrange for the reply to be stored."""
        request = handler.request
        stored, self.items_by_response_id = self.items_by_response_id, {}
        require_valid(isinstance(request.json, dict), "The message is not a JSON object.")
        body = request.json = dict(request.json)
        previous_id = body.pop("previous_response_id", None)
        request.incremental = "continue" if previous_id else "create"
        max_seconds = handler.configured_limits.websocket_seconds
        self.is_expired = time.monotonic() - self.opened_at >= max_seconds
        require_valid(
            not self.is_expired,
            "The connection has reached its time limit. Open a new connection.",
            code="websocket_connection_limit_reached",
        )
        require_valid(body.pop("type", None) == "response.create", "Invalid value for 'type'.")
        for name in body.keys() & {"stream", "background"}:
            require_valid(False, f"Unsupported parameter: '{name}'.", code="unsupported_parameter")
        if previous_id:
            require_valid(
                previous_id in stored,
                f"Previous response with id '{previous_id}' not found.",
                code="previous_response_not_found",
            )
            body["input"] = stored[previous_id] + body["input"]
        body["stream"] = True

        def store_reply(response):
            self.items_by_response_id = {response["id"]: body["input"] + response["output"]}

        handler.store_reply = store_reply

    async def send_error(self, body, status, headers):
        error = body["error"] | ({"headers": headers} if headers else {})
        await self.socket.send_json({"type": "error", "status": status, "error": error})
        if self.is_expired:
            await self.socket.close()

    async def send_chunks(self, content_type, chunks, keeps_open=True):
        """Send each server-sent event in `chunks` as a message. Only a close ends a reply early."""
        event = {}
        for line in b"".join(chunks).splitlines():
            if line.startswith(b"data:"):
                await self.socket.send_json(event := json.loads(line[5:]))
        if not keeps_open and event.get("type") != "error":
            await self.socket.close(code=1011)
