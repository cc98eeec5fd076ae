"""A total that is priced in batches equals the sum of the requests' own costs."""

import random

import pytest

from foveate.core.usage import Usage, UsageRecord
from foveate.observe.cost import calculate_cost, calculate_total_cost

START_TIME = 1_760_000_000


def make_usage(rng):
    input_tokens = rng.randrange(1, 9000)
    return Usage(
        input_tokens,
        rng.randrange(900),
        cache_read_input_tokens=rng.randrange(400_000),
        cache_creation_input_tokens=500,
        cache_creation_1h_tokens=rng.choice([0, 500]),
        input_audio_tokens=rng.choice([0, 0, input_tokens, 2 * input_tokens]),
        web_searches=rng.choice([0] * 9 + [3]),
    )


@pytest.mark.parametrize(
    ("vendor", "model"),
    [
        ("anthropic", "claude-sonnet-4-5"),
        ("google", "gemini-2.5-pro"),
        ("google", "gemini-2.5-flash"),
        ("deepseek", "deepseek-chat"),
        ("perplexity", "sonar"),
        ("openai", "unpriced"),
    ],
)
def test_total_cost_equals_sum_of_costs(vendor, model):
    rng = random.Random(0)
    times = [START_TIME + rng.randrange(4) * 6 * 3600 + n for n in range(120)]
    records = [UsageRecord(vendor, model, at, make_usage(rng)) for at in times]
    records.append(UsageRecord(vendor, model, START_TIME, Usage(5, 5), cost_usd=0.25))
    costs = list(map(calculate_cost, records))
    expected = None if None in costs else sum(costs)
    assert (expected is None) == (model == "unpriced")
    assert calculate_total_cost(records) == (expected and pytest.approx(expected, rel=1e-9))


def test_requests_just_below_a_tier_have_the_lower_price():
    sizes = [199_999, *[200_000] * 9]
    records = [UsageRecord("google", "gemini-2.5-pro", START_TIME, Usage(n, 10)) for n in sizes]
    assert calculate_total_cost(records) == pytest.approx(sum(sizes) * 1.25e-6 + 100 * 10e-6)
