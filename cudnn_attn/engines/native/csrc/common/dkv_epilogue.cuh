// The epilogue of a kernel that computes dK and dV.

#pragma once

#include "../schedule/kv_tile.cuh"

// Stores dK or dV for 64 keys, or this split's fp32 partial of it.
template <int N>
INLINE void store_dkv(const Params &p, const WorkTile &work, int first, void *tensor, const Strides &strides,
                      int d, const float (&gradient)[N], float factor) {
  const KvUnit unit(p, work);
  const int first_column = unit.slice * 2 * N;
  const i64 offset = strides.of(work.entry, work.sequence.kv_start + first, unit.head) + first_column;
  const GmemTile to = {offset, strides.token, work.sequence.kv_len - first, d - first_column};
  if (p.tiling.splits == 1) return to.store(static_cast<Element *>(tensor), gradient, {factor, factor});
  const i64 entries = p.problem.packed ? 1 : p.problem.sequences, heads = p.problem.heads / p.problem.group;
  to.store(static_cast<float *>(tensor) + unit.split * entries * p.problem.keys * heads * d, gradient,
           {factor, factor});
}
