"""Inkling's attention, with a relative position bias. `RelativeAttentionSpec` describes it."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tercet.model.compute.backends.interface import AttentionParams
from tercet.model.compute.backends.reference.rowwise import RelativeHeads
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
        self._convolve_keys = ShortConvolution(spec.key_convolution, load)
        self._convolve_values = ShortConvolution(spec.value_convolution, load)
        scales = load.parameter(spec.query_scale), load.parameter(spec.bias_scale)
        heads = RelativeHeads(spec.heads, *scales, spec.query_and_key_clip, spec.bias_clip)
        self._rows, self._gate = load.rowwise.relative_rows(heads), load.rowwise.gate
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
        projected, scales = self._query(inputs[0]), None
        keys = self._convolve_keys(self._key(inputs[1]), rings[0], context)
        values = self._convolve_values(self._value(inputs[2]), rings[1], context)
        if spec.growth:
            scales = context.once((spec.growth, spec.onset), partial(self._scales, context))
        rows = self._rows(projected, keys, values, scales)
        attended = attend(rows, context.attention_metadata(group, None))
        return self._output(self._gate(attended, projected))

    def _scales(self, context: ForwardContext) -> Tensor:
        lengths = (context.batch.positions[:, None] + 1) / self._spec.onset
        return lengths.clamp_(min=1).log_().mul_(self._spec.growth).add_(1)
