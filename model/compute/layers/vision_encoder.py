"""The vision encoders, which turn a tile of an image into token embeddings.

Each is a generator that yields wherever it may be paused or dropped, and returns [tokens, hidden].
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.layers.encoder import EncoderLayer, EncoderOperators, LayerNorm
from tercet.model.compute.layers.rotary import rotate_halves
from tercet.model.compute.network import EncoderRun
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.protocol import Tile
from tercet.model.specs.spec import SiglipEncoderSpec, VariableResolutionEncoderSpec

# Between two pauses, the encoder of whole images takes at most so many patches through a matmul,
# and computes at most so many attention scores for each head.
_PATCHES_AT_ONCE = 1024
_SCORES_AT_ONCE = 2**22


class SiglipEncoder:
    """The encoder of square tiles, which all have one size."""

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
        self.max_tokens = spec.tile_tokens

    def takes(self, tile: Tile) -> bool:
        return (tile.tokens, len(tile.pixels)) == (self.max_tokens, 3 * self._spec.tile_size**2)

    def largest_tile(self) -> Tile:
        return Tile(0, self.max_tokens, b"", bytes(3 * self._spec.tile_size**2))

    def __call__(self, tile: Tile) -> EncoderRun:
        hidden = self._embed(tile.pixels)
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(hidden))
            hidden += layer.output(self._operators.attend(qkv, [len(qkv)]))
            yield
            hidden += layer.down(self._operators.gelu(layer.up(layer.mlp_norm(hidden))))
            yield
        across = self._spec.tile_size // self._patch_size
        merged = _squares(self._norm(hidden).view(across, across, -1), self._spec.merged_across)
        return self._connector(merged.flatten(1))

    def _embed(self, pixels: bytes) -> Tensor:
        image = _image(pixels, self._spec.tile_size, self._device)
        patches = _squares(image, self._patch_size).flatten(1)
        return torch.addmm(self._patch_bias, patches / 127.5 - 1, self._patch_weight)


class VariableResolutionEncoder:
    """Qwen's encoder of a whole image. Each patch attends to all others, with RoPE on two axes.

    Patches are kept in the order of their tokens, so that those of one token lie together.
    """

    def __init__(self, spec: VariableResolutionEncoderSpec, load: WeightLoader) -> None:
        hidden, *_, patch = spec.patch_weights[0].shape
        self._spec, self._patch_size, self._token_side = spec, patch, patch * spec.merged_across
        self._device = load.backend.device
        # The convolution was made for video, and sees an image as several equal frames.
        frames = [load.parameter(w).view(hidden, 3, -1, patch, patch) for w in spec.patch_weights]
        self._patch_weight = torch.cat(frames, dim=2).sum(2).permute(2, 3, 1, 0).reshape(-1, hidden)
        across = math.isqrt(spec.position_embedding.shape[0])
        positions = load.parameter(spec.position_embedding) + load.parameter(spec.patch_bias)
        self._positions = positions.view(1, across, across, hidden).permute(0, 3, 1, 2)
        pairs = hidden // spec.num_heads // 4  # on each axis
        self._frequencies = (spec.rope_theta ** -(torch.arange(pairs) / pairs)).to(self._device)
        self._layers = [EncoderLayer(layer, load) for layer in spec.layers]
        self._norm = LayerNorm(spec.norm, load)
        self._merger = load.linear(spec.merger_up), load.linear(spec.merger_down)
        self._operators = EncoderOperators(spec.num_heads, spec.gelu_is_exact, load)
        self.max_tokens = spec.max_tokens

    def takes(self, tile: Tile) -> bool:
        is_grid = 0 < tile.columns <= tile.tokens <= self.max_tokens
        is_whole = is_grid and tile.tokens % tile.columns == 0
        return is_whole and len(tile.pixels) == 3 * tile.tokens * self._token_side**2

    def largest_tile(self) -> Tile:
        pixels = bytes(3 * self.max_tokens * self._token_side**2)
        return Tile(0, self.max_tokens, b"", pixels, math.isqrt(self.max_tokens))

    def __call__(self, tile: Tile) -> EncoderRun:
        merged, heads = self._spec.merged_across, self._spec.num_heads
        grid = tile.tokens // tile.columns * merged, tile.columns * merged
        hidden = yield from self._embed(tile.pixels, grid)
        rotation, patches = self._rotation(grid), len(hidden)
        projected = hidden.new_empty(3 * heads, patches, hidden.shape[1] // heads)
        queries, keys, values = projected.chunk(3)
        for layer in self._layers:
            for part in _slices(patches, _PATCHES_AT_ONCE):
                qkv = layer.qkv(layer.attention_norm(hidden[part]))
                qkv = qkv.view(len(qkv), 3 * heads, -1)
                rotate_halves(qkv[:, : 2 * heads], rotation[part])
                projected[:, part] = qkv.transpose(0, 1)
                yield
            for part in _slices(patches, min(_PATCHES_AT_ONCE, _SCORES_AT_ONCE // patches or 1)):
                own = hidden[part]
                own += layer.output(self._operators.attend_to_all(queries[:, part], keys, values))
                yield
                own += layer.down(self._operators.gelu(layer.up(layer.mlp_norm(own))))
                yield
        del projected, queries, keys, values
        (up, down), embeddings = self._merger, []
        for tokens in torch.split(hidden.view(tile.tokens, merged**2, -1), _PATCHES_AT_ONCE // 4):
            embeddings.append(down(functional.gelu(up(self._norm(tokens).flatten(1)))))
            yield
        return torch.cat(embeddings)

    def _embed(self, pixels: bytes, grid: tuple[int, int]) -> EncoderRun:
        """The learned positions are a square, which is stretched over the image's patches."""
        stretched = functional.interpolate(
            self._positions, grid, mode="bilinear", align_corners=True
        )
        hidden = self._by_token(stretched[0].permute(1, 2, 0))
        image = _image(pixels, grid[1] * self._patch_size, self._device)
        patches = self._by_token(_squares(image, self._patch_size).view(*grid, -1))
        for part in _slices(len(hidden), _PATCHES_AT_ONCE):
            yield
            hidden[part].addmm_(patches[part] / 127.5 - 1, self._patch_weight)
        return hidden

    def _rotation(self, grid: tuple[int, int]) -> Tensor:
        """[patches, a head's width]: the cosines for a patch's row and column, then the sines."""
        axes = (torch.arange(size, device=self._device) for size in grid)
        places = self._by_token(torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2))
        angles = (places[:, :, None] * self._frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _by_token(self, patches: Tensor) -> Tensor:
        """[rows, columns, depth] to [patches, depth]."""
        return _squares(patches, self._spec.merged_across).flatten(0, 2)


def _image(pixels: bytes, width: int, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(pixels), dtype=torch.uint8).to(device).view(-1, width, 3)


def _squares(grid: Tensor, side: int) -> Tensor:
    """[rows, columns, depth] to [squares, side, side, depth], row by row. A remainder is cut."""
    rows, columns = len(grid) // side, grid.shape[1] // side
    whole = grid[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    return whole.transpose(1, 2).contiguous().flatten(0, 1)


def _slices(total: int, most: int) -> list[slice]:
    return [slice(start, start + most) for start in range(0, total, most)]
