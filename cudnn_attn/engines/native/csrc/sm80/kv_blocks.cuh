// The mainloop of a kernel whose work tiles are tiles of Q.

#pragma once

#include "../score/row_mask.cuh"
#include "mainloop.cuh"

struct KvStage {
  SmemTile<BLOCK, HEAD_DIM> k;
  SmemTile<BLOCK, HEAD_DIM_V> v;
};

// In descending order.
struct BandBlocks {
  KvBlockRange range;
  Block block = {};

  INLINE bool next() {
    block = range[--range.count];
    return range.count >= 0;
  }
};

struct KvLoader {
  RowLoader<THREADS> k, v;

  INLINE KvLoader(const Params &p, const WorkTile &work, const Operand &keys, const Operand &values)
      : k(rows_of(p, work, keys, p.problem.d)), v(rows_of(p, work, values, p.problem.d_v)) {}

  INLINE static GmemRows rows_of(const Params &p, const WorkTile &work, const Operand &x, int d) {
    return {x, work.sequence.kv_entry, work.sequence.kv_start,
            int(p.problem.over_group(QTile(p, work, 0).head)), d};
  }

  INLINE void load(KvStage &to, const Block &block, bool wanted) const {
    k.load_block(to.k, block.first, wanted ? block.past : block.first);
    v.load_block(to.v, block.first, wanted ? block.past : block.first);
  }
};

// Calls `compute(block, stage)` on each KV block.
template <class Prologue, class Compute>
INLINE void over_kv_blocks(const Params &p, const WorkTile &work, KvStage (&stages)[STAGES],
                           Prologue prologue, Compute compute) {
  const KvLoader loader(p, work, p.k, p.v);
  const auto load = [&](const Block &block, int stage, bool wanted) {
    loader.load(stages[stage], block, wanted);
  };
  const auto visit = [&](const Block &block, int stage, auto load_next) {
    load_next();
    compute(KvBlock{block}, stages[stage]);
  };
  if constexpr (IS_BLOCK_SPARSE)
    mainloop(SparseBlocks<QUERIES>(sparse_kv_blocks(p, work)), load, prologue, visit);
  else
    mainloop(BandBlocks{KvBlockRange(p, work)}, load, prologue, visit);
}

// The blocks that a warp's 16 rows see. It skips the others.
struct WarpBand {
  int left, past, sink_tokens;

  INLINE WarpBand(const WorkTile &work, const RowMask<QTile> &band)
      : left(uniform(band.left + warp_row())),
        past(uniform(band.rows.row + warp_row() < work.sequence.q_len ? band.right + warp_row() + 15 : 0)),
        sink_tokens(band.sink_tokens) {}

  INLINE bool hides(KvBlock block) const {
    return block.first >= past | (block.first + BLOCK <= left & block.first >= sink_tokens);
  }
};
