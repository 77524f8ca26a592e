"""Rotary position embedding: the angles by which each position turns a head, under each scaling."""

import math

import torch
from torch import Tensor

from tercet.model.specs.rope import RopeSpec


class Rotary:
    def __init__(self, rope: RopeSpec) -> None:
        self.dim = rope.dim + rope.dim % 2
        frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
        if rope.frequency_divisors:
            frequencies /= torch.tensor(rope.frequency_divisors)
        if rope.rope_type == "proportional":
            frequencies[int(rope.partial_rotary_factor * rope.dim // 2) :] = 0
        slowed = _share_slowed(rope, frequencies)
        self._frequencies = frequencies / rope.factor * slowed + frequencies * (1 - slowed)
        self._magnitude = _yarn_magnitude(rope) if rope.rope_type == "yarn" else 1.0
        # The frequencies go to M-RoPE's axes in turn. Time takes the turns of an axis that is full.
        self._axes = torch.zeros(len(frequencies), dtype=torch.long)
        for axis, count in enumerate(rope.mrope_section[1:3], start=1):
            self._axes[axis : 3 * count : 3] = axis

    def __call__(self, positions: Tensor) -> Tensor:
        """[tokens], or [3, tokens] for M-RoPE, to [tokens, dim]: the cosines, then the sines."""
        self._frequencies = self._frequencies.to(positions.device)  # which moves them only once
        if positions.dim() == 1:
            angles = positions[:, None] * self._frequencies
        else:
            self._axes = self._axes.to(positions.device)
            angles = positions.T.index_select(1, self._axes) * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._magnitude


def rotate_halves(heads: Tensor, rotation: Tensor) -> None:
    """Rotate [tokens, heads, dim] in place, pairing each value with the one half a head later."""
    cos, sin = rotation[:, None].chunk(2, dim=2)
    low, high = heads.chunk(2, dim=2)
    low_sin = low * sin
    low.mul_(cos).addcmul_(high, sin, value=-1)
    high.mul_(cos).add_(low_sin)


def deinterleave(heads: Tensor) -> Tensor:
    """Turns neighbouring pairs into halves. Reordering queries and keys alike changes no score."""
    return torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1)


def rotate_pairs(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate the last pairs of neighbouring values in place. `rotation` is complex."""
    x.view(torch.complex64)[..., -rotation.shape[-1] :].mul_(rotation)
    return x


def _share_slowed(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """Every scaling blends each frequency with itself divided by `factor`: this is the blend."""
    match rope.rope_type:
        case "linear" | "proportional":
            return torch.ones_like(frequencies)
        case "llama3":
            turns = rope.original_max_position_embeddings * frequencies / math.tau
            return 1 - _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
        case "yarn":
            pairs = len(frequencies)
            first = _pair_that_turns(rope.beta_fast, rope, pairs)
            last = _pair_that_turns(rope.beta_slow, rope, pairs)
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            return _ramp(torch.arange(pairs), max(first, 0), min(last, 2 * pairs - 1))
        case _:
            return torch.zeros_like(frequencies)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 0.001)).clamp(0, 1)


def _pair_that_turns(turns: float, rope: RopeSpec, pairs: int) -> float:
    """The index of the frequency that turns this often over the original context."""
    wavelength = rope.original_max_position_embeddings / turns
    return pairs * math.log(wavelength / math.tau, rope.rope_theta)


def _yarn_magnitude(rope: RopeSpec) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
