"""The HTTP server: its thread, its routes and the playback of scripted replies."""

import asyncio
import inspect
import json
import re
import threading
import uuid

import msgspec
from aiohttp import web

from tests.support.fake_server.anthropic import Anthropic
from tests.support.fake_server.api_format import (
    Limits,
    ReceivedRequest,
    RequestRejected,
    require_valid,
)
from tests.support.fake_server.bedrock import BedrockInvoke, Converse
from tests.support.fake_server.channels import HttpChannel, SocketChannel
from tests.support.fake_server.chat import Chat
from tests.support.fake_server.gemini import Gemini
from tests.support.fake_server.responses import Responses
from tests.support.fake_server.script import (
    ErrorReply,
    ScriptedReply,
    StalledReply,
    TruncatedReply,
    VerbatimReply,
    make_minimal_instance,
)
from tests.support.fake_server.threads import ThreadStore
from tests.support.fake_server.vertex import VertexAnthropic, VertexGemini

GEMINI_METHOD = r"models/(?P<model>[^/:]+):(generate|(?P<stream>streamGenerate))Content"
CLAUDE_METHOD = r"models/(?P<model>[^/:]+):(raw|streamRaw)Predict"
VERTEX_PARENT = r"/projects/[\w:-]+/locations/[\w-]+"
ROUTES = {
    r"/v1/messages": Anthropic,
    r"/chat/completions": Chat,
    r"/responses": Responses,
    r"/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?": BedrockInvoke,
    r"/model/(?P<model>.+)/converse(?P<stream>-stream)?": Converse,
    rf"/v1{VERTEX_PARENT}/publishers/anthropic/{CLAUDE_METHOD}": VertexAnthropic,
    rf"/v1beta1({VERTEX_PARENT})?/publishers/google/{GEMINI_METHOD}": VertexGemini,
    rf"/v1(beta)?/{GEMINI_METHOD}": Gemini,
}


class FakeServer:
    """A context manager that serves every API format on a loopback port.

    Args:
        replies: A list of replies, or a sync or async function from a `ReceivedRequest` to a
            reply. A reply is a string, `ScriptedReply`, `ErrorReply`, `TruncatedReply` or
            `StalledReply`. Only a valid request consumes one. For `None`, or after the list
            ends, the answer is "ok" or the smallest valid instance of the output schema. An
            exception that the function raises is raised again when the context exits.
        keep_bodies: If false, only the last request retains its bytes, JSON and text, which
            limits memory use in long runs.
        catalogue: The models that `GET /models` returns, in OpenRouter's format.
        **limits: Fields of `Limits`.

    Attributes:
        url: The base URL, which is set when the context is entered.
        requests: A `ReceivedRequest` for every request, including rejected ones.
        limits: The current `Limits`. A test may change them between requests.
        files: The bytes that `GET .../files/ID/content` returns, by file id.
        issued_tokens: The access tokens that `POST /token` has returned.
        websockets: The open WebSocket connections.
        handshake_count: The number of WebSocket handshakes, including rejected ones.
    """

    def __init__(self, replies=(), *, keep_bodies=True, catalogue=(), **limits):
        script = iter(() if callable(replies) else replies)
        self.replies = replies if callable(replies) else lambda request: next(script, None)
        self.keep_bodies = keep_bodies
        self.catalogue = list(catalogue)
        self.limits = Limits(**limits)
        self.requests, self.issued_tokens, self.files = [], [], {}
        self._caches, self._last_prefix, self._script_errors = {}, None, []
        self.websockets, self.handshake_count, self._threads = [], 0, ThreadStore()

    def expire_conversations(self):
        """Discard every thread, and the response that each WebSocket retains."""
        self._threads.messages.clear()
        for channel in list(self.websockets):
            channel.items_by_response_id = {}

    def disconnect_websockets(self):
        """Drop every WebSocket without a close frame."""
        for channel in list(self.websockets):
            if transport := channel.http_request.transport:
                self._loop.call_soon_threadsafe(transport.abort)

    @property
    def env(self):
        """The environment variables that point every provider at this server."""
        local = "OLLAMA", "LLAMACPP", "VLLM"
        hosted = "OPENROUTER", "GROQ", "MISTRAL", "DEEPSEEK"
        return {
            **{f"{name}_BASE_URL": f"{self.url}/v1" for name in (*local, *hosted)},
            **{f"{name}_API_KEY": "standin-key" for name in (*local, *hosted, "AZURE_OPENAI")},
            "AZURE_OPENAI_ENDPOINT": self.url,
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "standin-anthropic-key",
            "OPENAI_API_KEY": "standin-openai-key",
            "ANTHROPIC_FOUNDRY_BASE_URL": self.url,
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url,
            "AWS_BEARER_TOKEN_BEDROCK": "standin-bedrock-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "GOOGLE_VERTEX_BASE_URL": self.url,
            "GOOGLE_CLOUD_PROJECT": "standin-project",
            "GEMINI_API_KEY": "standin-gemini-key",
        }

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="fake-server", daemon=True
        )
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_site(), self._loop).result()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._script_errors:
            raise self._script_errors[0]

    async def _start_site(self):
        server = web.Server(self._handle_request, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle_request(self, http_request):
        if http_request.method == "GET" and http_request.path.endswith("/models"):
            return web.json_response({"data": self.catalogue})
        if file_route := re.search(r"/files/([^/]+)/content$", http_request.path):
            has_key = {"x-api-key", "authorization"} & set(map(str.lower, http_request.headers))
            if has_key and file_route[1] in self.files:
                return web.Response(body=self.files[file_route[1]])
        if http_request.method == "POST" and http_request.path == "/token":
            self.issued_tokens.append(token := f"access-{uuid.uuid4().hex[:16]}")
            return web.json_response({"access_token": token, "expires_in": 3600})
        for pattern, handler_class in ROUTES.items():
            if http_request.method == "POST" and (
                route := re.search(pattern + "$", http_request.path)
            ):
                body = await http_request.content.read()
                channel = HttpChannel(http_request)
                return await self._answer_request(channel, handler_class, route.groupdict(), body)
        if http_request.path.endswith("/responses") and "upgrade" in http_request.headers:
            return await self._serve_websocket(http_request)
        return web.json_response({"error": {"message": "Unknown request URL."}}, status=404)

    async def _serve_websocket(self, http_request):
        self.handshake_count += 1
        if self.limits.websocket_status is None:
            await asyncio.Event().wait()
        handler = Responses(self._make_request(http_request, "responses", {}, b""), self.limits, "")
        try:
            handler.authenticate_request()
            status = self.limits.websocket_status
            require_valid(status == 101, "WebSockets are not available.", status)
        except RequestRejected as rejection:
            return await self._send_error(HttpChannel(http_request), handler, rejection)
        socket = web.WebSocketResponse(max_msg_size=self.limits.max_websocket_message_bytes)
        await socket.prepare(http_request)
        self.websockets.append(channel := SocketChannel(http_request, socket))
        try:
            async for message in socket:
                if message.type == web.WSMsgType.TEXT:
                    await self._answer_request(channel, Responses, {}, message.data.encode())
        finally:
            self.websockets.remove(channel)
        return socket

    async def _answer_request(self, channel, handler_class, route, body):
        request = self._make_request(channel.http_request, handler_class.name, route, body)
        if self.requests and not self.keep_bodies:
            self.requests[-1].discard_body()
        self.requests.append(request)
        handler = handler_class(request, self.limits, uuid.uuid4().hex)
        try:
            if isinstance(channel, SocketChannel):
                channel.expand_request(handler)
            elif handler.name == "anthropic":
                self._threads.expand_request(handler)
            return await self._play_reply(channel, handler)
        except RequestRejected as rejection:
            return await self._send_error(channel, handler, rejection)
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            self._script_errors.append(error)
            rejection = RequestRejected(f"The fake server's script failed: {error!r}")
            return await self._send_error(channel, handler, rejection)
        finally:
            handler.end_request()

    def _make_request(self, http_request, format_name, route, body):
        headers = {name.lower(): value for name, value in http_request.headers.items()}
        request = ReceivedRequest(format_name, http_request.path_qs, headers, body, len(body))
        request.model, request.raw_path = route.get("model", ""), http_request.raw_path
        request.stream = bool(route.get("stream"))
        try:
            request.json = msgspec.json.decode(body)
        except ValueError:
            request.json = None
        return request

    async def _send_error(self, channel, handler, rejection, headers=None):
        handler.request.status, handler.request.error = rejection.status, rejection.message
        headers = handler.make_error_headers(rejection) | (headers or {})
        body = handler.make_error_body(rejection)
        return await channel.send_error(body, rejection.status, headers)

    async def _play_reply(self, channel, handler):
        request = handler.request
        handler.validate_request()
        if (
            request.stream
            and handler.name == "gemini"
            and channel.http_request.query.get("alt") != "sse"
        ):
            raise RequestRejected("The fake server streams only with alt=sse.")
        handler.use_cache(self._caches.setdefault((handler.name, request.model), set()))
        request.repeats_prefix = any(prefix == self._last_prefix for prefix, _ in handler.prefixes)
        self._last_prefix = handler.prefix
        if inspect.isawaitable(reply := self.replies(request)):
            reply = await reply
        match reply:
            case None:
                schema = request.schema
                return await self._send_reply(
                    channel,
                    handler,
                    json.dumps(make_minimal_instance(schema)) if schema else "ok",
                )
            case ErrorReply(status=200) if request.stream:
                request.error = reply.message
                final_event = handler.encode_error_event(
                    RequestRejected(reply.message, 200, reply.code)
                )
                return await self._send_reply(
                    channel, handler, TruncatedReply.reply, TruncatedReply(), final_event
                )
            case ErrorReply():
                rejection = RequestRejected(reply.message, reply.status, reply.code)
                return await self._send_error(channel, handler, rejection, reply.headers)
            case VerbatimReply(body=body):
                request.status = 200
                if isinstance(body, str):
                    return await channel.send_chunks("text/event-stream", [body.encode()])
                return web.json_response(body)
            case TruncatedReply():
                return await self._send_reply(channel, handler, reply.reply, reply)
            case StalledReply():
                if reply.after:
                    await self._send_reply(
                        channel, handler, reply.after.reply, reply.after, is_stalled=True
                    )
                await asyncio.Event().wait()
        return await self._send_reply(channel, handler, reply)

    async def _send_reply(
        self, channel, handler, reply, truncation=None, final_event=b"", is_stalled=False
    ):
        answer = handler.make_response(ScriptedReply(reply) if isinstance(reply, str) else reply)
        if handler.request.stream:
            content_type, (head, tail) = handler.stream_content_type, handler.make_events(answer)
        else:
            body = json.dumps(answer).encode()
            content_type, head, tail = "application/json", [body[:-1]], [body[-1:]]
        if truncation and handler.request.stream:
            head, tail = head[: int(len(head) * truncation.after_fraction)], [final_event]
        elif truncation:
            head, tail = [head[0][: int(len(head[0]) * truncation.after_fraction)]], []
        handler.request.status = 200
        if not truncation:
            handler.store_reply(answer)
        response = await channel.send_chunks(
            content_type, head + tail, is_stalled or not truncation
        )
        if truncation and truncation.abort:
            channel.http_request.transport.close()
        return response
