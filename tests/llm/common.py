"""Helpers that build small requests, send them and decode responses."""

import base64
import io
import itertools
import wave

import pypdf
from PIL import Image

from foveate.llm import Media, Request, Turn, resolve_provider
from foveate.llm.codecs.framing import TextFraming

MODEL_BY_API_FORMAT = {
    "anthropic": "anthropic:claude-sonnet-4-6",
    "chat": "openai:gpt-5.4",
    "responses": "openai-responses:gpt-5.4",
    "gemini": "gemini:gemini-3.5-flash",
    "converse": "bedrock:us.amazon.nova-2-lite-v1:0",
}


def make_image_bytes(width=320, height=240, image_format="PNG"):
    Image.new("RGB", (width, height), (200, width % 256, 40)).save(
        buffer := io.BytesIO(), image_format
    )
    return buffer.getvalue()


def make_pdf_bytes(width=200):
    writer = pypdf.PdfWriter()
    writer.add_blank_page(width, 200)
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def make_silent_wav():
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    return buffer.getvalue()


IMAGE = Media("image", "image/png", base64.b64encode(make_image_bytes()), "img_000000000001")
PDF = Media(
    "pdf", "application/pdf", base64.b64encode(make_pdf_bytes()), "doc_000000000002", name="a.pdf"
)
AUDIO = Media("audio", "audio/wav", base64.b64encode(make_silent_wav()), "aud_000000000003")


def make_request(*parts, **fields):
    return Request([Turn("user", parts or ("Hello",))], **fields)


def queue_replies(server, *replies):
    """Make `server` return `replies` in order, and then its default reply."""
    remaining = iter(replies)
    server.replies = lambda request: next(remaining, None)


async def collect_events(model, request=None, **settings):
    """Send one request and return all of its events. The last event is the reply."""
    async with resolve_provider(MODEL_BY_API_FORMAT.get(model, model), **settings) as provider:
        return [event async for event in provider.stream(request or make_request())]


def decode_body(decoder_class, body, split_offsets=(), framing_class=TextFraming):
    """Feed `body` to a new decoder, split at `split_offsets`, and return the events."""
    decoder, events = decoder_class(framing_class()), []
    for start, end in itertools.pairwise([0, *sorted(split_offsets), len(body)]):
        events += decoder.feed(body[start:end])
    return events + decoder.close()


def join_deltas(events, delta_type="text_delta"):
    return "".join(event.text for event in events if getattr(event, "type", "") == delta_type)
