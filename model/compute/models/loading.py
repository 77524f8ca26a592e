"""From a checkpoint and the operator's settings to a `Network`.

The functions raise `StartupError` for a checkpoint that can't be run.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.gguf.tensors import GgufTensors
from tercet.model.checkpoint.lora.adapter import Adapter
from tercet.model.compute.backends.interface import Backend
from tercet.model.compute.backends.platforms import choose_platform
from tercet.model.compute.distributed import Rank
from tercet.model.compute.models.decoder import Decoder, MultimodalDecoder
from tercet.model.compute.models.lagged_decoder import LaggedDecoder
from tercet.model.compute.models.looped_decoder import LoopedDecoder
from tercet.model.compute.models.mtp_head import MtpHead
from tercet.model.compute.models.text_encoder import TextEncoder
from tercet.model.compute.network import Network
from tercet.model.compute.weights.gguf_view import GgufWeights
from tercet.model.compute.weights.loader import WeightLoader, Weights
from tercet.model.compute.weights.lora import check_saved_copies
from tercet.model.compute.weights.view import StoredTensor
from tercet.model.protocol import Device, Dtype, KvDtype, Note, Quantize, WorkerConfig
from tercet.model.specs.drafts import MtpHeadSpec
from tercet.model.specs.sharding import shard
from tercet.model.specs.spec import ModelSpec


def load_network(
    checkpoint: Checkpoint,
    *,
    quantize: Quantize,
    dtype: Dtype,
    threads: int,
    kv_dtype: KvDtype = "auto",
    cache: Path | None = None,
    device: Device = "auto",
    expert_layers_in_ram: int = 0,
    rank: Rank | None = None,
    adapter: Adapter | None = None,
    report: Callable[[Note], None] = lambda note: None,
) -> Network:
    """`cache` is a folder for quantized weights. The network loads whatever state that is in."""
    spec, tensors = checkpoint.spec, checkpoint.tensors
    stored = tensors.float_type(spec.embedding)
    platform = choose_platform(
        stored, quantize, dtype, device, tensors.is_quantized, kv_dtype, expert_layers_in_ram
    )
    backend = platform.open(checkpoint, threads, cache)
    weights = weights_of(checkpoint)
    if adapter:
        check_saved_copies(adapter, weights, tensors.is_quantized)
    network = build_network(spec, weights, backend, rank, adapter)
    for note in (*platform.notes, *platform.loaded()):
        report(note)
    if adapter:
        report(Note(f"The LoRA adapter {adapter.path} adapts {len(adapter.pairs)} matrices."))
    return network


def load_mtp_head(
    checkpoint: Checkpoint,
    spec: MtpHeadSpec,
    model: Network,
    config: WorkerConfig,
    threads: int,
    cache: Path | None = None,
    report: Callable[[Note], None] = lambda note: None,
) -> MtpHead:
    """It shares the device, the embedding and the output head of `model`."""
    assert isinstance(model, Decoder)
    tensors = checkpoint.tensors
    stored, is_quantized = tensors.float_type(checkpoint.spec.embedding), tensors.is_quantized
    platform = choose_platform(
        stored, config.quantize, config.dtype, config.device, is_quantized, config.kv_dtype
    )
    backend = platform.open(checkpoint, threads, cache)
    head = MtpHead(spec, WeightLoader(weights_of(checkpoint), backend), model)
    for note in platform.loaded():
        report(note)
    return head


def weights_of(checkpoint: Checkpoint) -> Weights:
    if isinstance(tensors := checkpoint.tensors, GgufTensors):
        return GgufWeights(tensors)
    return partial(StoredTensor.find, tensors)


def build_network(
    spec: ModelSpec,
    weights: Weights,
    backend: Backend[Any, Any],
    rank: Rank | None = None,
    adapter: Adapter | None = None,
) -> Network:
    if spec.text_encoder:
        return TextEncoder(spec, WeightLoader(weights, backend, adapter))
    rank = rank or Rank()
    spec = shard(spec, rank.index, rank.size)  # which leaves the vision encoder to the first rank
    return _decoder_class(spec)(spec, WeightLoader(weights, backend, adapter), rank)


def _decoder_class(spec: ModelSpec) -> type[Decoder]:
    if spec.head_query:
        return LoopedDecoder
    if spec.has_lagged_reads:
        return LaggedDecoder
    return MultimodalDecoder if spec.vision_encoder else Decoder
