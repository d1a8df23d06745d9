// The serving kernel, for prefill and mixed steps over any KV cache. kv/split_kv.cuh defines its work tiles.

#include "../../kv/token_scales.cuh"
#include "../../score/tree_mask.cuh"
#include "../fwd/mainloop_wide.cuh"
#include "mainloop_few_rows.cuh"
#include "mainloop_mla.cuh"
#include "producer.cuh"
#if IS_FP8
#include "mainloop_fp8.cuh"
#else
#define HANDS_OVER 0
#endif

struct SharedStorage {
  SmemTile<64, stored(HEAD_DIM)> q[TILE_STAGES][QUERY_TILES];
  SmemTile<BLOCK, K_COLUMNS> k[STAGES];
#if V_IN_K
  INLINE const auto &values(int stage) const { return k[stage]; }
#else
  SmemTile<BLOCK, V_COLUMNS> v[V_STAGES];
  INLINE const auto &values(int stage) const { return v[stage]; }
#endif
#if FP8_STAGES
  Fp8Tile<BLOCK, HEAD_DIM> fp8[FP8_STAGES];
#endif
#if IS_FP8
  TransposedValues transposed[TRANSPOSED_STAGES];
  PipelineBarriers<TRANSPOSED_STAGES> transposed_barriers;
#endif
  PipelineBarriers<TILE_STAGES> q_barriers;
  PipelineBarriers<STAGES> k_barriers;
  PipelineBarriers<V_STAGES> v_barriers;
  WorkQueue<SplitWorkTile> queue;
#if FEW_ROWS
  SharedDots handed;
#elif (V_IN_K && !IS_FP8) || IN_CHUNKS
  SharedProbs handed;
#elif HANDS_OVER
  SharedWeights handed;
#endif

  // The producer could not fence its cp.async copies without waiting for them, so the consumers do.
  INLINE static void fence_tiles() { fence_async_proxy(); }
};

// Converts a Q tile to fp16 in place. Consumers that share it take a part each.
INLINE void convert_queries(SmemTile<64, stored(HEAD_DIM)> &tile, int number, int own_row, float k_scale,
                            float (&scales)[2]) {
  QueryScale rows[2];
  const auto for_chunks = [&](int first, int step, auto visit) {
    UNROLL
    for (int i = 0; i < HEAD_DIM / 32; i += step) {
      UNROLL
      for (int half = 0; half < 2; ++half)
        visit(rows[half], tile.chunk(own_row + 8 * half, 4 * (first + i) + lane() % 4));
    }
  };
  for_chunks(0, 1, [](QueryScale &row, uint4 &eight) { row.see(eight); });
  UNROLL
  for (int half = 0; half < 2; ++half) scales[half] = rows[half].settle(k_scale);
  if (SLICES > 1) named_barrier_sync(4, 128 * SLICES);
  if (own_row == thread_row())  // with FEW_ROWS, all warps have the same rows
    for_chunks(number % SLICES, SLICES, [](QueryScale &row, uint4 &eight) { row.convert(eight); });
  fence_async_proxy();
  named_barrier_sync(4 + number / SLICES, 128 * SLICES);
}

INLINE void consume(const ServingParams &p, SharedStorage &smem, int number) {
#if IS_FP8
  Fp8Consumer consumer(smem, number);
#elif FEW_ROWS
  FewRowsConsumer consumer(smem);
#elif V_IN_K
  MlaConsumer consumer(smem, number);
#elif IN_CHUNKS
  WideConsumer consumer(smem, number);
#else
  Consumer consumer(smem, number);
#endif
  smem.queue.consume_each([&](const SplitWorkTile &work) {
    constexpr int ROWS = FEW_ROWS ? 16 : 64;
    const int first = ROWS * consumer.tile, own_row = FEW_ROWS ? lane() / 4 : thread_row();
#if WARPGROUPS > 1 && HEAD_DIM <= 256
    const bool has_rows = work.start + first < work.sequence.q_len * p.common.problem.group;
    if (!has_rows) return consumer.skip(work.kv_blocks(p).count);
#endif
    const PackGqaTile rows(p.common.problem, work, work.start + first, ROWS, own_row);
    float scales[2];
    if constexpr (HAS_SCALES) {
      consumer.q.wait_full();
      convert_queries(smem.q[consumer.q.stage()][consumer.tile], number, own_row, p.k_scale.of(work.unit),
                      scales);
    }
#if FEW_ROWS
    if (number == 0) return consumer.hand_over_dots(work.kv_blocks(p).count);
#endif
    float out[WIDTH / 2] = {}, factors[2], lses[2];
    const PackGqaScores rule(p, work, rows, scales);
    const auto finish = [&](const auto &softmax) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        rule.report_max_score(softmax, half);
        lses[half] = softmax.finish(half, sink_of(p, work, rows.own[half]), factors[half]);
        if (HAS_SCALES || IS_FP8) factors[half] *= p.v_scale.of(work.unit);
      }
    };
#if IS_FP8
    const Fp8Softmax at_first(or_one(p.common.extras.scales.q) * p.k_scale.of(work.unit));
#else
    const auto at_first = serving_softmax(p, work);
#endif
    consumer.mainloop(out, work.kv_blocks(p), TreeMask(p, work, rows, rule), rule, at_first, finish);
    const int column = consumer.first_column;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto store = [&](auto *row, bool is_real) {
        store_row(row + column, out, half, factors[half], is_real, p.common.problem.d_v - column);
      };
      store_results(p, work, rows.own[half], first + own_row + 8 * half, lses[half], store, column == 0);
    }
  });
}

PERSISTENT_KERNEL serving(const __grid_constant__ ServingParams p) {
  SharedStorage &smem = smem_storage<SharedStorage>();
  const auto init = [&] {
    if (!HAS_SCALES) {
      prefetch(p.common.k.map);
      prefetch(p.common.v.map);
    }
    smem.q_barriers.init(128);
    smem.k_barriers.init(128, HANDS_OVER ? 4 : READING_WARPS);
    smem.v_barriers.init(128, READING_WARPS);
    smem.queue.init();
#if IS_FP8
    smem.transposed_barriers.init(LOADING_WARPS);
#endif
#if (V_IN_K && !IS_FP8) || IN_CHUNKS || HANDS_OVER
    smem.handed.init();
#endif
  };
  const auto as_consumer = [&](int number) { consume(p, smem, number); };
  specialise(init, as_consumer, [&] { produce(p, smem); });
}
