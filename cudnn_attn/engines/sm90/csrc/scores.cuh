// From dot products to scores in base 2: the scale, softcap, ALiBi and a bias for each key.

#pragma once

#include "work.cuh"

constexpr bool ADDS_TO_SCORES = HAS_ALIBI || HAS_BIAS;

// A fragment's rows are along AXIS, and its columns along the other.
template <Axis AXIS>
struct Scores {
  float factor, over_cap, slope;
  const Element *bias;
  i64 bias_stride;
  int origin, keys;

  INLINE Scores(const Params &p, const Work &work, int head) {
    const Tensors &t = p.tensors;
    factor = (HAS_SOFTCAP ? p.problem.softcap : p.problem.scale) * LOG2_E;
    if (HAS_SOFTCAP) over_cap = __fdividef(p.problem.scale, p.problem.softcap);
    if (HAS_ALIBI) slope = t.slopes[work.sequence.number * t.slopes_stride + head] * LOG2_E, origin = work.origin;
    if (HAS_BIAS) {
      bias = t.bias + t.bias_strides.of(work.sequence.number, 0, head);
      bias_stride = t.bias_strides.token, keys = work.sequence.kv_len;
    }
  }

  // Comes before the mask.
  template <int N>
  INLINE void cap(float (&dots)[N]) const {
    if (HAS_SOFTCAP) {
      UNROLL for (int i = 0; i < N; ++i) dots[i] = fast_tanh(dots[i] * over_cap);
    }
  }

  // The derivative of `cap`, from its result. It is 0 for a hidden score.
  INLINE float cap_slope(float capped) const { return HAS_SOFTCAP ? fmaxf(1 - capped * capped, 0) : 1; }

  // The score of register `i`, plus `extra`, in a fragment that starts at this query and key.
  INLINE float of(float capped, int i, int query, int key, float extra) const {
    const int along = 8 * half_of(i), across = column_of(i);
    query += AXIS == QUERIES ? thread_row() : thread_column();
    key += AXIS == QUERIES ? thread_column() : thread_row();
    if (HAS_ALIBI) extra -= slope * fabsf(float(key - query - origin) + (AXIS == QUERIES ? across - along : along - across));
    key += AXIS == QUERIES ? across : along;
    if (HAS_BIAS && key < keys) extra += widen(__ldg(bias + key * bias_stride)) * LOG2_E;
    return capped * factor + extra;
  }
};
