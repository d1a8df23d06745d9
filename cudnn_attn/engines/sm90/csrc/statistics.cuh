// What a backward needs of each row: its LSE, and delta, the dot product of out and dout.
//
// They are stored by head and row. Each sequence starts at a multiple of STATISTIC_ROWS, and its last
// tile is filled up with rows of no weight.

#pragma once

#include "work.cuh"

// A float as the exact sum of three bf16 numbers and a zero, so that the tensor cores can subtract it.
struct alignas(8) Terms {
  u32 first_two, third;

  INLINE static Terms of(float x) {
    const auto leading = [](float y) { return __uint_as_float(__float_as_uint(y) & 0xffff0000); };
    const float rest = x - leading(x);
    return {__byte_perm(__float_as_uint(x), __float_as_uint(rest), 0x7632), __float_as_uint(rest - leading(rest)) >> 16};
  }
  INLINE float sum() const {
    return __uint_as_float(first_two << 16) + __uint_as_float(first_two & 0xffff0000) + __uint_as_float(third << 16);
  }
};

// The LSE is over `Problem::factor`, which makes it comparable with a dot product.
struct alignas(16) StoredStatistics {
  Terms lse, delta;
};

// The place of a row of the item's sequence, counted in rows. dq's fp32 sums are placed alike.
INLINE i64 padded_row(const Problem &problem, const Work &work, int head, int row) {
  const i64 number = work.sequence.number;
  const i64 tile = problem.packed ? work.sequence.q_start / STATISTIC_ROWS + number
                                  : number * ceil_div(problem.rows, STATISTIC_ROWS);
  return head * problem.statistic_rows + tile * STATISTIC_ROWS + row;
}

struct RowStatistics {
  float lse = INFINITE, delta = 0;  // the LSE is in base 2. An infinite one makes every weight exactly 0

  // From the forward's LSE, and its gradient if it has one. The caller adds the dot product.
  INLINE static RowStatistics start(const Params &p, const Work &work, int head, int row) {
    if (row >= work.sequence.q_len) return {};
    const i64 at = p.problem.lse.of(work.entry, work.sequence.q_start + row, head);
    const float lse = p.tensors.lse[at], dlse = p.tensors.dlse ? p.tensors.dlse[at] : 0;
    return lse == -INFINITE ? RowStatistics{} : RowStatistics{lse * LOG2_E, -dlse};
  }

  // What is stored stays finite, since the product that subtracts delta multiplies the LSE by 0.
  INLINE void store(const Params &p, const Work &work, int head, int row) const {
    const float scaled = __fdividef(lse, p.problem.factor), finite = fabsf(scaled) > 1e38f ? 1e38f : scaled;
    p.tensors.statistics[padded_row(p.problem, work, head, row)] = {Terms::of(finite), Terms::of(delta)};
  }
};
