// The TMA loads of a kernel whose work tiles are tiles of Q.

#pragma once

#include "../schedule/q_tile.cuh"
#include "tma_tile.cuh"

template <int COLUMNS>
INLINE void load_q_tile(const QTile &tile, SmemTile<64, COLUMNS> &to, const Operand &from,
                        const WorkTile &work, Mbarrier &done) {
  const Sequence &sequence = work.sequence;
  tma_load_tile(to, from, work.entry, tile.head, sequence.q_start + tile.row,
                sequence.q_start + sequence.q_len, done);
}

template <int COLUMNS>
INLINE void load_kv_block(const KvBlock &block, SmemTile<BLOCK, COLUMNS> &to, const Operand &from,
                          const WorkTile &work, int head, Mbarrier &done, int first_column = 0) {
  const Sequence &sequence = work.sequence;
  tma_load_tile(to, from, sequence.kv_entry, head, sequence.kv_start + block.first,
                sequence.kv_start + block.past, done, first_column);
}
