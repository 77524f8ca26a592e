"""What layers share: while they are built, and during one forward pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor

from tercet.model.compute.backends.interface import AttentionMetadata, Backend
from tercet.model.compute.distributed import Rank
from tercet.model.compute.kv_cache.allocator import CacheAllocator
from tercet.model.compute.layers.deferred import DeferredUpdates
from tercet.model.compute.layers.rotary import Rotary
from tercet.model.compute.network import ForwardBatch
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.rope import RopeSpec

T = TypeVar("T")


class Memo:
    """Results that many layers need, each computed when the first layer asks for it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = compute()
        result: T = self._results[key]
        return result


@dataclass(frozen=True, slots=True)
class BuildContext:
    backend: Backend[Any, Any]
    load: WeightLoader
    caches: CacheAllocator
    rank: Rank
    block_size: int
    once: Memo = field(default_factory=Memo)

    def rotary(self, rope: RopeSpec) -> Rotary:
        """Layers with the same RoPE get the same object, and so share its angles in a pass."""
        return self.once(rope, lambda: Rotary(rope))


class ForwardContext:
    def __init__(
        self, batch: ForwardBatch, backend: Backend[Any, Any], caches: CacheAllocator
    ) -> None:
        self.batch = batch
        self.device = backend.device
        self.tokens = batch.tokens.to(backend.device)  # one for each row of the hidden state
        self.once = Memo()
        self.deferred = DeferredUpdates(batch)
        # What one layer leaves for later ones.
        self.per_layer_embeddings: Tensor | None = None  # [tokens, layers, width]
        self.indexed_rows: Tensor | None = None  # the last indexer's choice
        self._backend = backend
        self._caches = caches

    def rotation(self, rotary: Rotary) -> Tensor:
        """[tokens, rope.dim]: each token's cosines, then its sines."""
        return self.once(rotary, lambda: rotary(self.rope_positions))

    @property
    def rope_positions(self) -> Tensor:
        """[tokens], or [3, tokens] for M-RoPE."""
        given = self.batch.rope_positions
        return (self.batch.positions if given is None else given).to(self.device)

    def keep_rows(self, rows: Tensor) -> None:
        """Follow the hidden state, of which only these rows go on."""
        self.tokens = self.tokens.index_select(0, rows)
        if self.per_layer_embeddings is not None:
            self.per_layer_embeddings = self.per_layer_embeddings.index_select(0, rows)

    def attention_metadata(
        self, group: int, rotary: Rotary | None, visible: Tensor | None = None
    ) -> Any:
        """What the backend's attention takes, for a KV cache group. It applies `rotary`, if any."""
        if visible is not None:
            return self._prepare(group, rotary, visible)
        return self.once((group, rotary), lambda: self._prepare(group, rotary, None))

    def _prepare(self, group: int, rotary: Rotary | None, visible: Tensor | None) -> Any:
        batch, pools = self.batch, self._caches.group_kv
        if len(pools) > 1:
            batch = replace(
                batch, block_tables=batch.block_tables[:, group :: len(pools)].contiguous()
            )
        rotation = None if rotary is None else self.rotation(rotary)
        return self._backend.prepare(AttentionMetadata(batch, rotation, pools[group], visible))


# From the normalized hidden state, [tokens, hidden], to what is added to the residual stream.
Sublayer = Callable[[Tensor, ForwardContext], Tensor]
# From the residual stream to the new one, which may be the same tensor updated in place.
ResidualBlock = Callable[[Tensor, ForwardContext], Tensor]
# One native call, which adds a sublayer's result for the first tensor to the last. They may be one.
FusedBlock = Callable[[Tensor, ForwardContext, Tensor], None]
