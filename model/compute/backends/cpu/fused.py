"""The halves of a layer that only the C++ kernels run in one call: a delta net, and a whole MoE.

Each class checks its weights as it is built, and each step's tensors when it is called, because the
kernels check nothing. Whoever holds a C struct must also hold the tensors that it points into.
"""

import ctypes
from typing import get_args

import torch
from torch import Tensor

from tercet.model.compute.backends.cpu import library
from tercet.model.compute.backends.cpu.context import KernelContext, address_of, check_range
from tercet.model.compute.backends.cpu.layers import (
    NativeLinear,
    NativeMoe,
    PackedLinear,
    check_query_starts,
    norm_struct,
)
from tercet.model.compute.backends.interface import (
    DeltaNetParams,
    Norm,
    RouterParams,
    StateMetadata,
)
from tercet.model.specs.spec import Scoring

MOST_TAPS = 16  # of a delta net's convolution, as in csrc/delta_net.h


def unquantized_linear(
    context: KernelContext, weight: Tensor, bias: Tensor | None = None
) -> NativeLinear:
    """Small weights that decide a choice. Most were trained in bfloat16, which is half to read."""
    is_bfloat16 = torch.equal(weight.bfloat16().float(), weight)
    return PackedLinear(context, [weight], bias, torch.bfloat16 if is_bfloat16 else torch.float32)


class DeltaNetBlock:
    """out += output(delta_net(qkvz(x), x)), where x = norm(hidden)"""

    def __init__(
        self,
        context: KernelContext,
        norm: Norm | None,
        qkvz: NativeLinear,
        params: DeltaNetParams,
        output: NativeLinear,
    ) -> None:
        spec, hidden = params.spec, qkvz.inputs
        heads, values = spec.value_heads, spec.value_heads * spec.value_dim
        taps, channels = len(params.taps), 2 * spec.key_heads * spec.key_dim + values
        if heads % spec.key_heads or not 0 < taps <= MOST_TAPS:
            raise ValueError(
                f"no delta net has {spec.key_heads} and {heads} heads, and {taps} taps"
            )
        beta_and_dt = unquantized_linear(context, params.beta_and_dt)
        qkvz.check_shape(channels + values, hidden)
        beta_and_dt.check_shape(2 * heads, hidden)
        output.check_shape(hidden, values)
        self._context, self._hidden = context, hidden
        self._sources = params, qkvz, beta_and_dt, output
        self._conv_shape = taps - 1, channels
        self._recurrent_shape = heads * spec.key_dim, spec.value_dim
        self._projected_widths = channels + values, 2 * heads
        self._net = library.DeltaNet(
            *(spec.key_heads, spec.key_dim, heads, spec.value_dim, taps, spec.is_interleaved),
            address_of(params.taps, taps, channels),
            address_of(params.decay_rates, heads),
            address_of(params.dt_bias, heads),
            norm_struct(params.norm, spec.value_dim),
            spec.gate_is_sigmoid,
        )
        self._arguments = (
            norm_struct(norm, hidden),
            *(qkvz.struct, beta_and_dt.struct, self._net, output.struct),
        )

    def __call__(self, hidden: Tensor, metadata: StateMetadata, out: Tensor) -> tuple[Tensor, ...]:
        step, batch = self._step(metadata), metadata.batch
        addresses: list[int | None] = [
            address_of(x, step.tokens, self._hidden) for x in (hidden, out)
        ]
        kept: tuple[Tensor, ...] = ()
        if batch.deferred:
            starts = batch.query_starts.tolist()
            count = sum(starts[index + 1] - starts[index] for index in batch.deferred)
            kept = tuple(torch.empty(count, width) for width in self._projected_widths)
        addresses += [rows.data_ptr() for rows in kept] or [None, None]
        self._context.run("delta_net_block", *self._arguments, step, *addresses)
        return kept

    def update(self, qkvz: Tensor, rates: Tensor, metadata: StateMetadata) -> None:
        step, parts = self._step(metadata), zip((qkvz, rates), self._projected_widths, strict=True)
        addresses = (address_of(rows, step.tokens, width) for rows, width in parts)
        self._context.run("delta_net_update", self._net, step, *addresses)

    def _step(self, metadata: StateMetadata) -> library.StateStep:
        conv, recurrent, batch = metadata.conv_states, metadata.recurrent_states, metadata.batch
        assert batch.states is not None
        tokens, sequences = len(batch.positions), len(batch.states)
        slots = batch.states.tolist()
        if len(set(slots)) < sequences:
            raise ValueError("two sequences can't share a slot")
        check_range("slot", batch.states, min(len(conv), len(recurrent)))
        check_query_starts(batch.query_starts, tokens)
        return library.StateStep(
            address_of(batch.positions, tokens, dtype=torch.int32),
            address_of(batch.query_starts, sequences + 1, dtype=torch.int32),
            address_of(batch.states, sequences, dtype=torch.int32),
            bytes(index in batch.deferred for index in range(sequences)),
            address_of(conv[0], *self._conv_shape),
            address_of(recurrent[0], *self._recurrent_shape),
            *(conv.stride(0), recurrent.stride(0), tokens, sequences),
        )


class MoeBlock:
    """out += routed experts(x) + shared expert(x), where x = norm(hidden)"""

    def __init__(
        self,
        context: KernelContext,
        norm: Norm | None,
        router: RouterParams,
        experts: NativeMoe,
        shared: NativeMoe | None,
    ) -> None:
        spec, count, hidden = router.spec, experts.struct.count, experts.hidden
        weight, bias = router.weight, router.bias
        if router.shared_expert_gate is not None:  # The kernel takes it as one more logit.
            weight = torch.cat([weight, router.shared_expert_gate])
            bias = None if bias is None else torch.cat([bias, torch.zeros(1)])
        logits = unquantized_linear(context, weight, bias)
        logits.check_shape(count + (router.shared_expert_gate is not None), hidden)
        if count % spec.num_groups or (
            shared and (shared.struct.count, shared.hidden) != (1, hidden)
        ):
            raise ValueError("the router's groups or the shared expert don't fit the experts")
        self._context, self._hidden = context, hidden
        self._sources = router, logits, experts, shared
        struct = library.Router(
            logits.struct,
            None if router.selection_bias is None else address_of(router.selection_bias, count),
            *(count, spec.top_k, spec.num_groups, spec.top_groups),
            *(get_args(Scoring).index(spec.scoring), spec.renormalize, spec.scale),
            norm_struct(router.norm, hidden),
            None if router.expert_scales is None else address_of(router.expert_scales, count),
        )
        own_shared = ctypes.pointer(shared.struct) if shared else None
        self._arguments = norm_struct(norm, hidden), struct, experts.struct, own_shared

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        tokens = hidden.shape[0]
        addresses = (address_of(rows, tokens, self._hidden) for rows in (hidden, out))
        self._context.run("moe_block", *self._arguments, tokens, *addresses)
