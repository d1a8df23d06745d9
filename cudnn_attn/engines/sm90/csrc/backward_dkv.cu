// dk and dv, for head sizes up to 128. Each consumer sums them for 64 keys, over a whole group of heads.
// With ONE_PASS it also adds its terms of dq to fp32 sums in global memory, in no fixed order, and
// does the chores around that.

#include "key_gradients.cuh"
#if ONE_PASS
#include "chores.cuh"
#endif

// At head size 64 the arithmetic takes about as long as the products, and under a mask longer. A turn
// lasts until the weights are found.
constexpr bool TAKES_TURNS = ONE_PASS && HEAD_SIZE == 64 && !HAS_MASK;
// A lone consumer starts a step under the last product of the step before.
constexpr bool RUNS_ON = WARPGROUPS == 1;

struct Shared {
#if ONE_PASS
  QueryGradientMemory query;
  OnePassMemory item;
#else
  KeyItemMemory<WARPGROUPS> item;
#endif
};

INLINE void consume(const Params &p, Shared &shared, int number) {
  auto &item = shared.item;
  Ring keys(item.key_barriers);
  Ring rows(item.row_barriers), rows_before(item.row_barriers);
  const Turns<TAKES_TURNS> turns(number);
  StatisticsReader statistics(item.statistics);
#if ONE_PASS
  QueryGradient query{shared.query, item.own, {number}};
#endif
  item.queue.consume_each([&](const auto &work) {
#if ONE_PASS
    do_chores(p, item, rows, work, number);
    if (!work.own().duty) return;
#endif
    const ColumnBand band(p, work, work.start + 64 * number);
    auto &k = item.k[keys.stage()];
    auto &v = item.v[keys.stage()];
    QuerySteps step(p, work);
#if ONE_PASS
    PieceValues *const dq_sums = query.piece.in_global(p, work, 0, 0);
#endif
    keys.wait_full(), clear_unseen_keys(p, work, band.key, number, k[number], v[number]);
    float dk[HEAD_SIZE / 2] = {}, dv[HEAD_SIZE_V / 2] = {};
    u32 dscores[BLOCK / 4] = {};
    const auto release_before = [&] {
      if (rows_before.steps != rows.steps) rows_before.release();
    };
    NO_UNROLL for (; step.left > 0; step.advance(p)) {
      rows.wait_full(), step.read(item.steps, rows.stage()), statistics.wait_full();
      if (!ONE_PASS && !RUNS_ON && band.hides(step.first)) {
        rows.release(), statistics.release();
        continue;
      }
      const auto &q = item.q[rows.stage()];
      const auto &dout = item.dout[rows.stage()];
      float scores[BLOCK / 2], dweights[BLOCK / 2];
      u32 weights[BLOCK / 4];
      turns.wait(), statistics.start_scores(scores, k[number], q);
      if (RUNS_ON) wait_for<1>(dk, dv, dscores), release_before();
      statistics.start_dweights(dweights, v[number], dout);
      const Scores<KEYS> rule(p, work, step.head, band.key);
      const Tables<KEYS> tables = rule.tables(band.key, step);
      wait_for<1>(scores), weigh(scores, weights, rule, tables, band, step.first, statistics);
      if (BLOCK == 128) finish_before_next_wait(rows, scores, weights);
      wait_for<0>(dweights), statistics.release(), turns.pass();
      UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] *= dweights[i];
      round_to(dscores, scores), start_weighted_sum(dv, weights, dout);
#if ONE_PASS
      query.share(dscores);
      if (!query.lags()) query.head = step.head, query.row = step.first;
      query.start(k), start_weighted_sum(dk, dscores, q);
      wait_for<1>(query.dq, dv, weights), query.hand_over(p.problem, dq_sums);
      if (query.lags()) query.head = step.head, query.row = step.first;
#else
      start_weighted_sum(dk, dscores, q);
#endif
      if (RUNS_ON) wait_for<1>(dv, weights), rows.advance();
      else wait_for<0>(dk, dv, dscores), rows.release();
    }
    if (RUNS_ON) wait_for<0>(dk, dv, dscores), release_before();
#if ONE_PASS
    if (query.row >= 0) query.start(k), wait_for<0>(query.dq), query.hand_over(p.problem, dq_sums);
#endif
    keys.release();
    store_key_gradient(p, work, band.key, p.tensors.dk, p.problem.dk, p.problem.d, dk, p.problem.scale);
    store_key_gradient(p, work, band.key, p.tensors.dv, p.problem.dv, p.problem.d_v, dv, 1);
#if ONE_PASS
    query.announce(&work.own().progress(p).done);
#endif
  });
#if ONE_PASS
  query.announce(nullptr);
#endif
}

INLINE void produce(const Params &p, Shared &shared) {
#if ONE_PASS
  load_turns(p, shared.item);
#else
  shared.item.produce(p);
#endif
}

// The work of the producer's warps that issue no loads.
INLINE void assist(const Params &p, Shared &shared) {
  fill_padding(p);
#if ONE_PASS
  const int number = threadIdx.x / 32 - 1;
  if (number == WARPGROUPS) draw_turns(p, shared.item);
  else if (lane() == 0) shared.item.own.add_pieces(shared.query, number);
#endif
}

PERSISTENT_KERNEL backward_dkv(const __grid_constant__ Params p) {
  Shared &shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.item.init(p), fence_async_proxy();
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    as_producer([&] { produce(p, shared); }, [&] { assist(p, shared); });
  }
}
