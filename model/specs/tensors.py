"""The weights in a `ModelSpec`: each one's name and shape in the checkpoint, and the part in use.

These records are the only statement of what a model loads. The loader reads them, the memory plan
adds them up, and a checkpoint's headers are checked against them before its weights are downloaded.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorView:
    """Some of a stored tensor's values, chosen as torch's slicing would choose them."""

    picks: tuple[int | range, ...]  # what the view takes of each stored dimension
    is_transposed: bool = False  # whether the last two dimensions have changed places

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(pick) for _, pick in self._axes())

    def expert(self, index: int) -> Self:
        """One expert's part of a tensor that stacks all of them."""
        return self.select(0, index)

    def transposed(self) -> Self:
        return replace(self, is_transposed=not self.is_transposed)

    def rows(self, start: int, stop: int) -> Self:
        return self.select(-2, slice(start, stop))

    def every_other_row(self, first: int) -> Self:
        return self.select(-2, slice(first, None, 2))

    def columns(self, start: int, stop: int) -> Self:
        return self.select(-1, slice(start, stop))

    def select(self, dimension: int, part: int | slice) -> Self:
        axis, pick = self._axes()[dimension]
        return replace(self, picks=(*self.picks[:axis], pick[part], *self.picks[axis + 1 :]))

    def _axes(self) -> list[tuple[int, range]]:
        """The view's dimensions, each with its place among the stored ones."""
        axes = [(axis, pick) for axis, pick in enumerate(self.picks) if isinstance(pick, range)]
        return [*axes[:-2], axes[-1], axes[-2]] if self.is_transposed else axes


@dataclass(frozen=True, slots=True)
class TensorSpec(TensorView):
    name: str
    stored_shape: tuple[int, ...]  # of the whole tensor, once any quantization is undone

    @classmethod
    def whole(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, picks=tuple(map(range, shape)))


class MatrixSpec(TensorSpec):
    """[outputs, inputs], held by the backend in its own layout and precision."""


class EmbeddingSpec(MatrixSpec):
    """A token embedding or an output head. Its errors reach the logits, so it is never int4."""


class ParameterSpec(TensorSpec):
    """A tensor that stays in float32, because it is small or because it decides a choice."""


class IndicesSpec(TensorSpec):
    """A tensor of integers."""


class DiskTableSpec(TensorSpec):
    """A table of embeddings that stays in its file, because a token reads few of its rows."""


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """One matmul, whose outputs are those of all its matrices, end to end."""

    matrices: tuple[MatrixSpec, ...]
    biases: tuple[ParameterSpec, ...] = ()  # one for each matrix, or none at all
    is_partial: bool = False  # It has one rank's share of the inputs, so the ranks must sum.


@dataclass(frozen=True, slots=True)
class NormSpec:
    """RMS normalization, which scales by `offset` plus the weight, times `multiplier`."""

    weight: ParameterSpec
    epsilon: float
    offset: float = 0.0
    multiplier: float = 1.0

    @property
    def size(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, slots=True)
class UnweightedNormSpec:
    size: int
    epsilon: float


AnyNormSpec = NormSpec | UnweightedNormSpec


@dataclass(frozen=True, slots=True)
class Scope:
    """Makes the specs of the tensors under one prefix: `scope / "mlp"` is the scope of the MLP.

    A family may be published under several namings. `aliases` gives a tensor's other names, and
    `stored`, the names that the checkpoint has, decides among them. With no checkpoint at hand
    `stored` is empty, which changes names but no shape.
    """

    stored: Container[str] = ()
    prefix: str = ""
    aliases: Callable[[str], Iterable[str]] = lambda name: ()

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.stored, f"{self.prefix}{name}.", self.aliases)

    def __contains__(self, name: str) -> bool:
        return self._full_name(name) in self.stored

    def with_aliases(self, aliases: Callable[[str], Iterable[str]]) -> "Scope":
        """These apply before the aliases that the scope has already."""

        def combined(name: str) -> Iterator[str]:
            own = list(aliases(name))
            yield from own
            for each in (name, *own):
                yield from self.aliases(each)

        return Scope(self.stored, self.prefix, combined)

    def matrix(self, name: str, *shape: int) -> MatrixSpec:
        return MatrixSpec.whole(self._full_name(name), *shape)

    def embedding(self, name: str, *shape: int) -> EmbeddingSpec:
        return EmbeddingSpec.whole(self._full_name(name), *shape)

    def parameter(self, name: str, *shape: int) -> ParameterSpec:
        return ParameterSpec.whole(self._full_name(name), *shape)

    def indices(self, name: str, *shape: int) -> IndicesSpec:
        return IndicesSpec.whole(self._full_name(name), *shape)

    def disk_table(self, name: str, *shape: int) -> DiskTableSpec:
        return DiskTableSpec.whole(self._full_name(name), *shape)

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> LinearSpec:
        """`outputs` gives the width of each module that shares these inputs."""
        widths = outputs.items()
        matrices = tuple(self.matrix(f"{name}.weight", size, inputs) for name, size in widths)
        biases = tuple(self.parameter(f"{name}.bias", size) for name, size in widths if bias)
        return LinearSpec(matrices, biases)

    def norm(self, name: str, size: int, epsilon: float, offset: float = 0.0) -> NormSpec:
        return NormSpec(self.parameter(f"{name}.weight", size), epsilon, offset)

    def _full_name(self, name: str) -> str:
        usual = self.prefix + name
        if usual in self.stored:
            return usual
        return next((alias for alias in self.aliases(usual) if alias in self.stored), usual)
