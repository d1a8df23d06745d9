// The cp.async pipeline. Every thread of the CTA walks the blocks, loads its share of each, and computes.

#pragma once

#include "../schedule/block_sparse.cuh"
#include "gemm.cuh"

// With two stages a block loads under the previous one's GEMMs, and an iteration has one barrier.
//
// - `blocks.next()` moves `blocks.block` on, and is false at the end.
// - `load(block, stage, wanted)` reads nothing unless `wanted`. It has no branch, so it can mix with a GEMM.
// - `prologue()` runs while the first block loads.
// - `compute(block, stage, load_next)` calls `load_next()` once.
template <class Blocks, class Load, class Prologue, class Compute>
INLINE void mainloop(Blocks blocks, Load load, Prologue prologue, Compute compute) {
  static_assert(STAGES <= 2);
  bool is_left = blocks.next();
  if (STAGES > 1) load(blocks.block, 0, is_left);
  cp_async_commit();
  prologue();
  NO_UNROLL
  for (int stage = 0; is_left; stage ^= STAGES - 1) {
    const Block block = blocks.block;
    if (STAGES == 1) {
      __syncthreads();
      load(block, 0, true);
      cp_async_commit();
    }
    is_left = blocks.next();
    cp_async_wait<0>();
    __syncthreads();
    compute(block, stage, [&] {
      if (STAGES > 1) load(blocks.block, stage ^ 1, is_left);
      cp_async_commit();
    });
  }
  cp_async_wait<0>();
}

// The blocks of a `BlockSparseIterator`, one at a time.
template <Axis AXIS>
struct SparseBlocks {
  using Iterator = BlockSparseIterator<AXIS>;
  Iterator tiles;
  int word, parts = 0;  // `parts` are the blocks that are left of a tile of the map
  typename Iterator::Word left = {};
  Block block = {};

  INLINE SparseBlocks(const Iterator &all) : tiles(all), word(ceil_div(all.end, Iterator::IN_WORD)) {}

  INLINE bool next() {
    if (parts) {
      --parts;
      block.first -= BLOCK;
      return true;
    }
    NO_UNROLL
    while (!left.shown) {
      if (--word < tiles.first_word()) return false;
      if (tiles.may_show(word)) left = tiles.within_ranges(word);
    }
    const int bit = 31 - __clz(left.shown);
    left.shown ^= 1u << bit;
    parts = Iterator::IN_TILE - 1;
    block = tiles.block_at(word, left, bit, parts);
    return true;
  }
};
