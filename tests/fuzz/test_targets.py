"""A short fuzz of each target. `python -m tests.fuzz` is the long one."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import bodies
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


def test_the_written_bodies_are_read_so_that_their_damage_starts_deep():
    for route, body in bodies.by_route():
        data = f"{route}\n{json.dumps(body)}".encode()
        # Its length chooses the model, and only one of them can fill in a middle.
        assert "read" in (TARGETS["request"](data + b" " * pad) for pad in range(3)), body
