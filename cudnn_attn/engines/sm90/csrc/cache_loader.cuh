// The producer of a serving step, which draws its items and loads their tiles from any cache.
//
// With FP8_STAGES, it widens each tile of a cache in FP8. With VALUES_IN_KEYS, v is the first columns
// of k, as in MLA, and is not loaded again.

#pragma once

#include "fp8_tile.cuh"
#include "key_place.cuh"
#include "roles.cuh"

// A block of keys or of values.
struct Found {
  KeyBlock block;
  const char *row;  // that this lane has found

  // By TMA, if no box of `box_rows` straddles two pages. `full` hears when the rows have arrived.
  template <int COLUMNS, class AnyTile>
  INLINE void load(const ServingParams &p, bool is_values, AnyTile &to, Barrier &full) const {
    const u32 within_box = p.box_rows - 1;
    if (!p.box_rows || (p.seqs.table.size && block.first & within_box)) {
      gather<COLUMNS>(to, row, is_values ? p.common.problem.d_v : p.common.problem.d);
      return arrive_after_copies(full);
    }
    const Loading<BLOCK> own;
    if (own.lane == 0) full.arrive_for_warp_expecting(own.WARP_ROWS * COLUMNS * (FP8_STAGES ? 1 : 2));
    if (own.lane < own.WARP_ROWS && !(own.lane & within_box)) {
      const i64 first = row - (is_values ? p.v : p.k).data >> 4;
      const Box box(is_values ? p.common.v : p.common.k, first, p.box_rows, block.past - block.first - own.row_to_find());
      load_box_into<COLUMNS>(to, own, box, full);
    }
    __syncwarp();
  }
};

// Fills the rings of keys and values, in the order of the calls.
template <class Shared>
struct CacheLoader {
  const ServingParams &p;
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
  Ring<FP8_STAGES> loaded{shared.fp8_barriers}, widened{shared.fp8_barriers};
  u32 waiting = 0, are_values = 0;  // the tiles in between, and a bit for each

  INLINE void widen_oldest() {
    widened.wait_full();
    fill_next(are_values & 1, [&](auto &tile, Barrier &full) { shared.fp8[widened.stage()].widen_into(tile), full.arrive(); });
    widened.advance(), --waiting, are_values >>= 1, __syncwarp();
  }

  INLINE void load(bool is_values, const Found &found) {
    if (waiting == FP8_STAGES) widen_oldest();
    are_values |= is_values << waiting++;
    auto &to = shared.fp8[loaded.stage()];
    Barrier &full = shared.fp8_barriers.full[loaded.stage()];
    is_values ? found.load<HEAD_SIZE_V>(p, true, to, full) : found.load<HEAD_SIZE>(p, false, to, full);
    loaded.advance();
  }

  INLINE void finish_item() {
    NO_UNROLL while (waiting) widen_oldest();
  }
#else
  INLINE void load(bool is_values, const Found &found) {
    fill_next(is_values, [&](auto &tile, Barrier &full) { found.load<sizeof(tile) / BLOCK / 2>(p, is_values, tile, full); });
  }

  INLINE void finish_item() {}
#endif
};

template <int ROWS>
INLINE void load_queries(const ServingParams &p, const Work &work, Tile<ROWS, HEAD_SIZE> (&to)[QUERY_TILES]) {
  NO_UNROLL for (int i = 0; i < QUERY_TILES; ++i) {
    const PackedRow row(p.common.problem, work.unit, work.start + ROWS * i + Loading<ROWS>().row_to_find());
    gather<HEAD_SIZE>(to[i], find_query(p, work, row), p.common.problem.d);
  }
}

template <class Shared>
INLINE void produce(const ServingParams &p, Shared &shared) {
  Ring q(shared.q_barriers);
  Ring items(shared.queue.barriers);
  CacheLoader<Shared> cache{p, shared};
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
      if (n >= 0) cache.load(false, {blocks[n], place.in(p, p.k, head)});
      if (!VALUES_IN_KEYS && n < blocks.count - 1) cache.load(true, {blocks[n + 1], values});
      values = place.in(p, p.v, head);
    }
    if (threadIdx.x == 0) ticket = p.lists.counts && count > gridDim.x ? gridDim.x + atomicAdd(&p.lists.counts->tickets, 1) : count;
    cache.finish_item();
    sequence = threadIdx.x == 0 && ticket < count ? p.lists.of_items[ticket / key_heads] : SplitSequence{};
  }
}
