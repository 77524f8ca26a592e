// What vector.h asks of an instruction set, for Arm NEON with dot products.
#pragma once

#ifdef TERCET_EMULATE  // in portable code, for testing on another CPU
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>
#else
#include <arm_neon.h>
#endif

constexpr int BYTE_OFFSET = 0;
constexpr bool BYTE_SUMS_ARE_WIDE = true;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Ints look_up(Ints table, Ints nibbles) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(nibbles))); }

INLINE Ints dot_shorts(Ints sum, Ints pairs, Ints pair) {
  const int16x4_t factors = vget_low_s16(int16x8_t(pair));
  const int32x4_t low = vmlal_lane_s16(int32x4_t(sum), vmovn_s32(int32x4_t(pairs)), factors, 0);
  return Ints(vmlal_lane_s16(low, vshrn_n_s32(int32x4_t(pairs), 16), factors, 1));
}
INLINE Ints dot_bytes(Ints sum, Ints offset_bytes, Ints signed_bytes) {
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(offset_bytes), int8x16_t(signed_bytes)));
}
INLINE Ints widen(Ints sum) { return sum; }

INLINE Ints dot_bytes_at(Ints sum, Ints offset_bytes, const int8_t* signed_bytes) {
  int32_t word;
  std::memcpy(&word, signed_bytes, sizeof word);
  return dot_bytes(sum, offset_bytes, word - Ints{});
}

template <int Count>
INLINE void load_transposed(const uint8_t* const* rows, int64_t offset, Bits* words) {
  UNROLL for (int first = 0; first < Count; first += 4, offset += 16) {
    uint32x4_t loaded[4];
    UNROLL for (int i = 0; i < 4; i++) loaded[i] = vreinterpretq_u32_u8(vld1q_u8(rows[i] + offset));
    const uint32x4_t low[2] = {vzip1q_u32(loaded[0], loaded[2]), vzip1q_u32(loaded[1], loaded[3])};
    const uint32x4_t high[2] = {vzip2q_u32(loaded[0], loaded[2]), vzip2q_u32(loaded[1], loaded[3])};
    words[first] = Bits(vzip1q_u32(low[0], low[1]));
    words[first + 1] = Bits(vzip2q_u32(low[0], low[1]));
    words[first + 2] = Bits(vzip1q_u32(high[0], high[1]));
    words[first + 3] = Bits(vzip2q_u32(high[0], high[1]));
  }
}

INLINE Ints load_bytes_as_shorts(const int8_t* bytes) { return Ints(vmovl_s8(vld1_s8(bytes))); }

INLINE Bits gather(const uint32_t* table, Bits indices) {
  return Bits{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

INLINE void relax() {
#ifndef TERCET_EMULATE
  asm volatile("yield");
#endif
}

struct [[maybe_unused]] FlushSubnormals {};  // Subnormals cost nothing extra on Arm.
