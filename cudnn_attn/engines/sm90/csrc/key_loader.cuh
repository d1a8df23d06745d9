// The shared memory of the backwards for dk and dv, and the producer that fills it.

#pragma once

#include "column_statistics.cuh"
#include "key_item.cuh"
#include "tile.cuh"

// The producer's loads into a `KeyItemMemory`.
template <class Memory>
struct KeyLoader {
  const Params &p;
  Memory &memory;
  Ring<ITEM_STAGES> keys{memory.key_barriers};
  Ring<STAGES> rows{memory.row_barriers};
  Ring<2> columns{memory.statistics.barriers};

  INLINE void load_keys(const Work &work) {
    const Sequence &sequence = work.sequence;
    const int head = KeyUnit(p, work).head;
    Barrier &full = keys.expect(Memory::TILES * (memory.k[0][0].LOADED_BYTES + memory.v[0][0].LOADED_BYTES));
    UNROLL for (int i = 0; i < Memory::TILES; ++i) {
      const int first = sequence.kv_start + work.start + 64 * i, past = sequence.kv_start + sequence.kv_len;
      memory.k[keys.stage()][i].load(p.k, sequence.kv_entry, head, first, past, full);
      memory.v[keys.stage()][i].load(p.v, sequence.kv_entry, head, first, past, full);
    }
    keys.advance();
  }

  // A block of dout, and the same block of `other` in the place of q.
  INLINE void load_rows(const Work &work, const Operand &other, int head, int row) {
    Barrier &full = rows.expect(memory.q[0].LOADED_BYTES + memory.dout[0].LOADED_BYTES);
    const int first = work.sequence.q_start + row, past = work.sequence.q_start + work.sequence.q_len;
    memory.q[rows.stage()].load(other, work.entry, head, first, past, full);
    memory.dout[rows.stage()].load(p.dout, work.entry, head, first, past, full), rows.advance();
  }

  // Calls `near_end()` once, when at most LEFT steps are left to load.
  template <int LEFT, class NearEnd>
  INLINE void load_steps(const Work &work, NearEnd near_end) {
    QuerySteps own(p, work);
    if (own.left <= LEFT) near_end();
    const auto load = [&](const Step &step) {
      memory.steps.put(rows, step), load_rows(work, p.q, step.head, step.first);
      memory.statistics.load(columns, p.tensors.statistics + padded_row(p.problem, work, step.head, step.first));
      if (own.advance(p), own.left == LEFT) near_end();
    };
    if constexpr (WALKS) {
      for_each_walk(p, work, [&](const auto &walk, int first_head, int heads) {
        walk.for_each([&](Step step) {
          NO_UNROLL for (step.head = first_head; step.head < first_head + heads; ++step.head) load(step);
        });
      });
    } else {
      NO_UNROLL while (own.left > 0) load(own);
    }
  }
};

struct Nothing {
  INLINE void init() {}
};

// The tiles that every such kernel has. KEY_TILES is how many times 64 keys an item has. A kernel's
// own barriers go into the padding before the tiles.
template <int KEY_TILES, class Own = Nothing, class Queue = WorkQueue<>>
struct KeyItemMemory {
  static constexpr int TILES = KEY_TILES;

  // Not last: compute-sanitizer takes an operand with a stride of 0 for as long as a usual one.
  ColumnStatistics statistics;
  RingBarriers<ITEM_STAGES> key_barriers;
  RingBarriers<STAGES> row_barriers;
  Queue queue;
  Steps steps;
  Own own;
  Tile<64, HEAD_SIZE> k[ITEM_STAGES][KEY_TILES];
  Tile<64, HEAD_SIZE_V> v[ITEM_STAGES][KEY_TILES];
  Tile<BLOCK, HEAD_SIZE> q[STAGES];
  Tile<BLOCK, HEAD_SIZE_V> dout[STAGES];

  INLINE void init(const Params &p) {
    prefetch(p.q.map), prefetch(p.k.map), prefetch(p.v.map), prefetch(p.dout.map);
    key_barriers.init(), row_barriers.init(), statistics.init(), queue.init(), own.init();
  }

  INLINE void produce(const Params &p) {
    KeyLoader<KeyItemMemory> loader{p, *this};
    const auto steps_of = [&](const Work &work) { return count_steps(p, work); };
    queue.template draw_each<KEYS>(p, steps_of, [&](const Work &work) {
      loader.load_keys(work), loader.template load_steps<0>(work, [] {});
    });
  }
};
