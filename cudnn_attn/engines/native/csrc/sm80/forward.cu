// The forward. A CTA takes one Q work tile.

#include "../common/padding.cuh"
#include "../common/softmax.cuh"
#include "../score/dots_to_scores.cuh"
#include "../score/dropout.cuh"
#include "kv_blocks.cuh"

constexpr int WIDTH = HEAD_DIM_V / SLICES;  // of a warpgroup's output
using Queries = Resident<0, HEAD_DIM>;

struct SharedStorage {
  KvStage stages[STAGES];
  Queries::Storage q[QUERY_TILES];
};

INLINE void attend(const Params &p, SharedStorage &smem, const WorkTile &work) {
  const int tile = warpgroup() / SLICES, first_column = warpgroup() % SLICES * WIDTH;
  const QTile rows(p, work, tile);
  const auto is_real = [&](int row) { return row < work.sequence.q_len; };
  Queries q(smem.q[tile], !first_column, query_rows(p.q, work, rows.head, p.problem.d), rows.row, is_real);
  const RowMask band(p, work, rows);
  const WarpBand of_warp(work, band);
  const Scores<QUERIES> rule(p, work, rows.head);
  const Dropout<QUERIES> dropout(p, work, rows.row);
  const float factor = softmax_factor(rule, 0);
  float out[WIDTH / 2] = {};
  Softmax softmax;
  int stray = 0;
  over_kv_blocks(
      p, work, smem.stages, [&] { q.arrange(); },
      [&](KvBlock block, const KvStage &stage) {
        if (of_warp.hides(block)) return;
        const ColumnBias bias = rule.column_bias(block.first);
        const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(rows.row, block);
        float scores[BLOCK / 2];
        u32 probs[BLOCK / 4];
        gemm_nt(scores, q, stage.k);
        finish_scores(scores, rule, band, block, true, bias, mask_and_bias, stray);
        softmax.step(probs, scores, {factor, factor}, out);
        dropout.zero(probs, rows.head, block.first);
        warp_gemm_nn(out, probs, stage.v, first_column);
      });
  const float sink = p.tensors.sink_logits ? p.tensors.sink_logits[rows.head] : -INFINITE;
  float factors[2];
  UNROLL
  for (int half = 0; half < 2; ++half) factors[half] = rows.finish_row(p, work, softmax, half, sink);
  rows.in(p.problem.out, work, first_column, p.problem.d_v).store(p.tensors.out, out, factors);
  if constexpr (CHECKS_INDICES) p.extras.program.report(stray);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) forward(const __grid_constant__ Params p) {
  if (blockIdx.x < count_work_tiles<QUERIES>(p))
    attend(p, smem_storage<SharedStorage>(), work_tile<QUERIES>(p, blockIdx.x));
  clear_padding(p, p.schedule);
}
