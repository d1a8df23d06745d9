// PackGQA: a serving tile's rows are a sequence's queries times the heads of a GQA group. This has its KV
// range, its scores and its epilogue.

#pragma once

#include "../schedule/q_tile.cuh"
#include "../score/scores.cuh"
#include "mask_rows.cuh"

// The KV blocks that these queries see. Drafts are not sorted by position, so a tile with a draft starts at
// the earliest draft's window, and every tile takes all the drafts' keys.
INLINE KvBlockRange kv_blocks_of(const ServingParams &p, const WorkTile &work, int first_query,
                                 int past_query) {
  if (HAS_DEPTHS) {
    const int drafts = p.tree.drafts;
    if (first_query >= work.sequence.q_len - drafts) first_query = p.tree.first_position(work.sequence);
    first_query = min(first_query, work.sequence.kv_len - drafts - work.low);
  }
  return {p.common, work, first_query, past_query};
}

// `start` is the tile's first row, and `unit` the KV head.
struct PackGqaWork : WorkTile {
  int2 unmasked;  // keys that the mask shows to every row
};

struct SplitWorkTile : PackGqaWork {
  int split, splits;
  i64 partial;

  INLINE int first_query(const Params &p) const { return p.problem.over_group(start); }
  INLINE int past_query(const Params &p) const {
    return p.problem.over_group(start + p.tiling.tokens - 1) + 1;
  }

  INLINE KvBlockRange kv_blocks(const ServingParams &p) const {
    KvBlockRange blocks = kv_blocks_of(p, *this, first_query(p.common), past_query(p.common));
    if (splits > 1) blocks.keep_share(split, splits);
    return blocks;
  }
};

INLINE SplitWorkTile split_work_tile(const ServingParams &p, const SplitSequence &sequence, u32 ticket) {
  const Tiling &tiling = p.common.tiling;
  const u32 entries = ceil_div(sequence.q_len * p.common.problem.group, tiling.tokens) * sequence.splits;
  const auto [rank, unit, _] =
      L2Swizzle(tiling, ticket - sequence.first_tile * tiling.units, entries, tiling.units);
  SplitWorkTile work;
  work.sequence = sequence;
  work.unit = unit;
  work.locate(p.common);
  const SplitTile tile(p, sequence, rank, unit);
  work.start = tile.first_row;
  work.split = tile.split;
  work.splits = sequence.splits;
  work.partial = tile.partial;
  work.unmasked = narrow_to_mask(p.common, work, work.first_query(p.common), work.past_query(p.common));
  return work;
}

// One consumer's rows. `row` is the first one's query.
struct PackGqaTile {
  int row, last_query;
  PackGqaRow own[2];

  // The tile has `count` rows from row `first` of its sequence, and this thread's are from `first + own_row`.
  INLINE PackGqaTile(const Problem &problem, const WorkTile &work, u32 first, int count, int own_row) {
    row = problem.over_group(first);
    last_query = min(problem.over_group(first + count - 1), work.sequence.q_len - 1);
    UNROLL
    for (int half = 0; half < 2; ++half) own[half] = {problem, work.unit, first + own_row + 8 * half};
  }

  INLINE int last() const { return last_query; }
  INLINE int of_thread(int half) const { return own[half].query; }
};

// Each row has its own head and query, and over an FP8 cache its own scale.
struct PackGqaScores : Scores<QUERIES> {
  const PackGqaTile &rows;
  const int2 &unmasked;
  int positions[2];  // of the thread's queries
  float slopes[2];
  float scales[2];  // multiplies q.k to give a score in base 2, or with softcap the argument of its tanh

  // `of_queries` are the factors that `QueryScale` has divided the rows by.
  INLINE PackGqaScores(const ServingParams &p, const PackGqaWork &work, const PackGqaTile &tile,
                       const float (&of_queries)[2])
      : Scores(p.common, work, tile.own[0].head), rows(tile), unmasked(work.unmasked) {
    if (HAS_ALIBI) {
      slopes[0] = slope;
      slopes[1] = Scores(p.common, work, tile.own[1].head).slope;
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      positions[half] =
          tile.of_thread(half) -
          (HAS_DEPTHS ? p.tree.lag(work.sequence, tile.of_thread(half), work.sequence.q_len) : 0);
      scales[half] = HAS_SOFTCAP ? over_cap : factor;
      if (!HAS_SCALES) continue;
      scales[half] *= of_queries[half] * p.k_scale.of(work.unit);
      if (scales[half] < 1e-30f) scales[half] = 1e-30f;  // as good as 0, but -inf stays -inf
    }
  }

  INLINE float factor_of(int half) const { return HAS_SOFTCAP ? factor : scales[half]; }

  template <int N>
  INLINE void cap(float (&dots)[N]) const {
    UNROLL
    for (int i = 0; i < N * HAS_SOFTCAP; ++i) dots[i] = fast_tanh(dots[i] * scales[half_of(i)]);
  }

  INLINE float of(float capped, int i, int, int key) const {
    const float distance = float(key + thread_column() - positions[half_of(i)] - origin) + column_of(i);
    return capped * factor_of(half_of(i)) - (HAS_ALIBI ? slopes[half_of(i)] * fabsf(distance) : 0);
  }

  INLINE int2 query_and_head(int half, int) const { return {rows.own[half].query, rows.own[half].head}; }

  // Any bias is read as a full one. Both need ALIGNS_BLOCKS.
  INLINE MaskAndBias<QUERIES> mask_and_bias(int, const Block &block) const {
    MaskAndBias<QUERIES> found;
    found.biased = HAS_TABLE;
    UNROLL
    for (int n = 0; n < BLOCK / 4 * HAS_TABLE; ++n) {
      const auto [query, head] = rows.own[n % 2];
      const int key = block.first + thread_column();
      const BiasElement *const from =
          p.tensors.bias + p.tensors.bias_strides.of(work.sequence.number, query, head) + key;
      const bool is_real = query < work.sequence.q_len && n / 2 * 8 < block.past - key;
      found.pairs[n] = is_real ? BiasPair::load(from + n / 2 * 8) : BiasPair{};
    }
    found.masked =
        HAS_MASK && (block.first < unmasked.x || min(block.first + BLOCK, block.past) > unmasked.y);
    if (!found.masked) return found;
    u32 shown_by_all = ~0u;
    UNROLL
    for (int n = 0; n < (BLOCK + 63) / 64; ++n) {
      const int key = (block.first & ~63) + 64 * n;
      found.shown[n] = ~0u;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        if (rows.own[half].query < work.sequence.q_len && key < block.past)
          found.shown[n] ^= (MaskSource::FIRST_ROW ^ mask_bits(p, work, rows.own[half], key)) << 2 * half;
      }
      shown_by_all &= found.shown[n];
    }
    if (BLOCK < 64) found.shown[0] >>= block.first % 64 / 2;
    found.masked = __any_sync(~0u, ~shown_by_all);
    return found;
  }

  template <class Softmax>
  INLINE void report_max_score(const Softmax &softmax, int half) const {
    const auto [query, head] = rows.own[half];
    float *const to = p.extras.max_scores + p.problem.lse.of(work.entry, work.sequence.q_start + query, head);
    softmax.report_max_score(half, to, query < work.sequence.q_len);
  }
};

// Over an FP8 cache the GEMMs are in fp16. This is the power of 2 that brings a row of Q into its range, with
// the sign of K's scale. Each thread of the row's quad calls `see` on its elements, then `settle`, then
// `convert`.
struct QueryScale {
  u32 largest = 0;  // two packed magnitudes
  float inverse;

  INLINE void see(const uint4 &eight) {
    const u32 pairs[] = {eight.x, eight.y, eight.z, eight.w};
    for (const u32 pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  }

  INLINE float settle(float k_scale) {
    const int exponent =
        min(max(__float_as_int(quad_max(widen(max(largest & 0xffff, largest >> 16)))) >> 23, 15), 254) - 14;
    inverse = copysignf(__int_as_float(254 - exponent << 23), k_scale);
    return copysignf(__int_as_float(exponent << 23), k_scale);
  }

  INLINE u32 to_f16(u32 pair) const {
    return pack<Format::f16>(widen(pair) * inverse, widen(pair >> 16) * inverse);
  }
  INLINE void convert(uint4 &eight) const {
    eight = {to_f16(eight.x), to_f16(eight.y), to_f16(eight.z), to_f16(eight.w)};
  }
};

// The address of a row of Q, or null past the sequence's last query.
INLINE const char *find_query(const Rows &q, const WorkTile &work, PackGqaRow row) {
  const i64 offset = work.entry * q.batch_stride + (work.sequence.q_start + row.query) * q.token_stride;
  return row.query < work.sequence.q_len ? q.data + offset + row.head * q.head_stride : nullptr;
}

// The row's sink logit in the first split, and else -inf.
INLINE float sink_of(const ServingParams &p, const SplitWorkTile &work, PackGqaRow row) {
  const float *const logits = p.common.tensors.sink_logits;
  return logits && !work.split ? logits[row.head] : -INFINITE;
}

// Stores the LSE of the tile's row `number`, and calls `store(address, is_real)` for its output.
template <class Store>
INLINE void store_results(const ServingParams &p, const SplitWorkTile &work, PackGqaRow row, int number,
                          float lse, Store store, bool has_lse = true) {
  const Problem &problem = p.common.problem;
  const Tensors &tensors = p.common.tensors;
  const bool is_real = row.query < work.sequence.q_len,
             writes_lse = has_lse && is_real && thread_column() == 0;
  if (work.splits > 1) {
    store(p.partial_outs + (work.partial + number) * problem.d_v, is_real);
    if (writes_lse) p.partial_lses[work.partial + number] = lse;
  } else {
    const int token = work.sequence.q_start + row.query;
    store(tensors.out + problem.out.of(work.entry, token, row.head), is_real);
    if (writes_lse && tensors.lse) tensors.lse[problem.lse.of(work.entry, token, row.head)] = lse;
  }
}
