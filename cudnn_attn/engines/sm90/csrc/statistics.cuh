// What a backward needs of each row: its LSE in base 2, and delta, the dot product of out and dout.
//
// They are stored by head and row, as (lse, lse, delta, delta) for each two rows. Each sequence starts
// at a multiple of STATISTIC_ROWS, and its last tile is filled up with rows of no weight.

#pragma once

#include "work.cuh"

// The place of a row of the item's sequence, counted in rows. dq's fp32 sums are placed alike.
INLINE i64 padded_row(const Problem &problem, const Work &work, int head, int row) {
  const i64 number = work.sequence.number;
  const i64 tile = problem.packed ? work.sequence.q_start / STATISTIC_ROWS + number
                                  : number * ceil_div(problem.rows, STATISTIC_ROWS);
  return head * problem.statistic_rows + tile * STATISTIC_ROWS + row;
}

struct RowStatistics {
  float lse = INFINITE, delta = 0;  // an infinite LSE makes every weight exactly 0

  // From the forward's LSE, and its gradient if it has one. The caller adds the dot product.
  INLINE static RowStatistics start(const Params &p, const Work &work, int head, int row) {
    if (row >= work.sequence.q_len) return {};
    const i64 at = p.problem.lse.of(work.entry, work.sequence.q_start + row, head);
    const float lse = p.tensors.lse[at], dlse = p.tensors.dlse ? p.tensors.dlse[at] : 0;
    return lse == -INFINITE ? RowStatistics{} : RowStatistics{lse * LOG2_E, -dlse};
  }

  INLINE static float *place(const Params &p, const Work &work, int head, int row) {
    return p.tensors.statistics + 2 * padded_row(p.problem, work, head, row) - row % 2;
  }
  INLINE static RowStatistics load(const Params &p, const Work &work, int head, int row) {
    if (row >= work.sequence.q_len) return {};
    const float *const from = place(p, work, head, row);
    return {from[0], from[2]};
  }
  INLINE void store(const Params &p, const Work &work, int head, int row) const {
    float *const to = place(p, work, head, row);
    to[0] = lse, to[2] = delta;
  }
};

// Those of a tile of queries in shared memory, for a fragment whose columns they are.
template <int ROWS>
struct alignas(16) ColumnStatistics {
  float2 pairs[ROWS / 2][2];

  INLINE float get(int i, int which) const {
    const float2 pair = pairs[column_of(i) / 2 + threadIdx.x % 4][which];
    return i % 2 ? pair.y : pair.x;
  }
  INLINE float lse(int i) const { return get(i, 0); }
  INLINE float delta(int i) const { return get(i, 1); }
};
