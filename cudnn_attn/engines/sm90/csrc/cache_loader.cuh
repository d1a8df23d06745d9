// The producer of a serving step, which draws its items and loads their tiles from any cache.
//
// With FP8_STAGES, it widens each tile of a cache in FP8. With VALUES_IN_KEYS, v is the first columns
// of k, as in MLA, and is not loaded again.

#pragma once

#include "key_place.cuh"
#include "roles.cuh"

// Fills a tile by TMA, where each BOX rows are neighbours in one page. The operand's own address is null.
template <int ROWS, int COLUMNS>
INLINE void gather_boxes(Tile<ROWS, COLUMNS> &to, const Operand &from, NumberedRows rows, u32 found, Barrier &done) {
  using Own = Pieces<ROWS, 8>;
  const int first_row = __shfl_sync(~0u, Own::row(0), 0);
  u32 numbers[Own::WARP_ROWS / BOX];
  UNROLL for (int box = 0; box < Own::WARP_ROWS / BOX; ++box) numbers[box] = __shfl_sync(~0u, found, box * BOX / Own::AT_ONCE);
  if (elect_one()) {
    done.arrive_expecting(sizeof(to) / LOADING_WARPS), done.arrive_for(31);
    UNROLL for (int box = 0; box < Own::WARP_ROWS / BOX; ++box) {
      to.load_rows(first_row + box * BOX, from, u64(rows.first + u64(numbers[box]) * rows.unit) / 16, 0, done);
    }
  }
}

// What the producer knows of a block of keys.
struct BlockExtent {
  bool has_all;   // it reaches past no end
  bool in_boxes;  // it is loaded by TMA

  BlockExtent() = default;

  // No box may span two pages. TMA leaves the tensor cores more of shared memory's time.
  INLINE BlockExtent(const ServingParams &p, KeyBlock block) : has_all(block.first + BLOCK <= block.past) {
    const int page = p.seqs.table.size;
    in_boxes = has_all && (!page || (page | block.first) % BOX == 0);
  }
};

// Fills the rings of keys and values, in the order of the calls.
template <class Shared>
struct CacheLoader {
  const Params &p;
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

  INLINE void load(bool is_values, NumberedRows rows, u32 found, BlockExtent extent) {
    if (waiting == FP8_STAGES) wait_for_copies<FP8_STAGES - 1>(), widen_oldest(stage);
    are_values |= is_values << waiting++;
    auto &to = shared.fp8[stage];
    if (is_values) to.template load<HEAD_SIZE_V>(rows, found, extent.has_all, p.problem.d_v);
    else to.template load<HEAD_SIZE>(rows, found, extent.has_all, p.problem.d);
    commit_copies(), stage = stage == FP8_STAGES - 1 ? 0 : stage + 1;
  }

  INLINE void finish_item() {
    wait_for_copies<0>();
    NO_UNROLL while (waiting) widen_oldest((stage + FP8_STAGES - waiting) % FP8_STAGES);
  }
#else
  INLINE void load(bool is_values, NumberedRows rows, u32 found, BlockExtent extent) {
    fill_next(is_values, [&](auto &tile, Barrier &full) {
      if (extent.in_boxes) return gather_boxes(tile, is_values ? p.v : p.k, rows, found, full);
      gather(tile, rows, found, extent.has_all, is_values ? p.problem.d_v : p.problem.d), arrive_after_copies(full);
    });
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
  CacheLoader<Shared> cache{p.common, shared};
  const u32 key_heads = p.common.tiling.units;
  u32 count, ticket = blockIdx.x;
  SplitSequence sequence;  // of the next ticket, in thread 0
  if (p.lists.counts) {
    wait_for_earlier_kernel();
    count = p.common.schedule.header->tiles * key_heads, ticket = p.lists.counts->mixture.ticket(ticket);
    sequence = p.lists.of_items[ticket / key_heads];
  } else {
    const SmallStep step(p);
    count = step.entries() * key_heads, sequence = step.entry(blockIdx.x / key_heads);
    if (blockIdx.x == 0 && threadIdx.x / 32 == 1 && p.common.schedule.header) step.write(p.common.schedule, p.seqs);
  }
  for (;; items.advance()) {
    SplitWork &work = shared.queue.items[items.stage()];
    if (threadIdx.x == 0) {
      Barrier &full = items.wait_empty();
      if (ticket < count) work = split_work(p, sequence, ticket);
      else work.start = -1;
      full.arrive();
    }
    __syncwarp(), sync_warpgroup(WARPGROUPS);
    if (!work.is_left()) return commit_copies(), wait_for_copies<0>();
    const KeyBlocks blocks = work.key_blocks(p);
    const KeyFinder<FP8_STAGES ? 4 : 8> finder(p, work);
    KeyBlock block = blocks[blocks.count - 1];
    KeyPlace next = finder.find(p, block);
    // A block's keys come before the values of the block before, as the consumers need them.
    u32 values;
    BlockExtent before;
    NO_UNROLL for (int n = blocks.count - 1; n >= 0; --n) {
      const auto [keys, next_values] = next.rows(p);
      const BlockExtent extent(p, block);
      if (n > 0) next = finder.find(p, block = blocks[n - 1]);
      cache.load(false, finder.keys, keys, extent);
      if (n == blocks.count - 1) {
        Barrier &full = q.wait_empty();
        load_queries(p, work, shared.q[q.stage()]), arrive_after_copies(full), q.advance();
      } else if (!VALUES_IN_KEYS) {
        cache.load(true, finder.values, values, before);
      }
      values = next_values, before = extent;
    }
    if (!VALUES_IN_KEYS) cache.load(true, finder.values, values, before);
    ticket = count;
    if (threadIdx.x == 0 && p.lists.counts && count > gridDim.x) {
      const Mixture mixture = p.lists.counts->mixture;
      ticket = mixture.ticket(gridDim.x + atomicAdd(&p.lists.counts->tickets, 1));
    }
    cache.finish_item();
    sequence = threadIdx.x == 0 && ticket < count ? p.lists.of_items[ticket / key_heads] : SplitSequence{};
  }
}
