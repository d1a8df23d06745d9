// The online softmax of a thread's two rows, in base 2.

#pragma once

#include "fragment.cuh"

// The rescaling is lazy: `top` need only be near a row's maximum, so most blocks skip the max reduction. A
// row's bits depend on its own scores alone, even when another row sends the warp down the slow path.
struct Softmax {
  static constexpr float LOWEST = -1e37f;  // the `top` of a row that has seen no key
  // The bound on a thread's sum of P over one block. fp16 must hold each term.
  static constexpr float LARGEST = Format::OPERAND == Format::f16 ? 1 << 12 : 1 << 30;
  static constexpr float HUGE_TOP = 1 << 23;  // from here on, the rounding of `top` alone could overflow P
  static constexpr float FIRST_LIMIT = FEEDS_BACKWARD ? 0 : LARGEST;
  float top[2] = {LOWEST, LOWEST}, sum[2] = {0, 0};
  float limit[2] = {FIRST_LIMIT, FIRST_LIMIT};  // a block whose P sums to more takes the slow path
  float rounding[2] = {0, 0};                   // what packing to 16 bits has added to the dominant P
  float max_score[2] = {-INFINITE, -INFINITE};  // among the thread's own, with HAS_MAX_SCORES

  // See kv/token_scales.cuh and sm90/fwd/scaled_softmax.cuh.
  template <class Block>
  INLINE void load_scales(const Block &) {}
  template <int N>
  INLINE void scale_dots(float (&)[N], bool = true) const {}
  INLINE bool needs_every_block_checked() const { return false; }

  // P = exp2(scores * factors - top), for a row's first block.
  template <int N>
  INLINE void start(u32 (&probs)[N / 2], float (&scores)[N], const float (&factors)[2]) {
    note_max_scores(scores, factors);
    UNROLL
    for (int half = 0; half < 2; ++half)
      top[half] = fmaxf(LOWEST, quad_max(largest(scores, half)) * factors[half]);
    exponentiate_any(probs, scores, factors, sum);
    UNROLL
    for (int half = 0; half < 2; ++half) set_limit(half, factors);
  }

  // The same for a later block. If `top` must rise, it rescales the accumulator `out`.
  template <int N, int WIDTH>
  INLINE void step(u32 (&probs)[N / 2], float (&scores)[N], const float (&factors)[2], float (&out)[WIDTH]) {
    float added[2];
    note_max_scores(scores, factors);
    exponentiate(probs, scores, factors, added);
    if (__builtin_expect(is_over(added), false)) {
      UNROLL
      for (int half = 0; half < 2; ++half) set_limit(half, factors);
      if (!FEEDS_BACKWARD || is_over(added)) mend(probs, scores, factors, out, added);
    }
    sum[0] += added[0];
    sum[1] += added[1];
  }

  template <int N>
  INLINE void note_max_scores(const float (&scores)[N], const float (&factors)[2]) {
    UNROLL
    for (int half = 0; half < 2 * HAS_MAX_SCORES; ++half)
      max_score[half] = fmaxf(max_score[half], largest(scores, half) * factors[half]);
  }

  // Raises a row's entry of `max_scores`, which other splits of its keys may raise too.
  INLINE void report_max_score(int half, float *to, bool is_real) const {
    if (!HAS_MAX_SCORES) return;
    const int bits = __float_as_int(quad_max(max_score[half]) * LN_2);
    if (!is_real || thread_column()) return;
    if (bits >= 0)
      atomicMax(reinterpret_cast<int *>(to), bits);
    else
      atomicMin(reinterpret_cast<u32 *>(to), u32(bits));
  }

  INLINE bool is_over(const float (&added)[2]) const {
    return __any_sync(~0u, added[0] > limit[0] || added[1] > limit[1]);
  }

  // With FEEDS_BACKWARD, a limit never exceeds the row's sum, so a P that outweighs all before it is caught.
  INLINE void set_limit(int half, const float (&factors)[2]) {
    const float usual = FEEDS_BACKWARD ? fminf(quad_sum(sum[half]), LARGEST) : LARGEST;
    limit[half] = is_huge(half, factors) ? -1 : usual;
  }

  // With a factor of 1, nothing is rounded.
  INLINE bool is_huge(int half, const float (&factors)[2]) const {
    return factors[half] != 1 && fabsf(top[half]) >= HUGE_TOP && top[half] != LOWEST;
  }

  // The slow path: records how a dominant P was rounded, and raises `top` where P is too large.
  template <int N, int WIDTH>
  INLINE void mend(u32 (&probs)[N / 2], float (&scores)[N], const float (&factors)[2], float (&out)[WIDTH],
                   float (&added)[2]) {
    float best[2];
    bool rises[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      best[half] = largest(scores, half);
      rises[half] = (quad_max(added[half]) > LARGEST) | is_huge(half, factors);
      const float prob = fast_exp2(fmaf(best[half], factors[half], -top[half]));
      if (FEEDS_BACKWARD && added[half] > limit[half] && !rises[half])
        rounding[half] += rounded<Format::OPERAND>(prob) - prob;
    }
    if (FEEDS_BACKWARD && !__any_sync(~0u, rises[0] || rises[1])) return;
    float shrink[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float before = top[half], highest = quad_max(best[half]) * factors[half];
      if (rises[half]) top[half] = fmaxf(before, highest);
      shrink[half] = fast_exp2(before - top[half]);
      sum[half] *= shrink[half];
      rounding[half] *= shrink[half];
      set_limit(half, factors);
    }
    exponentiate_any(probs, scores, factors, added);
    UNROLL
    for (int i = 0; i < WIDTH; ++i) out[i] *= shrink[half_of(i)];
  }

  template <int N>
  INLINE static float largest(const float (&scores)[N], int half) {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    UNROLL
    for (int i = 4 + 2 * half; i < N; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaxf(even, odd);
  }

  // Like `exponentiate`, but a huge row's products are first rounded as its `top` was.
  template <int N>
  INLINE void exponentiate_any(u32 (&probs)[N / 2], float (&scores)[N], const float (&factors)[2],
                               float (&sums)[2]) {
    float rest[] = {factors[0], factors[1]};
    const bool huge[] = {is_huge(0, factors), is_huge(1, factors)};
    if (__builtin_expect(huge[0] || huge[1], false)) {
      UNROLL
      for (int i = 0; i < N; ++i)
        scores[i] = __fmul_rn(scores[i], huge[half_of(i)] ? factors[half_of(i)] : 1);
      UNROLL
      for (int half = 0; half < 2; ++half) rest[half] = huge[half] ? 1 : factors[half];
    }
    exponentiate(probs, scores, rest, sums);
  }

  template <int N>
  INLINE void exponentiate(u32 (&probs)[N / 2], const float (&scores)[N], const float (&factors)[2],
                           float (&sums)[2]) {
    UNROLL
    for (int i = 0; i < N; i += 2) {
      const float shift = -top[half_of(i)], factor = factors[half_of(i)];
      const float pair[] = {fast_exp2(fmaf(scores[i], factor, shift)),
                            fast_exp2(fmaf(scores[i + 1], factor, shift))};
      sums[half_of(i)] = i < 4 ? pair[0] + pair[1] : sums[half_of(i)] + (pair[0] + pair[1]);
      probs[i / 2] = pack<Format::OPERAND>(pair[0], pair[1]);
    }
  }

  // Returns a row's LSE in base e, and sets the factor that normalises its output. `sink` may be -inf.
  //
  // The PV GEMM takes P rounded to 16 bits. The rounding of a dominant P would scale the whole output row,
  // and so bias the backward's delta. With FEEDS_BACKWARD, the divisor has such a P as it was rounded.
  INLINE float finish(int half, float sink, float &factor) const {
    const float highest = fmaxf(top[half], sink * LOG2_E), kept = fast_exp2(top[half] - highest);
    const float total = quad_sum(sum[half]) * kept + fast_exp2(sink * LOG2_E - highest);
    const float divisor = FEEDS_BACKWARD ? fmaf(quad_sum(rounding[half]), kept, total) : total;
    factor = total == 0 ? 0 : __fdividef(kept, divisor);
    return (highest + __log2f(total)) * LN_2;
  }
};
