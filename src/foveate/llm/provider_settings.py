"""The settings that all HTTP providers accept, and their validation."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypedDict
from urllib.parse import SplitResult, urlsplit

from foveate.llm.authentication import KeyFunction
from foveate.llm.hosts import HOSTS, Host


class ProviderSettings(TypedDict, total=False):
    """The keyword arguments that every HTTP provider accepts.

    Attributes:
        api_key: The API key, or a sync or async function that returns one before each attempt. By
            default it is read from the host's `key_variables`.
        base_url: The server URL. The default is the host's `url_variable`, then its `base_url`.
        max_tokens: The limit on output tokens per reply.
        temperature: The sampling temperature.
        thinking: True or False to enable or disable reasoning, or a budget in tokens.
        effort: The vendor's reasoning effort level, such as "low".
        timeout: The seconds to wait for data from the server. The default is 600; None disables it.
        max_retries: The number of retries after a transient error. The default is 3.
        headers: Additional request headers.
        extra_body: Fields to merge into the request body. None as a value removes a field.
        host: The `Host` to use instead of the provider's default.
    """

    api_key: str | KeyFunction | None
    base_url: str | None
    max_tokens: int | None
    temperature: float | None
    thinking: bool | int | None
    effort: str | None
    timeout: float | None
    max_retries: int
    headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    host: Host | None


def validate_settings(model: str, settings: ProviderSettings) -> None:
    """Raise `TypeError` or `ValueError` if `model` or a setting is invalid."""
    if unknown_names := settings.keys() - ProviderSettings.__annotations__.keys():
        raise TypeError(
            f"Unknown setting {min(unknown_names)!r}. Pass request body fields in extra_body=."
        )
    if not isinstance(model, str) or not model.strip():
        raise ValueError("model must be a non-empty string, such as 'claude-sonnet-4-6'.")
    if not ((key := settings.get("api_key")) is None or isinstance(key, str) or callable(key)):
        raise TypeError(f"api_key must be a str or a function, got {type(key).__name__}.")
    limits = {"max_tokens": settings.get("max_tokens"), "timeout": settings.get("timeout")}
    for name, limit in limits.items():
        if limit is not None and limit <= 0:
            raise ValueError(f"{name} must be greater than 0 or None, got {limit}.")
    if (max_retries := settings.get("max_retries", 0)) < 0:
        raise ValueError(f"max_retries must be at least 0, got {max_retries}.")


def resolve_endpoint(host: Host, base_url: str | None) -> tuple[Host, SplitResult]:
    """Return the host whose rules apply and its base URL, or raise `ValueError`."""
    address = base_url or os.environ.get(host.url_variable or "") or host.base_url
    url = None
    with suppress(ValueError):
        url = parsed if (parsed := urlsplit(address.strip())).port != 0 else None
    if url is None or url.scheme not in ("http", "https") or not url.hostname:
        source = f"base_url or {host.url_variable}" if host.url_variable else "base_url"
        raise ValueError(f"Set {source} to the server's http:// or https:// address.")
    if (host is HOSTS["openai"] or host is HOSTS["openai-chat"]) and url.scheme == "https":
        # If the URL belongs to another known host, apply that host's rules.
        chat_hosts = (
            candidate
            for candidate in HOSTS.values()
            if candidate.wire == "chat" and candidate.vendor != host.vendor
        )
        host = next(
            (
                candidate
                for candidate in chat_hosts
                if urlsplit(candidate.base_url).netloc == url.netloc
            ),
            host,
        )
    return host, url if url.path.strip("/") else url._replace(path=host.base_path)
