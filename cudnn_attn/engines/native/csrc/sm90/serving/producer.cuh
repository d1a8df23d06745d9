// The serving kernel's producer, which takes work tiles and loads them from any KV cache.
//
// With HAS_SCALES, it converts each FP8 tile to fp16, and with IS_FP8 it transposes V. With V_IN_K, V is the
// first columns of K, as in MLA, and is not loaded again.

#pragma once

#include "../../kv/paged_kv.cuh"
#include "../fwd/mainloop.cuh"
#include "../tma_tile.cuh"
#include "../warp_roles.cuh"
#include "../work_queue.cuh"

// Loads a tile by TMA, when each BOX rows are contiguous in one page. The operand's own address is null.
template <int ROWS, int COLUMNS>
INLINE void gather_boxes(SmemTile<ROWS, COLUMNS> &to, const Operand &from, NumberedRows rows, u32 found,
                         Mbarrier &done, int first_column) {
  using Own = GatherLayout<ROWS, 8>;
  const int first_row = __shfl_sync(~0u, Own::row(0), 0);
  u32 numbers[Own::WARP_ROWS / BOX];
  UNROLL
  for (int box = 0; box < Own::WARP_ROWS / BOX; ++box)
    numbers[box] = __shfl_sync(~0u, found, box * BOX / Own::AT_ONCE);
  if (elect_one()) {
    done.arrive_expecting(sizeof(to) / LOADING_WARPS);
    done.arrive_for(31);
    UNROLL
    for (int box = 0; box < Own::WARP_ROWS / BOX; ++box) {
      tma_load_boxes(to, first_row + box * BOX, from, u64(rows.first + u64(numbers[box]) * rows.unit) / 16, 0,
                     done, first_column);
    }
  }
}

// How a KV block is loaded.
struct BlockExtent {
  bool has_all;   // every row is read
  bool in_boxes;  // it is loaded by TMA

  BlockExtent() = default;

  // No box may span two pages. TMA leaves wgmma more of the smem bandwidth than cp.async does.
  INLINE BlockExtent(const ServingParams &p, KvBlock block) : has_all(block.has_all()) {
    const int page = p.seqs.table.size;
    in_boxes = has_all && (!page || (page | block.first) % BOX == 0);
  }
};

// Fills the K and V pipelines, in the order of the calls.
template <class SharedStorage>
struct KvProducer {
  const Params &p;
  SharedStorage &smem;
  Pipeline<STAGES> k{smem.k_barriers};
  Pipeline<V_STAGES> v{smem.v_barriers};

  // `fill` gets the stage's tile, once that is empty, and its full barrier.
  template <class Fill>
  INLINE void fill_next(bool is_values, Fill fill) {
#if V_IN_K
    fill(smem.k[k.stage()], k.wait_empty());
#elif HEAD_DIM == HEAD_DIM_V && !IN_CHUNKS
    fill(is_values ? smem.v[v.stage()] : smem.k[k.stage()], is_values ? v.wait_empty() : k.wait_empty());
#else
    is_values ? fill(smem.v[v.stage()], v.wait_empty()) : fill(smem.k[k.stage()], k.wait_empty());
#endif
    is_values ? v.advance() : k.advance();
  }

#if HAS_SCALES && V_IN_K
  Fp8Registers<BLOCK, HEAD_DIM> held;  // smem has no room for a staging buffer
  bool waiting = false;

  // The first half of the next block is in flight while the second half of this one is converted.
  INLINE void load(bool, NumberedRows rows, u32 found, BlockExtent) {
    if (waiting) held.prefetch(rows, found, p.problem.d);
    auto &tile = smem.k[k.stage()];
    if (waiting) {
      k.wait_empty();
      held.widen_into(0, tile);
    }
    held.load(0, rows, found, p.problem.d);
    if (waiting) {
      held.widen_into(1, tile);
      smem.k_barriers.full[k.stage()].arrive();
      k.advance();
    }
    held.load(1, rows, found, p.problem.d);
    waiting = true;
  }

  INLINE void finish_item() {
    if (!waiting) return;
    fill_next(false, [&](auto &tile, Mbarrier &full) {
      held.widen_into(0, tile);
      held.widen_into(1, tile);
      full.arrive();
    });
    waiting = false;
  }
#elif FP8_STAGES
  u32 stage = 0, waiting = 0, are_values = 0;  // `are_values` has a bit for each staged tile

  INLINE void widen_oldest(int from) {
    fill_next(are_values & 1, [&](auto &tile, Mbarrier &full) {
      smem.fp8[from].widen_into(tile);
      full.arrive();
    });
    are_values >>= 1;
    --waiting;
  }

  INLINE void load(bool is_values, NumberedRows rows, u32 found, BlockExtent extent) {
    if (waiting == FP8_STAGES) {
      cp_async_wait<FP8_STAGES - 1>();
      widen_oldest(stage);
    }
    are_values |= is_values << waiting++;
    auto &to = smem.fp8[stage];
    if (is_values)
      to.template load<HEAD_DIM_V>(rows, found, extent.has_all, p.problem.d_v);
    else
      to.template load<HEAD_DIM>(rows, found, extent.has_all, p.problem.d);
    cp_async_commit();
    stage = stage == FP8_STAGES - 1 ? 0 : stage + 1;
  }

  INLINE void finish_item() {
    cp_async_wait<0>();
    NO_UNROLL
    while (waiting) widen_oldest((stage + FP8_STAGES - waiting) % FP8_STAGES);
  }
#elif IS_FP8
  // Each warp transposes the rows that it has loaded, so a stage of V needs no empty barrier.
  static constexpr int SOURCES = V_IN_K ? STAGES : V_STAGES;
  Pipeline<TRANSPOSED_STAGES> transposed{smem.transposed_barriers};
#if V_IN_K
  Pipeline<SOURCES> oldest{smem.k_barriers};
#else
  Pipeline<SOURCES> oldest{smem.v_barriers};
#endif
  int waiting = 0;

  INLINE void transpose_oldest() {
    oldest.wait_full();
    Mbarrier &full = transposed.wait_empty();
    auto &from = const_cast<SmemTile<BLOCK, V_IN_K ? K_COLUMNS : V_COLUMNS> &>(smem.values(oldest.stage()));
    smem.transposed[transposed.stage()].fill(from);
    fence_async_proxy();
    full.arrive_as_warp();
    oldest.advance();
    transposed.advance();
    --waiting;
  }

  INLINE void load(bool is_values, NumberedRows rows, u32 found, BlockExtent extent) {
    if (is_values || V_IN_K) {
      if (waiting == SOURCES - V_IN_K) transpose_oldest();
      ++waiting;
    }
    const auto fill = [&](auto &tile, Mbarrier &full) {
      if (extent.in_boxes) return gather_boxes(tile, is_values ? p.v : p.k, rows, found, full, 0);
      gather(tile, rows, found, extent.has_all, (is_values ? p.problem.d_v : p.problem.d) / 2);
      cp_async_arrive(full);
    };
#if !V_IN_K
    if (is_values) return fill(smem.v[v.stage()], smem.v_barriers.full[v.stage()]), v.advance();
#endif
    fill(smem.k[k.stage()], k.wait_empty());
    k.advance();
  }

  INLINE void finish_item() {
    NO_UNROLL
    while (waiting) transpose_oldest();
  }
#else
  INLINE void load(bool is_values, NumberedRows rows, u32 found, BlockExtent extent) {
    const int step = is_values ? V_COLUMNS : K_COLUMNS, d = is_values ? p.problem.d_v : p.problem.d;
    NO_UNROLL
    for (int column = 0; column < (is_values ? HEAD_DIM_V : HEAD_DIM); column += step) {
      fill_next(is_values, [&](auto &tile, Mbarrier &full) {
        if (extent.in_boxes) return gather_boxes(tile, is_values ? p.v : p.k, rows, found, full, column);
        gather(tile, {rows.first + 2 * column, rows.unit}, found, extent.has_all, d - column);
        cp_async_arrive(full);
      });
    }
  }

  INLINE void finish_item() {}
#endif
};

INLINE void load_queries(const ServingParams &p, const WorkTile &work,
                         SmemTile<64, stored(HEAD_DIM)> (&to)[QUERY_TILES]) {
  NO_UNROLL
  for (int i = 0; i < QUERY_TILES; ++i) {
    const PackGqaRow own(p.common.problem, work.unit,
                         work.start + 64 * i + GatherLayout<64, 8>::row_to_find());
    const auto load = [&](auto &tile, const Rows &from, int columns) {
      const char *const row = find_query(from, work, own);
      gather(tile, {from.data, 16}, row ? u32(row - from.data >> 4) : NO_ROW, false, columns);
    };
    if constexpr (HEAD_DIM > ROPE_FROM && !IS_FP8) {
      load(reinterpret_cast<SmemTile<64, ROPE_FROM> &>(to[i]), p.q, p.common.problem.d);
      load(reinterpret_cast<SmemTile<64, 64> &>(to[i].slabs[to[i].SLABS - 1]), p.q_rope,
           p.common.problem.d - ROPE_FROM);
    } else {
      load(to[i], p.q, p.common.problem.d >> IS_FP8);
    }
  }
}

template <class SharedStorage>
INLINE void produce(const ServingParams &p, SharedStorage &smem) {
  Pipeline q(smem.q_barriers);
  Pipeline tiles(smem.queue.barriers);
  KvProducer<SharedStorage> cache{p.common, smem};
  const u32 key_heads = p.common.tiling.units;
  u32 count, ticket = blockIdx.x;
  SplitSequence sequence;  // of the next ticket, in thread 0
  if (p.lists.of_work_tiles) {
    griddep_wait();
    count = p.common.schedule.header->tiles * key_heads;
    ticket = p.lists.counts->mixture.ticket(ticket);
    sequence = p.lists.of_work_tiles[ticket / key_heads];
  } else {
    const InlineSchedule step(p, threadIdx.x / 32 == 1);
    sequence = step.own;
    count = step.entries * key_heads;
  }
  setmaxnreg_dec<PRODUCER_REGISTERS>();  // the inline schedule needs more
  if (threadIdx.x == 32) {               // merge_splits.cu reads the lists as soon as it starts
    __threadfence();
    griddep_launch_dependents();
  }
  for (;; tiles.advance()) {
    SplitWorkTile &work = smem.queue.tiles[tiles.stage()];
    if (threadIdx.x == 0) {
      Mbarrier &full = tiles.wait_empty();
      if (ticket < count)
        work = split_work_tile(p, sequence, ticket);
      else
        work.start = -1;
      full.arrive();
    }
    __syncwarp();
    sync_warpgroup(WARPGROUPS);
    if (!work.is_left()) {
      cp_async_commit();
      return cp_async_wait<0>();
    }
    const KvBlockRange blocks = work.kv_blocks(p);
    const KvLocator<HAS_SCALES ? 4 : 8> finder(p, work);
    KvBlock block = blocks[blocks.count - 1];
    KvRow next = finder.find(p, block);
    // K runs one block ahead of V, as the mainloop needs them.
    u32 values;
    BlockExtent before;
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n) {
      const auto [keys, next_values] = next.rows(p);
      const BlockExtent extent(p, block);
      if (n > 0) next = finder.find(p, block = blocks[n - 1]);
      cache.load(false, finder.keys, keys, extent);
      if (n == blocks.count - 1) {
        Mbarrier &full = q.wait_empty();
        // Without the vote, ptxas takes the warp for divergent, and makes its loads wait for each other.
        if (!FEW_ROWS || __all_sync(~0u, threadIdx.x < 32)) load_queries(p, work, smem.q[q.stage()]);
        cp_async_arrive(full);
        q.advance();
      } else if (!V_IN_K) {
        cache.load(true, finder.values, values, before);
      }
      values = next_values;
      before = extent;
    }
    if (!V_IN_K) cache.load(true, finder.values, values, before);
    ticket = count;
    if (threadIdx.x == 0 && p.lists.of_work_tiles && count > gridDim.x) {
      const Interleaving mixture = p.lists.counts->mixture;
      ticket = mixture.ticket(gridDim.x + atomicAdd(&p.lists.counts->tickets, 1));
    }
    cache.finish_item();
    sequence =
        threadIdx.x == 0 && ticket < count ? p.lists.of_work_tiles[ticket / key_heads] : SplitSequence{};
  }
}
