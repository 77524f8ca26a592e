// The matmul of quantized blocks, which are read where they lie: in a mapped GGUF file, say.
//
// A type's decoder (block_types.h) turns a vector's rows into one common layout. So a model takes no
// more memory than its file, nothing is copied as it loads, and all types share two matmuls:
//
//   fused   A few tokens, as in decode, multiply each span of codes while it is in registers.
//   tiled   For more tokens, 256 inputs of a panel's rows are decoded into the L1 cache, where each
//           tile of tokens then uses them.
//
// The matrices of one layer may have different types. In both matmuls an output sums its parts in
// order, so a token's result has the same bits whatever else is in the batch.
#pragma once

#include <string_view>

#include "block_types.h"
#include "integer_blocks.h"
#include "linear.h"

constexpr int CHUNK = 256;  // inputs that are decoded at a time
constexpr int SPAN_WORDS = SPAN / 4;
constexpr int INTO_L1 = 3, INTO_L2 = 2;  // as `__builtin_prefetch` has them
// With more tokens than this, it pays that a tile loads each input once for two vectors of rows.
constexpr int FUSED_TOKENS = 8;

// Up to CHUNK inputs of one vector of rows.
struct DecodedChunk {
  Bits codes[CHUNK / 4];
  Affine parts[CHUNK / 16];

  // The weights of one input, exactly.
  INLINE Floats weights(int input, int part) const {
    const Bits high = codes[input / 4] << (24 - input % 4 * 8);
    return fma(parts[part].scale, to_floats(BYTE_OFFSET ? Ints(high >> 24) : Ints(high) >> 24), -parts[part].minimum);
  }
};

using DecodedPanel = DecodedChunk[2];

// One token's SPAN inputs, in int8. Each sum is negated and scaled, ready to multiply a minimum.
struct SpanInput {
  int8_t values[SPAN];
  float scale, sum, half_sums[2];
};

struct BlocksByInt8 {
  static constexpr int ROWS = LANES == 8 ? 4 : 6;

  struct Input {
    SpanInput spans[GROUP / SPAN];
  };

  static INLINE void encode(Group group, Input& input) {
    constexpr int VECTORS = SPAN / LANES;
    UNROLL for (int s = 0; s < GROUP / SPAN; s++) {
      SpanInput& span = input.spans[s];
      Floats peak{}, sums[2] = {};
      UNROLL for (int i = 0; i < VECTORS; i++) peak = max(peak, abs(group.at[s * VECTORS + i]));
      span.scale = std::max(max_of(peak) / 127, MIN_SCALE);
      UNROLL for (int i = 0; i < VECTORS; i++) {
        const Floats values = rounded(group.at[s * VECTORS + i] * (1 / span.scale));
        store_rounded(span.values + i * LANES, values);
        sums[2 * i / VECTORS] += values;
      }
      const float first = sum_of(sums[0]), second = sum_of(sums[1]);
      span.sum = -span.scale * (first + second);
      span.half_sums[0] = -span.scale * first, span.half_sums[1] = -span.scale * second;
    }
  }
};

// Sums the products of one part's codes and `Rows` tokens' inputs.
//
// Where sums are 16 bits wide, only a `Run` of words fits one. A `Run` of 0 means that not even one
// does, so each code is multiplied as two nibbles.
template <int Part, int Run, int Rows, int Vectors>
INLINE void part_products(Ints (&products)[Rows][Vectors], const Bits* const (&words)[Vectors],
                          const int8_t* const (&values)[Rows]) {
  constexpr int WORDS = Part / 4, STEP = Run ? Run : WORDS;
  UNROLL for (int nibble = 0; nibble < (Run ? 1 : 2); nibble++)
    UNROLL for (int first = 0; first < WORDS; first += STEP) {
      Ints sums[Rows][Vectors] = {};
      UNROLL for (int i = first; i < first + STEP; i++) {
        Ints codes[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++)
          codes[v] = in_register(Ints(Run ? words[v][i] : fields(words[v][i], 4 * nibble, 4)));
        UNROLL for (int r = 0; r < Rows; r++) {
          const int8_t* four = values[r] + 4 * i;
          if constexpr (Vectors == 1) sums[r][0] = dot_bytes_at(sums[r][0], codes[0], four);
          else UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = dot_bytes(sums[r][v], codes[v], splat_word(four));
        }
      }
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < Vectors; v++) products[r][v] += widen(sums[r][v]) << 4 * nibble;
    }
}

// Adds to a total one part's products, and what its minimum takes away. `half` says which part of its span it is.
template <int Part>
INLINE Floats add_part(Floats total, Ints products, const Affine& part, const SpanInput& input, int half) {
  total = fma(part.minimum, splat(Part == SPAN ? input.sum : input.half_sums[half]), total);
  return fma(to_floats(products), part.scale * input.scale, total);
}

using PanelTotals = Floats[2];

// `upcoming` are the inputs of the next call. They lie too far from these for the CPU to prefetch them by itself.
template <int Part, int Run, int Rows>
__attribute__((noinline)) void add_chunk_tile(const DecodedPanel& panel, int spans, const BlocksByInt8::Input* inputs,
                                              const BlocksByInt8::Input* upcoming, PanelTotals* out) {
  constexpr int SPAN_BYTES = BlocksByInt8::ROWS * sizeof(SpanInput);
  Floats totals[Rows][2];
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int v = 0; v < 2; v++) totals[r][v] = out[r][v];
  for (int s = 0; s < spans; s++) {
    if constexpr (Rows > 2)
      UNROLL for (int byte = 0; byte < SPAN_BYTES; byte += CACHE_LINE)
        __builtin_prefetch(reinterpret_cast<const char*>(upcoming) + s * SPAN_BYTES + byte);
    const BlocksByInt8::Input* group = inputs + s / 2 * BlocksByInt8::ROWS;
    UNROLL for (int half = 0; half < SPAN / Part; half++) {
      const int part = s * (SPAN / Part) + half;
      const int8_t* values[Rows];
      UNROLL for (int r = 0; r < Rows; r++) values[r] = group[r].spans[s % 2].values + half * Part;
      Ints products[Rows][2] = {};
      const Bits* const words[2] = {panel[0].codes + part * (Part / 4), panel[1].codes + part * (Part / 4)};
      part_products<Part, Run>(products, words, values);
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < 2; v++)
          totals[r][v] = add_part<Part>(totals[r][v], products[r][v], panel[v].parts[part], group[r].spans[s % 2], half);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int v = 0; v < 2; v++) out[r][v] = totals[r][v];
}

// The inputs that one decoded chunk multiplies.
struct ChunkInputs {
  const PackedInputs& inputs;
  int first_token, tokens, first_input, count;

  template <class Input>
  const Input* at(int token, int input = 0) const {
    return reinterpret_cast<const Input*>(inputs.at(first_token + token, (first_input + input) / GROUP));
  }
};

template <int Part, int Run>
void add_tiled(const DecodedPanel& panel, const ChunkInputs& chunk, PanelTotals* totals) {
  using Input = BlocksByInt8::Input;
  constexpr int ROWS = BlocksByInt8::ROWS;
  const Input* inputs = chunk.at<Input>(0);
  const Input* const next_chunk = inputs + CHUNK / GROUP * ROWS;
  for (int t = 0; t < chunk.tokens; t += ROWS) {
    const Input* next_tile = inputs + chunk.inputs.groups * ROWS;
    with_constant<ROWS>(chunk.tokens - t, [&](auto rows) {
      add_chunk_tile<Part, Run, decltype(rows)::value>(panel, chunk.count / SPAN, inputs,
                                                       t + ROWS < chunk.tokens ? next_tile : next_chunk, totals + t);
    });
    inputs = next_tile;
  }
}

// For float32 activations, which only exact comparisons and `--quantize none` ask for.
inline void add_by_floats(const DecodedPanel& panel, int part, const ChunkInputs& chunk, PanelTotals* totals) {
  for (int first = 0; first < chunk.count; first += GROUP) {
    Float32::Weights weights{};
    for (int i = first; i < std::min(first + GROUP, chunk.count); i++)
      for (int v = 0; v < 2; v++) store(weights.rows[i - first].at + v * LANES, panel[v].weights(i, i / part));
    for (int t = 0; t < chunk.tokens; t += Float32::ROWS)
      with_constant<Float32::ROWS>(chunk.tokens - t, [&](auto rows) {
        Floats tile[decltype(rows)::value][2];
        std::memcpy(tile, totals + t, sizeof tile);
        Float32::accumulate(tile, weights, chunk.at<FloatInput>(t, first));
        std::memcpy(totals + t, tile, sizeof tile);
      });
  }
}

// Takes a decoder's spans, and stores them in a chunk.
struct SpanStore {
  Bits* codes;
  Affine* parts;

  template <class Word, class... Parts>
  INLINE void operator()(const Word& word, const Parts&... span_parts) {
    UNROLL for (int i = 0; i < SPAN_WORDS; i++) *codes++ = word(i);
    ((*parts++ = span_parts), ...);
  }
};

// One token's first group of inputs. Its next group is a tile's tokens further on.
using TokenInputs = const BlocksByInt8::Input*;

// Takes a decoder's spans, and adds each one's products to the totals of a few tokens.
template <int Part, int Run>
struct SpanMatmul {
  const TokenInputs* tokens;
  int count;
  Floats* totals;
  size_t first_group;  // of the chunk
  unsigned span = 0;

  template <class Word, class... Parts>
  INLINE void operator()(const Word& word, const Parts&... span_parts) {
    const Affine parts[SPAN / Part] = {span_parts...};
    Bits codes[SPAN_WORDS];
    UNROLL for (int i = 0; i < SPAN_WORDS; i++) codes[i] = word(i);
    int t = 0;
    do {
      const SpanInput& input = tokens[t][(first_group + span / 2) * BlocksByInt8::ROWS].spans[span % 2];
      Floats total = totals[t];
      UNROLL for (int half = 0; half < SPAN / Part; half++) {
        const Bits* const words[1] = {codes + half * Part / 4};
        const int8_t* const values[1] = {input.values + half * Part};
        Ints products[1][1] = {};
        part_products<Part, Run>(products, words, values);
        total = add_part<Part>(total, products[0][0], parts[half], input, half);
      }
      totals[t] = in_order(total);  // Otherwise the compiler would gather all the spans' prefetches in one burst.
    } while (++t < count);
    span++;
  }
};

// One vector of a matrix's rows, and the rows to prefetch while it is decoded.
//
// The next rows are prefetched as they are stored, in a few long streams (prefetch.h). Memory delivers that
// faster than a little of every row at a time, which is how they are decoded.
struct VectorRows {
  // With AVX2, decoding is the limit, and one stream takes the fewest instructions.
  static constexpr int STREAMS = LANES == 16 ? 4 : 1, STREAM_ROWS = LANES / STREAMS;

  const BlockMatrix& matrix;
  const uint8_t *const *own, *const *next;
  int row_bytes;
  int prefetched_bytes = 0;  // of the row that each stream has reached. The first stream's is at `next`.

  // For rows that no earlier vector has prefetched.
  void prefetch_own() const {
    for (int row = 0; row < LANES; row++)
      for (int byte = 0; byte < row_bytes; byte += CACHE_LINE) __builtin_prefetch(own[row] + byte);
  }

  // Decodes `count` inputs of one chunk, and prefetches as many bytes as it reads. Each span prefetches its
  // share, because AMD's Zen 5 drops the prefetches of a burst.
  template <class Type, int Locality, class Emit>
  INLINE void decode(int first_input, int count, Emit emit) {
    constexpr int BLOCK_SHARE = STREAM_ROWS * Type::BYTES, SPANS = Type::INPUTS / SPAN;
    constexpr int BLOCK_LINES = STREAMS * ceil_div(BLOCK_SHARE, CACHE_LINE);
    const int block_count = Type::INPUTS == CHUNK ? 1 : count / Type::INPUTS;
    // A chunk's share may run past its row's end. That reaches the next row, unless the rows are reordered.
    const uint8_t* streams[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) streams[s] = next[s * STREAM_ROWS] + prefetched_bytes;
    for (prefetched_bytes += block_count * BLOCK_SHARE; prefetched_bytes >= row_bytes; next++)
      prefetched_bytes -= row_bytes;
    Blocks blocks{own, first_input / Type::INPUTS * Type::BYTES, matrix};
    for (int i = 0; i < block_count; i++, blocks.start += Type::BYTES) {
      int spans = 0, line = 0;
      auto prefetch_and_emit = [&](const auto&... span) INLINED {
        const int due = ++spans * BLOCK_LINES / SPANS;
        UNROLL for (; line < due; line++)
          __builtin_prefetch(streams[line % STREAMS] + i * BLOCK_SHARE + line / STREAMS * CACHE_LINE, 0, Locality);
        emit(span...);
      };
      Type::decode(blocks, prefetch_and_emit);
    }
  }
};

template <class Type>
__attribute__((flatten)) void decode_chunk(VectorRows& rows, int first_input, int count, DecodedChunk& chunk) {
  // Nothing is multiplied between these spans, so some of their prefetches are dropped. The chunk after next
  // is therefore asked for a second time.
  constexpr int BYTES = CHUNK / Type::INPUTS * Type::BYTES;
  if (const int start = (first_input / CHUNK + 2) * BYTES; start < rows.row_bytes)
    UNROLL for (int row = 0; row < LANES; row++)
      for (int byte = 0; byte < BYTES; byte += CACHE_LINE) __builtin_prefetch(rows.own[row] + start + byte, 0, INTO_L2);
  rows.decode<Type, INTO_L2>(first_input, count, SpanStore{chunk.codes, chunk.parts});
}

template <class Type, int Run>
__attribute__((flatten)) void fused_matmul(const VectorRows& vector, int width, const TokenInputs* tokens, int count,
                                           Floats* totals) {
  VectorRows rows{vector.matrix, vector.own, vector.next, vector.row_bytes};
  const auto add = [&](const TokenInputs* inputs, int number, Floats* sums) INLINED {
    for (int first = 0; first < width; first += CHUNK)
      rows.decode<Type, INTO_L1>(first, std::min(CHUNK, width - first),
                                 SpanMatmul<Type::PART, Run>{inputs, number, sums, size_t(first / GROUP)});
  };
  if (count > 1) {
    std::fill_n(totals, count, Floats{});
    return add(tokens, count, totals);
  }
  // A lone token gets a copy of the loop in which its total stays in a register.
  const TokenInputs token = *tokens;
  Floats total{};
  add(&token, 1, &total);
  *totals = total;
}

// What the matmuls need of a type of block, which is known only at run time.
struct BlockCodec {
  std::string_view name;
  int inputs, bytes, part;
  void (*decode_chunk)(VectorRows& rows, int first_input, int count, DecodedChunk& chunk);
  void (*add_tiled)(const DecodedPanel& panel, const ChunkInputs& chunk, PanelTotals* totals);
  void (*fused_matmul)(const VectorRows& vector, int width, const TokenInputs* tokens, int count, Floats* totals);
};

template <class Type>
constexpr BlockCodec codec_of(std::string_view name) {
  // A 16-bit sum gains two products from each word, of a code and an activation of at most 127.
  constexpr int WORDS = Type::PART / 4, FITTING = INT16_MAX / (2 * 127 * Type::LARGEST);
  constexpr int RUN = BYTE_SUMS_ARE_WIDE ? WORDS : std::min(WORDS, FITTING);
  static_assert(RUN == 0 || WORDS % RUN == 0);
  return {name, Type::INPUTS, Type::BYTES, Type::PART,
          decode_chunk<Type>, add_tiled<Type::PART, RUN>, fused_matmul<Type, RUN>};
}

#define CODEC(type) codec_of<type>(#type)
inline constexpr BlockCodec BLOCK_CODECS[] = {
    CODEC(Q4_0),    CODEC(Q4_1),  CODEC(Q5_0),    CODEC(Q5_1),   CODEC(Q8_0),   CODEC(Q2_K),  CODEC(Q3_K),
    CODEC(Q4_K),    CODEC(Q5_K),  CODEC(Q6_K),    CODEC(IQ4_NL), CODEC(IQ4_XS), CODEC(MXFP4), CODEC(NVFP4),
    CODEC(IQ3_XXS), CODEC(IQ3_S), CODEC(IQ2_XXS), CODEC(IQ2_XS), CODEC(IQ2_S),  CODEC(IQ1_S), CODEC(IQ1_M),
    CODEC(INT4_32_F16), CODEC(INT4_32_BF16), CODEC(INT4_32), CODEC(INT4_64), CODEC(INT4_128), CODEC(INT8_32),
    CODEC(INT8_64),
};

// The addresses of a panel's rows, from row `first` on, and of the next panel's. A row that the matrix lacks
// repeats the nearest that it has.
struct PanelRows {
  const BlockMatrix& matrix;
  const int row_bytes;
  const uint8_t* at[2 * PANEL];

  PanelRows(const BlockMatrix& matrix, int width, int first)
      : matrix(matrix), row_bytes(width / matrix.codec->inputs * matrix.codec->bytes) {
    if (!matrix.row_order && first >= 0 && first + 2 * PANEL <= matrix.rows) {
      // Nearly all panels take this loop, which is vectorized. The other costs a tenth of a narrow panel's time.
      const uint8_t* row = matrix.data + matrix.stride * first;
      for (int i = 0; i < 2 * PANEL; i++, row += matrix.stride) at[i] = row;
      return;
    }
    for (int i = 0; i < 2 * PANEL; i++) {
      const int row = std::clamp(first + i, 0, matrix.rows - 1);
      at[i] = matrix.data + matrix.stride * (matrix.row_order ? matrix.row_order[row] : row);
    }
  }

  // One of the panel's two vectors, which prefetches the rows `ahead` rows further on.
  VectorRows vector(int v, int ahead) const { return {matrix, at + v * LANES, at + v * LANES + ahead, row_bytes}; }
};

inline void fused_panel(const PanelRows& rows, const PackedInputs& inputs, Task task, PanelTotals* totals) {
  TokenInputs tokens[FUSED_TOKENS];
  for (int t = 0; t < task.tokens; t++) tokens[t] = reinterpret_cast<TokenInputs>(inputs.at(task.first_token + t));
  for (int v = 0; v < 2; v++) {
    Floats sums[FUSED_TOKENS];
    rows.matrix.codec->fused_matmul(rows.vector(v, LANES), inputs.width, tokens, task.tokens, sums);
    for (int t = 0; t < task.tokens; t++) totals[t][v] = sums[t];
  }
}

template <bool ByInt8>
void tiled_panel(const PanelRows& rows, const PackedInputs& inputs, Task task, PanelTotals* totals) {
  const BlockCodec& codec = *rows.matrix.codec;
  VectorRows vectors[2] = {rows.vector(0, PANEL), rows.vector(1, PANEL)};
  DecodedPanel panel;
  std::memset(totals, 0, task.tokens * sizeof *totals);
  for (int input = 0; input < inputs.width; input += CHUNK) {
    const ChunkInputs chunk{inputs, task.first_token, task.tokens, input, std::min(CHUNK, inputs.width - input)};
    for (int v = 0; v < 2; v++) codec.decode_chunk(vectors[v], input, chunk.count, panel[v]);
    if constexpr (ByInt8) codec.add_tiled(panel, chunk, totals);
    else add_by_floats(panel, codec.part, chunk, totals);
  }
}

// A `Linear` of blocks has as its weights an array of matrices, whose rows are its outputs, end to end.
template <bool ByInt8>
void block_matmul(const Linear& linear, const PackedInputs& inputs, Task task, Group* out) {
  PanelTotals totals[TASK_TOKENS];
  std::fill_n(out, task.tokens, Group{});
  const auto* matrix = static_cast<const BlockMatrix*>(linear.weights);
  for (int start = 0; start < linear.outputs; start += matrix++->rows)
    for (int column = 0; column < task.outputs; column += PANEL) {
      const int first = task.first_output + column - start;
      if (first <= -PANEL || first >= matrix->rows) continue;
      const PanelRows rows(*matrix, inputs.width, first);
      if (first <= 0) rows.vector(0, 0).prefetch_own();  // This matters because an expert has few panels.
      if (ByInt8 && task.tokens <= FUSED_TOKENS) fused_panel(rows, inputs, task, totals);
      else tiled_panel<ByInt8>(rows, inputs, task, totals);
      for (int v = 0; v < 2; v++) {  // A panel may span the end of one matrix and the start of the next.
        const Ints row = lane_numbers() + first + v * LANES, is_own = (row >= 0) & (row < matrix->rows);
        for (int t = 0; t < task.tokens; t++) {
          Floats& result = out[t].at[column / LANES + v];
          result = is_own ? totals[t][v] : result;
        }
      }
    }
}

inline void read_block_row(const Linear& linear, int output, float* row) {
  const auto* matrix = static_cast<const BlockMatrix*>(linear.weights);
  while (output >= matrix->rows) output -= matrix++->rows;
  const BlockCodec& codec = *matrix->codec;
  PanelRows rows(*matrix, linear.inputs, output);
  std::fill_n(rows.at + 1, LANES - 1, rows.at[0]);  // The other lanes' rows would only be read for nothing.
  VectorRows vector = rows.vector(0, 0);
  DecodedChunk chunk;
  for (int first = 0; first < linear.inputs; first += CHUNK) {
    const int count = std::min(CHUNK, linear.inputs - first);
    codec.decode_chunk(vector, first, count, chunk);
    for (int i = 0; i < count; i++) row[first + i] = chunk.weights(i, i / codec.part)[0];
  }
}

inline constexpr AnyFormat BLOCKS = any_format<Float32>(block_matmul<false>);
inline constexpr AnyFormat BLOCKS_BY_INT8 = any_format<BlocksByInt8>(block_matmul<true>);
