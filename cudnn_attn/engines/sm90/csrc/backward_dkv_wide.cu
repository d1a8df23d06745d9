// dk and dv, for head sizes over 128, where one consumer's registers cannot hold both. Both consumers
// take the same 64 keys. The first finds the weights and sums dv. The second gets the weights from it,
// and sums dk.

#include "key_gradients.cuh"

struct WeightBarriers : RingBarriers<2> {
  INLINE void init() { RingBarriers::init(128, 4); }
};

struct Shared {
  float4 weights[2][BLOCK / 8][128];  // each thread's registers, for the same thread of the other
  KeyItemMemory<1, WeightBarriers> item;
};

// The loop that both consumers run. `add_step` adds one block of queries to the gradient.
template <bool FOR_DK, int WIDTH, class AddStep>
INLINE void consume(const Params &p, Shared &shared, AddStep add_step) {
  auto &item = shared.item;
  Ring keys(item.key_barriers);
  Ring rows(item.row_barriers);
  StatisticsReader statistics(item.statistics);
  item.queue.consume_each([&](const Work &work) {
    const int first_column = SLICES > 1 ? KeyUnit(p, work).slice * WIDTH : 0;
    const ColumnBand band(p, work, work.start);
    QuerySteps step(p, work);
    keys.wait_full();
    if (FOR_DK) clear_unseen_keys(p, work, work.start, 1, item.v[keys.stage()][0]);
    if (!FOR_DK) clear_unseen_keys(p, work, work.start, 0, item.k[keys.stage()][0]);
    float gradient[WIDTH / 2] = {};
    NO_UNROLL for (; step.left > 0; step.advance(p), rows.release()) {
      rows.wait_full(), step.read(item.steps, rows.stage()), statistics.wait_full();
      add_step(gradient, work, band, step, statistics, keys.stage(), rows.stage(), first_column);
    }
    keys.release();
    const Problem &problem = p.problem;
    if (FOR_DK) store_key_gradient(p, work, work.start, p.tensors.dk, problem.dk, problem.d, gradient, problem.scale);
    if (!FOR_DK) store_key_gradient(p, work, work.start, p.tensors.dv, problem.dv, problem.d_v, gradient, 1);
  });
}

INLINE void sum_dv(const Params &p, Shared &shared) {
  auto &item = shared.item;
  Ring<2> handed(item.own);
  consume<false, HEAD_SIZE_V / SLICES>(p, shared, [&](auto &dv, const Work &work, const ColumnBand &band,
                                                      const QuerySteps &step, StatisticsReader &statistics, int keys,
                                                      int rows, int first_column) {
    float scores[BLOCK / 2];
    u32 weights[BLOCK / 4];
    statistics.start_scores(scores, item.k[keys][0], item.q[rows]);
    const Scores<KEYS> rule(p, work, step.head, band.key);
    const Tables<KEYS> tables = rule.tables(band.key, step);
    wait_for<0>(scores), weigh(scores, weights, rule, tables, band, step.first, statistics), statistics.release();
    start_weighted_sum(dv, weights, item.dout[rows], first_column);
    Barrier &full = handed.wait_empty();
    UNROLL for (int i = 0; i < BLOCK / 2; i += 4) {
      shared.weights[handed.stage()][i / 4][threadIdx.x % 128] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    }
    full.arrive(), handed.advance();
    wait_for<0>(dv, weights);
  });
}

INLINE void sum_dk(const Params &p, Shared &shared) {
  auto &item = shared.item;
  Ring<2> handed(item.own);
  consume<true, HEAD_SIZE / SLICES>(p, shared, [&](auto &dk, const Work &, const ColumnBand &, const QuerySteps &,
                                                   StatisticsReader &statistics, int keys, int rows, int first_column) {
    float dweights[BLOCK / 2];
    u32 dscores[BLOCK / 4];
    statistics.start_dweights(dweights, item.v[keys][0], item.dout[rows]);
    wait_for<0>(dweights), statistics.release(), handed.wait_full();
    UNROLL for (int i = 0; i < BLOCK / 2; i += 4) {
      const float4 four = shared.weights[handed.stage()][i / 4][threadIdx.x % 128];
      dweights[i] *= four.x, dweights[i + 1] *= four.y, dweights[i + 2] *= four.z, dweights[i + 3] *= four.w;
    }
    round_to(dscores, dweights), start_weighted_sum(dk, dscores, item.q[rows], first_column);
    __syncwarp(), handed.release();
    wait_for<0>(dk, dscores);
  });
}

PERSISTENT_KERNEL backward_dkv_wide(const __grid_constant__ Params p) {
  Shared &shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.item.init(p), fence_async_proxy();
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    number == 0 ? sum_dv(p, shared) : sum_dk(p, shared);
  } else {
    as_producer([&] { shared.item.produce(p); }, [&] { fill_padding(p); });
  }
}
