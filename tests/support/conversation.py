"""A few steps of every kind through a runner, for comparing one executor with another."""

import random

import pytest
import torch

from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.protocol import Constraint
from tests.support.steps import Driver, admission

BLOCKS = 12
PROMPT = random.Random(0).choices(range(280), k=40)
SAMPLED = {"seed": 3, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}


class Odd:
    """A grammar matcher that allows odd tokens, once it has compiled."""

    def __init__(self, constraint, generated):
        self.compiled, self.broken = constraint.grammar != "slow", constraint.grammar == "broken"

    def ready(self, timeout=0.0):
        self.compiled |= timeout > 0
        return self.compiled

    def allowed(self):
        self.restrict(torch.zeros(1))
        return b"\xaa" * 40

    def restrict(self, logits):
        if self.broken:
            raise RuntimeError("broken grammar")
        logits[::2] = -torch.inf

    def accept(self, token):
        assert token % 2


def driver_for(network, executor=None):
    states = 3 if network.state_bytes else 0
    runner = ModelRunner(network, BLOCKS, Odd, num_states=states, executor=executor)
    return Driver(runner.run, network.block_size, BLOCKS, network.kv_groups)


def converse(driver):
    """A chunked prefill, a step that mixes kinds, a padded decode step, and a full one."""
    driver.admit(
        admission(0, PROMPT[:35], score_prompt=True, logprobs=1, state=0),
        admission(1, PROMPT[:2], constraint=Constraint("odd"), state=1, **SAMPLED),
        admission(2, PROMPT[5:8], choice=1, state=2, **SAMPLED),
    )
    for sequences in ([0, 1], [2, 0, 1], [1, 2, 0], [0]):
        outputs = driver.step(*(driver.next_chunk(each, chunk=30) for each in sequences))
        assert [output.error for output in outputs] == [None] * len(sequences)
    scores = [driver.prompt_logprobs[0], *driver.logprobs.values()]
    return driver.tokens, [score.logprob for each in scores for score in each]


def assert_same_conversation(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=2e-3)
