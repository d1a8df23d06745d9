// Above head_dim 256, each of two consumers accumulates half of O's columns. Only the first computes P, and
// passes it to the second through smem.

#pragma once

#include "../../common/softmax.cuh"
#include "../pipeline.cuh"

// Each thread's registers, for the same thread of the other consumer.
struct SharedProbs {
  uint4 probs[BLOCK / 16][128];
  float4 softmax[128];
  PipelineBarriers<1> barriers;

  INLINE void init() { barriers.init(128, 4); }
};

struct Handover {
  SharedProbs &smem;
  Pipeline<1> pipeline{smem.barriers};

  INLINE void write(const u32 (&probs)[BLOCK / 4], const Softmax &softmax) {
    pipeline.wait_empty();
    UNROLL
    for (int i = 0; i < BLOCK / 4; i += 4)
      smem.probs[i / 4][threadIdx.x % 128] = {probs[i], probs[i + 1], probs[i + 2], probs[i + 3]};
    const auto divisor = [&](int half) {
      return FEEDS_BACKWARD ? softmax.sum[half] + softmax.rounding[half] : softmax.sum[half];
    };
    smem.softmax[threadIdx.x % 128] = {softmax.top[0], softmax.top[1], divisor(0), divisor(1)};
  }

  INLINE void signal() {
    smem.barriers.full[0].arrive();
    pipeline.advance();
  }

  // It rescales `out` as the first consumer has. `softmax` then gives the output's factor, but not the LSE.
  template <int N>
  INLINE void take(u32 (&probs)[BLOCK / 4], Softmax &softmax, float (&out)[N]) {
    pipeline.wait_full();
    UNROLL
    for (int i = 0; i < BLOCK / 4; i += 4) {
      const uint4 four = smem.probs[i / 4][threadIdx.x % 128];
      probs[i] = four.x;
      probs[i + 1] = four.y;
      probs[i + 2] = four.z;
      probs[i + 3] = four.w;
    }
    const float4 now = smem.softmax[threadIdx.x % 128];
    if (__any_sync(~0u, now.x != softmax.top[0] || now.y != softmax.top[1])) {
      const float shrink[] = {fast_exp2(softmax.top[0] - now.x), fast_exp2(softmax.top[1] - now.y)};
      UNROLL
      for (int i = 0; i < N; ++i) out[i] *= shrink[half_of(i)];
    }
    softmax = {{now.x, now.y}, {now.z, now.w}};
    __syncwarp();
    pipeline.release();
  }
};
