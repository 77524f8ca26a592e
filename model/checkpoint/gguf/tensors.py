"""A GGUF model's tensors, found by the names and shapes that transformers gives them.

Only headers are needed, so a model can be checked against its spec while it is still on the hub.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tercet.model.checkpoint.entries import FLOATS, INTEGERS, TensorEntry
from tercet.model.errors import StartupError
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.families.gguf_layout import Converted, GgufLayout, Names
from tercet.model.specs.precision import Float
from tercet.model.specs.spec import ExpertsSpec, ModelSpec, tensors_in, weights_in
from tercet.model.specs.tensors import IndicesSpec, MatrixSpec, TensorSpec

ROPE_DIVISORS = "rope_freqs.weight"

_IN_LAYER = re.compile(r"(?:(?:model\.)?layers|encoder\.layer)\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_BLOCK = re.compile(r"blk\.(\d{1,6})\.")
# Scales for quantized activations and KV, and a router's bias for images.
_NOT_NEEDED = (".input_scale", ".k_scale", ".v_scale", ".exp_probs_b_vl.bias", ROPE_DIVISORS)
# Ollama keeps a model's image encoder, its projector and its draft head in the model's own file.
_OTHER_NETWORKS = ("v.", "mm.", "mtp.")
_REMEDY = "Choose another file, or serve this one with --engine llama.cpp."


@dataclass(frozen=True, slots=True)
class GgufLocation:
    """Where a tensor lies: in consecutive rows of one of the file's, seen as a table of rows.

    A row is the last dimension, except in a vector, where each value counts as a row.
    """

    entry: TensorEntry
    rows: range
    width: int  # values in a row
    converted: Converted
    # What the weights are multiplied by, as NVFP4's are: a tensor, and which of its values.
    scale: tuple[TensorEntry, int] | None = None

    def encoding_of(self, view: TensorSpec) -> str | None:
        """The type of the view's blocks, or None if it can be read only as floats."""
        block, columns = BLOCK_TYPES.get(self.entry.stored_as), view.picks[-1]
        if block is None or not isinstance(view, MatrixSpec) or view.is_transposed:
            return None
        if self.scale and self.entry.stored_as != "NVFP4":  # Kernels scale no other type.
            return None
        if not isinstance(columns, range) or columns.step > 1:
            return None
        if self.converted.columns and len(columns) < self.width:
            return None
        return self.entry.stored_as


@dataclass(frozen=True, slots=True)
class _Match:
    """One of the file's tensors, and the part of it that one of transformers' names means."""

    entry: TensorEntry
    converted: Converted
    expert: int | None
    fused_rows: range | None = None  # within one expert's
    fused_height: int = 0


class GgufTensors:
    """Every lookup raises `StartupError` for a tensor that is not what the metadata implies."""

    is_quantized = True  # Even a file of floats has the types that its maker chose.

    def __init__(self, entries: Iterable[TensorEntry], layout: GgufLayout) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self._layout = layout
        self._converted: dict[str, Converted | None] = {}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._match(name) is not None

    def check(self, spec: ModelSpec) -> None:
        """A tensor that the network would leave out is refused too: the file is another network."""
        used, unused = set(), (*_OTHER_NETWORKS, *self._layout.unused)
        for location in map(self.locate, _one_of_each(spec)):
            used.add(location.entry.name)
            if location.scale:
                used.add(location.scale[0].name)
        for name, entry in self.entries.items():
            block = _BLOCK.match(name)
            is_for_drafts = block and 0 < len(spec.layers) <= int(block[1])
            is_not_needed = name.endswith(_NOT_NEEDED) or name.startswith(unused)
            if not (name in used or is_for_drafts or is_not_needed):
                raise StartupError(
                    f"{entry.file.name} has the tensor {name!r:.80}, which no "
                    f"{spec.model_type} model that Tercet runs has. {_REMEDY}"
                )

    def float_type(self, tensor: TensorSpec) -> Float:
        """The type in which the tensor's values are exact."""
        location = self.locate(tensor)
        return "float32" if location.scale else FLOATS.get(location.entry.stored_as, "float32")

    def encoding(self, tensor: TensorSpec) -> str | None:
        return self.locate(tensor).encoding_of(tensor)

    def converted(self, name: str) -> Converted | None:
        """What GGUF has for one of transformers' names, whether or not this file has it."""
        name = _EXPERT.sub("", name)  # A mixture asks this for each of thousands of experts.
        if name not in self._converted:
            found = _look_up(self._layout.root, name, "")
            if not found and (in_layer := _IN_LAYER.fullmatch(name)):
                found = _look_up(self._layout.layer, in_layer[2], f"blk.{in_layer[1]}.")
            self._converted[name] = found
        return self._converted[name]

    def locate(self, tensor: TensorSpec) -> GgufLocation:
        match = self._match(tensor.name)
        if match is None:
            converted = self.converted(tensor.name)
            raise StartupError(
                f"The GGUF file has no tensor {converted.name if converted else tensor.name}, "
                f"which its metadata implies. {_REMEDY}"
            )
        entry, converted, shape = match.entry, match.converted, tensor.stored_shape
        _check_type(entry, tensor)
        width = shape[-1] if len(shape) > 1 else 1
        height = math.prod(shape) // width
        rows, stored_height = range(height), height
        if match.fused_rows is not None:
            rows, stored_height = match.fused_rows, match.fused_height
            shape = (stored_height, *shape[1:])
        experts = 1
        if match.expert is not None:
            experts = self._layout.config["num_experts"]
            shape, first = (experts, *shape), match.expert * stored_height
            rows = range(first + rows.start, first + rows.stop)
        # The converter drops dimensions of size 1.
        if _squeezed(entry.shape) != _squeezed(shape) or len(rows) != height:
            raise StartupError(
                f"{entry} has the shape {list(entry.shape)}, but the file's metadata implies "
                f"{list(shape)}. {_REMEDY}"
            )
        block = BLOCK_TYPES.get(entry.stored_as)
        if block and width % block.inputs:
            raise StartupError(f"{entry} is quantized, and must be floats. {_REMEDY}")
        for swap, size in ((converted.rows, height), (converted.columns, width)):
            if swap and swap.stop != size:
                raise StartupError(f"{entry} can't be divided into whole heads. {_REMEDY}")
        return GgufLocation(entry, rows, width, converted, self._scale(match, experts))

    def _match(self, name: str) -> _Match | None:
        if (converted := self.converted(name)) is None:
            return None
        numbered = _EXPERT.search(name)
        expert = int(numbered[1]) if numbered else None
        if entry := self.entries.get(converted.name):
            return _Match(entry, converted, expert)
        module, _, kind = converted.name.rpartition(".")
        layer, _, own = module.rpartition(".")
        for fused, heights in self._layout.fused.items():
            if own in heights and (entry := self.entries.get(f"{layer}.{fused}.{kind}")):
                sizes = list(heights.values())
                first = sum(sizes[: list(heights).index(own)])
                rows = range(first, first + heights[own])
                return _Match(entry, converted, expert, rows, sum(sizes))
        return None

    def _scale(self, match: _Match, experts: int) -> tuple[TensorEntry, int] | None:
        module, _, kind = match.entry.name.rpartition(".")
        scales = self.entries.get(f"{module}.scale") if kind == "weight" else None
        # Gemma 4 has weights of its own under such names.
        if scales is None or scales.name.split(".", 2)[-1] in self._layout.layer.values():
            return None
        if scales.stored_as != "F32" or math.prod(scales.shape) != experts:
            raise StartupError(f"{scales} is not one F32 scale for each matrix. {_REMEDY}")
        return scales, match.expert or 0


def _look_up(names: Names, name: str, prefix: str) -> Converted | None:
    module, _, kind = name.rpartition(".")
    if name in names:
        found, suffix = names[name], ""
    elif module in names and kind in ("weight", "bias"):
        found, suffix = names[module], f".{kind}"
    else:
        return None
    converted = Converted(found) if isinstance(found, str) else found
    return replace(converted, name=prefix + converted.name + suffix)


def _one_of_each(spec: ModelSpec) -> Iterator[TensorSpec]:
    """A layer's experts are stacked, so one of them stands for all."""
    for weight in weights_in(spec):
        yield from tensors_in(next(iter(weight)) if isinstance(weight, ExpertsSpec) else weight)


def _check_type(entry: TensorEntry, tensor: TensorSpec) -> None:
    is_index = isinstance(tensor, IndicesSpec) and entry.stored_as in INTEGERS
    if not (is_index or entry.stored_as in FLOATS or entry.stored_as in BLOCK_TYPES):
        raise StartupError(
            f"{entry} has the type {entry.stored_as}, which is not supported: choose a file whose "
            f"types are among {', '.join([*FLOATS, *BLOCK_TYPES])}."
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
