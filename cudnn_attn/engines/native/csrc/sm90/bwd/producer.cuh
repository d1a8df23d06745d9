// The smem and the producer of the dK/dV kernels.

#pragma once

#include "../../schedule/kv_tile.cuh"
#include "../tma_tile.cuh"
#include "../work_queue.cuh"
#include "smem_stats.cuh"

// The producer's loads into a `BwdStorage`.
template <class SharedStorage>
struct BwdProducer {
  const Params &p;
  SharedStorage &smem;
  Pipeline<TILE_STAGES> keys{smem.key_barriers};
  Pipeline<STAGES> rows{smem.row_barriers};
  Pipeline<2> columns{smem.stats.barriers};

  INLINE void load_keys(const KvWorkTile &work) {
    const Sequence &sequence = work.sequence;
    const int head = work.key_head();
    Mbarrier &full =
        keys.expect(SharedStorage::TILES * (smem.k[0][0].LOADED_BYTES + smem.v[0][0].LOADED_BYTES));
    UNROLL
    for (int i = 0; i < SharedStorage::TILES; ++i) {
      const int first = sequence.kv_start + work.start + 64 * i, past = sequence.kv_start + sequence.kv_len;
      tma_load_tile(smem.k[keys.stage()][i], p.k, sequence.kv_entry, head, first, past, full);
      tma_load_tile(smem.v[keys.stage()][i], p.v, sequence.kv_entry, head, first, past, full);
    }
    keys.advance();
  }

  // Loads a block of dO, and the same block of `other` into Q's stage.
  INLINE void load_rows(const WorkTile &work, const Operand &other, const Block &block) {
    Mbarrier &full =
        expect_block(rows, smem.q[0].LOADED_BYTES + smem.dout[0].LOADED_BYTES, smem.steps, block);
    const int head = block.head, first = work.sequence.q_start + block.first,
              past = work.sequence.q_start + work.sequence.q_len;
    tma_load_tile(smem.q[rows.stage()], other, work.entry, head, first, past, full);
    tma_load_tile(smem.dout[rows.stage()], p.dout, work.entry, head, first, past, full);
    rows.advance();
  }

  // Calls `near_end()` once, when at most LEFT blocks are left to load.
  template <int LEFT, class NearEnd>
  INLINE void load_q_blocks(const KvWorkTile &work, NearEnd near_end) {
    QBlockIterator own(p, work);
    if (own.left <= LEFT) near_end();
    const auto load = [&](const Block &step) {
      load_rows(work, p.q, step);
      smem.stats.load(columns, p.tensors.stats + padded_row(p.problem, work, step.head, step.first));
      own.advance(p);
      if (own.left == LEFT) near_end();
    };
    if constexpr (IS_BLOCK_SPARSE) {
      for_each_head_run(p, work, [&](const auto &blocks_of_head, int first_head, int heads) {
        blocks_of_head.for_each([&](Block step) {
          NO_UNROLL
          for (step.head = first_head; step.head < first_head + heads; ++step.head) load(step);
        });
      });
    } else {
      NO_UNROLL
      while (own.left > 0) load(own);
    }
  }
};

struct NoBarriers {
  INLINE void init() {}
};

// The smem that all dK/dV kernels have. A work tile has KEY_TILES times 64 keys. A kernel's `Own` barriers
// fit in the padding before the tiles.
template <int KEY_TILES, class Own = NoBarriers, class Queue = WorkQueue<KvWorkTile>>
struct BwdStorage {
  static constexpr int TILES = KEY_TILES;

  // Not last, since compute-sanitizer overestimates the extent of a wgmma operand with a stride of 0.
  SmemStats stats;
  PipelineBarriers<TILE_STAGES> key_barriers;
  PipelineBarriers<STAGES> row_barriers;
  Queue queue;
  StageBlocks steps;
  Own own;
  SmemTile<64, HEAD_DIM> k[TILE_STAGES][KEY_TILES];
  SmemTile<64, HEAD_DIM_V> v[TILE_STAGES][KEY_TILES];
  SmemTile<BLOCK, HEAD_DIM> q[STAGES];
  SmemTile<BLOCK, HEAD_DIM_V> dout[STAGES];

  INLINE void init(const Params &p) {
    prefetch(p.q.map);
    prefetch(p.k.map);
    prefetch(p.v.map);
    prefetch(p.dout.map);
    key_barriers.init();
    row_barriers.init();
    stats.init();
    queue.init();
    own.init();
  }

  INLINE void produce(const Params &p) {
    BwdProducer<BwdStorage> loader{p, *this};
    const auto find = [&](KvWorkTile &work, u32 ticket) {
      work = kv_work_tile(p, ticket);
      if constexpr (IS_BLOCK_SPARSE) work.sparse_blocks = count_blocks(p, work);
    };
    queue.produce_each(p, count_kv_work_tiles(p), find, [&](const KvWorkTile &work) {
      loader.load_keys(work);
      loader.template load_q_blocks<0>(work, [] {});
    });
  }
};
