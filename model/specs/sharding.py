"""Tensor parallelism as a transform of a `ModelSpec`: one rank's shard is a smaller spec.

A dense decoder's heads and MLPs are split. Of a mixture of experts only the routed experts are,
since they are nearly all of its weights; each rank has the rest, and the whole KV.
"""

from collections.abc import Sequence
from dataclasses import replace

from tercet.model.errors import StartupError
from tercet.model.specs.spec import AttentionSpec, Heads, LayerSpec, MlpSpec, ModelSpec, MoeSpec
from tercet.model.specs.tensors import LinearSpec

_MOST_SUGGESTED = 64  # ranks


def shard(spec: ModelSpec, rank: int, ranks: int) -> ModelSpec:
    """Raises `StartupError`, which names what doesn't divide and the numbers of ranks that do."""
    if ranks == 1:
        return spec
    if obstacle := _obstacle(spec, ranks):
        choices = " or ".join(map(str, possible_ranks(spec)))
        remedy = f"choose {choices}" if choices else "leave the setting out"
        raise StartupError(f"--tensor-parallel {ranks} can't split {obstacle}: {remedy}.")
    split = _split_experts if _moe_layers(spec) else _split_dense
    layers = tuple(split(layer, rank, ranks) for layer in spec.layers)
    spec = replace(spec, layers=layers)
    # Only the first rank samples and encodes images, so the others need no weights for those.
    return spec if rank == 0 else replace(spec, head=None, vision_encoder=None)


def possible_ranks(spec: ModelSpec) -> list[int]:
    """The numbers of ranks above one that the model can be split over."""
    return [ranks for ranks in range(2, _MOST_SUGGESTED + 1) if not _obstacle(spec, ranks)]


def _moe_layers(spec: ModelSpec) -> list[MoeSpec]:
    return [layer.feed_forward for layer in spec.layers if isinstance(layer.feed_forward, MoeSpec)]


def _obstacle(spec: ModelSpec, ranks: int) -> str | None:
    if spec.text_encoder:
        return "an encoder"
    if moe_layers := _moe_layers(spec):
        counts = (moe.router.num_experts for moe in moe_layers)
        return next((f"the model's {count} experts" for count in counts if count % ranks), None)
    if spec.vision_encoder or not all(map(_is_plain, spec.layers)):
        return f"{spec.model_type}, as only plain attention and routed experts can be split"
    for layer in spec.layers:
        assert isinstance(layer.mixer, AttentionSpec) and isinstance(layer.feed_forward, MlpSpec)
        heads, width = layer.mixer.heads, layer.feed_forward.up.matrices[0].shape[0]
        if heads.queries % ranks:
            return f"the model's {heads.queries} attention heads"
        if heads.kv % ranks and ranks % heads.kv:  # Several ranks may copy one head.
            return f"the model's {heads.kv} key-value heads"
        if width % ranks:
            return f"the model's MLPs, which are {width} wide"
    return None


def _is_plain(layer: LayerSpec) -> bool:
    if not isinstance(layer.mixer, AttentionSpec) or not isinstance(layer.feed_forward, MlpSpec):
        return False
    return layer.mixer.is_plain and not layer.mixer.sinks


def _split_experts(layer: LayerSpec, rank: int, ranks: int) -> LayerSpec:
    if not isinstance(moe := layer.feed_forward, MoeSpec):
        return layer
    experts = replace(moe.experts, local=_share(moe.router.num_experts, rank, ranks))
    return replace(layer, feed_forward=replace(moe, experts=experts))


def _split_dense(layer: LayerSpec, rank: int, ranks: int) -> LayerSpec:
    attention, mlp = layer.mixer, layer.feed_forward
    assert isinstance(attention, AttentionSpec) and isinstance(mlp, MlpSpec)
    heads, dim, gate = attention.heads, attention.heads.dim, attention.output_gate
    query_heads, kv_heads = _share(heads.queries, rank, ranks), _share(heads.kv, rank, ranks)
    queries, kv = (range(own.start * dim, own.stop * dim) for own in (query_heads, kv_heads))
    inner = _share(mlp.up.matrices[0].shape[0], rank, ranks)
    return replace(
        layer,
        mixer=replace(
            attention,
            heads=Heads(len(query_heads), len(kv_heads), dim),
            qkv=_column_parallel(attention.qkv, [queries, kv, kv]),
            output_gate=gate and _column_parallel(gate, [queries]),
            output=_row_parallel(attention.output, queries, rank),
        ),
        feed_forward=replace(
            mlp,
            gate=_column_parallel(mlp.gate, [inner]),
            up=_column_parallel(mlp.up, [inner]),
            down=_row_parallel(mlp.down, inner, rank),
        ),
    )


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
