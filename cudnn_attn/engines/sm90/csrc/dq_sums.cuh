// dq's fp32 sums in a backward of one pass. For BLOCK queries they are two pieces of 64 x 64, one for
// each consumer, and a piece is in the order of the registers that hold it.

#pragma once

#include "statistics.cuh"

static_assert(BLOCK * HEAD_SIZE == 2 * 64 * 64 && BLOCK == STATISTIC_ROWS);

struct WarpPiece {
  float4 values[8][32];
};

struct Piece {
  int number;

  INLINE int first_row() const { return BLOCK > 64 ? 64 * number : 0; }
  INLINE int first_column() const { return BLOCK > 64 ? 0 : 64 * number; }

  // This warp's part, for the block of queries that starts at `row`.
  INLINE WarpPiece *in_global(const Params &p, const Work &work, int head, int row) const {
    float *const block = p.tensors.dq_sums + padded_row(p.problem, work, head, row) * HEAD_SIZE;
    return reinterpret_cast<WarpPiece *>(block) + 4 * number + threadIdx.x / 32 % 4;
  }
};
