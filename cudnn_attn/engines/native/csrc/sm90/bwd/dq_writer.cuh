// The fused backward's dQ: the GEMM on both consumers' dS, and its reduction into the accumulator.

#pragma once

#include "../gemm.cuh"
#include "dq_accum.cuh"

struct DqStorage {
  SmemTile<128, BLOCK> dscores[2];  // transposed, with keys for rows
  DqAccumTile dq_tiles[2];
};

struct DqBarriers {
  PipelineBarriers<2> ds_barriers;
  PipelineBarriers<1> dq_barriers[2];
  DqAccumTile *destinations[2];  // null at the end of a work tile, when `counts` is to be incremented
  u32 *counts[2];                // null when the consumer is done

  INLINE void init() {
    ds_barriers.init(4 * WARPGROUPS);
    for (auto &barriers : dq_barriers) barriers.init(4, 1);
  }

  // For one lane of a producer warp: issues the bulk reduction of each of one consumer's dQ tiles. The
  // consumer then need not wait for its smem stores, as the proxy fence would make it.
  INLINE void reduce_tiles(const DqStorage &smem, int number) {
    for (Pipeline pipeline(dq_barriers[number]);;) {
      for (; pipeline.wait_full(), destinations[number]; pipeline.release()) {
        fence_async_proxy();
        bulk_reduce_add(destinations[number], &smem.dq_tiles[number], sizeof(DqAccumTile));
        bulk_wait_read();
      }
      u32 *const count = counts[number];
      if (!count) return;
      pipeline.release();
      bulk_wait();
      fence_async_proxy_in_global();
      increment_release(count);
    }
  }
};

// A consumer's side. A dQ tile needs both consumers' dS. Consumer 0 computes its own one iteration late, so
// it can run ahead, and one consumer's softmax overlaps the other's GEMMs.
struct DqWriter {
  DqStorage &smem;
  DqBarriers &control;
  const DqTile dq_tile;
  Pipeline<2> writing{control.ds_barriers}, reading{control.ds_barriers};
  Pipeline<1> handing{control.dq_barriers[dq_tile.number]};
  int head, row = -1;  // of the next dS to be read, or -1 if there is none
  float dq[32];

  INLINE bool lags() const { return dq_tile.number == 0; }

  INLINE void share(const u32 (&dscores)[BLOCK / 4]) {
    Mbarrier &full = writing.wait_empty();
    auto &tile = smem.dscores[writing.stage()];
    const int key = 64 * dq_tile.number + warp_row() + lane() % 16;
    UNROLL
    for (int i = 0; i < BLOCK / 16; ++i) stmatrix(&tile.chunk(key, 2 * i + lane() / 16), dscores + 4 * i);
    fence_async_proxy();
    full.arrive_as_warp();
    writing.advance();
  }

  // The GEMM runs even with no dS to read, since ptxas serialises a wgmma in a branch.
  INLINE void start(const SmemTile<64, HEAD_DIM> (&k)[2]) {
    if (row >= 0) reading.wait_full();
    gemm_tn(dq, smem.dscores[reading.stage()], dq_tile.first_row() / 64, k, dq_tile.first_column() / 64);
  }

  // `sums` is this consumer's accumulator tile for the sequence's first head and row.
  INLINE void hand_over(const Problem &problem, DqAccumTile *sums) {
    if (row < 0) return;
    reading.release();
    Mbarrier &full = handing.wait_empty();
    control.destinations[dq_tile.number] = sums + 2 * (u64(head * problem.stats_rows + row) / BLOCK);
    UNROLL
    for (int i = 0; i < 32; i += 4) {
      smem.dq_tiles[dq_tile.number].of_threads[i / 4][threadIdx.x % 128] = {dq[i], dq[i + 1], dq[i + 2],
                                                                            dq[i + 3]};
    }
    full.arrive_as_warp();
    handing.advance();
    row = -1;
  }

  // Increments a counter in gmem once all dQ tiles so far have been reduced.
  INLINE void announce(u32 *count) {
    Mbarrier &full = handing.wait_empty();
    control.destinations[dq_tile.number] = nullptr;
    control.counts[dq_tile.number] = count;
    full.arrive_as_warp();
    handing.advance();
  }
};
