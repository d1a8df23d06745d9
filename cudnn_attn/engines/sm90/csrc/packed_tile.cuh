// An item of a serving step, and the mask, the scores and the results of its rows.

#pragma once

#include "query_item.cuh"
#include "scores.cuh"
#include "splits.cuh"

// The keys that these queries see. Drafts are not in the order of their positions, so a tile with one takes
// the window of the earliest draft, and every tile takes all the drafts' keys.
INLINE KeyBlocks key_blocks_of(const ServingParams &p, const Work &work, int first_query, int past_query) {
  if (HAS_DEPTHS) {
    const int drafts = p.tree.drafts;
    if (first_query >= work.sequence.q_len - drafts) first_query = p.tree.first_position(work.sequence);
    first_query = min(first_query, work.sequence.kv_len - drafts - work.low);
  }
  return {p.common, work, first_query, past_query};
}

// `start` is the tile's first row, and `unit` the key head.
struct SplitWork : Work {
  int split, splits;
  i64 partial;

  INLINE KeyBlocks key_blocks(const ServingParams &p) const {
    const Problem &problem = p.common.problem;
    KeyBlocks blocks = key_blocks_of(p, *this, problem.over_group(start), problem.over_group(start + p.common.tiling.tokens - 1) + 1);
    if (splits > 1) blocks.keep_share(split, splits);
    return blocks;
  }
};

INLINE SplitWork split_work(const ServingParams &p, const SplitSequence &sequence, u32 ticket) {
  const Tiling &tiling = p.common.tiling;
  const u32 entries = ceil_div(sequence.q_len * p.common.problem.group, tiling.tokens) * sequence.splits;
  const auto [rank, unit, _] = InSections(tiling, ticket - sequence.first_tile * tiling.units, entries, tiling.units);
  SplitWork work;
  work.sequence = sequence, work.unit = unit, work.locate(p.common);
  const SplitTile tile(p, sequence, rank, unit);
  work.start = tile.first_row, work.split = tile.split, work.splits = sequence.splits, work.partial = tile.partial;
  return work;
}

// A consumer's rows, of which the first is in query `row`.
struct PackedTile {
  int row, last_query;
  PackedRow own[2];

  // It has `count` rows from row `first` of its sequence on, and the thread those from `first + own_row`.
  INLINE PackedTile(const Problem &problem, const Work &work, u32 first, int count, int own_row) {
    row = problem.over_group(first), last_query = min(problem.over_group(first + count - 1), work.sequence.q_len - 1);
    UNROLL for (int half = 0; half < 2; ++half) own[half] = {problem, work.unit, first + own_row + 8 * half};
  }

  INLINE int last() const { return last_query; }
  INLINE int of_thread(int half) const { return own[half].query; }
};

// Each row has its own head and query, and over a cache in FP8 its own scale.
struct PackedScores : Scores<QUERIES> {
  int positions[2];  // of the thread's queries
  float slopes[2];
  float scales[2];  // from a dot product to a score in base 2, or with softcap to the argument of its tanh

  // `of_queries` are what `QueryScale` has divided the rows by.
  INLINE PackedScores(const ServingParams &p, const Work &work, const PackedTile &tile, const float (&of_queries)[2])
      : Scores(p.common, work, tile.own[0].head) {
    if (HAS_ALIBI) slopes[0] = slope, slopes[1] = Scores(p.common, work, tile.own[1].head).slope;
    UNROLL for (int half = 0; half < 2; ++half) {
      positions[half] = tile.of_thread(half) - (HAS_DEPTHS ? p.tree.lag(work.sequence, tile.of_thread(half), work.sequence.q_len) : 0);
      scales[half] = HAS_SOFTCAP ? over_cap : factor;
      if (!HAS_SCALES) continue;
      scales[half] *= of_queries[half] * p.k_scale.of(work.unit);
      if (scales[half] < 1e-30f) scales[half] = 1e-30f;  // as good as 0, and keeps -inf
    }
  }

  INLINE float factor_of(int half) const { return HAS_SOFTCAP ? factor : scales[half]; }

  template <int N>
  INLINE void cap(float (&dots)[N]) const {
    UNROLL for (int i = 0; i < N * HAS_SOFTCAP; ++i) dots[i] = fast_tanh(dots[i] * scales[half_of(i)]);
  }

  INLINE float of(float capped, int i, int, int key) const {
    const float distance = float(key + thread_column() - positions[half_of(i)] - origin) + column_of(i);
    return capped * factor_of(half_of(i)) - (HAS_ALIBI ? slopes[half_of(i)] * fabsf(distance) : 0);
  }
};

// The power of 2 that brings a row of q into the range of fp16, with the sign of the keys' scale. A quad
// holds the row. Each thread shows it its own numbers, and after `settle` converts them.
struct QueryScale {
  u32 largest = 0;  // two magnitudes
  float inverse;

  INLINE void see(const uint4 &eight) {
    const u32 pairs[] = {eight.x, eight.y, eight.z, eight.w};
    for (const u32 pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  }

  INLINE float settle(float k_scale) {
    const int exponent = min(max(__float_as_int(quad_max(widen(max(largest & 0xffff, largest >> 16)))) >> 23, 15), 254) - 14;
    inverse = copysignf(__int_as_float(254 - exponent << 23), k_scale);
    return copysignf(__int_as_float(exponent << 23), k_scale);
  }

  INLINE u32 to_f16(u32 pair) const { return pack<Format::f16>(widen(pair) * inverse, widen(pair >> 16) * inverse); }
  INLINE void convert(uint4 &eight) const { eight = {to_f16(eight.x), to_f16(eight.y), to_f16(eight.z), to_f16(eight.w)}; }
};

// Where a row of q is, or null if the sequence has no such query.
INLINE const char *find_query(const ServingParams &p, const Work &work, PackedRow row) {
  const i64 offset = work.entry * p.q.batch_stride + (work.sequence.q_start + row.query) * p.q.token_stride;
  return row.query < work.sequence.q_len ? p.q.data + offset + row.head * p.q.head_stride : nullptr;
}

// The logit that joins a row's softmax in this item, or -inf.
INLINE float sink_of(const ServingParams &p, const SplitWork &work, PackedRow row) {
  const float *const logits = p.common.tensors.sink_logits;
  return logits && !work.split ? logits[row.head] : -INFINITE;
}

// Stores the LSE of row `number` of the item, and calls `store(first element, is_real)` for its output.
template <class Store>
INLINE void store_results(const ServingParams &p, const SplitWork &work, PackedRow row, int number, float lse, Store store) {
  const Problem &problem = p.common.problem;
  const Tensors &tensors = p.common.tensors;
  const bool is_real = row.query < work.sequence.q_len, writes_lse = is_real && thread_column() == 0;
  if (work.splits > 1) {
    store(p.partial_outs + (work.partial + number) * problem.d_v, is_real);
    if (writes_lse) p.partial_lses[work.partial + number] = lse;
  } else {
    const int token = work.sequence.q_start + row.query;
    store(tensors.out + problem.out.of(work.entry, token, row.head), is_real);
    if (writes_lse && tensors.lse) tensors.lse[problem.lse.of(work.entry, token, row.head)] = lse;
  }
}
