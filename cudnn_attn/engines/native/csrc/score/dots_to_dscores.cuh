// From a block's q.k and dP to dS, in a dQ kernel.

#pragma once

#include "../common/row_stats.cuh"
#include "dropout.cuh"
#include "row_mask.cuh"
#include "score_grads.cuh"

// Leaves dS in `scores`, and adds to the gradients of the bias and of captured tensors unless `first_column`
// says that another warpgroup does. It reads `dprobs` only after `await_dprobs(are_probs_ready)`.
template <class Await>
INLINE void find_dscores(float (&scores)[BLOCK / 2], float (&dprobs)[BLOCK / 2], const RowStats (&stats)[2],
                         const Scores<QUERIES> &rule, const RowMask<QTile> &band, KvBlock block,
                         const ColumnBias &bias, const MaskAndBias<QUERIES> &mask_and_bias,
                         const KeptBits &kept, CapturedGrads &captured, int first_column,
                         Await await_dprobs) {
  const int row = band.rows.row;
  float powers[BLOCK / 2];
  rule.cap(scores);
  if (!HIDES_LATE) {
    band.apply(scores, block);
    mask_and_bias.hide(scores);
  }
  UNROLL
  for (int i = 0; i < BLOCK / 2; ++i)
    powers[i] = rule.of(scores[i], i, row, block.first, HAS_SCORE_MOD ? -0.f : -stats[half_of(i)].lse);
  bias.add_to(powers);
  mask_and_bias.add_to(powers, UNIT);
  if (HIDES_LATE) {
    band.apply(powers, block);
    mask_and_bias.hide(powers);
  }
  if constexpr (HAS_SCORE_MOD || HAS_DBIAS) {
    await_dprobs(false);
    kept.scale(dprobs);
    // With many sites, an unrolled loop of their atomics takes minutes to compile.
    constexpr bool DEFERS = SITES > 4;
    float2 deferred[BLOCK / 2];
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) {
      const auto [lse, delta] = stats[half_of(i)];
      const float plain = rule.prob(powers[i]), dprob = dprobs[i] - delta;
      const float2 prob = HAS_SCORE_MOD
                              ? rule.modified_prob(powers[i], lse, lse == INFINITE, i, row, block.first)
                              : float2{plain, plain};
      deferred[i] = {powers[i], first_column ? 0 : prob.x * dprob};
      if (SITES && !DEFERS) captured.add(rule, deferred[i].x, i, row, block.first, deferred[i].y);
      powers[i] = prob.y * dprob;
      scores[i] = powers[i] * rule.cap_slope(scores[i]);
    }
#pragma unroll 1
    for (int i = 0; i < BLOCK / 2 * DEFERS; ++i)
      captured.add(rule, deferred[i].x, i, row, block.first, deferred[i].y);
    if (HAS_DBIAS && first_column == 0)
      add_to_dbias(rule.p, rule.work, band.rows.head, row, block.first, powers);
  } else {
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.prob(powers[i]) * rule.cap_slope(scores[i]);
    await_dprobs(true);
    kept.scale(dprobs);
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) scores[i] *= dprobs[i] - stats[half_of(i)].delta;
  }
}
