"""Which parts of a `ModelSpec` only a CPU can run."""

from tercet.model.errors import StartupError
from tercet.model.specs.spec import (
    AttentionSpec,
    IndexedLatentAttentionSpec,
    LayerSpec,
    ModelSpec,
    RelativeAttentionSpec,
    SparseAttentionSpec,
)


def require_gpu_kernels(spec: ModelSpec) -> None:
    """Raises `StartupError`, which names the first part that a GPU has no kernel for."""
    if part := next(filter(None, map(_cpu_only_part, spec.layers)), None):
        raise StartupError(
            f"{spec.model_type} can't run on a GPU, which has no kernel for its {part}: use "
            "--device cpu, or serve it from another engine with --upstream."
        )


def _cpu_only_part(layer: LayerSpec) -> str | None:
    match layer.mixer:
        case AttentionSpec(indexer=indexer) if indexer:
            return "indexed attention"
        case IndexedLatentAttentionSpec():
            return "indexed attention"
        case SparseAttentionSpec(normalizes_query_heads=False):  # Only DeepSeek-V4.1 has this.
            return "entries that layers share"
        case RelativeAttentionSpec():
            return "relative position bias"
    if layer.ngram_embedding:
        return "n-gram embeddings"
    if layer.per_layer_input:
        return "per-layer embeddings"
    return None
