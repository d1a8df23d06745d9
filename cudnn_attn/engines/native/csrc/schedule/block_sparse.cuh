// Block sparsity: with a mask or a full bias, the producer reads their maps of 64 x 64 tiles, and skips the
// empty ones.

#pragma once

#include "work_tile.cuh"

// One mainloop iteration's tokens: up to BLOCK of them, from `first` and before `past`.
struct alignas(16) Block {
  int first, past;
  int head;             // the query head, when the tokens are queries
  bool masked, biased;  // whether the mask must be applied, and whether the bias must be added
};

// A work tile's first line in a tile map. Its other lines follow.
template <bool PRESENT>
struct MapLine {
  const TileMap::Word *first;

  INLINE uint2 at(int offset) const {
    return PRESENT ? __ldg(reinterpret_cast<const uint2 *>(first + offset)) : uint2{~0u, ~0u};
  }
};

// Iterates over the non-empty blocks of a work tile along AXIS, within the ranges `0..front` and
// `begin..end`. Blocks start at multiples of BLOCK. One thread runs it, so it must read few words.
template <Axis AXIS>
struct BlockSparseIterator {
  MapLine<HAS_MASK> mask;
  MapLine<HAS_TABLE> bias;
  int front, begin, end, tiles, words_in_line;
  u32 runs = 0;

  static constexpr int IN_WORD = 32 * 64, IN_TILE = BLOCK < 64 ? 64 / BLOCK : 1;

  struct Word {
    u32 shown, unmasked, unbiased;
  };

  INLINE BlockSparseIterator(const Params &p, const WorkTile &work, int head, int front, int begin, int end)
      : front(front), begin(begin), end(end) {
    const auto line_of = [&](const TileMap &map) {
      return map.line<AXIS == KEYS>(map.planes.of(work.sequence.number, head), work.start);
    };
    if (HAS_MASK) mask.first = line_of(p.extras.mask_tiles);
    if (HAS_TABLE) bias.first = line_of(p.extras.bias_tiles);
    words_in_line = (HAS_MASK ? p.extras.mask_tiles : p.extras.bias_tiles).words_in_line<AXIS == KEYS>();
    tiles = ceil_div(
        min(p.tiling.tokens, (AXIS == QUERIES ? work.sequence.q_len : work.sequence.kv_len) - work.start),
        64);
    runs = joined(0).shown;
  }

  INLINE Word joined(int offset) const {
    Word all = {0, ~0u, ~0u};
    UNROLL
    for (int i = 0; i < WARPGROUPS; ++i) {
      const int own = offset + min(i, tiles - 1) * words_in_line;
      const uint2 a = mask.at(own), b = bias.at(own);
      all = {all.shown | (a.x & b.x), all.unmasked & a.y, all.unbiased & b.y};
    }
    return all;
  }

  INLINE static u32 span(int word, int first, int past) {
    const int from = max(first / 64 - 32 * word, 0), to = max(ceil_div(past, 64) - 32 * word, 0);
    return first < past ? __funnelshift_lc(0, ~0u, from) & ~__funnelshift_lc(0, ~0u, to) : 0;
  }

  INLINE int first_word() const { return front ? 0 : begin / IN_WORD; }
  INLINE bool may_show(int word) const { return runs & TileMap::run_of(word, words_in_line); }

  // Where a block is two map tiles, the first one's bit stands for both.
  INLINE Word within_ranges(int word) const {
    Word x = joined(1 + word);
    x.shown &= span(word, 0, front) | span(word, begin, end);
    if (BLOCK > 64)
      x = {(x.shown | x.shown >> 1) & 0x55555555, x.unmasked & x.unmasked >> 1, x.unbiased & x.unbiased >> 1};
    return x;
  }

  INLINE Block block_at(int word, const Word &x, int bit, int part) const {
    return {IN_WORD * word + 64 * bit + BLOCK * part, end, 0, !(x.unmasked >> bit & 1),
            !(x.unbiased >> bit & 1)};
  }

  // In descending order.
  template <class Visit>
  INLINE void for_each_word(Visit visit) const {
    NO_UNROLL
    for (int word = ceil_div(end, IN_WORD) - 1; word >= first_word(); --word) {
      if (may_show(word)) visit(word, within_ranges(word));
    }
  }

  // Whether the work tile's first and last lines end at different blocks, as under a sliding window.
  INLINE bool is_staggered() const {
    int word = words_in_line - 2;
    NO_UNROLL
    while (word >= 0 && !((runs & TileMap::run_of(word, words_in_line)) && joined(1 + word).shown)) --word;
    const auto end_of = [&](int offset) { return __clz(mask.at(offset).x & bias.at(offset).x); };
    return word >= 0 && end_of(1 + word) != end_of(1 + word + (tiles - 1) * words_in_line);
  }

  INLINE int count() const {
    int shown = 0;
    for_each_word([&](int, Word x) { shown += __popc(x.shown); });
    return shown * IN_TILE;
  }

  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for_each_word([&](int word, Word left) {
      while (left.shown) {
        const int bit = 31 - __clz(left.shown);
        left.shown ^= 1u << bit;
        NO_UNROLL
        for (int part = IN_TILE - 1; part >= 0; --part) visit(block_at(word, left, bit, part));
      }
    });
  }
};

// Which block is in each pipeline stage. Only a block-sparse kernel uses it.
struct StageBlocks {
  Block of_stages[IS_BLOCK_SPARSE ? STAGES : 1];
};
