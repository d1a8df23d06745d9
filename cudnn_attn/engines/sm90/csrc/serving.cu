// The forward of a serving step, over any cache. splits.cuh says what an item is.

#include "attend_latent.cuh"
#include "cache_loader.cuh"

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

INLINE void consume(const ServingParams &p, Shared &shared, int number) {
#if VALUES_IN_KEYS
  LatentConsumer consumer(shared, number);
#else
  Consumer consumer(shared, number);
#endif
  shared.queue.consume_each([&](const SplitWork &work) {
    const int first = 64 * consumer.tile;
    const PackedTile rows(p.common.problem, work, work.start + first, 64, thread_row());
    float out[WIDTH / 2] = {}, factors[2], lses[2];
    const auto finish = [&](const Softmax<> &softmax) {
      UNROLL for (int half = 0; half < 2; ++half) {
        lses[half] = softmax.finish(half, sink_of(p, work, rows.own[half]), factors[half]);
        if (HAS_SCALES) factors[half] *= p.v_scale.of(work.unit);
      }
    };
    consumer.attend(out, work.key_blocks(p.common), TreeBand(p, work, rows), PackedScores(p, work, rows), finish);
    const int column = consumer.first_column;
    UNROLL for (int half = 0; half < 2; ++half) {
      store_results(p, work, rows.own[half], first + thread_row() + 8 * half, lses[half], [&](auto *row, bool is_real) {
        store_row(row + column, out, half, factors[half], is_real, p.common.problem.d_v - column);
      });
    }
  });
}

PERSISTENT_KERNEL serving(const __grid_constant__ ServingParams p) {
#if VALUES_IN_KEYS
  if (threadIdx.x == 0) shared_memory<Shared>().handed.barriers.init(128, 4);
#endif
  serve<Shared>(p, [&](Shared &shared, int number) { consume(p, shared, number); });
}
