"""Attention over a short window, and over compressed entries where the layer has them.

One vector for each position, or for each group of positions, is the key and the value of every
head. The window is a ring buffer in the sequence's slot, and the entries lie in its blocks.
"""

from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.backends.reference.sparse import Selection
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.rotary import rotate_pairs
from tercet.model.compute.layers.sparse_attention.compression import Compressor, Indexer
from tercet.model.compute.layers.sparse_attention.fixed import FixedShapeMetadata
from tercet.model.compute.layers.sparse_attention.metadata import SparseMetadata
from tercet.model.compute.layers.sparse_attention.packed import PackedMetadata
from tercet.model.compute.layers.sparse_attention.shared_entries import SharedEntries
from tercet.model.specs.spec import SparseAttentionSpec


class SparseAttention:
    def __init__(self, spec: SparseAttentionSpec, layer: int, build: BuildContext) -> None:
        load = build.load
        kernels = build.backend.sparse()
        self._spec, self._block_size = spec, build.block_size
        self._attend = kernels.attention
        self._rotary = build.rotary(spec.rope)
        self._query_and_kv_down = load.linear(spec.query_and_kv_down)
        self._query_norm = RmsNorm(load.norm(spec.query_norm))
        self._kv_norm = RmsNorm(load.norm(spec.kv_norm))
        self._query = load.linear(spec.query)
        self._sinks = load.parameter(spec.sinks)
        self._output_down = [load.linear(group) for group in spec.output_down]
        self._output = load.linear(spec.output)
        self._window, *tables = build.caches.tables(layer)
        self._compress = self._index = None
        if spec.compressor:
            self._compress = Compressor(spec.compressor, tables[:2], self._rotary, load)
        if spec.indexer:
            self._index = Indexer(spec.indexer, tables[2:], self._rotary, load, kernels)
        shared = spec.shared_entries
        self._shared = SharedEntries(shared, self._rotary, build) if shared else None
        self._warm_up(build.backend.device)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        metadata = context.once(SparseMetadata, partial(self._metadata, context))
        rotation = metadata.rotation(self._rotary)
        latent, kv = self._query_and_kv_down(x).tensor_split([self._query_norm.size], dim=1)
        latent = self._query_norm(latent)
        kv = rotate_pairs(self._kv_norm(kv), rotation[:, 0])
        window = metadata.ring_access(self._window)
        selections = [Selection(window.advance(self._window, kv), window.rows)]
        if self._compress:
            self._compress(x, metadata)
            entries = self._compress.entries
            if self._index:
                rows = self._index(x, latent, entries, metadata)
            else:
                rows = metadata.visible(entries)
            selections.append(Selection(entries.rows, rows))
        if self._shared:
            selections.append(self._shared(x, latent, metadata, context))
        scale = self._spec.heads.dim**-0.5
        heads = self._attend(self._queries(latent, rotation), selections, self._sinks, scale)
        # The values were rotated with the keys. Rotating back leaves only their distance in them.
        groups = rotate_pairs(heads, rotation.conj()).view(len(x), len(self._output_down), -1)
        reduced = [down(x) for down, x in zip(self._output_down, groups.unbind(1), strict=True)]
        return self._output(torch.cat(reduced, dim=1))

    def _queries(self, latent: Tensor, rotation: Tensor) -> Tensor:
        """They are the largest tensor of the pass, so they are normalized and rotated in place."""
        dim, epsilon = self._spec.heads.dim, self._spec.query_norm.epsilon
        queries = self._query(latent).view(len(latent), -1, dim)
        if not self._spec.normalizes_query_heads:
            return rotate_pairs(queries, rotation)
        mean_square = torch.linalg.vector_norm(queries, dim=2, keepdim=True).square_().div_(dim)
        return rotate_pairs(queries.mul_(mean_square.add_(epsilon).rsqrt_()), rotation)

    def _metadata(self, context: ForwardContext) -> SparseMetadata:
        if context.batch.is_fixed:
            return FixedShapeMetadata(context.batch, self._block_size, context.device)
        return PackedMetadata(context, self._block_size)

    def _warm_up(self, device: torch.device) -> None:
        """A GPU compiles and tests each form of a kernel at its first call, which is slow."""
        heads, zeros = self._spec.heads, partial(torch.zeros, device=device)
        row = Selection(zeros(1, heads.dim, dtype=self._window.dtype), zeros(1, 1).long())
        for selections in ([row], [row, row]):
            self._attend(zeros(1, heads.queries, heads.dim), selections, self._sinks, 1.0)
