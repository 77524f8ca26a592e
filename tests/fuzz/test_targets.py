"""A short fuzz of each target. `python -m tests.fuzz` is the long one."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.mutations import mutate
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused(name):
    target, outcomes = TARGETS[name], Counter()
    examples = target.examples()

    @settings(max_examples=150)
    @given(st.sampled_from(examples), st.integers(1, 4), st.randoms(use_true_random=True))
    def check(data, rounds, rng):
        for _ in range(rounds):
            data = mutate(data, examples, rng)
            outcomes[target(data)] += 1

    check()
    assert min(outcomes["read"], outcomes["refused"]) >= 10, "the damage is too much or too little"
