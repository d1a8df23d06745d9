// The tangents of the output and the LSE: persistent and warp-specialised, with Q work tiles.

#include "../../score/dots_to_tangents.cuh"
#include "../gemm.cuh"
#include "../tma_blocks.cuh"
#include "../warp_roles.cuh"

// Each tile is followed by its tangent.
struct SharedStorage {
  SmemTile<64, HEAD_DIM> q[TILE_STAGES][QUERY_TILES][2];
  SmemTile<BLOCK, HEAD_DIM> k[STAGES][2];
  SmemTile<BLOCK, HEAD_DIM_V> v[STAGES][2];
  PipelineBarriers<TILE_STAGES> q_barriers;
  PipelineBarriers<STAGES> k_barriers, v_barriers;
  WorkQueue<> queue;
};

INLINE void produce(const TangentParams &tangents, SharedStorage &smem) {
  const Params &p = tangents.common;
  Pipeline q(smem.q_barriers);
  Pipeline k(smem.k_barriers), v(smem.v_barriers);
  for_each_q_tile(p, smem.queue, [&](const WorkTile &work) {
    Mbarrier &full = q.expect(2 * QUERY_TILES * smem.q[0][0][0].LOADED_BYTES);
    UNROLL
    for (int i = 0; i < QUERY_TILES; ++i) {
      load_q_tile(QTile(p, work, i), smem.q[q.stage()][i][0], p.q, work, full);
      load_q_tile(QTile(p, work, i), smem.q[q.stage()][i][1], tangents.q, work, full);
    }
    q.advance();
    const KvSource source(p, work);
    for_each_kv_block(p, work, [&](KvBlock block) {
      const auto load = [&](Pipeline<STAGES> &pipeline, auto &stages, const Operand &primal,
                            const Operand &tangent) {
        Mbarrier &full = pipeline.expect(2 * stages[0][0].LOADED_BYTES);
        source.load(block, stages[pipeline.stage()][0], primal, full);
        source.load(block, stages[pipeline.stage()][1], tangent, full);
        pipeline.advance();
      };
      load(k, smem.k, p.k, tangents.k);
      load(v, smem.v, p.v, tangents.v);
    });
  });
}

INLINE void consume(const TangentParams &tangents, SharedStorage &smem, int number) {
  const Params &p = tangents.common;
  Pipeline q(smem.q_barriers);
  Pipeline k(smem.k_barriers), v(smem.v_barriers);
  smem.queue.consume_each([&](const WorkTile &work) {
    const QTile rows(p, work, number);
    const KvBlockRange blocks(p, work);
    const RowMask band(p, work, rows);
    TangentRows own(p, work, rows);
    float mixed[HEAD_DIM_V / 2] = {};
    q.wait_full();
    auto &&queries = left_operand(smem.q[q.stage()][number][0]);
    auto &&query_tangents = left_operand(smem.q[q.stage()][number][1]);
    if (HOLDS_ROWS) q.release_after_loads();
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n) {
      float scores[BLOCK / 2], dots[BLOCK / 2];
      u32 probs[BLOCK / 4], terms[BLOCK / 4];
      k.wait_full();
      gemm_nt(scores, queries, smem.k[k.stage()][0]);
      gemm_nt(dots, query_tangents, smem.k[k.stage()][0]);
      gemm_nt<true>(dots, queries, smem.k[k.stage()][1]);
      wgmma_wait<2>(scores);
      own.exponentiate(scores, p.problem, band, blocks[n]);
      finish_before_next_wait(k, scores);
      wgmma_wait<0>(dots);
      k.release();
      own.weigh(terms, scores, dots, p.problem.scale);
      round_to(probs, scores);
      v.wait_full();
      gemm_nn(mixed, probs, smem.v[v.stage()][1]);
      gemm_nn(mixed, terms, smem.v[v.stage()][0]);
      wgmma_wait<0>(mixed, probs, terms);
      v.release();
    }
    if (!HOLDS_ROWS) q.release();
    own.store(tangents, work, rows, mixed);
  });
}

PERSISTENT_KERNEL tangent(const __grid_constant__ TangentParams p) {
  SharedStorage &smem = smem_storage<SharedStorage>();
  const auto init = [&] {
    smem.q_barriers.init();
    smem.k_barriers.init();
    smem.v_barriers.init();
    smem.queue.init();
  };
  const auto as_consumer = [&](int number) { consume(p, smem, number); };
  specialise(init, as_consumer, [&] { as_producer([&] { produce(p, smem); }, [] {}); });
}
