"""Access to profiles and codecs for callers that send the request themselves."""

from collections.abc import Callable
from typing import Any

import msgspec

from foveate.core.errors import ProviderError, UnsupportedModalityError
from foveate.core.profile import Profile
from foveate.core.request import Provider, Turn
from foveate.llm.codecs.anthropic import MessagesCodec
from foveate.llm.codecs.chat import ChatCodec
from foveate.llm.codecs.encoding import Base64Payload, Codec, CodecOptions
from foveate.llm.codecs.gemini import GeminiCodec
from foveate.llm.codecs.responses import ResponsesCodec
from foveate.llm.fallback import to_provider
from foveate.llm.hosts import HOSTS

_CODEC_FACTORIES: dict[str, Callable[[CodecOptions], Codec]] = {
    "messages": MessagesCodec,
    "chat": lambda options: ChatCodec(options, HOSTS["openai"]),
    "responses": ResponsesCodec,
    "gemini": GeminiCodec,
}


async def get_offline_profile(model: str | Provider) -> Profile:
    """Return a model's profile. For a model name, this needs no key and sends no request."""
    provider = to_provider(model, "model")
    known_profile = getattr(provider, "known_profile", None) if isinstance(model, str) else None
    return known_profile or await provider.profile()


def encode_content_blocks(api_format: str, model: str, turn: Turn) -> list[dict[str, Any]]:
    """Return the content of a user turn as JSON data, in the form that the codec sends."""
    try:
        [message] = _CODEC_FACTORIES[api_format](CodecOptions(model)).encode_turn(turn)
    except ProviderError as error:
        modality = error.refusal.modality if error.refusal else None
        raise UnsupportedModalityError(str(error), modality=modality, model=model) from None
    content = message.get("content", message.get("parts"))
    if isinstance(content, str):  # The codecs abbreviate a message that has only text.
        return [{"type": "input_text" if api_format == "responses" else "text", "text": content}]
    blocks: list[dict[str, Any]] = msgspec.to_builtins(content, enc_hook=_format_payload)
    return blocks


def _format_payload(payload: Base64Payload) -> str:
    prefix = f"data:{payload.media.media_type};base64," if payload.as_url else ""
    return prefix + payload.media.base64.decode()
