// LOADING_WARPS warps copy rows from anywhere, such as pages of any size, into a tile.
//
// Each warp takes an even share of the rows. A lane finds where one of them is, and tells the others.

#pragma once

#include "ring.cuh"
#include "tile.cuh"

// A loading thread. Each use makes its own, so that no address is kept in a register in between.
template <int ROWS>
struct Loading {
  static constexpr int WARP_ROWS = ROWS / LOADING_WARPS;
  static_assert(WARP_ROWS % 8 == 0 && WARP_ROWS <= 32);
  u32 warp, lane;

  INLINE Loading() {
    const u32 thread = thread_here();
    warp = LOADING_WARPS > 1 ? thread / 32 : 0, lane = thread % 32;
  }

  INLINE int row_to_find() const { return warp * WARP_ROWS + lane % WARP_ROWS; }

  // It is one of two addresses plus a constant.
  template <int COLUMNS, class Piece>
  INLINE uint4 *place_in(Tile<ROWS, COLUMNS> &tile, Piece piece) const {
    const u32 row = piece.rows_before() % 8 + lane / 8;
    return tile.slabs[0][warp * WARP_ROWS + row] + (lane % 8 ^ row) + (piece.slab() * ROWS + piece.rows_before() / 8 * 8) * 8;
  }
};

// A thread's n-th piece of a tile. So many LANES share a row of a slab, and the pieces of one row come in turn.
template <int ROWS, int COLUMNS, int LANES_OF_A_ROW = 8>
struct Piece {
  static constexpr int LANES = LANES_OF_A_ROW, SLABS = COLUMNS / 64, COUNT = ROWS / LOADING_WARPS * SLABS * LANES / 32;
  int n;

  INLINE int slab() const { return n % SLABS; }
  INLINE int rows_before() const { return n / SLABS * (32 / LANES); }  // of its warp's
};

// Starts copying pieces of 16 bytes. A row that was found at null, and the columns from `d` on, become zeros.
template <class Piece, class Place>
INLINE void gather_pieces(u32 lane, const char *found, int d, Place place_of) {
  const char *rows[Piece::COUNT / Piece::SLABS];  // all at once, as a shuffle waits behind the tensor cores' loads
  UNROLL for (Piece piece = {0}; piece.n < Piece::COUNT; piece.n += Piece::SLABS) {
    const int finder = piece.rows_before() + lane / Piece::LANES;
    rows[piece.n / Piece::SLABS] = reinterpret_cast<const char *>(__shfl_sync(~0u, u64(found), finder));
  }
  UNROLL for (Piece piece = {0}; piece.n < Piece::COUNT; ++piece.n) {
    const char *const row = rows[piece.n / Piece::SLABS];
    const bool wanted = row && 64 * piece.slab() < d - int(lane % Piece::LANES * (64 / Piece::LANES));
    copy_16_bytes(place_of(piece), row + lane % Piece::LANES * 16 + piece.slab() * Piece::LANES * 16, wanted);
  }
}

template <int COLUMNS, int ROWS>
INLINE void gather(Tile<ROWS, COLUMNS> &to, const char *found, int d) {
  const Loading<ROWS> own;
  gather_pieces<Piece<ROWS, COLUMNS>>(own.lane, found, d, [&](auto piece) { return own.place_in(to, piece); });
}

// The box starts at the row that this lane finds.
template <int COLUMNS, int ROWS>
INLINE void load_box_into(Tile<ROWS, COLUMNS> &to, const Loading<ROWS> &own, const Box &box, Barrier &done) {
  UNROLL for (int slab = 0; slab < to.SLABS; ++slab) box.load(to.slabs[slab][own.row_to_find()], 64 * slab, done);
}
