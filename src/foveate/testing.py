"""A scripted model for testing agents without network access."""

import inspect
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any

from foveate.core.attachments import Attachment
from foveate.core.messages import Reasoning, ToolCall
from foveate.core.profile import WEB_IMAGE_TYPES, Profile, Sizing, Support
from foveate.core.request import Delta, Reply, Request, Turn
from foveate.core.usage import Usage

__all__ = ["MockLLM", "Reply", "ToolCall"]

_Part = str | ToolCall | Reasoning | Attachment
Response = _Part | Sequence[_Part] | Reply | Exception | Callable[[Request], Any]


class MockLLM:
    """A provider that returns scripted responses and records each request.

    Args:
        responses: One response for each request, in order. A response is text, a `ToolCall`, a
            list of those, a complete `Reply`, an exception to raise, or a sync or async function
            that receives the request and returns one of those. A single function in place of the
            list handles every request.
        model: The model name to report.
        image_support: Whether the model supports images: "yes", "no" or "unknown".
        **profile: Fields of the model's `Profile`, such as `pdf=True`.

    Attributes:
        requests: The requests received so far, in order.
    """

    def __init__(
        self,
        responses: Iterable[Response] | Callable[[Request], Any],
        *,
        model: str = "mock",
        image_support: Support = "yes",
        **profile: Any,
    ) -> None:
        self.model = model
        self.requests: list[Request] = []
        self._script = responses if callable(responses) else list(responses)
        defaults: dict[str, Any] = {
            "vision": image_support,
            "image_types": WEB_IMAGE_TYPES,
            "sizing": Sizing(cell=28),
        }
        self.known_profile = Profile(vendor="mock", model=model, **(defaults | profile))

    @property
    def calls_made(self) -> int:
        """The number of requests received so far."""
        return len(self.requests)

    @property
    def exhausted(self) -> bool:
        """Whether every scripted response has been used."""
        return not callable(self._script) and self.calls_made >= len(self._script)

    @property
    def wire_messages(self) -> list[Sequence[Turn]]:
        """The turns of each request, including the bytes of their attachments."""
        return [request.turns for request in self.requests]

    async def profile(self) -> Profile:
        """Return the model's capabilities and limits."""
        return self.known_profile

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Record a request and stream the next scripted response.

        Args:
            request: The request from the agent.

        Yields:
            A delta for each reasoning part and each word of text, then the complete reply.

        Raises:
            IndexError: Every scripted response has been used.
        """
        if self.exhausted:
            raise IndexError(
                f"MockLLM has no response left after {self.calls_made} calls. "
                "Add another item to responses."
            )
        response = self._script if callable(self._script) else self._script[self.calls_made]
        self.requests.append(request)
        if callable(response):
            response = response(request)
            response = await response if inspect.isawaitable(response) else response
        if isinstance(response, Exception):
            raise response
        reply = response if isinstance(response, Reply) else _build_reply(response, request)
        for part in reply.parts:
            if isinstance(part, Reasoning) and part.text:
                yield Delta("reasoning_delta", part.text)
            for word in re.findall(r"\S+\s*|\s+", part) if isinstance(part, str) else ():
                yield Delta("text_delta", word)
        yield reply


def _build_reply(response: Any, request: Request) -> Reply:
    """Build a reply whose synthetic usage is proportional to its size, for testing budgets."""
    parts = tuple(response) if isinstance(response, list | tuple) else (response,)
    input_tokens = sum(len(turn.text) // 4 + 1 + 1000 * len(turn.media) for turn in request.turns)
    usage = Usage(input_tokens + len(request.system) // 4, len(str(parts)) // 4)
    has_calls = any(isinstance(part, ToolCall) for part in parts)
    return Reply(parts, "tool_use" if has_calls else "end_turn", usage)
