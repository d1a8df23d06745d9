// Tokens of one head in shared memory, as TMA writes them and the tensor cores read them.

#pragma once

#include "ptx/copy.cuh"

// Slabs of 64 columns. In each row, the 16-byte chunks are swizzled to spread them over the banks.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static constexpr int SLABS = (COLUMNS + 63) / 64, SLAB_BYTES = ROWS * 128;
  uint4 slabs[SLABS][ROWS][8];

  INLINE uint4 &chunk(int row, int number) { return slabs[number / 8][row][number % 8 ^ row % 8]; }

  // Loads the tokens from `first` up to `past`, and zeros after them and beyond the head size.
  //
  // The map has two token axes with the same stride (see tensor_maps.py). One is ROWS long, and the
  // box starts so far along it that TMA takes the unwanted rows for out of bounds. The other moves
  // the box to its place. So another sequence's tokens, which may be NaN, are never read.
  INLINE void load(const TensorMap &map, int batch, int head, int first, int past, Barrier &done) {
    const int count = max(min(past - first, ROWS), 0);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      load_box(slabs[slab], map, 64 * slab, ROWS - count, first + count, head, batch, done);
    }
  }
};
