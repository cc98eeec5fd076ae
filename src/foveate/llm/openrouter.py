"""The OpenRouter provider: Chat Completions with extra fields and a model catalogue."""

import asyncio
from contextlib import aclosing, suppress
from typing import Unpack

import msgspec

from foveate.core.profile import Profile
from foveate.core.request import Request
from foveate.llm.codecs.anthropic import CacheSetting, build_cache_control
from foveate.llm.codecs.chat import ChatCodec
from foveate.llm.codecs.decoding import MAX_REPLY_BYTES, JsonObject
from foveate.llm.codecs.encoding import CodecOptions
from foveate.llm.error_classification import AttemptError
from foveate.llm.hosts import Host
from foveate.llm.http_provider import HttpProvider, Route
from foveate.llm.model_profiles import WAV_AND_MP3, ProfileFields, get_model_limits
from foveate.llm.provider_settings import ProviderSettings


class OpenRouterCodec(ChatCodec):
    """Adds OpenRouter's `reasoning` and `cache_control` fields to Chat Completions requests."""

    def __init__(self, options: CodecOptions, host: Host, cache: CacheSetting = None) -> None:
        super().__init__(options, host)
        self._cache_control = build_cache_control(options.model, cache)

    def build_body_fields(self, request: Request, effort: str | None) -> JsonObject:
        fields = super().build_body_fields(request, effort)
        thinking = self.get_thinking(request)
        reasoning: JsonObject = {}
        if effort and thinking:
            reasoning = {"enabled" if thinking is True else "max_tokens": thinking}
        elif effort == "none":
            reasoning = {"enabled": False}
        elif fields["reasoning_effort"]:
            reasoning = {"effort": fields["reasoning_effort"]}
        for system_message in fields["messages"] if self._cache_control else ():
            text = system_message["content"]
            system_message["content"] = [
                {"type": "text", "text": text, "cache_control": self._cache_control}
            ]
        overrides = {
            "reasoning_effort": None,
            "reasoning": reasoning,
            "cache_control": self._cache_control,
        }
        return fields | overrides


class _Architecture(msgspec.Struct):
    input_modalities: list[str] | None = None
    modality: str | None = None
    """The legacy form of `input_modalities`, such as "text+image->text"."""


class _CatalogueEntry(msgspec.Struct):
    id: str
    architecture: _Architecture | None = None
    context_length: int | None = None
    supported_parameters: list[str] | None = None


class _Catalogue(msgspec.Struct):
    data: list[_CatalogueEntry]


class OpenRouterProvider(HttpProvider):
    """A provider for OpenRouter. It reads the model's capabilities from OpenRouter's catalogue.

    Args:
        model: The model id, such as "anthropic/claude-sonnet-4.6".
        cache: Prompt caching: True, False, "5m" or "1h". By default it is enabled for Claude
            models.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host = "openrouter"
    media_type_prefixes = WAV_AND_MP3

    def __init__(
        self, model: str, *, cache: CacheSetting = None, **settings: Unpack[ProviderSettings]
    ) -> None:
        super().__init__(model, **settings)
        self.route = Route(OpenRouterCodec(self.options, self.host, cache), "/chat/completions")
        self._catalogue_limits: ProfileFields | None = None
        self._fetch_task: asyncio.Task[ProfileFields] | None = None

    @property
    def known_profile(self) -> Profile:
        """The model's profile, including the catalogue's data once `profile` has fetched it."""
        defaults = {"vision": "unknown", "pdf": False, "audio_types": ()}
        return self._build_profile(
            get_model_limits(self.model) | defaults | (self._catalogue_limits or {})
        )

    async def profile(self) -> Profile:
        """Fetch the catalogue once and return the profile. If the fetch fails, defaults apply."""
        if self._catalogue_limits is None:
            task, loop = self._fetch_task, asyncio.get_running_loop()
            if task is None or task.get_loop() is not loop or task.cancelled():
                task = self._fetch_task = loop.create_task(self._fetch_catalogue_limits())
            self._catalogue_limits = await asyncio.shield(task)
        return self.known_profile

    async def _fetch_catalogue_limits(self) -> ProfileFields:
        body = bytearray()
        with suppress(AttemptError, TimeoutError, ValueError, RecursionError):
            request = self._stream_response("/models", None, [])
            async with asyncio.timeout(10), aclosing(request) as chunks:
                while len(body) < MAX_REPLY_BYTES and (chunk := await anext(chunks, b"")):
                    body += chunk
            entries = {entry.id: entry for entry in msgspec.json.decode(body, type=_Catalogue).data}
            # A suffix such as ":nitro" selects a route and is not part of the model id.
            if model_entry := entries.get(self.model) or entries.get(self.model.partition(":")[0]):
                return _parse_entry_limits(model_entry)
        return {}


def _parse_entry_limits(entry: _CatalogueEntry) -> ProfileFields:
    limits: ProfileFields = {"context_window": entry.context_length} if entry.context_length else {}
    if entry.supported_parameters:
        limits["tools"] = "tools" in entry.supported_parameters
    architecture = entry.architecture or _Architecture()
    if (
        input_modalities := architecture.input_modalities
        or (architecture.modality or "").partition("->")[0]
    ):
        limits["vision"] = "yes" if "image" in input_modalities else "no"
        limits["pdf"] = "file" in input_modalities
        limits["audio_types"] = WAV_AND_MP3 if "audio" in input_modalities else ()
    return limits
