"""Microsoft Azure: Azure OpenAI, and Claude on Foundry."""

import os
import time
from typing import Any, Unpack
from urllib.parse import urlsplit

from foveate.concurrency.calls import call_function
from foveate.llm.authentication import Authenticator, Headers
from foveate.llm.codecs.anthropic import CacheSetting
from foveate.llm.hosts import HOSTS, validate_dns_label
from foveate.llm.provider_settings import ProviderSettings
from foveate.llm.providers import AnthropicProvider, OpenAIProvider

_REFRESH_MARGIN_SECONDS = 300


class AzureProvider(OpenAIProvider):
    """A provider for Azure OpenAI. A function as `api_key` must return a Microsoft Entra token.

    Args:
        model: The deployment's name.
        credentials: An azure-identity credential, such as `DefaultAzureCredential()`, to use
            instead of an API key. It may be synchronous or asynchronous.
        cache_key: The `prompt_cache_key`.
        incremental: See `OpenAIProvider`.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, there is no endpoint, or a setting is invalid.
    """

    default_host = "azure"

    def __init__(
        self,
        model: str,
        *,
        credentials: Any = None,
        cache_key: str | None = None,
        incremental: bool = False,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        super().__init__(model, cache_key=cache_key, incremental=incremental, **settings)
        if credentials is not None:
            scope = "https://cognitiveservices.azure.com/.default"
            self._authenticator, self._has_key = EntraAuthenticator(credentials, scope), True


class FoundryProvider(AnthropicProvider):
    """A provider for Claude on Microsoft Foundry.

    The default base URL is `ANTHROPIC_FOUNDRY_BASE_URL`, then the resource that
    `ANTHROPIC_FOUNDRY_RESOURCE` names, then that of `AZURE_OPENAI_ENDPOINT`. A function as
    `api_key` must return a Microsoft Entra token.

    Args:
        model: The deployment's name.
        credentials: An azure-identity credential, such as `DefaultAzureCredential()`, to use
            instead of an API key. It may be synchronous or asynchronous.
        cache: Prompt caching: True, False, "5m" or "1h". By default it is enabled if `model`
            contains a Claude model's name.
        incremental: See `AnthropicProvider`.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, there is no endpoint, or a setting is invalid.
    """

    default_host = "foundry"

    def __init__(
        self,
        model: str,
        *,
        credentials: Any = None,
        cache: CacheSetting = None,
        incremental: bool = False,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        url = urlsplit(settings.get("base_url") or _get_foundry_url())
        # One resource serves both APIs, under different host names and paths.
        settings["base_url"] = url._replace(
            netloc=url.netloc.replace(".openai.azure.com", ".services.ai.azure.com"),
            path=url.path.rstrip("/").removesuffix("/v1").removesuffix("/openai"),
        ).geturl()
        super().__init__(model, cache=cache, incremental=incremental, **settings)
        if credentials is not None:
            scope = "https://ai.azure.com/.default"
            self._authenticator, self._has_key = EntraAuthenticator(credentials, scope), True


class EntraAuthenticator(Authenticator):
    """Sends a Microsoft Entra token for `scope`, which it caches until shortly before expiry."""

    def __init__(self, credentials: Any, scope: str) -> None:
        self._credentials, self._scope = credentials, scope
        self._token: Any = None

    async def get_headers(self, url: str, body: list[bytes] | None) -> Headers:
        token = self._token
        if token is None or token.expires_on < time.time() + _REFRESH_MARGIN_SECONDS:
            token = self._token = await call_function(self._credentials.get_token, self._scope)
        return {"authorization": f"Bearer {token.token}"}

    def invalidate_credentials(self) -> bool:
        self._token = None
        return True


def _get_foundry_url() -> str:
    if url := os.environ.get(HOSTS["foundry"].url_variable or ""):
        return url
    if resource := os.environ.get(name := "ANTHROPIC_FOUNDRY_RESOURCE"):
        return f"https://{validate_dns_label(name, resource)}.services.ai.azure.com"
    return os.environ.get("AZURE_OPENAI_ENDPOINT", "")
