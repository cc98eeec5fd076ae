"""A strict fake server for the Anthropic, OpenAI, Gemini and Bedrock Converse APIs.

It implements the vendors' documented rules and recorded traffic. It imports nothing from foveate,
so it cannot share a bug with the codecs.

    replies = [ScriptedReply(calls=[("screenshot", {})]), "A heron."]
    with FakeServer(replies, max_images=5) as server:
        ...  # Use server.url, or put server.env in the environment.
    assert server.requests[-1].images[0].size == (1280, 800)

The server listens on a loopback port and has its own thread and event loop, so synchronous tests
and subprocesses can use it. Routes are matched by suffix, so `server.url` works as the base URL
of any vendor, with or without `/v1`, and of Bedrock, Vertex AI and Azure. `POST /token` is an OAuth
token endpoint.

It implements Anthropic's message threads and the Responses API over a WebSocket. For those, the
`json` of a request is the full conversation, and `body` is what the client uploaded.

The model name selects behaviour as it does at the vendor: the image token formula, the context
window, audio support on Chat (a name containing "audio"), Gemini 2 or 3, and on Chat the rules of
DeepSeek, Mistral and OpenRouter (a name containing a slash). Reasoning signatures are stateless,
so one server accepts the signatures of another. Claude's thinking blocks are bound to their
prefix on every model, and may be omitted even in a tool loop.
"""

from tests.support.fake_server.api_format import Limits, ReceivedRequest
from tests.support.fake_server.media import Part
from tests.support.fake_server.script import (
    ErrorReply,
    ScriptedReply,
    StalledReply,
    TruncatedReply,
    VerbatimReply,
)
from tests.support.fake_server.server import FakeServer

__all__ = [
    "ErrorReply",
    "FakeServer",
    "Limits",
    "Part",
    "ReceivedRequest",
    "ScriptedReply",
    "StalledReply",
    "TruncatedReply",
    "VerbatimReply",
]
