"""The memory that a checkpoint's weights take once loaded, from its safetensors headers alone."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from model.compute.backends import Platform
from model.compute.kernels import int4, int8
from model.compute.kernels.backend import QUANTIZED, vocabulary_precision
from model.compute.shards import FLOATS, Entry
from model.errors import StartupError
from model.families import text_config

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed)\.weight$")
_HEAD = re.compile(r"^(lm_head|head)\.weight$")
_LAYER = re.compile(r"^(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")
_NEVER_RUN = re.compile(r"(^|\.)(mtp|visual)\.")  # extra-token predictors, Qwen's image encoder
# Matrices that no backend holds: routers, gates, biases by expert, and what expands a latent.
KEPT_WIDE = re.compile(
    r"(\.(gate|router|conv1d|in_proj_(a|b|ba)|shared_expert_gate|kv_b_proj)\.weight|_bias)$"
)
_SCALES = re.compile(r"[._]scale(s|_inv)?$")


def stored_precision(entries: Sequence[Entry]) -> torch.dtype:
    """That of the embedding, which quantized checkpoints too keep in floats."""
    for entry in entries:
        if _EMBEDDING.search(entry.name):
            return FLOATS.get(entry.stored_as, torch.bfloat16)
    raise StartupError("The checkpoint has no token embedding: name a whole language model.")


def loaded_bytes(config: Mapping[str, Any], entries: Sequence[Entry], platform: Platform) -> int:
    return sum(_loaded_bytes(entry, platform) for entry in _in_use(text_config(config), entries))


def _in_use(config: Mapping[str, Any], entries: Sequence[Entry]) -> Iterator[Entry]:
    layers, tied = config.get("num_hidden_layers"), config.get("tie_word_embeddings")
    for entry in entries:
        layer = _LAYER.match(entry.name)
        # DeepSeek-V3 and GLM store their extra-token predictor as one more layer.
        surplus = layer and isinstance(layers, int) and int(layer[1]) >= layers
        if not (surplus or _NEVER_RUN.search(entry.name) or (tied and _HEAD.match(entry.name))):
            yield entry


def _loaded_bytes(entry: Entry, platform: Platform) -> int:
    if len(entry.shape) < 2 or KEPT_WIDE.search(entry.name):
        return math.prod(entry.shape) * torch.float32.itemsize
    if entry.stored_as not in FLOATS or _SCALES.search(entry.name):
        return entry.end - entry.start
    precision = platform.precision
    if _EMBEDDING.search(entry.name) or _HEAD.match(entry.name):
        precision = vocabulary_precision(precision)
    *rows, inputs = entry.shape
    return math.prod(rows) * -(-inputs // int8.GROUP) * _group_bytes(precision, platform.fast)


def _group_bytes(precision: torch.dtype, packed: bool) -> int:
    if precision not in QUANTIZED:
        return int8.GROUP * precision.itemsize
    if precision == torch.int8:
        return int8.GROUP + torch.bfloat16.itemsize
    values = int8.GROUP // 2 if packed else int8.GROUP
    return values + int8.GROUP // int4.PART * torch.bfloat16.itemsize
