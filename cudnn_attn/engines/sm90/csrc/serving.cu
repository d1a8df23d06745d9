// The forward of a serving step, over any cache. splits.cuh says what an item is.
//
// With FP8_STAGES, the cache is in FP8, and the producer widens each tile. With VALUES_IN_KEYS, v is
// the first columns of k, as in MLA, and is not loaded again.

#include "attend.cuh"
#include "gather.cuh"
#include "splits.cuh"

#ifndef FENCE
#define FENCE 1
#endif

// `start` is the tile's first row, and `unit` the key head.
struct SplitWork : Work {
  int split, splits;
  i64 partial;

  INLINE KeyBlocks key_blocks(const Params &p) const {
    const u32 group = p.problem.group;
    KeyBlocks blocks(p, *this, start / group, (start + p.tiling.tokens - 1) / group + 1);
    if (splits > 1) blocks.keep_share(split, splits);
    return blocks;
  }
};

INLINE SplitWork split_work(const ServingParams &p, u32 ticket) {
  const u32 key_heads = p.common.tiling.units, entry = ticket / key_heads;
  const SplitSequence sequence = p.lists.of_items[entry];
  SplitWork work;
  work.sequence = sequence, work.unit = ticket - entry * key_heads, work.locate(p.common);
  const SplitTile tile(p, sequence, entry - sequence.first_tile, work.unit);
  work.start = tile.first_row, work.split = tile.split, work.splits = sequence.splits, work.partial = tile.partial;
  return work;
}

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

  // The producer cannot fence its copies without waiting for them.
  INLINE static void fence_tiles() {
    if (FENCE) fence_async_proxy();
  }
};

// The key of a block that this lane finds. Its page is asked for a block ahead, so `in` need not wait.
struct KeyPlace {
  int token;  // or -1
  int page, upper_half;

  INLINE KeyPlace(const ServingParams &p, const Work &work, KeyBlock block) : page(work.sequence.kv_entry), upper_half(0) {
    const PageTable &table = p.seqs.table;
    const int key = block.first + row_to_find<BLOCK>();
    token = key >= block.past ? -1 : table.size ? key & int(table.size - 1) : work.sequence.kv_start + key;
    if (token < 0 || !table.size) return;
    const i64 entry = work.sequence.number * table.row_stride + (key >> __popc(table.size - 1)) * table.entries.stride;
    const int *const words = static_cast<const int *>(table.entries.data) + (entry << table.entries.wide);
    page = __ldg(words);
    if (table.entries.wide) upper_half = __ldg(words + 1);
  }

  INLINE const char *in(const ServingParams &p, const Rows &cache, int head) const {
    const i64 given = p.seqs.table.entries.wide ? i64(upper_half) << 32 | u32(page) : page;
    const i64 offset = clamp(given, 0, p.seqs.table.pages - 1) * cache.batch_stride + token * cache.token_stride;
    return token < 0 ? nullptr : cache.data + offset + head * cache.head_stride;
  }
};

// Fills the rings of keys and values, in the order of the calls.
struct CacheLoader {
  const Problem &problem;
  Shared &shared;
  Ring<STAGES> k{shared.k_barriers}, v{shared.v_barriers};

  // `fill` gets the tile, once that is free, and `arrive` each barrier that is to hear of it.
  template <class Fill, class Arrive>
  INLINE void fill_next(bool is_values, Fill fill, Arrive arrive) {
#if VALUES_IN_KEYS
    Barrier &keys = k.wait_empty(), &values = v.wait_empty();
    fill(shared.k[k.stage()], problem.d), arrive(keys), arrive(values), k.advance(), v.advance();
#else
    Barrier &full = is_values ? v.wait_empty() : k.wait_empty();
    if (is_values) fill(shared.v[v.stage()], problem.d_v), v.advance();
    else fill(shared.k[k.stage()], problem.d), k.advance();
    arrive(full);
#endif
  }

#if FP8_STAGES
  u32 loaded = 0, widened = 0, are_values = 0;  // the last has a bit for each tile in between

  INLINE void widen_oldest() {
    const auto &from = shared.fp8[widened++ % FP8_STAGES];
    fill_next(are_values & 1, [&](auto &tile, int) { from.widen_into(tile); }, [](Barrier &full) { if (!FENCE) fence_async_proxy(); full.arrive(); });
    are_values >>= 1;
  }

  INLINE void load(bool is_values, const char *found) {
    if (loaded - widened == FP8_STAGES) wait_for_copies<FP8_STAGES - 1>(), widen_oldest();
    are_values |= is_values << (loaded - widened);
    auto &to = shared.fp8[loaded++ % FP8_STAGES];
    is_values ? to.load<HEAD_SIZE_V>(found, problem.d_v) : to.load<HEAD_SIZE>(found, problem.d);
    commit_copies();
  }

  INLINE void finish_item() {
    wait_for_copies<0>();
    NO_UNROLL while (widened != loaded) widen_oldest();
    loaded = widened = 0;
  }
#else
  INLINE void load(bool is_values, const char *found) {
    fill_next(is_values, [&](auto &tile, int d) { gather(tile, found, d); }, arrive_after_copies);
  }

  INLINE void finish_item() {}
#endif
};

INLINE void load_queries(const ServingParams &p, const Work &work, Tile<64, HEAD_SIZE> (&to)[QUERY_TILES]) {
  NO_UNROLL for (int i = 0; i < QUERY_TILES; ++i) {
    const PackedRow row(p.common.problem, work.unit, work.start + 64 * i + row_to_find<64>());
    const i64 offset = work.entry * p.q.batch_stride + (work.sequence.q_start + row.query) * p.q.token_stride;
    gather(to[i], row.query < work.sequence.q_len ? p.q.data + offset + row.head * p.q.head_stride : nullptr, p.common.problem.d);
  }
}

INLINE void produce(const ServingParams &p, Shared &shared) {
  Ring q(shared.q_barriers);
  Ring items(shared.queue.barriers);
  CacheLoader cache{p.common.problem, shared};
  wait_for_earlier_kernel();
  const u32 count = p.common.schedule.header->tiles * p.common.tiling.units;
  for (u32 ticket = blockIdx.x;; items.advance()) {
    SplitWork &work = shared.queue.items[items.stage()];
    if (threadIdx.x == 0) {
      Barrier &full = items.wait_empty();
      if (ticket < count) work = split_work(p, ticket);
      else work.start = -1;
      full.arrive();
    }
    __syncwarp(), sync_warpgroup(WARPGROUPS);
    if (!work.is_left()) return commit_copies(), wait_for_copies<0>();
    const KeyBlocks blocks = work.key_blocks(p.common);
    const int head = work.unit;
    KeyPlace next(p, work, blocks[blocks.count - 1]);
    Barrier &full = q.wait_empty();
    load_queries(p, work, shared.q[q.stage()]), arrive_after_copies(full), q.advance();
    // A block's keys come before the values of the block before, as the consumers need them.
    const char *values = nullptr;
    NO_UNROLL for (int n = blocks.count - 1; n >= -1; --n) {
      const KeyPlace place = next;
      if (n > 0) next = KeyPlace(p, work, blocks[n - 1]);
      if (n >= 0) cache.load(false, place.in(p, p.k, head));
      if (!VALUES_IN_KEYS && n < blocks.count - 1) cache.load(true, values);
      values = place.in(p, p.v, head);
    }
    if (threadIdx.x == 0) ticket = count > gridDim.x ? gridDim.x + atomicAdd(&p.lists.counts->tickets, 1) : count;
    cache.finish_item();
  }
}

// One consumer's 64 rows, of which the first is in query `row`.
struct PackedTile {
  int row, last_query;
  PackedRow own[2];

  INLINE PackedTile(const Problem &problem, const Work &work, int number) {
    const u32 first = work.start + 64 * number;
    row = first / problem.group, last_query = min((first + 63) / problem.group, work.sequence.q_len - 1);
    UNROLL for (int half = 0; half < 2; ++half) own[half] = {problem, work.unit, first + thread_row() + 8 * half};
  }

  INLINE int last() const { return last_query; }
  INLINE int of_thread(int half) const { return own[half].query; }
};

// The band, and with HAS_TREE the tree over the last keys.
struct TreeBand : RowBand<PackedTile> {
  const Tree &tree;
  const Sequence &sequence;

  INLINE TreeBand(const ServingParams &p, const Work &work, const PackedTile &tile)
      : RowBand(p.common, work, tile), tree(p.tree), sequence(work.sequence) {}

  INLINE int first_draft() const { return sequence.kv_len - int(tree.drafts); }

  INLINE int2 inner_blocks(const KeyBlocks &blocks) const {
    const int2 inner = RowBand::inner_blocks(blocks);
    return {inner.x, HAS_TREE ? min(inner.y, blocks.sink_blocks + max(first_draft() - blocks.begin, 0) / BLOCK) : inner.y};
  }

  INLINE void apply(float (&scores)[BLOCK / 2], KeyBlock block) const {
    RowBand::apply(scores, block);
    if (!HAS_TREE || block.first + BLOCK <= first_draft()) return;
    const u32 drafts = tree.drafts, first = block.first + thread_column() - first_draft();
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 row = rows.of_thread(half) - sequence.q_len + drafts;  // unsigned, so one comparison checks both ends
      const bool *const visible = tree.visible + sequence.number * tree.sequence_stride + row * tree.row_stride;
      UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
        const u32 column = first + column_of(i);
        if (half_of(i) == half && row < drafts && column < drafts && !visible[column * tree.column_stride]) scores[i] = -INFINITE;
      }
    }
  }
};

// Each row has its own head and query, and an FP8 cache has a scale.
struct PackedScores : Scores<QUERIES> {
  const PackedTile &rows;
  float slopes[2];

  INLINE PackedScores(const ServingParams &p, const Work &work, const PackedTile &tile)
      : Scores(p.common, work, tile.own[0].head), rows(tile) {
    if (HAS_ALIBI) slopes[0] = slope, slopes[1] = Scores(p.common, work, tile.own[1].head).slope;
    if (FP8_STAGES) (HAS_SOFTCAP ? over_cap : factor) *= p.k_scale.of(work.unit);
  }

  INLINE float of(float capped, int i, int, int key) const {
    const float distance = float(key + thread_column() - rows.of_thread(half_of(i)) - origin) + column_of(i);
    return capped * factor - (HAS_ALIBI ? slopes[half_of(i)] * fabsf(distance) : 0);
  }
};

INLINE void consume(const ServingParams &p, Shared &shared, int number) {
  const Problem &problem = p.common.problem;
  const Tensors &tensors = p.common.tensors;
  Consumer consumer(shared, number);
  shared.queue.consume_each([&](const SplitWork &work) {
    const PackedTile rows(problem, work, consumer.tile);
    float out[WIDTH / 2] = {}, factors[2], lses[2];
    const auto finish = [&](const Softmax &softmax) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float sink = tensors.sink_logits && !work.split ? tensors.sink_logits[rows.own[half].head] : -INFINITE;
        lses[half] = softmax.finish(half, sink, factors[half]);
        if (FP8_STAGES) factors[half] *= p.v_scale.of(work.unit);
      }
    };
    consumer.attend(out, work.key_blocks(p.common), TreeBand(p, work, rows), PackedScores(p, work, rows), finish);
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto [query, head] = rows.own[half];
      const bool is_real = query < work.sequence.q_len, writes_lse = is_real && thread_column() == 0;
      const int token = work.sequence.q_start + query, columns = problem.d_v - consumer.first_column;
      if (work.splits > 1) {
        const i64 row = work.partial + 64 * consumer.tile + thread_row() + 8 * half;
        store_row(p.partial_outs + row * problem.d_v + consumer.first_column, out, half, factors[half], is_real, columns);
        if (writes_lse) p.partial_lses[row] = lses[half];
      } else {
        Element *const to = tensors.out + problem.out.of(work.entry, token, head) + consumer.first_column;
        store_row(to, out, half, factors[half], is_real, columns);
        if (writes_lse && tensors.lse) tensors.lse[problem.lse.of(work.entry, token, head)] = lses[half];
      }
    }
  });
}

PERSISTENT_KERNEL serving(const __grid_constant__ ServingParams p) {
  Shared &shared = shared_memory<Shared>();
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.q_barriers.init(128), shared.k_barriers.init(128), shared.v_barriers.init(128), shared.queue.init();
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared);
  }
}
