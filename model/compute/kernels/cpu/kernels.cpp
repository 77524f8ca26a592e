// The library's entry points, with a plain C ABI.
//
// This file is compiled into one library for each instruction set. They are never linked together,
// so no function built for a wider set can stand in for its namesake in a narrower one.
// An engine serves one caller at a time. A call that computes returns false if memory ran out.

#include <new>

#include "attention.h"
#include "linear.h"
#include "quantized.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Engine {
  Precision precision;  // of the KV, and of every layer in a block
  Threads threads;
  Scratch inputs, inner, qkv, attended;
  AttentionScratch attention;

  Engine(Precision precision, int count) : precision(precision), threads(count) {}
};

namespace {

using Float32 = Unquantized<Float32Row>;

template <class Format>
using KvElement = std::conditional_t<std::is_same_v<Format, Float32>, float, int16_t>;

template <class Body>
bool with_format(Precision precision, const Body& body) try {
  switch (precision) {
    case Precision::INT4: body(Quantized<Int4Weights>()); break;
    case Precision::INT8: body(Quantized<Int8Weights>()); break;
    case Precision::FLOAT32: body(Float32()); break;
    case Precision::BFLOAT16: body(Unquantized<Bfloat16Row>()); break;
    case Precision::FLOAT16: body(Unquantized<Float16Row>()); break;
  }
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace

EXPORT Engine* engine_open(Precision precision, int threads) { return new Engine(precision, threads); }

EXPORT void engine_close(Engine* engine) { delete engine; }

EXPORT int64_t packed_bytes(const Linear* linear) {
  int64_t bytes = 0;
  with_format(linear->precision, [&](auto format) { bytes = Packed<decltype(format)>(*linear).bytes(); });
  return bytes;
}

EXPORT int64_t kv_head_bytes(const Engine* engine, int head_dim, bool latent) {
  int64_t bytes = 0;
  with_format(engine->precision, [&](auto format) {
    bytes = Kv<KvElement<decltype(format)>>::bytes(Widths(head_dim, latent));
  });
  return bytes;
}

// The packed weights must start as zeros. `rows` is [count][inputs] of the format's Source.
EXPORT bool write_rows(Engine* engine, const Linear* linear, const void* rows, int first, int count) {
  return with_format(linear->precision, [&](auto format) {
    using Format = decltype(format);
    const auto* source = static_cast<const typename Format::Source*>(rows);
    engine->threads.run(count, [&](int i) {
      Packed<Format>(*linear).write_row(first + i, source + size_t(i) * linear->inputs);
    });
  });
}

EXPORT bool read_rows(Engine* engine, const Linear* linear, const int32_t* indices, int count, float* out) {
  return with_format(linear->precision, [&](auto format) {
    engine->threads.run(count, [&](int i) {
      Packed<decltype(format)>(*linear).read_row(indices[i], out + size_t(i) * linear->inputs);
    });
  });
}

EXPORT bool linear(Engine* engine, const Linear* linear, const float* x, int tokens, float* out) {
  return with_format(linear->precision, [&](auto format) {
    const Inputs<decltype(format)> inputs(engine->inputs, tokens, linear->inputs);
    inputs.encode_all(engine->threads, x);
    project(engine->threads, *linear, inputs, Write::REPLACE, out);
  });
}

EXPORT bool attention(Engine* engine, const Attention* attention, const Step* step, const float* qkv, float* out) {
  return with_format(engine->precision, [&](auto format) {
    PagedAttention<KvElement<decltype(format)>>(engine->threads, *attention, *step, engine->attention)
        .run(qkv, out, [](int) {});
  });
}

EXPORT bool attention_block(Engine* engine, const Norm* norm, const Linear* qkv, const Attention* attention,
                            const Linear* output, const Step* step, float* hidden) {
  return with_format(engine->precision, [&](auto format) {
    using Format = decltype(format);
    const size_t tokens = step->tokens;
    const Inputs<Format> inputs(engine->inputs, tokens, qkv->inputs), inner(engine->inner, tokens, output->inputs);
    float* projected = engine->qkv.take<float>(tokens * qkv->outputs);
    float* attended = engine->attended.take<float>(tokens * inner.width);
    inputs.encode_all(engine->threads, hidden, *norm);
    project(engine->threads, *qkv, inputs, Write::REPLACE, projected);
    PagedAttention<KvElement<Format>>(engine->threads, *attention, *step, engine->attention)
        .run(projected, attended,
             [&](int token) { inner.encode(token, attended + size_t(token) * inner.width); });
    project(engine->threads, *output, inner, Write::ADD, hidden);
  });
}

EXPORT bool mlp_block(Engine* engine, const Norm* norm, const Linear* gate, const Linear* up, const Linear* down,
                      int tokens, float* hidden) {
  return with_format(engine->precision, [&](auto format) {
    const Inputs<decltype(format)> inputs(engine->inputs, tokens, gate->inputs), inner(engine->inner, tokens, down->inputs);
    inputs.encode_all(engine->threads, hidden, *norm);
    project_gated(engine->threads, *gate, *up, inputs, inner);
    project(engine->threads, *down, inner, Write::ADD, hidden);
  });
}
