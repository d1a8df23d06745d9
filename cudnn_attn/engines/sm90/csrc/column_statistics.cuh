// The statistics of a block of queries, for fragments whose columns those are.
//
// A thread would need a value for each of its columns, and its loads from shared memory would wait
// behind the tensor cores'. So those subtract the statistics, in one more step of each product.

#pragma once

#include "products.cuh"
#include "statistics.cuh"

struct ColumnStatistics {
  StoredStatistics rows[2][BLOCK];
  StoredStatistics picks_lse[8], picks_delta[8];  // left operands
  RingBarriers<2> barriers;

  INLINE void init() {
    constexpr Terms PICK = {0xbf00bf00, 0xbf00};  // each is -1/2, as the product takes each term twice
    for (int i = 0; i < 8; ++i) picks_lse[i] = {PICK, {}}, picks_delta[i] = {{}, PICK};
    barriers.init();
  }

  INLINE void load(Ring<2> &ring, const StoredStatistics *from) {
    load_bytes(rows[ring.stage()], from, sizeof(rows[0]), ring.expect(sizeof(rows[0]))), ring.advance();
  }
};

// A consumer's place among them.
struct StatisticsReader : Ring<2> {
  ColumnStatistics &shared;

  INLINE StatisticsReader(ColumnStatistics &all) : Ring(all.barriers), shared(all) {}

  // The dot products, less the LSE. Softcap or a score_mod must come between the two, so then it is left in.
  INLINE void start_scores(float (&scores)[BLOCK / 2], const Tile<64, HEAD_SIZE> &k, const Tile<BLOCK, HEAD_SIZE> &q) const {
    start_dots(scores, k, q, [&] {
      if (!HAS_SOFTCAP && !HAS_SCORE_MOD) subtract(scores, shared.picks_lse);
    });
  }

  // Over `Problem::factor`, for the column of register `i`.
  INLINE float lse(int i) const { return shared.rows[stage()][thread_column() + column_of(i)].lse.sum(); }

  // The weights' gradient, less delta.
  INLINE void start_dweights(float (&dweights)[BLOCK / 2], const Tile<64, HEAD_SIZE_V> &v,
                             const Tile<BLOCK, HEAD_SIZE_V> &dout) const {
    start_dots(dweights, v, dout, [&] { subtract(dweights, shared.picks_delta); });
  }

  INLINE void subtract(float (&x)[BLOCK / 2], const StoredStatistics (&picks)[8]) const {
    wgmma_bf16(x, doubled_columns(picks, 0), doubled_columns(shared.rows[stage()], sizeof(picks)));
  }
};
