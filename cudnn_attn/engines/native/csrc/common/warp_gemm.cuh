// One warp's GEMM on mma.sync, with A in registers and B in smem.

#pragma once

#include "../ptx/mma.cuh"
#include "smem_tile.cuh"

// For ldmatrix. `row` and `lower` are the lane's own; `down`, a multiple of 8, and `chunk`, which is even,
// are constants. So a tile's addresses are a few registers plus constants.
template <int ROWS, int COLUMNS>
INLINE const uint4 *matrix_row(const SmemTile<ROWS, COLUMNS> &tile, u32 row, u32 lower, int down, int chunk) {
  return &tile.slabs[0][row][lower ^ row % 8 ^ chunk % 8] + (chunk / 8 * ROWS + down) * 8;
}

// sums += A B, for B's columns from `first_column` on, which is a multiple of 64.
template <int N, int COLUMNS>
INLINE void warp_gemm_nn(float (&sums)[N], const u32 (&left)[BLOCK / 4],
                         const SmemTile<BLOCK, COLUMNS> &right, int first_column = 0) {
  UNROLL
  for (int k = 0; k < BLOCK; k += 16) {
    UNROLL
    for (int chunk = 0; chunk < used(2 * N) / 8; chunk += 2) {
      u32 b[4];
      ldmatrix<true>(b, matrix_row(right, lane() % 16, lane() / 16, k, chunk) + first_column / 8 * BLOCK);
      mma(sums + 4 * chunk, left + k / 4, b[0], b[1]);
      mma(sums + 4 * chunk + 4, left + k / 4, b[2], b[3]);
    }
  }
}
