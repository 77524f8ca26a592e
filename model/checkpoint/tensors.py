"""A checkpoint's tensors by name, in the layouts in which models are published.

- Floats.
- FP8, with a scale for each block of rows and columns.
- FP4 in int8, with a UE8M0 scale for every 32 inputs, as DeepSeek-V4 has its experts.
- The same as `NAME_blocks` and `NAME_scales`, as gpt-oss has them.
- The same as `weight_packed` and `weight_scale`, as compressed-tensors has MXFP4.
- AWQ, GPTQ, compressed-tensors' integers and NVFP4, which are in `packed.py`.

Names and shapes are those of the dequantized model. Only headers are needed, so a model can be
checked against its spec while its weights are still on the hub.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tercet.model.checkpoint.entries import FLOATS, FP8, INTEGERS, MISMATCH_REMEDY, TensorEntry
from tercet.model.checkpoint.packed import PackedMatrix, Packing
from tercet.model.errors import StartupError
from tercet.model.specs.precision import Encoding, Float
from tercet.model.specs.quantization_config import FP8_GROUP, read_quantization
from tercet.model.specs.spec import ModelSpec, tensors_in
from tercet.model.specs.tensors import DiskTableSpec, IndicesSpec, TensorSpec, TensorView

_BYTES, _EXPONENTS = ("I8", "U8"), ("F8_E8M0", "U8")
_BLOCKS, _PACKED = "_blocks", "_packed"
_USUAL_BLOCK = (128, 128)
_FP4_GROUP = 32
_CALIBRATED = ("compressed-tensors", "modelopt")
# modelopt's smoothing of a module's inputs, and its low-rank correction of the outputs.
_UNREAD_PARTS = (".pre_quant_scale", ".svdquant_lora_a")


@dataclass(frozen=True, slots=True)
class Scaling:
    """How a quantized tensor's codes become weights."""

    encoding: Encoding
    scales: TensorEntry
    grid: tuple[int, ...]  # the scales' shape, with as many dimensions as the weights have
    block: tuple[int, int]  # the rows and columns that share a scale

    def encoding_of(self, view: TensorView) -> Encoding | None:
        """None for a view that cuts across a row's scales, which has to be held as floats."""
        columns, group = view.picks[-1], self.block[1]
        if view.is_transposed or not isinstance(columns, range):
            return None
        is_ragged = self.encoding == "fp4" and len(columns) % group
        is_cut = columns.start % group or columns.step > 1 or is_ragged
        return None if is_cut or self._is_too_fine else self.encoding

    @property
    def float_type(self) -> Float:
        """For a view that has no encoding. A code times a power of two is exact in bfloat16."""
        return (
            "bfloat16" if self._is_too_fine and self.scales.stored_as in _EXPONENTS else "float32"
        )

    @property
    def _is_too_fine(self) -> bool:
        """Whether FP8's scales change within what the kernels take as one group."""
        return self.encoding == "fp8" and self.grid[-1] > 1 and self.block[1] % FP8_GROUP > 0


@dataclass(frozen=True, slots=True)
class TensorLocation:
    entry: TensorEntry
    scaling: Scaling | None = None
    is_transposed: bool = False  # The file has the last two dimensions the other way round.
    packing: Packing | None = None

    def view_of(self, tensor: TensorSpec) -> TensorView:
        """The spec's view, in terms of the tensor as the file has it."""
        picks = tensor.picks
        if self.is_transposed:
            picks = (*picks[:-2], picks[-1], picks[-2])
        return TensorView(picks=picks, is_transposed=tensor.is_transposed != self.is_transposed)


class TensorIndex:
    """Every lookup raises `StartupError` for a tensor that is not what the config implies."""

    def __init__(self, entries: Iterable[TensorEntry], config: Mapping[str, Any]) -> None:
        self._quantization = read_quantization(config)
        stored = {entry.name: entry for entry in entries}
        self._entries = dict(stored)
        self._scales: dict[str, TensorEntry] = {}
        self._packed: dict[str, PackedMatrix] = {}
        for entry in stored.values():
            if entry.name.endswith(_UNREAD_PARTS):
                raise StartupError(
                    f"{entry} belongs to a quantization that is not supported: choose another, or "
                    "the original model."
                )
            if packed := PackedMatrix.around(entry, stored):
                self._packed[packed.name] = packed
                self._merge(packed.name, entry, packed.parts.values())
            elif scales := next((stored[n] for n in _scale_names(entry) if n in stored), None):
                name = entry.name.removesuffix(_BLOCKS).removesuffix(_PACKED)
                self._scales[name] = scales
                self._merge(name, entry, [scales])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        """Scales are part of their matrix, and have no names here."""
        return iter(self._entries)

    @property
    def is_quantized(self) -> bool:
        """gpt-oss's MXFP4 doesn't count: it is always kept, and nobody chose the other floats."""
        if self._packed or (self._scales and self._quantization.method in _CALIBRATED):
            return True
        return any(entry.stored_as == FP8 for entry in self._entries.values())

    def check(self, spec: ModelSpec) -> None:
        for tensor in tensors_in(spec):
            self.locate(tensor)

    def float_type(self, tensor: TensorSpec) -> Float:
        """The type in which the tensor's values are exact."""
        stored = self.locate(tensor)
        if stored.scaling:
            return stored.scaling.float_type
        return FLOATS.get(stored.entry.stored_as, "float32")

    def encoding(self, tensor: TensorSpec) -> str | None:
        stored = self.locate(tensor)
        layout = stored.scaling or stored.packing
        return layout.encoding_of(stored.view_of(tensor)) if layout else None

    def locate(self, tensor: TensorSpec) -> TensorLocation:
        name, shape = tensor.name, tensor.stored_shape
        if name not in self._entries:
            raise StartupError(
                f"The checkpoint has no tensor {name}, which config.json implies. "
                + MISMATCH_REMEDY
            )
        entry, scales = self._entries[name], self._scales.get(name)
        if isinstance(tensor, DiskTableSpec):
            entry.check_type(*FLOATS, FP8)
            is_by_row = scales and len(scales.shape) == 2 and scales.shape[0] == shape[0]
            if scales and math.prod(scales.shape) != 1 and not is_by_row:
                raise StartupError(
                    f"{entry} is read by rows, so it must have one scale, or scales for each row: "
                    "choose another quantization, or the original model."
                )
        if packed := self._packed.get(name):
            return TensorLocation(entry, packing=packed.packing(shape, self._quantization))
        if entry.stored_as in FLOATS or (
            isinstance(tensor, IndicesSpec) and entry.stored_as in INTEGERS
        ):
            entry.check_shape(shape)
            return TensorLocation(entry)
        if entry.stored_as == FP8 and len(shape) > 1:
            if scales is None:
                raise StartupError(
                    f"{entry} is FP8, but its scales are missing: choose the original model."
                )
            entry.check_shape(shape)
            return TensorLocation(entry, self._fp8_scaling(entry, scales))
        if scales is not None and scales.stored_as in _EXPONENTS and len(shape) > 1:
            if not entry.name.endswith(_BLOCKS):
                return TensorLocation(entry, _fp4_scaling(entry, scales, shape))
            # Dequantized, these have their inputs first. The codes have their outputs first.
            outputs_first = (*shape[:-2], shape[-1], shape[-2])
            return TensorLocation(
                entry, _fp4_scaling(entry, scales, outputs_first), is_transposed=True
            )
        raise StartupError(
            f"{entry} is stored as {entry.stored_as}: choose a checkpoint in float32, bfloat16, "
            "float16 or a supported quantization, such as the original model."
        )

    def _merge(self, name: str, codes: TensorEntry, parts: Iterable[TensorEntry]) -> None:
        """Lists a quantized matrix's tensors under the one name of its weights."""
        for entry in (codes, *parts):
            self._entries.pop(entry.name, None)
        self._entries[name] = codes

    def _fp8_scaling(self, entry: TensorEntry, scales: TensorEntry) -> Scaling:
        if scales.stored_as not in (*FLOATS, *_EXPONENTS):
            raise StartupError(
                f"{scales} is stored as {scales.stored_as}, which is no scale's type: "
                "choose the original model."
            )
        *stack, rows, columns = entry.shape
        grid = scales.shape + (1,) * (len(entry.shape) - len(scales.shape))
        if len(entry.shape) == 2 and grid[1::2] == (1, 1):  # as modelopt saves a grid
            grid = grid[::2]
        # The last block may be ragged, so the grid alone doesn't tell a block's size.
        even = (rows // max(1, grid[-2]), columns // max(1, grid[-1]))
        blocks = [*self._quantization.fp8_blocks, _USUAL_BLOCK]
        for height, width in [*blocks, even] if all(even) else blocks:
            if grid == (*stack, -(-rows // height), -(-columns // width)):
                return Scaling("fp8", scales, grid, (height, width))
        raise StartupError(
            f"{scales} has the shape {list(scales.shape)}, which is no grid of blocks over "
            f"{list(entry.shape)}: choose the original model."
        )


def _scale_names(entry: TensorEntry) -> list[str]:
    name = entry.name.removesuffix(_PACKED)
    if entry.stored_as not in (FP8, *_BYTES):
        return []
    if name.endswith(_BLOCKS):
        return [f"{name.removesuffix(_BLOCKS)}_scales"]
    if ".ngram_embedding.shard_" in name:  # All parts of Qwen4's table share one scale.
        return [f"{name}_scale", f"{name.rpartition('.shard_')[0]}.weight_scale"]
    beside = [f"{name.removesuffix('weight')}scale"] if name.endswith(".weight") else []
    return [f"{name}_scale_inv", f"{name}_scale", *beside]


def _fp4_scaling(entry: TensorEntry, scales: TensorEntry, shape: tuple[int, ...]) -> Scaling:
    *rows, inputs = shape
    groups = -(-inputs // _FP4_GROUP)
    row = (groups, _FP4_GROUP // 2) if entry.name.endswith(_BLOCKS) else (-(-inputs // 2),)
    entry.check_shape((*rows, *row))
    scales.check_shape((*rows, groups))
    return Scaling("fp4", scales, scales.shape, (1, _FP4_GROUP))
