// A Q block's LSE and delta, for transposed fragments.
//
// A thread would need one value for each of its columns, and its smem loads would queue behind wgmma's. So
// they are subtracted by one more k step of each GEMM.

#pragma once

#include "../../common/row_stats.cuh"
#include "../../schedule/block_sparse.cuh"
#include "../../score/dropout.cuh"
#include "../gemm.cuh"

struct SmemStats {
  PackedStats rows[2][BLOCK];
  PackedStats picks_lse[8], picks_delta[8];  // constant A operands
  PipelineBarriers<2> barriers;

  INLINE void init() {
    constexpr Bf16Triple PICK = {0xbf00bf00, 0xbf00};  // each is -1/2, as the GEMM takes each term twice
    for (int i = 0; i < 8; ++i) {
      picks_lse[i] = {PICK, {}};
      picks_delta[i] = {{}, PICK};
    }
    barriers.init();
  }

  INLINE void load(Pipeline<2> &pipeline, const PackedStats *from) {
    bulk_load(rows[pipeline.stage()], from, sizeof(rows[0]), pipeline.expect(sizeof(rows[0])));
    pipeline.advance();
  }
};

// A consumer's side of their pipeline.
struct StatsReader : Pipeline<2> {
  SmemStats &smem;

  INLINE StatsReader(SmemStats &all) : Pipeline(all.barriers), smem(all) {}

  // K Q^T - LSE. With softcap or a score_mod, which must come first, the LSE is not subtracted.
  INLINE void gemm_s(float (&scores)[BLOCK / 2], const SmemTile<64, HEAD_DIM> &k,
                     const SmemTile<BLOCK, HEAD_DIM> &q) const {
    gemm_nt(scores, k, q, [&] {
      if (!HAS_SOFTCAP && !HAS_SCORE_MOD) subtract(scores, smem.picks_lse);
    });
  }

  INLINE const PackedStats &of_column(int i) const {
    return smem.rows[stage()][thread_column() + column_of(i)];
  }

  // The LSE of register `i`'s column, divided by `Problem::factor`.
  INLINE float lse(int i) const { return of_column(i).lse.sum(); }

  // dP - delta, transposed. Dropout must come first, so with it `finish_dp` subtracts delta.
  INLINE void gemm_dp(float (&dprobs)[BLOCK / 2], const SmemTile<64, HEAD_DIM_V> &v,
                      const SmemTile<BLOCK, HEAD_DIM_V> &dout) const {
    gemm_nt(dprobs, v, dout, [&] {
      if (!HAS_DROPOUT) subtract(dprobs, smem.picks_delta);
    });
  }

  // Comes after that GEMM, and releases the stage.
  INLINE void finish_dp(float (&dprobs)[BLOCK / 2], const KeptBits &kept) {
    if (HAS_DROPOUT) {
      kept.scale(dprobs);
      UNROLL
      for (int i = 0; i < BLOCK / 2; ++i) dprobs[i] -= __uint_as_float(of_column(i).delta.first_two);
    }
    finish();
  }

  INLINE void finish() { HAS_DROPOUT || HAS_SOFTCAP || HAS_SCORE_MOD ? release_after_loads() : release(); }

  INLINE void subtract(float (&x)[BLOCK / 2], const PackedStats (&picks)[8]) const {
    wgmma_bf16(x, doubled_columns(picks, 0), doubled_columns(smem.rows[stage()], sizeof(picks)));
  }
};
