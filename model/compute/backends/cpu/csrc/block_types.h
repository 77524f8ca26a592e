// A decoder for each of GGUF's types of quantized block. The gguf package specifies them.
//
// A decoder reads one block of each of a vector's rows, a row to a lane. For each span of 32 inputs,
// in order, it calls
//
//   emit(word, parts...)
//
// where word(0) to word(7) are the span's unsigned codes, four to a lane, and there is an `Affine`
// for each of its one or two parts, such that
//
//   weight = scale * code - minimum
//
// A span can thus be multiplied as soon as it is decoded, while its codes are in registers.
//
// A type has:
//   INPUTS, BYTES  the size of a block
//   PART           how many inputs share a scale: 16 or 32
//   LARGEST        its largest code, which decides how many products fit a 16-bit sum
//   decode         must read nothing outside the block, whatever the block holds
#pragma once

#include "abi.h"
#include "fp8_fp4.h"

constexpr int SPAN = 32;  // inputs that share an activation scale; every block has a multiple of this

// Consecutive 32-bit words of each row.
template <int Count>
struct Words {
  Bits words[Count];

  INLINE Bits operator[](int index) const { return words[index]; }
  INLINE Bits byte(int index) const { return words[index / 4] >> 8 * (index % 4) & 0xff; }
  INLINE Bits half(int index) const { return words[index / 2] >> 16 * (index % 2) & 0xffff; }
};

using Quad = Words<4>;

// The same block of each of a vector's rows.
struct Blocks {
  const uint8_t* const* rows;
  int64_t start;
  const BlockMatrix& matrix;

  template <int Count = 4>
  INLINE Words<Count> at(int offset) const {
    Words<Count> read;
    load_transposed<Count>(rows, start + offset, read.words);
    return read;
  }

  // A word of each lane's entry in the type's codebook, whose entries have `Size` words.
  template <int Size>
  INLINE Bits look_up(Bits entries, int word = 0) const {
    return gather(matrix.codebook + word, entries * Size);
  }
};

struct Affine {
  Floats scale, minimum;
};

// For weights that are scale * (code - zero). `zero` is a power of two, so its product is exact.
INLINE Affine with_zero(Floats scale, int zero) { return {scale, scale * float(zero)}; }

template <int Inputs, int Bytes, int Part, int Largest>
struct BlockType {
  static constexpr int INPUTS = Inputs, BYTES = Bytes, PART = Part, LARGEST = Largest;
};

#define DECODER template <class Emit> static INLINE void decode(const Blocks& block, Emit& emit)

constexpr uint32_t EACH_BYTE = 0x01010101;

// A field of `count` bits from each byte, moved up by `to` bits.
INLINE Bits fields(Bits word, int first, int count, int to = 0) {
  return (first > to ? word >> (first - to) : word << (to - first)) & (((1 << count) - 1) << to) * EACH_BYTE;
}

// The lowest four bits of each lane, one in each of its bytes.
INLINE Bits spread(Bits bits) { return (bits & 15) * 0x00204081 & EACH_BYTE; }

INLINE Floats to_floats(Bits v) { return to_floats(Ints(v)); }
INLINE Floats low_float16(Bits word) { return float16_in_high_half(word << 16); }
INLINE Floats high_float16(Bits word) { return float16_in_high_half(word & 0xffff0000); }

// One word of a span of four-bit codes, of which the first sixteen are in the low nibbles.
INLINE Bits nibbles(const Quad& quad, int word) { return fields(quad[word % 4], word / 4 * 4, 4); }

// Types with a block for every 32 inputs

struct Q4_0 : BlockType<32, 18, 32, 15> {
  DECODER {
    const Quad codes = block.at(2);
    emit([&](int i) { return nibbles(codes, i); }, with_zero(low_float16(block.at(0)[0]), 8));
  }
};

struct Q4_1 : BlockType<32, 20, 32, 15> {
  DECODER {
    const Bits head = block.at(0)[0];
    const Quad codes = block.at(4);
    emit([&](int i) { return nibbles(codes, i); }, Affine{low_float16(head), -high_float16(head)});
  }
};

struct Q5_0 : BlockType<32, 22, 32, 31> {
  DECODER {
    const Quad head = block.at(0), codes = block.at(6);
    const Bits fifth_bits = head[0] >> 16 | head[1] << 16;
    emit([&](int i) { return nibbles(codes, i) | spread(fifth_bits >> 4 * i) << 4; },
         with_zero(low_float16(head[0]), 16));
  }
};

struct Q5_1 : BlockType<32, 24, 32, 31> {
  DECODER {
    const Quad head = block.at(0), codes = block.at(8);
    emit([&](int i) { return nibbles(codes, i) | spread(head[1] >> 4 * i) << 4; },
         Affine{low_float16(head[0]), -high_float16(head[0])});
  }
};

// Codes that fill a byte are signed where the instruction set multiplies signed bytes.
struct Q8_0 : BlockType<32, 34, 32, 255> {
  DECODER {
    const Words<8> codes = block.at<8>(2);
    emit([&](int i) { return codes[i] ^ BYTE_OFFSET * EACH_BYTE; },
         with_zero(low_float16(block.at(0)[0]), BYTE_OFFSET));
  }
};

// K-quants: a block of 256 inputs has one float, and a small integer scale for each part

// Calls body(span, packed, field) for the eight spans of a block whose codes start at `offset`. Each 32 bytes
// there hold `Fields` spans, one in each field of their bytes.
template <int Fields, class Body>
INLINE void each_packed_span(const Blocks& block, int offset, const Body& body) {
  UNROLL for (int q = 0; q < 8 / Fields; q++) {
    const Words<8> packed = block.at<8>(offset + 32 * q);
    UNROLL for (int field = 0; field < Fields; field++) body(q * Fields + field, packed, field);
  }
}

// The head of Q4_K and Q5_K: two floats, then eight scales and eight minimums of six bits each.
struct SixBitScales {
  Floats scale, minimum;
  Quad parts;

  INLINE explicit SixBitScales(const Quad& head)
      : scale(low_float16(head[0])),
        minimum(high_float16(head[0])),
        parts{fields(head[1], 0, 6), fields(head[3], 0, 4) | fields(head[1], 6, 2, 4),
              fields(head[2], 0, 6), fields(head[3], 4, 4) | fields(head[2], 6, 2, 4)} {}

  INLINE Affine operator[](int p) const {
    return {scale * to_floats(parts.byte(p)), minimum * to_floats(parts.byte(8 + p))};
  }
};

struct Q2_K : BlockType<256, 84, 16, 3> {
  DECODER {
    const Bits tail = block.at(BYTES - 16)[3];
    const Floats scale = low_float16(tail), minimum = high_float16(tail);
    const Quad parts = block.at(0);
    const auto part = [&](int p) {
      return Affine{scale * to_floats(parts.byte(p) & 15), minimum * to_floats(parts.byte(p) >> 4)};
    };
    each_packed_span<4>(block, 16, [&](int s, const Words<8>& packed, int field) INLINED {
      emit([&](int i) { return fields(packed[i], 2 * field, 2); }, part(2 * s), part(2 * s + 1));
    });
  }
};

struct Q3_K : BlockType<256, 110, 16, 7> {
  DECODER {
    const Floats scale = high_float16(block.at(BYTES - 16)[3]);
    const Quad scales = block.at(92);  // The parts' six-bit scales are its last three words.
    Quad parts;
    UNROLL for (int i = 0; i < 4; i++)
      parts.words[i] = fields(scales[1 + i % 2], i / 2 * 4, 4) | fields(scales[3], 2 * i, 2, 4);
    const auto part = [&](int p) { return with_zero(scale * to_floats(parts.byte(p) - 32), 4); };
    const Words<8> third_bits = block.at<8>(0);
    each_packed_span<4>(block, 32, [&](int s, const Words<8>& packed, int field) INLINED {
      emit([&](int i) { return fields(packed[i], 2 * field, 2) | fields(third_bits[i], s, 1, 2); }, part(2 * s),
           part(2 * s + 1));
    });
  }
};

struct Q4_K : BlockType<256, 144, 32, 15> {
  DECODER {
    const SixBitScales parts(block.at(0));
    each_packed_span<2>(block, 16, [&](int s, const Words<8>& packed, int field) INLINED {
      emit([&](int i) { return fields(packed[i], 4 * field, 4); }, parts[s]);
    });
  }
};

struct Q5_K : BlockType<256, 176, 32, 31> {
  DECODER {
    const SixBitScales parts(block.at(0));
    const Words<8> fifth_bits = block.at<8>(16);
    each_packed_span<2>(block, 48, [&](int s, const Words<8>& packed, int field) INLINED {
      emit([&](int i) { return fields(packed[i], 4 * field, 4) | fields(fifth_bits[i], s, 1, 4); }, parts[s]);
    });
  }
};

struct Q6_K : BlockType<256, 210, 16, 63> {
  DECODER {
    const Floats scale = high_float16(block.at(BYTES - 16)[3]);
    const Quad parts = block.at(192);
    const auto part = [&](int p) {
      return with_zero(scale * to_floats(Ints(parts[p / 4] << (24 - p % 4 * 8)) >> 24), 32);
    };
    UNROLL for (int half = 0; half < 2; half++) {
      const Words<16> low_bits = block.at<16>(64 * half);
      const Words<8> high_bits = block.at<8>(128 + 32 * half);
      UNROLL for (int field = 0; field < 4; field++) {
        const int s = 4 * half + field;
        const auto word = [&](int i) {
          return fields(low_bits[field % 2 * 8 + i], field / 2 * 4, 4) | fields(high_bits[i], 2 * field, 2, 4);
        };
        emit(word, part(2 * s), part(2 * s + 1));
      }
    }
  }
};

// Types whose four-bit codes stand for levels that are unevenly spaced

inline constexpr int IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int FP4_ZERO = 16;

INLINE Bits iq4_codes(Bits nibbles) { return Bits(Nibbles<IQ4_LEVELS>::levels<BYTE_OFFSET>(nibbles)); }
INLINE Bits fp4_codes(Bits nibbles) { return Bits(Nibbles<FP4_DOUBLED>::levels<FP4_ZERO>(nibbles)); }

struct IQ4_NL : BlockType<32, 18, 32, 255> {
  DECODER {
    const Quad codes = block.at(2);
    emit([&](int i) { return iq4_codes(nibbles(codes, i)); }, with_zero(low_float16(block.at(0)[0]), BYTE_OFFSET));
  }
};

struct IQ4_XS : BlockType<256, 136, 32, 255> {
  DECODER {
    const Quad head = block.at(0);
    const Floats scale = low_float16(head[0]);
    for (int s = 0; s < 8; s++) {
      const Bits part = (head[1] >> 4 * s & 15) | (head[0] >> (16 + 2 * s) & 3) << 4;
      const Quad codes = block.at(8 + 16 * s);
      emit([&](int i) { return iq4_codes(nibbles(codes, i)); }, with_zero(scale * to_floats(part - 32), BYTE_OFFSET));
    }
  }
};

struct MXFP4 : BlockType<32, 17, 32, 31> {
  DECODER {
    const Quad codes = block.at(1);
    emit([&](int i) { return fp4_codes(nibbles(codes, i)); },
         with_zero(Floats(block.at(0).byte(0) << 23) * 0.5f, FP4_ZERO));
  }
};

struct NVFP4 : BlockType<64, 36, 16, 31> {
  DECODER {
    const Quad head = block.at(0);
    const auto part = [&](int p) {
      const Bits e4m3 = head.byte(p) & Bits(head.byte(p) != 0x7f);  // The code for NaN counts as 0.
      return with_zero(e4m3_magnitude(e4m3 << 24) * (0.5f * block.matrix.global_scale), FP4_ZERO);
    };
    UNROLL for (int s = 0; s < 2; s++) {
      const Quad codes = block.at(4 + 16 * s);  // Each part has its first eight codes in the low nibbles.
      emit([&](int i) { return fp4_codes(fields(codes[i / 4 * 2 + i % 2], i % 4 / 2 * 4, 4)); }, part(2 * s),
           part(2 * s + 1));
    }
  }
};

// Types whose codes index a codebook, each entry of which has four or eight weights

constexpr int CODEBOOK_ZERO = 64;

// Codes for four magnitudes, which are negative where the lowest four bits of `signs` are set.
INLINE Bits with_signs(Bits magnitudes, Bits signs) {
  const Bits ones = spread(signs), negative = (ones << 8) - ones;
  return CODEBOOK_ZERO * EACH_BYTE + (magnitudes & ~negative) - (magnitudes & negative);
}

// Eight signs from seven: the last makes the number of negative weights even.
INLINE Bits with_parity(Bits signs) {
  Bits parity = signs &= 127;
  UNROLL for (int distance = 4; distance; distance /= 2) parity ^= parity >> distance;
  return signs | parity << 7;
}

// One of the two words of an entry of eight weights.
INLINE Bits iq2_codes(const Blocks& block, Bits entries, Bits signs, int word) {
  return with_signs(block.look_up<2>(entries, word), signs >> 4 * word);
}

INLINE Affine odd_multiple(Floats scale, Bits index, int zero = CODEBOOK_ZERO) {
  return with_zero(scale * to_floats(2 * index + 1), zero);
}

struct IQ2_XXS : BlockType<256, 66, 32, 127> {
  DECODER {
    const Floats scale = low_float16(block.at(0)[0]) * 0.125f;
    const Words<16> spans = block.at<16>(2);
    for (int s = 0; s < 8; s++) {
      const Bits entries = spans[2 * s], signs = spans[2 * s + 1];
      emit([&](int i) { return iq2_codes(block, entries >> i / 2 * 8 & 255, with_parity(signs >> i / 2 * 7), i % 2); },
           odd_multiple(scale, signs >> 28));
    }
  }
};

// IQ2_XS and IQ2_S end with a four-bit scale for each of their 16 parts.
struct Iq2Scales {
  Floats scale;
  Quad tail;

  INLINE Iq2Scales(const Blocks& block, int bytes)
      : scale(low_float16(block.at(0)[0]) * 0.125f), tail(block.at(bytes - 16)) {}

  INLINE Affine operator[](int p) const { return odd_multiple(scale, tail[2 + p / 8] >> p % 8 * 4 & 15); }
};

struct IQ2_XS : BlockType<256, 74, 16, 127> {
  DECODER {
    const Iq2Scales parts(block, BYTES);
    const Words<16> spans = block.at<16>(2);
    for (int s = 0; s < 8; s++) {
      const auto word = [&](int i) {
        const Bits entry = spans[2 * s + i / 4] >> i / 2 % 2 * 16 & 0xffff;
        return iq2_codes(block, entry & 511, with_parity(entry >> 9), i % 2);
      };
      emit(word, parts[2 * s], parts[2 * s + 1]);
    }
  }
};

struct IQ2_S : BlockType<256, 82, 16, 127> {
  DECODER {
    const Iq2Scales parts(block, BYTES);  // Its tail starts with the two high bits of each entry.
    const Words<8> low_bits = block.at<8>(2), signs = block.at<8>(34);
    for (int s = 0; s < 8; s++) {
      const Bits high_bits = parts.tail.byte(s);
      const auto word = [&](int i) {
        const int entry = i / 2;
        return iq2_codes(block, (low_bits[s] >> 8 * entry & 255) | (high_bits >> 2 * entry & 3) << 8,
                         signs[s] >> 8 * entry, i % 2);
      };
      emit(word, parts[2 * s], parts[2 * s + 1]);
    }
  }
};

struct IQ3_XXS : BlockType<256, 98, 32, 127> {
  DECODER {
    const Floats scale = low_float16(block.at(0)[0]) * 0.25f;
    const Words<16> entries = block.at<16>(2);
    const Words<8> tails = block.at<8>(66);  // for each span, its signs and its scale
    for (int s = 0; s < 8; s++) {
      const auto word = [&](int i) {
        return with_signs(block.look_up<1>(entries[2 * s + i / 4] >> i % 4 * 8 & 255),
                          with_parity(tails[s] >> i / 2 * 7) >> i % 2 * 4);
      };
      emit(word, odd_multiple(scale, tails[s] >> 28));
    }
  }
};

struct IQ3_S : BlockType<256, 110, 32, 127> {
  DECODER {
    const Floats scale = low_float16(block.at(0)[0]);
    const Bits parts = block.at(BYTES - 16)[3];
    const Words<16> low_bits = block.at<16>(2);
    const Quad ninth_bits = block.at(66);
    const Words<8> signs = block.at<8>(74);
    for (int s = 0; s < 8; s++) {
      const auto word = [&](int i) {
        const Bits entries = (low_bits[2 * s + i / 4] >> i % 4 * 8 & 255) | (ninth_bits.byte(s) >> i & 1) << 8;
        return with_signs(block.look_up<1>(entries), signs[s] >> 4 * i);
      };
      emit(word, odd_multiple(scale, parts >> 4 * s & 15));
    }
  }
};

// An IQ1 weight is -1, 0 or 1, plus an eighth or, where `is_lowered` is 1, less an eighth. Codes count eighths.
constexpr int IQ1_ZERO = 16;

// One of the two words of an entry. The codebook has 1 added to each weight.
INLINE Bits iq1_codes(const Blocks& block, Bits entries, Bits is_lowered, int word) {
  const Bits lowest = (IQ1_ZERO - 8 + 1) * EACH_BYTE - (-is_lowered & 2 * EACH_BYTE);
  return lowest + block.look_up<2>(entries, word) * 8;
}

struct IQ1_S : BlockType<256, 50, 32, 31> {
  DECODER {
    const Floats scale = low_float16(block.at(0)[0]) * 0.125f;
    const Words<8> low_bits = block.at<8>(2);
    const Quad parts = block.at(34);
    for (int s = 0; s < 8; s++) {
      const Bits part = parts.half(s);
      const auto word = [&](int i) {
        const int entry = i / 2;
        return iq1_codes(block, (low_bits[s] >> 8 * entry & 255) | (part >> 3 * entry & 7) << 8, part >> 15, i % 2);
      };
      emit(word, odd_multiple(scale, part >> 12 & 7, IQ1_ZERO));
    }
  }
};

struct IQ1_M : BlockType<256, 56, 16, 31> {
  DECODER {
    // The block ends with four halves, each of which has four parts' scales and a nibble of the block's own.
    const Quad tail = block.at(BYTES - 16), high_bits = block.at(32);
    Bits float16{};
    UNROLL for (int i = 0; i < 4; i++) float16 |= tail.half(4 + i) >> 12 << 4 * i;
    const Floats scale = low_float16(float16) * 0.125f;
    const auto part = [&](int p) { return odd_multiple(scale, tail.half(4 + p / 4) >> p % 4 * 3 & 7, IQ1_ZERO); };
    const Words<8> low_bits = block.at<8>(0);
    for (int s = 0; s < 8; s++) {
      const auto word = [&](int i) {
        const Bits high = high_bits.half(s) >> i / 2 * 4;
        return iq1_codes(block, (low_bits[s] >> i / 2 * 8 & 255) | (high & 7) << 8, high >> 3 & 1, i % 2);
      };
      emit(word, part(2 * s), part(2 * s + 1));
    }
  }
};
