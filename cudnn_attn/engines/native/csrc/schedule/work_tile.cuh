// The tile scheduler: maps a ticket to a work tile.

#pragma once

#include "../common/params.cuh"

// A tile of one sequence's queries or keys, for one of `Tiling::units`.
struct WorkTile {
  Sequence sequence;
  int entry;  // the batch index in memory, which is 0 when packed
  int start;  // the tile's first token within the sequence, or -1 when no work is left
  int unit;
  int low, high, origin;    // the band, with the sequence's own offset
  int first_key, past_key;  // a key bias hides all keys outside this range
  int sparse_blocks;        // how many blocks are not empty, with IS_BLOCK_SPARSE
  u32 past_ticket;          // one past the last work tile of this sequence and unit
  bool rises;               // see `Tiling::falling_tiles`

  INLINE bool is_left() const { return start >= 0; }

  // Fills in what follows from the sequence.
  INLINE void locate(const Params &p) {
    const Problem &problem = p.problem;
    entry = problem.packed ? 0 : sequence.number;
    const int offset = problem.per_sequence_offset ? sequence.kv_len - sequence.q_len : 0;
    low = problem.low + offset;
    high = problem.high + offset;
    origin = problem.origin + offset;
    const int2 shown =
        p.tensors.shown_keys ? p.tensors.shown_keys[sequence.number] : int2{0, sequence.kv_len};
    first_key = shown.x;
    past_key = min(shown.y, sequence.kv_len);
  }
};

// `Fp8Scales::of_blocks` has a slot for each key, and a KV block uses that of its first. This is a sequence's
// first slot.
INLINE i64 block_slot(const Params &p, const WorkTile &work, int key_head) {
  const i64 plane = i64(work.entry) * p.problem.over_group(p.problem.heads) + key_head;
  return plane * p.problem.keys + work.sequence.kv_start;
}

template <Axis AXIS>
INLINE int count_work_tiles(const Params &p) {
  const u32 *const sampled = p.extras.mask_tiles.sampled;
  if (p.gate.most && (*sampled < p.gate.least || *sampled >= p.gate.most)) return 0;
  const int length = AXIS == QUERIES ? p.problem.rows : p.problem.keys;
  const int tiles =
      p.schedule.header ? p.schedule.header->tiles : p.problem.sequences * ceil_div(length, p.tiling.tokens);
  return tiles * p.tiling.units;
}

// Work tiles that read the same operands should run together, for L2, and long ones should run first, for a
// short tail. So heads are grouped into sections, and each section's tiles are scheduled by rank, the longest
// first. The last section is the largest.
struct L2Swizzle {
  u32 rank, unit, size;  // `size` is the section's, in units

  INLINE L2Swizzle(const Tiling &tiling, u32 ticket, u32 tiles, u32 units, u32 early_ranks = 0) {
    if (ticket < early_ranks * units) {
      size = units;
      rank = ticket / units;
      unit = ticket % units;
      return;
    }
    ticket -= early_ranks * units;
    tiles -= early_ranks;
    size = min(ceil_div(tiling.last_section_tiles, tiles), units);
    u32 first = units - size;
    if (ticket < first * tiles) {
      const u32 usual = ceil_div(tiling.section_tiles, tiles), section = ticket / (usual * tiles) * usual;
      size = min(usual, first - section);
      first = section;
    }
    ticket -= first * tiles;
    rank = ticket / size;
    unit = first + ticket - rank * size;
    rank += early_ranks;
  }
};

// The same tile's first query, in the order of a mask's sorted strips. Any queries after them stay first.
INLINE int sorted_start(const Params &p, const WorkTile &work) {
  const TileMap &map = p.extras.mask_tiles;
  const int strips = map.planes.rows / 128, rank = strips - 1 - work.start / 128;
  const int plane = map.planes.of(work.sequence.number, work.unit * p.tiling.heads);
  return rank < 0 ? work.start : 128 * __ldg(map.longest_first + plane * strips + rank) + work.start % 128;
}

// The longest causal tiles are scheduled first. Under a mask, a few Q tiles may be far longer than the rest,
// so the first ranks of all heads come before any section.
template <Axis AXIS>
INLINE WorkTile work_tile(const Params &p, u32 ticket) {
  const Problem &problem = p.problem;
  WorkTile work;
  Sequence &sequence = work.sequence;
  u32 units = p.tiling.units, earlier = 0;
  if (p.schedule.header) {
    sequence = p.schedule.of_tiles[ticket / units];
    earlier = sequence.first_tile * units;
  } else {
    sequence = {0, 0, 0, problem.rows, 0, problem.keys};
    units *= problem.sequences;
  }
  const u32 tiles = tiles_of<AXIS>(sequence, p.tiling.tokens);
  const TileMap &map = p.extras.mask_tiles;
  const bool is_sorted = HAS_MASK && AXIS == QUERIES && map.longest_first && !p.schedule.header &&
                         map.planes.rows == problem.rows;
  const auto [rank, unit, section] =
      L2Swizzle(p.tiling, ticket - earlier, tiles, units, is_sorted ? tiles / 32 : 0);
  work.unit = unit;
  work.past_ticket = ticket + (tiles - 1 - rank) * section + 1;
  work.rises = rank * section >= p.tiling.falling_tiles;
  work.start = (AXIS == QUERIES ? tiles - 1 - rank : rank) * p.tiling.tokens;
  if (!p.schedule.header) {
    sequence.number = sequence.kv_entry = u32(work.unit) / p.tiling.units;
    work.unit -= sequence.number * p.tiling.units;
  }
  if (is_sorted) work.start = sorted_start(p, work);
  work.locate(p);
  return work;
}
