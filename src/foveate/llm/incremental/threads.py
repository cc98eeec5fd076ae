"""Anthropic's message threads."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from foveate.core.messages import ToolCall
from foveate.core.request import Reply, Turn
from foveate.llm.codecs.anthropic import MessagesDecoder
from foveate.llm.codecs.decoding import Decoder, JsonObject
from foveate.llm.codecs.encoding import Codec, encode_json, omit_empty
from foveate.llm.error_classification import AttemptError
from foveate.llm.incremental.checkpoints import Checkpoint
from foveate.llm.incremental.sender import (
    Exchange,
    IncrementalSender,
    MechanismError,
    count_input_tokens,
)

_BETA = "message-threads-2026-08-12"
_UNKNOWN_MESSAGE_ID = "msg_01" + "1" * 22
_UNSUPPORTED_TEXT = "the endpoint does not support message threads."


class ThreadSender(IncrementalSender):
    """Creates and continues threads. `is_vendor_server` is false for a gateway or a platform."""

    reserved_fields = ("thread",)
    betas = (_BETA,)
    max_checkpoint_count = 1024
    max_idle_seconds = 300

    def __init__(self, codec: Codec, is_vendor_server: bool) -> None:
        super().__init__(codec)
        self._is_verified = is_vendor_server

    def build_body(
        self, body: list[bytes], previous_id: str | None, new_turns: Sequence[Turn]
    ) -> list[bytes]:
        if previous_id is None:
            return self._rebuild_body(body, (), {"thread": {"type": "create"}}, None)
        # The thread retains the system prompt and the tools, with their cache breakpoint.
        thread = {"type": "continue", "previous_message_id": previous_id}
        return self._rebuild_body(body, ("system", "tools"), {"thread": thread}, new_turns)

    def create_decoder(self) -> Decoder:
        return MessagesDecoder()

    async def send_body(
        self, exchange: Exchange, decoder: Decoder, body: list[bytes]
    ) -> AsyncGenerator[bytes, None]:
        response = exchange.transport.stream_response(exchange.path, exchange.headers, body)
        try:
            async with aclosing(response) as chunks:
                async for chunk in chunks:
                    yield chunk
        except AttemptError as error:
            if (code := error.provider_code or "").startswith("thread_"):
                is_transient = code != "thread_unsupported_request"
                raise MechanismError(error.text, code=code, transient=is_transient) from None
            # A gateway may fail on a field that it does not know.
            if not (self._has_succeeded or self._is_verified) and error.status_code in (500, 501):
                raise MechanismError(error.text, transient=True) from None
            raise

    def convert_raw_reply(self, raw_reply: JsonObject) -> list[JsonObject]:
        return [{"role": "assistant", "content": raw_reply["content"]}]

    def normalize_message(self, message: JsonObject) -> JsonObject:
        return message | {"content": list(map(_normalize_block, message["content"]))}

    def can_continue(self, checkpoint: Checkpoint, turns: Sequence[Turn], reply_index: int) -> bool:
        # The API may lose a thread at its first image, which would then be uploaded twice.
        return not _has_image(turns[reply_index + 1 :]) or _has_image(turns[: reply_index + 1])

    async def verify_continuation(
        self, exchange: Exchange, new_turns: Sequence[Turn], reply: Reply
    ) -> None:
        """Detect a gateway that discards the `thread` field, from `reply` if possible."""
        assert exchange.checkpoint
        # A continuation declares no tools, so a call shows that the server has retained them.
        if any(isinstance(part, ToolCall) for part in reply.parts):
            return
        count, previous_count = count_input_tokens(reply), exchange.checkpoint.input_token_count
        if 0 < count < previous_count:
            raise MechanismError(_UNSUPPORTED_TEXT, transient=False)
        # Text has at most one token for each byte, so smaller turns cannot account for `count`.
        size = sum(len(data) for turn in new_turns for data in self._codec.get_fragments(turn))
        if not size < previous_count <= count or any(turn.media for turn in new_turns):
            await self._probe_endpoint(exchange)

    async def _probe_endpoint(self, exchange: Exchange) -> None:
        """Raise `MechanismError` unless an unknown message id results in `thread_not_found`."""
        fields = {
            "model": self._codec.options.model,
            "max_tokens": 1,
            "thread": {"type": "continue", "previous_message_id": _UNKNOWN_MESSAGE_ID},
            "messages": [{"role": "user", "content": "."}],
        }
        body = [encode_json(fields)]
        response = exchange.transport.stream_response(exchange.path, exchange.headers, body)
        try:
            async with aclosing(response) as chunks:
                await anext(chunks, None)
        except AttemptError as error:
            if error.provider_code == "thread_not_found":
                return
            if error.status_code not in (400, 404, 422):
                raise MechanismError(error.text, transient=True) from None
        raise MechanismError(_UNSUPPORTED_TEXT, transient=False)


def _normalize_block(block: JsonObject) -> JsonObject:
    is_default_caller = block.get("caller") == {"type": "direct"}
    return omit_empty(block | {"caller": None} if is_default_caller else block)


def _has_image(turns: Sequence[Turn]) -> bool:
    return any(media.kind == "image" for turn in turns for media in turn.media)
