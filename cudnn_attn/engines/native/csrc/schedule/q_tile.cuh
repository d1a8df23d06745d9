// A Q work tile, as the forward and the dQ kernel take it, and its range of KV blocks.

#pragma once

#include "../common/smem_tile.cuh"
#include "../score/dropout.cuh"
#include "block_sparse.cuh"

// With head_dim over 256, the two consumers take the same rows and half of the columns each.
constexpr int SLICES = HEAD_DIM > 256 ? 2 : 1, QUERY_TILES = WARPGROUPS / SLICES;

// One consumer's 64 rows. Under GQA, consumers take the same rows of different heads.
struct QTile {
  int row, head;

  INLINE int last() const { return row + 63; }
  INLINE int of_thread(int half) const { return row + thread_row() + 8 * half; }

  INLINE QTile(const Params &p, const WorkTile &work, int number) {
    const bool by_head = p.tiling.heads > 1;
    number += rank_in_cluster();
    row = work.start + (by_head ? 0 : 64 * number);
    head = by_head ? work.unit * QUERY_TILES * CLUSTER + number : work.unit;
  }

  INLINE GmemTile in(const Strides &strides, const WorkTile &work, int first_column, int d) const {
    const i64 offset = strides.of(work.entry, work.sequence.q_start + row, head) + first_column;
    return {offset, strides.token, work.sequence.q_len - row, d - first_column};
  }

  // Stores a row's LSE and its largest score, and returns the factor of its output.
  template <class Softmax>
  INLINE float finish_row(const Params &p, const WorkTile &work, const Softmax &softmax, int half, float sink,
                          bool has_lse = true) const {
    float factor;
    const float lse = softmax.finish(half, sink, factor);
    const int own = of_thread(half);
    const auto offset = [&] { return p.problem.lse.of(work.entry, work.sequence.q_start + own, head); };
    if (has_lse && p.tensors.lse && own < work.sequence.q_len && thread_column() == 0)
      p.tensors.lse[offset()] = lse;
    softmax.report_max_score(half, p.extras.max_scores + offset(), own < work.sequence.q_len);
    return factor * dropout_gain(p);
  }
};

// With ALIGNS_BLOCKS a block starts at a multiple of BLOCK, so it may cover keys that no row sees. Those are
// not read.
struct KvBlock : Block {
  int2 unseen;

  INLINE bool has(int key) const {
    return key < past && !(ALIGNS_BLOCKS && key >= unseen.x && key < unseen.y);
  }
  INLINE bool has_all() const {
    return first + BLOCK <= past && !(ALIGNS_BLOCKS && first < unseen.y && first + BLOCK > unseen.x);
  }
};

// The KV blocks of the sink tokens, and then those of the band. They hold no key that is hidden from every
// row of the work tile, but for one with dropout. There is always one block, though it may be empty.
struct KvBlockRange {
  static constexpr bool IS_SPARSE = false;
  int begin, end, sinks_end, sink_blocks, count;
  int2 unseen;

  KvBlockRange() = default;
  INLINE KvBlockRange(const Params &p, const WorkTile &work)
      : KvBlockRange(p, work, work.start, work.start + p.tiling.tokens) {}

  INLINE KvBlockRange(const Params &p, const WorkTile &work, int first_query, int past_query) {
    end = max(min(min(past_query, work.sequence.q_len) + work.high, work.past_key), 0);
    begin = min(max(first_query + work.low, work.first_key), end);
    unseen = {p.problem.sink_tokens, begin};
    if (ALIGNS_BLOCKS && begin < end) begin -= u32(begin) % BLOCK;
    if (HAS_DROPOUT) begin &= ~1;
    sinks_end = p.problem.sink_tokens;
    if (begin <= sinks_end) begin = sinks_end = 0;
    sink_blocks = ceil_div(sinks_end, BLOCK);
    count = max(sink_blocks + ceil_div(end - begin, BLOCK), 1);
  }

  // Narrows it to one KV split of `shares`. The first has the sink tokens.
  INLINE void keep_share(int share, int shares) {
    const int keys = ceil_div(ceil_div(end - begin, BLOCK), shares) * BLOCK;
    begin = min(begin + share * keys, end);
    end = min(begin + keys, end);
    sink_blocks = share ? 0 : sink_blocks;
    count = max(sink_blocks + ceil_div(end - begin, BLOCK), 1);
  }

  INLINE KvBlock operator[](int i) const {
    return i < sink_blocks ? KvBlock{{i * BLOCK, sinks_end}, unseen}
                           : KvBlock{{begin + (i - sink_blocks) * BLOCK, end}, unseen};
  }

  INLINE KvBlock at(int i, int) const { return (*this)[i]; }
};

// A work tile has several heads only if they share their tile maps.
INLINE BlockSparseIterator<QUERIES> sparse_kv_blocks(const Params &p, const WorkTile &work) {
  const KvBlockRange band(p, work);
  return {p, work, QTile(p, work, 0).head, band.sinks_end, band.begin, band.end};
}

// For the producer: calls `load` on each KV block, in descending order.
template <class Load>
INLINE void for_each_kv_block(const Params &p, const WorkTile &work, Load load) {
  if constexpr (IS_BLOCK_SPARSE) {
    sparse_kv_blocks(p, work).for_each([&](const Block &block) { load(KvBlock{block}); });
    if (!work.sparse_blocks) load(KvBlock{});
  } else {
    const KvBlockRange blocks(p, work);
    NO_UNROLL
    for (int i = blocks.count - 1; i >= 0; --i) load(blocks[i]);
  }
}

// The same blocks on a consumer's side, which learns of each once its stage is full.
struct SparseKvBlocks {
  static constexpr bool IS_SPARSE = true;
  const StageBlocks &steps;
  int count;

  INLINE KvBlock at(int, int stage) const { return {steps.of_stages[stage]}; }
};

INLINE auto kv_blocks_of(const Params &p, const WorkTile &work, const StageBlocks &steps) {
  if constexpr (IS_BLOCK_SPARSE)
    return SparseKvBlocks{steps, max(work.sparse_blocks, 1)};
  else
    return KvBlockRange(p, work);
}
