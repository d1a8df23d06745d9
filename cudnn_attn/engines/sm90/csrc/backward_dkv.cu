// dk and dv, for head sizes up to 128. Each consumer sums them for 64 keys, over a whole group of heads.
// With ONE_PASS it also adds its terms of dq to fp32 sums in global memory, in no fixed order.

#include "key_item.cuh"
#include "products.cuh"
#if ONE_PASS
#include "dq_sums.cuh"
#endif

struct Shared {
#if ONE_PASS
  Tile<128, BLOCK> dscores[2];  // by key, for this step and the one before
  WarpPiece dq[2][4];
#endif
  KeyItemMemory<WARPGROUPS> item;
};

#if ONE_PASS
INLINE void share(Tile<128, BLOCK> &tile, int number, const u32 (&dscores)[BLOCK / 4]) {
  const int key = 64 * number + warp_row() + lane() % 16;
  UNROLL for (int i = 0; i < BLOCK / 16; ++i) store_matrices(&tile.chunk(key, 2 * i + lane() / 16), dscores + 4 * i);
}

INLINE void add_to_sums(WarpPiece *sums, WarpPiece &staged, const float (&dq)[32]) {
  wait_for_additions(), __syncwarp();
  UNROLL for (int i = 0; i < 8; ++i) staged.values[i][lane()] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
  fence_async_proxy(), __syncwarp();
  if (lane() == 0) add_to_global(reinterpret_cast<float *>(sums), &staged, sizeof(staged));
}
#endif

INLINE void consume(const Params &p, Shared &shared, int number) {
  auto &item = shared.item;
  Ring keys(item.key_barriers);
  Ring rows(item.row_barriers);
  [[maybe_unused]] int side = 0;
  for (WorkReader queue(item.queue);; queue.done()) {
    const Work &work = queue.next();
    if (!work.is_left()) break;
    const ColumnBand band(p, work, work.start + 64 * number);
    auto &k = item.k[keys.stage()][number];
    auto &v = item.v[keys.stage()][number];
    QuerySteps step(p, work);
    keys.wait_full(), clear_unseen_keys(p, work, band.key, number, k, v);
    float dk[HEAD_SIZE / 2] = {}, dv[HEAD_SIZE_V / 2] = {};
    NO_UNROLL for (; step.left > 0; step.advance(p), rows.release()) {
      rows.wait_full();
      if (!ONE_PASS && band.hides(step.row)) continue;
      auto &q = item.q[rows.stage()];
      auto &dout = item.dout[rows.stage()];
      const auto &statistics = item.statistics[rows.stage()];
      float scores[BLOCK / 2], dweights[BLOCK / 2];
      u32 weights[BLOCK / 4], dscores[BLOCK / 4];
      start_dots(scores, k, q), start_dots(dweights, v, dout);
      const Scores<KEYS> rule(p, work, step.head);
      wait_for<1>(scores), weigh(scores, weights, rule, band, step.row, statistics);
      pin(scores), rows.keep_order(), wait_for<0>(dweights);
      if (EARLY) start_weighted_sum(dv, weights, dout);
      UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] *= dweights[i] - statistics.delta(i);
      round_to(dscores, scores);
#if ONE_PASS
      share(shared.dscores[side], number, dscores);
      if (!EARLY) start_weighted_sum(dv, weights, dout);
      const Piece piece = {number};
      float dq[32];
      fence_async_proxy(), sync_consumers();
      start_column_dots(dq, shared.dscores[side], piece.first_row() / 64, item.k[keys.stage()], piece.first_column() / 64);
      start_weighted_sum(dk, dscores, q);
      wait_for<1>(dq, dv, weights);
      add_to_sums(piece.in_global(p, work, step.head, step.row), shared.dq[number][threadIdx.x / 32 % 4], dq);
      side ^= 1;
#else
      if (!EARLY) start_weighted_sum(dv, weights, dout);
      start_weighted_sum(dk, dscores, q);
#endif
      wait_for<0>(dk, dv, dscores);
    }
    keys.release();
    store_key_gradient(p, work, band.key, p.tensors.dk, p.problem.dk, p.problem.d, dk, p.problem.scale);
    store_key_gradient(p, work, band.key, p.tensors.dv, p.problem.dv, p.problem.d_v, dv, 1);
  }
  if (ONE_PASS) wait_for_additions();
}

PERSISTENT_KERNEL backward_dkv(const __grid_constant__ Params p) {
  Shared &shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.item.init(p), fence_async_proxy();
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    as_producer([&] { shared.item.produce(p); }, [&] { fill_padding(p); });
  }
}
