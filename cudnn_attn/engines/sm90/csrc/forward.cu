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

  static constexpr bool HOLDS_ONE_BLOCK = false;
  INLINE const Tile<BLOCK, HEAD_SIZE_V> &values(int stage) const { return v[stage]; }
  INLINE static void fence_tiles() {}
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
  const int row = rows.of_thread(half);
  if (p.tensors.lse && row < work.sequence.q_len && thread_column() == 0) {
    p.tensors.lse[p.problem.lse.of(work.entry, work.sequence.q_start + row, rows.head)] = lse;
  }
}

INLINE void consume(const Params &p, Shared &shared, int number) {
  Consumer consumer(shared, number);
  shared.queue.consume_each([&](const Work &work) {
    const KeyBlocks blocks(p, work);
    const QueryTile rows(p, work, consumer.tile);
    float out[WIDTH / 2] = {}, factors[2];
    Destination to;
    consumer.attend(out, blocks, RowBand(p, work, rows), Scores<QUERIES>(p, work, rows.head), [&](const Softmax<> &softmax) {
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
