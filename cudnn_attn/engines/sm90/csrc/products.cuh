// Starts products of whole tiles. `wait_for` ends them.

#pragma once

#include "ptx/wgmma.cuh"
#include "tile.cuh"

// result = a * transpose(b): the dot product of each row of `a` with each row of `b`.
template <int ROWS, int DEPTH>
INLINE void start_dots(float (&result)[ROWS / 2], const Tile<64, DEPTH> &a, const Tile<ROWS, DEPTH> &b) {
  const Descriptor left(&a, 16), right(&b, 16);
  begin_products();
  UNROLL for (int k = 0; k < DEPTH / 16; ++k) {
    const u32 slab = k / 4, within = k % 4 * 32;
    wgmma<0>(result, left.after(slab * a.SLAB_BYTES + within), right.after(slab * b.SLAB_BYTES + within), k > 0);
  }
  commit_products();
}

// sum += weights * b, for as many columns of `b` as `sum` has, from `first_column` on.
template <int N, int ROWS, int COLUMNS>
INLINE void start_weighted_sum(float (&sum)[N], u32 (&weights)[ROWS / 4], const Tile<ROWS, COLUMNS> &b,
                               int first_column = 0) {
  const Descriptor right(b.slabs[first_column / 64], b.SLAB_BYTES);
  pin(weights), pin(sum), begin_products();
  UNROLL for (int k = 0; k < ROWS / 16; ++k) wgmma(sum, weights + 4 * k, right.after(k * 2048), 1);
  commit_products();
}

// result = transpose(a) * b, for one slab of each. The rows of `b` are in two tiles.
template <int COLUMNS_A, int COLUMNS_B>
INLINE void start_column_dots(float (&result)[32], const Tile<128, COLUMNS_A> &a, int slab_a,
                              const Tile<64, COLUMNS_B> (&b)[2], int slab_b) {
  const Descriptor left(a.slabs[slab_a], a.SLAB_BYTES), right(b[0].slabs[slab_b], b[0].SLAB_BYTES);
  begin_products();
  UNROLL for (int k = 0; k < 8; ++k) {
    wgmma<1>(result, left.after(k * 2048), right.after(k / 4 * sizeof(b[0]) + k % 4 * 2048), k > 0);
  }
  commit_products();
}
