"""Runs each fuzz target on a fixed sequence of mutations. `scripts/fuzz.py` searches further."""

import random

import pytest

from tests.fuzzing.targets import TARGETS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_raises_only_expected_errors(name):
    target, rng = TARGETS[name], random.Random(name)
    seeds = list(target.make_seeds())
    for _ in range(60):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 8)):
            data = target.mutate(data, rng)
        target.parse(data)
