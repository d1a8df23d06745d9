// A block of a cache in FP8, on its way to a tile in fp16.

#pragma once

#include "gather.cuh"

// It has no swizzle. Each warp has its own part, and widens the rows that it loaded.
template <int ROWS, int MOST_COLUMNS>
struct alignas(128) Fp8Tile {
  char of_warps[LOADING_WARPS][ROWS / LOADING_WARPS * MOST_COLUMNS];

  template <int COLUMNS>
  INLINE void widen_into(Tile<ROWS, COLUMNS> &to) {
    using Own = Piece<ROWS, COLUMNS>;
#ifndef X_AHEAD
#define X_AHEAD 8
#endif
    constexpr int AHEAD = X_AHEAD;  // loaded before the first is stored
    const Loading<ROWS> own;
    const uint2 *const from = reinterpret_cast<uint2 *>(of_warps[own.warp] + own.lane / 8 * COLUMNS) + own.lane % 8;
    // Odd rows take each two slabs in the other order, where they would else share the even rows' banks.
    const int swapped = Own::SLABS % 2 ? 0 : own.lane / 8 % 2;
    const auto shift = [&](Own piece) { return piece.slab() % 2 ? -swapped : swapped; };
    uint2 held[AHEAD];
    UNROLL for (int n = -AHEAD; n < Own::COUNT; ++n) {
      uint2 &eight = held[(n + AHEAD) % AHEAD];
      if (const Own piece = {n}; n >= 0) own.place_in(to, piece)[shift(piece) * 8 * ROWS] = widen_fp8(eight);
      if (const Own piece = {n + AHEAD}; piece.n < Own::COUNT) {
        eight = (from + 8 * shift(piece))[piece.rows_before() * COLUMNS / 8 + 8 * piece.slab()];
      }
    }
  }
};

template <int COLUMNS, int ROWS, int MOST_COLUMNS>
INLINE void gather(Fp8Tile<ROWS, MOST_COLUMNS> &to, const char *found, int d) {
  const Loading<ROWS> own;
  char *const first = to.of_warps[own.warp] + own.lane / 4 * COLUMNS + own.lane % 4 * 16;
  const auto place_of = [&](auto piece) { return first + piece.rows_before() * COLUMNS + 64 * piece.slab(); };
  gather_pieces<Piece<ROWS, COLUMNS, 4>>(own.lane, found, d, place_of);
}

template <int COLUMNS, int ROWS, int MOST_COLUMNS>
INLINE void load_box_into(Fp8Tile<ROWS, MOST_COLUMNS> &to, const Loading<ROWS> &own, const Box &box, Barrier &done) {
  box.load(to.of_warps[own.warp] + own.lane * COLUMNS, 0, done);
}
