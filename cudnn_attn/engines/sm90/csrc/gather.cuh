// LOADING_WARPS warps copy rows from anywhere, such as pages of any size, into a tile.
//
// Each warp takes an even share of the rows. A lane finds where one of them is, and tells the lanes that copy it.
// Beside the tensor cores' work an instruction takes several cycles, so every one counts.

#pragma once

#include "ring.cuh"
#include "tile.cuh"

// A thread's pieces of 16 bytes. So many LANES share a row of a slab.
template <int ROWS, int LANES>
struct Pieces {
  static constexpr int WARP_ROWS = ROWS / LOADING_WARPS, AT_ONCE = 32 / LANES, TURNS = WARP_ROWS / AT_ONCE;
  static_assert(WARP_ROWS % 8 == 0 && WARP_ROWS <= 32);

  INLINE static u32 row(int turn) { return (LOADING_WARPS > 1) * threadIdx.x / 32 * WARP_ROWS + lane() / LANES + turn * AT_ONCE; }
  INLINE static u32 row_to_find() { return row(lane() % TURNS); }
  INLINE static int first_column() { return lane() % LANES * (64 / LANES); }

  // Of the 16-bit numbers from `column` on. It is one of two addresses plus a constant, which saves registers.
  template <int COLUMNS>
  INLINE static uint4 *in(Tile<ROWS, COLUMNS> &tile, int turn, int slab, int column = 0) {
    return &tile.chunk(row(turn % (8 / AT_ONCE)), (first_column() + column) / 8) + (slab * ROWS + turn * AT_ONCE / 8 * 8) * 8;
  }
};

// Row `n` starts `n * unit` bytes after the first.
struct NumberedRows {
  const char *first;
  u32 unit;
};
constexpr u32 NO_ROW = ~0u;

// Starts the copies. NO_ROW, and the columns from `d` on, become zeros. `has_all` tells that no lane has found NO_ROW.
template <int ROWS, int COLUMNS, int LANES, class Place>
INLINE void gather_pieces(NumberedRows rows, u32 found, bool has_all, int d, Place place_of) {
  using Own = Pieces<ROWS, LANES>;
  const char *const first = opaque(rows.first + lane() % LANES * 16);
  const auto copy = [&](int turn, u32 number, bool is_whole) {
    UNROLL for (int slab = 0; slab < COLUMNS / 64; ++slab) {
      const bool wanted = is_whole || (number != NO_ROW && 64 * slab < d - Own::first_column());
      copy_16_bytes(place_of(turn, slab), first + u64(number) * rows.unit + slab * LANES * 16, wanted);
    }
  };
  u32 numbers[Own::TURNS];  // all at once, as a shuffle waits behind the tensor cores' loads
  UNROLL for (int turn = 0; turn < Own::TURNS; ++turn) numbers[turn] = __shfl_sync(~0u, found, turn, LANES);
  if (has_all && d == COLUMNS) {
    UNROLL for (int turn = 0; turn < Own::TURNS; ++turn) copy(turn, numbers[turn], true);
  } else {
    UNROLL for (int turn = 0; turn < Own::TURNS; ++turn) copy(turn, numbers[turn], false);
  }
}

template <int ROWS, int COLUMNS>
INLINE void gather(Tile<ROWS, COLUMNS> &to, NumberedRows rows, u32 found, bool has_all, int d) {
  gather_pieces<ROWS, COLUMNS, 8>(rows, found, has_all, d, [&](int turn, int slab) { return Pieces<ROWS, 8>::in(to, turn, slab); });
}

// A tile in FP8 as it was copied. Each thread later widens the very pieces that it copied.
template <int ROWS, int MOST_COLUMNS>
struct Fp8Tile {
  using Own = Pieces<ROWS, 4>;
  uint4 pieces[Own::TURNS * MOST_COLUMNS / 64][128];

  template <int COLUMNS>
  INLINE void load(NumberedRows rows, u32 found, bool has_all, int d) {
    gather_pieces<ROWS, COLUMNS, 4>(rows, found, has_all, d, [&](int turn, int slab) { return &pieces[slab * Own::TURNS + turn][threadIdx.x]; });
  }

  template <int COLUMNS>
  INLINE void widen_into(Tile<ROWS, COLUMNS> &to) const {
    constexpr int COUNT = Own::TURNS * COLUMNS / 64, AHEAD = 4;  // so many are loaded before the first is stored
    uint4 held[AHEAD];
    UNROLL for (int n = -AHEAD; n < COUNT; ++n) {
      uint4 &piece = held[(n + AHEAD) % AHEAD];
      if (n >= 0) {
        *Own::in(to, n % Own::TURNS, n / Own::TURNS) = widen_fp8({piece.x, piece.y});
        *Own::in(to, n % Own::TURNS, n / Own::TURNS, 8) = widen_fp8({piece.z, piece.w});
      }
      if (n + AHEAD < COUNT) piece = pieces[n + AHEAD][threadIdx.x];
    }
  }
};
