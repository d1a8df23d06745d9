// The forward. An item is a tile of queries, which meets its blocks of keys from the last to the first.

#include "padding.cuh"
#include "products.cuh"
#include "query_item.cuh"
#include "roles.cuh"
#include "scores.cuh"
#include "softmax.cuh"

constexpr int WIDTH = HEAD_SIZE_V / SLICES;  // of a consumer's output

struct Shared {
  Tile<64, HEAD_SIZE> q[ITEM_STAGES][QUERY_TILES];
  Tile<BLOCK, HEAD_SIZE> k[STAGES];
  Tile<BLOCK, HEAD_SIZE_V> v[STAGES];
  RingBarriers<ITEM_STAGES> q_barriers;
  RingBarriers<STAGES> k_barriers, v_barriers;
  WorkQueue queue;
};

INLINE void produce(const Params &p, Shared &shared) {
  Ring q(shared.q_barriers);
  Ring k(shared.k_barriers), v(shared.v_barriers);
  for_each_item<QUERIES>(p, shared.queue, [&](const Work &work) {
    const KeyBlocks blocks(p, work);
    const int head = u32(QueryTile(p, work, 0).head) / p.problem.group;
    const auto load_keys = [&](int i) {
      blocks[i].load(shared.k[k.stage()], p.k, work, head, k.expect(sizeof(shared.k[0]))), k.advance();
    };
    load_keys(blocks.count - 1);
    Barrier &full = q.expect(sizeof(shared.q[0]));
    UNROLL for (int i = 0; i < QUERY_TILES; ++i) QueryTile(p, work, i).load(shared.q[q.stage()][i], p.q, work, full);
    q.advance();
    NO_UNROLL for (int i = blocks.count - 1; i >= 0; --i) {
      if (i) load_keys(i - 1);
      blocks[i].load(shared.v[v.stage()], p.v, work, head, v.expect(sizeof(shared.v[0]))), v.advance();
    }
  });
}

// Each block's scores are computed while the block before it is added to the output. That holds from
// one item to the next too, so an item's output is stored once the next one is under way.
struct Consumer {
  const Params &p;
  Shared &shared;
  const int number, tile = number / SLICES, first_column = number % SLICES * WIDTH;
  Ring<ITEM_STAGES> q{shared.q_barriers};
  Ring<STAGES> k{shared.k_barriers}, v{shared.v_barriers};
  WorkReader queue{shared.queue};
  Turns turns{number};
  Softmax softmax;
  float scores[BLOCK / 2], out[WIDTH / 2], factors[2];
  u32 weights[BLOCK / 4];

  INLINE void start_scores() { start_dots(scores, shared.q[q.stage()][tile], shared.k[k.stage()]); }

  INLINE void start_output() { v.wait_full(), start_weighted_sum(out, weights, shared.v[v.stage()], first_column); }

  INLINE void finish_output() { v.keep_order(), wait_for<0>(out, weights), v.release(); }

  // Turns finished scores into weights, still in fp32. Returns whether the output needs rescaling.
  INLINE bool weigh(const Scores<QUERIES> &rule, const RowBand &band, int row, KeyBlock block, bool is_last) {
    k.release();
    if (is_last) q.release();
    rule.cap(scores);
    if (rule.ADDS) {
      UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.of(scores[i], i, row, block.first, 0);
    }
    band.apply(scores, block);
    const bool renewed = softmax.step(scores, rule.ADDS ? 1 : rule.factor);
    pin(scores);
    return renewed;
  }

  INLINE void finish_softmax(const Work &work) {
    const QueryTile rows(p, work, tile);
    const float sink = p.tensors.sink_logits ? p.tensors.sink_logits[rows.head] : -INFINITE;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float lse = softmax.finish(half, sink, factors[half]);
      const int row = rows.row + thread_row() + 8 * half;
      if (p.tensors.lse && row < work.sequence.q_len && thread_column() + first_column == 0) {
        p.tensors.lse[p.problem.lse.of(work.entry, work.sequence.q_start + row, rows.head)] = lse;
      }
    }
    softmax = {};
  }

  INLINE void store(const Work &work) {
    QueryTile(p, work, tile).in(p.problem.out, work, first_column, p.problem.d_v).store(p.tensors.out, out, factors);
    queue.done();
  }

  INLINE void run() {
    const Work *work = &queue.next(), *before = nullptr;
    for (; work->is_left(); before = work, work = &queue.next()) {
      const KeyBlocks blocks(p, *work);
      const QueryTile rows(p, *work, tile);
      const RowBand band(p, *work, rows.row);
      const Scores<QUERIES> rule(p, *work, rows.head);
      int i = blocks.count - 1;
      if (OVERLAPS && before) {
        q.wait_full(), k.wait_full();
        turns.wait(), start_scores(), start_output(), turns.pass();
        wait_for<1>(scores), weigh(rule, band, rows.row, blocks[i], i == 0);
        finish_output(), round_to(weights, scores), store(*before);
      } else {
        q.wait_full(), k.wait_full(), start_scores();
        wait_for<0>(scores), weigh(rule, band, rows.row, blocks[i], i == 0);
        round_to(weights, scores);
      }
      clear(out);
      NO_UNROLL while (i--) {
        k.wait_full();
        turns.wait(), start_scores(), start_output(), turns.pass();
        wait_for<1>(scores);
        const bool renewed = weigh(rule, band, rows.row, blocks[i], i == 0);
        finish_output(), round_to(weights, scores);
        if (renewed) softmax.rescale(out);
      }
      if (!OVERLAPS) start_output();
      finish_softmax(*work);
      if (!OVERLAPS) finish_output(), store(*work);
    }
    if (OVERLAPS && before) start_output(), finish_output(), store(*before);
  }
};

INLINE void fill_padding(const Params &p) {
  for_padding_rows(p, p.problem.rows, [&](int entry, int row) {
    clear_row(p.tensors.out, p.problem.out, entry, row, p.problem.heads, p.problem.d_v);
    NO_UNROLL for (int head = lane(); p.tensors.lse && head < p.problem.heads; head += 32) {
      p.tensors.lse[p.problem.lse.of(entry, row, head)] = -INFINITE;
    }
  });
}

PERSISTENT_KERNEL forward(const __grid_constant__ Params p) {
  Shared &shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    prefetch(p.q.map), prefetch(p.k.map), prefetch(p.v.map);
    shared.q_barriers.init(), shared.k_barriers.init(), shared.v_barriers.init(), shared.queue.barriers.init();
    fence_async_proxy();
  }
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{p, shared, number}.run();
  } else {
    as_producer([&] { produce(p, shared); }, [&] { fill_padding(p); });
  }
}
