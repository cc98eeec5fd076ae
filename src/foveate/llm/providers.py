"""The providers for the APIs of Anthropic, OpenAI and Google, and for compatible servers."""

from typing import TYPE_CHECKING, ClassVar, Literal, Unpack
from urllib.parse import quote

from foveate.core.request import Request
from foveate.llm.codecs.anthropic import CacheSetting, MessagesCodec
from foveate.llm.codecs.chat import ChatCodec
from foveate.llm.codecs.gemini import GeminiCodec
from foveate.llm.codecs.responses import ResponsesCodec
from foveate.llm.http_provider import HttpProvider, Route
from foveate.llm.model_profiles import WAV_AND_MP3, is_openai_model, requires_responses_api
from foveate.llm.provider_settings import ProviderSettings

if TYPE_CHECKING:
    from foveate.llm.incremental.responses import SocketSender


class AnthropicProvider(HttpProvider):
    """A provider for Anthropic's Messages API and compatible servers.

    Args:
        model: The model name.
        cache: Prompt caching: True, False, "5m" or "1h". By default it is enabled for Claude
            models.
        incremental: Whether to store each conversation at the vendor as a message thread, and to
            send only its new messages.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host = "anthropic"
    # The later API version differs only in rejecting more fields, including `temperature`.
    default_headers: ClassVar = {"anthropic-version": "2023-06-01"}

    def __init__(
        self,
        model: str,
        *,
        cache: CacheSetting = None,
        incremental: bool = False,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        super().__init__(model, **settings)
        self.route = Route(MessagesCodec(self.options, cache), "/v1/messages")
        if incremental:
            from foveate.llm.incremental.threads import ThreadSender

            is_vendor_server = self._netloc == "api.anthropic.com"
            self._incremental_sender = ThreadSender(self.codec, is_vendor_server)


class OpenAIProvider(HttpProvider):
    """A provider for OpenAI's Chat Completions API and compatible servers.

    Chat Completions rejects tools for OpenAI's newer reasoning models. This provider uses the
    Responses API for them at OpenAI and Azure, and at any server whose error requests it. With
    `host=HOSTS["openai-chat"]` it always uses Chat Completions.

    Args:
        model: The model name.
        cache_key: The `prompt_cache_key`. On OpenAI's own server, the default is a hash of the
            system prompt and tools.
        incremental: Whether to use the Responses API over a WebSocket, and to send only the new
            items of each conversation.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, a setting is invalid, or `incremental` is set for a host
            without the Responses API.
    """

    default_host = "openai"
    media_type_prefixes = WAV_AND_MP3

    def __init__(
        self,
        model: str,
        *,
        cache_key: str | None = None,
        incremental: bool = False,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        super().__init__(model, **settings)
        options, is_openai = self.options, self._is_openai_server
        self.route = Route(
            ChatCodec(options, self.host, cache_key or is_openai), "/chat/completions"
        )
        self._responses_route = None
        # Azure's deployment URLs have no Responses route.
        if self.host.has_responses_api and "/deployments/" not in self._base_path:
            codec = ResponsesCodec(options, is_openai, cache_key or is_openai)
            self._responses_route = Route(codec, "/responses")
            has_reasoning = options.effort != "none" and bool(options.effort or options.thinking)
            is_known_server = (
                is_openai
                or self.host.vendor == "azure"
                or self._netloc.endswith((".api.openai.com", ".azure.com"))
            )
            if is_known_server and requires_responses_api(model, has_reasoning):
                self.route = self._responses_route
        if incremental:
            if self._responses_route is None:
                raise ValueError(
                    f"incremental=True requires the Responses API, which this {self.host.vendor} "
                    "endpoint does not use. If the server has it, select 'openai-responses:'."
                )
            self.route = self._responses_route
            self._incremental_sender = _create_socket_sender(self)

    def _select_route(self, request: Request) -> Route:
        # Only the Responses API has OpenAI's own tools.
        route = self._responses_route
        return route if route and route.codec.declare_native_tools(request) else self.route

    def _find_alternative_route(self, error_text: str) -> Route | None:
        # The name of a deployment or a gateway's alias does not identify the model.
        return self._responses_route if "v1/responses" in error_text else None

    def _get_api_name(self) -> str:
        # The key is stored, so it must not depend on the route. Each codec ignores the reasoning
        # that the other one decoded.
        return ChatCodec.name


class OpenAIResponsesProvider(HttpProvider):
    """A provider for OpenAI's Responses API and compatible servers.

    Args:
        model: The model name.
        tool_result_images: "native" sends images inside the tool result, and "portable" sends them
            in a following user message. The default is "native" only for OpenAI models on OpenAI's
            own server, where it is known to work.
        cache_key: The `prompt_cache_key`. On OpenAI's own server, the default is a hash of the
            system prompt and tools.
        incremental: Whether to use a WebSocket, and to send only the new items of each
            conversation.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host = "openai-responses"
    media_type_prefixes = ("audio/",)

    def __init__(
        self,
        model: str,
        *,
        tool_result_images: Literal["native", "portable"] | None = None,
        cache_key: str | None = None,
        incremental: bool = False,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        super().__init__(model, **settings)
        if tool_result_images not in (None, "native", "portable"):
            raise ValueError(
                f"tool_result_images must be 'native' or 'portable', got {tool_result_images!r}."
            )
        default = "native" if self._is_openai_server and is_openai_model(model) else "portable"
        native_tool_media = (tool_result_images or default) == "native"
        codec = ResponsesCodec(self.options, native_tool_media, cache_key or self._is_openai_server)
        self.route = Route(codec, "/responses")
        if incremental:
            self._incremental_sender = _create_socket_sender(self)


class GeminiProvider(HttpProvider):
    """A provider for Google's Gemini API.

    Args:
        model: The model name.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host = "gemini"
    media_type_prefixes = ("audio/", "video/")

    def __init__(self, model: str, **settings: Unpack[ProviderSettings]) -> None:
        super().__init__(model, **settings)
        name = quote(model.removeprefix("models/"), safe="")
        path = f"/v1beta/models/{name}:streamGenerateContent?alt=sse"
        self.route = Route(GeminiCodec(self.options), path)


def _create_socket_sender(provider: HttpProvider) -> "SocketSender":
    from foveate.llm.incremental.responses import SocketSender

    return SocketSender(provider.codec, provider._timeout)
