// Numbers the items of work, and hands them to a persistent kernel's blocks.

#pragma once

#include "params.cuh"
#include "ring.cuh"

// A tile of one sequence's queries or keys, for one unit.
struct Work {
  Sequence sequence;
  int entry;  // of the batch
  int start;  // the tile's first token within the sequence, or -1 when no work is left
  int unit;
  int low, high, origin;    // with the sequence's own offset
  int first_key, past_key;  // a bias hides all the others
  int steps;                // that the producer's walk will take, if it has one
  u32 past_ticket;          // of the last item of this sequence and unit
  bool rises;               // see `Tiling::falling_items`

  INLINE bool is_left() const { return start >= 0; }

  // Fills in what follows from the sequence.
  INLINE void locate(const Params &p) {
    const Problem &problem = p.problem;
    entry = problem.packed ? 0 : sequence.number;
    const int offset = problem.per_sequence_offset ? sequence.kv_len - sequence.q_len : 0;
    low = problem.low + offset, high = problem.high + offset, origin = problem.origin + offset;
    const int2 shown = p.tensors.shown_keys ? p.tensors.shown_keys[sequence.number] : int2{0, sequence.kv_len};
    first_key = shown.x, past_key = min(shown.y, sequence.kv_len);
  }
};

template <Axis AXIS>
INLINE int count_items(const Params &p) {
  const u32 *const sampled = p.extras.mask_tiles.sampled;
  if (p.gate.most && (*sampled < p.gate.least || *sampled >= p.gate.most)) return 0;
  const int length = AXIS == QUERIES ? p.problem.rows : p.problem.keys;
  const int tiles = p.schedule.header ? p.schedule.header->tiles : p.problem.sequences * ceil_div(length, p.tiling.tokens);
  return tiles * p.tiling.units;
}

// Items that read the same operands should run together, for the L2 cache, and long items should
// run first, so that all blocks end together. So units go in sections, and within a section the
// tiles go by rank. The last section is the largest.
struct InSections {
  u32 rank, unit, size;  // the last is the section's, in units

  INLINE InSections(const Tiling &tiling, u32 ticket, u32 tiles, u32 units) {
    size = min(ceil_div(tiling.last_section_items, tiles), units);
    u32 first = units - size;
    if (ticket < first * tiles) {
      const u32 usual = ceil_div(tiling.section_items, tiles), section = ticket / (usual * tiles) * usual;
      size = min(usual, first - section), first = section;
    }
    ticket -= first * tiles;
    rank = ticket / size, unit = first + ticket - rank * size;
  }
};

// The tiles that a causal mask leaves the most of rank first.
template <Axis AXIS>
INLINE Work item(const Params &p, u32 ticket) {
  const Problem &problem = p.problem;
  Work work;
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
  const auto [rank, unit, section] = InSections(p.tiling, ticket - earlier, tiles, units);
  work.unit = unit, work.past_ticket = ticket + (tiles - 1 - rank) * section + 1;
  work.rises = rank * section >= p.tiling.falling_items;
  work.start = (AXIS == QUERIES ? tiles - 1 - rank : rank) * p.tiling.tokens;
  if (!p.schedule.header) {
    sequence.number = sequence.kv_entry = u32(work.unit) / p.tiling.units;
    work.unit -= sequence.number * p.tiling.units;
  }
  work.locate(p);
  return work;
}

// A block's items. Each stays in shared memory until it is done, which saves the consumers registers.
template <class Item = Work, int COUNT = 4>
struct WorkQueue {
  Item items[COUNT];
  RingBarriers<COUNT> barriers;

  INLINE void init() { barriers.init(); }

  // For the producer: calls `load` on each item that this block draws, and then ends the queue.
  template <Axis AXIS, class CountSteps, class Load>
  INLINE void draw_each(const Params &p, CountSteps count_steps, Load load) {
    const u32 count = count_items<AXIS>(p);
    Ring ring(barriers);
    // One ticket is drawn after each item, so the last draw wraps the counter around to 0.
    for (u32 ticket = blockIdx.x; ticket < count; ticket = gridDim.x + atomicInc(p.counter, count - 1)) {
      Barrier &full = ring.wait_empty();
      Work &work = items[ring.stage()] = item<AXIS>(p, ticket);
      if constexpr (WALKS) work.steps = count_steps(work);
      full.arrive(), ring.advance();
      load(work);
    }
    Barrier &full = ring.wait_empty();
    items[ring.stage()].start = -1;
    full.arrive();
  }

  // For a consumer.
  template <class Consume>
  INLINE void consume_each(Consume consume) {
    for (Ring ring(barriers); ring.wait_full(), items[ring.stage()].is_left(); ring.release()) {
      consume(items[ring.stage()]), __syncwarp();
    }
  }
};
