"""A provider that moves to the next model when one is unavailable."""

import time
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing

from foveate.concurrency.calls import close_resources
from foveate.core.errors import ProviderError
from foveate.core.profile import Profile
from foveate.core.request import Delta, Provider, Reply, Request
from foveate.llm.http_provider import HttpProvider
from foveate.llm.resolution import resolve_provider

_MAX_COOLDOWN_SECONDS = 600


class FallbackProvider:
    """Uses the first of several models that is available.

    After an outage, a rate limit or an exhausted quota, a run continues on the next model. Its
    request is rebuilt for that model's profile, the reply is attributed and priced as that
    model's, and the result has a `fallback` notice. Other errors are raised as usual.

    Args:
        providers: Providers or model names, in order of preference. A built-in HTTP provider,
            except the last, is retried once unless it sets `max_retries`, and is not retried if
            `Retry-After` exceeds two seconds.
        cooldown_seconds: How long every run avoids a model after it has failed. A longer
            `Retry-After` from the vendor takes precedence, up to ten minutes.

    Attributes:
        providers: The resolved providers, with those retry limits.

    Raises:
        ValueError: If `providers` is empty or contains an invalid name, or `cooldown_seconds` is
            negative.
        TypeError: If `providers` is not a list of providers and names.
    """

    def __init__(
        self, providers: Sequence[Provider | str], *, cooldown_seconds: float = 30
    ) -> None:
        if isinstance(providers, str) or not isinstance(providers, Sequence):
            raise TypeError(f"providers must be a list, got {type(providers).__name__}.")
        if not providers:
            raise ValueError("providers must contain at least one provider or model name.")
        if not cooldown_seconds >= 0:
            raise ValueError(f"cooldown_seconds must be at least 0, got {cooldown_seconds}.")
        members: list[Provider] = []
        for index, item in enumerate(providers):
            provider = to_provider(item, f"providers[{index}]")
            members += provider.providers if isinstance(provider, FallbackProvider) else [provider]
        self.providers: list[Provider] = [
            member.copy_for_fallback() if isinstance(member, HttpProvider) else member
            for member in members[:-1]
        ]
        self.providers.append(members[-1])
        self._cooldown_seconds = cooldown_seconds
        self._available_at = dict.fromkeys(map(id, self.providers), 0.0)

    @property
    def model(self) -> str:
        """The comma-separated model names, which identify this chain in a `describer_id`."""
        return ",".join(str(getattr(provider, "model", "")) for provider in self.providers)

    def select_provider(self, excluded: Collection[Provider] = ()) -> Provider | None:
        """Choose the model for the next request.

        Args:
            excluded: The providers that have already failed this request.

        Returns:
            The first provider that is not cooling down, or else the one that failed longest ago.
            None if every provider is excluded.
        """
        now, excluded_ids = time.monotonic(), set(map(id, excluded))
        candidates = (provider for provider in self.providers if id(provider) not in excluded_ids)
        return min(candidates, key=lambda p: max(now, self._available_at[id(p)]), default=None)

    def record_failure(self, provider: Provider, error: ProviderError) -> None:
        """Start the cooldown of `provider` if `error` shows that it is unavailable.

        Args:
            provider: One of `providers`.
            error: The error that it raised.
        """
        if error.category:
            seconds = max(
                self._cooldown_seconds, min(error.retry_after or 0, _MAX_COOLDOWN_SECONDS)
            )
            self._available_at[id(provider)] = time.monotonic() + seconds

    async def profile(self) -> Profile:
        """Describe the model that would receive the next request.

        Returns:
            That model's profile.
        """
        return await (self.select_provider() or self.providers[0]).profile()

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Send `request` to the model that `profile` describes.

        A request is built for one profile, so only an `Agent` can repeat it on another model.

        Args:
            request: The request to send.

        Yields:
            That provider's deltas and reply.

        Raises:
            ProviderError: If that provider fails. The next request then goes to the next model.
        """
        provider = self.select_provider() or self.providers[0]
        try:
            async with aclosing(provider.stream(request)) as events:
                async for event in events:
                    yield event
        except ProviderError as error:
            self.record_failure(provider, error)
            raise

    async def aclose(self) -> None:
        """Close every provider's connections."""
        await close_resources(*self.providers)


def to_provider(value: Provider | str, parameter_name: str) -> Provider:
    """Resolve a model name, or check that `value` implements `Provider`."""
    if isinstance(value, str):
        value = resolve_provider(value)
    if isinstance(value, HttpProvider):
        value.preload_transport()
    has_methods = all(callable(getattr(value, name, None)) for name in ("profile", "stream"))
    if isinstance(value, type) or not has_methods:
        actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(
            f"{parameter_name} must be a model name such as 'anthropic:claude-sonnet-4-6', or an "
            f"object with profile() and stream() methods, got {actual}."
        )
    return value
