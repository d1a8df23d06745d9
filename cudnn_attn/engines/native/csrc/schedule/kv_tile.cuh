// A KV work tile, as the dK/dV kernels take it, and its range of Q blocks.

#pragma once

#include "block_sparse.cuh"

// With head_dim over 256, a work tile has half of the columns.
constexpr int SLICES = HEAD_DIM > 256 ? 2 : 1;

struct KvUnit {
  int head, split, slice;

  INLINE KvUnit(const Params &p, const WorkTile &work) {
    const u32 whole = u32(work.unit) / SLICES;
    head = whole / p.tiling.splits;
    split = whole - head * p.tiling.splits;
    slice = u32(work.unit) % SLICES;
  }
};

// The queries from x up to y, which see some key of the work tile through the band.
INLINE int2 queries_of(const Params &p, const WorkTile &work) {
  const int queries = work.sequence.q_len, past_key = min(work.start + p.tiling.tokens, work.past_key);
  const int end = work.start < p.problem.sink_tokens ? queries : min(past_key - work.low, queries);
  return {max(work.start - work.high, 0), max(work.start, work.first_key) < past_key ? max(end, 0) : 0};
}

// Iterates over the Q blocks that see a KV tile, in descending order, and over the heads of the GQA group.
// With splits it takes its own share. With IS_BLOCK_SPARSE, `read` gets each block from the producer.
//
// An unsplit fused backward may instead ascend, or take the heads in the outer loop. heuristics.py says when
// that has more L2 hits.
struct QBlockIterator : Block {
  int left, first_head;
  int stride = -BLOCK, from, to;  // `to` is a stride beyond the last block

  INLINE QBlockIterator(const Params &p, const WorkTile &work) {
    if (IS_BLOCK_SPARSE) {
      left = work.sparse_blocks;
      return;
    }
    const KvUnit unit(p, work);
    const auto [begin, end] = queries_of(p, work);
    const int past_block = ceil_div(end, BLOCK);
    left = begin < end ? (past_block - begin / BLOCK) * p.problem.group : 0;
    from = (past_block - 1) * BLOCK;
    to = (begin / BLOCK - 1) * BLOCK;
    if (IS_FUSED && work.rises) {
      stride = BLOCK;
      from = to + BLOCK;
      to = past_block * BLOCK;
    }
    first = from;
    head = first_head = unit.head * p.problem.group;
    if (p.tiling.splits > 1) {
      const u32 share = ceil_div(left, p.tiling.splits), skipped = share * unit.split;
      left = min(left - int(skipped), int(share));
      first -= skipped / p.problem.group * BLOCK;
      head += skipped % p.problem.group;
    }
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
    } else if (++head == first_head + p.problem.group) {
      head = first_head;
      first += stride;
    }
  }
};

// With IS_BLOCK_SPARSE, each split takes a range of those.
INLINE int2 queries_of_split(const Params &p, const WorkTile &work, const KvUnit &unit) {
  auto [begin, end] = queries_of(p, work);
  if (p.tiling.splits > 1 && begin < end) {
    const int share = 128 * ceil_div(ceil_div(end, 128) - begin / 128, p.tiling.splits);
    begin = begin / 128 * 128 + share * unit.split;
    end = min(begin + share, end);
  }
  return {begin, end};
}

// Calls `visit(iterator, first head, heads)` for each run of the group's heads that are interleaved. Adjacent
// work tiles share Q in L2 only if they reach the same blocks at about the same time. Where their ranges are
// staggered, that needs the heads in the outer loop.
template <class Visit>
INLINE void for_each_head_run(const Params &p, const WorkTile &work, Visit visit) {
  const KvUnit unit(p, work);
  const auto [begin, end] = queries_of_split(p, work, unit);
  const int group = p.problem.group, first_head = unit.head * group;
  BlockSparseIterator<KEYS> blocks_of_head(p, work, first_head, 0, begin, end);
  const int heads = group > 1 && p.extras.group_shares_tiles && !blocks_of_head.is_staggered() ? group : 1;
  NO_UNROLL
  for (int head = first_head; head < first_head + group; head += heads) {
    if (!p.extras.group_shares_tiles && head > first_head)
      blocks_of_head = BlockSparseIterator<KEYS>(p, work, head, 0, begin, end);
    visit(blocks_of_head, head, heads);
  }
}

INLINE int count_blocks(const Params &p, const WorkTile &work) {
  int count = 0;
  for_each_head_run(
      p, work, [&](const auto &blocks_of_head, int, int heads) { count += heads * blocks_of_head.count(); });
  return count;
}
