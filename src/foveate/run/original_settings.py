"""Makes a continued run use the prompt and model that it began with."""

import dataclasses

from foveate.core.errors import RunStateError
from foveate.core.request import Provider
from foveate.llm.fallback import FallbackProvider
from foveate.run.session import RunSession


async def restore_settings(session: RunSession) -> None:
    """Replace the loaded run's configuration, except for what `with_options` has overridden."""
    config = session.config
    settings = await config.store.journal.find_settings(session.tenant_id, session.run_id)
    if settings is None:  # Format version 1 did not store them.
        return
    if "prompt" not in config.overridden_options:
        config = dataclasses.replace(config, prompt=settings.prompt)
    if "provider" not in config.overridden_options:
        provider = await _find_provider(session, settings.provider_name)
        config = dataclasses.replace(config, provider=provider)
    session.config = config


async def _find_provider(session: RunSession, provider_name: str | None) -> Provider:
    if provider := session.caches.run_providers.get((session.tenant_id, session.run_id)):
        return provider
    own, profile_key = session.config.provider, session.run.started.model
    for index, member in enumerate(own.providers if isinstance(own, FallbackProvider) else [own]):
        profile = await member.profile()
        # The endpoint is not compared, because a server's address may change between processes.
        if f"{profile_key}@".startswith(f"{profile.vendor}:{profile.model}@"):
            return member if index else own
    if provider_name:
        return session.caches.get_provider(provider_name, "provider")
    raise RunStateError(
        f"The run began with the model {profile_key.partition('@')[0]}, which this agent does not "
        "have. Continue it with agent.with_options(provider=...), naming that model or another.",
        run_id=session.run_id,
    )
