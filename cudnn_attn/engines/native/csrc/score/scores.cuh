// From q.k to scores: the scale, softcap, ALiBi, a key bias and a score_mod.

#pragma once

#include "mask_and_bias.cuh"

// Scores are in base 2, except that a score_mod needs base e.
constexpr float UNIT = HAS_SCORE_MOD ? 1 : LOG2_E;

// Whether what is added to a masked score may be NaN, so that masking must come after it.
constexpr bool HIDES_LATE = HAS_TABLE || HAS_SCORE_MOD;

// A key bias, for a fragment whose columns are keys. Each lane holds two of every 64.
struct ColumnBias {
  BiasPair pairs[(BLOCK + 63) / 64] = {};

  INLINE void add_to(float (&scores)[BLOCK / 2]) const {
    u32 bits = 0;
    for (const BiasPair pair : pairs) bits |= pair.bits();
    if (!(HAS_BIAS ? __any_sync(~0u, bits) : bits)) return;  // all zeros, as inside a key-padding mask
    UNROLL
    for (int i = 0; i < BLOCK / 2; i += 4) {
      const BiasPair pair = pairs[i / 32].of_lane(i % 32 + threadIdx.x % 4);
      UNROLL
      for (int j = 0; j < 4; ++j) scores[i + j] += pair[j % 2] * UNIT;
    }
  }
};

// A fragment's rows are along AXIS, and its columns along the other.
template <Axis AXIS>
struct Scores {
  // Whether a score is only q.k, or its tanh, times a positive `factor`.
  static constexpr bool IS_PLAIN = !HAS_ALIBI && !HAS_BIAS && !HIDES_LATE;

  const Params &p;
  const WorkTile &work;
  int head;
  float factor, over_cap, slope;
  const BiasElement *bias;
  i64 bias_stride;
  int origin, keys;
  BiasElement row_biases[2];

  // `first_key` is that of the rows, if those are keys.
  INLINE Scores(const Params &p, const WorkTile &work, int head, int first_key = 0)
      : p(p), work(work), head(head) {
    const Tensors &t = p.tensors;
    factor = p.problem.factor * (UNIT / LOG2_E);
    if (HAS_SOFTCAP) over_cap = __fdividef(p.problem.scale, p.problem.softcap);
    if (HAS_ALIBI) {
      slope = t.slopes[work.sequence.number * t.slopes_stride + head] * UNIT;
      origin = work.origin;
    }
    if (HAS_BIAS) {
      bias = t.bias + t.bias_strides.of(work.sequence.number, 0, head);
      bias_stride = t.bias_strides.token;
      keys = work.sequence.kv_len;
      UNROLL
      for (int half = 0; half < 2 * (AXIS == KEYS); ++half)
        row_biases[half] = bias_of(first_key + thread_row() + 8 * half);
    }
  }

  INLINE float factor_of(int) const { return factor; }

  INLINE BiasElement bias_of(int key) const {
    return HAS_BIAS && key < keys ? __ldg(bias + key * bias_stride) : 0;
  }

  INLINE ColumnBias column_bias(int first_key) const {
    ColumnBias found;
    int key = first_key + 2 * lane();
    for (BiasPair &pair : found.pairs) {
      pair = BiasPair::of(bias_of(key), bias_of(key + 1));
      key += 64;
    }
    return found;
  }

  INLINE MaskAndBias<AXIS> mask_and_bias(int row, const Block &block) const {
    return {p, work, head, row, block};
  }

  // Softcap's tanh. It comes before the mask.
  template <int N>
  INLINE void cap(float (&dots)[N]) const {
    if (HAS_SOFTCAP) {
      UNROLL
      for (int i = 0; i < N; ++i) dots[i] = fast_tanh(dots[i] * over_cap);
    }
  }

  // The backward's P, from a score minus its row's LSE. Under a bias such as -1e9, rounding could make that
  // overflow.
  INLINE static float prob(float power) {
    return fast_exp2(HAS_BIAS || HIDES_LATE ? at_most_zero(power) : power);
  }

  // The derivative of `cap`, from its result. It is 0 for a hidden score.
  INLINE float cap_slope(float capped) const { return HAS_SOFTCAP ? fmaxf(1 - capped * capped, 0) : 1; }

  // The score of register `i`, plus `extra`, in a fragment that starts at this query and key. A `ColumnBias`
  // is not included.
  INLINE float of(float capped, int i, int query, int key, float extra = -0.f) const {
    const int along = 8 * half_of(i), across = column_of(i);
    query += AXIS == QUERIES ? thread_row() : thread_column();
    key += AXIS == QUERIES ? thread_column() : thread_row();
    if (HAS_ALIBI)
      extra -=
          slope * fabsf(float(key - query - origin) + (AXIS == QUERIES ? across - along : along - across));
    if (HAS_BIAS && AXIS == KEYS) extra += widen_bias(row_biases[half_of(i)]) * UNIT;
    return capped * factor + extra;
  }

  // The score_mod of register `i`. `add` is as for `evaluate`.
  template <class... Add>
  INLINE Evaluated modified(float score, int i, int query, int key, Add... add) const {
    const int along = thread_row() + 8 * half_of(i), across = thread_column() + column_of(i);
    query += AXIS == QUERIES ? along : across;
    key += AXIS == QUERIES ? across : along;
    return evaluate(p.extras.program, score, work.sequence.number, head, query, key, add...);
  }

  // The query and head of a thread's row, in a fragment whose rows are the queries from `first` on.
  INLINE int2 query_and_head(int half, int first) const { return {first + (thread_row() + 8 * half), head}; }

  // In a backward with a score_mod: P, and P times the score_mod's derivative. `lse` is in base 2. A score of
  // -inf stays masked, as do all those of a row that sees no key.
  INLINE float2 modified_prob(float score, float lse, bool is_idle, int i, int query, int key) const {
    const Evaluated x = modified(score, i, query, key);
    const float found = prob(is_idle || score == -INFINITE ? -INFINITE : x.value * LOG2_E - lse);
    return {found, found == 0 ? 0 : found * x.slope};
  }
};
