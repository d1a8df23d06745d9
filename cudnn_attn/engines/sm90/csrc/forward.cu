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
  shared.queue.draw_each<QUERIES>(p, [&](const Work &work) {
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

INLINE void store_lse(const Params &p, const Work &work, const QueryTile &rows, int half, float lse) {
  const int row = rows.row + thread_row() + 8 * half;
  if (p.tensors.lse && row < work.sequence.q_len && thread_column() == 0) {
    p.tensors.lse[p.problem.lse.of(work.entry, work.sequence.q_start + row, rows.head)] = lse;
  }
}

INLINE void consume(const Params &p, Shared &shared, int number) {
  const int tile = number / SLICES, first_column = number % SLICES * WIDTH;
  Ring q(shared.q_barriers);
  Ring k(shared.k_barriers), v(shared.v_barriers);
  const Turns turns(number);
  shared.queue.consume_each([&](const Work &work) {
    const KeyBlocks blocks(p, work);
    const QueryTile rows(p, work, tile);
    const RowBand band(p, work, rows.row);
    const Scores<QUERIES> rule(p, work, rows.head);
    const float factor = ADDS_TO_SCORES ? 1 : rule.factor;
    const auto &queries = shared.q[q.stage()][tile];
    float scores[BLOCK / 2], out[WIDTH / 2] = {};
    u32 weights[BLOCK / 4];
    Softmax softmax;

    // A block at an edge of the band is masked, and the last one frees q.
    const auto finish_scores = [&](int n, bool at_edge, const ColumnBias &bias) {
      k.release();
      if (at_edge && n == 0) q.release();
      rule.cap(scores);
      if (ADDS_TO_SCORES) {
        UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.of(scores[i], i, rows.row, blocks[n].first);
        bias.add_to(scores);
      }
      if (at_edge) band.apply(scores, blocks[n]);
    };
    // Finds block n's scores while the block before it is added to the output.
    const auto multiply = [&](int n, bool at_edge) {
      const ColumnBias bias = rule.column_bias(blocks[n].first);
      k.wait_full();
      if (STAGES > 2) v.wait_full();
      turns.wait(), start_dots(scores, queries, shared.k[k.stage()]);
      if (STAGES <= 2) v.wait_full();  // with so few stages, it may still be on its way
      start_weighted_sum(out, weights, shared.v[v.stage()], first_column);
      turns.pass(), wait_for<1>(scores), finish_scores(n, at_edge, bias);
      wait_for<0>(out, weights), v.release();
    };

    int n = blocks.count - 1;
    const ColumnBias bias = rule.column_bias(blocks[n].first);
    q.wait_full(), k.wait_full(), start_dots(scores, queries, shared.k[k.stage()]);
    const int2 inner = band.inner_blocks(blocks);
    wait_for<0>(scores), finish_scores(n, true, bias), softmax.start(weights, scores, factor);
    NO_UNROLL while (n-- > 0) {
      NO_UNROLL for (; n >= inner.x && n < inner.y; --n) {
        multiply(n, false), softmax.step(weights, scores, factor, out);
      }
      multiply(n, true), softmax.step(weights, scores, factor, out);
    }
    v.wait_full(), start_weighted_sum(out, weights, shared.v[v.stage()], first_column);
    const float sink = p.tensors.sink_logits ? p.tensors.sink_logits[rows.head] : -INFINITE;
    float factors[2];
    UNROLL for (int half = 0; half < 2; ++half) store_lse(p, work, rows, half, softmax.finish(half, sink, factors[half]));
    const Destination to = rows.in(p.problem.out, work, first_column, p.problem.d_v);
    wait_for<0>(out, weights), v.release();
    to.store(p.tensors.out, out, factors);
  });
}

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
    shared.q_barriers.init(), shared.k_barriers.init(), shared.v_barriers.init(), shared.queue.init();
    fence_async_proxy();
  }
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    as_producer([&] { produce(p, shared); }, [&] { fill_padding(p); });
  }
}
