// dq in a backward of one pass, from the consumers' dscores to the fp32 sums in global memory.

#pragma once

#include "dq_sums.cuh"
#include "products.cuh"

struct QueryGradientMemory {
  Tile<128, BLOCK> dscores[2];  // by key
  PieceValues pieces[2];
};

struct QueryGradientControl {
  RingBarriers<2> dscore_barriers;
  RingBarriers<1> piece_barriers[2];
  PieceValues *destinations[2];  // null after an item, for the consumer's `counts`
  u32 *counts[2];                // null when the consumer is done

  INLINE void init() {
    dscore_barriers.init(4 * WARPGROUPS);
    for (auto &barriers : piece_barriers) barriers.init(4, 1);
  }

  // For the first lane of a producer's warp: adds each piece of one consumer to its sums. That spares
  // the consumer the wait for its stores, which the fence needs.
  INLINE void add_pieces(const QueryGradientMemory &memory, int number) {
    for (Ring ring(piece_barriers[number]);;) {
      for (; ring.wait_full(), destinations[number]; ring.release()) {
        fence_async_proxy(), add_to_global(destinations[number], &memory.pieces[number], sizeof(PieceValues));
        wait_until_additions_have_read();
      }
      u32 *const count = counts[number];
      if (!count) return;
      ring.release(), wait_for_additions(), fence_async_proxy_in_global(), count_up(count);
    }
  }
};

// A consumer's side. A piece needs both consumers' dscores. Consumer 0 takes them a step late, so it
// can run ahead, and then one consumer's arithmetic runs under the other's products.
struct QueryGradient {
  QueryGradientMemory &memory;
  QueryGradientControl &control;
  const Piece piece;
  Ring<2> writing{control.dscore_barriers}, reading{control.dscore_barriers};
  Ring<1> handing{control.piece_barriers[piece.number]};
  int head, row = -1;  // of the dscores that are read next, if there are any
  float dq[32];

  INLINE bool lags() const { return piece.number == 0; }

  INLINE void share(const u32 (&dscores)[BLOCK / 4]) {
    Barrier &full = writing.wait_empty();
    auto &tile = memory.dscores[writing.stage()];
    const int key = 64 * piece.number + warp_row() + lane() % 16;
    UNROLL for (int i = 0; i < BLOCK / 16; ++i) store_matrices(&tile.chunk(key, 2 * i + lane() / 16), dscores + 4 * i);
    fence_async_proxy(), full.arrive_as_warp(), writing.advance();
  }

  // With nothing to read the product still runs, since ptxas would serialise one in a branch.
  INLINE void start(const Tile<64, HEAD_SIZE> (&k)[2]) {
    if (row >= 0) reading.wait_full();
    start_column_dots(dq, memory.dscores[reading.stage()], piece.first_row() / 64, k, piece.first_column() / 64);
  }

  // `sums` is this piece for the sequence's first head and row.
  INLINE void hand_over(const Problem &problem, PieceValues *sums) {
    if (row < 0) return;
    reading.release();
    Barrier &full = handing.wait_empty();
    control.destinations[piece.number] = sums + 2 * (u64(head * problem.statistic_rows + row) / BLOCK);
    UNROLL for (int i = 0; i < 32; i += 4) {
      memory.pieces[piece.number].of_threads[i / 4][threadIdx.x % 128] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    }
    full.arrive_as_warp(), handing.advance(), row = -1;
  }

  // Adds 1 to a count in global memory, once all the pieces so far are in their sums.
  INLINE void announce(u32 *count) {
    Barrier &full = handing.wait_empty();
    control.destinations[piece.number] = nullptr, control.counts[piece.number] = count;
    full.arrive_as_warp(), handing.advance();
  }
};
