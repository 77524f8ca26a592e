"""Inkling's attention, with a relative position bias. `RelativeAttentionSpec` describes it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import AttentionParams
from tercet.model.compute.backends.reference.backend import sigmoid
from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.convolution import ShortConvolution
from tercet.model.specs.spec import RelativeAttentionSpec


class RelativeAttention:
    """In a loop, each pass has KV of its own."""

    def __init__(
        self, spec: RelativeAttentionSpec, layer: int, passes: int, build: BuildContext
    ) -> None:
        load, self._spec = build.load, spec
        self._query, self._key, self._value, self._output = map(
            load.linear, (spec.query, spec.key, spec.value, spec.output)
        )
        self._widths = [matrix.shape[0] for matrix in spec.query.matrices]
        self._convolve_keys = ShortConvolution(spec.key_convolution, load)
        self._convolve_values = ShortConvolution(spec.value_convolution, load)
        self._query_scale = load.parameter(spec.query_scale)
        self._bias_scale = load.parameter(spec.bias_scale)
        params = partial(
            AttentionParams,
            heads=spec.heads,
            window=spec.window,
            value_norm=load.norm(spec.value_norm),
            position_bias=load.parameter(spec.bias_table),
            has_token_sinks=True,
        )
        places = [build.caches.paged_kv(layer, number) for number in range(passes)]
        self._kernels = [(build.backend.attention(params(kv.layer)), kv.group) for kv in places]

    def __call__(
        self,
        inputs: Sequence[Tensor],
        loop_pass: int,
        rings: Sequence[Table],
        context: ForwardContext,
    ) -> Tensor:
        """`inputs` are the queries', the keys' and the values'. `rings` are the last two's."""
        spec, (attend, group) = self._spec, self._kernels[loop_pass]
        queries, vectors, sinks, gates = self._query(inputs[0]).split_with_sizes(
            self._widths, dim=1
        )
        keys = self._convolve_keys(self._key(inputs[1]), rings[0], context)
        values = self._convolve_values(self._value(inputs[2]), rings[1], context)
        by_head = len(keys), spec.heads.queries, -1
        queries = _clip(queries.view(by_head) * self._query_scale, spec.query_and_key_clip)
        vectors = _clip(vectors.view(by_head) * self._bias_scale, spec.bias_clip)
        keys = _clip(keys.view(len(keys), spec.heads.kv, -1), spec.query_and_key_clip)
        if spec.growth:
            scales = context.once((spec.growth, spec.onset), partial(self._scales, context))
            queries, vectors = queries.mul_(scales), vectors.mul_(scales)
        row = torch.cat([queries, keys, values, vectors, sinks], dim=1)
        return self._output(
            attend(row, context.attention_metadata(group, None)).mul_(sigmoid(gates))
        )

    def _scales(self, context: ForwardContext) -> Tensor:
        lengths = (context.batch.positions[:, None] + 1) / self._spec.onset
        return lengths.clamp_(min=1).log_().mul_(self._spec.growth).add_(1)


def _clip(heads: Tensor, most: float) -> Tensor:
    """Shortens [tokens, heads, width] in place, and returns it as [tokens, heads * width]."""
    lengths: Tensor = torch.linalg.vector_norm(heads, dim=2, keepdim=True)
    return heads.mul_((most / lengths.add_(1e-6)).clamp_(max=1)).flatten(1)
