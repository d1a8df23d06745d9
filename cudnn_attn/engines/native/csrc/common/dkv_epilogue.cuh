// The epilogue of a kernel that computes dK and dV.

#pragma once

#include "../schedule/kv_tile.cuh"
#include "../score/dropout.cuh"

// A split's slot has a row for each key of the work tile, with its columns of dK and then those of dV.
struct Partials {
  static constexpr int WIDEST = 256;  // of a slice
  int of_dk, row;

  INLINE Partials(const Params &p)
      : of_dk(min(p.problem.d, WIDEST)), row(of_dk + min(p.problem.d_v, WIDEST)) {}
  INLINE float *of_slot(const Params &p, int slot) const {
    return p.splits.partials + slot * p.tiling.tokens * row;
  }
};

// Stores dK or dV for 64 keys, or this split's fp32 partial of it.
template <int N>
INLINE void store_dkv(const Params &p, const KvWorkTile &work, int first, bool is_dv,
                      const float (&gradient)[N]) {
  const Problem &problem = p.problem;
  const float factor = is_dv ? dropout_gain(p) : problem.scale;
  const int first_column = work.slice() * 2 * N, rows = work.sequence.kv_len - first;
  const int columns = (is_dv ? problem.d_v : problem.d) - first_column;
  if (work.split.count > 1) {
    const Partials layout(p);
    const GmemTile to = {(first - work.start) * layout.row + is_dv * layout.of_dk, layout.row, rows, columns};
    return to.store(layout.of_slot(p, work.split.slot), gradient, {factor, factor});
  }
  const Strides &strides = is_dv ? problem.dv : problem.dk;
  const i64 offset = strides.of(work.entry, work.sequence.kv_start + first, work.key_head()) + first_column;
  const GmemTile to = {offset, strides.token, rows, columns};
  to.store(is_dv ? p.tensors.dv : p.tensors.dk, gradient, {factor, factor});
}
