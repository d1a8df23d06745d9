// The online softmax of a thread's two rows, in base 2.

#pragma once

#include "fragment.cuh"

// `top` need only be near a row's maximum, so most blocks keep it and never look for their own.
struct Softmax {
  static constexpr float LOWEST = -1e37f;  // the `top` of a row that has seen no key
  static constexpr float LARGEST = 4096;   // sum of a thread's weights in a block, so that fp16 holds each
  float top[2] = {LOWEST, LOWEST}, sum[2] = {0, 0};

  // Turns scores, times their rows' factors, into weights, for a row's first block.
  template <int N>
  INLINE void start(u32 (&weights)[N / 2], const float (&scores)[N], const float (&factors)[2]) {
    raise_top(scores, factors), weigh(weights, scores, factors, sum);
  }

  // The same for a later block. If `top` must rise, the output so far is scaled down to match.
  template <int N, int WIDTH>
  INLINE void step(u32 (&weights)[N / 2], const float (&scores)[N], const float (&factors)[2], float (&out)[WIDTH]) {
    float added[2];
    weigh(weights, scores, factors, added);
    if (__builtin_expect(__any_sync(~0u, added[0] > LARGEST || added[1] > LARGEST), false)) {
      const float before[] = {top[0], top[1]};
      raise_top(scores, factors), weigh(weights, scores, factors, added);
      const float shrink[] = {fast_exp2(before[0] - top[0]), fast_exp2(before[1] - top[1])};
      sum[0] *= shrink[0], sum[1] *= shrink[1];
      UNROLL for (int i = 0; i < WIDTH; ++i) out[i] *= shrink[half_of(i)];
    }
    sum[0] += added[0], sum[1] += added[1];
  }

  template <int N>
  INLINE void raise_top(const float (&scores)[N], const float (&factors)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
      UNROLL for (int i = 4 + 2 * half; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      top[half] = fmaxf(top[half], quad_max(fmaxf(even, odd)) * factors[half]);
    }
  }

  template <int N>
  INLINE void weigh(u32 (&weights)[N / 2], const float (&scores)[N], const float (&factors)[2], float (&sums)[2]) const {
    UNROLL for (int i = 0; i < N; i += 2) {
      const float shift = -top[half_of(i)], factor = factors[half_of(i)];
      const float pair[] = {fast_exp2(fmaf(scores[i], factor, shift)), fast_exp2(fmaf(scores[i + 1], factor, shift))};
      sums[half_of(i)] = i < 4 ? pair[0] + pair[1] : sums[half_of(i)] + (pair[0] + pair[1]);
      weights[i / 2] = pack<Format::OPERAND>(pair[0], pair[1]);
    }
  }

  // Gives a row's natural LSE, and the factor that normalises its output. `sink` may be -inf.
  INLINE float finish(int half, float sink, float &factor) const {
    const float highest = fmaxf(top[half], sink * LOG2_E), kept = fast_exp2(top[half] - highest);
    const float total = quad_sum(sum[half]) * kept + fast_exp2(sink * LOG2_E - highest);
    factor = total == 0 ? 0 : __fdividef(kept, total);
    return (highest + __log2f(total)) * LN_2;
  }
};
