// Gathers arbitrary rows, such as those of pages of any size, into an smem tile by cp.async.
//
// Each of LOADING_WARPS warps takes an equal share of the rows. One lane looks up each row, and shuffles it
// to the lanes that copy it. Issue slots are scarce beside wgmma, so this is written for few instructions.

#pragma once

#include "../common/smem_tile.cuh"

// Which 16-byte chunks a thread copies. LANES lanes share one row of a slab.
template <int ROWS, int LANES>
struct GatherLayout {
  static constexpr int WARP_ROWS = ROWS / LOADING_WARPS, AT_ONCE = 32 / LANES,
                       ITERATIONS = WARP_ROWS / AT_ONCE;
  static_assert(WARP_ROWS % 8 == 0 && WARP_ROWS <= 32);

  INLINE static u32 row(int iteration) {
    return (LOADING_WARPS > 1) * threadIdx.x / 32 * WARP_ROWS + lane() / LANES + iteration * AT_ONCE;
  }
  INLINE static u32 row_to_find() { return row(lane() % ITERATIONS); }
  INLINE static int first_column() { return lane() % LANES * (64 / LANES); }

  // The chunk's address in smem, `column` elements further on. It is one of two bases plus a constant, which
  // saves registers.
  template <int COLUMNS>
  INLINE static uint4 *in(SmemTile<ROWS, COLUMNS> &tile, int iteration, int slab, int column = 0) {
    return &tile.chunk(row(iteration % (8 / AT_ONCE)), (first_column() + column) / 8) +
           (slab * ROWS + iteration * AT_ONCE / 8 * 8) * 8;
  }
};

// Row `n` starts `n * unit` bytes after the first.
struct NumberedRows {
  const char *first;
  u32 unit;
};
constexpr u32 NO_ROW = ~0u;

// Issues the copies. NO_ROW, and the columns from `d` on, are zero-filled. `has_all` means that no lane has
// NO_ROW.
template <int ROWS, int COLUMNS, int LANES, class Place>
INLINE void gather_chunks(NumberedRows rows, u32 found, bool has_all, int d, Place place_of) {
  using Own = GatherLayout<ROWS, LANES>;
  const char *const first = opaque(rows.first + lane() % LANES * 16);
  const auto copy = [&](int iteration, u32 number, bool is_whole) {
    UNROLL
    for (int slab = 0; slab < COLUMNS / 64; ++slab) {
      const bool wanted = is_whole || (number != NO_ROW && 64 * slab < d - Own::first_column());
      cp_async(place_of(iteration, slab), first + u64(number) * rows.unit + slab * LANES * 16, wanted);
    }
  };
  u32 numbers[Own::ITERATIONS];  // shuffled up front, since a shuffle queues behind wgmma's smem reads
  UNROLL
  for (int iteration = 0; iteration < Own::ITERATIONS; ++iteration)
    numbers[iteration] = __shfl_sync(~0u, found, iteration, LANES);
  if (has_all && d >= COLUMNS) {
    UNROLL
    for (int iteration = 0; iteration < Own::ITERATIONS; ++iteration)
      copy(iteration, numbers[iteration], true);
  } else {
    UNROLL
    for (int iteration = 0; iteration < Own::ITERATIONS; ++iteration)
      copy(iteration, numbers[iteration], false);
  }
}

template <int ROWS, int COLUMNS>
INLINE void gather(SmemTile<ROWS, COLUMNS> &to, NumberedRows rows, u32 found, bool has_all, int d) {
  gather_chunks<ROWS, COLUMNS, 8>(rows, found, has_all, d, [&](int iteration, int slab) {
    return GatherLayout<ROWS, 8>::in(to, iteration, slab);
  });
}

// The staging buffer of an FP8 tile. Each thread converts the chunks that it copied, so no barrier is needed.
template <int ROWS, int MOST_COLUMNS>
struct Fp8Tile {
  using Own = GatherLayout<ROWS, 4>;
  uint4 chunks[Own::ITERATIONS * MOST_COLUMNS / 64][32 * LOADING_WARPS];

  template <int COLUMNS>
  INLINE void load(NumberedRows rows, u32 found, bool has_all, int d) {
    gather_chunks<ROWS, COLUMNS, 4>(rows, found, has_all, d, [&](int iteration, int slab) {
      return &chunks[slab * Own::ITERATIONS + iteration][threadIdx.x];
    });
  }

  template <int COLUMNS>
  INLINE void widen_into(SmemTile<ROWS, COLUMNS> &to) const {
    constexpr int COUNT = Own::ITERATIONS * COLUMNS / 64,
                  AHEAD = 4;  // loads in flight before the first store
    uint4 held[AHEAD];
    UNROLL
    for (int n = -AHEAD; n < COUNT; ++n) {
      uint4 &piece = held[(n + AHEAD) % AHEAD];
      if (n >= 0) {
        *Own::in(to, n % Own::ITERATIONS, n / Own::ITERATIONS) = widen_fp8({piece.x, piece.y});
        *Own::in(to, n % Own::ITERATIONS, n / Own::ITERATIONS, 8) = widen_fp8({piece.z, piece.w});
      }
      if (n + AHEAD < COUNT) piece = chunks[n + AHEAD][threadIdx.x];
    }
  }
};

// The same in registers, as two halves of its rows. A half's loads stay in flight until `widen_into`.
template <int ROWS, int COLUMNS>
struct Fp8Registers {
  using Own = GatherLayout<ROWS, 4>;
  static_assert(Own::ITERATIONS == 2);
  uint4 chunks[2][COLUMNS / 64];

  // Brings the next block into L2, while the registers still hold this one.
  INLINE static void prefetch(NumberedRows rows, u32 found, int d) {
    const int first = lane() % 4 / 2 * 128;  // two lanes have found each row
    const char *const row = rows.first + u64(found) * rows.unit + first;
    UNROLL
    for (int column = 0; column < COLUMNS; column += 2 * 128) {
      if (found != NO_ROW && first + column < d) prefetch_to_l2(row + column);
    }
  }

  INLINE void load(int half, NumberedRows rows, u32 found, int d) {
    const u32 number = __shfl_sync(~0u, found, half, 4);
    const char *const row = rows.first + u64(number) * rows.unit + Own::first_column();
    const int columns = number == NO_ROW ? 0 : d - Own::first_column();
    UNROLL
    for (int slab = 0; slab < COLUMNS / 64; ++slab)
      chunks[half][slab] = load_16_bytes_if(64 * slab < columns, row + 64 * slab);
  }

  INLINE void widen_into(int half, SmemTile<ROWS, COLUMNS> &to) const {
    UNROLL
    for (int slab = 0; slab < COLUMNS / 64; ++slab) {
      const uint4 &piece = chunks[half][slab];
      *Own::in(to, half, slab) = widen_fp8({piece.x, piece.y});
      *Own::in(to, half, slab, 8) = widen_fp8({piece.z, piece.w});
    }
  }
};
