"""The gated delta net, for packed sequences whose recurrent state lies in slots.

Each value head remembers a matrix S from keys to values. At each token S decays, is corrected so
that it maps the token's key more nearly to its value, and is then read with the token's query:

    S = exp(g) * S;   S += outer(k, beta * (v - k @ S));   output = q @ S

Sequences with about as many new tokens form a bucket, which is padded to one length and computed at
once. So a step has one bucket for all that are decoding, and a few more for prompts.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.interface import (
    DeltaNetParams,
    FusingBackend,
    Norm,
    StateMetadata,
)
from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.layers.context import BuildContext, ForwardContext, FusedBlock
from tercet.model.compute.network import ForwardBatch
from tercet.model.specs.spec import DeltaNetSpec

_BUCKET_SIZE = 32  # sequences; their states are gathered, at 2 MB each in the published models
_CHUNK = 64  # tokens whose corrections are solved together


@dataclass(frozen=True, slots=True)
class Bucket:
    slots: Tensor  # [sequences]
    counts: Tensor  # [sequences]: their new tokens
    rows: Tensor  # [sequences, most new tokens]: places in the batch; padding is one past its end
    is_new: Tensor | None  # bool [sequences]: which start at position 0, unless none does
    is_deferred: bool  # Their states are read, but not updated.

    def gather(self, states: Tensor) -> Tensor:
        """A copy of these sequences' rows of `states`, with zeros for a sequence that is new."""
        own = states.index_select(0, self.slots)
        if self.is_new is not None:
            own.masked_fill_(self.is_new.view(-1, *[1] * (own.dim() - 1)), 0)
        return own


def form_buckets(batch: ForwardBatch, device: torch.device) -> list[Bucket]:
    """If each sequence has just one token, no value is read on the host, as a CUDA graph needs."""
    assert batch.states is not None
    slots, starts = batch.states.to(device).long(), batch.query_starts.to(device).long()
    counts, padding = starts.diff(), len(batch.tokens)
    is_new = batch.positions.to(device)[starts[:-1]] == 0

    def bucket(members: slice | list[int], length: int, is_deferred: bool = False) -> Bucket:
        offsets = torch.arange(length, device=device)
        rows = (starts[:-1][members, None] + offsets).where(
            offsets < counts[members, None], padding
        )
        none_is_new = device.type == "cpu" and not is_new[members].any()
        new = None if none_is_new else is_new[members]
        return Bucket(slots[members], counts[members], rows, new, is_deferred)

    if len(slots) == padding and not batch.deferred:
        return [bucket(part, 1) for part in _parts(len(slots))]
    lengths, alike = counts.tolist(), defaultdict(list)
    for sequence, length in enumerate(lengths):
        size_class = (length - 1).bit_length()  # so that padding is under a half
        alike[size_class, sequence in batch.deferred].append(sequence)
    return [
        bucket(members[part], max(lengths[n] for n in members[part]), is_deferred)
        for (_, is_deferred), members in alike.items()
        for part in _parts(len(members))
    ]


def _parts(count: int) -> list[slice]:
    return [slice(first, first + _BUCKET_SIZE) for first in range(0, count, _BUCKET_SIZE)]


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, layer: int, build: BuildContext) -> None:
        load = build.load
        self._spec = spec
        self._qkvz, self._output = load.linear(spec.qkvz), load.linear(spec.output)
        self._params = DeltaNetParams(
            spec,
            beta_and_dt=load.stacked(spec.beta_and_dt),
            taps=load.stacked(spec.convolution)[:, 0].T.contiguous(),
            decay_rates=-load.parameter(spec.a_log).exp(),
            dt_bias=load.parameter(spec.dt_bias),
            norm=load.norm(spec.norm),
        )
        self._taps, self._norm = self._params.taps, RmsNorm(self._params.norm)
        self._rank = build.rank if spec.output.is_partial else None
        self._conv_states, self._recurrent_states = build.caches.tables(layer)[:2]

    def fuse(self, norm: Norm | None, backend: FusingBackend) -> FusedBlock | None:
        fused = backend.delta_net_block(norm, self._qkvz, self._params, self._output)
        conv, recurrent = self._conv_states, self._recurrent_states
        if fused is None:
            return None

        def states(context: ForwardContext) -> StateMetadata:
            return StateMetadata(context.batch, conv.by_record, recurrent.by_record)

        def update(qkvz: Tensor, rates: Tensor, context: ForwardContext) -> None:
            fused.update(qkvz, rates, states(context))

        def block(hidden: Tensor, context: ForwardContext, out: Tensor) -> None:
            part = out if self._rank is None else torch.zeros_like(out)
            if kept := fused(hidden, states(context), part):
                context.deferred.add(update, kept)
            if self._rank is not None:
                out += self._rank.sum(part)

        return block

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        spec, params = self._spec, self._params
        qkv, gate, beta, dt = self._project(x)
        log_decay = params.decay_rates * functional.softplus(dt + params.dt_bias)
        inputs = qkv, beta.sigmoid(), log_decay
        mixed = self._mix(*inputs, context)
        if rows := context.deferred.rows:
            context.deferred.add(self._mix, [each[rows] for each in inputs])
        gate = gate.sigmoid() if spec.gate_is_sigmoid else functional.silu(gate)
        out = self._output(self._norm(mixed).flatten(1).mul_(gate))
        return self._rank.sum(out) if self._rank else out

    def _mix(self, qkv: Tensor, beta: Tensor, log_decay: Tensor, context: ForwardContext) -> Tensor:
        """The convolution and the delta rule, which give [tokens, value heads, value_dim]."""
        # The row that pads has a beta of 0 and no decay, so it leaves a state as it is.
        inputs = [functional.pad(each, (0, 0, 0, 1)) for each in (qkv, beta, log_decay)]
        out = qkv.new_empty(len(qkv) + 1, self._spec.value_heads, self._spec.value_dim)
        for bucket in context.once(Bucket, lambda: form_buckets(context.batch, context.device)):
            out[bucket.rows] = self._advance(bucket, *(each[bucket.rows] for each in inputs))
        return out[:-1]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Queries, keys and values side by side; the gate; beta; dt. Each is [tokens, width]."""
        spec, qkvz, beta_and_dt = self._spec, self._qkvz(x), x @ self._params.beta_and_dt.T
        if not spec.is_interleaved:
            qkv, gate = qkvz.tensor_split([self._taps.shape[1]], dim=1)
            beta, dt = beta_and_dt.chunk(2, dim=1)
            return qkv, gate, beta, dt
        values = spec.value_heads // spec.key_heads * spec.value_dim  # that go with one key head
        widths = [spec.key_dim, spec.key_dim, values, values]
        *heads, gate = qkvz.view(len(x), spec.key_heads, -1).split_with_sizes(widths, dim=2)
        beta, dt = beta_and_dt.view(len(x), spec.key_heads, 2, -1).unbind(2)
        qkv = torch.cat([part.flatten(1) for part in heads], dim=1)
        return qkv, gate.flatten(1), beta.flatten(1), dt.flatten(1)

    def _advance(self, bucket: Bucket, qkv: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
        """Moves the bucket's states on. Arguments and result are [sequences, tokens, ...]."""
        spec, (sequences, tokens, _) = self._spec, qkv.shape
        keys_width = spec.key_heads * spec.key_dim
        query_and_key, value = self._convolve(bucket, qkv).tensor_split([2 * keys_width], dim=2)
        heads = _unit_length(query_and_key.view(sequences, tokens, -1, spec.key_dim)).transpose(
            1, 2
        )
        sharing = spec.value_heads // spec.key_heads
        query, key = heads.repeat_interleave(sharing, dim=1).chunk(2, dim=1)
        value = value.view(sequences, tokens, -1, spec.value_dim).transpose(1, 2)

        stored = torch.unflatten(self._recurrent_states.by_record, 1, (spec.value_heads, -1))
        states = bucket.gather(stored)
        rule = _recurrent_delta_rule if tokens == 1 else _chunked_delta_rule
        out = rule(states, query, key, value, beta.mT[..., None], log_decay.mT[..., None])
        if not bucket.is_deferred:
            stored.index_copy_(0, bucket.slots, states)
        return out.mul_(spec.key_dim**-0.5).transpose(1, 2)

    def _convolve(self, bucket: Bucket, qkv: Tensor) -> Tensor:
        tokens, kept, stored = qkv.shape[1], len(self._taps) - 1, self._conv_states.by_record
        window = torch.cat([bucket.gather(stored), qkv], dim=1)
        if not bucket.is_deferred:
            last = bucket.counts[:, None] + torch.arange(kept, device=qkv.device)
            stored[bucket.slots] = window.take_along_dim(last[..., None], dim=1)
        out = qkv * self._taps[kept]
        for age in range(kept):
            out.addcmul_(window[:, age : age + tokens], self._taps[age])
        return functional.silu(out)


def _unit_length(x: Tensor) -> Tensor:
    return x * x.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()


def _recurrent_delta_rule(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """One token. `states` is updated in place, and the rest are [sequences, heads, 1, width].

    Decoding is bound by its passes over `states`, so the query and the key read it together.
    """
    states *= log_decay.exp()
    out, recalled = (torch.cat([query, key], dim=2) @ states).chunk(2, dim=2)
    correction = (value - recalled) * beta
    states.addcmul_(key.mT, correction)
    return out + query @ key.mT * correction


def _chunked_delta_rule(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """As `_recurrent_delta_rule`, for any number of tokens.

    Within a chunk, each token's correction depends on those before it, which makes a triangular
    system of equations. Its solution is linear in the state at the chunk's start, so all chunks'
    systems are solved at once, and only that state is carried from chunk to chunk.
    """
    tokens = query.shape[2]
    size = min(tokens, _CHUNK)
    # Each becomes [chunks, sequences * heads, size, width].
    query, key, value, beta, log_decay = (
        torch.unflatten(functional.pad(x, (0, 0, 0, -tokens % size)).flatten(0, 1), 1, (-1, size))
        .transpose(0, 1)
        .contiguous()
        for x in (query, key, value, beta, log_decay)
    )
    log_decay = log_decay.cumsum(2)  # from the chunk's start
    is_later = torch.ones(size, size, dtype=torch.bool, device=query.device).triu(1)
    decay_between = (log_decay - log_decay.mT).masked_fill_(is_later, -torch.inf).exp_()
    decay_since_start, decay_until_end = log_decay.exp(), decay_between[:, :, -1, :, None]

    system = (key @ key.mT).mul_(decay_between).mul_(beta)
    knowns = torch.cat([value, key * decay_since_start], dim=3).mul_(beta)
    solution = torch.linalg.solve_triangular(system, knowns, upper=False, unitriangular=True)
    from_values, from_state = solution.tensor_split([value.shape[3]], dim=3)
    scores = (query @ key.mT).mul_(decay_between)
    query, key = query * decay_since_start, key * decay_until_end

    state, outputs = states.flatten(0, 1), []
    for chunk in range(len(query)):
        corrections = torch.baddbmm(from_values[chunk], from_state[chunk], state, alpha=-1)
        outputs.append((query[chunk] @ state).baddbmm_(scores[chunk], corrections))
        state.mul_(decay_since_start[chunk, :, -1:]).baddbmm_(key[chunk].mT, corrections)
    return torch.unflatten(torch.cat(outputs, dim=1)[:, :tokens], 0, states.shape[:2])
