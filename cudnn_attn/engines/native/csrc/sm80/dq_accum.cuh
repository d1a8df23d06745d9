// Where a sequence's rows are in the row statistics, and in the fused backward's fp32 accumulator of dQ.

#pragma once

#include "../common/row_stats.cuh"

struct PaddedRows {
  u32 first;

  INLINE PaddedRows(const Params &p, const WorkTile &work)
      : first(opaque(u32(padded_row(p.problem, work, 0, 0)))) {}

  INLINE i64 of(const Params &p, u32 head, u32 row) const {
    return head * p.problem.stats_rows + (first + row);
  }

  // This lane's first sum of the 16 rows from `row` on. Register `i` of their fragment is 32 * i further on,
  // so that each atomic instruction fills one cache line.
  INLINE float *dq_sums(const Params &p, int head, int row) const {
    return p.tensors.dq_accum + of(p, head, row) * HEAD_DIM + lane();
  }
};
