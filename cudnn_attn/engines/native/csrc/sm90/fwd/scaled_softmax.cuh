// The softmax after a QK GEMM in eight bits, which applies the inputs' scales.

#pragma once

#include "../../common/softmax.cuh"
#include "../../schedule/q_tile.cuh"
#include "../../score/scores.cuh"

// q.k is a GEMM's result times a row's unit.
struct DotUnits {
  // Whether the softmax's own multiplication can apply it.
  static constexpr bool CAN_WAIT = Scores<QUERIES>::IS_PLAIN && !HAS_SOFTCAP && !HAS_MAX_SCORES;
  float units[2];

  // It comes before the mask, so a unit that is 0, negative or not finite reaches no hidden score.
  INLINE bool must_apply() const {
    const auto is_usual = [](float unit) { return unit > 1e-18f && unit < 1e18f; };
    return !CAN_WAIT || __builtin_expect(!__all_sync(~0u, is_usual(units[0]) && is_usual(units[1])), false);
  }

  template <int N>
  INLINE void apply(float (&dots)[N], const float (&offsets)[2]) {
    UNROLL
    for (int i = 0; i < N; ++i) dots[i] = fmaf(dots[i], units[half_of(i)], offsets[half_of(i)]);
    units[0] = units[1] = 1;
  }
};

struct ScaledSoftmax : Softmax, DotUnits {
  const Params &p;
  float of_q[2], of_k = 1;
  float offsets[2] = {};  // what taking the mean out of K has taken from a row's q.k
  const float *of_blocks;

  INLINE ScaledSoftmax(const Params &p, const WorkTile &work, const QTile &rows) : p(p) {
    const Fp8Scales &scales = p.extras.scales;
    if (IS_INT8) of_blocks = scales.of_blocks + block_slot(p, work, p.problem.over_group(rows.head));
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = work.sequence.q_start + min(rows.of_thread(half), work.sequence.q_len - 1);
      const float2 own = IS_INT8 ? __ldg(scales.of_rows + p.problem.lse.of(work.entry, token, rows.head))
                                 : float2{or_one(scales.q) * or_one(scales.k), 0};
      of_q[half] = own.x;
      offsets[half] = own.y;
    }
  }

  INLINE void load_scales(const Block &block) {
    if (IS_INT8 && block.first < block.past) of_k = __ldg(of_blocks + block.first);
  }

  // Inner blocks skip `must_apply`, whose branch would keep their exponentials from overlapping a GEMM. With
  // no mask, only a negative unit needs it.
  INLINE bool needs_every_block_checked() const { return !IS_INT8 && of_q[0] < 0; }

  // An offset changes no weight, so plain scores do without it until `finish`.
  template <int N>
  INLINE void scale_dots(float (&dots)[N], bool at_edge) {
    UNROLL
    for (int half = 0; half < 2; ++half) units[half] = of_q[half] * of_k;
    if (!CAN_WAIT || (at_edge && must_apply()))
      apply(dots, {CAN_WAIT ? 0 : offsets[0], CAN_WAIT ? 0 : offsets[1]});
  }

  template <int N>
  INLINE void start(u32 (&probs)[N / 2], float (&scores)[N], const float (&factors)[2]) {
    Softmax::start(probs, scores, {factors[0] * units[0], factors[1] * units[1]});
  }

  template <int N, int WIDTH>
  INLINE void step(u32 (&probs)[N / 2], float (&scores)[N], const float (&factors)[2], float (&out)[WIDTH]) {
    Softmax::step(probs, scores, {factors[0] * units[0], factors[1] * units[1]}, out);
  }

  INLINE float finish(int half, float sink, float &factor) const {
    Softmax moved = *this;
    if (CAN_WAIT && IS_INT8 && top[half] != LOWEST) moved.top[half] += offsets[half] * p.problem.factor;
    const float lse = moved.finish(half, sink, factor);
    factor *= or_one(p.extras.scales.v);
    return lse;
  }
};

INLINE auto training_softmax(const Params &p, const WorkTile &work, const QTile &rows) {
  if constexpr (IS_FP8)
    return ScaledSoftmax(p, work, rows);
  else
    return Softmax();
}
