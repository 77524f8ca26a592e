"""What the vision and text encoders share: a layer's weights, bidirectional attention and GELU."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.parallel_for import ThreadPool
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import EncoderLayerSpec, LayerNormSpec

_GELU_ROWS = 64  # at a time, so that they stay in the cache from one operator to the next


class LayerNorm:
    def __init__(self, spec: LayerNormSpec, load: WeightLoader) -> None:
        self._weight, self._bias = load.parameter(spec.weight), load.parameter(spec.bias)
        self._epsilon = spec.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._epsilon)


class EncoderLayer:
    def __init__(self, spec: EncoderLayerSpec, load: WeightLoader) -> None:
        self.attention_norm = LayerNorm(spec.attention_norm, load)
        self.qkv, self.output = load.linear(spec.qkv), load.linear(spec.output)
        self.mlp_norm = LayerNorm(spec.mlp_norm, load)
        self.up, self.down = load.linear(spec.up), load.linear(spec.down)


class EncoderOperators:
    """An encoder's work between its matmuls, which is plain torch, spread over the threads."""

    def __init__(self, num_heads: int, gelu_is_exact: bool, load: WeightLoader) -> None:
        self._num_heads = num_heads
        self._gelu = _exact_gelu if gelu_is_exact else _tanh_gelu
        # Only the native CPU backend has threads of its own, and it leaves torch just one.
        threads = getattr(load.backend, "threads", None)
        self._threads = ThreadPool(threads) if threads else None
        self._heads_per_thread = -(-num_heads // (threads or 1))

    def gelu(self, x: Tensor) -> Tensor:
        """Overwrites `x`."""
        self._in_parallel(lambda rows: self._gelu(x[rows]), len(x), _GELU_ROWS)
        return x

    def attend(self, qkv: Tensor, lengths: list[int], bias: Tensor | None = None) -> Tensor:
        """Every token sees all of its own sequence. `lengths` are those of the packed sequences.

        `bias` is [heads, tokens, tokens] for the longest sequence, and is added to the scores.
        """
        projected = qkv.view(len(qkv), 3, self._num_heads, -1)
        out = qkv.new_empty(projected[:, 0].shape)
        inputs, outputs = torch.split(projected, lengths), torch.split(out, lengths)
        sequences = list(zip(inputs, outputs, strict=True))
        attend = partial(_attend, sequences, bias)
        self._in_parallel(attend, self._num_heads, self._heads_per_thread)
        return out.flatten(1)

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """For some of one sequence's queries. Each argument is [heads, tokens, dim]."""
        out = queries.new_empty(queries.transpose(0, 1).shape)

        def attend(heads: slice) -> None:
            q, k, v = (each[None, heads] for each in (queries, keys, values))
            out[:, heads] = functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)

        self._in_parallel(attend, self._num_heads, self._heads_per_thread)
        return out.flatten(1)

    def _in_parallel(self, work: Callable[[slice], None], total: int, most: int) -> None:
        if self._threads is None:
            work(slice(total))
        else:
            self._threads.parallel_for(work, total, most)


def _attend(sequences: list[tuple[Tensor, Tensor]], bias: Tensor | None, heads: slice) -> None:
    for projected, out in sequences:
        q, k, v = projected[:, :, heads].permute(1, 2, 0, 3).contiguous()[:, None]
        mask = None if bias is None else bias[None, heads, : len(out), : len(out)]
        out[:, heads] = functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)


def _tanh_gelu(x: Tensor) -> None:
    """As (1 + tanh(u)) / 2 = sigmoid(2u), which torch computes in half the time on a CPU."""
    scale = 2 * math.sqrt(2 / math.pi)
    x.mul_(x.square().mul_(0.044715 * scale).add_(scale).mul_(x).sigmoid_())


def _exact_gelu(x: Tensor) -> None:
    x.copy_(functional.gelu(x))
