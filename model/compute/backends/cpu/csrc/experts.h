// Fused MoE: all of a layer's routed experts, each read once for all the tokens routed to it.
//
// A token is encoded once, and copied to one row for each of its experts, so that an expert's rows
// are contiguous. Experts run in waves of a bounded number of rows, which bounds the scratch
// memory. The tasks of all a wave's experts go to the thread pool together, so uneven routing idles
// no thread.
//
// A token sums its experts' results in the order of the experts' ids, so its result has the same
// bits whatever else is in the batch.
#pragma once

#include <vector>

#include "project.h"

struct ExpertScratch {
  Scratch rows, inner, results;
};

class GroupedExperts {
  static constexpr int WAVE_ROWS = 1024;   // unless one expert has more
  static constexpr int SUM_COLUMNS = 256;  // summed by one task
  static constexpr int SERIAL_ROWS = 16;   // Copying so few rows takes less time than waiting for other threads.

 public:
  // `topk_ids` and `topk_weights` are [tokens][top_k]. An id of -1 stands for no expert.
  // The constructor sorts the tokens by expert, with a counting sort.
  GroupedExperts(ThreadPool& threads, const FusedMoe& moe, const int32_t* topk_ids, const float* topk_weights,
                 int tokens, int top_k)
      : threads_(threads), moe_(moe), starts_(moe.count + 1) {
    for (int i = 0; i < tokens * top_k; i++)
      if (topk_ids[i] >= 0) starts_[topk_ids[i] + 1]++;
    for (int e = 0; e < moe.count; e++) starts_[e + 1] += starts_[e];
    routed_.resize(starts_.back());
    std::vector<int> next = starts_;
    for (int i = 0; i < tokens * top_k; i++)
      if (topk_ids[i] >= 0) routed_[next[topk_ids[i]]++] = {i / top_k, topk_weights[i]};
  }

  // out += the tokens' weighted sums. `inputs` is in the format of gate and up, and `inner` is down's format.
  void run(const PackedInputs& inputs, const AnyFormat& inner, ExpertScratch& scratch, float* out) {
    int rows = 0;
    for (int e = 0; e < moe_.count; e++) {
      const int count = starts_[e + 1] - starts_[e];
      if (count == 0) continue;
      if (rows > 0 && rows + count > WAVE_ROWS) run_wave(inputs, inner, std::exchange(rows, 0), scratch, out);
      wave_.push_back({&moe_.experts[e], &routed_[starts_[e]], rows, count});
      rows += round_up(count, TILE_TOKENS);
    }
    if (rows > 0) run_wave(inputs, inner, rows, scratch, out);
  }

 private:
  struct RoutedToken {
    int token;
    float weight;
  };

  // One expert's rows in a wave.
  struct ExpertRows {
    const Expert* expert;
    const RoutedToken* routed;
    int first_row, rows;

    MatmulTasks tasks(int outputs) const { return {outputs, GROUP, first_row, rows}; }
  };

  void run_wave(const PackedInputs& inputs, const AnyFormat& inner_format, int count, ExpertScratch& scratch,
                float* out) {
    const int hidden = inputs.width;
    const PackedInputs rows(inputs.format, scratch.rows, count, hidden);
    const PackedInputs inner(inner_format, scratch.inner, count, moe_.experts->gate.outputs);
    float* results = scratch.results.take<float>(size_t(count) * hidden);
    const auto copy_rows = [&](const ExpertRows& part) {
      for (int r = 0; r < part.rows; r++) rows.copy(part.first_row + r, inputs, part.routed[r].token);
    };
    if (routed_.size() <= SERIAL_ROWS) std::for_each(wave_.begin(), wave_.end(), copy_rows);
    else threads_.parallel_for(wave_.size(), [&](int i) { copy_rows(wave_[i]); });
    for_each_task(inner.width, [&](const Expert& expert, Task task) {
      project_gated_task(expert.gate, expert.up, moe_.activation, rows, task, inner);
    });
    for_each_task(hidden, [&](const Expert& expert, Task task) {
      project_task(expert.down, inner, task, Write::REPLACE, results);
    });
    threads_.parallel_for(ceil_div(hidden, SUM_COLUMNS), [&](int i) { add_up(results, hidden, i * SUM_COLUMNS, out); });
    wave_.clear();
  }

  template <class Body>
  void for_each_task(int outputs, const Body& body) {
    std::vector<int> firsts{0};
    for (const ExpertRows& part : wave_) firsts.push_back(firsts.back() + part.tasks(outputs).count());
    threads_.parallel_for(firsts.back(), [&](int i) {
      const int owner = std::upper_bound(firsts.begin(), firsts.end(), i) - firsts.begin() - 1;
      body(*wave_[owner].expert, wave_[owner].tasks(outputs)[i - firsts[owner]]);
    });
  }

  void add_up(const float* results, int hidden, int first, float* out) const {
    for (const ExpertRows& part : wave_)
      for (int r = 0; r < part.rows; r++) {
        const float* result = results + size_t(part.first_row + r) * hidden;
        float* sum = out + size_t(part.routed[r].token) * hidden;
        if (r + 1 < part.rows) {
          prefetch_floats(result + hidden + first, SUM_COLUMNS);
          prefetch_floats(out + size_t(part.routed[r + 1].token) * hidden + first, SUM_COLUMNS);
        }
        const Floats weight = splat(part.routed[r].weight);
        for (int i = first, left = hidden - i; i < first + SUM_COLUMNS && left > 0; i += LANES, left -= LANES)
          store_tail(sum + i, fma(load_tail(result + i, left), weight, load_tail(sum + i, left)), left);
      }
  }

  ThreadPool& threads_;
  const FusedMoe& moe_;
  std::vector<int> starts_;  // where each expert's tokens begin in `routed_`
  std::vector<RoutedToken> routed_;
  std::vector<ExpertRows> wave_;
};
