// The softmax between two GEMMs in e4m3.
//
// e4m3 has too little range for all of a row's weights. So each block's P is relative to that block's own
// largest score, and `weights` brings its product with V to the row's units.

#pragma once

#include "../fwd/scaled_softmax.cuh"

struct Fp8Softmax : Softmax, DotUnits {
  static constexpr float PEAK = 8;  // a block's largest P is 2^PEAK
  static constexpr float LAG = 8;   // `top` rises once a score is this far above it
  float of_qk, weights[2];

  INLINE Fp8Softmax(float of_qk) : of_qk(of_qk) {}

  template <int N>
  INLINE void scale_dots(float (&dots)[N]) {
    units[0] = units[1] = of_qk;
    if (must_apply()) apply(dots, {0, 0});
  }

  // P in e4m3, as the A operand of a GEMM over keys in the order of transpose.cuh.
  template <int N, int WIDTH>
  INLINE void step(u32 (&probs)[N / 4], float (&scores)[N], float factor, float (&out)[WIDTH]) {
    float best[2], factors[2], highest[2], shifts[2], added[2];
    bool is_unusual = false;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      best[half] = quad_max(largest(scores, half));
      factors[half] = factor * units[half];
      highest[half] = __fmul_rn(best[half], factors[half]);
      shifts[half] = PEAK - highest[half];
      if (HAS_MAX_SCORES) max_score[half] = fmaxf(max_score[half], highest[half]);
      is_unusual |= highest[half] > top[half] + LAG || fabsf(highest[half]) > 1 << 16;
    }
    if (__builtin_expect(__any_sync(~0u, is_unusual), false)) {
      float shrink[2];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const float before = top[half];
        top[half] = highest[half] > before + LAG ? highest[half] : before;
        shrink[half] = fast_exp2(before - top[half]);
        sum[half] *= shrink[half];
        // A huge score would lose too much in the rounding of its shift.
        const bool is_huge = fabsf(highest[half]) > 1 << 16;
        if (is_huge) shifts[half] = PEAK;
        if (!is_huge || best[half] == -INFINITE) best[half] = 0;
      }
      UNROLL
      for (int i = 0; i < N; ++i) scores[i] -= best[half_of(i)];
      UNROLL
      for (int i = 0; i < WIDTH; ++i) out[i] *= shrink[half_of(i)];
    }
    UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const int half = i % 2, first = i / 2 * 8 + 2 * half;
      float four[4];
      UNROLL
      for (int j = 0; j < 4; ++j)
        four[j] = fast_exp2(fmaf(scores[first + j / 2 * 4 + j % 2], factors[half], shifts[half]));
      const float total = (four[0] + four[1]) + (four[2] + four[3]);
      added[half] = i < 2 ? total : added[half] + total;
      probs[i] = pack_fp8(four);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      weights[half] = fast_exp2(highest[half] - top[half] - PEAK);
      sum[half] = fmaf(added[half], weights[half], sum[half]);
    }
  }
};
