"""DeepSeek-V4's two sparse kernels in plain torch: their specification, and the fallback.

Storage is contiguous and of any float type, and what no index names may hold anything, NaN
included. Indices are int64. Arithmetic and results are float32. Both kernels work in tiles, so
their own memory doesn't grow with the number of tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_TILE = 1 << 19  # gathered values, which then stay in the CPU's cache


@dataclass(frozen=True, slots=True)
class Selection:
    """The entries that each token attends to. An entry is both key and value, for every head."""

    entries: Tensor  # [rows, dim]
    indices: Tensor  # [tokens, most]: rows of `entries`, or -1, in any place, for none


def sparse_attention(
    queries: Tensor, selections: Sequence[Selection], sinks: Tensor, scale: float
) -> Tensor:
    """One softmax over all of a token's selections and its head's sink, whose value is zero.

    `queries` is [tokens, heads, dim], as is the result. `sinks` is [heads], and is not scaled.
    """
    tokens, heads, dim = queries.shape
    sources = [_Source(selection) for selection in selections if selection.indices.shape[1]]
    step = max(1, _TILE // (dim * max(1, sum(source.width for source in sources))))
    out = torch.zeros_like(queries)
    for start in range(0, tokens, step):
        tile = slice(start, start + step)
        parts = [source.gather(tile) for source in sources]
        scaled = queries[tile] * scale
        scores = [torch.baddbmm(bias, scaled, entries.mT) for entries, bias in parts]
        scores.append(sinks[:, None].expand(len(scaled), heads, 1))
        shares = torch.cat(scores, dim=2).softmax(2).split([s.shape[2] for s in scores], dim=2)
        for share, (entries, _) in zip(shares, parts, strict=False):
            out[tile].baddbmm_(share, entries)
    return out


class _Source:
    """A selection that can be gathered without reading what it doesn't name."""

    def __init__(self, selection: Selection) -> None:
        indices = selection.indices
        self.width = indices.shape[1]
        self._entries = selection.entries
        absent = indices < 0
        # Padding repeats one of the token's own entries: a zero weight would not cancel a NaN.
        self._rows = torch.where(absent, indices.amax(1, keepdim=True).clamp_(min=0), indices)
        self._bias = torch.where(absent, -torch.inf, 0.0)[:, None]
        columns = torch.arange(1, self.width + 1, device=indices.device)
        self._lengths: list[int] = torch.where(absent, 0, columns).amax(1).tolist()

    def gather(self, tile: slice) -> tuple[Tensor, Tensor]:
        """[tokens, length, dim], and the [tokens, 1, length] to add to their scores."""
        lengths = self._lengths[tile]
        rows = self._rows[tile, : max(lengths)]
        entries = self._entries.index_select(0, rows.flatten()).float()
        entries = entries.view(*rows.shape, self._entries.shape[1])
        if 0 in lengths:
            entries[[token for token, length in enumerate(lengths) if not length]] = 0
        return entries, self._bias[tile, :, : max(lengths)]


def index_scores(
    queries: Tensor, weights: Tensor, keys: Tensor, pages: Tensor, counts: Tensor
) -> Tensor:
    """For each token and key, the sum over heads of weight * relu(query . key).

    `queries` is [tokens, heads, dim], `weights` [tokens, heads], and `keys` [all pages, page size,
    dim]. A token's keys are the first `counts` [tokens] of those in its `pages` [tokens, most],
    which are padded with any page that exists. The result is [tokens, most * page size], with
    -inf from a token's count on.
    """
    (tokens, most), (_, page_size, dim) = pages.shape, keys.shape
    pages_at_once = max(1, min(most, _TILE // (page_size * dim)))
    step = max(1, _TILE // (pages_at_once * page_size * dim))
    out = queries.new_empty(tokens, most * page_size)
    lengths = counts.tolist()
    for start in range(0, tokens, step):
        tile = slice(start, start + step)
        for first in range(0, -(-max(lengths[tile]) // page_size), pages_at_once):
            some = pages[tile, first : first + pages_at_once]
            gathered = keys.index_select(0, some.flatten()).float().view(len(some), -1, dim)
            matches = torch.bmm(queries[tile], gathered.mT).relu_()
            columns = slice(first * page_size, first * page_size + gathered.shape[1])
            out[tile, columns] = torch.bmm(weights[tile, None], matches)[:, 0]
    unseen = torch.arange(out.shape[1], device=out.device) >= counts[:, None]
    return out.masked_fill_(unseen, -torch.inf)


@dataclass(frozen=True, slots=True)
class SparseKernels:
    attention: Callable[[Tensor, Sequence[Selection], Tensor, float], Tensor] = sparse_attention
    index_scores: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] = index_scores


def sparse_kernels(backend: object) -> SparseKernels:
    """The backend's own, if it has any. The network takes its kernels from here alone."""
    kernels: SparseKernels = getattr(backend, "sparse", SparseKernels)()
    return kernels
