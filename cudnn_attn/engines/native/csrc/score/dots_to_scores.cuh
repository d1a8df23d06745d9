// What becomes of a block's q.k when the fragment's rows are queries: in a forward, and in a dQ kernel.

#pragma once

#include "row_mask.cuh"
#include "scores.cuh"

// What the softmax multiplies row `half` of `finish_scores`'s result by, unless that ALWAYS_SCALES.
template <class Rule>
INLINE float softmax_factor(const Rule &rule, int half) {
  return Rule::IS_PLAIN ? rule.factor_of(half) : LOG2_E / UNIT;
}

// The scores for the softmax. Plain ones are left for it to scale, unless ALWAYS_SCALES. Only a block
// `at_edge` of the band is masked. `stray` gets any index past its tensor that the score_mod uses for a
// visible score.
template <bool ALWAYS_SCALES = false, class Rule, class Band>
INLINE void finish_scores(float (&scores)[BLOCK / 2], const Rule &rule, const Band &band, KvBlock block,
                          bool at_edge, const ColumnBias &bias, const MaskAndBias<QUERIES> &mask_and_bias,
                          int &stray) {
  const int row = band.rows.row;
  rule.cap(scores);
  if (ALWAYS_SCALES || !Rule::IS_PLAIN) {
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.of(scores[i], i, row, block.first);
    if (at_edge) band.move_alibi(scores, block);
    bias.add_to(scores);
    mask_and_bias.add_to(scores, UNIT);
  }
  if (CHECKS_INDICES && at_edge) {
    band.apply(scores, block);
    mask_and_bias.hide(scores);
  }
  UNROLL
  for (int i = 0; i < BLOCK / 2 * HAS_SCORE_MOD; ++i) {
    const Program &program = rule.p.extras.program;
    const Sequence &sequence = rule.work.sequence;
    const auto [query, head] = rule.query_and_head(half_of(i), row);
    const int key = block.first + (thread_column() + column_of(i));
    if constexpr (CHECKS_INDICES) {
      const int found = stray_of(program, scores[i], sequence.number, head, query, key);
      stray = (found != 0) & (scores[i] != -INFINITE) & (query < sequence.q_len) ? found : stray;
    }
    const float modified = evaluate(program, scores[i], sequence.number, head, query, key).value;
    scores[i] = (HAS_BIAS || HAS_TABLE) && scores[i] == -INFINITE ? -INFINITE : modified;
  }
  if (at_edge) {
    band.apply(scores, block);
    mask_and_bias.hide(scores);
  }
}
