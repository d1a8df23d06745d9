// The backward's row statistics: the LSE, and delta = rowsum(dO * O).
//
// They are stored by head and row. Each sequence starts at a multiple of STATS_ROWS, and is padded to one
// with rows whose P is 0.

#pragma once

#include "../schedule/work_tile.cuh"

// A float as the exact sum of three bf16 numbers and a zero, so that a GEMM can subtract it.
struct alignas(8) Bf16Triple {
  u32 first_two, third;

  INLINE static Bf16Triple of(float x) {
    const auto leading = [](float y) { return __uint_as_float(__float_as_uint(y) & 0xffff0000); };
    const float rest = x - leading(x);
    return {__byte_perm(__float_as_uint(x), __float_as_uint(rest), 0x7632),
            __float_as_uint(rest - leading(rest)) >> 16};
  }

  // For no GEMM but one that multiplies it by 0: `first_two` is the float itself. Its lower half must be
  // finite as a bf16, which may cost the bit that is worth 2^-16 of it.
  INLINE static Bf16Triple as_float(float x) {
    const u32 bits = __float_as_uint(x);
    return {~bits & 0x7f80 ? bits : bits ^ 0x80, 0};
  }

  INLINE float sum() const {
    return __uint_as_float(first_two << 16) + __uint_as_float(first_two & 0xffff0000) +
           __uint_as_float(third << 16);
  }
};

// The LSE is divided by `Problem::factor`, so that it can be subtracted from q.k.
struct alignas(16) PackedStats {
  Bf16Triple lse, delta;
};

// A row's index in the padded statistics, and in the dQ accumulator.
INLINE i64 padded_row(const Problem &problem, const WorkTile &work, int head, int row) {
  const i64 number = work.sequence.number;
  const i64 tile = problem.packed ? work.sequence.q_start / STATS_ROWS + number
                                  : number * ceil_div(problem.rows, STATS_ROWS);
  return head * problem.stats_rows + tile * STATS_ROWS + row;
}

struct RowStats {
  float lse = INFINITE, delta = 0;  // the LSE is in base 2. +inf makes the row's P exactly 0

  // Reads the forward's LSE and its gradient, if any. The caller adds rowsum(dO * O) to `delta`.
  INLINE static RowStats start(const Params &p, const WorkTile &work, int head, int row) {
    if (row >= work.sequence.q_len) return {};
    const i64 at = p.problem.lse.of(work.entry, work.sequence.q_start + row, head);
    const float lse = p.tensors.lse[at], dlse = p.tensors.dlse ? p.tensors.dlse[at] : 0;
    return lse == -INFINITE ? RowStats{} : RowStats{lse * LOG2_E, -dlse};
  }

  // The sm80 kernels store them as they are, in the first half of the same buffer.
  INLINE static RowStats *unpacked(const Params &p) { return reinterpret_cast<RowStats *>(p.tensors.stats); }

  // The stored LSE is finite, since the GEMM that subtracts delta multiplies it by 0.
  INLINE void store(const Params &p, const WorkTile &work, int head, int row) const {
    const float scaled = __fdividef(lse, p.problem.factor), finite = fabsf(scaled) > 1e38f ? 1e38f : scaled;
    p.tensors.stats[padded_row(p.problem, work, head, row)] = {
        Bf16Triple::of(finite), HAS_DROPOUT ? Bf16Triple::as_float(delta) : Bf16Triple::of(delta)};
  }
};
