// Paged attention for one layer: store the new KV, attend, and merge the splits' results.
//
// The queries that share a KV head are that head's rows, in the order [token][query head], so the
// KV is read once for all of them. A sequence with many rows, as in prefill, is divided into tasks
// by its rows. A sequence with few, as in decode, is divided by tiles of its context (split KV),
// and each tile gets a partial result. Partial results are merged whenever their buffer is full, so
// scratch memory doesn't grow with the context.
#pragma once

#include <vector>

#include "abi.h"
#include "scratch.h"
#include "softmax.h"
#include "threads.h"

struct AttentionScratch {
  Scratch queries, vectors, outputs, splits, buffers, latent_values;
};

template <class Element>
class PagedAttention {
  using Block = KvBlock<Element>;
  using Operand = OperandOf<Element>;
  static constexpr int ROWS = 6;                   // rows that are kept in registers at once
  static constexpr int TASK_ROWS = 8 * ROWS;       // rows that use a tile while it is in cache; at least one token's
  static constexpr int TASK_TOKENS = 16;           // tokens that one task stores or finishes
  static constexpr int BUFFERS = 3;                // head-sized buffers that a thread needs to store a token
  static constexpr size_t SPLIT_FLOATS = 1 << 18;  // room for partial results, for each thread

 public:
  PagedAttention(ThreadPool& threads, const Attention& attention, const Step& metadata, AttentionScratch& scratch)
      : threads_(threads),
        attention_(attention),
        metadata_(metadata),
        widths_(attention.head_dim, attention.latent),
        group_(attention.query_heads / attention.kv_heads),
        task_rows_(std::max(TASK_ROWS, group_)),
        softmax_size_(OnlineSoftmax::HEADER + widths_.value),
        split_capacity_(threads.count() * std::max(SPLIT_FLOATS, size_t(task_rows_) * softmax_size_)) {
    const size_t rows = size_t(metadata.tokens) * attention.query_heads;
    queries_ = scratch.queries.take<Query>(rows);
    vectors_ = scratch.vectors.take<Operand>(rows * widths_.key);
    outputs_ = scratch.outputs.take<float>(rows * softmax_size_);
    splits_ = scratch.splits.take<float>(split_capacity_);
    buffers_ = scratch.buffers.take<float>(size_t(threads.count()) * BUFFERS * widths_.key);
    if (widths_.latent)
      latent_values_ = scratch.latent_values.take<Element>(size_t(threads.count()) * TILE * widths_.value);
    for (int s = 0; s < metadata.sequences; s++)
      tables_.resize(metadata.query_starts[s + 1], metadata.block_tables + size_t(s) * metadata.table_width);
  }

  // Fills `out`, [tokens][heads * value's width], and calls `finished(token)` as each row is complete.
  template <class Finished>
  void run(const float* qkv, float* out, const Finished& finished) {
    for_each_token([&](int token, float* buffer) { store_token(token, qkv, buffer); });
    for (int s = 0; s < metadata_.sequences; s++)
      for (int head = 0; head < attention_.kv_heads; head++)
        queue_tasks(head, metadata_.query_starts[s], metadata_.query_starts[s + 1]);
    run_queued();
    for_each_token([&](int token, float*) {
      finish(token, qkv, out);
      finished(token);
    });
  }

 private:
  struct Task {
    const int32_t* table;
    size_t first_query;
    int head, rows, first_tile, end_tile;
    float* results;
  };

  // Some rows of consecutive tiles' partial results, `stride` floats apart, and their outputs.
  struct Merge {
    float *outputs, *splits;
    int rows, tiles, stride;
  };

  int first_visible(int position) const { return std::max(0, position - attention_.window + 1); }

  // Queues the work of one KV head for one sequence's tokens.
  void queue_tasks(int head, int first, int end) {
    if (first == end) return;
    const int rows = (end - first) * group_, stride = rows * softmax_size_;
    const int end_tile = metadata_.positions[end - 1] / TILE + 1;
    const size_t query = query_index(head, first);
    int tile = first_visible(metadata_.positions[first]) / TILE;
    // Tiles before `direct_end` accumulate straight into `outputs_`. Later ones are split KV.
    const int direct_end = rows <= task_rows_ ? tile + 1 : end_tile;
    for (int row = 0; row < rows; row += task_rows_)
      tasks_.push_back({tables_[first], query + row, head, std::min(task_rows_, rows - row), tile, direct_end,
                        output_of(query + row)});
    for (tile = direct_end; tile < end_tile;) {
      if (splits_used_ + stride > split_capacity_) run_queued();
      const int tiles = std::min<size_t>(end_tile - tile, (split_capacity_ - splits_used_) / stride);
      for (int row = 0; row < rows; row += ROWS)
        merges_.push_back({output_of(query + row), splits_ + splits_used_ + row * softmax_size_,
                           std::min(ROWS, rows - row), tiles, stride});
      for (int i = 0; i < tiles; i++, tile++, splits_used_ += stride)
        tasks_.push_back({tables_[first], query, head, rows, tile, tile + 1, splits_ + splits_used_});
    }
  }

  void run_queued() {
    threads_.parallel_for_with_thread(tasks_.size(), [&](int i, int thread) { attend(i, thread); });
    threads_.parallel_for(merges_.size(), [&](int i) {
      const Merge& merge = merges_[i];
      for (int tile = 0; tile < merge.tiles; tile++)
        for (int at = 0; at < merge.rows * softmax_size_; at += softmax_size_)
          OnlineSoftmax{merge.outputs + at}.merge({merge.splits + size_t(tile) * merge.stride + at}, widths_.value);
    });
    tasks_.clear();
    merges_.clear();
    splits_used_ = 0;
  }

  template <class Body>
  void for_each_token(const Body& body) {
    threads_.parallel_for_with_thread(ceil_div(metadata_.tokens, TASK_TOKENS), [&](int span, int thread) {
      for (int token = span * TASK_TOKENS; token < std::min(metadata_.tokens, (span + 1) * TASK_TOKENS); token++)
        body(token, buffers_ + size_t(thread) * BUFFERS * widths_.key);
    });
  }

  Block block(const int32_t* table, int head, int position) const {
    char* layer =
        metadata_.pool + table[position / BLOCK] * metadata_.block_stride + attention_.layer * metadata_.layer_stride;
    return {layer + head * Block::bytes(widths_), widths_};
  }

  size_t query_index(int head, int token) const { return (size_t(head) * metadata_.tokens + token) * group_; }
  float* output_of(size_t query) const { return outputs_ + query * softmax_size_; }

  // A token's row of `qkv` is as `AttentionParams.inputs` describes. This much of it is queries, gates, keys and values.
  int heads_width() const {
    const int kv = attention_.reads_only ? 0 : (widths_.latent ? 1 : 2) * attention_.kv_heads;
    return ((attention_.is_gated ? 2 : 1) * attention_.query_heads + kv) * attention_.head_dim;
  }

  const float* query_of(const float* qkv, int token, int head) const {
    const size_t width = heads_width() + attention_.query_heads * (attention_.bias_dim + attention_.has_token_sinks);
    return qkv + token * width + (attention_.is_gated ? 2 : 1) * head * attention_.head_dim;
  }

  const float* bias_of(const float* qkv, int token, int head) const {
    return query_of(qkv, token, 0) + heads_width() + head * attention_.bias_dim;
  }

  void norm_and_rope(const float* head, const Norm& norm, int token, int rotated, float* out) const {
    const int dim = attention_.head_dim, half = rotated / 2;
    const float scale = norm.weight ? 1 / std::sqrt(sum_of_squares(head, dim) / dim + norm.epsilon) : 1;
    auto normalized = [&](int i, int left) {
      const Floats x = load_tail(head + i, left);
      return norm.weight ? x * scale * load_tail(norm.weight + i, left) : x;
    };
    for (int i = rotated; i < dim; i += LANES) store_tail(out + i, normalized(i, dim - i), dim - i);
    if (!rotated) return;
    const float* rotation = metadata_.rotation + size_t(token) * rotated;
    for (int i = 0, left = half; left > 0; i += LANES, left -= LANES) {
      const Floats low = normalized(i, left), high = normalized(half + i, left);
      const Floats cos = load_tail(rotation + i, left), sin = load_tail(rotation + half + i, left);
      store_tail(out + i, low * cos - high * sin, left);
      store_tail(out + half + i, high * cos + low * sin, left);
    }
  }

  void store_query(size_t index, const float* query, int token, const float* bias) const {
    const int position = metadata_.positions[token];
    const uint32_t* visible = metadata_.visible ? metadata_.visible + size_t(token) * metadata_.table_width : nullptr;
    Operand* vector = vectors_ + index * widths_.key;
    const int split = widths_.value;
    const float scale = Block::encode_by_norm(query, split, vector);
    const float rest = widths_.latent ? Block::encode_by_norm(query + split, widths_.key - split, vector + split) : 0;
    queries_[index] = {scale * (attention_.scale * LOG2_E), rest / scale, first_visible(position), position + 1,
                       visible, bias};
  }

  void store_token(int token, const float* qkv, float* buffer) const {
    const int dim = attention_.head_dim, position = metadata_.positions[token];
    const float* keys = query_of(qkv, token, attention_.query_heads);
    float* value = buffer + widths_.key;
    Element* encoded = reinterpret_cast<Element*>(value + widths_.key);
    std::fill(value + dim, value + widths_.key, 0.f);
    const auto prepare = [&](const float* query_or_key, const Norm& norm) {
      norm_and_rope(query_or_key, norm, token, metadata_.rotated, buffer);
      std::fill(buffer + dim, buffer + widths_.key, 0.f);
      Block::spread_outliers(buffer, widths_.key);
    };
    for (int head = 0; head < attention_.kv_heads; head++) {
      for (int member = 0; member < group_; member++) {
        prepare(query_of(qkv, token, head * group_ + member), attention_.query_norm);
        store_query(query_index(head, token) + member, buffer, token, bias_of(qkv, token, head * group_ + member));
      }
      if (attention_.reads_only) continue;
      const Block target = block(tables_[token], head, position);
      prepare(keys + head * dim, attention_.key_norm);
      if (widths_.latent) {
        target.write_latent(position % BLOCK, buffer, encoded);
      } else {
        norm_and_rope(keys + (attention_.kv_heads + head) * dim, attention_.value_norm, token, 0, value);
        target.write(position % BLOCK, buffer, value, encoded);
      }
    }
  }

  // The part of tile `index` that some row of the task attends to.
  Tile<Element> find_tile(const Task& task, int index) const {
    const Query* queries = queries_ + task.first_query;
    Tile<Element> tile;
    tile.start = std::max(index * TILE, queries[0].first / BLOCK * BLOCK);
    tile.length = std::min((index + 1) * TILE, queries[task.rows - 1].end) - tile.start;
    bool is_any_chosen = false;
    for (int b = 0; b * BLOCK < tile.length; b++) {
      tile.blocks[b] = block(task.table, task.head, tile.start + b * BLOCK);
      tile.values[b] = tile.blocks[b].values();
      uint32_t chosen = !metadata_.visible;
      for (int row = 0; row < task.rows && !chosen; row++) chosen = queries[row].visible[tile.start / BLOCK + b];
      tile.is_skipped[b] = !chosen;
      is_any_chosen |= chosen != 0;
    }
    if (!is_any_chosen) tile.length = 0;
    return tile;
  }

  void transpose_values(Tile<Element>& tile, int thread) const {
    for (int b = 0; b * BLOCK < tile.length; b++) {
      Element* values = latent_values_ + (size_t(thread) * TILE + b * BLOCK) * widths_.value;
      tile.blocks[b].transpose_values(values);
      tile.values[b] = values;
    }
  }

  // A prefetcher that covers the whole tile in `calls` calls to `fetch`.
  Prefetcher<TILE_BLOCKS> prefetch_from(const Tile<Element>& tile, int calls) const {
    Prefetcher<TILE_BLOCKS> prefetcher{};
    if (tile.length <= 0) return prefetcher;
    int count = 0;
    for (int b = 0; b * BLOCK < tile.length; b++)
      if (!tile.is_skipped[b]) prefetcher.streams[count++] = tile.blocks[b].data;
    std::fill(prefetcher.streams + count, prefetcher.streams + TILE_BLOCKS, prefetcher.streams[count - 1]);
    prefetcher.step = ceil_div(Block::bytes(widths_), calls);
    return prefetcher;
  }

  void attend(size_t number, int thread) const {
    // A thread's next task is nearly always the one that follows.
    const Task &task = tasks_[number], &next = tasks_[std::min(number + 1, tasks_.size() - 1)];
    for (int row = 0; row < task.rows; row++) OnlineSoftmax{task.results + row * softmax_size_}.clear(widths_.value);
    for (int index = task.first_tile; index < task.end_tile; index++) {
      auto tile = find_tile(task, index);
      if (tile.length <= 0) continue;
      if (widths_.latent) transpose_values(tile, thread);
      const auto upcoming = index + 1 < task.end_tile ? find_tile(task, index + 1) : find_tile(next, next.first_tile);
      auto prefetcher =
          prefetch_from(upcoming, ceil_div(task.rows, ROWS) * TileAttention<Element, ROWS>::fetches(tile, widths_));
      for (int row = 0; row < task.rows; row += ROWS)
        with_constant<ROWS>(task.rows - row, [&](auto rows) {
          const size_t query = task.first_query + row;
          TileAttention<Element, decltype(rows)::value>(attention_, tile, widths_, prefetcher)
              .run(queries_ + query, vectors_ + query * widths_.key, task.results + row * softmax_size_);
        });
    }
  }

  void finish(int token, const float* qkv, float* out) const {
    const int dim = widths_.latent ? attention_.latent : attention_.head_dim;
    out += size_t(token) * attention_.query_heads * dim;
    const float* sinks = attention_.has_token_sinks ? bias_of(qkv, token, attention_.query_heads) : attention_.sinks;
    for (int head = 0; head < attention_.query_heads; head++, out += dim) {
      const OnlineSoftmax result{output_of(query_index(head / group_, token) + head % group_)};
      const float sink_factor = sinks ? result.merge_stats(sinks[head] * LOG2_E, 1).ours : 1;
      const float factor = sink_factor / result.weight_sum();
      for (int d = 0; d < dim; d += LANES) {
        Floats attended = load(result.sum() + d) * factor;
        if (attention_.is_gated) attended *= sigmoid(load_tail(query_of(qkv, token, head) + dim + d, dim - d));
        store_tail(out + d, attended, dim - d);
      }
    }
  }

  ThreadPool& threads_;
  const Attention& attention_;
  const Step& metadata_;
  const HeadWidths widths_;
  const int group_, task_rows_, softmax_size_;
  const size_t split_capacity_;
  size_t splits_used_ = 0;
  std::vector<const int32_t*> tables_;  // for each token, its sequence's block table
  std::vector<Task> tasks_;
  std::vector<Merge> merges_;
  Query* queries_;    // [KV head][token][head of the group]
  Operand* vectors_;  // in the same order, then [dimension]
  float* outputs_;    // in the same order, each an `OnlineSoftmax`
  float *splits_, *buffers_;
  Element* latent_values_ = nullptr;  // for MLA: [thread][a tile's values]
};
