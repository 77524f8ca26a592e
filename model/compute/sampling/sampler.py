"""Sampling on the host: logit bias, penalties, temperature, top-k, top-p, min-p, and the draw.

A sampled token is a pure function of the logits, the seed, the choice's index and the position.
There is no generator state, so neither the rest of the batch nor a preemption can change a token.
`worker/gpu/sampling.py` applies the same rules on a GPU.

The vocabulary is sorted only if the top-p nucleus spans it. Rows are numpy views, because at this
size numpy's operators cost a fraction of torch's, and stay on one thread.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tercet.model.protocol import SamplingParams, TokenLogprobs

Row = NDArray[np.float32]  # [vocabulary]; a forbidden token has -inf
Tokens = NDArray[np.intp]

MIN_TEMPERATURE = 1e-6  # a lower temperature is greedy
_MAX_PARAMETER = 1e9  # parameters are clamped to this, so that no product overflows float32
LOWEST_LOGPROB = -9999.0
GUMBEL_GROUP_SIZE = 256  # tokens in each group of the two-level Gumbel-max
# Top-p sorts only the weights above the first of these bounds that leaves it enough probability.
_TOP_P_PREFILTERS = (2.0**-7, 2.0**-12, 2.0**-17, 0.0)


@dataclass(frozen=True, slots=True)
class SampledRow:
    """The result of a row of logits that a GPU has sampled already."""

    logprobs: TokenLogprobs  # of the sampled token, or of the prompt's next token
    max_logit: float  # NaN if any logit was NaN

    def checked(self) -> TokenLogprobs:
        """The token and its logprobs. Raises `ValueError` if the row had no valid token."""
        _check_max_logit(self.max_logit)
        return self.logprobs


class Sampler:
    """One sequence's sampling parameters, and the token counts that its penalties need."""

    def __init__(
        self, params: SamplingParams, choice: int, vocab_size: int, prompt: Sequence[int]
    ) -> None:
        self.params = params
        self._choice = choice
        bias = dict(params.logit_bias)
        if any(not 0 <= token < vocab_size for token in bias):
            raise ValueError("logit_bias names a token outside the vocabulary")
        self.biased = np.array(list(bias), np.intp)
        self.bias = np.array([clamp_parameter(value) for value in bias.values()], np.float32)
        self.seen: NDArray[np.bool_] | None = None  # by token, for the repetition penalty
        if params.repetition_penalty != 1:
            self.seen = np.zeros(vocab_size, np.bool_)
            self.seen[prompt] = True
        self._counts: dict[int, int] = {}
        self._penalties: Row | None = None
        if params.presence_penalty or params.frequency_penalty:
            self._penalties = np.zeros(vocab_size, np.float32)

    def fork(self, choice: int) -> Self:
        """The sampler of another choice. It shares the bias, which may span the vocabulary."""
        fork = copy(self)
        fork._choice = choice
        fork.seen = copy(self.seen)
        fork._counts, fork._penalties = copy(self._counts), copy(self._penalties)
        return fork

    def accept(self, token: int) -> None:
        """Count a generated token towards the penalties."""
        if self.seen is not None:
            self.seen[token] = True
        if self._penalties is not None:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            presence, frequency = self.params.presence_penalty, self.params.frequency_penalty
            self._penalties[token] = clamp_parameter(presence + frequency * count)

    @property
    def repetition_factor(self) -> float:
        return max(clamp_parameter(self.params.repetition_penalty), 1 / _MAX_PARAMETER)

    @property
    def has_penalties(self) -> bool:
        """Whether a draw depends on the tokens that have been accepted."""
        return self.seen is not None or self._penalties is not None

    @property
    def has_count_penalties(self) -> bool:
        """Whether the presence or the frequency penalty applies to any token yet."""
        return bool(self._counts)

    def penalties(self) -> tuple[Tokens, Row]:
        """The generated tokens, and what presence and frequency subtract from each one's logit."""
        assert self._penalties is not None
        tokens = np.fromiter(self._counts, np.intp, len(self._counts))
        return tokens, self._penalties[tokens]

    def adjust(self, logits: Row) -> None:
        """Apply the bias and the penalties, in place."""
        if len(self.biased):
            logits[self.biased] += self.bias
        if self.seen is not None:
            factor = self.repetition_factor
            seen = np.flatnonzero(self.seen)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / factor, values * factor)
        if self._penalties is not None:
            logits -= self._penalties

    def draw(self, logits: Row, position: int) -> int:
        """Sample the token at `position`, leaving `logits` unchanged."""
        best = _argmax(logits)
        if self.params.temperature < MIN_TEMPERATURE:
            return best
        weights = token_weights(logits, logits[best], self.params)
        return _gumbel_max(weights, self.exponential_noise(position, len(logits)))

    def exponential_noise(self, position: int, vocab_size: int) -> NDArray[np.float64]:
        """All the randomness for one position: Exp(1) variates, as `_gumbel_max` takes them.

        The first `GUMBEL_GROUP_SIZE` are for the tokens within a group, and the rest for the
        groups.
        """
        key = struct.pack("<QQQ", self.params.seed, self._choice, position)
        count = GUMBEL_GROUP_SIZE + -(-vocab_size // GUMBEL_GROUP_SIZE)
        bits = np.frombuffer(hashlib.shake_128(key).digest(4 * count), "<u4")
        noise: NDArray[np.float64] = -np.log((bits + 0.5) / 2**32)
        return noise


def token_weights(logits: Row, max_logit: float, params: SamplingParams) -> Row:
    """Each token's probability relative to the likeliest, or 0 if top-k, top-p or min-p drops it.

    Tokens that tie at a cut-off are all kept.
    """
    kept = _top_tokens(logits, params.top_k) if 0 < params.top_k < len(logits) else None
    weights = (logits if kept is None else logits[kept]) - max_logit
    if params.temperature != 1:
        weights *= 1 / clamp_parameter(params.temperature)
    np.exp(weights, out=weights)
    threshold = min(params.min_p, 1.0)
    if params.top_p < 1:
        threshold = max(threshold, _top_p_threshold(weights, params.top_p))
    if threshold > 0:
        weights *= weights >= threshold
    if kept is None:
        return weights
    all_weights = np.zeros(len(logits), np.float32)
    all_weights[kept] = weights
    return all_weights


def score(logits: Row, token: int, alternatives: int) -> TokenLogprobs:
    """The token's logprob, and the top `alternatives`, which never include a forbidden token."""
    shifted = logits - logits[_argmax(logits)]
    log_total = math.log(np.exp(shifted).sum())

    def logprob(candidate: int) -> float:
        return max(float(shifted[candidate]) - log_total, LOWEST_LOGPROB)

    if not alternatives:
        return TokenLogprobs(token, logprob(token), [])
    top = _top_tokens(logits, min(alternatives, len(logits)))
    ranked = top[np.argsort(-logits[top], kind="stable")][:alternatives].tolist()
    return TokenLogprobs(token, logprob(token), [(other, logprob(other)) for other in ranked])


def clamp_parameter(value: float) -> float:
    return max(-_MAX_PARAMETER, min(value, _MAX_PARAMETER))


def _argmax(logits: Row) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    _check_max_logit(logits[best])
    return best


def _check_max_logit(max_logit: float) -> None:
    if max_logit == -math.inf:
        raise ValueError("every token is forbidden")
    if not math.isfinite(max_logit):
        raise ValueError(f"the logits hold {max_logit}")


def _top_tokens(logits: Row, count: int) -> Tokens:
    """The `count` likeliest tokens that aren't forbidden, with any ties, in order of their ids."""
    # Fold the row into columns. Each column's maximum is a different token's logit, so the count-th
    # largest maximum is a lower bound on the count-th largest logit.
    width = min(max(4 * count, 1024), len(logits))
    maxima = logits[: len(logits) // width * width].reshape(-1, width).max(axis=0)
    bound = max(np.partition(maxima, -count)[-count], np.finfo(np.float32).min)
    tokens = np.flatnonzero(logits >= bound)
    if len(tokens) <= count:
        return tokens
    values = logits[tokens]
    return np.compress(values >= np.partition(values, -count)[-count], tokens)


def _top_p_threshold(weights: Row, top_p: float) -> float:
    """The smallest weight in the top-p nucleus."""
    wanted = top_p * float(weights.sum())
    for threshold in _TOP_P_PREFILTERS:
        candidates = np.compress(weights > threshold, weights)
        if candidates.sum() >= wanted:
            break
    descending = np.sort(candidates)[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(wanted))
    return float(descending[min(last, len(descending) - 1)])


def _gumbel_max(weights: Row, noise: NDArray[np.float64]) -> int:
    """Sample in proportion to `weights`, as the argmax of weight / Exp(1): the Gumbel-max trick.

    Rounding error in the weights changes the result only in a near tie, whereas in a cumulative sum
    it would move every later boundary. The trick is applied twice, to choose a group of tokens and
    then a token within it. That gives the same distribution from a few hundred random numbers.
    """
    groups = np.add.reduceat(weights, np.arange(0, len(weights), GUMBEL_GROUP_SIZE))
    first = int((groups / noise[GUMBEL_GROUP_SIZE:]).argmax()) * GUMBEL_GROUP_SIZE
    members = weights[first : first + GUMBEL_GROUP_SIZE]
    return first + int((members / noise[: len(members)]).argmax())
