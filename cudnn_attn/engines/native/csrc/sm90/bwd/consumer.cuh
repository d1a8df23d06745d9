// What the consumers of the dK/dV kernels share.
//
// They compute the transposed scores, with keys for rows, so that P is the A operand of dV's GEMM.

#pragma once

#include "../../common/dkv_epilogue.cuh"
#include "../../common/padding.cuh"
#include "../../score/column_mask.cuh"
#include "../../score/scores.cuh"
#include "../warp_roles.cuh"
#include "producer.cuh"

// A key that no query sees may hold NaN, so consumer `number` zeroes it in these smem tiles.
template <class... Tiles>
INLINE void clear_unseen_keys(const Params &p, const WorkTile &work, int first, int number, Tiles &...tiles) {
  const int past_seen = work.sequence.q_len + work.high, sinks = p.problem.sink_tokens;
  const int past = min(first + 64, work.sequence.kv_len);
  if (past <= past_seen && max(first, sinks) >= min(past, work.low)) return;
  const int row = threadIdx.x % 128 / 2, key = first + row;
  if (key >= past_seen || (key >= sinks && key < work.low)) {
    const auto clear_in = [&](auto &tile) {
      NO_UNROLL
      for (int i = threadIdx.x % 2; i < 8 * tile.SLABS; i += 2) tile.chunk(row, i) = {};
    };
    (clear_in(tiles), ...);
  }
  fence_async_proxy();
  sync_warpgroup(number);
}

// From K Q^T, computes P packed in `probs`, and in `scores` the factor that turns dP - delta into dS.
INLINE void exponentiate(float (&scores)[BLOCK / 2], u32 (&probs)[BLOCK / 4], const Scores<KEYS> &rule,
                         const MaskAndBias<KEYS> &mask_and_bias, const ColumnMask &band, int row,
                         const StatsReader &stats) {
  float powers[BLOCK / 2];
  rule.cap(scores);
  if (!HIDES_LATE) {
    band.apply(scores, row);
    mask_and_bias.hide(scores);
  }
  UNROLL
  for (int i = 0; i < BLOCK / 2; ++i) {
    powers[i] =
        rule.of(HAS_SOFTCAP && !HAS_SCORE_MOD ? scores[i] - stats.lse(i) : scores[i], i, row, band.key);
  }
  if (HIDES_LATE) {
    mask_and_bias.add_to(powers, UNIT);
    band.apply(powers, row);
    mask_and_bias.hide(powers);
  }
  UNROLL
  for (int i = 0; i < BLOCK / 2; i += 2) {
    float2 pair[2];
    UNROLL
    for (int j = 0; j < 2; ++j) {
      pair[j].x = pair[j].y = rule.prob(powers[i + j]);
      if constexpr (HAS_SCORE_MOD) {
        const float lse = stats.lse(i + j);
        pair[j] = rule.modified_prob(powers[i + j], lse * rule.p.problem.factor, lse >= 1e38f, i + j, row,
                                     band.key);
      }
      scores[i + j] = pair[j].y * rule.cap_slope(scores[i + j]);
    }
    probs[i / 2] = pack(pair[0].x, pair[1].x);
  }
}

INLINE void fill_padding(const Params &p) {
  griddep_launch_dependents();  // any common/sum_splits.cu
  for_padding_rows(p, p.problem.keys, [&](int entry, int row) { clear_dkv(p, entry, row); });
}
