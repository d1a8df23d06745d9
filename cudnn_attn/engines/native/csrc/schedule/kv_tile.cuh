// A KV work tile, as the dK/dV kernels take it, and its range of Q blocks.

#pragma once

#include "block_sparse.cuh"

// With head_dim over 256, a work tile has half of the columns.
constexpr int SLICES = HEAD_DIM > 256 ? 2 : 1;

struct KvWorkTile : WorkTile {
  QSplit split;

  INLINE int key_head() const { return u32(unit) / SLICES; }
  INLINE int slice() const { return u32(unit) % SLICES; }

  // Over the whole GQA group and all queries.
  INLINE void unsplit(const Params &p, u32 ticket) {
    const int head = key_head() * p.problem.group;
    split = {ticket, 0, 1, 0, head, head + p.problem.group, 0, sequence.q_len};
  }
};

INLINE int count_kv_work_tiles(const Params &p) {
  return p.splits.counts ? p.splits.counts->tickets : count_work_tiles<KEYS>(p);
}

INLINE KvWorkTile kv_work_tile(const Params &p, u32 ticket) {
  KvWorkTile work;
  if (p.splits.counts) work.split = p.splits.of_tickets[ticket];
  static_cast<WorkTile &>(work) = work_tile<KEYS>(p, p.splits.counts ? work.split.ticket : ticket);
  if (!p.splits.counts) work.unsplit(p, ticket);
  return work;
}

// The split's queries from x up to y, which see some key of the work tile through the band.
INLINE int2 queries_of(const Params &p, const KvWorkTile &work) {
  const int queries = work.split.past_query, past_key = min(work.start + p.tiling.tokens, work.past_key);
  const int end = work.start < p.problem.sink_tokens ? queries : min(past_key - work.low, queries);
  return {max(work.start - work.high, work.split.first_query),
          max(work.start, work.first_key) < past_key ? max(end, 0) : 0};
}

// Iterates over the Q blocks that see a KV tile, in descending order, and over the split's heads. With
// IS_BLOCK_SPARSE, `read` gets each block from the producer.
//
// A fused backward may instead ascend, or take the heads in the outer loop. heuristics.py says when that has
// more L2 hits.
struct QBlockIterator : Block {
  int left, first_head, past_head;
  int stride = -BLOCK, from, to;  // `to` is a stride beyond the last block

  INLINE QBlockIterator(const Params &p, const KvWorkTile &work) {
    if (IS_BLOCK_SPARSE) {
      left = work.sparse_blocks;
      return;
    }
    const auto [begin, end] = queries_of(p, work);
    const int past_block = ceil_div(end, BLOCK);
    head = first_head = work.split.first_head;
    past_head = work.split.past_head;
    left = begin < end ? (past_block - begin / BLOCK) * (past_head - first_head) : 0;
    from = (past_block - 1) * BLOCK;
    to = (begin / BLOCK - 1) * BLOCK;
    if (IS_FUSED && work.rises) {
      stride = BLOCK;
      from = to + BLOCK;
      to = past_block * BLOCK;
    }
    first = from;
  }

  INLINE void read(const StageBlocks &steps, int stage) {
    if (IS_BLOCK_SPARSE) static_cast<Block &>(*this) = steps.of_stages[stage];
  }

  INLINE void advance(const Params &p) {
    --left;
    if (IS_BLOCK_SPARSE) return;
    if (IS_FUSED && p.tiling.heads == 1) {
      if ((first += stride) == to) {
        first = from;
        ++head;
      }
    } else if (++head == past_head) {
      head = first_head;
      first += stride;
    }
  }
};

// Calls `visit(iterator, first head, heads)` for each run of the split's heads that are interleaved. Adjacent
// work tiles share Q in L2 only if they reach the same blocks at about the same time. Where their ranges are
// staggered, that needs the heads in the outer loop.
template <class Visit>
INLINE void for_each_head_run(const Params &p, const KvWorkTile &work, Visit visit) {
  const auto [begin, end] = queries_of(p, work);
  const int first_head = work.split.first_head, all = work.split.past_head - first_head;
  BlockSparseIterator<KEYS> blocks_of_head(p, work, first_head, 0, begin, end);
  const int heads = all > 1 && p.extras.group_shares_tiles && !blocks_of_head.is_staggered() ? all : 1;
  NO_UNROLL
  for (int head = first_head; head < work.split.past_head; head += heads) {
    if (!p.extras.group_shares_tiles && head > first_head)
      blocks_of_head = BlockSparseIterator<KEYS>(p, work, head, 0, begin, end);
    visit(blocks_of_head, head, heads);
  }
}

INLINE int count_blocks(const Params &p, const KvWorkTile &work) {
  int count = 0;
  for_each_head_run(
      p, work, [&](const auto &blocks_of_head, int, int heads) { count += heads * blocks_of_head.count(); });
  return count;
}
