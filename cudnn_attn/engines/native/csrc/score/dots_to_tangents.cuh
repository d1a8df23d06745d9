// The forward-mode derivative, from a forward's output and LSE. A prime marks a tangent:
//
//     T = P * S',  LSE' = rowsum(T),  O' = T V + P V' - LSE' * O,  with S' = (Q' K^T + Q K'^T) * scale

#pragma once

#include "../common/row_stats.cuh"
#include "row_mask.cuh"

// The results start as zeros.
struct TangentParams {
  Operand q, k, v;
  Params common;
  Element *out;
  float *lse;
};

// A thread's two rows.
struct TangentRows {
  float lses[2], sums[2] = {};

  INLINE TangentRows(const Params &p, const WorkTile &work, const QTile &rows) {
    UNROLL
    for (int half = 0; half < 2; ++half)
      lses[half] = RowStats::start(p, work, rows.head, rows.of_thread(half)).lse;
  }

  // From Q K^T to P.
  INLINE void exponentiate(float (&scores)[BLOCK / 2], const Problem &problem, const RowMask<QTile> &band,
                           KvBlock block) const {
    band.apply(scores, block);
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i)
      scores[i] = fast_exp2(fmaf(scores[i], problem.factor, -lses[half_of(i)]));
  }

  // T, from S' without its scale. The sums take it as it was rounded, so that a mean of V cancels in O'.
  INLINE void weigh(u32 (&terms)[BLOCK / 4], const float (&probs)[BLOCK / 2], const float (&dots)[BLOCK / 2],
                    float scale) {
    UNROLL
    for (int i = 0; i < BLOCK / 2; i += 2) {
      const u32 pair = terms[i / 2] = pack(probs[i] * scale * dots[i], probs[i + 1] * scale * dots[i + 1]);
      sums[half_of(i)] += widen(pair) + widen(pair >> 16);
    }
  }

  // `mixed` is T V + P V'.
  INLINE void store(const TangentParams &p, const WorkTile &work, const QTile &rows,
                    float (&mixed)[HEAD_DIM_V / 2]) const {
    const Problem &problem = p.common.problem;
    const GmemTile tile = rows.in(problem.out, work, 0, problem.d_v);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row() + 8 * half, columns = row < tile.rows ? tile.columns - thread_column() : 0;
      const Element *const out = p.common.tensors.out + tile.offset + row * tile.row_stride + thread_column();
      const float sum = quad_sum(sums[half]);
      UNROLL
      for (int i = 2 * half; i < HEAD_DIM_V / 2; i += 4) {
        const u32 pair =
            column_of(i) < columns ? __ldg(reinterpret_cast<const u32 *>(out + column_of(i))) : 0;
        mixed[i] -= sum * widen(pair);
        mixed[i + 1] -= sum * widen(pair >> 16);
      }
      if (row < tile.rows && !thread_column())
        p.lse[problem.lse.of(work.entry, work.sequence.q_start + rows.row + row, rows.head)] = sum;
    }
    tile.store(p.out, mixed, {1, 1});
  }
};
