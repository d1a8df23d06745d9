// The producer of a serving step, which draws its items and loads their tiles from any cache.
//
// With FP8_STAGES, it widens each tile of a cache in FP8. With VALUES_IN_KEYS, v is the first columns
// of k, as in MLA, and is not loaded again.

#pragma once

#include "key_place.cuh"
#include "roles.cuh"

// Fills the rings of keys and values, in the order of the calls.
template <class Shared>
struct CacheLoader {
  const Problem &problem;
  Shared &shared;
  Ring<STAGES> k{shared.k_barriers}, v{shared.v_barriers};

  // `fill` gets the tile, once that is free, and the barrier that is to hear of it.
  template <class Fill>
  INLINE void fill_next(bool is_values, Fill fill) {
#if VALUES_IN_KEYS
    fill(shared.k[k.stage()], k.wait_empty());
#elif HEAD_SIZE == HEAD_SIZE_V
    fill(is_values ? shared.v[v.stage()] : shared.k[k.stage()], is_values ? v.wait_empty() : k.wait_empty());
#else
    is_values ? fill(shared.v[v.stage()], v.wait_empty()) : fill(shared.k[k.stage()], k.wait_empty());
#endif
    is_values ? v.advance() : k.advance();
  }

#if FP8_STAGES
  u32 stage = 0, waiting = 0, are_values = 0;  // the last has a bit for each tile that waits

  INLINE void widen_oldest(int from) {
    fill_next(are_values & 1, [&](auto &tile, Barrier &full) { shared.fp8[from].widen_into(tile), full.arrive(); });
    are_values >>= 1, --waiting;
  }

  INLINE void load(bool is_values, NumberedRows rows, u32 found, bool has_all) {
    if (waiting == FP8_STAGES) wait_for_copies<FP8_STAGES - 1>(), widen_oldest(stage);
    are_values |= is_values << waiting++;
    auto &to = shared.fp8[stage];
    if (is_values) to.template load<HEAD_SIZE_V>(rows, found, has_all, problem.d_v);
    else to.template load<HEAD_SIZE>(rows, found, has_all, problem.d);
    commit_copies(), stage = stage == FP8_STAGES - 1 ? 0 : stage + 1;
  }

  INLINE void finish_item() {
    wait_for_copies<0>();
    NO_UNROLL while (waiting) widen_oldest((stage + FP8_STAGES - waiting) % FP8_STAGES);
  }
#else
  INLINE void load(bool is_values, NumberedRows rows, u32 found, bool has_all) {
    const int d = is_values ? problem.d_v : problem.d;
    fill_next(is_values, [&](auto &tile, Barrier &full) { gather(tile, rows, found, has_all, d), arrive_after_copies(full); });
  }

  INLINE void finish_item() {}
#endif
};

INLINE void load_queries(const ServingParams &p, const Work &work, Tile<64, HEAD_SIZE> (&to)[QUERY_TILES]) {
  NO_UNROLL for (int i = 0; i < QUERY_TILES; ++i) {
    const char *const row = find_query(p, work, PackedRow(p.common.problem, work.unit, work.start + 64 * i + Pieces<64, 8>::row_to_find()));
    gather(to[i], {p.q.data, 16}, row ? u32(row - p.q.data >> 4) : NO_ROW, false, p.common.problem.d);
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
    const KeyFinder<FP8_STAGES ? 4 : 8> finder(p, work);
    KeyBlock block = blocks[blocks.count - 1];
    KeyPlace next = finder.find(p, block);
    // A block's keys come before the values of the block before, as the consumers need them.
    u32 values;
    bool had_all;
    NO_UNROLL for (int n = blocks.count - 1; n >= 0; --n) {
      const auto [keys, next_values] = next.rows(p);
      const bool has_all = block.first + BLOCK <= block.past;
      if (n > 0) next = finder.find(p, block = blocks[n - 1]);
      cache.load(false, finder.keys, keys, has_all);
      if (n == blocks.count - 1) {
        Barrier &full = q.wait_empty();
        load_queries(p, work, shared.q[q.stage()]), arrive_after_copies(full), q.advance();
      } else if (!VALUES_IN_KEYS) {
        cache.load(true, finder.values, values, had_all);
      }
      values = next_values, had_all = has_all;
    }
    if (!VALUES_IN_KEYS) cache.load(true, finder.values, values, false);
    if (threadIdx.x == 0) ticket = p.lists.counts && count > gridDim.x ? gridDim.x + atomicAdd(&p.lists.counts->tickets, 1) : count;
    cache.finish_item();
    sequence = threadIdx.x == 0 && ticket < count ? p.lists.of_items[ticket / key_heads] : SplitSequence{};
  }
}
