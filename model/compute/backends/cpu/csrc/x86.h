// What vector.h asks of an instruction set, for AVX2 and AVX-512, each with or without VNNI.
#pragma once

#include <immintrin.h>

#if defined(TERCET_EMULATE) && TERCET_BITS == 512  // in portable code, for testing on a CPU that lacks it
#include <simde/x86/avx512.h>
#define INTRINSIC(name) simde_mm512_##name
using Register = simde__m512i;
#elif TERCET_BITS == 512
#define INTRINSIC(name) _mm512_##name
using Register = __m512i;
#else
#define INTRINSIC(name) _mm256_##name
using Register = __m256i;
#endif

constexpr int BYTE_OFFSET = 128;

INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Ints look_up(Ints table, Ints nibbles) {
  return Ints(INTRINSIC(shuffle_epi8)(Register(table), Register(nibbles)));
}

#ifdef TERCET_VNNI
constexpr bool BYTE_SUMS_ARE_WIDE = true;
INLINE Ints dot_shorts(Ints sum, Ints pairs, Ints pair) {
  return Ints(INTRINSIC(dpwssd_epi32)(Register(sum), Register(pairs), Register(pair)));
}
INLINE Ints dot_bytes(Ints sum, Ints offset_bytes, Ints signed_bytes) {
  return Ints(INTRINSIC(dpbusd_epi32)(Register(sum), Register(offset_bytes), Register(signed_bytes)));
}
INLINE Ints widen(Ints sum) { return sum; }
#else
constexpr bool BYTE_SUMS_ARE_WIDE = false;
INLINE Ints dot_shorts(Ints sum, Ints pairs, Ints pair) {
  // Unsigned, as what an unused KV slot holds may overflow.
  return in_register(Ints(Bits(sum) + Bits(INTRINSIC(madd_epi16)(Register(pairs), Register(pair)))));
}
INLINE Ints dot_bytes(Ints sum, Ints offset_bytes, Ints signed_bytes) {
  Register pairs = INTRINSIC(maddubs_epi16)(Register(offset_bytes), Register(signed_bytes));
  return in_register(Ints(INTRINSIC(add_epi16)(Register(sum), pairs)));
}
INLINE Ints widen(Ints sum) { return Ints(INTRINSIC(madd_epi16)(Register(sum), INTRINSIC(set1_epi16)(1))); }
#endif

INLINE Ints dot_bytes_at(Ints sum, Ints offset_bytes, const int8_t* signed_bytes) {
#if defined(TERCET_VNNI) && TERCET_BITS == 512 && !defined(TERCET_EMULATE)
  // The instruction can broadcast its operand from memory, but GCC spends another instruction on that.
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(offset_bytes), "m"(*(const int8_t(*)[4])signed_bytes));
  return sum;
#else
  int32_t word;
  std::memcpy(&word, signed_bytes, sizeof word);
  return dot_bytes(sum, offset_bytes, word - Ints{});
#endif
}

// Transposes the 4 by 4 words that four registers have in each of their 128 bits.
INLINE void transpose_in_lanes(Register* square) {
  const Register low[2] = {INTRINSIC(unpacklo_epi32)(square[0], square[1]),
                           INTRINSIC(unpacklo_epi32)(square[2], square[3])};
  const Register high[2] = {INTRINSIC(unpackhi_epi32)(square[0], square[1]),
                            INTRINSIC(unpackhi_epi32)(square[2], square[3])};
  square[0] = INTRINSIC(unpacklo_epi64)(low[0], low[1]);
  square[1] = INTRINSIC(unpackhi_epi64)(low[0], low[1]);
  square[2] = INTRINSIC(unpacklo_epi64)(high[0], high[1]);
  square[3] = INTRINSIC(unpackhi_epi64)(high[0], high[1]);
}

template <int Count>
INLINE void load_transposed(const uint8_t* const* rows, int64_t offset, Bits* words) {
#if TERCET_BITS == 512
  if constexpr (Count % 8 == 0) {  // Loading 32 bytes of a row at once takes half as many loads.
    UNROLL for (int first = 0; first < Count; first += 8, offset += 32) {
      const auto of_row = [&](int row) {
        return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[row] + offset));
      };
      Register loaded[8];
      UNROLL for (int i = 0; i < 8; i++) {
        const int row = i / 4 * 8 + i % 4;
        loaded[i] = INTRINSIC(inserti64x4)(INTRINSIC(castsi256_si512)(of_row(row)), of_row(row + 4), 1);
      }
      transpose_in_lanes(loaded), transpose_in_lanes(loaded + 4);
      UNROLL for (int i = 0; i < 4; i++) {
        words[first + i] = Bits(INTRINSIC(shuffle_i32x4)(loaded[i], loaded[4 + i], 0b10'00'10'00));
        words[first + 4 + i] = Bits(INTRINSIC(shuffle_i32x4)(loaded[i], loaded[4 + i], 0b11'01'11'01));
      }
    }
    return;
  }
#endif
  UNROLL for (int first = 0; first < Count; first += 4, offset += 16) {
    const auto of_row = [&](int row) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[row] + offset)); };
    Register loaded[4];
    UNROLL for (int i = 0; i < 4; i++) {  // The 128 bits that hold row i are followed by those of row i + 4.
#if TERCET_BITS == 512
      loaded[i] = INTRINSIC(inserti32x4)(INTRINSIC(castsi128_si512)(of_row(i)), of_row(i + 4), 1);
      loaded[i] = INTRINSIC(inserti32x4)(INTRINSIC(inserti32x4)(loaded[i], of_row(i + 8), 2), of_row(i + 12), 3);
#else
      loaded[i] = _mm256_set_m128i(of_row(i + 4), of_row(i));
#endif
    }
    transpose_in_lanes(loaded);
    UNROLL for (int i = 0; i < 4; i++) words[first + i] = Bits(loaded[i]);
  }
}

INLINE Ints load_bytes_as_shorts(const int8_t* bytes) {
#if TERCET_BITS == 512
  return Ints(INTRINSIC(cvtepi8_epi16)(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes))));
#else
  return Ints(INTRINSIC(cvtepi8_epi16)(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
#endif
}

INLINE Bits gather(const uint32_t* table, Bits indices) {
#ifdef TERCET_EMULATE  // SIMDe has no gather this wide.
  for (int i = 0; i < LANES; i++) indices[i] = table[indices[i]];
  return indices;
#elif TERCET_BITS == 512
  return Bits(INTRINSIC(i32gather_epi32)(Register(indices), table, 4));
#else
  return Bits(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), Register(indices), 4));
#endif
}

INLINE void relax() { _mm_pause(); }

// Some CPUs take a hundred cycles over a subnormal number, and softmax makes many.
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};
