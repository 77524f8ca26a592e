// The work between matmuls in Qwen4, Gemma and Inkling, on one token's rows at a time.
//
// reference/rowwise.py specifies each, as several torch operators. In decode those would take much of
// a step, because each operator runs from cold caches.
#pragma once

#include <cmath>

#include "project.h"

// Calls body(i, left) for each vector of a row, where `left` counts the floats from i on.
template <class Body>
INLINE void for_vectors(int size, const Body& body) {
  for (int i = 0; i < size; i += LANES) body(i, size - i);
}

INLINE Floats hyperbolic_tangent(Floats x) { return softcap(x, 1); }

// `weight` may be null.
inline void normalize(const float* x, int size, const float* weight, float epsilon, float* out) {
  const float scale = 1 / std::sqrt(sum_of_squares(x, size) / size + epsilon);
  for_vectors(size, [&](int i, int left) {
    const Floats scaled = load_tail(x + i, left) * scale;
    store_tail(out + i, weight ? scaled * load_tail(weight + i, left) : scaled, left);
  });
}

// Each stream has weights of its own.
inline void normalize_streams(const float* x, int streams, int size, const Norm& norm, float* out) {
  for (int at = 0; at < streams * size; at += size) normalize(x + at, size, norm.weight + at, norm.epsilon, out + at);
}

// out += share * x
inline void add_scaled(const float* x, float share, int size, float* out) {
  for_vectors(size, [&](int i, int left) {
    store_tail(out + i, fma(load_tail(x + i, left), splat(share), load_tail(out + i, left)), left);
  });
}

// Qwen4's gated residual. `logits` has `rank` values for the gates that read, and then any gates that write.
inline void split_gate_logits(const float* logits, int streams, int rank, int writes, float* low, float* write) {
  const auto scaled = [&](int i, int left) { return load_tail(logits + i, left) / float(streams); };
  for_vectors(rank, [&](int i, int left) { store_tail(low + i, scaled(i, left) * sigmoid(scaled(i, left)), left); });
  for_vectors(writes, [&](int i, int left) { store_tail(write + i, sigmoid(scaled(rank + i, left)) * 2, left); });
}

inline void gated_mean(const float* normalized, const float* logits, int streams, int size, float* out) {
  for_vectors(size, [&](int i, int left) {
    Floats sum{};
    for (int at = i; at < streams * size; at += size)
      sum = fma(sigmoid(load_tail(logits + at, left)), load_tail(normalized + at, left), sum);
    store_tail(out + i, sum / float(streams), left);
  });
}

constexpr int MOST_STATES = 64;

// Inkling's attention over its blocks' streams. The token's row begins at `first` in each of `states`.
inline void weighted_mean(const float* const* states, int count, size_t first, const float* query, int size,
                          float* out) {
  float weights[MOST_STATES], total = 0;
  for (int s = 0; s < count; s++) {
    Floats sum{};
    for_vectors(size, [&](int i, int left) {
      sum = fma(load_tail(states[s] + first + i, left), load_tail(query + i, left), sum);
    });
    weights[s] = sum_of(sum);
  }
  const float largest = *std::max_element(weights, weights + count);
  for (int s = 0; s < count; s++) total += weights[s] = std::exp(weights[s] - largest);
  std::fill_n(out, size, 0.f);
  for (int s = 0; s < count; s++) add_scaled(states[s] + first, weights[s] / total, size, out);
}

// `logits` are those of the gain, and then those of what is forgotten.
inline void mix_message(const float* x, const float* message, const float* logits, int size, float* out) {
  for_vectors(size, [&](int i, int left) {
    const auto gate = [&](int first) { return hyperbolic_tangent(load_tail(logits + first + i, left)); };
    store_tail(out + i, fma(gate(0), load_tail(message + i, left), (1 - gate(size)) * load_tail(x + i, left)), left);
  });
}

// `rows` has the row of `inputs` for each tap, or -1. `added` is [heads][taps], or null.
inline void convolve_token(const Convolution& convolution, const float* inputs, const int64_t* rows,
                           const float* added, float* out) {
  const int channels = convolution.channels, size = channels / convolution.heads, taps = convolution.taps;
  for (int head = 0; head < convolution.heads; head++)
    for_vectors(size, [&](int i, int left) {
      const int at = head * size + i;
      Floats sum{};
      for (int tap = 0; tap < taps; tap++) {
        const Floats weight = load_tail(convolution.weights + tap * channels + at, left);
        const float own = added ? added[head * taps + tap] : 0;
        if (rows[tap] >= 0) sum = fma(load_tail(inputs + rows[tap] * channels + at, left), weight + own, sum);
      }
      store_tail(out + at, sum * convolution.scale, left);
    });
}

// Multiplies heads by `weights`, unless that is null, shortens each to `most`, and multiplies it by `scale`.
inline float* clip_heads(const float* x, const float* weights, int heads, int size, float most, float scale,
                         float* out) {
  for_vectors(heads * size, [&](int i, int left) {
    store_tail(out + i, weights ? load_tail(x + i, left) * load_tail(weights + i, left) : load_tail(x + i, left), left);
  });
  for (int head = 0; head < heads; head++, out += size) {
    const float factor = std::min(1.f, most / (std::sqrt(sum_of_squares(out, size)) + 1e-6f)) * scale;
    for_vectors(size, [&](int i, int left) { store_tail(out + i, load_tail(out + i, left) * factor, left); });
  }
  return out;
}

// From a token's projections to the row that the attention kernel takes.
inline void relative_row(const RelativeHeads& heads, const float* projected, const float* key, const float* value,
                         float scale, float* row) {
  const int count = heads.query_heads, dim = heads.dim;
  const float *vectors = projected + count * dim, *sinks = vectors + count * heads.bias_dim;
  row = clip_heads(projected, heads.query_scale, count, dim, heads.clip, scale, row);
  row = clip_heads(key, nullptr, heads.kv_heads, dim, heads.clip, 1, row);
  row = std::copy_n(value, heads.kv_heads * dim, row);
  row = clip_heads(vectors, heads.bias_scale, count, heads.bias_dim, heads.bias_clip, scale, row);
  std::copy_n(sinks, count, row);
}
