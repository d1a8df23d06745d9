// A tile of one head's tokens in smem, in the 128-byte swizzle of TMA and wgmma.

#pragma once

#include "params.cuh"

// head_dim may be less than HEAD_DIM. Slabs that lie wholly past USED_COLUMNS are not loaded.
#ifndef USED_COLUMNS
#define USED_COLUMNS 1024
#endif
constexpr int used(int columns) { return columns < USED_COLUMNS ? columns : USED_COLUMNS; }

// The 16-bit columns that hold a head in smem. With IS_FP8, each has two elements.
constexpr int stored(int d) { return IS_FP8 ? (d + 127) / 128 * 64 : d; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int TILE_ALIGNMENT = 1024;  // TMA and wgmma swizzle by the address
#else
constexpr int TILE_ALIGNMENT = 128;
#endif

// Slabs of 64 columns. A row's 16-byte chunks are XORed with its number, which avoids bank conflicts.
template <int ROWS, int COLUMNS>
struct alignas(TILE_ALIGNMENT) SmemTile {
  static constexpr int SLABS = (COLUMNS + 63) / 64, SLAB_BYTES = ROWS * 128;
  static constexpr int LOADED_BYTES = (used(COLUMNS) + 63) / 64 * SLAB_BYTES;
  uint4 slabs[SLABS][ROWS][8];

  INLINE uint4 &chunk(int row, int number) { return slabs[number / 8][row][number % 8 ^ row % 8]; }
};
