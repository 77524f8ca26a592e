"""Batched sampling on the GPU, by the rules of `sampling/sampler.py`, with no synchronization.

The host uploads everything that doesn't depend on the logits: sampling parameters, grammar
bitmasks, the penalties' token counts, and each row's random noise. The noise is what the host's own
sampler would use, so the two sample the same token from the same logits, except for rounding in a
near tie.

Each row's result is packed as float32, so that one copy brings back the whole step:

  [max logit, token, its logprob, the alternatives' tokens..., their logprobs...]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.network import Network
from tercet.model.compute.sampling.sampler import (
    GUMBEL_GROUP_SIZE,
    LOWEST_LOGPROB,
    MIN_TEMPERATURE,
    SampledRow,
    Sampler,
    clamp_parameter,
)
from tercet.model.compute.worker.gpu.transfer import upload
from tercet.model.protocol import TokenLogprobs

LOGIT_ROWS = 128  # at most: sorting them takes about 0.5 GB for 150,000 tokens
_MAX_TOPK = 1024  # for a larger k, sorting the whole row is quicker than `topk`
_NO_TARGET = -1
_DENSE_BIAS_SHARE = 1 / 16  # of the vocabulary; a larger bias is uploaded as a whole row

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """What to compute from one row of logits.

    With a `sampler`, sample the token at `position`. Without one, give the logprob of `token`,
    which is the next token of a prompt.
    """

    sampler: Sampler | None = None
    position: int = 0
    allowed: bytes | None = None  # the bitmask from `GrammarMatcher.allowed`
    token: int = 0
    alternatives: int | None = None  # how many top logprobs to give; None for no logprobs


def logit_rows(step_tokens: int) -> int:
    """How many rows are sampled at a time. Steps are small where memory is short."""
    return min(max(step_tokens // 32, 16), LOGIT_ROWS)


def sample_hidden(
    network: Network, hidden: Tensor, requests: Sequence[SampleRequest], rows: int
) -> Tensor:
    """A packed result for each row of hidden states, sampling `rows` of them at a time."""
    alternatives = min(max(request.alternatives or 0 for request in requests), network.vocab_size)
    spans = [slice(first, first + rows) for first in range(0, len(requests), rows)]
    parts = [sample(network.logits(hidden[span]), requests[span], alternatives) for span in spans]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def sampled_tokens(results: Tensor) -> Tensor:
    """From packed results to int32 [rows]."""
    return results[:, 1].int()


def sample(logits: Tensor, requests: Sequence[SampleRequest], alternatives: int) -> Tensor:
    """A packed result for each row of `logits`, still on the device. Overwrites `logits`.

    `alternatives` is the most that any row of the step wants, and at most the vocabulary's size.
    """
    vocab_size = logits.shape[1]
    sampling_inputs, max_k = _sampling_inputs(requests, vocab_size)
    inputs = upload(sampling_inputs | _adjustment_inputs(requests, vocab_size), logits.device)
    _adjust(logits, inputs)
    max_logits, tokens = logits.max(dim=1, keepdim=True)
    if "noise" in inputs:
        sampled = _gumbel_max(_weights(logits, max_logits, inputs, max_k), inputs["noise"])
        tokens = torch.where(inputs["is_random"], sampled.clamp_(max=vocab_size - 1), tokens)
    if "targets" in inputs:
        tokens = torch.where(inputs["targets"] == _NO_TARGET, tokens, inputs["targets"])
    if all(request.alternatives is None for request in requests):
        return functional.pad(torch.cat([max_logits, tokens.float()], 1), (0, 1 + 2 * alternatives))
    logprobs = logits.log_softmax(dim=1)
    top, others = logprobs.topk(alternatives, dim=1)
    return torch.cat(
        [max_logits, tokens.float(), logprobs.gather(1, tokens), others.float(), top], 1
    )


def read_result(row: list[float], request: SampleRequest) -> SampledRow:
    """Unpack one row's result."""
    max_logit, token, logprob, *rest = row
    tokens, logprobs = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    ranked = sorted(zip(tokens, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
    alternatives = [
        (int(other), max(value, LOWEST_LOGPROB))
        for other, value in ranked[: request.alternatives or 0]
        if value > -np.inf
    ]
    return SampledRow(
        TokenLogprobs(int(token), max(logprob, LOWEST_LOGPROB), alternatives), max_logit
    )


def _adjustment_inputs(requests: Sequence[SampleRequest], vocab_size: int) -> Arrays:
    """The inputs for grammar masks, bias and penalties. Those that no row uses are left out."""
    arrays: Arrays = {}
    samplers = [(row, request.sampler) for row, request in enumerate(requests) if request.sampler]
    if masks := {row: request.allowed for row, request in enumerate(requests) if request.allowed}:
        size = -(-vocab_size // 8)
        arrays["grammar rows"] = np.array(list(masks), np.int64)
        arrays["allowed"] = np.stack(
            [np.frombuffer(mask.ljust(size, b"\0"), np.uint8, size) for mask in masks.values()]
        )
    if repeating := [(row, each, each.seen) for row, each in samplers if each.seen is not None]:
        arrays["repetition rows"] = np.array([row for row, _, _ in repeating], np.int64)
        arrays["repetition factors"] = _column(
            [each.repetition_factor for _, each, _ in repeating], np.float32
        )
        arrays["seen"] = np.stack(
            [np.packbits(seen, bitorder="little") for _, _, seen in repeating]
        )
    most_sparse = vocab_size * _DENSE_BIAS_SHARE
    if dense := {row: each for row, each in samplers if len(each.biased) > most_sparse}:
        arrays |= _dense_bias_inputs(dense, vocab_size)
    sparse = {
        "bias": [
            (row, each.biased, each.bias)
            for row, each in samplers
            if 0 < len(each.biased) <= most_sparse
        ],
        "penalty": [(row, *each.penalties()) for row, each in samplers if each.has_count_penalties],
    }
    for name, entries in sparse.items():
        if entries:
            offsets = [row * vocab_size + tokens for row, tokens, _ in entries]
            arrays[f"{name} offsets"] = np.concatenate(offsets)
            arrays[name] = np.concatenate([values for _, _, values in entries])
    if len(samplers) < len(requests):
        arrays["targets"] = _column(
            [_NO_TARGET if p.sampler else p.token for p in requests], np.int64
        )
    return arrays


def _dense_bias_inputs(samplers: dict[int, Sampler], vocab_size: int) -> Arrays:
    """`samplers` are by row. The choices of a prompt share a bias, which is uploaded once."""
    distinct = {id(sampler.bias): sampler for sampler in samplers.values()}
    numbers = {key: number for number, key in enumerate(distinct)}
    biases = np.zeros((len(distinct), vocab_size), np.float32)
    for bias, sampler in zip(biases, distinct.values(), strict=True):
        bias[sampler.biased] = sampler.bias
    return {
        "dense biases": biases,
        "dense bias rows": np.array(list(samplers), np.int64),
        "dense bias numbers": np.array([numbers[id(s.bias)] for s in samplers.values()], np.int64),
    }


def _adjust(logits: Tensor, inputs: dict[str, Tensor]) -> None:
    """Apply the grammar masks, and then do as `Sampler.adjust`, in place."""
    vocab_size = logits.shape[1]
    if (rows := inputs.get("grammar rows")) is not None:
        allowed = _unpack_bits(inputs["allowed"], vocab_size)
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(~allowed, -torch.inf))
    if (rows := inputs.get("dense bias rows")) is not None:
        biases = inputs["dense biases"].index_select(0, inputs["dense bias numbers"])
        logits.index_add_(0, rows, biases)
    if "bias" in inputs:
        logits.view(-1).index_add_(0, inputs["bias offsets"], inputs["bias"])
    if (rows := inputs.get("repetition rows")) is not None:
        values, factors = logits.index_select(0, rows), inputs["repetition factors"]
        penalized = torch.where(values > 0, values / factors, values * factors)
        logits.index_copy_(
            0, rows, torch.where(_unpack_bits(inputs["seen"], vocab_size), penalized, values)
        )
    if "penalty" in inputs:
        logits.view(-1).index_add_(0, inputs["penalty offsets"], inputs["penalty"], alpha=-1)


def _unpack_bits(packed: Tensor, count: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return ((packed[:, :, None] >> shifts) & 1).flatten(1)[:, :count].bool()


def _sampling_inputs(requests: Sequence[SampleRequest], vocab_size: int) -> tuple[Arrays, int]:
    """The inputs for the rows that aren't greedy, and the largest k that any row's top-k needs.

    A row with top-p and no top-k needs the whole vocabulary.
    """
    count = len(requests)
    random_samplers = {
        row: request.sampler
        for row, request in enumerate(requests)
        if request.sampler and request.sampler.params.temperature >= MIN_TEMPERATURE
    }
    if not random_samplers:
        return {}, 0
    arrays: Arrays = {
        "is_random": np.zeros((count, 1), np.bool_),
        "inverse_temperature": np.ones((count, 1), np.float32),
        "min_p": np.zeros((count, 1), np.float32),
        "noise": np.ones(
            (count, GUMBEL_GROUP_SIZE + -(-vocab_size // GUMBEL_GROUP_SIZE)), np.float32
        ),
    }
    top_ks = {}
    for row, sampler in random_samplers.items():
        params = sampler.params
        arrays["is_random"][row] = True
        arrays["inverse_temperature"][row] = 1 / clamp_parameter(params.temperature)
        arrays["min_p"][row] = min(params.min_p, 1.0)
        arrays["noise"][row] = sampler.exponential_noise(requests[row].position, vocab_size)
        if 0 < params.top_k < vocab_size or params.top_p < 1:
            top_ks[row] = min(params.top_k, vocab_size) if params.top_k > 0 else vocab_size
    if top_ks:
        top_ps = [random_samplers[row].params.top_p for row in top_ks]
        arrays["truncated rows"] = np.array(list(top_ks), np.int64)
        arrays["last"] = _column([max_k - 1 for max_k in top_ks.values()], np.int64)
        arrays["top_p"] = _column([p if p < 1 else np.inf for p in top_ps], np.float32)
    return arrays, max(top_ks.values(), default=0)


def _weights(logits: Tensor, max_logits: Tensor, inputs: dict[str, Tensor], max_k: int) -> Tensor:
    """As `token_weights`, for every row."""
    weights = (logits - max_logits).mul_(inputs["inverse_temperature"]).exp_()
    if (rows := inputs.get("truncated rows")) is not None:
        row_logits, last = logits.index_select(0, rows), inputs["last"]
        if max_k > _MAX_TOPK:
            best = row_logits.sort(dim=1, descending=True).values[:, :max_k]
        else:
            best = row_logits.topk(max_k, dim=1).values
        # Top-k drops what is below the k-th best logit. Top-p then finds its cut-off in the rest.
        kept = weights.index_select(0, rows).masked_fill_(row_logits < best.gather(1, last), 0)
        inverse_temperature = inputs["inverse_temperature"].index_select(0, rows)
        cumulative = (best - best[:, :1]).mul_(inverse_temperature).exp_().cumsum(dim=1)
        cutoff = (cumulative < inputs["top_p"] * kept.sum(dim=1, keepdim=True)).sum(
            dim=1, keepdim=True
        )
        thresholds = best.gather(1, torch.minimum(cutoff, last))
        weights.index_copy_(0, rows, kept.masked_fill_(row_logits < thresholds, 0))
    return weights.masked_fill_(weights < inputs["min_p"], 0)


def _gumbel_max(weights: Tensor, noise: Tensor) -> Tensor:
    """As the host's two-level Gumbel-max, for every row."""
    groups = functional.pad(weights, (0, -weights.shape[1] % GUMBEL_GROUP_SIZE)).view(
        len(weights), -1, GUMBEL_GROUP_SIZE
    )
    first = (groups.sum(dim=2) / noise[:, GUMBEL_GROUP_SIZE:]).argmax(dim=1, keepdim=True)
    members = groups.gather(1, first[:, :, None].expand(-1, 1, GUMBEL_GROUP_SIZE))[:, 0]
    return first * GUMBEL_GROUP_SIZE + (members / noise[:, :GUMBEL_GROUP_SIZE]).argmax(
        dim=1, keepdim=True
    )


def _column(values: Sequence[float], dtype: type[np.generic]) -> NDArray[Any]:
    return np.array(values, dtype)[:, None]
