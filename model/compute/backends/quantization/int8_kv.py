"""`--kv-dtype int8` on a GPU: each token's key or value in each head is int8 with one scale.

A layer's block is its codes, [tokens, keys or values, heads, dim], and then their float32 scales. A
few of a key's dimensions are far larger than the rest, so keys are Hadamard-transformed first.
Queries are too, which leaves their products as they were.
"""

import math

import torch
from torch import Tensor

from tercet.model.specs.spec import BLOCK_SIZE, Heads

MIN_SCALE = 1e-30


def hadamard_size(dim: int) -> int:
    """How many neighbouring dimensions are mixed."""
    return math.gcd(dim, 64)


def hadamard_transform(heads: Tensor) -> Tensor:
    size, matrix = hadamard_size(heads.shape[-1]), heads.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (torch.unflatten(heads, -1, (-1, size)) @ matrix).flatten(-2) / math.sqrt(size)


def quantize(kv: Tensor) -> tuple[Tensor, Tensor]:
    scales = (kv.abs().amax(-1, keepdim=True) / 127).clamp(min=MIN_SCALE)
    return (kv / scales + 0.5).floor().to(torch.int8), scales


def block_bytes(heads: Heads) -> int:
    return BLOCK_SIZE * 2 * heads.kv * (heads.dim + 4)


def codes_and_scales(layer: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """Views of uint8 [blocks, bytes], each [blocks, tokens, keys or values, heads, dim or 1]."""
    shape = (BLOCK_SIZE, 2, heads.kv, -1)
    codes, scales = layer[:, : block_bytes(heads)].tensor_split([-4 * math.prod(shape[:3])], dim=1)
    return (
        torch.unflatten(codes.view(torch.int8), 1, shape),
        torch.unflatten(scales.view(torch.float32), 1, shape),
    )
