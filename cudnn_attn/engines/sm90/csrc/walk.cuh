// With a mask or a bias table, the producer walks along their maps, and skips the empty tiles.

#pragma once

#include "work.cuh"

// Up to BLOCK tokens of the side that streams past an item, from `first` and before `past`.
struct alignas(16) Step {
  int first, past;
  int head;             // of the queries, when they are that side
  bool masked, biased;  // whether the mask hides some score, and whether the table adds to some
};

// The blocks that an item of TILES tiles along AXIS meets: those of the ranges `0..front` and
// `begin..end` that show a score. They start at multiples of BLOCK. `line(i)` has tile i's first token and head.
template <Axis AXIS, int TILES, class Line>
struct Walk {
  const Params &p;
  const Work &work;
  int front, begin, end;
  Line line;

  static constexpr int IN_WORD = 32 * 64, IN_TILE = BLOCK < 64 ? 64 / BLOCK : 1;

  struct Word {
    u32 shown, unmasked, unbiased;
  };

  INLINE static u32 span(int word, int first, int past) {
    const int from = max(first / 64 - 32 * word, 0), to = max(ceil_div(past, 64) - 32 * word, 0);
    return first < past ? __funnelshift_lc(0, ~0u, from) & ~__funnelshift_lc(0, ~0u, to) : 0;
  }

  INLINE uint2 read(const TileMap &map, int2 at, int word) const {
    const int plane = map.planes.of(work.sequence.number, at.y);
    return __ldg(reinterpret_cast<const uint2 *>(map.line<AXIS == KEYS>(plane, at.x) + word));
  }

  INLINE Word word_at(int word) const {
    Word all = {0, ~0u, ~0u};
    NO_UNROLL for (int i = 0; i < TILES; ++i) {
      const int2 at = line(i);
      if (at.x >= (AXIS == QUERIES ? work.sequence.q_len : work.sequence.kv_len)) break;
      const uint2 mask = HAS_MASK ? read(p.extras.mask_tiles, at, word) : uint2{~0u, ~0u};
      const uint2 bias = HAS_TABLE ? read(p.extras.bias_tiles, at, word) : uint2{~0u, ~0u};
      all = {all.shown | (mask.x & bias.x), all.unmasked & mask.y, all.unbiased & bias.y};
    }
    all.shown &= span(word, 0, front) | span(word, begin, end);
    if (BLOCK <= 64) return all;
    return {(all.shown | all.shown >> 1) & 0x55555555, all.unmasked & all.unmasked >> 1, all.unbiased & all.unbiased >> 1};
  }

  INLINE int last_word() const { return ceil_div(max(end, 0), IN_WORD) - 1; }
  INLINE int first_word() const { return front ? 0 : begin / IN_WORD; }

  INLINE int count() const {
    int tiles = 0;
    NO_UNROLL for (int word = last_word(); word >= first_word(); --word) tiles += __popc(word_at(word).shown);
    return tiles * IN_TILE;
  }

  // From the last to the first.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    NO_UNROLL for (int word = last_word(); word >= first_word(); --word) {
      for (Word left = word_at(word); left.shown;) {
        const int bit = 31 - __clz(left.shown);
        left.shown ^= 1u << bit;
        NO_UNROLL for (int part = IN_TILE - 1; part >= 0; --part) {
          visit(Step{IN_WORD * word + 64 * bit + BLOCK * part, end, 0, !(left.unmasked >> bit & 1), !(left.unbiased >> bit & 1)});
        }
      }
    }
  }
};

template <Axis AXIS, int TILES, class Line>
INLINE Walk<AXIS, TILES, Line> walk_of(const Params &p, const Work &work, int front, int begin, int end, Line line) {
  return {p, work, front, begin, end, line};
}

// The steps whose tiles are in a ring's stages. A kernel that walks no map has none.
struct Steps {
  Step of_stages[WALKS ? STAGES : 1];

  // For the producer, before it announces the stage's tiles.
  INLINE void put(const Ring<STAGES> &ring, const Step &step) {
    if (WALKS) ring.wait_empty(), of_stages[ring.stage()] = step;
  }
};
