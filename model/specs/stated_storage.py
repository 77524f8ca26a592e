"""How a checkpoint probably stores its tensors, from its config alone.

A config names the scheme, but not reliably the modules that were left in floats. So every matrix
but the embedding and the output head is taken to be quantized, and the result is an estimate.
"""

from collections.abc import Mapping
from typing import Any

from tercet.model.specs.blocks import INTEGER_BLOCKS
from tercet.model.specs.precision import Float
from tercet.model.specs.quantization_config import FP8_GROUP, read_quantization, stated_quantization
from tercet.model.specs.tensors import EmbeddingSpec, TensorSpec


class StatedStorage:
    """A `TensorStorage` for a model whose tensors' headers are not at hand."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        quantization = read_quantization(config)
        self._matrices = self._experts = quantization.usual_codes
        if quantization.usual_codes in ("int4", "int8"):
            bits, group = int(quantization.usual_codes[-1]), quantization.group_size or 128
            self._matrices = self._experts = _integer_block(bits, group)
        self.is_quantized = self._matrices is not None
        if any(width % FP8_GROUP for _, width in quantization.fp8_blocks):  # which become floats
            self._matrices = self._experts = None
        within = stated_quantization(config)
        named = {**(within if isinstance(within, dict) else {}), **config}
        if quantization.method == "mxfp4" or named.get("expert_dtype") == "fp4":
            self._experts = "fp4"
        text = config.get("text_config")
        settings = {**config, **(text if isinstance(text, dict) else {})}
        stated = settings.get("dtype") or settings.get("torch_dtype")
        self._float: Float = stated if stated in ("float32", "float16") else "bfloat16"

    def float_type(self, tensor: TensorSpec) -> Float:
        return self._float

    def encoding(self, tensor: TensorSpec) -> str | None:
        if isinstance(tensor, EmbeddingSpec):
            return None
        return self._experts if ".experts." in tensor.name else self._matrices


def _integer_block(bits: int, group: int) -> str:
    """The most compact type of block that has one scale for all its inputs."""
    usable = {
        name: block.bytes / block.inputs
        for name, block in INTEGER_BLOCKS.items()
        if block.bits == bits and group % block.inputs == 0
    }
    return min(usable, key=usable.__getitem__)
