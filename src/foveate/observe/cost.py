"""Calculates the cost of requests from custom or published prices."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from msgspec.structs import astuple

from foveate.core.usage import Usage, UsageRecord

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_PRICE_PROVIDER_IDS = {"bedrock": "aws", "vertex": "google"}
"""The vendors that genai-prices lists under another name."""
_CODE_CONTAINER_FEE_USD = 0.03
"""OpenAI's fee for a 1 GB container. No other vendor has a fee for each container."""
_PRICE_PERIOD_SECONDS = 1800
"""Published prices change at midnight or, for off-peak rates, on the hour or the half hour."""
_MIN_BATCH_SIZE = 4
"""Fewer records are priced faster one at a time."""


@dataclass(frozen=True, slots=True)
class ModelPricing:
    """The prices of one model, in US dollars per million tokens.

    Attributes:
        input: The price of uncached input tokens.
        output: The price of output tokens.
        cache_read: The price of tokens read from the prompt cache. Defaults to `input`.
        cache_write: The price of tokens written to the prompt cache. Defaults to `input`.
        cache_write_1h: The price of cache writes that last an hour. Defaults to `cache_write`.
        input_audio: The price of uncached audio input tokens. Defaults to `input`.
        output_audio: The price of audio output tokens. Defaults to `output`.
        output_image: The price of image output tokens. Defaults to `output`.
        web_search: The fee for one search, in US dollars. Defaults to the published fee.
        code_container: The fee for one code sandbox, in US dollars. Defaults to the published fee.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    input_audio: float | None = None
    output_audio: float | None = None
    output_image: float | None = None
    web_search: float | None = None
    code_container: float | None = None

    def calculate_cost(self, usage: Usage) -> float:
        """Return the cost of the tokens in `usage`, in US dollars.

        Args:
            usage: The token counts.
        """
        read_price = self.input if self.cache_read is None else self.cache_read
        write_price = self.input if self.cache_write is None else self.cache_write
        # Each row is (token count, its own price, the price that the totals below apply to it).
        details = (
            (usage.cache_creation_1h_tokens, self.cache_write_1h, write_price),
            (
                usage.input_audio_tokens - usage.cache_read_audio_tokens,
                self.input_audio,
                self.input,
            ),
            (usage.output_audio_tokens, self.output_audio, self.output),
            (usage.output_image_tokens, self.output_image, self.output),
        )
        return (
            sum(count * (price - base) for count, price, base in details if price is not None)
            + usage.input_tokens * self.input
            + usage.output_tokens * self.output
            + usage.cache_read_input_tokens * read_price
            + usage.cache_creation_input_tokens * write_price
        ) / 1e6


@dataclass(frozen=True, slots=True)
class PriceTable:
    """Custom prices, which take precedence over the published ones.

    Attributes:
        prices: The pricing for each model name or glob pattern. An exact name has priority,
            followed by the longest matching pattern.
    """

    prices: Mapping[str, ModelPricing]

    def calculate_cost(self, model: str, usage: Usage) -> float | None:
        """Return the cost of `usage` in US dollars, or None if no entry matches `model`.

        Args:
            model: The model's name.
            usage: The token counts.
        """
        matches = [name for name in self.prices if name == model or fnmatchcase(model, name)]
        best = max(matches, key=lambda name: (name == model, len(name)), default=None)
        if best is None:
            return None
        pricing = self.prices[best]
        fees = _calculate_fees(model, usage, pricing.web_search, pricing.code_container)
        return pricing.calculate_cost(usage) + fees


def _calculate_fees(
    model: str, usage: Usage, search_fee: float | None = None, container_fee: float | None = None
) -> float:
    """Return the fees of server tools, by default at the list prices of January 2027."""
    if not usage.web_searches and not usage.code_containers:
        return 0.0
    if search_fee is None and re.search("gemini-[12]", model):
        # These models are charged for each request that searches, whatever the number of queries.
        search_fee = 0.035 / max(usage.web_searches, 1)
    elif search_fee is None:
        search_fee = 0.014 if "gemini" in model else 0.01
    container_fee = _CODE_CONTAINER_FEE_USD if container_fee is None else container_fee
    return usage.web_searches * search_fee + usage.code_containers * container_fee


def calculate_cost(usage_record: UsageRecord) -> float | None:
    """Calculate the cost of one request in US dollars.

    Returns:
        The cost stored in `usage_record`, else the cost at the published price on the day of the
        request, else None.
    """
    if usage_record.cost_usd is not None or usage_record.usage is None:
        return usage_record.cost_usd
    price = _look_up_price(usage_record, usage_record.usage)
    # genai-prices returns zero for a model that it lists without a token price.
    if price is None or not price.total_price:
        return None
    return float(price.total_price) + _calculate_fees(usage_record.model, usage_record.usage)


def load_prices() -> None:
    """Load the published prices, which otherwise delays the first lookup by about 0.6 s."""
    calculate_cost(UsageRecord("anthropic", "claude-sonnet-4-6", 0, Usage(1, 1)))


def _look_up_price(usage_record: UsageRecord, usage: Usage) -> "PriceCalculation | None":
    import genai_prices  # The import is slow, and many programs never read a cost.

    totals, details = _build_price_counts(usage)
    # genai-prices rejects details that contradict the totals, which a gateway can report.
    for counts in (totals | details, totals):
        try:
            return genai_prices.calc_price(
                genai_prices.Usage(**counts),
                usage_record.model.removeprefix("models/"),
                provider_id=_PRICE_PROVIDER_IDS.get(usage_record.vendor, usage_record.vendor),
                genai_request_timestamp=datetime.fromtimestamp(usage_record.at, UTC),
            )
        except (LookupError, ValueError):
            continue
    return None


def _build_price_counts(usage: Usage) -> tuple[dict[str, int], dict[str, int]]:
    """Return the total and the detailed token counts, under genai-prices' names."""
    totals = {
        "input_tokens": usage.total_input_tokens,
        "cache_read_tokens": usage.cache_read_input_tokens,
        "cache_write_tokens": usage.cache_creation_input_tokens,
        "output_tokens": usage.output_tokens,
    }
    details = {
        "cache_write_1h_tokens": usage.cache_creation_1h_tokens,
        "output_audio_tokens": usage.output_audio_tokens,
        "output_image_tokens": usage.output_image_tokens,
    }
    for modality, count, cached_count in (
        ("audio", usage.input_audio_tokens, usage.cache_read_audio_tokens),
        ("image", usage.input_image_tokens, usage.cache_read_image_tokens),
        ("video", usage.input_video_tokens, usage.cache_read_video_tokens),
    ):
        # Some vendors do not split cached tokens by modality. Any excess over the uncached input
        # must have been cached.
        uncached_limit = usage.total_input_tokens - usage.cache_read_input_tokens
        details[f"input_{modality}_tokens"] = count
        details[f"cache_{modality}_read_tokens"] = max(cached_count, count - uncached_limit)
        details[f"cache_{modality}_write_tokens"] = 0
    return totals, details


def calculate_total_cost(usage_records: Iterable[UsageRecord]) -> float | None:
    """Calculate the total cost of `usage_records` in US dollars.

    Returns:
        The total, or None if any cost is unknown, because a partial sum would be misleading.
    """
    # A price lookup takes about 0.2 ms, so requests that have the same prices share one.
    batches: dict[tuple[str, str, float], list[UsageRecord]] = defaultdict(list)
    costs: list[float | None] = []
    for record in usage_records:
        if record.cost_usd is None and record.usage and _has_linear_price(record.usage):
            batches[record.vendor, record.model, record.at // _PRICE_PERIOD_SECONDS].append(record)
        else:
            costs.append(calculate_cost(record))
    for records in batches.values():
        batch_cost = _price_batch(records) if len(records) >= _MIN_BATCH_SIZE else None
        costs += [batch_cost] if batch_cost else map(calculate_cost, records)
    return None if None in costs else sum((cost for cost in costs if cost), 0.0)


def _has_linear_price(usage: Usage) -> bool:
    """Return whether `usage` has tokens, no server tool fee, and no detail above its total."""
    cached_media = (
        usage.cache_read_audio_tokens
        + usage.cache_read_image_tokens
        + usage.cache_read_video_tokens
    )
    media = usage.input_audio_tokens + usage.input_image_tokens + usage.input_video_tokens
    return (
        usage.web_searches + usage.code_containers == 0
        and usage.input_tokens + usage.output_tokens > 0
        and 0 <= media - cached_media <= usage.input_tokens
        and cached_media <= usage.cache_read_input_tokens
        and usage.cache_creation_1h_tokens <= usage.cache_creation_input_tokens
        and usage.output_audio_tokens + usage.output_image_tokens <= usage.output_tokens
    )


def _price_batch(records: list[UsageRecord]) -> float | None:
    """Price the summed usage in each tier of `records`, which share a model and a price period."""
    from genai_prices import Usage as Counts
    from genai_prices.types import ModelPrice, calc_unit_price

    if (empty_request := _look_up_price(records[0], Usage())) is None:
        return None
    rates = vars(empty_request.model_price)
    starts = sorted(tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ()))
    usages_by_tier: dict[int, list[Usage]] = defaultdict(list)
    for usage in (record.usage for record in records if record.usage):
        usages_by_tier[bisect_left(starts, usage.total_input_tokens)].append(usage)
    # Some models have a fee for each request, which the price of a sum includes only once.
    cost = empty_request.total_price * (len(records) - len(usages_by_tier))
    for usages in usages_by_tier.values():
        # The sum would select a higher tier, so the rates are resolved for one of its requests.
        token_count = usages[0].total_input_tokens
        tier_rates = {
            name: calc_unit_price(rate, 1, token_count, 1)
            for name, rate in rates.items()
            if rate is not None
        }
        totals, details = _build_price_counts(_add_usages(usages))
        try:
            cost += ModelPrice(**tier_rates).calc_price(Counts(**totals, **details))["total_price"]
        except ValueError:
            return None
    return float(cost)


def sum_usage(usage_records: Iterable[UsageRecord]) -> Usage:
    """Return the total token usage of `usage_records`, skipping records that have none."""
    return _add_usages(record.usage for record in usage_records if record.usage)


def _add_usages(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, usages), strict=True)))
