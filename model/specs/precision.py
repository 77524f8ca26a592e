"""Which number formats the settings lead to, and how many bytes each format takes.

The loader and the memory plan both follow the rules here. The sizes are those of the kernels'
layouts, to which tests hold them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tercet.model.errors import StartupError
from tercet.model.protocol import Dtype, KvDtype, Quantize
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.spec import BLOCK_SIZE, Heads

Float = Literal["float32", "bfloat16", "float16"]
WeightFormat = Literal["int4", "int8", "float32", "bfloat16", "float16"]
Encoding = Literal["fp8", "fp4"]  # in which a quantized checkpoint stores a matrix
Kernels = Literal["reference", "cpu", "cuda"]

GPU_BLOCKS = {"int8": "Q8_0", "int4": "IQ4_NL"}  # the types to which a GPU quantizes

_GROUP = 64  # The CPU kernels pad both sides of a matrix to a multiple of this.
# With AVX-512 they also pad its number of groups to a multiple of this, and otherwise by less.
GROUPS_PADDING = 128
_GROUP_BYTES = {  # of one group's values and their scales
    "fp4": 32 + 2,
    "int4": 32 + 4,
    "int8": 64 + 2,
    "fp8": 64 + 4,
    "bfloat16": 128,
    "float16": 128,
    "float32": 256,
}


def embedding_format(weights: WeightFormat) -> WeightFormat:
    """The embedding's and output head's errors go straight into the logits, so they avoid int4."""
    return "int8" if weights == "int4" else weights


def kv_format(weights: WeightFormat) -> Float:
    return "float16" if weights == "int4" or weights == "int8" else weights


def held_format(stored: str, weights: WeightFormat, keeps_stored: bool = False) -> str:
    """The format in which a matrix is held once loaded.

    `stored` is the checkpoint's format for it: a `Float`, an `Encoding` or one of `BLOCK_TYPES`.
    Blocks and FP4 are never rounded again. FP8 is, but only if int8 or int4 was asked for by name.
    """
    if keeps_stored or stored == "fp4" or stored in BLOCK_TYPES:
        return stored
    return stored if stored == "fp8" and weights not in ("int4", "int8") else weights


@dataclass(frozen=True, slots=True)
class Precision:
    weights: WeightFormat
    kernels: Kernels
    # Every matrix keeps the checkpoint's values. `weights` then decides only the KV's format, and
    # whether the activations of quantized matrices are int8, as they are with "int8".
    keeps_stored: bool = False
    has_int8_kv: bool = False  # in paged attention other than MLA

    @property
    def kv_element_bytes(self) -> int:
        return 4 if kv_format(self.weights) == "float32" else 2

    def for_embedding(self) -> "Precision":
        return replace(self, weights=embedding_format(self.weights))

    def matrix_bytes(self, outputs: int, inputs: int, stored: str = "float32") -> int:
        held = held_format(stored, self.weights, self.keeps_stored)
        if self.kernels == "cuda":
            held = GPU_BLOCKS.get(held, held)
        if block := BLOCK_TYPES.get(held):
            return outputs * block.row_bytes(_round_up(inputs, block.inputs))
        group_bytes = _GROUP_BYTES[held]
        if held == "int4" and self.kernels == "reference":  # which holds a byte for each weight
            group_bytes += _GROUP // 2
        groups = _round_up(outputs, _GROUP) * _round_up(inputs, _GROUP) // _GROUP
        return _round_up(groups, GROUPS_PADDING) * group_bytes

    def kv_bytes(self, heads: Heads, is_latent: bool) -> int:
        """Of one layer's paged KV in one block."""
        vectors = 1 if is_latent else 2
        if self.kernels == "cuda" and self.has_int8_kv and not is_latent:
            return BLOCK_SIZE * heads.kv * vectors * (heads.dim + 4)  # with a float32 scale
        if self.kernels != "cpu":
            return BLOCK_SIZE * heads.kv * vectors * heads.dim * self.kv_element_bytes
        # The CPU kernels pad each head, and keep two float32 scales for each token.
        values = vectors * _round_up(heads.dim, BLOCK_SIZE)
        element_bytes = 1 if self.has_int8_kv and not is_latent else self.kv_element_bytes
        return BLOCK_SIZE * heads.kv * (values * element_bytes + 8)


def choose_precision(
    kernels: Kernels,
    stored: Float,
    quantize: Quantize,
    dtype: Dtype,
    is_quantized: bool = False,
    kv_dtype: KvDtype = "auto",
) -> Precision:
    """`stored` is the type of the checkpoint's own floats.

    The maker of a checkpoint that `is_quantized` chose each matrix's format, so that choice stands
    unless a setting names another.
    """
    if kv_dtype == "int8" and kernels == "reference":
        raise StartupError(
            "--kv-dtype int8 needs the native CPU kernels or a GPU: leave the setting out."
        )
    in_format = partial(Precision, kernels=kernels, has_int8_kv=kv_dtype == "int8")
    if quantize in ("int8", "int4"):
        return in_format(quantize)
    if kernels == "cuda":
        return in_format("float32" if dtype == "float32" else "bfloat16")
    # In plain torch int8 costs accuracy and gains no speed, so there it has to be asked for.
    if quantize == "auto" and kernels == "cpu":
        return in_format("int8", keeps_stored=is_quantized)
    return in_format(stored, keeps_stored=is_quantized) if dtype == "auto" else in_format(dtype)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
