"""The known API servers. `HOSTS` maps the vendor in "vendor:model" to its `Host`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Host:
    """An API server, and how it differs from the reference implementation of its API format.

    The attributes from `max_tokens_field` onward apply only to Chat Completions.

    Attributes:
        vendor: The vendor name. It selects the published prices, so use genai-prices' spelling.
        base_url: The default base URL.
        key_variables: The environment variables that may contain the API key, in priority order.
        url_variable: The environment variable that overrides `base_url`.
        wire: The API format, or the cloud platform that selects one by model.
        needs_key: Whether requests to the default base URL require an API key.
        key_header: The request header for the API key.
        base_path: The path to append to a base URL that has no path.
        limits: The `Profile` fields that apply to every model on this server.
        max_tokens_field: The body field for the output limit. The default is
            `max_completion_tokens` for OpenAI models and `max_tokens` for other models.
        stream_options: Whether the request must set `stream_options` to receive token usage.
        json_schema: When the server enforces an output schema for a non-OpenAI model. A server that
            enforces it with a grammar prevents tool calls, so the default is "without_tools".
        call_id: The regular expression that tool call ids must match.
        reasoning: Whether to send earlier reasoning back ("echo") or omit it ("drop"). "require"
            sends `reasoning_content` even if it is empty.
        user_after_tool: Whether a user message may directly follow a tool message.
        has_responses_api: Whether to use the Responses API for the models that require it.
    """

    vendor: str
    base_url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None
    wire: Literal[
        "chat",
        "responses",
        "messages",
        "gemini",
        "openrouter",
        "azure",
        "foundry",
        "bedrock",
        "vertex",
    ] = "chat"
    needs_key: bool = True
    key_header: str = "authorization"
    base_path: str = ""
    limits: Mapping[str, Any] = field(default_factory=dict)

    max_tokens_field: str | None = None
    stream_options: bool = True
    json_schema: Literal["always", "without_tools", "never"] = "without_tools"
    call_id: str = r"[\w.:-]{1,40}"
    reasoning: Literal["echo", "drop", "require"] = "echo"
    user_after_tool: bool = True
    has_responses_api: bool = False


def validate_dns_label(parameter_name: str, value: str) -> str:
    """Return `value`, which becomes part of a host name, or raise `ValueError`."""
    if not re.fullmatch(r"[A-Za-z0-9-]{1,63}", value):
        raise ValueError(
            f"{parameter_name} must contain only letters, digits and hyphens, got {value[:80]!r}."
        )
    return value


def _build_self_hosted_entry(vendor: str, port: int) -> Host:
    variable_prefix = vendor.upper()
    return Host(
        vendor,
        f"http://127.0.0.1:{port}/v1",
        (f"{variable_prefix}_API_KEY",),
        f"{variable_prefix}_BASE_URL",
        needs_key=False,
        base_path="/v1",
        max_tokens_field="max_tokens",
        # No self-hosted server accepts PDFs, and llama.cpp cannot decode WebP.
        limits={"pdf": False, "image_types": ("image/png", "image/jpeg")},
    )


_OPENAI = Host("openai", "https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL")

HOSTS: dict[str, Host] = {
    "anthropic": Host(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        "ANTHROPIC_BASE_URL",
        wire="messages",
        key_header="x-api-key",
    ),
    "openai": replace(_OPENAI, has_responses_api=True),
    "openai-chat": _OPENAI,
    "openai-responses": replace(_OPENAI, wire="responses"),
    "gemini": Host(
        "google",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        wire="gemini",
        key_header="x-goog-api-key",
    ),
    "openrouter": Host(
        "openrouter",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        "OPENROUTER_BASE_URL",
        wire="openrouter",
        max_tokens_field="max_tokens",
    ),
    "ollama": _build_self_hosted_entry("ollama", 11434),
    "llamacpp": _build_self_hosted_entry("llamacpp", 8080),
    "vllm": _build_self_hosted_entry("vllm", 8000),
    "groq": Host(
        "groq",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        "GROQ_BASE_URL",
        base_path="/openai/v1",
        # These limits come from an older version of Groq's vision guide.
        limits={"max_request_bytes": 4_000_000, "max_part_bytes": 3_500_000, "max_images": 5},
        max_tokens_field="max_completion_tokens",
        json_schema="never",  # Most Groq models reject a JSON schema.
        reasoning="drop",
    ),
    "mistral": Host(
        "mistral",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        "MISTRAL_BASE_URL",
        base_path="/v1",
        stream_options=False,
        call_id="[a-zA-Z0-9]{9}",
        user_after_tool=False,
    ),
    "deepseek": Host(
        "deepseek",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        "DEEPSEEK_BASE_URL",
        json_schema="never",
        reasoning="require",
    ),
    "azure": Host(
        "azure",
        "",  # Each Azure resource has its own URL.
        ("AZURE_OPENAI_API_KEY",),
        "AZURE_OPENAI_ENDPOINT",
        wire="azure",
        key_header="api-key",
        base_path="/openai/v1",
        max_tokens_field="max_completion_tokens",
        json_schema="always",
        has_responses_api=True,
    ),
    "foundry": Host(
        "azure",
        "",
        ("ANTHROPIC_FOUNDRY_API_KEY", "AZURE_OPENAI_API_KEY"),
        "ANTHROPIC_FOUNDRY_BASE_URL",
        wire="foundry",
        key_header="x-api-key",
        base_path="/anthropic",
    ),
    "bedrock": Host(
        "bedrock",
        "https://bedrock-runtime.{region}.amazonaws.com",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        wire="bedrock",
        needs_key=False,
    ),
    "vertex": Host(
        "vertex",
        "https://{subdomain}.googleapis.com",
        url_variable="GOOGLE_VERTEX_BASE_URL",
        wire="vertex",
        needs_key=False,
    ),
}
