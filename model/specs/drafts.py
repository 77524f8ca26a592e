"""The networks that draft tokens beside a model: an MTP head's spec, and the size of their caches.

Neither is part of the `ModelSpec`, because the model runs just as well without them.
"""

from dataclasses import dataclass

from tercet.model.protocol import WorkerConfig
from tercet.model.specs.cache_layout import lay_out_caches
from tercet.model.specs.gpu_support import require_gpu_kernels
from tercet.model.specs.memory import Hardware, TensorStorage, weight_bytes
from tercet.model.specs.precision import choose_precision
from tercet.model.specs.spec import ModelSpec
from tercet.model.specs.tensors import LinearSpec, NormSpec

DRAFT_SEQUENCES = 4  # In a larger batch, verifying drafts seldom pays.
_DRAFT_CONTEXT = 4096  # tokens


@dataclass(frozen=True, slots=True)
class MtpHeadSpec:
    """A multi-token prediction head, as DeepSeek-V3 introduced and GLM and Qwen3.5 have too.

    It takes a token and the model's last hidden state of the position before, and predicts the next
    token. Its own last hidden state then stands in for the model's, to draft further tokens.
    """

    embedding_norm: NormSpec
    hidden_norm: NormSpec
    projection: LinearSpec  # of those two, side by side, to the decoder's input
    decoder: ModelSpec  # It has one layer, and shares the model's embedding and output head.

    @property
    def own_weights(self) -> tuple[object, ...]:
        inputs = self.embedding_norm, self.hidden_norm, self.projection
        return *inputs, self.decoder.layers, self.decoder.norm


def draft_context(context_length: int) -> int:
    """How many of a sequence's last tokens a network with this context sees, at most."""
    return min(context_length, _DRAFT_CONTEXT)


def draft_blocks(context: int, block_size: int, num_groups: int) -> int:
    """How many blocks each of the `DRAFT_SEQUENCES` has."""
    return -(-context // block_size) * num_groups


def drafting_bytes(
    network: ModelSpec | MtpHeadSpec,
    storage: TensorStorage,
    config: WorkerConfig,
    hardware: Hardware,
) -> int:
    """The memory that a draft model or an MTP head takes, with its caches.

    Raises `StartupError` for one that would be on a GPU, and can't run there.
    """
    spec = network.decoder if isinstance(network, MtpHeadSpec) else network
    if on_gpu := hardware.gpus and config.device != "cpu":
        require_gpu_kernels(spec)
    precision = choose_precision(
        "cuda" if on_gpu else "cpu" if hardware.has_cpu_kernels else "reference",
        storage.float_type(spec.embedding),
        config.quantize,
        config.dtype,
        storage.is_quantized,
        config.kv_dtype,
    )
    caches = lay_out_caches(spec, precision.kv_bytes, precision.kv_element_bytes)
    blocks = draft_blocks(draft_context(spec.context_length), spec.block_size, len(caches.groups))
    weights = network.own_weights if isinstance(network, MtpHeadSpec) else network
    for_each = blocks * caches.block.size + caches.slot.size
    return weight_bytes(weights, storage, precision) + DRAFT_SEQUENCES * for_each
