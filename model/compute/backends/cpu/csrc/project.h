// Whole linear layers: a matmul divided into tasks for the thread pool, and its fused epilogues.
//
// One epilogue adds the result to the residual stream. The other applies the gated activation and
// encodes the result for the down projection.
#pragma once

#include "linear.h"

// The tasks of one matmul, ordered so that consecutive tasks read the same weights.
struct MatmulTasks {
  int outputs, width, first_token, tokens;

  int spans() const { return ceil_div(tokens, TASK_TOKENS); }
  int count() const { return ceil_div(outputs, width) * spans(); }

  Task operator[](int i) const {
    const int first = i % spans() * TASK_TOKENS;
    return {i / spans() * width, width, first_token + first, std::min(TASK_TOKENS, tokens - first)};
  }
};

enum class Write { REPLACE, ADD };

// `out` is the row of the task's first token, and the next token's is `stride` floats on.
inline void project_task(const Linear& linear, const PackedInputs& inputs, Task task, Write write, float* out,
                         size_t stride) {
  Group results[TASK_TOKENS];
  for (int t = 0; t < task.tokens; t++) prefetch_floats(out + t * stride + task.first_output, task.outputs);
  inputs.matmul(linear, task, results);
  for (int t = 0; t < task.tokens; t++) {
    float* row = out + t * stride;
    for (int v = 0, i = task.first_output; v < task.outputs / LANES; v++, i += LANES) {
      Floats result = results[t].at[v];
      if (write == Write::ADD) result += load_tail(row + i, linear.outputs - i);
      store_tail(row + i, result, linear.outputs - i);
    }
  }
}

// `out` is [tokens][outputs].
inline void project_task(const Linear& linear, const PackedInputs& inputs, Task task, Write write, float* out) {
  project_task(linear, inputs, task, write, out + size_t(task.first_token) * linear.outputs, linear.outputs);
}

inline void project(ThreadPool& threads, const Linear& linear, const PackedInputs& inputs, Write write, float* out) {
  // With few tokens there are few tasks, and narrow ones let the threads finish together.
  const MatmulTasks tasks{linear.outputs, inputs.tokens > TASK_TOKENS ? GROUP : PANEL, 0, inputs.tokens};
  threads.parallel_for(tasks.count(), [&](int i) { project_task(linear, inputs, tasks[i], write, out); });
}

// Each head of `x`, [tokens][count][inputs], goes through a layer of its own. The layers have one shape and
// format, and `out` is [tokens][count][outputs].
inline void project_by_head(ThreadPool& threads, const Linear* layers, int count, const AnyFormat& format,
                            Scratch& scratch, const float* x, int tokens, float* out) {
  const int outputs = layers->outputs, rows = round_up(tokens, format.rows);  // Each head begins a tile of rows.
  const PackedInputs inputs(format, scratch, count * rows, layers->inputs);
  threads.parallel_for(count, [&](int head) {
    for (int t = 0; t < tokens; t++) inputs.encode(head * rows + t, x + (size_t(t) * count + head) * inputs.width);
  });
  const MatmulTasks tasks{outputs, GROUP, 0, tokens};
  threads.parallel_for(count * tasks.count(), [&](int i) {
    const int head = i / tasks.count();
    Task task = tasks[i % tasks.count()];
    float* first = out + (size_t(task.first_token) * count + head) * outputs;
    task.first_token += head * rows;
    project_task(layers[head], inputs, task, Write::REPLACE, first, size_t(count) * outputs);
  });
}

constexpr Activation SWIGLU{INFINITY, 1, 0, 0, 0, 0};

// cap * tanh(x / cap), or x where there is no cap.
INLINE Floats softcap(Floats x, float cap) { return cap ? (sigmoid(x * (2 / cap)) - 0.5f) * (2 * cap) : x; }

INLINE Floats activate(Floats gate, Floats up, Activation activation) {
  const Floats limit = splat(activation.limit);
  // At the lower bound the result is nearly 0 already, and exp2 stays within its range.
  const Floats least = splat(-80 / activation.alpha);
  gate = max(least, min(limit, gate));
  up = max(-limit, min(limit, up)) + activation.offset;
  const Floats argument = activation.cubic ? max(least, gate + gate * gate * gate * activation.cubic) : gate;
  return softcap(up, activation.up_softcap) *
         (softcap(gate, activation.gate_softcap) / (1 + exp2(argument * (activation.alpha * -LOG2_E))));
}

// One group of activate(gate(inputs), up(inputs)), encoded for the next matmul while it is in cache.
inline void project_gated_task(const Linear& gate, const Linear& up, Activation activation, const PackedInputs& inputs,
                               Task task, const PackedInputs& out) {
  Group gates[TASK_TOKENS], ups[TASK_TOKENS];
  inputs.matmul(gate, task, gates);
  inputs.matmul(up, task, ups);
  for (int t = 0; t < task.tokens; t++) {
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) ups[t].at[v] = activate(gates[t].at[v], ups[t].at[v], activation);
    out.format.encode_group(ups[t], out.at(task.first_token + t, task.first_output / GROUP));
  }
}

inline void project_gated(ThreadPool& threads, const Linear& gate, const Linear& up, const PackedInputs& inputs,
                          const PackedInputs& out) {
  const MatmulTasks tasks{gate.outputs, GROUP, 0, inputs.tokens};
  threads.parallel_for(tasks.count(), [&](int i) { project_gated_task(gate, up, SWIGLU, inputs, tasks[i], out); });
}
