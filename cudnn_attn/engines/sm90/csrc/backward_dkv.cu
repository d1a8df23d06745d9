// dk and dv, for head sizes up to 128. Each consumer sums them for 64 keys, over a whole group of heads.
// With ONE_PASS it also adds its terms of dq to fp32 sums in global memory, in no fixed order.

#include "key_item.cuh"
#include "products.cuh"
#if ONE_PASS
#include "dq_sums.cuh"
#endif

struct Shared {
#if ONE_PASS
  Tile<128, BLOCK> dscores[2];  // by key
  WarpPiece dq[2][4];
#endif
  KeyItemMemory<WARPGROUPS> item;
};

#if ONE_PASS
// A piece of dq needs both consumers' dscores. Consumer 0 takes them a step late, so it can run
// ahead, and then one consumer's arithmetic runs under the other's products.
struct QueryGradient {
  Shared &shared;
  const Piece piece;
  Ring<2> writing{shared.item.own_barriers}, reading{shared.item.own_barriers};
  int head, row = -1;  // of the dscores that are read next, if there are any
  float dq[32];

  INLINE bool lags() const { return piece.number == 0; }

  INLINE void share(const u32 (&dscores)[BLOCK / 4]) {
    Barrier &full = writing.wait_empty();
    auto &tile = shared.dscores[writing.stage()];
    const int key = 64 * piece.number + warp_row() + lane() % 16;
    UNROLL for (int i = 0; i < BLOCK / 16; ++i) store_matrices(&tile.chunk(key, 2 * i + lane() / 16), dscores + 4 * i);
    fence_async_proxy(), __syncwarp();
    if (lane() == 0) full.arrive();
    writing.advance();
  }

  // With nothing to read the product still runs, since ptxas would serialise one in a branch.
  INLINE void start(const Tile<64, HEAD_SIZE> (&k)[2]) {
    if (row >= 0) reading.wait_full();
    start_column_dots(dq, shared.dscores[reading.stage()], piece.first_row() / 64, k, piece.first_column() / 64);
  }

  INLINE void add_to_sums(const Params &p, const Work &work) {
    if (row < 0) return;
    WarpPiece *const sums = piece.in_global(p, work, head, row);
    reading.release();
    WarpPiece &staged = shared.dq[piece.number][threadIdx.x / 32 % 4];
    wait_for_additions(), __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) staged.values[i][lane()] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
    fence_async_proxy(), __syncwarp();
    if (elect_one()) add_to_global(reinterpret_cast<float *>(sums), &staged, sizeof(staged));
    row = -1;
  }
};
#endif

INLINE void consume(const Params &p, Shared &shared, int number) {
  auto &item = shared.item;
  Ring keys(item.key_barriers);
  Ring rows(item.row_barriers);
#if ONE_PASS
  QueryGradient query{shared, {number}};
#endif
  item.queue.consume_each([&](const Work &work) {
    const ColumnBand band(p, work, work.start + 64 * number);
    auto &k = item.k[keys.stage()];
    auto &v = item.v[keys.stage()];
    QuerySteps step(p, work);
    keys.wait_full(), clear_unseen_keys(p, work, band.key, number, k[number], v[number]);
    float dk[HEAD_SIZE / 2] = {}, dv[HEAD_SIZE_V / 2] = {};
    NO_UNROLL for (; step.left > 0; step.advance(p)) {
      rows.wait_full();
      if (!ONE_PASS && band.hides(step.row)) {
        rows.release();
        continue;
      }
      const auto &q = item.q[rows.stage()];
      const auto &dout = item.dout[rows.stage()];
      const auto &statistics = item.statistics[rows.stage()];
      float scores[BLOCK / 2], dweights[BLOCK / 2];
      u32 weights[BLOCK / 4], dscores[BLOCK / 4];
      start_dots(scores, k[number], q), start_dots(dweights, v[number], dout);
      const Scores<KEYS> rule(p, work, step.head);
      wait_for<1>(scores), weigh(scores, weights, rule, band, step.row, statistics);
      wait_for<0>(dweights);
      UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] *= dweights[i] - statistics.delta(i);
      round_to(dscores, scores);
#if ONE_PASS
      query.share(dscores), start_weighted_sum(dv, weights, dout);
      if (!query.lags()) query.head = step.head, query.row = step.row;
      query.start(k), start_weighted_sum(dk, dscores, q);
      wait_for<1>(query.dq, dv, weights), query.add_to_sums(p, work);
      if (query.lags()) query.head = step.head, query.row = step.row;
#else
      start_weighted_sum(dv, weights, dout), start_weighted_sum(dk, dscores, q);
#endif
      wait_for<0>(dk, dv, dscores), rows.release();
    }
#if ONE_PASS
    if (query.row >= 0) query.start(k), wait_for<0>(query.dq), query.add_to_sums(p, work);
#endif
    keys.release();
    store_key_gradient(p, work, band.key, p.tensors.dk, p.problem.dk, p.problem.d, dk, p.problem.scale);
    store_key_gradient(p, work, band.key, p.tensors.dv, p.problem.dv, p.problem.d_v, dv, 1);
  });
  if (ONE_PASS) wait_for_additions();
}

PERSISTENT_KERNEL backward_dkv(const __grid_constant__ Params p) {
  Shared &shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.item.init(p), shared.item.own_barriers.init(4 * WARPGROUPS), fence_async_proxy();
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    as_producer([&] { shared.item.produce(p); }, [&] { fill_padding(p); });
  }
}
