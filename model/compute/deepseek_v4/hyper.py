"""Hyper-connections: the residual is several streams, [tokens, streams, hidden].

Each token works out from its streams how a block reads them, how the block's result is added to
them, and how they mix meanwhile. Nothing passes between tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from model.compute.deepseek_v4.checkpoint import Checkpoint
from model.deepseek_v4 import Sizes


class _Gates:
    """A projection of the normalized streams. Its outputs come in `parts`, each with a scale."""

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, name: str, parts: list[int]) -> None:
        inputs = sizes.hc_mult * sizes.hidden_size
        scales = checkpoint.floats(f"{name}_scale", len(parts))
        scales = torch.cat([scale.expand(part) for scale, part in zip(scales, parts, strict=True)])
        self._weight = checkpoint.floats(f"{name}_fn", sum(parts), inputs) * scales[:, None]
        self._bias = checkpoint.floats(f"{name}_base", sum(parts))
        self._epsilon = scales.new_tensor(sizes.rms_norm_eps)

    def __call__(self, streams: Tensor) -> Tensor:
        flat = streams.flatten(1)
        length = torch.linalg.vector_norm(flat, dim=1, keepdim=True)
        mean_square = torch.addcmul(self._epsilon, length, length, value=1 / flat.shape[1])
        return torch.addcdiv(self._bias, flat @ self._weight.T, mean_square.sqrt_())


class HyperConnection:
    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, name: str) -> None:
        count = self._count = sizes.hc_mult
        self._gates = _Gates(sizes, checkpoint, name, [count, count, count * count])
        self._epsilon = torch.tensor(sizes.hc_eps, device=checkpoint.device)
        # Times one of these, a flattened matrix has in each place its row's sum, or its column's.
        same = torch.eye(count, device=checkpoint.device)
        rows = torch.kron(same, torch.ones_like(same))
        columns = torch.kron(torch.ones_like(same), same)
        # A softmax stands in for the first round's rows.
        self._summings = ([rows, columns] * sizes.hc_sinkhorn_iters)[1:]

    def __call__(self, streams: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        count, gates = self._count, self._gates(streams)
        read, write = gates[:, : 2 * count].sigmoid().chunk(2, dim=1)
        mix = self._balance(gates[:, 2 * count :].view(-1, count, count).softmax(2))
        result = block(_collapse(streams, read + self._epsilon))
        return torch.bmm(mix.mT, streams).addcmul_(write[:, :, None], result[:, None], value=2)

    def _balance(self, mix: Tensor) -> Tensor:
        """Sinkhorn's iteration, in the fewest operators: their number is all that it costs."""
        flat = mix.flatten(1).add_(self._epsilon)
        floor, sums = self._epsilon.expand_as(flat).contiguous(), torch.empty_like(flat)
        for summing in self._summings:
            flat.div_(torch.addmm(floor, flat, summing, out=sums))
        return flat.view_as(mix)


class HyperHead:
    """Joins the streams after the last layer."""

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint) -> None:
        self._gates = _Gates(sizes, checkpoint, "hc_head", [sizes.hc_mult])
        self._epsilon = sizes.hc_eps

    def __call__(self, streams: Tensor) -> Tensor:
        return _collapse(streams, self._gates(streams).sigmoid_().add_(self._epsilon))


def _collapse(streams: Tensor, shares: Tensor) -> Tensor:
    return torch.bmm(shares[:, None], streams)[:, 0]
