// The library's entry points, with a plain C ABI.
//
// This file is compiled into one library for each instruction set. The libraries are never linked
// together, so the linker can't replace an AVX2 function with the AVX-512 one of the same name.
//
// A context serves one caller at a time. Arguments are not checked here, because the Python side
// checks them. A call that computes returns false if it ran out of memory.

#include <new>

#include "attention.h"
#include "blocks.h"
#include "delta_net.h"
#include "experts.h"
#include "fp8_fp4.h"
#include "quantized.h"
#include "router.h"
#include "rowwise.h"
#include "sparse.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Engine {
  Precision precision;  // of the model: KV is float32 if this is, and otherwise int16
  bool has_int8_kv;     // which overrides that, except in MLA
  ThreadPool threads;
  Scratch inputs, inner, qkv, attended, logits, convolved, choice_scores, topk_ids, topk_weights, sparse;
  AttentionScratch attention;
  ExpertScratch experts;

  Engine(Precision precision, int count, bool has_int8_kv)
      : precision(precision), has_int8_kv(has_int8_kv), threads(count) {}
};

namespace {

// For the formats whose weights are packed, which is all but blocks.
template <class Body>
auto with_format(Precision precision, const Body& body) {
  switch (precision) {
    case Precision::INT4: return body(Quantized<Int4Weights>());
    case Precision::INT8: return body(Quantized<Int8Weights>());
    case Precision::FLOAT32: return body(Float32());
    case Precision::BFLOAT16: return body(Unquantized<FloatWeights<Bfloat16Row>>());
    case Precision::FLOAT16: return body(Unquantized<FloatWeights<Float16Row>>());
    case Precision::FP8: return body(Unquantized<Fp8Weights>());
    case Precision::FP4: return body(Unquantized<Fp4Weights>());
    case Precision::FP4_BY_INT8: return body(Fp4ByInt8());
    default: __builtin_unreachable();
  }
}

bool is_in_blocks(const Linear& linear) { return linear.precision >= Precision::BLOCKS; }

const AnyFormat& format_of(const Linear& linear) {
  if (is_in_blocks(linear)) return linear.precision == Precision::BLOCKS ? BLOCKS : BLOCKS_BY_INT8;
  return *with_format(linear.precision, [](auto format) { return &ANY_FORMAT<decltype(format)>; });
}

PackedInputs inputs_of(const Linear& linear, Scratch& scratch, int tokens) {
  return PackedInputs(format_of(linear), scratch, tokens, linear.inputs, linear.input_order);
}

// linear(norm(x)), in `scratch`.
float* project_rows(Engine& context, const Linear& linear, const Norm& norm, const float* x, int tokens,
                    Scratch& scratch) {
  const PackedInputs inputs = inputs_of(linear, context.inputs, tokens);
  float* out = scratch.take<float>(size_t(tokens) * linear.outputs);
  inputs.encode_all(context.threads, x, norm);
  project(context.threads, linear, inputs, Write::REPLACE, out);
  return out;
}

void add_experts(Engine& context, const FusedMoe& moe, const PackedInputs& inputs, const int32_t* topk_ids,
                 const float* topk_weights, int top_k, float* out) {
  GroupedExperts(context.threads, moe, topk_ids, topk_weights, inputs.tokens, top_k)
      .run(inputs, format_of(moe.experts->down), context.experts, out);
}

template <class Body>
auto with_kv_element(const Engine& context, bool latent, const Body& body) {
  if (context.has_int8_kv && !latent) return body(int8_t());
  return context.precision == Precision::FLOAT32 ? body(float()) : body(int16_t());
}

template <class Finished>
void attend(Engine& context, const Attention& attention, const Step& metadata, const float* qkv, float* out,
            const Finished& finished) {
  with_kv_element(context, attention.latent, [&](auto element) {
    PagedAttention<decltype(element)>(context.threads, attention, metadata, context.attention).run(qkv, out, finished);
  });
}

template <class Body>
bool catch_out_of_memory(const Body& body) try {
  body();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace

// A hash of the files in this folder, which setup.py computes.
EXPORT uint64_t source_digest() { return TERCET_SOURCE_DIGEST; }

EXPORT Engine* engine_open(Precision precision, int threads, bool has_int8_kv) {
  return new Engine(precision, threads, has_int8_kv);
}

EXPORT void engine_close(Engine* context) { delete context; }

EXPORT const PoolStatistics* pool_statistics(const Engine* context) { return &context->threads.statistics(); }

// Null unless there is a type of this name, with blocks of this size.
EXPORT const BlockCodec* find_block_codec(const char* name, int inputs, int bytes) {
  for (const BlockCodec& codec : BLOCK_CODECS)
    if (codec.name == name && codec.inputs == inputs && codec.bytes == bytes) return &codec;
  return nullptr;
}

EXPORT int64_t packed_bytes(const Linear* linear) {
  return with_format(linear->precision, [&](auto format) { return PackedWeights<decltype(format)>(*linear).bytes(); });
}

EXPORT int64_t kv_head_bytes(const Engine* context, int head_dim, bool latent) {
  return with_kv_element(*context, latent,
                         [&](auto element) { return KvBlock<decltype(element)>::bytes(HeadWidths(head_dim, latent)); });
}

// The packed weights must start as zeros. `rows` is [count][row_bytes], as `PackedWeights::write_row` takes them.
EXPORT bool write_rows(Engine* context, const Linear* linear, const char* rows, int64_t row_bytes, int first,
                       int count) {
  with_format(linear->precision, [&](auto format) {
    context->threads.parallel_for(count, [&](int i) {
      PackedWeights<decltype(format)>(*linear).write_row(first + i, rows + i * row_bytes, row_bytes);
    });
  });
  return true;
}

EXPORT bool read_rows(Engine* context, const Linear* linear, const int32_t* indices, int count, float* out) {
  context->threads.parallel_for(count, [&](int i) {
    float* row = out + size_t(i) * linear->inputs;
    if (is_in_blocks(*linear)) return read_block_row(*linear, indices[i], row);
    with_format(linear->precision,
                [&](auto format) { PackedWeights<decltype(format)>(*linear).read_row(indices[i], row); });
  });
  return true;
}

EXPORT bool linear(Engine* context, const Linear* linear, const float* x, int tokens, float* out) {
  return catch_out_of_memory([&] {
    const PackedInputs inputs = inputs_of(*linear, context->inputs, tokens);
    inputs.encode_all(context->threads, x);
    project(context->threads, *linear, inputs, Write::REPLACE, out);
  });
}

EXPORT bool linear_by_head(Engine* context, const Linear* layers, int count, const float* x, int tokens, float* out) {
  return catch_out_of_memory(
      [&] { project_by_head(context->threads, layers, count, format_of(*layers), context->inputs, x, tokens, out); });
}

EXPORT bool experts(Engine* context, const FusedMoe* moe, const float* x, const int32_t* topk_ids,
                    const float* topk_weights, int tokens, int top_k, float* out) {
  return catch_out_of_memory([&] {
    const PackedInputs inputs = inputs_of(moe->experts->gate, context->inputs, tokens);
    inputs.encode_all(context->threads, x);
    std::fill_n(out, size_t(tokens) * inputs.width, 0.f);
    add_experts(*context, *moe, inputs, topk_ids, topk_weights, top_k, out);
  });
}

EXPORT bool attention(Engine* context, const Attention* attention, const Step* metadata, const float* qkv, float* out) {
  return catch_out_of_memory([&] { attend(*context, *attention, *metadata, qkv, out, [](int) {}); });
}

EXPORT bool attention_block(Engine* context, const Norm* norm, const Linear* qkv, const Attention* attention,
                            const Linear* output, const Step* metadata, float* hidden) {
  return catch_out_of_memory([&] {
    const size_t tokens = metadata->tokens;
    const float* projected = project_rows(*context, *qkv, *norm, hidden, tokens, context->qkv);
    const PackedInputs inner = inputs_of(*output, context->inner, tokens);
    float* attended = context->attended.take<float>(tokens * inner.width);
    attend(*context, *attention, *metadata, projected, attended,
           [&](int token) { inner.encode(token, attended + size_t(token) * inner.width); });
    project(context->threads, *output, inner, Write::ADD, hidden);
  });
}

// `gate` and `up` must have the same precision, because their input is encoded once.
EXPORT bool mlp_block(Engine* context, const Norm* norm, const Linear* gate, const Linear* up, const Linear* down,
                      int tokens, float* hidden) {
  return catch_out_of_memory([&] {
    const PackedInputs inputs = inputs_of(*gate, context->inputs, tokens),
                       inner = inputs_of(*down, context->inner, tokens);
    inputs.encode_all(context->threads, hidden, *norm);
    project_gated(context->threads, *gate, *up, inputs, inner);
    project(context->threads, *down, inner, Write::ADD, hidden);
  });
}

// This block and the next add their result to `out`, which may be `hidden`.
// The deferred sequences' projections go to `kept_qkvz` and `kept_rates`, for `delta_net_update`.
EXPORT bool delta_net_block(Engine* context, const Norm* norm, const Linear* qkvz, const Linear* beta_and_dt,
                            const DeltaNet* net, const Linear* output, const StateStep* step, const float* hidden,
                            float* out, float* kept_qkvz, float* kept_rates) {
  return catch_out_of_memory([&] {
    const int tokens = step->tokens;
    const float* projected = project_rows(*context, *qkvz, *norm, hidden, tokens, context->qkv);
    const float* rates = project_rows(*context, *beta_and_dt, *norm, hidden, tokens, context->logits);
    copy_deferred_rows(*step, projected, qkvz->outputs, kept_qkvz);
    copy_deferred_rows(*step, rates, beta_and_dt->outputs, kept_rates);
    const PackedInputs inner = inputs_of(*output, context->inner, tokens);
    float* mixed = context->attended.take<float>(size_t(tokens) * inner.width);
    GatedDeltaNet(context->threads, *net, *step, projected, rates, context->convolved).run(mixed);
    inner.encode_all(context->threads, mixed);
    project(context->threads, *output, inner, Write::ADD, out);
  });
}

// Moves states on over tokens that `delta_net_block` has projected. It is the same code, so the
// states get the bits that they would have had without draft tokens.
EXPORT bool delta_net_update(Engine* context, const DeltaNet* net, const StateStep* step, const float* qkvz,
                             const float* rates) {
  return catch_out_of_memory([&] {
    float* unused = context->attended.take<float>(size_t(step->tokens) * net->value_heads * net->value_dim);
    GatedDeltaNet(context->threads, *net, *step, qkvz, rates, context->convolved).run(unused);
  });
}

// `shared` is the shared expert, as a layer of one expert, or null.
EXPORT bool moe_block(Engine* context, const Norm* norm, const Router* router, const FusedMoe* moe,
                      const FusedMoe* shared, int tokens, const float* hidden, float* out) {
  return catch_out_of_memory([&] {
    const size_t width = router->logits.outputs, top_k = router->top_k, room = router->experts + router->groups;
    const Norm& router_norm = router->norm.weight ? router->norm : *norm;
    float* logits = project_rows(*context, router->logits, router_norm, hidden, tokens, context->logits);
    float* choice_scores = context->choice_scores.take<float>(context->threads.count() * room);
    int32_t* ids = context->topk_ids.take<int32_t>(tokens * top_k);
    float* weights = context->topk_weights.take<float>(tokens * top_k);
    context->threads.parallel_for_with_thread(tokens, [&](int t, int thread) {
      route(*router, logits + t * width, choice_scores + thread * room, ids + t * top_k, weights + t * top_k);
    });

    // Both kinds of expert read `hidden` before either adds to it.
    const PackedInputs inputs = inputs_of(moe->experts->gate, context->inputs, tokens),
                       shared_inputs = inputs_of((shared ? shared : moe)->experts->gate, context->inner, tokens);
    inputs.encode_all(context->threads, hidden, *norm);
    if (shared) shared_inputs.encode_all(context->threads, hidden, *norm);
    add_experts(*context, *moe, inputs, ids, weights, top_k, out);
    if (!shared) return;
    const bool has_gate = router->logits.outputs > router->experts;
    for (int t = 0; t < tokens; t++) {
      ids[t] = 0;
      weights[t] = has_gate ? sigmoid(logits[t * width + router->experts]) : 1;
    }
    add_experts(*context, *shared, shared_inputs, ids, weights, 1, out);
  });
}

EXPORT bool sparse_attention(Engine* context, const Queries* queries, const Selection* selections, int count,
                             const float* sinks, float scale, float* out) {
  return catch_out_of_memory(
      [&] { attend_sparsely(context->threads, context->sparse, *queries, selections, count, sinks, scale, out); });
}

EXPORT bool index_scores(Engine* context, const Queries* queries, const float* weights, const Selection* pages,
                         int page_size, const int64_t* counts, float* out) {
  return catch_out_of_memory(
      [&] { score_keys(context->threads, context->sparse, *queries, weights, *pages, page_size, counts, out); });
}

EXPORT bool balance(Engine* context, float* matrices, int count, int size, int rounds, float epsilon) {
  context->threads.parallel_for(count,
                                [&](int i) { balance_matrix(matrices + i * size * size, size, rounds, epsilon); });
  return true;
}

EXPORT bool rms_norm(Engine* context, const Norm* norm, int streams, int size, int tokens, const float* x, float* out) {
  const size_t width = streams * size;
  context->threads.parallel_for(tokens,
                                [&](int t) { normalize_streams(x + t * width, streams, size, *norm, out + t * width); });
  return true;
}

// A token's row of `x` has its gates, and then its ups.
EXPORT bool activate_rows(Engine* context, const Activation* activation, int size, int tokens, const float* x,
                          float* out) {
  context->threads.parallel_for(tokens, [&](size_t t) {
    const float* gate = x + 2 * t * size;
    for_vectors(size, [&](int i, int left) {
      const Floats result = activate(load_tail(gate + i, left), load_tail(gate + size + i, left), *activation);
      store_tail(out + t * size + i, result, left);
    });
  });
  return true;
}

EXPORT bool gated_read(Engine* context, const Norm* norm, const Linear* down, const Linear* up, int streams, int tokens,
                       const float* x, float* out, float* write_gates) {
  return catch_out_of_memory([&] {
    const size_t width = down->inputs, size = width / streams, rank = up->inputs, writes = down->outputs - rank;
    float* normalized = context->attended.take<float>(tokens * width);
    float* low = context->convolved.take<float>(tokens * rank);
    rms_norm(context, norm, streams, size, tokens, x, normalized);
    const float* logits = project_rows(*context, *down, Norm{}, normalized, tokens, context->logits);
    context->threads.parallel_for(tokens, [&](size_t t) {
      split_gate_logits(logits + t * down->outputs, streams, rank, writes, low + t * rank, write_gates + t * writes);
    });
    const float* read = project_rows(*context, *up, Norm{}, low, tokens, context->qkv);
    context->threads.parallel_for(
        tokens, [&](size_t t) { gated_mean(normalized + t * width, read + t * width, streams, size, out + t * size); });
  });
}

EXPORT bool gated_write(Engine* context, int streams, int size, int tokens, const float* result, const float* gates,
                        float* x) {
  context->threads.parallel_for(tokens, [&](size_t t) {
    for (size_t row = t * streams; row < (t + 1) * streams; row++)
      add_scaled(result + t * size, gates[row], size, x + row * size);
  });
  return true;
}

// `out` is [queries][tokens][size].
EXPORT bool attend_over_depth(Engine* context, const float* const* states, int count, int queries, int size, int tokens,
                              const float* query, float* out) {
  context->threads.parallel_for(tokens, [&](size_t t) {
    for (size_t q = 0; q < size_t(queries); q++)
      weighted_mean(states, count, t * size, query + q * size, size, out + (q * tokens + t) * size);
  });
  return true;
}

EXPORT bool message_gate(Engine* context, const Linear* down, const Linear* up, float epsilon, int tokens,
                         const float* x, const float* message, float* out) {
  return catch_out_of_memory([&] {
    const size_t size = down->inputs / 2;
    float* both = context->attended.take<float>(tokens * 2 * size);
    context->threads.parallel_for(tokens, [&](size_t t) {
      normalize(x + t * size, size, nullptr, epsilon, both + 2 * t * size);
      normalize(message + t * size, size, nullptr, epsilon, both + (2 * t + 1) * size);
    });
    const float* low = project_rows(*context, *down, Norm{}, both, tokens, context->logits);
    const float* logits = project_rows(*context, *up, Norm{}, low, tokens, context->qkv);
    context->threads.parallel_for(tokens, [&](size_t t) {
      mix_message(x + t * size, message + t * size, logits + 2 * t * size, size, out + t * size);
    });
  });
}

// `added` is null, or has a row for each token.
EXPORT bool convolve(Engine* context, const Convolution* convolution, int tokens, const float* inputs,
                     const int64_t* rows, const float* added, float* out) {
  const int added_width = convolution->heads * convolution->taps;
  context->threads.parallel_for(tokens, [&](size_t t) {
    convolve_token(*convolution, inputs, rows + t * convolution->taps, added ? added + t * added_width : nullptr,
                   out + t * convolution->channels);
  });
  return true;
}

// `scales` is null, or has one for each token.
EXPORT bool relative_rows(Engine* context, const RelativeHeads* heads, int tokens, const float* projected,
                          const float* keys, const float* values, const float* scales, float* out) {
  const size_t queries = heads->query_heads * heads->dim, kv = heads->kv_heads * heads->dim;
  const size_t rest = heads->query_heads * (heads->bias_dim + 1);
  context->threads.parallel_for(tokens, [&](size_t t) {
    relative_row(*heads, projected + t * (2 * queries + rest), keys + t * kv, values + t * kv, scales ? scales[t] : 1,
                 out + t * (queries + 2 * kv + rest));
  });
  return true;
}

// Multiplies `x` by the sigmoid of the last `size` values in each row of `logits`, which is `width` wide.
EXPORT bool gate_rows(Engine* context, int size, int width, int tokens, const float* logits, float* x) {
  context->threads.parallel_for(tokens, [&](size_t t) {
    const float* own = logits + (t + 1) * width - size;
    for_vectors(size, [&](int i, int left) {
      store_tail(x + t * size + i, load_tail(x + t * size + i, left) * sigmoid(load_tail(own + i, left)), left);
    });
  });
  return true;
}
