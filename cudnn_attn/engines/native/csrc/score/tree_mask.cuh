// A serving step's mask: the band, and with HAS_TREE a tree of drafts over the last keys.
//
// With HAS_DEPTHS, ALiBi and the window's left edge go by a draft's position, which follows its depth in the
// tree.

#pragma once

#include "../kv/pack_gqa.cuh"
#include "row_mask.cuh"

struct TreeMask : RowMask<PackGqaTile> {
  const Tree &tree;
  const WorkTile &work;
  const PackGqaScores &rule;

  INLINE TreeMask(const ServingParams &p, const WorkTile &work, const PackGqaTile &tile,
                  const PackGqaScores &rule)
      : RowMask(p.common, work, tile), tree(p.tree), work(work), rule(rule) {}

  INLINE int first_draft() const { return work.sequence.kv_len - int(tree.drafts); }

  // Unsigned, so that one comparison with the count checks both ends.
  INLINE u32 draft_of(int half) const {
    return rows.of_thread(half) - work.sequence.q_len + int(tree.drafts);
  }
  INLINE const bool *row_of(u32 draft) const {
    return tree.visible + work.sequence.number * tree.sequence_stride + draft * tree.row_stride;
  }
  INLINE int position_of(int key) const { return key - tree.lag(work.sequence, key, work.sequence.kv_len); }

  // No row's window starts after this key.
  INLINE int last_left() const {
    const int last = work.sequence.q_len - 1;
    return (rows.last() > last - int(tree.drafts) ? last : rows.last()) + work.low;
  }

  INLINE int2 inner_blocks(const KvBlockRange &blocks) const {
    int2 inner = RowMask::inner_blocks(blocks);
    const auto keep_within = [&](int first_key, int past_key) {
      inner.x = max(inner.x, blocks.sink_blocks + ceil_div(max(first_key - blocks.begin, 0), BLOCK));
      inner.y = min(inner.y, blocks.sink_blocks + max(past_key - blocks.begin, 0) / BLOCK);
    };
    if (HAS_MASK) keep_within(rule.unmasked.x, rule.unmasked.y);
    if (HAS_TREE) keep_within(HAS_DEPTHS ? last_left() : 0, first_draft());
    return inner;
  }

  template <int N>
  INLINE void apply(float (&scores)[N], KvBlock block) const {
    if (!HAS_TREE) return RowMask::apply(scores, block);
    hide_right(scores, block);
    if (HAS_DEPTHS && block.first < last_left()) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        hide_between(scores, half, sink_tokens - block.first,
                     min(rule.positions[half] + work.low, first_draft()) - block.first);
      }
    }
    if (block.first + 2 * N > first_draft()) hide_drafts(scores, block);
  }

  // ALiBi's term was added by the keys' slots.
  template <int N>
  INLINE void move_alibi(float (&scores)[N], KvBlock block) const {
    if (!HAS_DEPTHS || !HAS_ALIBI || block.first + 2 * N <= first_draft()) return;
    UNROLL
    for (int i = 0; i < N; ++i) {
      const int key = block.first + thread_column() + column_of(i),
                diagonal = rule.positions[half_of(i)] + rule.origin;
      scores[i] += rule.slopes[half_of(i)] * (abs(key - diagonal) - abs(position_of(key) - diagonal));
    }
  }

  template <int N>
  INLINE void hide_drafts(float (&scores)[N], KvBlock block) const {
    // a bit for each of the thread's columns. This runs once for a tile, so it is not unrolled
    u32 hidden[2] = {};
    NO_UNROLL
    for (int eight = max(first_draft() - block.first, 0) / 8; eight < N / 4; ++eight) {
      bool shown[4];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int key = block.first + thread_column() + 8 * eight + column_of(i);
        const u32 drafts = tree.drafts, row = draft_of(half_of(i)), column = key - first_draft();
        const bool in_window =
            !HAS_DEPTHS || key < sink_tokens || position_of(key) >= rule.positions[half_of(i)] + work.low;
        shown[i] =
            (row >= drafts || column >= drafts || row_of(row)[column * tree.column_stride]) & in_window;
      }
      UNROLL
      for (int i = 0; i < 4; ++i) hidden[half_of(i)] |= u32(!shown[i]) << 2 * eight + i % 2;
    }
    UNROLL
    for (int i = 0; i < N; ++i)
      scores[i] = hidden[half_of(i)] >> i / 4 * 2 + i % 2 & 1 ? -INFINITE : scores[i];
  }
};
