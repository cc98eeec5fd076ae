"""Models the token cost of a 200-step screenshot loop, without calling a vendor.

    python -m benchmarks.bill

The library's eviction planner selects the images in each request. Token counts follow the vendor's
formula, and prices come from genai-prices. The prefix that a request shares with the previous one
is billed as a cache read, and the remainder as a cache write (Anthropic) or as uncached
input (other vendors). The modelled cache never expires.
"""

import time

from benchmarks.harness import print_header, print_row
from foveate import DropPolicy, Usage
from foveate.core.usage import UsageRecord
from foveate.llm import resolve_provider
from foveate.observe.cost import calculate_cost
from foveate.request.eviction import EvictionCandidate, RequestSize, plan_evictions

STEPS, PROMPT_TOKENS, TEXT_TOKENS, PLACEHOLDER_TOKENS, OUTPUT_TOKENS = 200, 2000, 120, 20, 80
IMAGE_BYTES = 400_000  # As base64.
NO_LIMITS = RequestSize(*[float("inf")] * len(RequestSize._fields))
DEFAULT_LIMITS = NO_LIMITS._replace(request_count=100, request_bytes=20 * 2**20 * 4 / 3)
POLICIES = {
    "Every image resent, no cache": {"limits": NO_LIMITS, "cached": False},
    "Every image resent, cached": {"limits": NO_LIMITS},
    "At the limit, drop only the oldest": {"minimal": True},
    "**The default**: at the limit, drop to a quarter": {},
    "`DropPolicy()`: keep 3, drop every 25": {"drop": DropPolicy()},
    "Keep 3, drop every 10": {"drop": DropPolicy(3, 10)},
    "Keep 3, drop every step": {"drop": DropPolicy(3, 1)},
}


def calculate_bill(profile, limits=DEFAULT_LIMITS, cached=True, **options):
    image = profile.sizing.count_tokens(1280, 800)
    included, token_counts, cost_usd = [], [PROMPT_TOKENS], 0
    for step in range(1, STEPS + 1):
        included.append(
            EvictionCandidate(str(step), step, RequestSize(1, IMAGE_BYTES), is_from_tool=True)
        )
        token_counts.append(TEXT_TOKENS + image)
        dropped = [
            int(key) for key in plan_evictions(included, limits, current_turn_index=step, **options)
        ]
        included = [item for item in included if item.turn_index not in dropped]
        for index in dropped:
            token_counts[index] = TEXT_TOKENS + PLACEHOLDER_TOKENS
        cached_tokens = sum(token_counts[: min([step, *dropped])]) if cached and step > 1 else 0
        uncached_tokens, bills_cache_writes = (
            sum(token_counts) - cached_tokens,
            cached and profile.vendor == "anthropic",
        )
        usage = Usage(
            0 if bills_cache_writes else uncached_tokens,
            OUTPUT_TOKENS,
            cached_tokens,
            uncached_tokens if bills_cache_writes else 0,
        )
        cost_usd += calculate_cost(UsageRecord(profile.vendor, profile.model, time.time(), usage))
    return cost_usd


if __name__ == "__main__":
    models = ["anthropic:claude-sonnet-4-6", "openai:gpt-5.4", "gemini:gemini-3.5-flash"]
    profiles = [resolve_provider(model).known_profile for model in models]
    print_header("Modelled", *(profile.model for profile in profiles))
    for name, policy in POLICIES.items():
        print_row(name, *(f"${calculate_bill(profile, **policy):.2f}" for profile in profiles))
