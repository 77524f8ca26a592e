import random

import pytest

from tercet.model.compute.spec_decode.costs import StepCosts

FADING = [[(0, 0.7**n) for n in range(1, 16)]]


def measured(seconds_of, noise=0.1, steps=600):
    """The machine's speed drifts, and now and then a step is delayed."""
    costs, rng = StepCosts(), random.Random(0)
    for step in range(steps):
        rows = 1 + rng.choice([0, 0, 1, 2, 3, 5, 7, 15])
        delay = 3 if rng.random() < 0.03 else 1
        drift = 1 + step / steps
        costs.observe([0], rows, seconds_of(rows) * drift * delay * rng.lognormvariate(0, noise))
    return costs


def test_a_crowded_step_takes_only_the_surest_draft_tokens():
    drafts = [[(1, 0.9), (2, 0.5)], [(3, 0.4)]]
    assert StepCosts().select(drafts, rows=2).counts == [2, 1]
    assert StepCosts().select(drafts, rows=16).counts == [1, 0]
    assert StepCosts().select(drafts, rows=200).counts == [0, 0]


@pytest.mark.parametrize(
    "seconds_of",
    [lambda rows: 1 + 0.03 * rows, lambda rows: 1 + 2 * rows, lambda rows: max(4, rows)],
    ids=["dense", "mixture", "flat at first"],
)
def test_the_chosen_length_is_nearly_the_best_for_the_true_costs(seconds_of):
    def true_seconds_per_token(count):
        return seconds_of(1 + count) / (1 + sum(p for _, p in FADING[0][:count]))

    (count,) = measured(seconds_of).select(FADING, rows=1).counts
    assert true_seconds_per_token(count) < 1.03 * min(map(true_seconds_per_token, range(16)))


def test_steps_of_other_sequences_or_with_a_prefill_are_not_compared():
    costs = StepCosts()
    for step in range(100):
        costs.observe([step], 1, 1.0)
        costs.observe(None, 4, 9.0)
        costs.observe([step], 4, 9.0)
        costs.observe([-1], 1, 1.0)
    assert costs.select(FADING, rows=1).counts == StepCosts().select(FADING, rows=1).counts
