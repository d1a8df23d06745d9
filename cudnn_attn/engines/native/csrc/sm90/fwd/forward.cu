// The training forward: persistent and warp-specialised, with Q work tiles and TMA loads.
//
// With IS_FP8, the QK GEMM is in eight bits, and the PV GEMM stays in bf16.

#include "../../common/padding.cuh"
#include "../tma_blocks.cuh"
#include "mainloop_wide.cuh"
#include "scaled_softmax.cuh"

struct SharedStorage {
  SmemTile<64, stored(HEAD_DIM)> q[TILE_STAGES][QUERY_TILES];
  SmemTile<BLOCK, K_COLUMNS> k[STAGES];
  SmemTile<BLOCK, V_COLUMNS> v[V_STAGES];
  PipelineBarriers<TILE_STAGES> q_barriers;
  PipelineBarriers<STAGES> k_barriers;
  PipelineBarriers<V_STAGES> v_barriers;
  WorkQueue<> queue;
  StageBlocks steps;
#if IN_CHUNKS
  SharedProbs handed;
#endif

  INLINE const auto &values(int stage) const { return v[stage]; }
  INLINE static void fence_tiles() {}
};

INLINE void produce(const Params &p, SharedStorage &smem) {
  Pipeline q(smem.q_barriers);
  Pipeline k(smem.k_barriers);
  Pipeline v(smem.v_barriers);
  for_each_q_tile(p, smem.queue, [&](const WorkTile &work) {
    const KvSource source(p, work);
    KvBlock before = {{-1}};
    const auto load_values = [&] {
      UNROLL
      for (int column = 0; column < HEAD_DIM_V; column += V_COLUMNS, v.advance())
        source.load(before, smem.v[v.stage()], p.v, v.expect(smem.v[0].LOADED_BYTES), column);
    };
    const auto load_queries = [&] {
      Mbarrier &full = q.expect(QUERY_TILES * smem.q[0][0].LOADED_BYTES);
      UNROLL
      for (int i = 0; i < QUERY_TILES; ++i)
        load_q_tile(QTile(p, work, i), smem.q[q.stage()][i], p.q, work, full);
      q.advance();
    };
    // K runs one block ahead of V, as the mainloop needs them.
    for_each_kv_block(p, work, [&](KvBlock block) {
      UNROLL
      for (int column = 0; column < stored(HEAD_DIM); column += K_COLUMNS, k.advance())
        source.load(block, smem.k[k.stage()], p.k, expect_block(k, smem.k[0].LOADED_BYTES, smem.steps, block),
                    column);
      before.first < 0 ? load_queries() : load_values();
      before = block;
    });
    load_values();
  });
}

INLINE void consume(const Params &p, SharedStorage &smem, int number) {
#if IN_CHUNKS
  WideConsumer consumer(smem, number);
#else
  Consumer consumer(smem, number);
#endif
  smem.queue.consume_each([&](const WorkTile &work) {
    const auto blocks = kv_blocks_of(p, work, smem.steps);
    const QTile rows(p, work, consumer.tile);
    float out[WIDTH / 2] = {}, factors[2];
    GmemTile to;
    consumer.mainloop(
        out, blocks, RowMask(p, work, rows), Scores<QUERIES>(p, work, rows.head),
        training_softmax(p, work, rows), [&](const auto &softmax) {
          const float sink = p.tensors.sink_logits ? p.tensors.sink_logits[rows.head] : -INFINITE;
          UNROLL
          for (int half = 0; half < 2; ++half)
            factors[half] = rows.finish_row(p, work, softmax, half, sink, consumer.first_column == 0);
          to = rows.in(p.problem.out, work, consumer.first_column, p.problem.d_v);
        });
    to.store(p.tensors.out, out, factors);
  });
}

PERSISTENT_KERNEL forward(const __grid_constant__ Params p) {
  SharedStorage &smem = smem_storage<SharedStorage>();
  const auto init = [&] {
    prefetch(p.q.map);
    prefetch(p.k.map);
    prefetch(p.v.map);
    smem.q_barriers.init();
    smem.k_barriers.init(1, READING_WARPS);
    smem.v_barriers.init(1, READING_WARPS);
    smem.queue.init();
#if IN_CHUNKS
    smem.handed.init();
#endif
  };
  const auto as_consumer = [&](int number) { consume(p, smem, number); };
  specialise(init, as_consumer, [&] {
    as_producer([&] { produce(p, smem); },
                [&] {
                  for_padding_rows(p, p.problem.rows,
                                   [&](int entry, int row) { clear_output(p, entry, row); });
                });
  });
}
