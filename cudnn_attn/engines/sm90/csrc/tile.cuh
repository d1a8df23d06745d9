// Tokens of one head in shared memory, as TMA writes them and the tensor cores read them.

#pragma once

#include "params.cuh"

// As many rows as a tensor map's box has, of which only the first are wanted.
//
// The map's axis of tokens is only that long, and the box starts so far along it that TMA takes the
// unwanted rows for out of bounds. So another sequence's tokens, which may be NaN, are never read.
// The last two axes move the box to its place, by an offset that wraps around at 2^64 bytes.
struct Box {
  const TensorMap &map;
  int unwanted;
  i64 offset;

  // `first_row` is in units of 16 bytes.
  INLINE Box(const Operand &from, i64 first_row, int rows, int wanted)
      : map(from.map), unwanted(rows - max(min(wanted, rows), 0)), offset(first_row - unwanted * from.strides.token) {}

  INLINE void load(void *to, int first_column, Barrier &done) const {
    constexpr int BITS = 30, MASK = (1 << BITS) - 1;  // as in operands.py
    load_box(to, map, first_column, unwanted, offset & MASK, offset >> BITS & MASK, done);
  }
};

// Slabs of 64 columns. In each row, the 16-byte chunks are swizzled to spread them over the banks.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static constexpr int SLABS = (COLUMNS + 63) / 64, SLAB_BYTES = ROWS * 128;
  uint4 slabs[SLABS][ROWS][8];

  INLINE uint4 &chunk(int row, int number) { return slabs[number / 8][row][number % 8 ^ row % 8]; }

  // Loads the tokens from `first` up to `past`, and zeros after them and beyond the head size.
  INLINE void load(const Operand &from, int batch, int head, int first, int past, Barrier &done) {
    const Box box(from, from.strides.of(batch, first, head), ROWS, past - first);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) box.load(slabs[slab], 64 * slab, done);
  }
};
