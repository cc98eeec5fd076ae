"""Decides whether a request continues a conversation that the server retains, and recovers if not.

The decision depends only on the request. It continues a checkpoint if its headers and encoded body
up to the last assistant turn are those of the checkpoint's request, and that turn has the content
that the server generated. Any eviction, purge, mask or edit therefore results in a full request.
"""

import asyncio
import hashlib
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, ClassVar

import msgspec

from foveate.core.messages import ServerPart, ToolCall
from foveate.core.request import Delta, Reply, Request, ServerToolFiles, Turn
from foveate.llm.authentication import Headers
from foveate.llm.codecs.decoding import Decoder, JsonObject
from foveate.llm.codecs.encoding import Codec, encode_json, prepend_fields
from foveate.llm.codecs.framing import decode_json
from foveate.llm.error_classification import AttemptError, ModelOutputError
from foveate.llm.incremental.checkpoints import Checkpoint, CheckpointStore

if TYPE_CHECKING:
    from foveate.llm.incremental.websocket import WebSocket
    from foveate.llm.transport import Transport

SUSPENSION_SECONDS = 600.0
_MAX_CONSECUTIVE_FAILURES = 3
_MAX_INLINE_HASH_BYTES = 2**21
"""More bytes than this are hashed in a thread, so that the event loop does not stall."""
_COMPLETE_STOP_REASONS = ("end_turn", "tool_use", "pause_turn")
_RETRY_REASON = "The incremental request failed, so the full request is sent."

Events = AsyncGenerator[Delta | Reply, None]


class MechanismError(AttemptError):
    """A failure of the mechanism. If it is not `transient`, the endpoint lacks the mechanism."""


@dataclass(slots=True)
class Exchange:
    """One request, and the means to send it.

    Attributes:
        transport: The HTTP client.
        path: The path of the route.
        headers: The headers, including the credentials.
        send_attempt: Sends a body and decodes the reply. It accepts the keywords `decoder` and
            `send_body`, and is an ordinary POST request without them.
        checkpoint: The checkpoint that the current attempt continues, if any.
        socket: The connection of this request, until a checkpoint takes it over.
        replay_fields: See `Checkpoint`.
    """

    transport: "Transport"
    path: str
    headers: Headers
    send_attempt: Callable[..., Events]
    checkpoint: Checkpoint | None = None
    socket: "WebSocket | None" = None
    replay_fields: JsonObject = field(default_factory=dict)

    def close_socket(self) -> None:
        if socket := self.socket:
            self.socket = None
            socket.close()


class IncrementalSender(ABC):
    """Sends the requests of `codec`. A subclass implements one vendor's mechanism.

    Attributes:
        reserved_fields: The body fields that conflict with the mechanism.
        betas: The values that the mechanism adds to the `anthropic-beta` header.
        max_checkpoint_count: The number of idle conversations that can be continued.
        max_idle_seconds: The time after a reply in which it can be continued.

    Raises:
        ValueError: `extra_body` contains one of `reserved_fields`.
    """

    reserved_fields: ClassVar[tuple[str, ...]]
    betas: ClassVar[tuple[str, ...]] = ()
    max_checkpoint_count: ClassVar[int]
    max_idle_seconds: ClassVar[float]

    def __init__(self, codec: Codec) -> None:
        for name in self.reserved_fields:
            if codec.options.extra_body.get(name) is not None:
                raise ValueError(f"extra_body must not contain {name!r} if incremental=True.")
        self._codec = codec
        self._store = self._create_store()
        self._has_succeeded = False
        self._is_verified = True
        self._failure_count = 0
        self._suspended_until = -math.inf

    @abstractmethod
    def build_body(
        self, body: list[bytes], previous_id: str | None, new_turns: Sequence[Turn]
    ) -> list[bytes]:
        """Convert the full `body`. With `previous_id`, the result contains only `new_turns`."""

    @abstractmethod
    def create_decoder(self) -> Decoder:
        """Return the decoder for a response of the mechanism."""

    @abstractmethod
    def send_body(
        self, exchange: Exchange, decoder: Decoder, body: list[bytes]
    ) -> AsyncGenerator[bytes, None]:
        """Send `body` and yield the response. Raise `MechanismError` where it applies."""

    @abstractmethod
    def convert_raw_reply(self, raw_reply: JsonObject) -> list[JsonObject]:
        """Return the result of `Decoder.get_raw_reply` as the messages of a request."""

    @abstractmethod
    def normalize_message(self, message: JsonObject) -> JsonObject:
        """Remove the differences between a reply and its replay that the model does not receive."""

    def can_continue(self, checkpoint: Checkpoint, turns: Sequence[Turn], reply_index: int) -> bool:
        """Return whether the server can append the turns after `reply_index` to `checkpoint`."""
        return True

    def accepts_body(self, body: list[bytes]) -> bool:
        """Return whether the mechanism can transmit the result of `build_body`."""
        return True

    def get_replay_fields(self, raw_reply: JsonObject) -> JsonObject:
        """Return the `replay_fields` of the checkpoint for `raw_reply`."""
        return {}

    async def verify_continuation(  # noqa: B027
        self, exchange: Exchange, new_turns: Sequence[Turn], reply: Reply
    ) -> None:
        """Raise `MechanismError` if `reply` may have been generated from `new_turns` alone.

        It is called only while `_is_verified` is false, which a subclass can set initially.
        """

    async def aclose(self) -> None:
        """Forget every conversation and close its connection. The sender remains usable."""
        store, self._store = self._store, self._create_store()
        await store.aclose()

    async def send_request(
        self,
        request: Request,
        body: list[bytes],
        transport: "Transport",
        authenticate_request: Callable[[Sequence[str]], Awaitable[tuple[str, Headers]]],
        send_attempt: Callable[..., Events],
    ) -> Events:
        """Send the new turns, or else the full request with the mechanism, or else without it.

        Args:
            request: The request.
            body: The full body of `request`.
            transport: The HTTP client.
            authenticate_request: Returns the path and the headers for a list of betas.
            send_attempt: See `Exchange`.

        Yields:
            Deltas, then one `Reply`.

        Raises:
            AttemptError: The server is unavailable, or has rejected the full request.
        """
        has_failed = was_rejected = False
        # Only probes and summaries have their own output limit, and nothing continues them.
        if not request.max_tokens and time.monotonic() >= self._suspended_until:
            betas = [*self._codec.list_betas(request), *self.betas]
            exchange = Exchange(transport, *await authenticate_request(betas), send_attempt)
            try:
                async with aclosing(self._send_stateful(exchange, request, body)) as events:
                    async for event in events:
                        yield event
                        if isinstance(event, Reply):
                            return
            except AttemptError as error:
                if not isinstance(error, MechanismError) and not self._may_be_unsupported(error):
                    raise
                if isinstance(error, MechanismError) and not error.transient:
                    self._suspended_until = math.inf
                has_failed, was_rejected = True, not error.transient
            finally:
                exchange.close_socket()
            if has_failed:
                yield Delta("retry", _RETRY_REASON)
            body = prepend_fields(body, exchange.replay_fields)
        async with aclosing(send_attempt(body)) as events:
            async for event in events:
                if has_failed and isinstance(event, Reply):
                    self._record_failure(was_rejected)
                yield event

    async def _send_stateful(
        self, exchange: Exchange, request: Request, body: list[bytes]
    ) -> Events:
        """Yield nothing if the mechanism does not apply to this request."""
        turns, store = request.turns, self._store
        digests = [
            hashlib.sha256(encode_json(sorted(exchange.headers.items())) + body[0]).digest(),
            *await self._hash_turns(turns),
        ]
        request_digest = hashlib.sha256(b"".join(digests)).digest()
        new_turns, has_failed = self._claim_checkpoint(exchange, turns, digests), False
        while True:
            previous_id = exchange.checkpoint.reply_id if exchange.checkpoint else None
            full_body = body if previous_id else prepend_fields(body, exchange.replay_fields)
            sent_body = self.build_body(full_body, previous_id, new_turns)
            if not self.accepts_body(sent_body):
                return
            decoder = self.create_decoder()
            events = exchange.send_attempt(
                sent_body,
                decoder=decoder,
                send_body=partial(self.send_body, exchange, decoder),
            )
            try:
                async with aclosing(events):
                    async for event in events:
                        if isinstance(event, Reply):
                            if previous_id and not self._is_verified:
                                await self.verify_continuation(exchange, new_turns, event)
                                self._is_verified = True
                            self._record_reply(previous_id is not None, has_failed)
                            self._add_checkpoint(store, exchange, request_digest, event, decoder)
                        yield event
                return
            except AttemptError as error:
                if (
                    not previous_id
                    or self._may_be_unsupported(error)
                    or _is_server_condition(error)
                ):
                    raise
            # Even a rejection of the content is repeated in full, because its message indexes
            # must refer to the full request. The delta lets the run check for a purge first.
            exchange.close_socket()
            exchange.checkpoint, has_failed = None, True
            yield Delta("retry", _RETRY_REASON)

    async def _hash_turns(self, turns: Sequence[Turn]) -> list[bytes]:
        codec = self._codec
        new_turns = (turn for turn in turns if not codec.is_hashed(turn))
        size = sum(len(fragment) for turn in new_turns for fragment in codec.get_fragments(turn))
        digests = map(codec.hash_turn, turns)
        if size > _MAX_INLINE_HASH_BYTES:
            return await asyncio.to_thread(lambda: list(digests))
        return list(digests)

    def _claim_checkpoint(
        self, exchange: Exchange, turns: Sequence[Turn], digests: list[bytes]
    ) -> Sequence[Turn]:
        """If `turns` continue a checkpoint, move it to `exchange` and return the new turns."""
        indexes = (i for i in reversed(range(len(turns))) if turns[i].role == "assistant")
        if (index := next(indexes, None)) is None:
            return ()
        request_digest = hashlib.sha256(b"".join(digests[: index + 1])).digest()

        @cache
        def hash_reply() -> bytes:
            fragments = self._codec.get_fragments(turns[index])
            return self._hash_messages(decode_json(b"".join((b"[", *fragments, b"]"))))

        if checkpoint := self._store.claim_checkpoint(
            lambda c: c.request_digest == request_digest and c.reply_digest == hash_reply()
        ):
            if self.can_continue(checkpoint, turns, index):
                exchange.checkpoint, exchange.socket = checkpoint, checkpoint.socket
                exchange.replay_fields = checkpoint.replay_fields
                return turns[index + 1 :]
        elif call_id := _find_call_id(turns[index].parts):
            # The conversation has changed, so the server's copy may contain a purged file.
            checkpoint = self._store.claim_checkpoint(lambda c: c.call_id == call_id)
        if checkpoint:
            exchange.replay_fields = checkpoint.replay_fields
            checkpoint.close()
        return ()

    def _add_checkpoint(
        self,
        store: CheckpointStore,
        exchange: Exchange,
        request_digest: bytes,
        reply: Reply,
        decoder: Decoder,
    ) -> None:
        raw_reply = decoder.get_raw_reply()
        if (
            reply.stop_reason not in _COMPLETE_STOP_REASONS
            or any(isinstance(part, ToolCall) and part.error for part in reply.parts)
            or not isinstance(reply_id := raw_reply.get("id"), str)
            or not 0 < len(reply_id) <= 1024
        ):
            return
        checkpoint = Checkpoint(
            reply_id,
            request_digest,
            self._hash_messages(self.convert_raw_reply(raw_reply)),
            _find_call_id(reply.parts),
            count_input_tokens(reply),
            self.get_replay_fields(raw_reply),
            exchange.socket,
        )
        if socket := exchange.socket:
            exchange.socket = None
            socket.close_after(self.max_idle_seconds)
        store.add_checkpoint(checkpoint)

    def _hash_messages(self, messages: list[JsonObject]) -> bytes:
        normalized = list(map(self.normalize_message, messages))
        return hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).digest()

    def _may_be_unsupported(self, error: AttemptError) -> bool:
        """Return whether `error` may mean that the endpoint lacks the mechanism."""
        if error.transient or _is_server_condition(error):
            return False
        if isinstance(error, MechanismError):
            return True
        # An endpoint that does not know the mechanism can reject it with any message. If a gateway
        # discards a field, only a continuation is rejected, for a tool result that has no call.
        if self._has_succeeded and self._is_verified:
            return False
        refusal = error.classify_refusal(("image", "pdf", "audio", "video"))
        return refusal is None or refusal.guessed

    def _record_reply(self, is_continuation: bool, follows_failure: bool) -> None:
        self._has_succeeded = True
        if is_continuation:
            self._failure_count = 0
        elif follows_failure:
            self._record_failure()

    def _record_failure(self, was_rejected: bool = False) -> None:
        """Count a failure that a full request did not have, and suspend a mechanism that fails."""
        self._failure_count += 1
        if was_rejected:
            self._suspended_until = math.inf
        elif not self._has_succeeded or self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
            resume_time = time.monotonic() + SUSPENSION_SECONDS
            self._suspended_until = max(self._suspended_until, resume_time)
            self._failure_count = 0

    def _create_store(self) -> CheckpointStore:
        return CheckpointStore(self.max_checkpoint_count, self.max_idle_seconds)

    def _rebuild_body(
        self,
        body: list[bytes],
        omitted_fields: Collection[str],
        added_fields: JsonObject,
        turns: Sequence[Turn] | None,
    ) -> list[bytes]:
        """Return `body` with other fields, and with only `turns` unless that is None."""
        codec = self._codec
        fields = msgspec.json.decode(body[0] + b"]}", type=dict[str, msgspec.Raw])
        leading_messages = fields.pop(codec.turns_key)
        new_fields = added_fields | {k: v for k, v in fields.items() if k not in omitted_fields}
        new_fields[codec.turns_key] = leading_messages if turns is None else []
        new_body = [encode_json(new_fields).removesuffix(b"]}")]
        if turns is None:
            return new_body + body[1:]
        for turn in turns:
            if fragments := codec.get_fragments(turn):
                codec.append_turn(new_body, None, turn, fragments)
        return [*new_body, b"]}"]


def count_input_tokens(reply: Reply) -> int:
    """Return the size of the request that `reply` answers, or 0 if its usage does not show it."""
    usage = reply.usage
    # With server tools, the usage is the sum over several passes of the model.
    if not usage or any(isinstance(part, ServerPart | ServerToolFiles) for part in reply.parts):
        return 0
    return usage.total_input_tokens


def _is_server_condition(error: AttemptError) -> bool:
    """Return whether `error` calls for new credentials or a delay, whatever the request was."""
    return (
        error.is_credential_rejection
        or error.status_code in (402, 429, 503, 529)
        or error.retry_after is not None
        or isinstance(error, ModelOutputError)
    )


def _find_call_id(parts: Sequence[object]) -> str | None:
    return next((part.id for part in parts if isinstance(part, ToolCall)), None) or None
