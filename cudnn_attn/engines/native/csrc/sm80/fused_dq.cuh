// The fused backward's dQ = dS K. Every warp hands its dS over in smem, and computes a part of a Q block's dQ
// over all of the work tile's keys. That runs one block behind, so the mainloop's barrier serves for it too.

#pragma once

#include "../schedule/block_sparse.cuh"
#include "dq_accum.cuh"
#include "gemm.cuh"

template <int KEY_TILES>
struct FusedDq {
  // A warp's part is STRIPS x 16 rows of COLUMNS columns.
  static constexpr int STRIPS = BLOCK > 16 ? 2 : 1,
                       COLUMNS = BLOCK * HEAD_DIM / (16 * STRIPS) / (THREADS / 32);
  // For each stage, 8 x 8 matrices with a key in each row.
  struct alignas(16) Storage {
    u32 dscores[2][8 * KEY_TILES][BLOCK / 8][32];
  };

  Storage &smem;
  const SmemTile<64, HEAD_DIM> *k;
  PaddedRows padded;
  int head, first = -1, stage;  // of the block that waits

  INLINE void hand_over(const u32 (&dscores)[BLOCK / 4], int key_tile, int own_stage) const {
    UNROLL
    for (int i = 0; i < BLOCK / 4; ++i)
      smem.dscores[own_stage][8 * key_tile + warp_row() / 8 + i % 2][i / 2][lane()] = dscores[i];
  }

  // Adds the dQ of the block before this one.
  INLINE void advance(const Params &p, const Block &block, int own_stage) {
    add(p);
    head = block.head;
    first = block.first;
    stage = own_stage;
  }

  INLINE void finish(const Params &p) const {
    __syncthreads();
    add(p);
  }

  INLINE void add(const Params &p) const {
    const u32 warp = threadIdx.x / 32, ACROSS = HEAD_DIM / COLUMNS;
    const u32 strip = warp / ACROSS * STRIPS, chunk = warp % ACROSS * (COLUMNS / 8);
    if (first < 0 || 8 * chunk >= used(HEAD_DIM)) return;
    float dq[STRIPS][COLUMNS / 2] = {};
    UNROLL
    for (int key = 0; key < 64 * KEY_TILES; key += 16) {
      u32 a[STRIPS][4], b[4];
      UNROLL
      for (int s = 0; s < STRIPS; ++s)
        ldmatrix<true>(a[s],
                       &smem.dscores[stage][key / 8 + lane() / 16][2 * (strip + s)][0] + lane() % 16 * 4);
      UNROLL
      for (int n = 0; n < COLUMNS / 8; n += 2) {
        ldmatrix<true>(b, matrix_row(k[key / 64], lane() % 16, lane() / 16, key % 64, chunk + n));
        UNROLL
        for (int s = 0; s < STRIPS; ++s) {
          mma(dq[s] + 4 * n, a[s], b[0], b[1]);
          mma(dq[s] + 4 * n + 4, a[s], b[2], b[3]);
        }
      }
    }
    float *const sums = padded.dq_sums(p, head, first + 16 * strip) + 128 * chunk;
    UNROLL
    for (int i = 0; i < STRIPS * COLUMNS / 2; ++i) {
      const int s = i / (COLUMNS / 2), n = i % (COLUMNS / 2);
      add_if(true, sums + 16 * HEAD_DIM * s + 32 * n, dq[s][n]);
    }
  }
};
