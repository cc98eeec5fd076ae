"""The Responses API over a WebSocket. Each conversation has its own connection."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress

from foveate.core.request import Turn
from foveate.llm.codecs.decoding import Decoder, JsonObject
from foveate.llm.codecs.encoding import Codec, omit_empty
from foveate.llm.codecs.framing import Framing, decode_json
from foveate.llm.codecs.responses import ResponsesDecoder
from foveate.llm.error_classification import AttemptError, classify_error
from foveate.llm.incremental.checkpoints import Checkpoint
from foveate.llm.incremental.sender import Exchange, IncrementalSender, MechanismError
from foveate.llm.incremental.websocket import WebSocket

MAX_MESSAGE_BYTES = 2**24
"""OpenAI's servers are reported to close the connection after a larger message."""
MAX_CONNECTION_SECONDS = 55 * 60
"""The server closes a connection after 60 minutes, even in the middle of a reply."""
HANDSHAKE_TIMEOUT_SECONDS = 30
"""A proxy may never answer an upgrade, and the timeout for a reply is too long for that."""
_INCONCLUSIVE_STATUSES = (401, 402, 403, 408, 409, 429)


class MessageFraming(Framing):
    """Parses WebSocket messages, each of which is one event."""

    def feed(self, chunk: bytes) -> Iterator[JsonObject]:
        event = decode_json(chunk)
        if event.get("type") != "error":
            yield event
            return
        # The event contains the status and the headers that an HTTP response would have.
        fields = event["error"] if isinstance(event.get("error"), dict) else event
        headers = fields.get("headers") or event.get("headers") or {}
        headers = {name.lower(): str(value) for name, value in headers.items()}
        error = classify_error(event, event.get("status"), headers)
        if (error.provider_code or "").startswith("websocket_"):
            raise MechanismError(error.text, transient=True)
        raise error


class SocketSender(IncrementalSender):
    """Sends `response.create` events. `timeout` is the seconds to wait for each message."""

    reserved_fields = ("type", "previous_response_id", "conversation", "background", "stream_id")
    max_checkpoint_count = 128
    # Some load balancers silently drop a connection that is idle for four minutes.
    max_idle_seconds = 210

    def __init__(self, codec: Codec, timeout: float | None) -> None:
        super().__init__(codec)
        self._timeout = timeout

    def build_body(
        self, body: list[bytes], previous_id: str | None, new_turns: Sequence[Turn]
    ) -> list[bytes]:
        fields = omit_empty({"type": "response.create", "previous_response_id": previous_id})
        return self._rebuild_body(body, ("stream",), fields, new_turns if previous_id else None)

    def accepts_body(self, body: list[bytes]) -> bool:
        return sum(map(len, body)) < MAX_MESSAGE_BYTES

    def create_decoder(self) -> Decoder:
        return ResponsesDecoder(MessageFraming())

    async def send_body(
        self, exchange: Exchange, decoder: Decoder, body: list[bytes]
    ) -> AsyncGenerator[bytes, None]:
        socket = exchange.socket or await _open_socket(exchange)
        try:
            async with asyncio.timeout(self._timeout):
                await socket.send_message(b"".join(body))
            while not decoder.done:
                async with asyncio.timeout(self._timeout):
                    message = await socket.receive_message()
                yield message
        except AttemptError as error:
            raise MechanismError(error.text, transient=True) from None
        except TimeoutError:
            text = f"the WebSocket received no data for {self._timeout} s. Increase `timeout`."
            raise AttemptError(text, transient=True) from None

    def convert_raw_reply(self, raw_reply: JsonObject) -> list[JsonObject]:
        return list(raw_reply["output"])

    def normalize_message(self, message: JsonObject) -> JsonObject:
        item: JsonObject = message | {"status": None}
        if item["type"] == "message":
            item["id"] = None
            if not isinstance(item["content"], str):
                item["content"] = "".join(block.get("text") or "" for block in item["content"])
        elif item["type"] == "function_call":
            item["id"] = None
            with suppress(ValueError, TypeError, KeyError):
                item["arguments"] = decode_json(item["arguments"] or "{}")
        return omit_empty(item)

    def can_continue(self, checkpoint: Checkpoint, turns: Sequence[Turn], reply_index: int) -> bool:
        socket = checkpoint.socket
        assert socket is not None
        return socket.is_usable and time.monotonic() - socket.opened_at < MAX_CONNECTION_SECONDS

    def get_replay_fields(self, raw_reply: JsonObject) -> JsonObject:
        # Without this, a full request may represent the same images differently and miss the cache.
        match raw_reply.get("image"):
            case {"context_compression": "enabled" | "disabled" as value}:
                if "image" not in self._codec.options.extra_body:
                    return {"image": {"context_compression": value}}
        return {}


async def _open_socket(exchange: Exchange) -> WebSocket:
    socket = exchange.socket = WebSocket(exchange.transport, exchange.path, exchange.headers)
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            await socket.wait_until_open()
    except TimeoutError:
        raise MechanismError("the WebSocket handshake timed out.", transient=True) from None
    except AttemptError as error:
        status = error.status_code or 500
        is_unsupported = status == 501 or (status < 500 and status not in _INCONCLUSIVE_STATUSES)
        raise MechanismError(error.text, transient=not is_unsupported) from None
    return socket
