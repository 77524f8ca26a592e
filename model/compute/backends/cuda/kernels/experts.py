"""Fused MoE in five kernel launches, whatever the number of experts and of tokens.

The launches sort the (token, expert) pairs by expert, run the grouped matmul for gate and up, apply
the activation, run the grouped matmul for down, and sum each token's weighted results. The routing
stays on the device throughout.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels.matmul import ExpertAssignment, matmul
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties, cdiv, row_tile
from tercet.model.compute.backends.cuda.kernels.rowwise import activate
from tercet.model.compute.backends.cuda.kernels.weights import StackedWeights, Storage, load_stacked
from tercet.model.compute.backends.interface import Expert
from tercet.model.specs.spec import Activation

_TILE = 1024


def can_stack(experts: Sequence[Expert]) -> bool:
    """The grouped matmul needs one format for all experts, and one order of their columns."""
    storages, *others = {tuple(map(Storage.of, (e.gate, e.up, e.down))) for e in experts}
    return not others and all(storage.column_order is None for storage in storages)


class TritonMoe:
    def __init__(
        self,
        experts: Sequence[Expert],
        activation: Activation,
        dtype: torch.dtype,
        device: torch.device,
        properties: DeviceProperties,
    ) -> None:
        def stack(parts: slice) -> StackedWeights:
            biases = [bias for e in experts if e.biases for bias in e.biases[parts]]
            members = [[e.gate, e.up, e.down][parts] for e in experts]
            return load_stacked(members, torch.cat(biases) if biases else None, dtype, device)

        if Storage.of(experts[0].gate) == Storage.of(experts[0].up):
            self._gate_up = [stack(slice(2))]
        else:  # A GGUF file may give each its own type.
            self._gate_up = [stack(slice(1)), stack(slice(1, 2))]
        self._down = stack(slice(2, 3))
        self._activation = activation
        self._dtype = dtype
        self._properties = properties

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        (tokens, top_k), (experts, width, _) = topk_ids.shape, self._down.codes.shape
        out = torch.empty(tokens, width, dtype=torch.float32, device=x.device)
        if not tokens:
            return out
        topk_ids = topk_ids.to(torch.int32).contiguous()
        assignment = ExpertAssignment(
            topk_ids.new_empty(tokens * top_k), topk_ids.new_empty(experts)
        )
        _sort_pairs[(experts,)](
            topk_ids, assignment.order, assignment.counts, tokens * top_k, TILE=_TILE
        )
        x = x.to(self._dtype).contiguous()
        parts = [matmul(x, w, self._dtype, self._properties, assignment) for w in self._gate_up]
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=1)
        inner = activate(gate, up, self._activation)
        results = matmul(inner, self._down, self._dtype, self._properties, assignment)
        rows, columns = row_tile(width)
        _combine[(cdiv(tokens, rows), cdiv(width, columns))](
            *(results, topk_ids, topk_weights.contiguous(), out, tokens, width, experts),
            TOP_K=top_k,
            ROWS=rows,
            COLUMNS=columns,
        )
        return out


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(
    topk_ids: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, TILE: tl.constexpr
) -> None:
    """A counting sort of the pairs by expert, in which each program places one expert's pairs."""
    expert = tl.program_id(0)
    start = 0
    for base in range(0, pairs, TILE):
        pair = base + tl.arange(0, TILE)
        choice = tl.load(topk_ids + pair, pair < pairs, -1)
        start += tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32))
    count = 0
    for base in range(0, pairs, TILE):
        pair = base + tl.arange(0, TILE)
        is_mine = tl.load(topk_ids + pair, pair < pairs, -1) == expert
        tl.store(order + start + count + tl.cumsum(is_mine.to(tl.int32), 0) - 1, pair, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens", "experts"])
def _combine(
    results: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token's weighted sum. A pair with no expert has an unwritten row, which is masked."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pairs = rows * TOP_K + choice
        expert = tl.load(topk_ids + pairs, rows < tokens, -1)
        used = (expert >= 0) & (expert < experts)
        result = tl.load(results + pairs * width + columns, used & (columns < width), 0.0)
        total += result.to(tl.float32) * tl.load(topk_weights + pairs, used, 0.0).to(tl.float32)
    tl.store(out + rows * width + columns, total, (rows < tokens) & (columns < width))
