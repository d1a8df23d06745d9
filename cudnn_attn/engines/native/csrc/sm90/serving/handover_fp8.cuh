// In MLA only the first consumer computes P, and passes it to the second as in fwd/handover.cuh.
//
// smem is full. So P lies in the half of Q's last slab that a head size of 576 leaves unused.

#pragma once

#include "../pipeline.cuh"
#include "softmax_fp8.cuh"

// For each quad.
struct SharedWeights {
  float4 tops_and_weights[32];
  float2 sums[32];
  PipelineBarriers<1> barriers;

  INLINE void init() { barriers.init(128, 4); }
};

struct Fp8Handover {
  using Queries = SmemTile<64, stored(HEAD_DIM)>;
  SharedWeights &smem;
  Pipeline<1> pipeline{smem.barriers};

  INLINE static uint4 &place(Queries &q, int i) {
    return q.chunk(threadIdx.x % 64, HEAD_DIM / 16 + threadIdx.x / 64 % 2 * 2 + i);
  }
  INLINE static int quad() { return threadIdx.x % 128 / 4; }

  INLINE void give(Queries &q, const u32 (&probs)[8], const Fp8Softmax &x, bool is_last) {
    pipeline.wait_empty();
    UNROLL
    for (int i = 0; i < 8; i += 4) place(q, i / 4) = {probs[i], probs[i + 1], probs[i + 2], probs[i + 3]};
    if (!thread_column()) smem.tops_and_weights[quad()] = {x.top[0], x.top[1], x.weights[0], x.weights[1]};
    if (is_last) {
      const float2 sums = {quad_sum(x.sum[0]), quad_sum(x.sum[1])};
      if (!thread_column()) smem.sums[quad()] = sums;
    }
    smem.barriers.full[0].arrive();
    pipeline.advance();
  }

  // It rescales `out` as the first consumer has. After the last block, `x` gives the output's factor.
  template <int N>
  INLINE void take(Queries &q, u32 (&probs)[8], Fp8Softmax &x, float (&out)[N]) {
    pipeline.wait_full();
    UNROLL
    for (int i = 0; i < 8; i += 4) {
      const uint4 four = place(q, i / 4);
      probs[i] = four.x, probs[i + 1] = four.y, probs[i + 2] = four.z, probs[i + 3] = four.w;
    }
    const float4 now = smem.tops_and_weights[quad()];
    if (__any_sync(~0u, now.x != x.top[0] || now.y != x.top[1])) {
      const float shrink[] = {fast_exp2(x.top[0] - now.x), fast_exp2(x.top[1] - now.y)};
      UNROLL
      for (int i = 0; i < N; ++i) out[i] *= shrink[half_of(i)];
    }
    x.top[0] = now.x, x.top[1] = now.y, x.weights[0] = now.z, x.weights[1] = now.w;
    x.sum[0] = smem.sums[quad()].x / 4, x.sum[1] = smem.sums[quad()].y / 4;
    __syncwarp();
    pipeline.release();
  }
};
