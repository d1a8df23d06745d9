// The causal and window mask of a fragment whose rows are queries.

#pragma once

#include "../schedule/q_tile.cuh"
#include "hide.cuh"

// For one consumer's queries, from `rows.row` to `rows.last()`.
template <class Rows>
struct RowMask {
  const Rows &rows;
  int left, right;  // the first row's first key, and the one past its last
  int sink_tokens;

  INLINE RowMask(const Params &p, const WorkTile &work, const Rows &own)
      : rows(own),
        left(own.row + work.low),
        right(own.row + work.high + 1),
        sink_tokens(p.problem.sink_tokens) {}

  INLINE int span() const { return rows.last() - rows.row; }

  INLINE bool hides(KvBlock block) const {
    return block.first >= right + span() || (block.first + BLOCK <= left && block.first >= sink_tokens);
  }

  INLINE bool shows_all(KvBlock block) const {
    return (block.first >= left + span()) & (block.first + BLOCK <= min(block.past, right));
  }

  // The blocks from x up to y need no masking. Block 0 is never among them.
  INLINE int2 inner_blocks(const KvBlockRange &blocks) const {
    const int first = ceil_div(max(left + span() - blocks.begin, 0), BLOCK);
    const int past = u32(max(min(right, blocks.end) - blocks.begin, 0)) / BLOCK;
    return {max(blocks.sink_blocks + first, 1), blocks.sink_blocks + past};
  }

  INLINE int2 inner_blocks(const SparseKvBlocks &) const { return {}; }

  // Only a tree of drafts has tokens whose positions are not their slots.
  template <int N>
  INLINE void move_alibi(float (&)[N], KvBlock) const {}

  template <int N>
  INLINE void hide_right(float (&scores)[N], KvBlock block) const {
    if (block.first + 2 * N > min(block.past, right)) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        hide_from(scores, half, min(block.past, right + (rows.of_thread(half) - rows.row)) - block.first);
      }
    }
  }

  template <int N>
  INLINE void apply(float (&scores)[N], KvBlock block) const {
    hide_right(scores, block);
    if (block.first < left + span()) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        hide_between(scores, half, sink_tokens - block.first,
                     left + (rows.of_thread(half) - rows.row) - block.first);
      }
    }
  }
};
