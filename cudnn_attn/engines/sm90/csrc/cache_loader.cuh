// The producer of a serving step, which draws its items and loads their tiles from any cache.
//
// With FP8_STAGES, it widens each tile of a cache in FP8. With VALUES_IN_KEYS, v is the first columns
// of k, as in MLA, and is not loaded again.

#pragma once

#include "gather.cuh"
#include "packed_tile.cuh"
#include "roles.cuh"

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
template <class Shared>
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
    fill_next(are_values & 1, [&](auto &tile, int) { from.widen_into(tile); }, [](Barrier &full) { full.arrive(); });
    are_values >>= 1;
  }

  INLINE void load(bool is_values, const char *found) {
    if (loaded - widened == FP8_STAGES) wait_for_copies<FP8_STAGES - 1>(), widen_oldest();
    are_values |= is_values << (loaded - widened);
    auto &to = shared.fp8[loaded++ % FP8_STAGES];
    is_values ? to.template load<HEAD_SIZE_V>(found, problem.d_v) : to.template load<HEAD_SIZE>(found, problem.d);
    commit_copies();
  }

  INLINE void finish_item() {
    wait_for_copies<0>();
    NO_UNROLL while (widened != loaded) widen_oldest();
    loaded = widened = 0;
  }
#else
  // A cache in FP8 stays so, with two numbers in each column of the tile.
  INLINE void load(bool is_values, const char *found) {
    fill_next(is_values, [&](auto &tile, int d) { gather(tile, found, HAS_SCALES ? d / 2 : d); }, arrive_after_copies);
  }

  INLINE void finish_item() {}
#endif
};

template <int ROWS>
INLINE void load_queries(const ServingParams &p, const Work &work, Tile<ROWS, HEAD_SIZE> (&to)[QUERY_TILES]) {
  NO_UNROLL for (int i = 0; i < QUERY_TILES; ++i) {
    const PackedRow row(p.common.problem, work.unit, work.start + ROWS * i + row_to_find<ROWS>());
    const i64 offset = work.entry * p.q.batch_stride + (work.sequence.q_start + row.query) * p.q.token_stride;
    gather(to[i], row.query < work.sequence.q_len ? p.q.data + offset + row.head * p.q.head_stride : nullptr, p.common.problem.d);
  }
}

template <class Shared>
INLINE void produce(const ServingParams &p, Shared &shared) {
  Ring q(shared.q_barriers);
  Ring items(shared.queue.barriers);
  CacheLoader<Shared> cache{p.common.problem, shared};
  const u32 key_heads = p.common.tiling.units;
  u32 count;
  SplitSequence sequence;  // of the next ticket, in thread 0
  if (p.lists.counts) {
    wait_for_earlier_kernel();
    count = p.common.schedule.header->tiles * key_heads, sequence = p.lists.of_items[blockIdx.x / key_heads];
  } else {
    const SmallStep step(p);
    count = step.entries() * key_heads, sequence = step.entry(blockIdx.x / key_heads);
    if (blockIdx.x == 0 && threadIdx.x / 32 == 1 && p.common.schedule.header) step.write(p.common.schedule, p.seqs);
  }
  for (u32 ticket = blockIdx.x;; items.advance()) {
    SplitWork &work = shared.queue.items[items.stage()];
    if (threadIdx.x == 0) {
      Barrier &full = items.wait_empty();
      if (ticket < count) work = split_work(p, sequence, ticket);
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
    if (threadIdx.x == 0) ticket = p.lists.counts && count > gridDim.x ? gridDim.x + atomicAdd(&p.lists.counts->tickets, 1) : count;
    cache.finish_item();
    sequence = threadIdx.x == 0 && ticket < count ? p.lists.of_items[ticket / key_heads] : SplitSequence{};
  }
}

// A kernel's body. `Shared` has the tiles `q`, `k` and `v`, their barriers and the `queue`.
template <class Shared, class Consume>
INLINE void serve(const ServingParams &p, Consume consume) {
  Shared &shared = shared_memory<Shared>();
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.q_barriers.init(128), shared.k_barriers.init(128), shared.v_barriers.init(128), shared.queue.init();
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(shared, number);
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared);
  }
}
