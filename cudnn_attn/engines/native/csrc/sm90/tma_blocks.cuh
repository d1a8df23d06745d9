// The TMA loads of a kernel whose work tiles are tiles of Q.

#pragma once

#include "../schedule/q_tile.cuh"
#include "tma_tile.cuh"
#include "work_queue.cuh"

// For the producer: calls `load` on each Q work tile that this CTA takes.
template <class Load>
INLINE void for_each_q_tile(const Params &p, WorkQueue<> &queue, Load load) {
  const auto find = [&](WorkTile &work, u32 ticket) {
    work = work_tile<QUERIES>(p, ticket);
    if constexpr (IS_BLOCK_SPARSE) work.sparse_blocks = sparse_kv_blocks(p, work).count();
  };
  queue.produce_each(p, count_work_tiles<QUERIES>(p), find, load);
}

template <int COLUMNS>
INLINE void load_q_tile(const QTile &tile, SmemTile<64, COLUMNS> &to, const Operand &from,
                        const WorkTile &work, Mbarrier &done) {
  const Sequence &sequence = work.sequence;
  tma_load_tile(to, from, work.entry, tile.head, sequence.q_start + tile.row,
                sequence.q_start + sequence.q_len, done);
}

// Where a work tile's keys and values are.
struct KvSource {
  int entry, start, head;

  INLINE KvSource(const Params &p, const WorkTile &work)
      : entry(work.sequence.kv_entry),
        start(work.sequence.kv_start),
        head(u32(QTile(p, work, 0).head) / p.problem.group) {}

  template <int COLUMNS>
  INLINE void load(const KvBlock &block, SmemTile<BLOCK, COLUMNS> &to, const Operand &from, Mbarrier &done,
                   int first_column = 0) const {
    tma_load_tile<CLUSTER>(to, from, entry, head, start + block.first, start + block.past, done,
                           first_column);
  }
};
