"""Triton functions that widen a tile of quantized weights to float32, inside another kernel.

`BlockScaledRows.dequantize` and `BlockRows.dequantize` are their references. A tile of blocks is
[rows, runs, 16], where a run is 16 consecutive inputs. In nearly every type of block, a run has one
scale, and its codes are one field of 16 consecutive bytes. Offsets count within a block's codes or
within its scales, as `weights.py` parts them.
"""

import struct

import triton
import triton.language as tl

from tercet.model.compute.backends.quantization.to_blocks import IQ4_LEVELS

_IQ4_0, _IQ4_4, _IQ4_8, _IQ4_12 = map(
    tl.constexpr, struct.unpack("<4i", struct.pack("16b", *IQ4_LEVELS))
)


@triton.jit
def dequantize_scaled(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    base: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    FORMAT: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """FP8 or FP4, in which each `SCALE_RUN` inputs have one scale."""
    starts = (base + tl.arange(0, BLOCK_K // SCALE_RUN) * SCALE_RUN)[None, :]
    scale_offsets = rows[:, None] * ((inputs + group - 1) // group) + starts // group
    scale = tl.load(scales + scale_offsets, starts < inputs, 0)
    if FORMAT == "fp8":
        offsets = (base + tl.arange(0, BLOCK_K))[None, :]
        values = _e4m3(tl.load(codes + rows[:, None] * inputs + offsets, offsets < inputs, 0))
        factor = scale * 256.0
    else:
        width = inputs // 32 * 16  # inputs // 2, written so that the compiler sees the alignment
        offsets = (tl.multiple_of(base // 2, BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2))[None, :]
        pairs = tl.load(codes + rows[:, None] * width + offsets, offsets < width, 0)
        values = _e2m1(tl.interleave(pairs & 0xF, pairs >> 4))
        factor = _power_of_two(scale) * 16384.0
    runs = tl.reshape(values, (rows.shape[0], BLOCK_K // SCALE_RUN, SCALE_RUN)) * factor[:, :, None]
    return tl.reshape(runs, (rows.shape[0], BLOCK_K))


@triton.jit
def dequantize_blocks(
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    rows: tl.tensor,
    base: tl.tensor,
    inputs: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Past a row's end the tile repeats its last block, so that no load needs a mask."""
    starts = (base + tl.arange(0, BLOCK_K // 16) * 16)[None, :, None]
    count = (inputs + INPUTS - 1) // INPUTS
    blocks = rows[:, None, None] * count + tl.minimum(starts // INPUTS, count - 1)
    codes, scales = codes + blocks * CODE_BYTES, scales + blocks * SCALE_BYTES
    run, lane = starts % INPUTS // 16, tl.arange(0, 16)[None, None, :]
    if codebook is not None:
        values = _codebook_block(codes, scales, codebook, run, lane, FORMAT)
    elif INPUTS == 256:
        values = _large_block(codes, scales, run, lane, FORMAT)
    else:
        values = _small_block(codes, scales, run, lane, FORMAT, CODE_BYTES * 8 // INPUTS)
    return tl.reshape(values, (rows.shape[0], BLOCK_K))


@triton.jit
def _small_block(
    codes: tl.tensor,
    scales: tl.tensor,
    run: tl.tensor,
    lane: tl.tensor,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    if FORMAT == "NVFP4":
        code = _field(codes + run * 8 + lane % 8, lane // 8 * 4, 4)
    elif BITS == 4:
        code = _field(codes + run // 2 * 16 + lane, run % 2 * 4, 4)
    else:
        code = _byte(codes + run * 16 + lane)

    if FORMAT == "Q4_0":
        values = _float16(scales) * (code - 8)
    elif FORMAT == "Q4_1":
        values = _float16(scales) * code + _float16(scales + 2)
    elif FORMAT == "Q5_0":
        values = _float16(scales) * (code + (_half(scales + 2 + 2 * run) >> lane & 1) * 16 - 16)
    elif FORMAT == "Q5_1":
        code += (_half(scales + 4 + 2 * run) >> lane & 1) * 16
        values = _float16(scales) * code + _float16(scales + 2)
    elif FORMAT == "Q8_0":
        values = _float16(scales) * code.to(tl.int8)
    elif FORMAT == "IQ4_NL":
        values = _float16(scales) * _iq4_level(code)
    elif FORMAT == "MXFP4":
        values = _power_of_two(_byte(scales)) * (_e2m1(code) * 16384.0)
    elif FORMAT == "NVFP4":
        scale = _byte(scales + run)  # Its sign is ignored, and its code for NaN counts as 0.
        values = _e4m3(tl.where(scale == 0x7F, 0, scale & 0x7F)) * (256.0 * 16384.0) * _e2m1(code)
    elif FORMAT == "INT4_32_F16":
        values = _float16(scales) * (code - _byte(scales + 2))
    elif FORMAT == "INT4_32_BF16":
        values = (_half(scales) << 16).to(tl.float32, bitcast=True) * (code - _byte(scales + 2))
    else:  # the other `INTEGER_BLOCKS`
        values = _word(scales).to(tl.float32, bitcast=True) * (code - _byte(scales + 4))
    return values


@triton.jit
def _large_block(
    codes: tl.tensor, scales: tl.tensor, run: tl.tensor, lane: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The K-quants and IQ4_XS. Most have a small integer scale for each part of 32 inputs."""
    part, in_part = run // 2, run % 2 * 16 + lane
    two_bits, two_bit_shift = run // 8 * 32 + in_part, part % 4 * 2
    if FORMAT == "Q2_K":
        pair, code = _byte(scales + run), _field(codes + two_bits, two_bit_shift, 2)
        values = _float16(scales + 16) * (pair & 15) * code - _float16(scales + 18) * (pair >> 4)
    elif FORMAT == "Q3_K":
        scale = _field(scales + run % 8, run // 8 * 4, 4)
        scale += _field(scales + 8 + run % 4, run // 4 * 2, 2) * 16
        code = (
            _field(codes + 32 + two_bits, two_bit_shift, 2) + _field(codes + in_part, part, 1) * 4
        )
        values = _float16(scales + 12) * (scale - 32) * (code - 4)
    elif FORMAT == "Q6_K":
        code = _field(codes + run // 8 * 64 + run % 4 * 16 + lane, run // 4 % 2 * 4, 4)
        code += _field(codes + 128 + two_bits, two_bit_shift, 2) * 16
        values = _float16(scales + 16) * _byte(scales + run).to(tl.int8) * (code - 32)
    elif FORMAT == "IQ4_XS":
        scale = _field(scales + 4 + part // 2, part % 2 * 4, 4)
        scale += (_half(scales + 2) >> 2 * part & 3) * 16
        code = _field(codes + part * 16 + lane, run % 2 * 4, 4)
        values = _float16(scales) * (scale - 32) * _iq4_level(code)
    else:
        # The last four parts' six-bit scales and minimums borrow the first four's top bits.
        six_bits = scales + 4 + part % 4
        scale, minimum, last = _byte(six_bits), _byte(six_bits + 4), _byte(six_bits + 8)
        scale = tl.where(part < 4, scale & 63, (last & 15) + (scale >> 6) * 16)
        minimum = tl.where(part < 4, minimum & 63, (last >> 4) + (minimum >> 6) * 16)
        nibbles = codes + part // 2 * 32 + in_part
        if FORMAT == "Q4_K":
            code = _field(nibbles, part % 2 * 4, 4)
        else:
            code = _field(nibbles + 32, part % 2 * 4, 4) + _field(codes + in_part, part, 1) * 16
        values = _float16(scales) * scale * code - _float16(scales + 2) * minimum
    return values


@triton.jit
def _codebook_block(
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    run: tl.tensor,
    lane: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """IQ1, IQ2 and IQ3, in which four or eight weights share an entry of the codebook."""
    part, eight, four = run // 2, run * 2 + lane // 8, run * 4 + lane // 4
    if FORMAT == "IQ1_S":
        high = _half(codes + 32 + 2 * part)
        entry = _byte(codes + eight) + (high >> eight % 4 * 3 & 7) * 256
        level = _byte(codebook + entry * 8 + lane % 8) - 0.875 - (high >> 15) * 0.25
        values = _float16(scales) * (2 * (high >> 12 & 7) + 1) * level
    elif FORMAT == "IQ1_M":
        high = _field(codes + 32 + run, lane // 8 * 4, 4)
        entry = _byte(codes + eight) + (high & 7) * 256
        level = _byte(codebook + entry * 8 + lane % 8) - 0.875 - (high >> 3) * 0.25
        bits = _field(scales + 1, 4, 4)  # The block's float16 is the top nibbles of four halves.
        for index in tl.static_range(1, 4):
            bits += _field(scales + 1 + 2 * index, 4, 4) << 4 * index
        scale = _half(scales + run // 4 * 2) >> run % 4 * 3 & 7
        values = _from_float16_bits(bits) * (2 * scale + 1) * level
    else:
        if FORMAT == "IQ2_XXS":
            tail = _word(codes + 8 * part + 4)
            offset = _byte(codes + 8 * part + eight % 4) * 8 + lane % 8
            signs, scale, unit = _with_parity(tail >> eight % 4 * 7), tail >> 28 & 15, 0.125
        elif FORMAT == "IQ2_XS":
            both = _half(codes + 2 * eight)
            offset, signs = (both & 511) * 8 + lane % 8, _with_parity(both >> 9)
            scale, unit = _field(scales + 2 + part, run % 2 * 4, 4), 0.125
        elif FORMAT == "IQ2_S":
            entry = _byte(codes + eight) + _field(scales + 2 + part, eight % 4 * 2, 2) * 256
            offset, signs = entry * 8 + lane % 8, _byte(codes + 32 + eight)
            scale, unit = _field(scales + 10 + part, run % 2 * 4, 4), 0.125
        elif FORMAT == "IQ3_XXS":
            tail, offset = _word(codes + 64 + 4 * part), _byte(codes + four) * 4 + lane % 4
            signs, scale, unit = _with_parity(tail >> eight % 4 * 7), tail >> 28 & 15, 0.25
        else:
            entry = _byte(codes + four) + _field(scales + 2 + part, four % 8, 1) * 256
            offset, signs = entry * 4 + lane % 4, _byte(scales + 10 + eight)
            scale, unit = _field(scales + 42 + part // 2, part % 2 * 4, 4), 1.0
        level = _byte(codebook + offset) * (1 - 2 * (signs >> lane % 8 & 1))
        values = _float16(scales) * ((2 * scale + 1) * unit) * level
    return values


@triton.jit
def _with_parity(signs: tl.tensor) -> tl.tensor:
    """Eight signs from the lowest seven bits: the last makes the count of negative ones even."""
    signs &= 127
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | ((parity ^ parity >> 1) & 1) << 7


@triton.jit
def _iq4_level(code: tl.tensor) -> tl.tensor:
    """The sixteen levels are the bytes of four constants, so a look-up reads no memory."""
    is_odd_word = (code & 4) != 0
    low, high = tl.where(is_odd_word, _IQ4_4, _IQ4_0), tl.where(is_odd_word, _IQ4_12, _IQ4_8)
    return (tl.where(code < 8, low, high) >> (code & 3) * 8).to(tl.int8)


@triton.jit
def _e4m3(code: tl.tensor) -> tl.tensor:
    """The value over 256. This needs no FP8 hardware, which older GPUs lack.

    The code's exponent is moved to the low end of a float16's, which holds even for subnormals.
    """
    code = code.to(tl.uint16)
    return _from_float16_bits((code & 0x80) << 8 | (code & 0x7F) << 7)


@triton.jit
def _e2m1(code: tl.tensor) -> tl.tensor:
    """The value over 16,384, as in `_e4m3`."""
    code = code.to(tl.uint16)
    return _from_float16_bits((code & 0x8) << 12 | (code & 0x7) << 9)


@triton.jit
def _power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (biased_exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _from_float16_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _float16(pointers: tl.tensor) -> tl.tensor:
    return _from_float16_bits(_half(pointers))


@triton.jit
def _word(pointers: tl.tensor) -> tl.tensor:
    return _half(pointers) | _half(pointers + 2) << 16


@triton.jit
def _half(pointers: tl.tensor) -> tl.tensor:
    """It is read by bytes, since a block's scales may start at an odd address."""
    return _byte(pointers) | _byte(pointers + 1) << 8


@triton.jit
def _field(pointers: tl.tensor, shift: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return _byte(pointers) >> shift & (1 << BITS) - 1


@triton.jit
def _byte(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.int32)
