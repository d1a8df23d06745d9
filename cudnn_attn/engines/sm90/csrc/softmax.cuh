// The online softmax of a thread's two rows, in base 2.

#pragma once

#include "fragment.cuh"

struct Softmax {
  static constexpr float LOWEST = -1e37f;  // the maximum of a row that has seen no key
  static constexpr float SLACK = 8;        // the maximum is renewed only once it has grown by this much
  float top[2] = {LOWEST, LOWEST}, sum[2] = {0, 0}, shrink[2];

  // Turns `scores * factor` into weights. If this returns true, `rescale` the sums so far.
  template <int N>
  INLINE bool step(float (&scores)[N], float factor) {
    float high[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
      UNROLL for (int i = 4 + 2 * half; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      high[half] = quad_max(fmaxf(even, odd)) * factor;
    }
    const bool renews = __any_sync(~0u, high[0] > top[0] + SLACK || high[1] > top[1] + SLACK);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float next = renews ? fmaxf(top[half], high[half]) : top[half];
      shrink[half] = fast_exp2(top[half] - next);
      top[half] = next, sum[half] *= shrink[half];
    }
    UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(scores[i] * factor - top[half_of(i)]);
      sum[half_of(i)] += scores[i];
    }
    return renews;
  }

  template <int N>
  INLINE void rescale(float (&out)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) out[i] *= shrink[half_of(i)];
  }

  // Gives a row's natural LSE, and the factor that normalises its output. `sink` may be -inf.
  INLINE float finish(int half, float sink, float &factor) const {
    const float highest = fmaxf(top[half], sink * LOG2_E), kept = fast_exp2(top[half] - highest);
    const float total = quad_sum(sum[half]) * kept + fast_exp2(sink * LOG2_E - highest);
    factor = total == 0 ? 0 : __fdividef(kept, total);
    return (highest + __log2f(total)) * LN_2;
  }
};
