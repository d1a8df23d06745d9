// From dot products to scores in base 2: the scale, softcap, ALiBi and a bias for each key.

#pragma once

#include "work.cuh"

// The bias of a block of keys that are a fragment's columns. Each lane holds two of every 64.
struct ColumnBias {
  u32 pairs[(BLOCK + 63) / 64] = {};

  INLINE void add_to(float (&scores)[BLOCK / 2]) const {
    u32 bits = 0;
    for (const u32 pair : pairs) bits |= pair;
    if (!(HAS_BIAS ? __any_sync(~0u, bits) : bits)) return;  // as within a key-padding mask
    UNROLL for (int i = 0; i < BLOCK / 2; i += 4) {
      const u32 pair = __shfl_sync(~0u, pairs[i / 32], i % 32 + threadIdx.x % 4);
      UNROLL for (int j = 0; j < 4; ++j) scores[i + j] += widen(pair >> j % 2 * 16) * LOG2_E;
    }
  }
};

// A fragment's rows are along AXIS, and its columns along the other.
template <Axis AXIS>
struct Scores {
  // Whether a score is its dot product, or that one's tanh, times a `factor` above 0.
  static constexpr bool IS_PLAIN = !HAS_ALIBI && !HAS_BIAS;

  float factor, over_cap, slope;
  const Element *bias;
  i64 bias_stride;
  int origin, keys;

  INLINE Scores(const Params &p, const Work &work, int head) {
    const Tensors &t = p.tensors;
    factor = p.problem.factor;
    if (HAS_SOFTCAP) over_cap = __fdividef(p.problem.scale, p.problem.softcap);
    if (HAS_ALIBI) slope = t.slopes[work.sequence.number * t.slopes_stride + head] * LOG2_E, origin = work.origin;
    if (HAS_BIAS) {
      bias = t.bias + t.bias_strides.of(work.sequence.number, 0, head);
      bias_stride = t.bias_strides.token, keys = work.sequence.kv_len;
    }
  }

  INLINE Element bias_of(int key) const { return HAS_BIAS && key < keys ? __ldg(bias + key * bias_stride) : 0; }

  INLINE ColumnBias column_bias(int first_key) const {
    ColumnBias found;
    int key = first_key + 2 * lane();
    for (u32 &pair : found.pairs) pair = bias_of(key) | u32(bias_of(key + 1)) << 16, key += 64;
    return found;
  }

  // Comes before the mask.
  template <int N>
  INLINE void cap(float (&dots)[N]) const {
    if (HAS_SOFTCAP) {
      UNROLL for (int i = 0; i < N; ++i) dots[i] = fast_tanh(dots[i] * over_cap);
    }
  }

  // From a score less its row's LSE. Under a bias such as -1e9, rounding could make that overflow.
  INLINE static float weight(float power) { return fast_exp2(HAS_BIAS ? at_most_zero(power) : power); }

  // The derivative of `cap`, from its result. It is 0 for a hidden score.
  INLINE float cap_slope(float capped) const { return HAS_SOFTCAP ? fmaxf(1 - capped * capped, 0) : 1; }

  // The score of register `i`, plus `extra`, in a fragment that starts at this query and key.
  // It lacks the bias if that is by column.
  INLINE float of(float capped, int i, int query, int key, float extra = -0.f) const {
    const int along = 8 * half_of(i), across = column_of(i);
    query += AXIS == QUERIES ? thread_row() : thread_column();
    key += AXIS == QUERIES ? thread_column() : thread_row();
    if (HAS_ALIBI) extra -= slope * fabsf(float(key - query - origin) + (AXIS == QUERIES ? across - along : along - across));
    if (HAS_BIAS && AXIS == KEYS) extra += widen(bias_of(key + along)) * LOG2_E;
    return capped * factor + extra;
  }
};
