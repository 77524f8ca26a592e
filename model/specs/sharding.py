"""Tensor parallelism as a transform of a `ModelSpec`: one rank's shard is a smaller spec.

Mixers are split by head, together with their KV or state. A dense model's MLPs are split by width,
and a mixture's routed experts by number. Those experts are nearly all of a mixture's weights, so a
mixer that can't be split doesn't stop it: every rank then has that whole mixer.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from tercet.model.errors import StartupError
from tercet.model.specs.spec import (
    AttentionSpec,
    DeltaNetSpec,
    Heads,
    LatentAttentionSpec,
    LayerSpec,
    MixerSpec,
    MlpAndMoeSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
)
from tercet.model.specs.tensors import LinearSpec, ParameterSpec, TensorSpec

T = TypeVar("T", bound=TensorSpec)

_MOST_SUGGESTED = 64  # ranks


def shard(spec: ModelSpec, rank: int, ranks: int) -> ModelSpec:
    """Raises `StartupError`, which names what doesn't divide and the numbers of ranks that do."""
    if ranks == 1:
        return spec
    if obstacle := _obstacle(spec, ranks):
        choices = " or ".join(map(str, possible_ranks(spec)))
        remedy = f"choose {choices}" if choices else "leave the setting out"
        raise StartupError(f"--tensor-parallel {ranks} can't split {obstacle}: {remedy}.")
    is_mixture = bool(_moe_layers(spec))
    layers = tuple(_split_layer(layer, rank, ranks, is_mixture) for layer in spec.layers)
    spec = replace(spec, layers=layers)
    # Only the first rank samples and encodes images, so the others need no weights for those.
    return spec if rank == 0 else replace(spec, head=None, vision_encoder=None)


def possible_ranks(spec: ModelSpec) -> list[int]:
    """The numbers of ranks above one that the model can be split over."""
    return [ranks for ranks in range(2, _MOST_SUGGESTED + 1) if not _obstacle(spec, ranks)]


def _obstacle(spec: ModelSpec, ranks: int) -> str | None:
    if spec.text_encoder:
        return "an encoder"
    if moe_layers := _moe_layers(spec):
        counts = (moe.router.num_experts for moe in moe_layers)
        return next((f"the model's {count} experts" for count in counts if count % ranks), None)
    for layer in spec.layers:
        if obstacle := _mixer_obstacle(layer.mixer, ranks):
            return obstacle
        assert isinstance(layer.feed_forward, MlpSpec)
        if (width := layer.feed_forward.up.matrices[0].shape[0]) % ranks:
            return f"the model's MLPs, which are {width} wide"
    return None


def _moe_layers(spec: ModelSpec) -> list[MoeSpec]:
    parts = (layer.feed_forward for layer in spec.layers)
    inner = (part.moe if isinstance(part, MlpAndMoeSpec) else part for part in parts)
    return [part for part in inner if isinstance(part, MoeSpec)]


def _mixer_obstacle(mixer: MixerSpec, ranks: int) -> str | None:
    match mixer:
        case AttentionSpec(heads=heads) if mixer.norms_each_head and not mixer.indexer:
            if heads.queries % ranks:
                return f"the model's {heads.queries} attention heads"
            if heads.kv % ranks and ranks % heads.kv:  # Several ranks may copy one head.
                return f"the model's {heads.kv} key-value heads"
            return None
        case LatentAttentionSpec(num_heads=count):
            return f"the model's {count} attention heads" if count % ranks else None
        case DeltaNetSpec(key_heads=count):
            return f"the {count} key heads of the model's delta nets" if count % ranks else None
    return "this model's kind of attention"


def _split_layer(layer: LayerSpec, rank: int, ranks: int, is_mixture: bool) -> LayerSpec:
    mixer, feed_forward = layer.mixer, layer.feed_forward
    match None if _mixer_obstacle(mixer, ranks) else mixer:
        case AttentionSpec() as attention:
            mixer = _split_attention(attention, rank, ranks)
        case LatentAttentionSpec() as latent:
            mixer = _split_latent_attention(latent, rank, ranks)
        case DeltaNetSpec() as delta_net:
            mixer = _split_delta_net(delta_net, rank, ranks)
    match feed_forward:
        case MoeSpec():
            feed_forward = _split_experts(feed_forward, rank, ranks)
        case MlpAndMoeSpec(moe=moe):
            feed_forward = replace(feed_forward, moe=_split_experts(moe, rank, ranks))
        case MlpSpec() if not is_mixture:
            feed_forward = _split_mlp(feed_forward, rank, ranks)
    return replace(layer, mixer=mixer, feed_forward=feed_forward)


def _split_experts(moe: MoeSpec, rank: int, ranks: int) -> MoeSpec:
    experts = replace(moe.experts, local=_share(moe.router.num_experts, rank, ranks))
    return replace(moe, experts=experts)


def _split_mlp(mlp: MlpSpec, rank: int, ranks: int) -> MlpSpec:
    inner = _share(mlp.up.matrices[0].shape[0], rank, ranks)
    return replace(
        mlp,
        gate=_column_parallel(mlp.gate, [inner]),
        up=_column_parallel(mlp.up, [inner]),
        down=_row_parallel(mlp.down, inner, rank),
    )


def _split_attention(attention: AttentionSpec, rank: int, ranks: int) -> AttentionSpec:
    heads, dim, gate = attention.heads, attention.heads.dim, attention.output_gate
    query_heads, kv_heads = _share(heads.queries, rank, ranks), _share(heads.kv, rank, ranks)
    outputs, kv = (range(own.start * dim, own.stop * dim) for own in (query_heads, kv_heads))
    queries = _share(attention.qkv.matrices[0].shape[0], rank, ranks)  # with any gates among them
    return replace(
        attention,
        heads=Heads(len(query_heads), len(kv_heads), dim),
        qkv=_column_parallel(attention.qkv, [queries, kv, kv]),
        sinks=attention.sinks and _own_rows(attention.sinks, rank, ranks),
        output_gate=gate and _column_parallel(gate, [outputs]),
        output=_row_parallel(attention.output, outputs, rank),
    )


def _split_latent_attention(
    spec: LatentAttentionSpec, rank: int, ranks: int
) -> LatentAttentionSpec:
    """All heads share the latent, so every rank computes it and keeps the whole KV."""
    queries, outputs = spec.query.matrices[0].shape[0], spec.output.matrices[0].shape[1]
    return replace(
        spec,
        num_heads=spec.num_heads // ranks,
        query=_column_parallel(spec.query, [_share(queries, rank, ranks)]),
        kv_up=tuple(_own_rows(part, rank, ranks) for part in spec.kv_up),
        output=_row_parallel(spec.output, _share(outputs, rank, ranks), rank),
    )


def _split_delta_net(spec: DeltaNetSpec, rank: int, ranks: int) -> DeltaNetSpec:
    keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim

    def own(tensors: Sequence[T]) -> tuple[T, ...]:
        return tuple(_own_rows(tensor, rank, ranks) for tensor in tensors)

    def parts(qkv: T) -> list[T]:
        ends = (0, keys, 2 * keys, 2 * keys + values)
        return [qkv.select(0, slice(*span)) for span in pairwise(ends)]

    first, *gate = spec.qkvz.matrices
    (convolution,) = spec.convolution
    return replace(
        spec,
        key_heads=spec.key_heads // ranks,
        value_heads=spec.value_heads // ranks,
        qkvz=LinearSpec(own([first] if spec.is_interleaved else [*parts(first), *gate])),
        beta_and_dt=own(spec.beta_and_dt if spec.is_interleaved else _beta_and_dt_apart(spec)),
        convolution=own(parts(convolution)),
        a_log=_own_rows(spec.a_log, rank, ranks),
        dt_bias=_own_rows(spec.dt_bias, rank, ranks),
        output=_row_parallel(spec.output, _share(values, rank, ranks), rank),
    )


def _beta_and_dt_apart(spec: DeltaNetSpec) -> Sequence[ParameterSpec]:
    both, *others = spec.beta_and_dt
    heads = spec.value_heads
    return spec.beta_and_dt if others else [both.rows(0, heads), both.rows(heads, 2 * heads)]


def _own_rows(tensor: T, rank: int, ranks: int) -> T:
    rows = _share(tensor.shape[0], rank, ranks)
    return tensor.select(0, slice(rows.start, rows.stop))


def _share(count: int, rank: int, ranks: int) -> range:
    """Which of `count` heads, experts or columns a rank gets. Ranks share when there are fewer."""
    first = rank * count // ranks
    return range(first, first + max(1, count // ranks))


def _column_parallel(linear: LinearSpec, outputs: Sequence[range]) -> LinearSpec:
    """Keeps these outputs of each matrix. A layer that reads another's KV has only the first."""
    spans = [slice(own.start, own.stop) for own in outputs[: len(linear.matrices)]]
    return LinearSpec(
        tuple(matrix.select(0, span) for matrix, span in zip(linear.matrices, spans, strict=True)),
        tuple(bias.select(0, span) for bias, span in zip(linear.biases, spans, strict=False)),
    )


def _row_parallel(linear: LinearSpec, inputs: range, rank: int) -> LinearSpec:
    """Keeps these inputs. The ranks' outputs are summed, so only the first rank adds the bias."""
    matrices = tuple(matrix.columns(inputs.start, inputs.stop) for matrix in linear.matrices)
    return LinearSpec(matrices, linear.biases if rank == 0 else (), is_partial=True)
