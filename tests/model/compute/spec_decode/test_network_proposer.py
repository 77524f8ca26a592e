"""The choice of when a network drafts, in a simulation whose clock moves by stated costs."""

import random

import pytest

from tercet.model.compute.spec_decode.draft_runner import MAX_CATCH_UP_TOKENS, DraftToken
from tercet.model.compute.spec_decode.network_proposer import NetworkProposer
from tercet.model.compute.spec_decode.ngram import NgramProposer
from tercet.model.compute.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftRequest
from tercet.model.compute.spec_decode.speculator import Speculator
from tests.support.speculation import draft_sequence


class Simulation:
    """It is also the `DraftRunner`. A step of the model takes 1 s, and `row` more for each row."""

    num_hidden_states = 0

    def __init__(self, accuracy, row, one_pass, token_at=lambda position: position):
        self.accuracy, self.row, self.one_pass, self.token_at = accuracy, row, one_pass, token_at
        self.now, self.passes, self.rng = 0.0, 0, random.Random(0)
        self.computed, self.next = {}, {}
        proposers = [NgramProposer(), NetworkProposer(self, lambda: self.now)]
        self.speculator = Speculator(proposers, clock=lambda: self.now)

    def speed_up(self, replies=4, length=200, together=1, prompt_length=1000):
        """Of decoding alone, with each reply after a new prompt."""
        began = self.now
        for _ in range(replies):
            prompt = list(map(self.token_at, range(prompt_length)))
            sequences = [draft_sequence(prompt) for _ in range(together)]
            while running := [s for s in sequences if len(s.tokens) < prompt_length + length]:
                self._step(running, prompt_length + length)
            for sequence in sequences:
                self.speculator.release(sequence)
        return replies * length * (1 + self.row * (together - 1)) / (self.now - began)

    def _step(self, sequences, end):
        limits = {s: min(MAX_DRAFT_TOKENS, end - len(s.tokens) - 1) for s in sequences}
        requests = [DraftRequest(s, most) for s, most in limits.items() if most]
        drafts = self.speculator.draft(requests, len(sequences))
        rows = len(sequences) + sum(map(len, drafts))
        end_step = self.speculator.time_step(tuple(sequences), rows)
        self.now += (1 + self.row * (rows - 1)) * self.rng.uniform(0.9, 1.1)
        end_step()
        by_sequence = {r.sequence: draft for r, draft in zip(requests, drafts, strict=True)}
        for sequence in sequences:
            for token in [*by_sequence.get(sequence, ()), None]:
                sequence.tokens.append(self.token_at(len(sequence.tokens)))
                if token != sequence.tokens[-1]:
                    break

    def admit(self, sequence):
        return len(sequence.tokens) - self.computed.setdefault(sequence, 0)

    def release(self, sequence):
        pass

    def begin(self, sequences):
        left = MAX_CATCH_UP_TOKENS
        for sequence in sequences:
            count = min(self.admit(sequence), left)
            self.computed[sequence] += count
            self.next[sequence], left = self.computed[sequence], left - count
            self.now += count * self.one_pass * self.row / 2
        return self.extend([s for s in sequences if not self.admit(s)])

    def extend(self, sequences):
        self.now += self.one_pass
        self.passes += 1
        drafted = {}
        for sequence in sequences:
            is_right = self.rng.random() < self.accuracy
            token = self.token_at(self.next[sequence]) if is_right else -1
            drafted[sequence] = DraftToken(token, self.rng.random())
            self.next[sequence] += 1
        return drafted


def best_fixed_length(accuracy, row, one_pass):
    return max(
        sum(accuracy**n for n in range(length + 1)) / (1 + length * (row + one_pass))
        for length in range(MAX_DRAFT_TOKENS + 1)
    )


@pytest.mark.parametrize("case", [(0.7, 0.05, 0.08), (0.9, 0.05, 0.05), (0.85, 0.4, 0.1)])
def test_a_network_that_pays_gains_nearly_what_the_best_fixed_length_would(case):
    simulation = Simulation(*case)
    simulation.speed_up(replies=1)
    assert simulation.speed_up(prompt_length=20) > 0.85 * best_fixed_length(*case) > 1.05


@pytest.mark.parametrize(
    ("case", "together"),
    [((0.0, 0.1, 0.1), 1), ((0.7, 0.1, 1.0), 1), ((0.6, 0.8, 0.1), 1), ((0.5, 0.3, 0.2), 4)],
    ids=["never right", "slow", "costly rows", "a batch"],
)
def test_a_network_that_does_not_pay_costs_under_3_percent_once_it_is_measured(case, together):
    simulation = Simulation(*case)
    simulation.speed_up(replies=1, together=together)
    assert simulation.speed_up(together=together) > 0.97


def test_a_network_that_has_been_given_up_is_used_again_once_it_is_right():
    simulation = Simulation(0.0, 0.05, 0.05)
    assert simulation.speed_up(replies=2) < 1
    simulation.accuracy = 0.8
    simulation.speed_up(replies=4)
    assert simulation.speed_up(replies=2) > 1.8


def test_a_long_prompt_is_not_computed_again_for_short_replies():
    simulation = Simulation(0.8, 0.1, 0.2)
    simulation.speed_up(replies=20, length=8)
    assert simulation.speed_up(replies=40, length=8) > 0.97


def test_a_network_does_not_run_while_a_lookup_does_better():
    simulation = Simulation(0.7, 0.05, 0.08, token_at=lambda position: position % 300)
    assert simulation.speed_up() > 7
    assert simulation.passes == 0
