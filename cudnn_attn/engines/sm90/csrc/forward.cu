// The forward of training. An item is a tile of queries, and TMA loads the tiles.

#include "attend.cuh"
#include "padding.cuh"

struct Shared {
  Tile<64, HEAD_SIZE> q[ITEM_STAGES][QUERY_TILES];
  Tile<BLOCK, HEAD_SIZE> k[STAGES];
  Tile<BLOCK, HEAD_SIZE_V> v[STAGES];
  RingBarriers<ITEM_STAGES> q_barriers;
  RingBarriers<STAGES> k_barriers, v_barriers;
  WorkQueue<> queue;
  Steps steps;

  INLINE const Tile<BLOCK, HEAD_SIZE_V> &values(int stage) const { return v[stage]; }
  INLINE static void fence_tiles() {}
};

INLINE void produce(const Params &p, Shared &shared) {
  Ring q(shared.q_barriers);
  Ring k(shared.k_barriers), v(shared.v_barriers);
  const auto count_steps = [&](const Work &work) { return walk_over_keys(p, work).count(); };
  shared.queue.draw_each<QUERIES>(p, count_steps, [&](const Work &work) {
    const int head = u32(QueryTile(p, work, 0).head) / p.problem.group;
    KeyBlock before = {{-1}};
    const auto load_values = [&] {
      before.load(shared.v[v.stage()], p.v, work, head, v.expect(shared.v[0].LOADED_BYTES)), v.advance();
    };
    const auto load_queries = [&] {
      Barrier &full = q.expect(QUERY_TILES * shared.q[0][0].LOADED_BYTES);
      UNROLL for (int i = 0; i < QUERY_TILES; ++i) QueryTile(p, work, i).load(shared.q[q.stage()][i], p.q, work, full);
      q.advance();
    };
    // A block's keys come before the values of the block before, as the consumers need them.
    for_each_key_block(p, work, [&](KeyBlock block) {
      shared.steps.put(k, block);
      block.load(shared.k[k.stage()], p.k, work, head, k.expect(shared.k[0].LOADED_BYTES)), k.advance();
      before.first < 0 ? load_queries() : load_values();
      before = block;
    });
    load_values();
  });
}

INLINE void store_lse(const Params &p, const Work &work, const QueryTile &rows, int half, float lse) {
  const int row = rows.of_thread(half);
  if (p.tensors.lse && row < work.sequence.q_len && thread_column() == 0) {
    p.tensors.lse[p.problem.lse.of(work.entry, work.sequence.q_start + row, rows.head)] = lse;
  }
}

INLINE void consume(const Params &p, Shared &shared, int number) {
  Consumer consumer(shared, number);
  shared.queue.consume_each([&](const Work &work) {
    const auto blocks = key_blocks_of(p, work, shared.steps);
    const QueryTile rows(p, work, consumer.tile);
    float out[WIDTH / 2] = {}, factors[2];
    Destination to;
    consumer.attend(out, blocks, RowBand(p, work, rows), Scores<QUERIES>(p, work, rows.head), [&](const Softmax &softmax) {
      const float sink = p.tensors.sink_logits ? p.tensors.sink_logits[rows.head] : -INFINITE;
      UNROLL for (int half = 0; half < 2; ++half) store_lse(p, work, rows, half, softmax.finish(half, sink, factors[half]));
      to = rows.in(p.problem.out, work, consumer.first_column, p.problem.d_v);
    });
    to.store(p.tensors.out, out, factors);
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
    as_producer([&] { produce(p, shared); }, [&] { for_padding_rows(p, p.problem.rows, [&](int entry, int row) { clear_output(p, entry, row); }); });
  }
}
