// With a mask or a bias table, the producer walks along their maps, and skips the empty tiles.

#pragma once

#include "work.cuh"

// Up to BLOCK tokens of the side that streams past an item, from `first` and before `past`.
struct alignas(16) Step {
  int first, past;
  int head;             // of the queries, when they are that side
  bool masked, biased;  // whether the mask hides some score, and whether the table adds to some
};

// The lines of one map for an item's tiles, which follow one another.
template <bool PRESENT>
struct Lines {
  const TileMap::Word *first;

  INLINE uint2 at(int offset) const { return PRESENT ? __ldg(reinterpret_cast<const uint2 *>(first + offset)) : uint2{~0u, ~0u}; }
};

// The blocks that an item along AXIS meets: those of the ranges `0..front` and `begin..end` that show a
// score. They start at multiples of BLOCK. One thread walks, so it must look at few words.
template <Axis AXIS>
struct Walk {
  Lines<HAS_MASK> mask;
  Lines<HAS_TABLE> bias;
  int front, begin, end, tiles, words_in_line;
  u32 runs = 0;

  static constexpr int IN_WORD = 32 * 64, IN_TILE = BLOCK < 64 ? 64 / BLOCK : 1;

  struct Word {
    u32 shown, unmasked, unbiased;
  };

  INLINE Walk(const Params &p, const Work &work, int head, int front, int begin, int end) : front(front), begin(begin), end(end) {
    const auto line_of = [&](const TileMap &map) { return map.line<AXIS == KEYS>(map.planes.of(work.sequence.number, head), work.start); };
    if (HAS_MASK) mask.first = line_of(p.extras.mask_tiles);
    if (HAS_TABLE) bias.first = line_of(p.extras.bias_tiles);
    words_in_line = (HAS_MASK ? p.extras.mask_tiles : p.extras.bias_tiles).words_in_line<AXIS == KEYS>();
    tiles = ceil_div(min(p.tiling.tokens, (AXIS == QUERIES ? work.sequence.q_len : work.sequence.kv_len) - work.start), 64);
    runs = joined(0).shown;
  }

  INLINE Word joined(int offset) const {
    Word all = {0, ~0u, ~0u};
    UNROLL for (int i = 0; i < WARPGROUPS; ++i) {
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

  // From the last to the first. With blocks of two tiles, only the first one's bit counts.
  template <class Visit>
  INLINE void for_each_word(Visit visit) const {
    NO_UNROLL for (int word = ceil_div(end, IN_WORD) - 1; word >= (front ? 0 : begin / IN_WORD); --word) {
      if (!(runs & TileMap::run_of(word, words_in_line))) continue;
      Word x = joined(1 + word);
      x.shown &= span(word, 0, front) | span(word, begin, end);
      if (BLOCK > 64) x = {(x.shown | x.shown >> 1) & 0x55555555, x.unmasked & x.unmasked >> 1, x.unbiased & x.unbiased >> 1};
      visit(word, x);
    }
  }

  // Whether the item's first and last tiles see up to different places, as along a window.
  INLINE bool is_staggered() const {
    int word = words_in_line - 2;
    NO_UNROLL while (word >= 0 && !((runs & TileMap::run_of(word, words_in_line)) && joined(1 + word).shown)) --word;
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
        NO_UNROLL for (int part = IN_TILE - 1; part >= 0; --part) {
          visit(Step{IN_WORD * word + 64 * bit + BLOCK * part, end, 0, !(left.unmasked >> bit & 1), !(left.unbiased >> bit & 1)});
        }
      }
    });
  }
};

// The steps whose tiles are in a ring's stages. A kernel that walks no map has none.
struct Steps {
  Step of_stages[WALKS ? STAGES : 1];

  // For the producer, before it announces the stage's tiles.
  INLINE void put(const Ring<STAGES> &ring, const Step &step) {
    if (WALKS) ring.wait_empty(), of_stages[ring.stage()] = step;
  }
};
