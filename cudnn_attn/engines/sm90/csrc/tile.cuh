// Tokens of one head in shared memory, as TMA writes them and the tensor cores read them.

#pragma once

#include "params.cuh"

// The head sizes leave the columns from USED_COLUMNS on empty. A slab of only those is not loaded.
#ifndef USED_COLUMNS
#define USED_COLUMNS 1024
#endif
constexpr int used(int columns) { return columns < USED_COLUMNS ? columns : USED_COLUMNS; }

// Slabs of 64 columns. In each row, the 16-byte chunks are swizzled to spread them over the banks.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static constexpr int SLABS = (COLUMNS + 63) / 64, SLAB_BYTES = ROWS * 128;
  static constexpr int LOADED_BYTES = (used(COLUMNS) + 63) / 64 * SLAB_BYTES;
  uint4 slabs[SLABS][ROWS][8];

  INLINE uint4 &chunk(int row, int number) { return slabs[number / 8][row][number % 8 ^ row % 8]; }

  // Loads the tokens from `first` up to `past`, and zeros after them and beyond the head size.
  //
  // The map's axis of tokens is only ROWS long, and the box starts so far along it that TMA takes the
  // unwanted rows for out of bounds. So another sequence's tokens, which may be NaN, are never read.
  INLINE void load(const Operand &from, int batch, int head, int first, int past, Barrier &done) {
    const int count = max(min(past - first, ROWS), 0);
    load_rows(0, from, from.strides.of(batch, first + count - ROWS, head), ROWS - count, done);
  }

  // Loads one box of each slab, from `row` on. The map's last two axes move it by `units` of 16 bytes,
  // which wrap around at 2^64 bytes.
  INLINE void load_rows(int row, const Operand &from, i64 units, int skipped, Barrier &done) {
    constexpr int BITS = 30, MASK = (1 << BITS) - 1;  // as in operands.py
    const i64 offset = (from.offset >> 4) + units;
    UNROLL for (int slab = 0; 64 * slab < used(COLUMNS); ++slab) {
      load_box(slabs[slab][row], from.map, 64 * slab, skipped, offset & MASK, offset >> BITS & MASK, done);
    }
  }
};
