"""Validates the options that both `Agent` and `Agent.with_options` accept."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from foveate.core.policy import MediaPolicy
from foveate.core.request import Provider
from foveate.core.sanitize import replace_surrogates
from foveate.guardrails.types import Guardrail, validate_guardrails
from foveate.observe.budget import Budget
from foveate.observe.cost import PriceTable
from foveate.run.config import AgentCaches, Compaction
from foveate.run.event_dispatch import Notifier
from foveate.run.structured_output import create_structured_output
from foveate.tools.context import ToolCallContext, ToolResultContext
from foveate.tools.tool import Tool, ToolSource, tool


class AgentOptions(TypedDict, total=False):
    """The keyword arguments of `Agent.with_options`. Each has the same meaning as in `Agent`."""

    provider: Provider | str
    prompt: str
    tools: Sequence[Tool | ToolSource | Callable[..., Any]]
    output_type: Any
    max_iterations: int
    media: MediaPolicy | None
    guardrails: Sequence[Guardrail]
    budget: Budget | None
    prices: PriceTable | None
    compaction: Compaction | bool
    notifiers: Sequence[Notifier]
    before_tool: Callable[[ToolCallContext], Any] | None
    before_model: Callable[..., Any] | None
    tool_result_transform: Callable[[ToolResultContext], Any] | None
    deps: Any


def convert_options(options: AgentOptions, caches: AgentCaches) -> dict[str, Any]:
    """Validate `options`, and return them as fields of `AgentConfig`."""
    _validate_options(options)
    fields: dict[str, Any] = {}
    value: Any
    for name, value in options.items():
        match name:
            case "provider":
                fields[name] = caches.get_provider(value, "provider")
                fields["provider_name"] = value if isinstance(value, str) else None
            case "prompt":
                fields[name] = replace_surrogates(value)
            case "tools":
                fields[name] = tuple(map(_convert_tool, value))
            case "output_type":
                fields["output"] = create_structured_output(value)
            case "media":
                fields["policy"] = value or MediaPolicy()
            case "guardrails" | "notifiers":
                fields[name] = tuple(value)
            case "compaction" if isinstance(value, Compaction) and value.provider is not None:
                provider = caches.get_provider(value.provider, "Compaction.provider")
                fields[name] = dataclasses.replace(value, provider=provider)
            case "compaction":
                fields[name] = Compaction() if value is True else value or None
            case _:
                fields[name] = value
    return fields


def _validate_options(options: AgentOptions) -> None:
    if unknown := options.keys() - AgentOptions.__annotations__.keys():
        raise TypeError(
            f"Unknown option: {', '.join(sorted(unknown))}. "
            f"The options are {', '.join(AgentOptions.__annotations__)}."
        )
    if (max_iterations := options.get("max_iterations", 1)) < 1:
        raise ValueError(f"max_iterations must be at least 1, got {max_iterations}.")
    if isinstance(prices := options.get("prices"), Mapping):
        raise TypeError(
            "prices must be a PriceTable, as in PriceTable({model: ModelPricing(input, "
            f"output)}}), got {type(prices).__name__}."
        )
    if not isinstance(prompt := options.get("prompt", ""), str):
        raise TypeError(f"prompt must be a string, got {type(prompt).__name__}.")
    if not isinstance(media := options.get("media"), MediaPolicy | None):
        raise TypeError(f"media must be a MediaPolicy, got {type(media).__name__}.")
    if not isinstance(budget := options.get("budget"), Budget | None):
        raise TypeError(f"budget must be a Budget, got {type(budget).__name__}.")
    validate_guardrails(options.get("guardrails", ()))


def _convert_tool(value: Any) -> Tool | ToolSource:
    if isinstance(value, type) and issubclass(value, ToolSource):
        name = value.__name__
        raise TypeError(f"tools contains the class {name}. Pass an instance: {name}(...).")
    return value if isinstance(value, Tool | ToolSource) else tool(value)
