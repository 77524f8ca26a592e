// The attention of a few queries over one tile of one KV head, with an online softmax.
//
// A tile's result depends only on the query and the tile. Tiles begin at fixed positions and are
// merged in order, so a result has the same bits however the prompt was chunked or the work was
// divided among threads.
#pragma once

#include "abi.h"
#include "kv.h"
#include "prefetch.h"

// The running state of an online softmax, and its weighted sum of values. Logits are in base 2.
struct OnlineSoftmax {
  static constexpr int HEADER = LANES;
  float* data;

  float& max_logit() const { return data[0]; }
  float& weight_sum() const { return data[1]; }  // A weight is 2 ** (logit - max_logit).
  float* sum() const { return data + HEADER; }

  void clear(int dim) const {
    std::fill_n(data, HEADER + dim, 0.f);
    max_logit() = -INFINITY;
  }

  struct Rescale {
    float ours = 1, theirs = 0;
    INLINE void apply(float* sum, Floats other) const { store(sum, fma(load(sum), splat(ours), other * theirs)); }
  };

  // Merges another softmax's maximum and weight sum. Returns the factors for merging their sums of values.
  Rescale merge_stats(float other_max, float other_weight_sum) const {
    if (other_max == -INFINITY) return {};
    const float lesser = std::exp2(-std::abs(max_logit() - other_max));
    const Rescale rescale = other_max > max_logit() ? Rescale{lesser, 1} : Rescale{1, lesser};
    max_logit() = std::max(max_logit(), other_max);
    weight_sum() = weight_sum() * rescale.ours + other_weight_sum * rescale.theirs;
    return rescale;
  }

  void merge(OnlineSoftmax other, int dim) const {
    const Rescale rescale = merge_stats(other.max_logit(), other.weight_sum());
    for (int d = 0; d < dim; d += LANES) rescale.apply(sum() + d, load(other.sum() + d));
  }
};

struct Query {
  float scale;
  float rest;      // for MLA, the extra scale of the dimensions after the latent
  int first, end;  // the positions that it attends to
  const uint32_t* visible;  // for each block, a bit for each of those that an indexer chose; null for all
  const float* bias;        // what multiplies the rows of `Attention::bias_table`, if there is one
};

// The blocks of one tile that some query attends to.
template <class Element>
struct Tile {
  int start, length;  // the first position, which begins a block, and the number of positions
  KvBlock<Element> blocks[TILE_BLOCKS];
  const Element* values[TILE_BLOCKS];
  bool is_skipped[TILE_BLOCKS];  // No query has chosen any of the block's positions.
};

template <class Element, int Rows>
class TileAttention {
  using Block = KvBlock<Element>;
  using Operand = OperandOf<Element>;

 public:
  // How many times one `run` calls its prefetcher's `fetch`.
  static int fetches(const Tile<Element>& tile, HeadWidths widths) {
    const int blocks = std::count(tile.is_skipped, tile.is_skipped + ceil_div(tile.length, BLOCK), false);
    return blocks * (widths.key + widths.value) / PANEL;
  }

  TileAttention(const Attention& attention, const Tile<Element>& tile, HeadWidths widths,
                Prefetcher<TILE_BLOCKS>& prefetcher)
      : attention_(attention),
        tile_(tile),
        prefetcher_(prefetcher),
        key_dim_(widths.key),
        dim_(widths.value),
        blocks_(ceil_div(tile.length, BLOCK)),
        width_(blocks_ * BLOCK) {}

  // `vectors` is [Rows][key width], and `softmaxes` holds one `OnlineSoftmax` for each row.
  void run(const Query* queries, const Operand* vectors, float* softmaxes) {
    compute_logits(queries, vectors, 0, dim_);
    if (dim_ < key_dim_) compute_logits(queries, vectors, dim_, key_dim_);
    for (int b = 0; b < blocks_; b++) std::memcpy(value_scales_ + b * BLOCK, tile_.blocks[b].value_scales(), 4 * BLOCK);
    std::fill(value_scales_ + tile_.length, value_scales_ + width_, 0.f);
    if (attention_.bias_table)
      for (int r = 0; r < Rows; r++) add_position_bias(logits_[r], queries[r]);
    if (queries->visible)
      for (int r = 0; r < Rows; r++) hide_unchosen(logits_[r], queries[r]);
    for (int r = 0; r < Rows; r++)
      to_weights(r, queries[r], OnlineSoftmax{softmaxes + r * (OnlineSoftmax::HEADER + dim_)});
    add_values(softmaxes);
  }

 private:
  // Sums over dimensions that share a scale: all of a key, or one of the two parts of an MLA key.
  __attribute__((noinline)) void compute_logits(const Query* queries, const Operand* vectors, int from, int to) {
    const int stride = key_dim_;
    for (int token = 0; token < width_; token += PANEL) {
      if (tile_.is_skipped[token / BLOCK]) continue;
      const Block block = tile_.blocks[token / BLOCK];
      const int slot = token % BLOCK;
      typename Block::Sums sums[Rows][2] = {};
      for (int d = from; d < to; d += DEPTH) {
        prefetcher_.fetch();
        Block::matmul(sums, vectors + d, stride, block.keys(slot) + d * PANEL);
      }
      const float* scales = (from ? block.rest_scales() : block.key_scales()) + slot;
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < 2; v++) {
          float* logits = logits_[r] + token + v * LANES;
          const Floats part = to_floats(sums[r][v]) * load(scales + v * LANES);
          store(logits, from ? fma(part, splat(queries[r].rest), load(logits)) : part);
        }
    }
  }

  // The logits still lack the query's scale, so the bias is divided by that.
  __attribute__((noinline)) void add_position_bias(float* logits, Query query) const {
    const int extent = attention_.bias_extent, distance = query.end - 1 - tile_.start;  // to the tile's first key
    if (distance < 0 || distance >= extent + TILE) return;
    const float* table = attention_.bias_table + TILE + extent - 1 - distance;
    const Floats factor = splat(LOG2_E / query.scale);
    constexpr int VECTORS = BLOCK / LANES;
    for (int i = 0; i < width_; i += BLOCK) {
      Floats sums[VECTORS] = {};
      for (int d = 0; d < attention_.bias_dim; d++)
        UNROLL for (int v = 0; v < VECTORS; v++)
          sums[v] = fma(splat(query.bias[d]), load(table + d * (extent + 2 * TILE) + i + v * LANES), sums[v]);
      UNROLL for (int v = 0; v < VECTORS; v++)
        store(logits + i + v * LANES, fma(sums[v], factor, load(logits + i + v * LANES)));
    }
  }

  void hide_unchosen(float* logits, Query query) const {
    for (int i = 0; i < width_; i += LANES) {
      const Ints word = splat_word(query.visible + (tile_.start + i) / BLOCK);
      store(logits + i, word >> (lane_numbers() + i % BLOCK) & 1 ? load(logits + i) : splat(-INFINITY));
    }
  }

  // Turns a row of logits, which still lack the query's scale, into the weights of the values.
  INLINE void to_weights(int r, Query query, OnlineSoftmax softmax) {
    float* logits = logits_[r];
    const int width = width_;
    std::fill(logits, logits + std::clamp(query.first - tile_.start, 0, width), -INFINITY);
    std::fill(logits + std::clamp(query.end - tile_.start, 0, width), logits + width, -INFINITY);
    Floats maxima = splat(-INFINITY);
    for (int i = 0; i < width; i += PANEL) maxima = max(maxima, max(load(logits + i), load(logits + i + LANES)));
    const float max_logit = max_of(maxima) * query.scale;
    const Floats shift = splat(max_logit == -INFINITY ? 0 : -max_logit);
    Floats weight_sum{}, max_weight{};
    for (int i = 0; i < width; i += LANES) {
      const Floats weights = exp2(fma(load(logits + i), splat(query.scale), shift));
      const Floats scaled = weights * load(value_scales_ + i);
      weight_sum += weights;
      max_weight = max(max_weight, scaled);
      store(logits + i, scaled);
    }
    weight_scales_[r] = Block::encode(logits, width, max_of(max_weight), WEIGHT_PEAK, weights_[r]);
    rescales_[r] = softmax.merge_stats(max_logit, sum_of(weight_sum));
  }

  __attribute__((noinline)) void add_values(float* softmaxes) {
    for (int d = 0; d < dim_; d += PANEL) {
      typename Block::Sums sums[Rows][2] = {};
      for (int b = 0; b < blocks_; b++) {
        if (tile_.is_skipped[b]) continue;
        // An unused slot has no weight, but a float there must not even be multiplied by zero.
        const int depth = Block::QUANTIZED ? BLOCK : std::min(BLOCK, tile_.length - b * BLOCK);
        prefetcher_.fetch();
        Block::matmul(sums, weights_[0] + b * BLOCK, TILE, tile_.values[b] + d * BLOCK, depth);
      }
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < 2; v++) {
          float* sum = OnlineSoftmax{softmaxes + r * (OnlineSoftmax::HEADER + dim_)}.sum() + d + v * LANES;
          rescales_[r].apply(sum, to_floats(sums[r][v]) * weight_scales_[r]);
        }
    }
  }

  const Attention& attention_;
  const Tile<Element>& tile_;
  Prefetcher<TILE_BLOCKS>& prefetcher_;
  const int key_dim_, dim_, blocks_, width_;  // `dim_` is of a value
  alignas(64) float logits_[Rows][TILE], value_scales_[TILE];
  alignas(64) Operand weights_[Rows][TILE];
  float weight_scales_[Rows];
  OnlineSoftmax::Rescale rescales_[Rows];
};
