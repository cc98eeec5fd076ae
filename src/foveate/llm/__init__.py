"""Model providers: five API formats on one HTTP transport, with hosts and limits as data."""

from foveate.core.errors import Refusal
from foveate.core.messages import Reasoning
from foveate.core.profile import Profile, Sizing
from foveate.core.request import (
    Delta,
    Media,
    NativeToolSpec,
    Outcome,
    Provider,
    Reply,
    Request,
    ToolSpec,
    Turn,
)
from foveate.llm.fallback import FallbackProvider
from foveate.llm.hosts import HOSTS, Host
from foveate.llm.local import LocalProvider
from foveate.llm.model_profiles import estimate_image_tokens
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
from foveate.llm.resolution import default_model, resolve_provider

__all__ = [
    "HOSTS",
    "AnthropicProvider",
    "AzureProvider",
    "BedrockProvider",
    "Delta",
    "FallbackProvider",
    "FoundryProvider",
    "GeminiProvider",
    "Host",
    "LocalProvider",
    "Media",
    "NativeToolSpec",
    "OpenAIProvider",
    "OpenAIResponsesProvider",
    "OpenRouterProvider",
    "Outcome",
    "Profile",
    "Provider",
    "Reasoning",
    "Refusal",
    "Reply",
    "Request",
    "Sizing",
    "ToolSpec",
    "Turn",
    "VertexProvider",
    "default_model",
    "estimate_image_tokens",
    "resolve_provider",
]
