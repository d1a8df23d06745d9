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

  INLINE L2Swizzle(const Tiling &tiling, u32 ticket, u32 tiles, u32 units) {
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
  }
};

// The longest causal tiles are scheduled first.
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
  const auto [rank, unit, section] = L2Swizzle(p.tiling, ticket - earlier, tiles, units);
  work.unit = unit;
  work.past_ticket = ticket + (tiles - 1 - rank) * section + 1;
  work.rises = rank * section >= p.tiling.falling_tiles;
  work.start = (AXIS == QUERIES ? tiles - 1 - rank : rank) * p.tiling.tokens;
  if (!p.schedule.header) {
    sequence.number = sequence.kv_entry = u32(work.unit) / p.tiling.units;
    work.unit -= sequence.number * p.tiling.units;
  }
  work.locate(p);
  return work;
}
