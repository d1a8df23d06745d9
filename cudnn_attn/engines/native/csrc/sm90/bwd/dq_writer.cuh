// The fused backward's dQ: the GEMM on both consumers' dS, and its reduction into the accumulator.
//
// With IS_ORDERED it is deterministic: a group's KV tiles take turns at each tile of the accumulator, the
// earliest keys first. That is also the order of their tickets, so none waits for a tile that no CTA has.

#pragma once

#include "../gemm.cuh"
#include "dq_accum.cuh"
#include "progress.cuh"

struct DqStorage {
  SmemTile<128, BLOCK> dscores[2];  // transposed, with keys for rows
  DqAccumTile dq_tiles[2];
};

struct DqBarriers {
  PipelineBarriers<2> ds_barriers;
  PipelineBarriers<1> dq_barriers[2];
  DqAccumTile *destinations[2];  // null at the end of a work tile
  int groups[2];                 // then its index in `Progress::of_heads`, or -1 when the consumer is done
  u32 numbers[2];                // the turn at a destination, or the credit of a work tile

  INLINE void init() {
    ds_barriers.init(4 * WARPGROUPS);
    for (auto &barriers : dq_barriers) barriers.init(4, 1);
  }

  // For one lane of a producer warp: issues the bulk reduction of each of one consumer's dQ tiles. The
  // consumer then need not wait for its smem stores, as the proxy fence would make it.
  INLINE void reduce_tiles(const Params &p, const DqStorage &smem, int number) {
    for (Pipeline pipeline(dq_barriers[number]);;) {
      while (pipeline.wait_full(), destinations[number]) {
        DqAccumTile *const to = destinations[number];
        u32 *const turn = p.tensors.dq_turns + (to - reinterpret_cast<DqAccumTile *>(p.tensors.dq_accum));
        if (IS_ORDERED) {
          while (load_acquire(turn) != numbers[number]) continue;
          fence_async_proxy_in_global();
        }
        fence_async_proxy();
        bulk_reduce_add(to, &smem.dq_tiles[number], sizeof(DqAccumTile));
        bulk_wait_read();
        pipeline.release();
        if (IS_ORDERED) raise_once_reduced(turn, 1);
      }
      const int group = groups[number], credit = numbers[number];
      if (group < 0) return;
      pipeline.release();
      raise_once_reduced(&Progress::of(p).of_heads[group].done, credit);
    }
  }

  INLINE static void raise_once_reduced(u32 *count, u32 by) {
    bulk_wait();
    fence_async_proxy_in_global();
    add_release(count, by);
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
  INLINE void hand_over(const Problem &problem, const WorkTile &work, DqAccumTile *sums) {
    if (row < 0) return;
    reading.release();
    Mbarrier &full = handing.wait_empty();
    control.destinations[dq_tile.number] = sums + 2 * (u64(head * problem.stats_rows + row) / BLOCK);
    if (IS_ORDERED) control.numbers[dq_tile.number] = work.start / 128;
    UNROLL
    for (int i = 0; i < 32; i += 4) {
      smem.dq_tiles[dq_tile.number].of_threads[i / 4][threadIdx.x % 128] = {dq[i], dq[i + 1], dq[i + 2],
                                                                            dq[i + 3]};
    }
    full.arrive_as_warp();
    handing.advance();
    row = -1;
  }

  // Credits a GQA group in gmem once all dQ tiles so far have been reduced.
  INLINE void announce(int group, u32 credit) {
    Mbarrier &full = handing.wait_empty();
    control.destinations[dq_tile.number] = nullptr;
    control.groups[dq_tile.number] = group;
    control.numbers[dq_tile.number] = credit;
    full.arrive_as_warp();
    handing.advance();
  }
};
