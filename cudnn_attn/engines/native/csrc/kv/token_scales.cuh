// The softmax over an FP8 cache that has a scale for each token and KV head.
//
// K's scales multiply the scores. V's multiply P, which must still fit in fp16. So a row's P and its
// accumulator are in units of the largest such product that the row has met.

#pragma once

#include "../common/softmax.cuh"
#include "paged_kv.cuh"

struct TokenScaledSoftmax : Softmax {
  static constexpr int HELD = (BLOCK + 31) / 32;  // keys of a block, for each lane
  static constexpr float LEAST_UNIT = 1e-30f;
  const ServingParams &p;
  const WorkTile &work;
  float of_k[HELD], of_v[HELD];
  float unit[2] = {LEAST_UNIT, LEAST_UNIT};

  INLINE TokenScaledSoftmax(const ServingParams &p, const WorkTile &work) : p(p), work(work) {}

  // The scales of a key that is not read may be NaN, and are not read either.
  INLINE void load_scales(KvBlock block) {
    const KvLocator<8> finder(p, work);
    UNROLL
    for (int n = 0; n < HELD; ++n) {
      const KvRow place = finder.find(p, block, block.first + (32 * n + lane()) % BLOCK);
      const u32 page = place.checked_page(p.seqs.table);
      of_k[n] = place.token == NO_ROW ? 0 : p.k_scale.of_token(page, place.token, work.unit);
      of_v[n] = place.token == NO_ROW ? 0 : p.v_scale.of_token(page, place.token, work.unit);
    }
  }

  INLINE static void scale_columns(float (&x)[BLOCK / 2], const float (&scales)[HELD]) {
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) {
      if (half_of(i)) continue;
      const float scale = __shfl_sync(~0u, scales[column_of(i) / 32], column_of(i) % 32 + thread_column());
      x[i] *= scale;
      x[i + 2] *= scale;
    }
  }

  INLINE void scale_dots(float (&dots)[BLOCK / 2], bool = true) const { scale_columns(dots, of_k); }

  INLINE void start(u32 (&probs)[BLOCK / 4], float (&scores)[BLOCK / 2], const float (&factors)[2]) {
    float nothing[4] = {};
    step(probs, scores, factors, nothing);
  }

  template <int WIDTH>
  INLINE void step(u32 (&probs)[BLOCK / 4], float (&scores)[BLOCK / 2], const float (&factors)[2],
                   float (&out)[WIDTH]) {
    note_max_scores(scores, factors);
    float before[2], shrink[2], over_unit[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float highest = fmaxf(top[half], __fmul_rn(quad_max(largest(scores, half)), factors[half]));
      const float kept = fast_exp2(top[half] - highest);
      top[half] = highest;
      sum[half] *= kept;
      before[half] = unit[half] * kept;
      unit[half] = fmaxf(before[half], LEAST_UNIT);
    }
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) {
      scores[i] = fast_exp2(__fmul_rn(scores[i], factors[half_of(i)]) - top[half_of(i)]);
      sum[half_of(i)] += scores[i];
    }
    scale_columns(scores, of_v);
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) unit[half_of(i)] = fmaxf(unit[half_of(i)], fabsf(scores[i]));
    UNROLL
    for (int half = 0; half < 2; ++half) {
      unit[half] = quad_max(unit[half]);
      over_unit[half] = __fdividef(1, unit[half]);
      shrink[half] = before[half] == unit[half] ? 1 : before[half] * over_unit[half];
    }
    UNROLL
    for (int i = 0; i < BLOCK / 2; i += 2)
      probs[i / 2] =
          pack<Format::OPERAND>(scores[i] * over_unit[half_of(i)], scores[i + 1] * over_unit[half_of(i)]);
    if (!__any_sync(~0u, shrink[0] != 1 || shrink[1] != 1)) return;
    UNROLL
    for (int i = 0; i < WIDTH; ++i) out[i] *= shrink[half_of(i)];
  }

  INLINE float finish(int half, float sink, float &factor) const {
    const float lse = Softmax::finish(half, sink, factor);
    factor *= unit[half];
    return lse;
  }
};

INLINE auto serving_softmax(const ServingParams &p, const WorkTile &work) {
  if constexpr (HAS_TOKEN_SCALES)
    return TokenScaledSoftmax(p, work);
  else
    return Softmax();
}
