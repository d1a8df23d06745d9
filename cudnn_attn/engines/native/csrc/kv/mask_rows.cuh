// A `Mask` in a serving step, whose rows may each have their own query and head.

#pragma once

#include "../schedule/work_tile.cuh"
#include "split_kv.cuh"

// A query's line of the mask's tile map.
struct MaskLine {
  const TileMap::Word *words;  // from that of key 0 on

  MaskLine() = default;
  INLINE MaskLine(const Params &p, const WorkTile &work, int head, int query) {
    const TileMap &map = p.extras.mask_tiles;
    words = 1 + map.line<false>(map.planes.of(work.sequence.number, head), query);
  }

  INLINE uint2 word_of(u32 key) const { return __ldg(reinterpret_cast<const uint2 *>(words + key / 2048)); }

  // In bit 0, whether the key's tile is shown, and whether it is full.
  INLINE uint2 tile_of(u32 key) const {
    const uint2 word = word_of(key);
    return {word.x >> key / 64 % 32 & 1, word.y >> key / 64 % 32 & 1};
  }
};

// Skips the keys before the first tile and after the last that these queries see, if all heads agree. Returns
// the keys of the last run of tiles that are full for all of them, which need no masking.
INLINE int2 narrow_to_mask(const Params &p, WorkTile &work, int first_query, int past_query) {
  int2 full = {};
  if (!HAS_MASK || p.extras.mask_tiles.planes.heads > 1) return full;
  int first = work.past_key, past = 0;
  NO_UNROLL
  for (int key = 0; key < work.past_key; key += 2048) {
    u32 shown = 0, plain = ~0u;
    for (int query = first_query & ~63; query < min(past_query, work.sequence.q_len); query += 64) {
      const uint2 word = MaskLine(p, work, 0, query).word_of(key);
      shown |= word.x;
      plain &= word.y;
    }
    first = shown ? min(first, key + 64 * (__ffs(shown) - 1)) : first;
    past = shown ? key + 64 * (32 - __clz(shown)) : past;
    if (!plain) continue;
    const int end = key + 64 * (32 - __clz(plain)), begin = end - 64 * __clz(~(plain << __clz(plain)));
    full = {begin == full.y ? full.x : begin, end};
  }
  work.first_key = max(work.first_key, first);
  work.past_key = min(work.past_key, past);
  return full;
}

// As `MaskSource::of_row`. Only a partial tile reads the mask itself.
INLINE u32 mask_bits(const Params &p, const WorkTile &work, PackGqaRow row, int key) {
  const auto [is_shown, is_full] = MaskLine(p, work, row.head, row.query).tile_of(key);
  if (!is_shown || is_full) return is_shown * MaskSource::FIRST_ROW;
  const MaskSource &mask = p.extras.mask;
  return mask.of_row(mask.planes.of(work.sequence.number, row.head), row.query, key);
}
