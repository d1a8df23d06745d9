// dq's fp32 sums in a backward of one pass. For BLOCK queries they are two pieces of 64 x 64, one for
// each consumer, and a piece is in the order of the registers that hold it.

#pragma once

#include "statistics.cuh"

static_assert(BLOCK * HEAD_SIZE == 2 * 64 * 64 && BLOCK == STATISTIC_ROWS);

struct PieceValues {
  float4 of_threads[8][128];
};

struct Piece {
  int number;

  INLINE int first_row() const { return BLOCK > 64 ? 64 * number : 0; }
  INLINE int first_column() const { return BLOCK > 64 ? 0 : 64 * number; }

  // For the block of queries that starts at `row`.
  INLINE PieceValues *in_global(const Params &p, const Work &work, int head, int row) const {
    return reinterpret_cast<PieceValues *>(p.tensors.dq_sums + padded_row(p.problem, work, head, row) * HEAD_SIZE) + number;
  }
};
