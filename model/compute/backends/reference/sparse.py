"""The reference kernels for DeepSeek-V4's sparse attention and its indexer.

Stored entries and keys are contiguous, and may have any float type. Rows that no index refers to
may hold anything, including NaN, so they must never enter a sum. Indices are int64, and arithmetic
and results are float32. Both kernels work on a tile of tokens at a time, so their working memory
doesn't grow with the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_TILE = 1 << 19  # values gathered at a time, so that they stay in the CPU's cache


@dataclass(frozen=True, slots=True)
class Selection:
    """The entries that each token attends to. An entry is both key and value, for every head."""

    entries: Tensor  # [rows, dim]
    indices: Tensor  # [tokens, width]: rows of `entries`. Padding is -1, and may be anywhere


def sparse_attention(
    queries: Tensor,
    selections: Sequence[Selection],
    sinks: Tensor,
    scale: float,
) -> Tensor:
    """One softmax over all of a token's selections and its head's sink, whose value is zero.

    `queries` is [tokens, heads, dim], as is the result. `sinks` is [heads], and is not scaled.
    """
    tokens, heads, dim = queries.shape
    sources = [
        _PaddedSelection(selection) for selection in selections if selection.indices.shape[1]
    ]
    if not sources:
        return torch.zeros_like(queries)
    out = queries.new_empty(queries.shape)

    def attend(tile: slice) -> None:
        tile_queries, lengths = queries[tile], [source.length(tile) for source in sources]
        count = tile_queries.shape[0]
        entries = tile_queries.new_empty(count, sum(lengths), dim)
        parts = zip(sources, entries.split_with_sizes(lengths, dim=1), strict=True)
        bias = torch.cat([source.gather(tile, part) for source, part in parts], dim=2)
        scores = torch.baddbmm(bias, tile_queries, entries.mT, alpha=scale)
        probabilities = torch.cat([scores, sinks[:, None].expand(count, heads, 1)], dim=2).softmax(
            2
        )
        torch.bmm(probabilities[:, :, :-1], entries, out=out[tile])

    for tile in _tiles(tokens, dim * sum(source.width for source in sources)):
        attend(tile)
    return out


def _tiles(tokens: int, values_per_token: int) -> list[slice]:
    size = max(1, _TILE // values_per_token)
    return [slice(first, first + size) for first in range(0, tokens, size)]


class _PaddedSelection:
    """A `Selection` whose -1 indices are replaced by rows that are safe to gather, and masked."""

    def __init__(self, selection: Selection) -> None:
        indices = selection.indices
        self.width = indices.shape[1]
        self._entries = selection.entries
        is_padding = indices < 0
        # Padding repeats one of the token's own entries: a zero weight would not cancel a NaN.
        self._rows = torch.where(is_padding, indices.amax(1, keepdim=True).clamp_(min=0), indices)
        self._bias = torch.where(is_padding, -torch.inf, 0.0)[:, None]
        columns = torch.arange(1, self.width + 1, device=indices.device)
        self._lengths: list[int] = torch.where(is_padding, 0, columns).amax(1).tolist()

    def length(self, tile: slice) -> int:
        """The column from which these tokens' indices are all padding."""
        return max(self._lengths[tile])

    def gather(self, tile: slice, entries: Tensor) -> Tensor:
        """Fill `entries`, [tokens, length, dim]. Returns an additive mask, [tokens, 1, length]."""
        length = entries.shape[1]
        rows = self._rows[tile, :length].flatten()
        entries.copy_(self._entries.index_select(0, rows).view(entries.shape))
        if empty := [token for token, own in enumerate(self._lengths[tile]) if not own]:
            entries[empty] = 0
        return self._bias[tile, :, :length]


def index_scores(
    queries: Tensor,
    weights: Tensor,
    keys: Tensor,
    pages: Tensor,
    counts: Tensor,
) -> Tensor:
    """For each token and key, the sum over heads of weight * relu(query . key).

    `queries` is [tokens, heads, dim], `weights` [tokens, heads], and `keys` [all pages, page size,
    dim]. A token's keys are the first `counts` [tokens] of those in its `pages` [tokens, width],
    which are padded with any page that exists. The result is [tokens, width * page size], with
    -inf from a token's count on.
    """
    (tokens, max_pages), (_, page_size, dim) = pages.shape, keys.shape
    pages_at_once = max(1, min(max_pages, _TILE // (page_size * dim)))
    out = queries.new_empty(tokens, max_pages * page_size)
    lengths = counts.tolist()

    def score(tile: slice) -> None:
        for first in range(0, -(-max(lengths[tile]) // page_size), pages_at_once):
            page_ids = pages[tile, first : first + pages_at_once]
            gathered = (
                keys.index_select(0, page_ids.flatten()).float().view(page_ids.shape[0], -1, dim)
            )
            head_scores = torch.bmm(queries[tile], gathered.mT).relu_()
            columns = slice(first * page_size, first * page_size + gathered.shape[1])
            out[tile, columns] = torch.bmm(weights[tile, None], head_scores)[:, 0]

    for tile in _tiles(tokens, pages_at_once * page_size * dim):
        score(tile)
    masked = torch.arange(out.shape[1], device=out.device) >= counts[:, None]
    return out.masked_fill_(masked, -torch.inf)


@dataclass(frozen=True, slots=True)
class SparseKernels:
    attention: Callable[[Tensor, Sequence[Selection], Tensor, float], Tensor] = sparse_attention
    index_scores: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] = index_scores


def best_columns(scores: Tensor, count: int) -> Tensor:
    """Each row's best columns. On a CPU the best comes first, and of equal scores the earliest.

    ReLU leaves many scores at exactly 0, and among those torch's own choice varies with the width
    of the batch. So each score becomes an integer of the same order, with its column below it.
    """
    if not scores.is_cpu:  # A GPU promises no fixed bits, and this way takes less memory.
        return scores.topk(count, sorted=False).indices
    bits = scores.view(torch.int32)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    return ((ordered << 32) - torch.arange(scores.shape[1])).topk(count).indices
