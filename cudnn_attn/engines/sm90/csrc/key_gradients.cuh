// What the consumers of the backwards for dk and dv share.
//
// Their fragments have keys for rows, so that the weights are the left operand of dv's product.

#pragma once

#include "key_loader.cuh"
#include "mask.cuh"
#include "padding.cuh"
#include "roles.cuh"
#include "scores.cuh"

// The band, as 64 keys see it.
struct ColumnBand {
  int key, top, bottom;  // the first key, its first query, and the one past its last
  int keys, sink_tokens;

  INLINE ColumnBand(const Params &p, const Work &work, int first)
      : key(first), top(first - work.high), bottom(first - work.low + 1), keys(work.past_key),
        sink_tokens(p.problem.sink_tokens) {}

  INLINE bool hides(int row) const {
    return key >= keys || row + BLOCK <= top || (row >= bottom + 63 && key >= sink_tokens);
  }

  INLINE void apply(float (&scores)[BLOCK / 2], int row) const {
    if (row < top + 63 || key + 64 > keys) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int own = thread_row() + 8 * half;
        hide_before(scores, half, key + own < keys ? top + own - row : BLOCK);
      }
    }
    if (row + BLOCK > bottom) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int own = thread_row() + 8 * half;
        hide_from(scores, half, key + own < sink_tokens ? BLOCK : bottom + own - row);
      }
    }
  }
};

// A key that no query sees may hold NaN, so consumer `number` zeroes it in these tiles.
template <class... Tiles>
INLINE void clear_unseen_keys(const Params &p, const Work &work, int first, int number, Tiles &...tiles) {
  const int past_seen = work.sequence.q_len + work.high, sinks = p.problem.sink_tokens;
  const int past = min(first + 64, work.sequence.kv_len);
  if (past <= past_seen && max(first, sinks) >= min(past, work.low)) return;
  const int row = threadIdx.x % 128 / 2, key = first + row;
  if (key >= past_seen || (key >= sinks && key < work.low)) {
    const auto clear_in = [&](auto &tile) {
      NO_UNROLL for (int i = threadIdx.x % 2; i < 8 * tile.SLABS; i += 2) tile.chunk(row, i) = {};
    };
    (clear_in(tiles), ...);
  }
  fence_async_proxy(), sync_warpgroup(number);
}

// From finished dot products: the weights, rounded, and in `scores` what dscores has them as.
INLINE void weigh(float (&scores)[BLOCK / 2], u32 (&weights)[BLOCK / 4], const Scores<KEYS> &rule, const Tables<KEYS> &tables,
                  const ColumnBand &band, int row, const StatisticsReader &statistics) {
  float powers[BLOCK / 2];
  rule.cap(scores);
  if (!HIDES_LATE) band.apply(scores, row), tables.hide(scores);
  UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
    powers[i] = rule.of(HAS_SOFTCAP && !HAS_SCORE_MOD ? scores[i] - statistics.lse(i) : scores[i], i, row, band.key);
  }
  if (HIDES_LATE) tables.add_to(powers, UNIT), band.apply(powers, row), tables.hide(powers);
  UNROLL for (int i = 0; i < BLOCK / 2; i += 2) {
    float2 pair[2];
    UNROLL for (int j = 0; j < 2; ++j) {
      pair[j].x = pair[j].y = rule.weight(powers[i + j]);
      if constexpr (HAS_SCORE_MOD) {
        const float lse = statistics.lse(i + j);
        pair[j] = rule.weigh_modified(powers[i + j], lse * rule.p.problem.factor, lse >= 1e38f, i + j, row, band.key);
      }
      scores[i + j] = pair[j].y * rule.cap_slope(scores[i + j]);
    }
    weights[i / 2] = pack(pair[0].x, pair[1].x);
  }
}

// Stores dk or dv for 64 keys, or this split's part of it.
template <int N>
INLINE void store_key_gradient(const Params &p, const Work &work, int first, void *tensor, const Strides &strides, int d,
                               const float (&gradient)[N], float factor) {
  const KeyUnit unit(p, work);
  const int first_column = unit.slice * 2 * N;
  const i64 offset = strides.of(work.entry, work.sequence.kv_start + first, unit.head) + first_column;
  const Destination to = {offset, strides.token, work.sequence.kv_len - first, d - first_column};
  if (p.tiling.splits == 1) return to.store(static_cast<Element *>(tensor), gradient, {factor, factor});
  const i64 entries = p.problem.packed ? 1 : p.problem.sequences, heads = p.problem.heads / p.problem.group;
  to.store(static_cast<float *>(tensor) + unit.split * entries * p.problem.keys * heads * d, gradient, {factor, factor});
}

INLINE void fill_padding(const Params &p) {
  if (p.tiling.splits > 1) return;  // partial sums start as zeros
  const int heads = p.tiling.units / SLICES;
  for_padding_rows(p, p.problem.keys, [&](int entry, int row) {
    clear_row(p.tensors.dk, p.problem.dk, entry, row, heads, p.problem.d);
    clear_row(p.tensors.dv, p.problem.dv, entry, row, heads, p.problem.d_v);
  });
}
