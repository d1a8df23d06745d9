// A whole producer warpgroup copies rows from anywhere, such as pages of any size, into a tile.
//
// Each warp takes a quarter of the rows. A lane finds where one of them is, and tells the others.

#pragma once

#include "ring.cuh"
#include "tile.cuh"

template <int ROWS>
INLINE int row_to_find() {
  static_assert(ROWS % 32 == 0 && ROWS <= 128);
  return threadIdx.x / 32 * (ROWS / 4) + lane() % (ROWS / 4);
}

// A thread's n-th piece of 16 bytes in a tile. The pieces of one row come in turn.
template <int ROWS, int COLUMNS, int ELEMENT_BYTES>
struct Piece {
  static constexpr int LANES = 4 * ELEMENT_BYTES, SLABS = COLUMNS / 64;  // that share a row of a slab
  static constexpr int COUNT = ROWS * COLUMNS * ELEMENT_BYTES / 16 / 128;
  int n;

  INLINE int slab() const { return n % SLABS; }
  INLINE int rows_before() const { return n / SLABS * (32 / LANES); }  // of its warp's
  INLINE static int first_column() { return lane() % LANES * (16 / ELEMENT_BYTES); }

  // Of the 16-bit numbers from `column` on. It is one of two addresses plus a constant, which saves registers.
  INLINE uint4 &in(Tile<ROWS, COLUMNS> &tile, int column = 0) const {
    const int row = threadIdx.x / 32 * (ROWS / 4) + rows_before() % 8 + lane() / LANES;
    return (&tile.chunk(row, (first_column() + column) / 8))[(slab() * ROWS + rows_before() / 8 * 8) * 8];
  }
};

// Starts the copies. A row that was found at null, and the columns from `d` on, become zeros.
template <class Piece, class Place>
INLINE void gather(const char *found, int d, Place place_of) {
  const char *rows[Piece::COUNT / Piece::SLABS];  // all at once, as a shuffle waits behind the tensor cores' loads
  UNROLL for (Piece piece = {0}; piece.n < Piece::COUNT; piece.n += Piece::SLABS) {
    const int finder = piece.rows_before() + lane() / Piece::LANES;
    rows[piece.n / Piece::SLABS] = reinterpret_cast<const char *>(__shfl_sync(~0u, u64(found), finder));
  }
  UNROLL for (Piece piece = {0}; piece.n < Piece::COUNT; ++piece.n) {
    const char *const row = rows[piece.n / Piece::SLABS];
    const bool wanted = row && 64 * piece.slab() < d - Piece::first_column();
    copy_16_bytes(&place_of(piece), row + (lane() % Piece::LANES + piece.slab() * Piece::LANES) * 16, wanted);
  }
}

template <int ROWS, int COLUMNS>
INLINE void gather(Tile<ROWS, COLUMNS> &to, const char *found, int d) {
  gather<Piece<ROWS, COLUMNS, 2>>(found, d, [&](auto piece) -> uint4 & { return piece.in(to); });
}

// A tile in FP8 as it was copied. Each thread later widens the very pieces that it copied.
template <int ROWS, int MOST_COLUMNS>
struct Fp8Tile {
  uint4 pieces[ROWS * MOST_COLUMNS / 16 / 128][128];

  template <int COLUMNS>
  INLINE void load(const char *found, int d) {
    gather<Piece<ROWS, COLUMNS, 1>>(found, d, [&](auto piece) -> uint4 & { return pieces[piece.n][threadIdx.x]; });
  }

  template <int COLUMNS>
  INLINE void widen_into(Tile<ROWS, COLUMNS> &to) const {
    const auto widened = [](u32 a, u32 b) { return uint4{widen_fp8(a), widen_fp8(a >> 16), widen_fp8(b), widen_fp8(b >> 16)}; };
    using Own = Piece<ROWS, COLUMNS, 1>;
    constexpr int AHEAD = 4;  // loaded before any of them is stored
    uint4 held[AHEAD];
    UNROLL for (int n = 0; n < Own::COUNT; ++n) {
      UNROLL for (int i = 0; i < AHEAD; ++i) {
        if (n % AHEAD == 0 && n + i < Own::COUNT) held[i] = pieces[n + i][threadIdx.x];
      }
      const uint4 piece = held[n % AHEAD];
      Own{n}.in(to) = widened(piece.x, piece.y), Own{n}.in(to, 8) = widened(piece.z, piece.w);
    }
  }
};
