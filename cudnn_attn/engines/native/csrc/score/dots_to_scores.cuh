// What becomes of a block's q.k when the fragment's rows are queries: in a forward, and in a dQ kernel.

#pragma once

#include "row_mask.cuh"
#include "scores.cuh"

// The scores for the softmax. Only a block `at_edge` of the band is masked. `stray` is as for `find_stray`.
template <class Rule, class Band>
INLINE void finish_scores(float (&scores)[BLOCK / 2], const Rule &rule, const Band &band, KvBlock block,
                          bool at_edge, const ColumnBias &bias, const MaskAndBias<QUERIES> &mask_and_bias,
                          int &stray) {
  const int row = band.rows.row;
  rule.cap(scores);
  if (!Rule::IS_PLAIN) {
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.of(scores[i], i, row, block.first);
    bias.add_to(scores);
    mask_and_bias.add_to(scores, UNIT);
  }
  if (CHECKS_INDICES && at_edge) {
    band.apply(scores, block);
    mask_and_bias.hide(scores);
  }
  UNROLL
  for (int i = 0; i < BLOCK / 2 * HAS_SCORE_MOD; ++i) {
    if constexpr (CHECKS_INDICES) rule.find_stray(stray, scores[i], i, row, block.first);
    const float modified = rule.modified(scores[i], i, row, block.first).value;
    scores[i] = (HAS_BIAS || HAS_TABLE) && scores[i] == -INFINITE ? -INFINITE : modified;
  }
  if (at_edge) {
    band.apply(scores, block);
    mask_and_bias.hide(scores);
  }
}
