// MLA's mainloop, where V is the first columns of K and smem holds only two KV blocks.
//
// Each consumer accumulates half of O's columns. Only the first computes P, and passes it through smem. A
// block's two GEMMs end before the next one's start, so one stage is always free to load.

#pragma once

#include "../fwd/mainloop.cuh"

// Each thread's registers, for the same thread of the other consumer.
struct SharedProbs {
  uint4 probs[BLOCK / 16][128];
  float4 softmax[128];
  PipelineBarriers<1> barriers;
};

template <class SharedStorage>
struct MlaConsumer : Consumer<SharedStorage> {
  Pipeline<1> handed;

  INLINE MlaConsumer(SharedStorage &smem, int number)
      : Consumer<SharedStorage>(smem, number), handed(smem.handed.barriers) {}

  template <class Band, class Rule, class Finish>
  INLINE void mainloop(float (&out)[WIDTH / 2], const KvBlockRange &blocks, const Band &band,
                       const Rule &rule, Softmax softmax, Finish finish) {
    SharedStorage &smem = this->smem;
    auto &q = this->q;
    auto &k = this->k;
    int stray = 0;
    q.wait_full();
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n) {
      u32 probs[BLOCK / 4];
      k.wait_full();
      SharedStorage::fence_tiles();
      if (this->first_column == 0) {
        float scores[BLOCK / 2];
        gemm_nt(scores, this->queries(), smem.k[k.stage()]);
        const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(0, blocks[n]);
        wgmma_wait<0>(scores);
        finish_scores<true>(scores, rule, band, blocks[n], true, {}, mask_and_bias, stray);
        softmax.step(probs, scores, {LOG2_E / UNIT, LOG2_E / UNIT}, out);
        hand_over(probs, softmax);
        softmax.rounding[0] = softmax.rounding[1] = 0;  // both consumers must divide by the same sum
      } else {
        take_over(probs, softmax, out);
      }
      if (n == 0) q.release();
      gemm_nn(out, probs, smem.k[k.stage()], this->first_column);
      wgmma_wait<0>(out, probs);
      k.release();
    }
    finish(softmax);
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }

  INLINE void hand_over(const u32 (&probs)[BLOCK / 4], const Softmax &softmax) {
    SharedProbs &to = this->smem.handed;
    Mbarrier &full = handed.wait_empty();
    UNROLL
    for (int i = 0; i < BLOCK / 4; i += 4) {
      to.probs[i / 4][threadIdx.x % 128] = {probs[i], probs[i + 1], probs[i + 2], probs[i + 3]};
    }
    to.softmax[threadIdx.x % 128] = {softmax.top[0], softmax.top[1], softmax.sum[0], softmax.sum[1]};
    full.arrive();
    handed.advance();
  }

  INLINE void take_over(u32 (&probs)[BLOCK / 4], Softmax &softmax, float (&out)[WIDTH / 2]) {
    const SharedProbs &from = this->smem.handed;
    handed.wait_full();
    UNROLL
    for (int i = 0; i < BLOCK / 4; i += 4) {
      const uint4 four = from.probs[i / 4][threadIdx.x % 128];
      probs[i] = four.x;
      probs[i + 1] = four.y;
      probs[i + 2] = four.z;
      probs[i + 3] = four.w;
    }
    const float4 now = from.softmax[threadIdx.x % 128];
    if (__any_sync(~0u, now.x != softmax.top[0] || now.y != softmax.top[1])) {
      const float shrink[] = {fast_exp2(softmax.top[0] - now.x), fast_exp2(softmax.top[1] - now.y)};
      UNROLL
      for (int i = 0; i < WIDTH / 2; ++i) out[i] *= shrink[half_of(i)];
    }
    softmax = {{now.x, now.y}, {now.z, now.w}};
    __syncwarp();
    handed.release();
  }
};
