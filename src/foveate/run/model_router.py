"""Selects the provider for each request of a run, and keeps the run's constraints in step."""

from collections.abc import Mapping
from typing import Any, Self

from foveate.attachments.constraints import ModelConstraints
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import ProviderError
from foveate.core.notices import NoticeCode
from foveate.core.policy import MediaPolicy
from foveate.core.request import Provider
from foveate.llm.fallback import FallbackProvider


class ModelRouter:
    """An ordinary provider is treated as a fallback chain with one member.

    Attributes:
        provider: The provider for the next request.
        model: That provider's constraints.
    """

    def __init__(
        self,
        chain: FallbackProvider,
        provider: Provider,
        model: ModelConstraints,
        entries: EntryBuffer,
    ) -> None:
        self.provider, self.model = provider, model
        self._chain, self._entries = chain, entries
        self._failed_providers: list[Provider] = []

    @classmethod
    async def create(
        cls,
        provider: Provider,
        policy: MediaPolicy,
        entries: EntryBuffer,
        *overrides: Mapping[str, Mapping[str, Any]],
    ) -> Self:
        chain = provider if isinstance(provider, FallbackProvider) else FallbackProvider([provider])
        # New input is validated against the preferred model, whether or not it is available now.
        model = ModelConstraints(await chain.providers[0].profile(), policy, *overrides)
        return cls(chain, chain.providers[0], model, entries)

    @property
    def providers(self) -> list[Provider]:
        return self._chain.providers

    def start_request(self) -> None:
        """Make every provider eligible again."""
        self._failed_providers.clear()

    async def select_model(self) -> bool:
        """Move to the preferred available model. Return whether the model changed."""
        selected = self._chain.select_provider(self._failed_providers) or self.provider
        if has_changed := selected is not self.provider:
            self.provider = selected
            self.model.switch_profile(await selected.profile())
        return has_changed

    def report_fallback(self) -> None:
        """After a reply, add a notice if a model other than the preferred one gave it."""
        if self.provider is not self._chain.providers[0]:
            message = f"The preferred model is unavailable, so {self.model.profile_key} was used."
            self._entries.add_notice(NoticeCode.FALLBACK, message, warn=True)

    def fail_over(self, error: ProviderError | None = None) -> bool:
        """Exclude the current provider from this request. Return whether another one remains."""
        if error:
            self._chain.record_failure(self.provider, error)
        self._failed_providers.append(self.provider)
        return self._chain.select_provider(self._failed_providers) is not None
