"""The reference kernels for the work between matmuls in Qwen4, Gemma and Inkling.

Each treats a token's rows alone. A method that takes weights gives a function of a step's tensors,
which are float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import Backend, Linear, Norm
from tercet.model.compute.backends.reference.backend import activate, sigmoid
from tercet.model.specs.spec import Activation, Heads

Rowwise = Callable[[Tensor], Tensor]
GatedRead = Callable[[Tensor], tuple[Tensor, Tensor]]
MessageGate = Callable[[Tensor, Tensor], Tensor]
Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]
RelativeRows = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class RmsNorm:
    """Equals the reference's `rms_norm`, in two passes over the input and with one temporary.

    With several `streams`, it takes [tokens, streams, size], and each stream has its own weights.
    """

    def __init__(self, norm: Norm, streams: int = 1) -> None:
        self.size = len(norm.weight) // streams
        self._weight = norm.weight.view(streams, -1).squeeze(0) * self.size**0.5
        self._epsilon = norm.weight.new_tensor(self.size * norm.epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x.mul(self._weight).div_(lengths.mul_(lengths).add_(self._epsilon).sqrt_())


@dataclass(frozen=True, slots=True)
class RelativeHeads:
    """`RelativeAttentionSpec` explains these."""

    heads: Heads
    query_scale: Tensor
    bias_scale: Tensor
    clip: float
    bias_clip: float


class RowwiseKernels:
    def rms_norm(self, norm: Norm, streams: int = 1) -> Rowwise:
        return RmsNorm(norm, streams)

    def activation(self, activation: Activation) -> Rowwise:
        """Of rows that have their gates, and then their ups."""

        def activated(x: Tensor) -> Tensor:
            gate, up = x.chunk(2, dim=1)
            return activate(gate, up, activation)

        return activated

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """Multiplies `x` in place by the sigmoid of the last values in each row of `logits`."""
        return x.mul_(sigmoid(logits[:, -x.shape[1] :]))

    def gated_read(self, norm: Norm, count: int, rank: int, down: Linear, up: Linear) -> GatedRead:
        """From Qwen4's `count` streams to a sublayer's input, and any gates by which it writes."""
        normalize = self.rms_norm(norm, count)

        def read(streams: Tensor) -> tuple[Tensor, Tensor]:
            normalized = normalize(streams)
            logits = down(normalized.flatten(1)).div_(count)
            gates = sigmoid(logits)
            shares = sigmoid(up(logits[:, :rank] * gates[:, :rank])).view_as(streams)
            return reduce(torch.add, shares.mul_(normalized).unbind(1)) / count, gates[:, rank:] * 2

        return read

    def gated_write(self, streams: Tensor, result: Tensor, gates: Tensor) -> Tensor:
        """Adds `result` to each stream in place, times its gate."""
        return streams.add_(gates[:, :, None] * result[:, None])

    def attend_over_depth(self, states: Sequence[Tensor], queries: Tensor) -> Sequence[Tensor]:
        """For each of `queries`, a weighted mean of `states`, which are each [tokens, hidden]."""
        means = []
        for query in queries:
            scores = torch.stack([(state * query).sum(1, keepdim=True) for state in states])
            weights = (scores - scores.amax(0)).exp_()
            weighted = (state * weight for state, weight in zip(states, weights, strict=True))
            means.append(reduce(torch.add, weighted) / reduce(torch.add, weights))
        return means

    def message_gate(self, down: Tensor, up: Tensor, epsilon: float) -> MessageGate:
        """From an input and a message to their mixture, as `MessageGateSpec` describes it."""
        normalize = self.rms_norm(Norm(torch.ones(len(up) // 2), epsilon))

        def mix(x: Tensor, message: Tensor) -> Tensor:
            low = torch.cat([normalize(x), normalize(message)], dim=1) @ down.T
            gain, forget = (low @ up.T).tanh_().chunk(2, dim=1)
            return (x - forget * x).add_(gain * message)

        return mix

    def convolution(self, weights: Tensor, heads: int, scale: float) -> Convolve:
        """`weights` is [taps, channels], with the newest tap first.

        The function takes the inputs, [rows, channels]; each token's row for each tap, or -1; and
        what each token adds to each head's taps, [tokens, heads * taps], if it does.
        """
        by_head = weights.view(len(weights), 1, heads, -1)

        def convolve(inputs: Tensor, rows: Tensor, added: Tensor | None) -> Tensor:
            taps, recent = by_head, inputs[rows.T].masked_fill_(rows.T[:, :, None] < 0, 0)
            if added is not None:
                taps = taps + added.view(len(rows), heads, -1).permute(2, 0, 1)[..., None]
            terms = torch.unflatten(recent, 2, by_head.shape[2:]).mul_(taps)
            return reduce(torch.add, terms.unbind()).flatten(1) * scale

        return convolve

    def relative_rows(self, params: RelativeHeads) -> RelativeRows:
        """The function gives the rows that attention with a position bias takes.

        It takes the projection that has the queries, their vectors, their sinks and the output's
        gates; the keys; the values; and any scale of each token's queries, [tokens, 1].
        """
        heads = params.heads
        sizes = params.query_scale.numel(), params.bias_scale.numel(), heads.queries

        def rows(projected: Tensor, keys: Tensor, values: Tensor, scales: Tensor | None) -> Tensor:
            queries, vectors, sinks = projected[:, : sum(sizes)].split_with_sizes(sizes, dim=1)
            by_head = len(keys), heads.queries, -1
            queries = _clip(queries.view(by_head) * params.query_scale, params.clip)
            vectors = _clip(vectors.view(by_head) * params.bias_scale, params.bias_clip)
            keys = _clip(keys.view(len(keys), heads.kv, -1), params.clip)
            if scales is not None:
                queries, vectors = queries.mul_(scales), vectors.mul_(scales)
            return torch.cat([queries, keys, values, vectors, sinks], dim=1)

        return rows


def _clip(heads: Tensor, most: float) -> Tensor:
    """Shortens [tokens, heads, width], and returns it as [tokens, heads * width]."""
    lengths: Tensor = torch.linalg.vector_norm(heads, dim=2, keepdim=True)
    return (heads * (most / lengths.add_(1e-6)).clamp_(max=1)).flatten(1)


@runtime_checkable
class _HasRowwiseKernels(Protocol):
    rowwise: RowwiseKernels


def rowwise_kernels(backend: Backend[Any, Any]) -> RowwiseKernels:
    """The backend's own, if it has any."""
    return backend.rowwise if isinstance(backend, _HasRowwiseKernels) else RowwiseKernels()
