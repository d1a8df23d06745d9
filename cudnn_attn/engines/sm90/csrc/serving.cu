// The forward of a serving step, over any cache. splits.cuh says what an item is.

#include "attend_latent.cuh"
#include "cache_loader.cuh"
#include "tree_band.cuh"

struct Shared {
  Tile<64, HEAD_SIZE> q[ITEM_STAGES][QUERY_TILES];
  Tile<BLOCK, HEAD_SIZE> k[STAGES];
#if VALUES_IN_KEYS
  INLINE const auto &values(int stage) const { return k[stage]; }
#else
  Tile<BLOCK, HEAD_SIZE_V> v[STAGES];
  INLINE const auto &values(int stage) const { return v[stage]; }
#endif
#if FP8_STAGES
  Fp8Tile<BLOCK, HEAD_SIZE> fp8[FP8_STAGES];
#endif
  RingBarriers<ITEM_STAGES> q_barriers;
  RingBarriers<STAGES> k_barriers, v_barriers;
  WorkQueue<SplitWork> queue;
#if VALUES_IN_KEYS
  HandedWeights handed;
#endif

  // The producer cannot fence its copies without waiting for them.
  INLINE static void fence_tiles() { fence_async_proxy(); }
};

// Rewrites a tile of q in fp16. Consumers that share it take a part each.
INLINE void convert_queries(Tile<64, HEAD_SIZE> &tile, int number, float k_scale, float (&scales)[2]) {
  QueryScale rows[2];
  const auto for_chunks = [&](int first, int step, auto visit) {
    UNROLL for (int i = 0; i < HEAD_SIZE / 32; i += step) {
      UNROLL for (int half = 0; half < 2; ++half) visit(rows[half], tile.chunk(thread_row() + 8 * half, 4 * (first + i) + lane() % 4));
    }
  };
  for_chunks(0, 1, [](QueryScale &row, uint4 &eight) { row.see(eight); });
  UNROLL for (int half = 0; half < 2; ++half) scales[half] = rows[half].settle(k_scale);
  if (SLICES > 1) sync_threads(4, 128 * SLICES);
  for_chunks(number % SLICES, SLICES, [](QueryScale &row, uint4 &eight) { row.convert(eight); });
  fence_async_proxy(), sync_threads(4 + number / SLICES, 128 * SLICES);
}

INLINE void consume(const ServingParams &p, Shared &shared, int number) {
#if VALUES_IN_KEYS
  LatentConsumer consumer(shared, number);
#else
  Consumer consumer(shared, number);
#endif
  shared.queue.consume_each([&](const SplitWork &work) {
    const int first = 64 * consumer.tile;
#if WARPGROUPS == 2 && HEAD_SIZE <= 256
    const bool has_rows = work.start + first < work.sequence.q_len * p.common.problem.group;
    if (!has_rows) return consumer.skip(work.key_blocks(p).count);
#endif
    const PackedTile rows(p.common.problem, work, work.start + first, 64, thread_row());
    float scales[2];
    if (HAS_SCALES) consumer.q.wait_full(), convert_queries(consumer.queries(), number, p.k_scale.of(work.unit), scales);
    float out[WIDTH / 2] = {}, factors[2], lses[2];
    const auto finish = [&](const Softmax &softmax) {
      UNROLL for (int half = 0; half < 2; ++half) {
        lses[half] = softmax.finish(half, sink_of(p, work, rows.own[half]), factors[half]);
        if (HAS_SCALES) factors[half] *= p.v_scale.of(work.unit);
      }
    };
    const PackedScores rule(p, work, rows, scales);
    consumer.attend(out, work.key_blocks(p), TreeBand(p, work, rows, rule), rule, finish);
    const int column = consumer.first_column;
    UNROLL for (int half = 0; half < 2; ++half) {
      store_results(p, work, rows.own[half], first + thread_row() + 8 * half, lses[half], [&](auto *row, bool is_real) {
        store_row(row + column, out, half, factors[half], is_real, p.common.problem.d_v - column);
      });
    }
  });
}

PERSISTENT_KERNEL serving(const __grid_constant__ ServingParams p) {
  Shared &shared = shared_memory<Shared>();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    if (!FP8_STAGES) prefetch(p.common.k.map), prefetch(p.common.v.map);
    shared.q_barriers.init(128), shared.k_barriers.init(128), shared.v_barriers.init(128), shared.queue.init();
#if VALUES_IN_KEYS
    shared.handed.barriers.init(128, 4);
#endif
    fence_async_proxy();
  }
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared);
  }
}
