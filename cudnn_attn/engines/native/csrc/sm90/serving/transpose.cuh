// wgmma takes an 8-bit operand only with its summed axis contiguous, so the producer transposes V in smem.
//
// Among each 16 keys, it also puts 2t, 2t + 1, 2t + 8 and 2t + 9 side by side. Those are the ones whose P a
// thread holds, so P needs no shuffle.

#pragma once

#include "../../common/smem_tile.cuh"
#include "../../ptx/sm90/warp.cuh"

// A row has 128 bytes. With a BLOCK of 64, the second half of V's columns lies beside the first.
struct TransposedValues {
  static constexpr int ROWS = HEAD_DIM_V * BLOCK / 128;
  SmemTile<ROWS, 64> tile;

  // A warp's share of the keys, in units of 16 keys by 32 columns. Several are in flight, since smem is busy.
  template <int COLUMNS>
  INLINE void fill(SmemTile<BLOCK, COLUMNS> &from) {
    constexpr int AT_ONCE = 4, DOWN = BLOCK / LOADING_WARPS / 16, ACROSS = AT_ONCE / DOWN;
    static_assert(ROWS % (32 * ACROSS) == 0);
    // The upper half of each matrix has its odd column first, which avoids bank conflicts.
    const u32 first = lane() < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
    const u32 own = lane() / 16 * 16 + lane() % 8 * 2 + (lane() / 8 ^ lane() / 4) % 2,
              key = threadIdx.x / 32 * 16 * DOWN;
    NO_UNROLL
    for (u32 start = 0; start < HEAD_DIM_V; start += 32 * ACROSS) {
      u32 x[AT_ONCE][4];
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const u32 row = key + i % DOWN * 16 + lane() % 16, chunk = start / 16 + i / DOWN * 2;
        ldmatrix<true>(x[i], &from.slabs[chunk / 8][row][chunk % 8 + lane() / 16 ^ lane() % 8]);
      }
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const u32 fours[] = {prmt(x[i][0], x[i][1], first), prmt(x[i][0], x[i][1], second),
                             prmt(x[i][2], x[i][3], first), prmt(x[i][2], x[i][3], second)};
        const u32 row = start % ROWS + i / DOWN * 32 + own,
                  chunk = (start / ROWS * BLOCK + key) / 16 + i % DOWN;
        stmatrix(&tile.slabs[0][row][chunk ^ own % 8], fours);
      }
    }
  }
};
