"""An incremental provider whose every request is compared with a full replay."""

import json

from msgspec.structs import replace

from foveate.llm import Reply, resolve_provider
from tests.llm.common import MODEL_BY_API_FORMAT


def normalize_input(body):
    """Remove what distinguishes a stored output item from its replay, but is not model input."""
    items = []
    for item in body.get("input", ()):
        item = {key: value for key, value in item.items() if key != "status"}
        if item["type"] in ("message", "function_call"):
            item.pop("id", None)
        if "arguments" in item:
            item["arguments"] = json.loads(item["arguments"])
        if item.get("role") == "assistant" and isinstance(item["content"], list):
            item["content"] = "".join(block["text"] for block in item["content"])
        items.append(item)
    return body | {"input": items, "image": None}


class VerifiedProvider:
    """Asserts that the input from which the server generated each reply is the full request."""

    def __init__(self, server, api_format, **settings):
        self.server = server
        self._arguments = MODEL_BY_API_FORMAT.get(api_format, api_format), settings
        self._reference = resolve_provider(self._arguments[0], **settings)
        self.replace_provider()

    def replace_provider(self):
        """Lose all state, as a change of process does."""
        name, settings = self._arguments
        self.provider = resolve_provider(name, incremental=True, **settings)

    async def profile(self):
        return await self.provider.profile()

    async def aclose(self):
        await self.provider.aclose()

    async def stream(self, request):
        # The copies do not share the cached encoding with the provider under test.
        turns = [type(turn)(turn.role, turn.parts) for turn in request.turns]
        expected = json.loads(b"".join(self._reference.codec.encode(replace(request, turns=turns))))
        first_index = len(self.server.requests)
        events = self.provider.stream(request)
        try:
            async for event in events:
                if isinstance(event, Reply):
                    received = self.server.requests[first_index:]
                    inputs = [normalize_input(r.json) for r in received if r.status == 200]
                    assert normalize_input(expected) in inputs
                yield event
        finally:
            await events.aclose()


def list_attempts(server):
    """Return the kind of each request other than a probe, with "!" after one that was rejected."""
    return [
        (request.incremental or "plain") + "!" * (request.status != 200)
        for request in server.requests
        if not is_probe(request)
    ]


def get_last_request(server):
    return next(request for request in reversed(server.requests) if not is_probe(request))


def is_probe(request):
    return request.json.get("max_tokens") == 1
