// The consumers' loop when v is a part of k, as in MLA, and shared memory holds only two blocks.
//
// Each consumer sums half of the output's columns. The first alone finds the weights, and hands them to
// the other. A block's two products end before the next one's start, so a stage is always free to load.

#pragma once

#include "attend.cuh"

// Each thread's registers, for the same thread of the other consumer.
struct HandedWeights {
  uint4 weights[BLOCK / 16][128];
  float4 softmax[128];
  RingBarriers<1> barriers;
};

template <class Shared>
struct LatentConsumer : Consumer<Shared> {
  Ring<1> handed;

  INLINE LatentConsumer(Shared &memory, int number) : Consumer<Shared>(memory, number), handed(memory.handed.barriers) {}

  template <class Band, class Rule, class Finish>
  INLINE void attend(float (&out)[WIDTH / 2], const KeyBlocks &blocks, const Band &band, const Rule &rule, Finish finish) {
    Shared &shared = this->shared;
    auto &q = this->q;
    auto &k = this->k;
    Softmax softmax;
    q.wait_full();
    NO_UNROLL for (int n = blocks.count - 1; n >= 0; --n) {
      u32 weights[BLOCK / 4];
      k.wait_full(), Shared::fence_tiles();
      if (this->first_column == 0) {
        float scores[BLOCK / 2];
        start_dots(scores, this->queries(), shared.k[k.stage()]), wait_for<0>(scores), rule.cap(scores);
        UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.of(scores[i], i, band.rows.row, blocks[n].first);
        band.apply(scores, blocks[n]), softmax.step(weights, scores, {1, 1}, out), hand_over(weights, softmax);
        softmax.rounding[0] = softmax.rounding[1] = 0;  // both consumers must divide by the same sum
      } else {
        take_over(weights, softmax, out);
      }
      if (n == 0) q.release();
      start_weighted_sum(out, weights, shared.k[k.stage()], this->first_column), wait_for<0>(out, weights);
      k.release();
    }
    finish(softmax);
  }

  INLINE void hand_over(const u32 (&weights)[BLOCK / 4], const Softmax &softmax) {
    HandedWeights &to = this->shared.handed;
    Barrier &full = handed.wait_empty();
    UNROLL for (int i = 0; i < BLOCK / 4; i += 4) {
      to.weights[i / 4][threadIdx.x % 128] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    }
    to.softmax[threadIdx.x % 128] = {softmax.top[0], softmax.top[1], softmax.sum[0], softmax.sum[1]};
    full.arrive(), handed.advance();
  }

  INLINE void take_over(u32 (&weights)[BLOCK / 4], Softmax &softmax, float (&out)[WIDTH / 2]) {
    const HandedWeights &from = this->shared.handed;
    handed.wait_full();
    UNROLL for (int i = 0; i < BLOCK / 4; i += 4) {
      const uint4 four = from.weights[i / 4][threadIdx.x % 128];
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
    }
    const float4 now = from.softmax[threadIdx.x % 128];
    if (__any_sync(~0u, now.x != softmax.top[0] || now.y != softmax.top[1])) {
      const float shrink[] = {fast_exp2(softmax.top[0] - now.x), fast_exp2(softmax.top[1] - now.y)};
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) out[i] *= shrink[half_of(i)];
    }
    softmax = {{now.x, now.y}, {now.z, now.w}};
    __syncwarp(), handed.release();
  }
};
