// The gated delta net between its two projections. layers/delta_net.py specifies and explains it.
//
// A sequence's tokens go through the recurrence one at a time, in prefill too. That costs a few
// percent of the layer's matmuls, and gives the same bits however the prompt was cut into chunks.
//
// A head's state is updated where it lies, in its sequence's slot. It is laid out as [strip of PANEL
// value dimensions][key dimension][value dimension]. Strips don't depend on each other, so one strip
// stays in the L1 cache while all of a chunk's tokens pass over it.
//
// A deferred sequence has draft tokens, which must not reach its slot (layers/deferred.py). Each head's
// recurrence then runs in its thread's own scratch, which stays in the cache and is never written back.
#pragma once

#include <cmath>

#include "abi.h"
#include "prefetch.h"
#include "scratch.h"
#include "threads.h"

constexpr int MOST_TAPS = 16;

INLINE Floats silu(Floats x) { return x * sigmoid(x); }

inline void copy_deferred_rows(const StateStep& step, const float* rows, size_t width, float* out) {
  for (int i = 0; i < step.sequences; i++)
    if (step.is_deferred[i])
      out = std::copy(rows + step.query_starts[i] * width, rows + step.query_starts[i + 1] * width, out);
}

class GatedDeltaNet {
 public:
  // `projected` is [tokens][queries, keys, values and gates], and `beta_and_dt` is [tokens][2 * value heads].
  GatedDeltaNet(ThreadPool& threads, const DeltaNet& net, const StateStep& step, const float* projected,
                const float* beta_and_dt, Scratch& scratch)
      : threads_(threads),
        net_(net),
        step_(step),
        projected_(projected),
        beta_and_dt_(beta_and_dt),
        sharing_(net.value_heads / net.key_heads),
        first_value_(2 * net.key_heads * net.key_dim),
        channels_(first_value_ + net.value_heads * net.value_dim),
        width_(channels_ + net.value_heads * net.value_dim),
        head_size_(size_t(net.key_dim) * net.value_dim),
        working_states_(scratch.take<float>(threads.count() * head_size_ + size_t(step.tokens) * channels_)),
        convolved_(working_states_ + threads.count() * head_size_) {}

  // Fills `out`, [tokens][value heads * value_dim].
  void run(float* out) const {
    const int query_and_key_heads = 2 * net_.key_heads;
    threads_.parallel_for(step_.sequences * query_and_key_heads, [&](int i) {
      const Sequence sequence = sequence_at(i / query_and_key_heads);
      const int head = i % query_and_key_heads;
      convolve(sequence, head * net_.key_dim, query_or_key_column(head), net_.key_dim);
      for (int t = sequence.first; t < sequence.end; t++)
        to_unit_length(convolved(head * net_.key_dim, net_.key_dim, t));
    });
    threads_.parallel_for_with_thread(step_.sequences * net_.value_heads, [&](int i, int thread) {
      const Sequence sequence = sequence_at(i / net_.value_heads);
      const int head = i % net_.value_heads;
      if (sequence.first == sequence.end) return;
      convolve(sequence, first_value_ + head * net_.value_dim, value_column(head), net_.value_dim);
      float* stored = sequence.recurrent_state + head * head_size_;
      float* state = sequence.is_deferred ? working_states_ + thread * head_size_ : stored;
      if (sequence.is_new) std::fill_n(state, head_size_, 0.f);
      else if (sequence.is_deferred) std::copy_n(stored, head_size_, state);
      for (int first = sequence.first; first < sequence.end; first += RUN_TOKENS)
        run_head(state, head, first, std::min(RUN_TOKENS, sequence.end - first), out);
    });
  }

 private:
  static constexpr int RUN_TOKENS = 64;  // tokens whose decays and write strengths are computed together
  static constexpr int PREFETCH_TOKENS = 4;

  struct Sequence {
    int first, end;  // its tokens
    bool is_new;     // It starts from nothing, whatever its slot holds.
    bool is_deferred;
    float *conv_state, *recurrent_state;
  };

  // What one head does with one token.
  struct Update {
    const float *query, *key, *value;
    float decay, beta;
    float* out;
    const float* gate;
  };

  Sequence sequence_at(int index) const {
    const int first = step_.query_starts[index], end = step_.query_starts[index + 1];
    const int64_t slot = step_.slots[index];
    return {first, end, first < end && step_.positions[first] == 0, step_.is_deferred[index] != 0,
            step_.conv_states + slot * step_.conv_stride, step_.recurrent_states + slot * step_.recurrent_stride};
  }

  // Interleaved projections have, for each key head: its query, its key, its values and their gates.
  int interleaved_start(int key_head) const { return key_head * (width_ / net_.key_heads); }

  int query_or_key_column(int head) const {
    if (!net_.is_interleaved) return head * net_.key_dim;
    return interleaved_start(head % net_.key_heads) + head / net_.key_heads * net_.key_dim;
  }

  int value_column(int head) const {
    if (!net_.is_interleaved) return first_value_ + head * net_.value_dim;
    return interleaved_start(head / sharing_) + 2 * net_.key_dim + head % sharing_ * net_.value_dim;
  }

  // How many heads' values, or betas, come before their gates, or their dts.
  int heads_together() const { return net_.is_interleaved ? sharing_ : net_.value_heads; }

  // The convolution's results are [head][token][dimension], where a head is given by its first channel.
  float* convolved(int channel, int dim, int token) const {
    return convolved_ + size_t(channel) * step_.tokens + size_t(token) * dim;
  }

  // Convolves one head, whose inputs start at `column` of the projection, and saves its last inputs.
  void convolve(const Sequence& sequence, int channel, int column, int dim) const {
    const int kept = net_.taps - 1;
    float* state = sequence.conv_state + channel;
    if (sequence.is_new)
      for (int age = 0; age < kept; age++) std::fill_n(state + age * channels_, dim, 0.f);
    const auto input = [&](int token) -> const float* {
      if (token >= sequence.first) return projected_ + size_t(token) * width_ + column;
      return state + (token - sequence.first + kept) * channels_;
    };
    for (int t = sequence.first; t < sequence.end; t++) {
      if (t + PREFETCH_TOKENS < sequence.end) prefetch_floats(input(t + PREFETCH_TOKENS), dim);
      const float* window[MOST_TAPS];
      for (int tap = 0; tap <= kept; tap++) window[tap] = input(t - kept + tap);
      for (int d = 0; d < dim; d += LANES) {
        Floats sum{};
        for (int tap = 0; tap <= kept; tap++)
          sum = fma(load_tail(window[tap] + d, dim - d),
                    load_tail(net_.convolution + tap * channels_ + channel + d, dim - d), sum);
        store_tail(convolved(channel, dim, t) + d, silu(sum), dim - d);
      }
    }
    if (sequence.is_deferred) return;
    for (int age = 0; age < kept; age++)
      std::memmove(state + age * channels_, input(sequence.end - kept + age), dim * sizeof(float));
  }

  void to_unit_length(float* x) const {
    const int dim = net_.key_dim;
    const float scale = 1 / std::sqrt(sum_of_squares(x, dim) + 1e-6f);
    for (int d = 0; d < dim; d += LANES) store_tail(x + d, load_tail(x + d, dim - d) * scale, dim - d);
  }

  Update update_of(int head, int token, float* out) const {
    const float* row = beta_and_dt_ + size_t(token) * 2 * net_.value_heads;
    const int together = heads_together(), column = head / together * 2 * together + head % together;
    const float dt = row[column + together] + net_.dt_bias[head];
    const float softplus = dt > 20 ? dt : std::log1p(std::exp(dt));
    const int key_head = head / sharing_;
    return {convolved(key_head * net_.key_dim, net_.key_dim, token),
            convolved((net_.key_heads + key_head) * net_.key_dim, net_.key_dim, token),
            convolved(first_value_ + head * net_.value_dim, net_.value_dim, token),
            std::exp(net_.decay_rates[head] * softplus),
            1 / (1 + std::exp(-row[column])),
            out + (size_t(token) * net_.value_heads + head) * net_.value_dim,
            projected_ + size_t(token) * width_ + value_column(head) + together * net_.value_dim};
  }

  void run_head(float* state, int head, int first, int count, float* out) const {
    const int keys = net_.key_dim, values = net_.value_dim;
    Update updates[RUN_TOKENS];
    for (int t = 0; t < count; t++) updates[t] = update_of(head, first + t, out);
    for (int column = 0; column < values; column += PANEL) {
      if (values - column >= PANEL) recur_strip<true>(state + column * keys, column, PANEL, updates, count);
      else recur_strip<false>(state + column * keys, column, values - column, updates, count);
    }
    for (int t = 0; t < count; t++) norm_and_gate(updates[t].out, updates[t].gate);
  }

  // Each token is one pass over the strip, which also works out what the next token's key recalls.
  template <bool IsWhole>
  void recur_strip(float* strip, int column, int ragged_width, const Update* updates, int count) const {
    const int width = IsWhole ? PANEL : ragged_width, keys = net_.key_dim;
    const auto left = [&](int v) { return width - v * LANES; };
    Floats recalled[2] = {};
    for (int k = 0; k < keys; k++)
      UNROLL for (int v = 0; v < 2; v++)
        recalled[v] = fma(splat(updates[0].key[k]), load_tail(strip + k * width + v * LANES, left(v)), recalled[v]);
    for (int t = 0; t < count; t++) {
      const Update update = updates[t];
      const float* next_key = updates[std::min(t + 1, count - 1)].key;
      prefetch_floats(update.out + column, width), prefetch_floats(update.gate + column, width);
      Floats correction[2], read[2] = {};
      UNROLL for (int v = 0; v < 2; v++) {
        const Floats value = load_tail(update.value + column + v * LANES, left(v));
        correction[v] = (value - std::exchange(recalled[v], Floats{}) * update.decay) * update.beta;
      }
      for (int k = 0; k < keys; k++) {
        float* row = strip + k * width;
        if (t == 0) prefetch_floats(row + keys * PANEL, PANEL);  // The next strip, or the next head's first.
        const Floats key = in_register(splat(update.key[k])), query = in_register(splat(update.query[k]));
        const Floats next = in_register(splat(next_key[k]));
        UNROLL for (int v = 0; v < 2; v++) {
          const Floats state = fma(key, correction[v], load_tail(row + v * LANES, left(v)) * update.decay);
          store_tail(row + v * LANES, state, left(v));
          read[v] = fma(query, state, read[v]);
          recalled[v] = fma(next, state, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < 2; v++)
        store_tail(update.out + column + v * LANES, read[v] / std::sqrt(float(keys)), left(v));
    }
  }

  void norm_and_gate(float* x, const float* gate) const {
    const int dim = net_.value_dim;
    const float scale = 1 / std::sqrt(sum_of_squares(x, dim) / dim + net_.norm.epsilon);
    for (int d = 0, left = dim; left > 0; d += LANES, left -= LANES) {
      const Floats normalized = load_tail(x + d, left) * scale * load_tail(net_.norm.weight + d, left);
      const Floats gates = load_tail(gate + d, left);
      store_tail(x + d, normalized * (net_.gate_is_sigmoid ? sigmoid(gates) : silu(gates)), left);
    }
  }

  ThreadPool& threads_;
  const DeltaNet& net_;
  const StateStep& step_;
  const float *projected_, *beta_and_dt_;
  const int sharing_;      // value heads for each key head
  const int first_value_;  // among the convolution's channels, which are all queries, all keys and all values
  const int channels_, width_;
  const size_t head_size_;  // of one head's state
  float *working_states_, *convolved_;
};
