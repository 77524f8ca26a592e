"""From a checkpoint's folder and the operator's settings to a `Network`.

Both functions raise `StartupError` for a checkpoint that can't be run.
"""

from pathlib import Path

import torch

from model.architecture import Architecture, read_architecture
from model.compute.backends import Platform, choose_platform
from model.compute.decoder import EMBEDDING, Decoder
from model.compute.kernels import int4, int8
from model.compute.kernels.backend import QUANTIZED, vocabulary_precision
from model.compute.network import Network
from model.compute.weights import Weights
from model.folder import read_json
from model.protocol import Device, Dtype, Quantize


def load_network(
    folder: Path,
    *,
    quantize: Quantize,
    dtype: Dtype,
    threads: int,
    cache: Path | None = None,
    device: Device = "auto",
) -> Network:
    """`cache` is a folder for quantized weights. The network loads whatever state that is in."""
    architecture, weights, platform = _choose(folder, quantize, dtype, device)
    network = Decoder(architecture, weights, platform.open(folder, threads, cache), platform.notes)
    network.notes += platform.loaded()
    return network


def weight_bytes(folder: Path, *, quantize: Quantize, dtype: Dtype, device: Device = "auto") -> int:
    """The memory that the loaded weights will take. Only headers are read."""
    shape, _, choice = _choose(folder, quantize, dtype, device)
    heads = shape.heads

    def padded(size: int) -> int:
        return size + -size % int8.GROUP

    qkv = padded((heads.queries + 2 * heads.kv) * heads.dim)
    layer = qkv + padded(heads.queries * heads.dim) + 3 * padded(shape.intermediate_size)
    vocabulary = padded(shape.vocab_size) * (1 if shape.tied_embeddings else 2)
    layers = len(shape.windows) * layer * _group_bytes(choice, choice.precision)
    vocabulary *= _group_bytes(choice, vocabulary_precision(choice.precision))
    return (layers + vocabulary) * padded(shape.hidden_size) // int8.GROUP


def _group_bytes(choice: Platform, precision: torch.dtype) -> int:
    if precision not in QUANTIZED:
        return int8.GROUP * precision.itemsize
    if precision == torch.int8:
        return int8.GROUP + torch.bfloat16.itemsize
    values = int8.GROUP // 2 if choice.fast else int8.GROUP
    return values + int8.GROUP // int4.PART * torch.bfloat16.itemsize


def _choose(
    folder: Path, quantize: Quantize, dtype: Dtype, device: Device
) -> tuple[Architecture, Weights, Platform]:
    architecture = read_architecture(read_json(folder / "config.json"))
    weights = Weights(folder)
    stored = weights.find(f"{EMBEDDING}.weight", architecture.vocab_size, architecture.hidden_size)
    return architecture, weights, choose_platform(stored.dtype, quantize, dtype, device)
