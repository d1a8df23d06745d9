// Combines split-KV partial results by their LSEs.

#pragma once

#include "split_kv.cuh"

// The running result for one float4 of one row.
struct SplitCombiner {
  float4 out = {};
  float top = -1e37f, sum = 0;

  template <int N>
  INLINE void add(const float4 (&outs)[N], const float (&lses)[N]) {
    const float before = top;
    for (const float lse : lses) top = fmaxf(top, lse);
    const float kept = __expf(before - top);
    out = {out.x * kept, out.y * kept, out.z * kept, out.w * kept};
    sum *= kept;
    UNROLL
    for (int i = 0; i < N; ++i) {
      const float prob = __expf(lses[i] - top);
      out.x += prob * outs[i].x;
      out.y += prob * outs[i].y;
      out.z += prob * outs[i].z;
      out.w += prob * outs[i].w;
      sum += prob;
    }
  }

  // Adds N partials from `first` on, of `count`. `row_of(i)` is the i-th one's row in the workspace.
  template <int N, class RowOf>
  INLINE void add_some(const ServingParams &p, int first, int count, int column, RowOf row_of) {
    float4 outs[N];
    float lses[N];
    UNROLL
    for (int i = 0; i < N; ++i) {
      const u32 row = row_of(min(first + i, count - 1));
      outs[i] = *reinterpret_cast<const float4 *>(p.partial_outs + (row * p.common.problem.d_v + column));
      lses[i] = p.partial_lses[row];
    }
    UNROLL
    for (int i = 1; i < N; ++i) lses[i] = first + i < count ? lses[i] : -INFINITE;
    add(outs, lses);
  }

  // Adds them all, with N loads in flight.
  template <int N, class RowOf>
  INLINE void add_partials(const ServingParams &p, int count, int column, RowOf row_of) {
    NO_UNROLL
    for (int first = 0; first < count; first += N) add_some<N>(p, first, count, column, row_of);
  }

  // Reduces across groups of `lanes` adjacent lanes, a power of 2. The whole warp calls it.
  INLINE void join_lanes(int lanes) {
    const float own = top;
    NO_UNROLL
    for (int step = 1; step < lanes; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    float sums[] = {out.x, out.y, out.z, out.w, sum};
    for (float &x : sums) x *= __expf(own - top);
    NO_UNROLL
    for (int step = 1; step < lanes; step *= 2) {
      for (float &x : sums) x += __shfl_xor_sync(~0u, x, step);
    }
    out = {sums[0], sums[1], sums[2], sums[3]};
    sum = sums[4];
  }

  INLINE float lse() const { return top + __logf(sum); }
  INLINE float4 mean() const {
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    return {out.x * factor, out.y * factor, out.z * factor, out.w * factor};
  }

  INLINE void store(const Params &p, const Sequence &sequence, PackGqaRow at, int column) const {
    const int entry = p.problem.packed ? 0 : sequence.number, token = sequence.q_start + at.query;
    const float4 x = mean();
    *reinterpret_cast<uint2 *>(p.tensors.out + p.problem.out.of(entry, token, at.head) + column) = {
        pack(x.x, x.y), pack(x.z, x.w)};
    if (p.tensors.lse && column == 0) p.tensors.lse[p.problem.lse.of(entry, token, at.head)] = lse();
  }
};
