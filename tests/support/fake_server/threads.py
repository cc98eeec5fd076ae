"""Anthropic's message threads: the conversations that the server retains between requests."""

import time
from dataclasses import dataclass

from tests.support.fake_server.api_format import require_valid

BETA = "message-threads-2026-08-12"
CREATE_ONLY_FIELDS = "system", "tools"
FIXED_FIELDS = (
    "model",
    "tool_choice",
    "thinking",
    "output_config",
    "context_management",
    "cache_control",
)


@dataclass
class StoredMessage:
    body: dict
    """The full request, with the reply as its last message."""
    owner: str
    fingerprint: list
    has_images: bool
    stored_at: float
    state: str = "available"
    """`available`, `in_flight` or `continued`."""


class ThreadStore:
    def __init__(self):
        self.messages = {}

    def expand_request(self, handler):
        """Replace `request.json` with the full request, and arrange for the reply to be stored."""
        request, limits = handler.request, handler.configured_limits
        if not isinstance(request.json, dict) or "thread" not in request.json:
            return
        body = request.json = dict(request.json)
        thread = body.pop("thread")
        if limits.threads == "discarded":
            return
        request.incremental = thread["type"]
        handler.authenticate_request()
        betas = {beta.strip() for beta in request.headers.get("anthropic-beta", "").split(",")}
        is_known = limits.threads != "unknown" and BETA in betas and "model" in body
        require_valid(is_known, "thread: Extra inputs are not permitted")
        require_valid(
            limits.threads != "unsupported" and "context_management" not in body,
            "This request cannot use a thread.",
            code="thread_unsupported_request",
        )
        owner = request.headers.get("x-api-key") or request.headers.get("authorization")
        fingerprint = [betas, *map(body.get, FIXED_FIELDS)]
        previous = None
        if thread != {"type": "create"}:
            require_valid(
                thread.keys() == {"type", "previous_message_id"} and thread["type"] == "continue",
                "thread: Input does not match any expected type",
            )
            previous = self._find_message(thread["previous_message_id"], owner, body, limits)
            require_valid(
                previous.fingerprint == fingerprint,
                "A field differs from that of the request which created the thread.",
                code="thread_fingerprint_mismatch",
            )
            body |= {k: previous.body[k] for k in CREATE_ONLY_FIELDS if k in previous.body}
            body["messages"] = previous.body["messages"] + body["messages"]
            previous.state = "in_flight"

        def store_reply(message):
            if previous:
                previous.state = "continued"
            reply = {"role": "assistant", "content": message["content"]}
            self.messages[message["id"]] = StoredMessage(
                body | {"messages": [*body["messages"], reply]},
                owner,
                fingerprint,
                bool(request.images),
                time.monotonic(),
            )

        def end_request():
            if previous and previous.state == "in_flight":
                previous.state = "available"

        handler.store_reply, handler.end_request = store_reply, end_request

    def _find_message(self, message_id, owner, body, limits):
        for name in CREATE_ONLY_FIELDS:
            require_valid(name not in body, f"{name}: must be omitted when a thread is continued")
        message = self.messages.get(message_id)
        require_valid(
            message
            and message.owner == owner
            and time.monotonic() - message.stored_at < limits.thread_seconds
            and (message.has_images or not has_image(body["messages"])),
            "The thread was not found.",
            404,
            "thread_not_found",
        )
        for state, code in ("in_flight", "continue_in_flight"), ("continued", "already_continued"):
            require_valid(message.state != state, f"The message is {state}.", code=f"thread_{code}")
        return message


def has_image(value):
    if isinstance(value, dict):
        return value.get("type") == "image" or has_image(value.get("content"))
    return isinstance(value, list) and any(map(has_image, value))
