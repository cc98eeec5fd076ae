"""The record of the conversations that a server retains. It contains digests, never content."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from foveate.llm.codecs.decoding import JsonObject

if TYPE_CHECKING:
    from foveate.llm.incremental.websocket import WebSocket


@dataclass(slots=True, eq=False)
class Checkpoint:
    """One request and its reply, which the server can continue once.

    Attributes:
        reply_id: The server's id of the reply.
        request_digest: The digest of the headers and of the full body.
        reply_digest: The digest of the reply's content, as the server sent it.
        call_id: The id of the reply's first tool call, if it has one.
        input_token_count: The size of the request as the server reported it, or 0 if unknown.
        replay_fields: The body fields that a full request of this conversation must repeat.
        socket: The connection that contains the conversation, if it is bound to one.
    """

    reply_id: str
    request_digest: bytes
    reply_digest: bytes
    call_id: str | None
    input_token_count: int
    replay_fields: JsonObject
    socket: "WebSocket | None"
    created_at: float = field(default_factory=time.monotonic)
    process_id: int = field(default_factory=os.getpid)

    def close(self) -> None:
        """Let the server discard the conversation, if it is bound to a connection."""
        # A forked child shares the parent's connection, and must leave it open.
        if self.socket and self.process_id == os.getpid():
            self.socket.close()


class CheckpointStore:
    """The `max_count` newest checkpoints that are at most `max_age_seconds` old.

    Threads may share a provider, so each change is one atomic operation on a dict.
    """

    def __init__(self, max_count: int, max_age_seconds: float) -> None:
        self._max_count, self._max_age_seconds = max_count, max_age_seconds
        self._checkpoints: dict[Checkpoint, bool] = {}
        self._is_closed = False

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Retain `checkpoint`, and close those that exceed the limit."""
        self._checkpoints[checkpoint] = True
        for excess in list(self._checkpoints)[: None if self._is_closed else -self._max_count]:
            self._discard_checkpoint(excess)

    def claim_checkpoint(self, is_match: Callable[[Checkpoint], bool]) -> Checkpoint | None:
        """Remove and return a matching checkpoint, so that no other request can continue it."""
        min_created_at, process_id = time.monotonic() - self._max_age_seconds, os.getpid()
        for checkpoint in list(self._checkpoints):
            if checkpoint.created_at < min_created_at or checkpoint.process_id != process_id:
                self._discard_checkpoint(checkpoint)
            elif is_match(checkpoint) and self._checkpoints.pop(checkpoint, False):
                return checkpoint
        return None

    async def aclose(self) -> None:
        """Close every checkpoint, including those that are added later."""
        self._is_closed = True
        checkpoints = list(self._checkpoints)
        for checkpoint in checkpoints:
            self._discard_checkpoint(checkpoint)
        await asyncio.gather(*(c.socket.wait_until_closed() for c in checkpoints if c.socket))

    def _discard_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._checkpoints.pop(checkpoint, False):
            checkpoint.close()
