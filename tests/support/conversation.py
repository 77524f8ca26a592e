"""A few steps of every kind through a runner, for comparing one executor with another."""

import random

import pytest
import torch

from tercet.model.compute.spec_decode.speculator import Speculator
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


def driver_for(network, executor=None, speculator=None):
    states = 3 if network.state_bytes else 0
    runner = ModelRunner(network, BLOCKS, Odd, speculator, num_states=states, executor=executor)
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


class Drafts:
    """A `Speculator`'s proposer that knows the replies, but has each draft's second token wrong."""

    num_hidden_states = 0

    def __init__(self, texts):
        self._texts = texts

    def propose(self, requests, rows, costs):
        return [self._draft(list(request.sequence.tokens), request.most) for request in requests]

    def _draft(self, tokens, most):
        text = next(text for text in self._texts if text[: len(tokens)] == tokens)
        draft = text[len(tokens) :][:most]
        return [(token ^ 2 * (place == 1), 1.0) for place, token in enumerate(draft)]


def assert_drafts_change_no_reply(network, executor, reference):
    """One sequence has a grammar and penalties, one is greedy, and one has no drafts."""

    def start(driver):
        driver.admit(
            admission(0, PROMPT[:2], constraint=Constraint("odd"), state=0, **SAMPLED),
            admission(1, PROMPT[5:8], logprobs=1, state=1),
            admission(2, PROMPT[9:10], logprobs=1, state=2),
        )
        driver.step(*map(driver.next_chunk, range(3)))
        return driver

    plain = start(driver_for(reference))
    for _ in range(4):
        plain.step(*map(plain.next_chunk, range(3)))
    speculator = Speculator([Drafts(plain.tokens.values())], clock=lambda: 0)
    ours = start(driver_for(network, executor, speculator))
    outputs = ours.step(*(ours.next_chunk(n, lookahead=most) for n, most in enumerate((3, 1, 0))))
    assert [(each.proposed, len(each.tokens)) for each in outputs] == [(3, 2), (1, 2), (0, 1)]
    ours.step(*map(ours.next_chunk, range(3)))  # which reads the KV and state that those left
    for sequence, scores in ours.logprobs.items():
        expected = plain.logprobs[sequence][: len(scores)]
        assert [each.token for each in scores] == [each.token for each in expected]
        logprobs = [each.logprob for each in expected]
        assert [each.logprob for each in scores] == pytest.approx(logprobs, abs=2e-3)


def assert_same_conversation(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=2e-3)
