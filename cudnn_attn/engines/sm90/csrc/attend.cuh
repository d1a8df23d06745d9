// A consumer's loop in a forward. Its rows meet their blocks of keys from the last to the first.

#pragma once

#include "products.cuh"
#include "query_item.cuh"
#include "roles.cuh"
#include "scores.cuh"
#include "softmax.cuh"

constexpr int WIDTH = HEAD_SIZE_V / SLICES;  // of a consumer's output

// ptxas puts a few of a block's exponentials under the consumer's own product with the values before.
// With plain scores, most of them measure faster at head size 128, and none at 256 or with three consumers.
constexpr bool HAS_TERMS = WALKS || HAS_ALIBI || HAS_BIAS || HAS_SCORE_MOD;
constexpr bool OVERLAPS_MOST = !HAS_TERMS && HEAD_SIZE == 128 && WARPGROUPS == 2;
constexpr bool OVERLAPS_NONE = !HAS_TERMS && !HAS_SOFTCAP && (HEAD_SIZE == 256 || WARPGROUPS == 3);

// `Shared` has the tiles `q`, `k` and `values()`, their barriers, and `fence_tiles`, which makes what
// has arrived in them visible to the tensor cores.
template <class Shared>
struct Consumer {
  Shared &shared;
  const int tile, first_column;
  const Turns<> turns;
  Ring<ITEM_STAGES> q{shared.q_barriers};
  Ring<STAGES> k{shared.k_barriers}, v{shared.v_barriers};

  INLINE Consumer(Shared &memory, int number)
      : shared(memory), tile(number / SLICES), first_column(number % SLICES * WIDTH), turns(number) {}

  // The second term is 0. It keeps the compiler from holding a wide tile's many descriptors in registers.
  INLINE auto &queries() const { return shared.q[q.stage() + (HEAD_SIZE > 512) * (k.steps / 256)][tile]; }

  // For a consumer that has no row in an item of so many blocks.
  INLINE void skip(int count) {
    q.wait_full(), q.release();
    NO_UNROLL for (int n = 0; n < count; ++n) {
      k.wait_full(), k.release();
      if (n > 0) turns.wait(), turns.pass();
      v.wait_full(), v.release();
    }
  }

  // Sums the weighted values into `out`. `finish` gets the softmax while the last product runs.
  template <class Blocks, class Band, class Rule, class Finish>
  INLINE void attend(float (&out)[WIDTH / 2], const Blocks &blocks, const Band &band, const Rule &rule, Finish finish) {
    const float factors[] = {Rule::IS_PLAIN ? rule.factor_of(0) : LOG2_E / UNIT, Rule::IS_PLAIN ? rule.factor_of(1) : LOG2_E / UNIT};
    const int row = band.rows.row;
    float scores[BLOCK / 2];
    u32 weights[BLOCK / 4];
    Softmax softmax;
    [[maybe_unused]] int stray = 0;

    // A block at an edge of the band is masked, and the last one frees q.
    const auto finish_scores = [&](int n, KeyBlock block, bool at_edge, const ColumnBias &bias, const Tables<QUERIES> &tables) {
      k.release();
      if (at_edge && n == 0) q.release();
      rule.cap(scores);
      if (!Rule::IS_PLAIN) {
        UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.of(scores[i], i, row, block.first);
        bias.add_to(scores), tables.add_to(scores, UNIT);
      }
      if (CHECKS_INDICES && at_edge) band.apply(scores, block), tables.hide(scores);
      UNROLL for (int i = 0; i < BLOCK / 2 * HAS_SCORE_MOD; ++i) {
        if constexpr (CHECKS_INDICES) rule.find_stray(stray, scores[i], i, row, block.first);
        const float modified = rule.modified(scores[i], i, row, block.first).value;
        scores[i] = (HAS_BIAS || HAS_TABLE) && scores[i] == -INFINITE ? -INFINITE : modified;
      }
      if (at_edge) band.apply(scores, block), tables.hide(scores);
    };
    // Finds block n's scores while the block before it is added to the output.
    const auto multiply = [&](int n, bool at_edge) {
      k.wait_full();
      const KeyBlock block = blocks.at(n, k.stage());
      const ColumnBias bias = rule.column_bias(block.first);
      if (STAGES > 2) v.wait_full();
      Shared::fence_tiles();
      turns.wait(), start_dots(scores, queries(), shared.k[k.stage()]);
      if (STAGES <= 2) v.wait_full(), Shared::fence_tiles();  // with so few stages, it may still be on its way
      start_weighted_sum(out, weights, shared.values(v.stage()), first_column), turns.pass();
      const Tables<QUERIES> tables = rule.tables(row, block);
      wait_for<OVERLAPS_NONE ? 0 : 1>(scores), finish_scores(n, block, at_edge, bias, tables);
      if (OVERLAPS_MOST) finish_before_next_wait(v, scores);
      wait_for<0>(out, weights), v.release();
    };

    int n = blocks.count - 1;
    q.wait_full(), k.wait_full(), Shared::fence_tiles(), start_dots(scores, queries(), shared.k[k.stage()]);
    const KeyBlock last = blocks.at(n, k.stage());
    const ColumnBias bias = rule.column_bias(last.first);
    const Tables<QUERIES> tables = rule.tables(row, last);
    const int2 inner = band.inner_blocks(blocks);
    wait_for<0>(scores), finish_scores(n, last, true, bias, tables), softmax.start(weights, scores, factors);
    NO_UNROLL while (n-- > 0) {
      NO_UNROLL for (; n >= inner.x && n < inner.y; --n) {
        multiply(n, false), softmax.step(weights, scores, factors, out);
      }
      multiply(n, true), softmax.step(weights, scores, factors, out);
    }
    v.wait_full(), Shared::fence_tiles(), start_weighted_sum(out, weights, shared.values(v.stage()), first_column);
    finish(softmax);
    wait_for<0>(out, weights), v.release();
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }
};
