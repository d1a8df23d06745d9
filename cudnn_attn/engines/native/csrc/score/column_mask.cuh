// The causal and window mask of a transposed fragment, whose rows are keys.

#pragma once

#include "../schedule/work_tile.cuh"
#include "hide.cuh"

// For 64 keys.
struct ColumnMask {
  int key, top, bottom;  // the first key, its first query, and the one past its last
  int keys, sink_tokens;

  INLINE ColumnMask(const Params &p, const WorkTile &work, int first)
      : key(first),
        top(first - work.high),
        bottom(first - work.low + 1),
        keys(work.past_key),
        sink_tokens(p.problem.sink_tokens) {}

  // Whether the queries from `row` on see none of `count` keys, which start `down` after the first.
  INLINE bool hides(int row, int down = 0, int count = 64) const {
    return key + down >= keys || row + BLOCK <= top + down ||
           (row >= bottom + (down + count - 1) && key + down >= sink_tokens);
  }

  INLINE void apply(float (&scores)[BLOCK / 2], int row) const {
    if (row < top + 63 || key + 64 > keys) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int own = thread_row() + 8 * half;
        hide_before(scores, half, key + own < keys ? top + own - row : BLOCK);
      }
    }
    if (row + BLOCK > bottom) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int own = thread_row() + 8 * half;
        hide_from(scores, half, key + own < sink_tokens ? BLOCK : bottom + own - row);
      }
    }
  }
};
