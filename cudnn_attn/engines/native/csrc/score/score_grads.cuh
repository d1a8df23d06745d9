// The gradients of a bias and of a score_mod's captured tensors. The dQ kernel adds them to fp32 buffers
// with atomics, so they are not deterministic.

#pragma once

#include "scores.cuh"

INLINE void add_to_dbias(const Params &p, const WorkTile &work, int head, int row, int first,
                         const float (&dscores)[BLOCK / 2]) {
  const int entry = work.sequence.number & p.extras.dbias_entries;
  if (HAS_BIAS) {  // of one row, so the warp first sums its 16
    float *const to = p.extras.dbias + p.extras.dbias_strides.of(entry, 0, head);
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) {
      if (half_of(i)) continue;
      const int key = first + thread_column() + column_of(i);
      float sum = dscores[i] + dscores[i + 2];
      UNROLL
      for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
      add_if(lane() < 4 && key < work.sequence.kv_len, to + key, sum);
    }
    return;
  }
  MaskAndBias<QUERIES>::for_each_pair(
      p.extras.dbias, p.extras.dbias_strides, work, entry, head, row, first,
      [&](int n, float *to, bool is_real) { add_pair_if(is_real, to, dscores[2 * n], dscores[2 * n + 1]); });
}

// A thread sums consecutive terms that have the same address, and issues one atomic for them. SITES counts
// the program's loads from tensors that get a gradient.
struct CapturedGrads {
  struct Run {
    Extent offset = 0;
    float sum = 0;

    INLINE void flush_if(bool wanted, float *gradient) {
      add_if(wanted && gradient && sum != 0, gradient + offset, sum);
      sum = wanted ? 0 : sum;
    }
  } runs[SITES + 1][2];

  // `dscore` is the gradient of the program's result for register `i`.
  INLINE void add(const Scores<QUERIES> &rule, float score, int i, int query, int key, float dscore) {
    rule.modified(score, i, query, key, [&](int site, float *gradient, Extent offset, float derivative) {
      Run &run = runs[site][half_of(i)];
      run.flush_if(offset != run.offset, gradient);
      run.offset = offset;
      run.sum += dscore == 0 ? 0 : dscore * derivative;
    });
  }

  INLINE void finish(const Scores<QUERIES> &rule) {
    rule.modified(0, 0, 0, 0, [&](int site, float *gradient, Extent, float) {
      for (Run &run : runs[site]) run.flush_if(true, gradient);
    });
  }
};
