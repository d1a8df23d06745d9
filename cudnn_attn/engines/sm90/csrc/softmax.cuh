// The online softmax of a thread's two rows, in base 2.

#pragma once

#include "fragment.cuh"

#ifndef SHARP
#define SHARP 1
#endif

// `top` need only be near a row's maximum, so most blocks keep it and never look for their own.
// A row's bits depend on its own scores alone, whatever the other rows of its warp make it redo.
struct Softmax {
  static constexpr float LOWEST = -1e37f;  // the `top` of a row that has seen no key
  static constexpr float LARGEST = 4096;   // sum of a thread's weights in a block, so that fp16 holds each
  static constexpr float HUGE_TOP = 1 << 23;  // from here on, the rounding of `top` alone could overflow a weight
  float top[2] = {LOWEST, LOWEST}, sum[2] = {0, 0};
  int peak[2] = {0, 0};   // the bits of the thread's largest weight
  float extra[2] = {0, 0};
  bool has_huge = false;  // in any row of the warp

  // Turns scores, times their rows' factors, into weights, for a row's first block.
  template <int N>
  INLINE void start(u32 (&weights)[N / 2], float (&scores)[N], const float (&factors)[2]) {
    redo(weights, scores, factors, {true, true}, sum);
  }

  // The same for a later block. If `top` must rise, the output so far is scaled down to match.
  template <int N, int WIDTH>
  INLINE void step(u32 (&weights)[N / 2], float (&scores)[N], const float (&factors)[2], float (&out)[WIDTH]) {
    float added[2];
    weigh(weights, scores, factors, added);
    const float limits[] = {SHARP == 2 ? fminf(fmaf(sum[0], 3, 1), LARGEST) : LARGEST, SHARP == 2 ? fminf(fmaf(sum[1], 3, 1), LARGEST) : LARGEST};
    if (__builtin_expect(__any_sync(~0u, added[0] > limits[0] || added[1] > limits[1] || has_huge), false)) {
      if (SHARP != 2 || __any_sync(~0u, added[0] > LARGEST || added[1] > LARGEST || has_huge)) {
        const float before[] = {top[0], top[1]};
        const auto must_rise = [&](int half) { return (quad_max(added[half]) > LARGEST) | is_huge(half, factors); };
        redo(weights, scores, factors, {must_rise(0), must_rise(1)}, added);
        const float shrink[] = {fast_exp2(before[0] - top[0]), fast_exp2(before[1] - top[1])};
        sum[0] *= shrink[0], sum[1] *= shrink[1], extra[0] *= shrink[0], extra[1] *= shrink[1];
        UNROLL for (int i = 0; i < WIDTH; ++i) out[i] *= shrink[half_of(i)];
      }
      if (SHARP == 2) {
        float rounded[2] = {};
        UNROLL for (int i = 0; i < N / 2; ++i) rounded[i % 2] += widen(weights[i]) + widen(weights[i] >> 16);
        UNROLL for (int half = 0; half < 2; ++half) extra[half] += added[half] > limits[half] ? rounded[half] - added[half] : 0;
      }
    }
    sum[0] += added[0], sum[1] += added[1];
  }

  // With a factor of 1, nothing is rounded.
  INLINE bool is_huge(int half, const float (&factors)[2]) const {
    return factors[half] != 1 && fabsf(top[half]) >= HUGE_TOP && top[half] != LOWEST;
  }

  // Weighs after raising these rows' `top` to their maximum. A huge row's products are rounded as `top` is.
  template <int N>
  INLINE void redo(u32 (&weights)[N / 2], float (&scores)[N], const float (&factors)[2], const bool (&rises)[2], float (&sums)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
      UNROLL for (int i = 4 + 2 * half; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float highest = fmaxf(top[half], quad_max(fmaxf(even, odd)) * factors[half]);
      if (rises[half]) top[half] = highest, peak[half] = 0;
    }
    float rest[] = {factors[0], factors[1]};
    has_huge = __any_sync(~0u, is_huge(0, factors) || is_huge(1, factors));
    if (__builtin_expect(has_huge, false)) {
      const float early[] = {is_huge(0, factors) ? factors[0] : 1, is_huge(1, factors) ? factors[1] : 1};
      UNROLL for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], early[half_of(i)]);
      UNROLL for (int half = 0; half < 2; ++half) rest[half] = is_huge(half, factors) ? 1 : factors[half];
    }
    weigh(weights, scores, rest, sums);
  }

  template <int N>
  INLINE void weigh(u32 (&weights)[N / 2], const float (&scores)[N], const float (&factors)[2], float (&sums)[2]) {
    UNROLL for (int i = 0; i < N; i += 2) {
      const int half = half_of(i);
      const float shift = -top[half], factor = factors[half];
      const float pair[] = {fast_exp2(fmaf(scores[i], factor, shift)), fast_exp2(fmaf(scores[i + 1], factor, shift))};
      sums[half] = i < 4 ? pair[0] + pair[1] : sums[half] + (pair[0] + pair[1]);
      if (SHARP == 1) peak[half] = __vimax3_s32(peak[half], __float_as_int(pair[0]), __float_as_int(pair[1]));
      weights[i / 2] = pack<Format::OPERAND>(pair[0], pair[1]);
    }
  }

  // Gives a row's natural LSE, and the factor that normalises its output. `sink` may be -inf.
  //
  // The output has its weights rounded. The rounding of one that dominates would scale the whole row, and so
  // spoil a backward's delta. So the divisor has each thread's largest weight as it was rounded.
  INLINE float finish(int half, float sink, float &factor) const {
    const float highest = fmaxf(top[half], sink * LOG2_E), kept = fast_exp2(top[half] - highest);
    const float total = quad_sum(sum[half]) * kept + fast_exp2(sink * LOG2_E - highest);
    const float largest = __int_as_float(peak[half]);
    const float rounding = SHARP == 2 ? extra[half] : rounded<Format::OPERAND>(largest) - largest;
    factor = total == 0 ? 0 : __fdividef(kept, SHARP ? fmaf(quad_sum(rounding), kept, total) : total);
    return (highest + __log2f(total)) * LN_2;
  }
};
