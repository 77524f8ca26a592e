"""A SigLIP vision encoder, which turns a tile of an image into token embeddings."""

from collections.abc import Generator

import torch
from torch import Tensor

from tercet.model.compute.layers.encoder import EncoderLayer, EncoderOperators, LayerNorm
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import SiglipEncoderSpec


class VisionEncoder:
    def __init__(self, spec: SiglipEncoderSpec, load: WeightLoader) -> None:
        hidden, _, self._patch_size, _ = spec.patch_weight.shape
        self._spec = spec
        self._device = load.backend.device
        # The convolution is a matmul over each patch's pixels, too small to be worth quantizing.
        self._patch_weight = (
            load.parameter(spec.patch_weight).permute(2, 3, 1, 0).reshape(-1, hidden)
        )
        self._patch_bias = load.parameter(spec.patch_bias) + load.parameter(spec.position_embedding)
        self._layers = [EncoderLayer(layer, load) for layer in spec.layers]
        self._norm = LayerNorm(spec.norm, load)
        self._connector = load.linear(spec.connector)
        self._operators = EncoderOperators(spec.num_heads, spec.gelu_is_exact, load)

    def __call__(self, pixels: bytes) -> Generator[None, None, Tensor]:
        """Yields wherever it may be paused or dropped, and returns [tile_tokens, hidden]."""
        hidden = self._embed(pixels)
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(hidden))
            hidden += layer.output(self._operators.attend(qkv, [len(qkv)]))
            yield
            hidden += layer.down(self._operators.gelu(layer.up(layer.mlp_norm(hidden))))
            yield
        across = self._spec.tile_size // self._patch_size
        merged = _squares(self._norm(hidden).view(across, across, -1), self._spec.merged_across)
        return self._connector(merged.flatten(1).contiguous())

    def _embed(self, pixels: bytes) -> Tensor:
        side = self._spec.tile_size
        image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).to(self._device)
        patches = _squares(image.view(side, side, 3), self._patch_size).flatten(1)
        return torch.addmm(self._patch_bias, patches / 127.5 - 1, self._patch_weight)


def _squares(grid: Tensor, side: int) -> Tensor:
    """[rows, columns, depth] to [squares, side, side, depth], row by row. A remainder is cut."""
    across = len(grid) // side
    whole = grid[: across * side, : across * side]
    return whole.reshape(across, side, across, side, -1).transpose(1, 2).flatten(0, 1)
