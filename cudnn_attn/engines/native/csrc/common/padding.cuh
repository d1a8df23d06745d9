// Fills the padding rows of a varlen batch's results.

#pragma once

#include "params.cuh"

// Calls `fill(entry, row)` on a whole warp for each padding row. This is warp `warp` of `warps`.
template <class Fill>
INLINE void for_padding_rows(const Params &p, const Schedule &schedule, int length, int warp, int warps,
                             Fill fill) {
  if (!schedule.header || !schedule.header->has_padding) return;
  const int per_entry = ceil_div(length, 32),
            groups = per_entry * (p.problem.packed ? 1 : p.problem.sequences);
  // Padding comes in runs, which would keep one warp busy for long. So spare warps share a group's 32 rows.
  const u32 shift = min(max(__clz(groups) - __clz(warps), 0), 5), shares = 1 << shift;
  NO_UNROLL
  for (u32 unit = warp; unit < groups << shift; unit += warps) {
    const u32 group = unit >> shift;
    const bool is_own = !((lane() ^ unit) & shares - 1);
    const int entry = group / per_entry, first = group % per_entry * 32, row = first + lane();
    const int number = p.problem.packed ? last_at_most(schedule.begin, p.problem.sequences, row) : entry;
    u32 rows = __ballot_sync(
        ~0u, is_own && row < length && (row < schedule.begin[number] || row >= schedule.end[number]));
    NO_UNROLL
    for (; rows; rows &= rows - 1) fill(entry, first + __ffs(rows) - 1);
  }
}

// The same on the three warps of each producer warpgroup that issue no loads.
template <class Fill>
INLINE void for_padding_rows(const Params &p, int length, Fill fill) {
  for_padding_rows(p, p.schedule, length, 3 * blockIdx.x + threadIdx.x / 32 - 1, 3 * gridDim.x, fill);
}

INLINE void clear_row(Element *tensor, const Strides &strides, int entry, int row, int heads, int d) {
  Element *const first = tensor + strides.of(entry, row, 0);
  NO_UNROLL
  for (int head = lane() / 8; head < heads; head += 4) {
    NO_UNROLL
    for (int column = lane() % 8 * 8; column < d; column += 64) {
      *reinterpret_cast<uint4 *>(first + head * strides.head + column) = {};
    }
  }
}

INLINE void clear_output(const Params &p, int entry, int row) {
  clear_row(p.tensors.out, p.problem.out, entry, row, p.problem.heads, p.problem.d_v);
  NO_UNROLL
  for (int head = lane(); p.tensors.lse && head < p.problem.heads; head += 32) {
    p.tensors.lse[p.problem.lse.of(entry, row, head)] = -INFINITE;
  }
}

INLINE void clear_dq(const Params &p, int entry, int row) {
  clear_row(p.tensors.dq, p.problem.dq, entry, row, p.problem.heads, p.problem.d);
}

INLINE void clear_dkv(const Params &p, int entry, int row) {
  const int heads = p.problem.over_group(p.problem.heads);
  clear_row(p.tensors.dk, p.problem.dk, entry, row, heads, p.problem.d);
  clear_row(p.tensors.dv, p.problem.dv, entry, row, heads, p.problem.d_v);
}

// The same as `for_padding_rows`, in a kernel whose warps all take part.
template <class Fill>
INLINE void on_every_warp_for_padding_rows(const Params &p, const Schedule &schedule, int length, Fill fill) {
  for_padding_rows(p, schedule, length, (THREADS * blockIdx.x + threadIdx.x) / 32, THREADS / 32 * gridDim.x,
                   fill);
}

INLINE void clear_padding(const Params &p, const Schedule &schedule) {
  on_every_warp_for_padding_rows(p, schedule, p.problem.rows,
                                 [&](int entry, int row) { clear_output(p, entry, row); });
}
