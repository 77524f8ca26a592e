// Decoders for our own types of block, which hold AWQ, GPTQ and compressed-tensors' integers.
// quantization/integer_blocks.py specifies them, and block_types.h says what a decoder does.
#pragma once

#include "block_types.h"

enum class ScaleType { FLOAT16, BFLOAT16, FLOAT32 };

// A block is its codes, then one scale, then one byte for its zero point.
template <int CodeBits, int Inputs, ScaleType Scale = ScaleType::FLOAT32>
struct IntegerBlock
    : BlockType<Inputs, Inputs * CodeBits / 8 + (Scale == ScaleType::FLOAT32 ? 5 : 3), 32, (1 << CodeBits) - 1> {
  // Codes that fill a byte are made signed where the instruction set multiplies signed bytes.
  static constexpr int LOWERED_BY = CodeBits == 8 ? 128 - BYTE_OFFSET : 0;

  static INLINE Floats scale_in(const Quad& tail) {
    if constexpr (Scale == ScaleType::FLOAT16) return low_float16(tail[3] >> 8);
    else if constexpr (Scale == ScaleType::BFLOAT16) return Floats(tail[3] >> 8 << 16);
    else return Floats(tail[2] >> 24 | tail[3] << 8);
  }

  DECODER {
    const Quad tail = block.at(IntegerBlock::BYTES - 16);
    const Floats scale = scale_in(tail);
    const Affine part{scale, scale * to_floats(tail.byte(15) - LOWERED_BY)};
    for (int s = 0; s < Inputs / SPAN; s++) {
      const Words<CodeBits> codes = block.at<CodeBits>(4 * CodeBits * s);
      if constexpr (CodeBits == 4) emit([&](int i) { return nibbles(codes, i); }, part);
      else emit([&](int i) { return codes[i] ^ LOWERED_BY * EACH_BYTE; }, part);
    }
  }
};

using INT4_32_F16 = IntegerBlock<4, 32, ScaleType::FLOAT16>;
using INT4_32_BF16 = IntegerBlock<4, 32, ScaleType::BFLOAT16>;
using INT4_32 = IntegerBlock<4, 32>;
using INT4_64 = IntegerBlock<4, 64>;
using INT4_128 = IntegerBlock<4, 128>;
using INT8_32 = IntegerBlock<8, 32>;
using INT8_64 = IntegerBlock<8, 64>;
