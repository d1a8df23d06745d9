// The tangents of the output and the LSE. A CTA takes one Q work tile.

#include "../score/dots_to_tangents.cuh"
#include "kv_blocks.cuh"

using Queries = Resident<0, HEAD_DIM>;
using QueryTangents = Resident<1, HEAD_DIM>;

struct SharedStorage {
  KvStage stages[STAGES][2];  // with their tangents
  Queries::Storage q[QUERY_TILES];
  QueryTangents::Storage dq[QUERY_TILES];
};

INLINE void differentiate(const TangentParams &tangents, SharedStorage &smem, const WorkTile &work) {
  const Params &p = tangents.common;
  const int tile = warpgroup();
  const QTile rows(p, work, tile);
  const auto is_real = [&](int row) { return row < work.sequence.q_len; };
  Queries q(smem.q[tile], true, query_rows(p.q, work, rows.head, p.problem.d), rows.row, is_real);
  QueryTangents dq(smem.dq[tile], true, query_rows(tangents.q, work, rows.head, p.problem.d), rows.row,
                   is_real);
  const KvLoader primals(p, work, p.k, p.v), of_tangents(p, work, tangents.k, tangents.v);
  const RowMask band(p, work, rows);
  const WarpBand of_warp(work, band);
  TangentRows own(p, work, rows);
  float mixed[HEAD_DIM_V / 2] = {};
  const auto load = [&](const Block &block, int stage, bool wanted) {
    primals.load(smem.stages[stage][0], block, wanted);
    of_tangents.load(smem.stages[stage][1], block, wanted);
  };
  const auto prologue = [&] {
    q.arrange();
    dq.arrange();
  };
  mainloop(BandBlocks{KvBlockRange(p, work)}, load, prologue,
           [&](const Block &block, int stage, auto load_next) {
             load_next();
             if (of_warp.hides({block})) return;
             const auto &[primal, tangent] = smem.stages[stage];
             float scores[BLOCK / 2], dots[BLOCK / 2];
             u32 probs[BLOCK / 4], terms[BLOCK / 4];
             gemm_nt(scores, q, primal.k);
             gemm_nt(dots, dq, primal.k);
             add_gemm_nt(dots, q, tangent.k);
             own.exponentiate(scores, p.problem, band, {block});
             round_to(probs, scores);
             own.weigh(terms, scores, dots, p.problem.scale);
             warp_gemm_nn(mixed, probs, tangent.v);
             warp_gemm_nn(mixed, terms, primal.v);
           });
  own.store(tangents, work, rows, mixed);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    tangent(const __grid_constant__ TangentParams p) {
  if (blockIdx.x < count_work_tiles<QUERIES>(p.common))
    differentiate(p, smem_storage<SharedStorage>(), work_tile<QUERIES>(p.common, blockIdx.x));
}
