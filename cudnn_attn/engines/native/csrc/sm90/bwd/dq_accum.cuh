// The fused backward's fp32 dQ accumulator. A Q block is two 64 x 64 tiles, one for each consumer, and each
// is stored in the order of the registers that hold it.

#pragma once

#include "../../common/row_stats.cuh"

static_assert(BLOCK * HEAD_DIM == 2 * 64 * 64 && BLOCK == STATS_ROWS);

struct DqAccumTile {
  float4 of_threads[8][128];
};

struct DqTile {
  int number;

  INLINE int first_row() const { return BLOCK > 64 ? 64 * number : 0; }
  INLINE int first_column() const { return BLOCK > 64 ? 0 : 64 * number; }

  // For the Q block that starts at `row`.
  INLINE DqAccumTile *in_global(const Params &p, const WorkTile &work, int head, int row) const {
    return reinterpret_cast<DqAccumTile *>(p.tensors.dq_accum +
                                           padded_row(p.problem, work, head, row) * HEAD_DIM) +
           number;
  }
};
