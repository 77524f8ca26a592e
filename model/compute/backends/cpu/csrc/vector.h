// The vector layer, which hides the instruction set from the kernels.
//
// Arithmetic, comparisons and shuffles are the compiler's own vector operators. An instruction set
// supplies its width and the few operations that have no operator:
//   fma, max
//   look_up      each byte, 0 to 15, picks a byte of a table that repeats every 16 bytes
//   dot_shorts   each lane gains the product of its int16 pair and a pair that all lanes share
//   dot_bytes    each lane gains the products of four bytes that have BYTE_OFFSET added, and four
//                signed ones. Unless BYTE_SUMS_ARE_WIDE, a lane is two 16-bit sums, which wrap around
//   dot_bytes_at the same, where all lanes share four signed bytes in memory
//   widen        adds a lane's two 16-bit sums into one of 32 bits
//   load_transposed  gives each lane consecutive words of its own row, as a vector for each word
//   load_bytes_as_shorts  sign-extends two bytes for each lane to an int16 pair
//   gather       each lane picks a word of a table in memory
//   relax        a moment's pause in a spinning loop
//   FlushSubnormals  treats subnormal floats as zero while it is in scope
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINED __attribute__((always_inline))  // for a lambda
#define INLINE inline INLINED
#if defined(TERCET_EMULATE) || defined(__SANITIZE_ADDRESS__)
#define UNROLL  // These builds are for tests, and would take minutes to compile.
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

constexpr int LANES = TERCET_BITS / 32;
constexpr int PANEL = 2 * LANES;  // columns that a matmul computes at once

template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
using Floats = VectorOf<float, LANES>::Type;
using Ints = VectorOf<int32_t, LANES>::Type;
using Bits = VectorOf<uint32_t, LANES>::Type;

// Puts a value in a register, here and now. Left to itself, the compiler reorders an unrolled sum
// until it runs out of registers, and loads a shared operand afresh for each use.
template <class V>
INLINE V in_register(V v) {
#if defined(__aarch64__)
  asm("" : "+w"(v));
#elif !defined(TERCET_EMULATE)
  asm("" : "+v"(v));
#endif
  return v;
}

// The same, and no prefetch moves from one side of it to the other.
template <class V>
INLINE V in_order(V v) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(v));
#elif !defined(TERCET_EMULATE)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

#if TERCET_BITS == 128
#include "neon.h"
#else
#include "x86.h"
#endif

constexpr int ceil_div(int n, int step) { return (n + step - 1) / step; }
constexpr int round_up(int n, int step) { return ceil_div(n, step) * step; }

template <class V = Floats>
INLINE V load(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* target, V v) {
  std::memcpy(target, &v, sizeof v);
}

// The next vector of an array that has `left` floats to go, with zeros past its end.
INLINE Floats load_tail(const float* source, int left) {
  if (left >= LANES) return load(source);
  Floats v{};
  for (int i = 0; i < left; i++) v[i] = source[i];
  return v;
}

INLINE void store_tail(float* target, Floats v, int left) {
  if (left >= LANES) return store(target, v);
  for (int i = 0; i < left; i++) target[i] = v[i];
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat_word(const void* source) { return load<int32_t>(source) - Ints{}; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats abs(Floats v) { return Floats(Ints(v) & INT32_MAX); }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats to_floats(Floats v) { return v; }

// Adding this rounds a float to an integer, which it leaves in the low bits.
constexpr float ROUNDER = 3 << 22;

template <class Integer>
INLINE void store_rounded(Integer* target, Floats v) {
  static_assert(sizeof(Integer) <= sizeof(int16_t));
  // GCC halves the width of lanes with vector instructions, but narrows them further one lane at a time.
  const auto shorts = __builtin_convertvector(Ints(v + ROUNDER), VectorOf<int16_t, LANES>::Type);
  store(target, __builtin_convertvector(shorts, typename VectorOf<Integer, LANES>::Type));
}

template <int Distance, int... Lane>
INLINE Floats shuffle_xor(Floats v, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, Ints{(Lane ^ Distance)...});
#endif
}

// Lane i gets lane i ^ Distance.
template <int Distance>
INLINE Floats shuffle_xor(Floats v) {
  return shuffle_xor<Distance>(v, std::make_integer_sequence<int, LANES>());
}

template <int... Lane>
INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, LANES>()); }

template <int Distance = LANES / 2>
INLINE float sum_of(Floats v) {
  if constexpr (Distance == 0) return v[0];
  else return sum_of<Distance / 2>(v + shuffle_xor<Distance>(v));
}

template <int Distance = LANES / 2>
INLINE float max_of(Floats v) {
  if constexpr (Distance == 0) return v[0];
  else return max_of<Distance / 2>(max(v, shuffle_xor<Distance>(v)));
}

INLINE float sum_of_squares(const float* x, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += LANES) {
    Floats v = load_tail(x + i, count - i);
    sum = fma(v, v, sum);
  }
  return sum_of(sum);
}

constexpr float LOG2_E = 1.44269504f;

// 2 to the power of x <= 127, to three parts in a million; exactly 0 from -127 down.
INLINE Floats exp2(Floats x) {
  x = max(splat(-127), x);
  Floats exponent = x + (ROUNDER + 127);
  Floats fraction = x - (exponent - (ROUNDER + 127));
  Floats series = splat(1.33335581e-3f);  // the Taylor series of 2 ** fraction
  series = fma(series, fraction, splat(9.61812911e-3f));
  series = fma(series, fraction, splat(5.55041087e-2f));
  series = fma(series, fraction, splat(2.40226507e-1f));
  series = fma(series, fraction, splat(6.93147181e-1f));
  series = fma(series, fraction, splat(1));
  return series * Floats(Bits(exponent) << 23);
}

// At the lower bound the result is nearly 0 already, and exp2 stays within its range.
INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp2(max(splat(-80), x) * -LOG2_E)); }

// Calls `body` with min(count, Most) as a compile-time constant, so that a tile fits in registers.
template <int Most, class Body>
INLINE void with_constant(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>());
}
