// The structs that Python passes to the kernels. library.py mirrors them field for field.
#pragma once

#include <cstdint>

// The first five are precisions of a model. The rest are only formats of a single layer.
enum class Precision : int32_t {
  INT4, INT8, FLOAT32, BFLOAT16, FLOAT16, FP8, FP4, FP4_BY_INT8, BLOCKS, BLOCKS_BY_INT8
};

struct BlockCodec;

// A matrix of quantized blocks, stored row by row.
struct BlockMatrix {
  const BlockCodec* codec;   // from `find_block_codec`
  const uint8_t* data;
  int64_t stride;            // in bytes, from one stored row to the next
  const int32_t* row_order;  // the stored row of each of `rows`, or null
  const uint32_t* codebook;  // for the types that have one
  int32_t rows;
  float global_scale;
};

struct Linear {
  void* weights;      // packed as linear.h describes, or an array of `BlockMatrix`
  const float* bias;  // or null
  int32_t outputs, inputs;
  Precision precision;
  const int32_t* input_order;  // the input that each stored column multiplies, or null; only for blocks
};

// `Activation` in specs/spec.py gives the formula.
struct Activation {
  float limit, alpha, offset, cubic, gate_softcap, up_softcap;
};

// Within a layer, all the gates and ups have one shape and precision, and so do all the downs.
struct Expert {
  Linear gate, up, down;
};

struct FusedMoe {
  const Expert* experts;
  int32_t count;
  Activation activation;
};

struct Norm {
  const float* weight;  // null for no normalization
  float epsilon;
};

enum class Scoring : int32_t { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

struct Router {
  Linear logits;                // of each expert, and then of the shared expert's gate, if it has one
  const float* selection_bias;  // [experts], or null
  int32_t experts, top_k, groups, top_groups;
  Scoring scoring;
  int32_t renormalize;
  float scale;
  Norm norm;                   // of the router's input, if that is not the experts' own
  const float* expert_scales;  // [experts]: each multiplies its expert's weight; or null
};

struct Attention {
  int32_t layer, query_heads, kv_heads, head_dim;
  int32_t window;  // the sliding window, in tokens, counting the query's own
  int32_t latent;  // for MLA, or 0: no values are stored, and this much of each key is its value
  float scale;     // multiplies the attention logits
  Norm query_norm, key_norm;
  const float* sinks;  // [query_heads], or null
  int32_t is_gated;    // Each query head is followed by a sigmoid gate for its output.
  Norm value_norm;
  int32_t reads_only;       // Only queries are given, and another layer has stored the KV.
  int32_t has_token_sinks;  // Each token brings its own sinks.
  // For a relative position bias, or null: [bias_dim, TILE + bias_extent + TILE]. The middle of a row runs from
  // the greatest distance down to 0, and the rest is zeros.
  const float* bias_table;
  int32_t bias_dim, bias_extent;
};

struct Step {
  const int32_t* positions;     // [tokens], consecutive within a sequence
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* block_tables;  // [sequences, table_width]
  const float* rotation;        // [tokens, rotated]: RoPE's cosines, then its sines; or null
  char* pool;
  int64_t block_stride, layer_stride;  // in bytes
  int32_t tokens, sequences, table_width;
  int32_t rotated;  // how many of a head's first dimensions RoPE turns
  const uint32_t* visible;  // [tokens, table_width]: a bit for each position that a token may attend to; or null
};

struct DeltaNet {
  int32_t key_heads, key_dim, value_heads, value_dim, taps;
  int32_t is_interleaved;    // The projections are ordered by key head first, and then by part.
  const float* convolution;  // [taps, channels]
  const float *decay_rates, *dt_bias;  // [value_heads]
  Norm norm;
  int32_t gate_is_sigmoid;  // Otherwise the output's gate is SiLU.
};

// A step, for a layer whose state lies in slots.
struct StateStep {
  const int32_t* positions;     // [tokens]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* slots;         // [sequences], all different
  const uint8_t* is_deferred;   // [sequences]: such a sequence's slot is read, but not updated
  float *conv_states, *recurrent_states;
  int64_t conv_stride, recurrent_stride;  // in floats, from one slot to the next
  int32_t tokens, sequences;
};

struct Queries {
  const float* values;  // [tokens, heads, dim]
  int32_t tokens, heads, dim;
};

// Contiguous rows of floats, as wide as a query.
struct StoredRows {
  const void* data;
  Precision precision;
};

struct Selection {
  StoredRows entries;
  const int64_t* indices;  // [tokens, width]; padding is -1
  int32_t width;
};

struct Convolution {
  const float* weights;  // [taps, channels], with the newest tap first
  int32_t taps, channels, heads;
  float scale;
};

// `RelativeAttentionSpec` in specs/spec.py explains these.
struct RelativeHeads {
  const float *query_scale, *bias_scale;
  int32_t query_heads, kv_heads, dim, bias_dim;
  float clip, bias_clip;
};
