"""The resolution of a "vendor:model" name to a provider."""

import os
from collections.abc import Callable
from typing import Any

from foveate.core.request import Provider
from foveate.llm.hosts import HOSTS
from foveate.llm.local import LocalProvider
from foveate.llm.model_profiles import parse_claude_version
from foveate.llm.openrouter import OpenRouterProvider
from foveate.llm.platforms.azure import AzureProvider, FoundryProvider
from foveate.llm.platforms.bedrock import BedrockProvider
from foveate.llm.platforms.vertex import VertexProvider
from foveate.llm.providers import (
    AnthropicProvider,
    GeminiProvider,
    OpenAIProvider,
    OpenAIResponsesProvider,
)

# All of these models support images. The default is the first whose vendor's API key is set.
_DEFAULT_MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "openai": "gpt-5.4",
    "gemini": "gemini-3.5-flash",
    "openrouter": "anthropic/claude-sonnet-4.6",
    "mistral": "mistral-medium-latest",
}
_PROVIDERS_BY_API_FORMAT: dict[str, Callable[..., Provider]] = {
    "messages": AnthropicProvider,
    "chat": OpenAIProvider,
    "responses": OpenAIResponsesProvider,
    "gemini": GeminiProvider,
    "openrouter": OpenRouterProvider,
    "azure": AzureProvider,
    "foundry": FoundryProvider,
    "bedrock": BedrockProvider,
    "vertex": VertexProvider,
}


def resolve_provider(name: str, **settings: Any) -> Provider:
    """Create the provider for a model name.

    Args:
        name: "vendor:model" with a vendor from `HOSTS`, "local", or "local:model".
        **settings: Keyword arguments for the provider's constructor.

    Returns:
        The new provider.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: The vendor is unknown, the model is missing, or a setting is invalid.
    """
    vendor, _, model = name.strip().partition(":")
    if vendor == "local":
        return LocalProvider(model, **settings) if model else LocalProvider(**settings)
    if vendor not in HOSTS or not model:
        raise ValueError(
            "The model name must have the form 'vendor:model', such as "
            "'anthropic:claude-sonnet-4-6'. "
            f"The vendors are {', '.join(HOSTS)} and local."
        )
    if vendor == "azure" and parse_claude_version(model):
        vendor = "foundry"
    return _PROVIDERS_BY_API_FORMAT[HOSTS[vendor].wire](
        model, **{"host": HOSTS[vendor], **settings}
    )


def default_model() -> str:
    """Return a "vendor:model" name for the first vendor whose API key is set, else "local"."""
    for vendor, model in _DEFAULT_MODELS.items():
        if any(os.environ.get(name, "").strip() for name in HOSTS[vendor].key_variables):
            return f"{vendor}:{model}"
    return "local"
