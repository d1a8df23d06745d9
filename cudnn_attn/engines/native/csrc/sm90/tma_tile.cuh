// Loads tiles into smem by TMA.

#pragma once

#include "../common/smem_tile.cuh"
#include "../ptx/sm90/tma.cuh"

// Loads one box of each slab, from `row` on. The map's last two axes move it by `units` of 16 bytes,
// which wrap around at 2^64 bytes. With two SHARERS, each CTA of the cluster loads every second slab for
// both.
template <int SHARERS = 1, int ROWS, int COLUMNS>
INLINE void tma_load_boxes(SmemTile<ROWS, COLUMNS> &to, int row, const Operand &from, i64 units, int skipped,
                           Mbarrier &done, int first_column = 0) {
  constexpr int BITS = 30, MASK = (1 << BITS) - 1;  // as in operands.py
  const i64 offset = (from.offset >> 4) + units;
  UNROLL
  for (int first = 0; 64 * first < used(COLUMNS); first += SHARERS) {
    const int slab = first + rank_in_cluster() % SHARERS;
    tma_load<SHARERS>(to.slabs[slab][row], from.map, first_column + 64 * slab, skipped, offset & MASK,
                      offset >> BITS & MASK, done);
  }
}

// Loads the tokens from `first` up to `past`, and zeros after them and beyond head_dim.
//
// The map's token axis is only ROWS long, and the box starts so far along it that TMA takes the
// unwanted rows for out of bounds. So another sequence's tokens, which may be NaN, are never read.
template <int SHARERS = 1, int ROWS, int COLUMNS>
INLINE void tma_load_tile(SmemTile<ROWS, COLUMNS> &to, const Operand &from, int batch, int head, int first,
                          int past, Mbarrier &done, int first_column = 0) {
  const int count = max(min(past - first, ROWS), 0);
  tma_load_boxes<SHARERS>(to, 0, from, from.strides.of(batch, first + count - ROWS, head), ROWS - count, done,
                          first_column);
}
