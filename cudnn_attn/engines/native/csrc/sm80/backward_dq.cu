// The backward's first kernel: the row statistics and dQ. A CTA takes one Q work tile.

#include "../score/dots_to_dscores.cuh"
#include "kv_blocks.cuh"
#include "q_rows.cuh"

constexpr int WIDTH = HEAD_DIM / SLICES;  // of a warpgroup's dQ
using Queries = Resident<0, HEAD_DIM>;
using Douts = Resident<1, HEAD_DIM_V>;

struct SharedStorage {
  KvStage stages[STAGES];
  Queries::Storage q[QUERY_TILES];
  Douts::Storage dout[QUERY_TILES];
};

INLINE void differentiate(const Params &p, SharedStorage &smem, const WorkTile &work) {
  const int tile = warpgroup() / SLICES, first_column = warpgroup() % SLICES * WIDTH;
  const QTile rows(p, work, tile);
  const auto is_real = [&](int row) { return row < work.sequence.q_len; };
  Queries q(smem.q[tile], !first_column, query_rows(p.q, work, rows.head, p.problem.d), rows.row, is_real);
  Douts dout(smem.dout[tile], !first_column, query_rows(p.dout, work, rows.head, p.problem.d_v), rows.row,
             is_real);
  RowStats stats[2];
  const RowMask band(p, work, rows);
  const WarpBand of_warp(work, band);
  const Scores<QUERIES> rule(p, work, rows.head);
  const Dropout<QUERIES> dropout(p, work, rows.row);
  float dq[WIDTH / 2] = {};
  CapturedGrads captured;
  const auto prologue = [&] {
    find_stats(stats, p, work, rows, !first_column);
    q.arrange();
    dout.arrange();
  };
  over_kv_blocks(p, work, smem.stages, prologue, [&](KvBlock block, const KvStage &stage) {
    if (of_warp.hides(block)) return;
    const ColumnBias bias = rule.column_bias(block.first);
    const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(rows.row, block);
    float scores[BLOCK / 2], dprobs[BLOCK / 2];
    u32 dscores[BLOCK / 4];
    gemm_nt(scores, q, stage.k);
    gemm_nt(dprobs, dout, stage.v);
    find_dscores(scores, dprobs, stats, rule, band, block, bias, mask_and_bias,
                 dropout.of_block(rows.head, block.first), captured, first_column, [](bool) {});
    round_to(dscores, scores);
    warp_gemm_nn(dq, dscores, stage.k, first_column);
  });
  if (SITES) captured.finish(rule);
  rows.in(p.problem.dq, work, first_column, p.problem.d)
      .store(p.tensors.dq, dq, {p.problem.scale, p.problem.scale});
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    backward_dq(const __grid_constant__ Params p) {
  if (blockIdx.x < count_work_tiles<QUERIES>(p))
    differentiate(p, smem_storage<SharedStorage>(), work_tile<QUERIES>(p, blockIdx.x));
  clear_dq_padding(p);
}
