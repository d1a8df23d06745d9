// An item of keys, as the backwards for dk and dv take it, and the queries that see it.

#pragma once

#include "walk.cuh"

// With head sizes over 256, an item has half of the columns.
constexpr int SLICES = HEAD_SIZE > 256 ? 2 : 1;

struct KeyUnit {
  int head, split, slice;

  INLINE KeyUnit(const Params &p, const Work &work) {
    const u32 whole = u32(work.unit) / SLICES;
    head = whole / p.tiling.splits, split = whole - head * p.tiling.splits, slice = u32(work.unit) % SLICES;
  }
};

// The queries from x up to y, to which the band shows some key of the item.
INLINE int2 queries_of(const Params &p, const Work &work) {
  const int queries = work.sequence.q_len, past_key = min(work.start + p.tiling.tokens, work.past_key);
  const int end = work.start < p.problem.sink_tokens ? queries : min(past_key - work.low, queries);
  return {max(work.start - work.high, 0), max(work.start, work.first_key) < past_key ? max(end, 0) : 0};
}

// Each block of BLOCK queries that sees the item, from the last to the first, for each head of the
// group. An item takes its split's share of them. With WALKS, `read` gets each from the producer.
//
// In one pass with no splits, the blocks may instead rise, or the heads come one after another.
// heuristics.py says when that keeps more of them in the L2 cache.
struct QuerySteps : Step {
  int left, first_head;
  int stride = -BLOCK, from, to;  // `to` is a stride beyond the last block

  INLINE QuerySteps(const Params &p, const Work &work) {
    if (WALKS) {
      left = work.steps;
      return;
    }
    const KeyUnit unit(p, work);
    const auto [begin, end] = queries_of(p, work);
    const int past_block = ceil_div(end, BLOCK);
    left = begin < end ? (past_block - begin / BLOCK) * p.problem.group : 0;
    from = (past_block - 1) * BLOCK, to = (begin / BLOCK - 1) * BLOCK;
    if (ONE_PASS && work.rises) stride = BLOCK, from = to + BLOCK, to = past_block * BLOCK;
    first = from, head = first_head = unit.head * p.problem.group;
    if (p.tiling.splits > 1) {
      const u32 share = ceil_div(left, p.tiling.splits), skipped = share * unit.split;
      left = min(left - int(skipped), int(share));
      first -= skipped / p.problem.group * BLOCK, head += skipped % p.problem.group;
    }
  }

  INLINE void read(const Steps &steps, int stage) {
    if (WALKS) static_cast<Step &>(*this) = steps.of_stages[stage];
  }

  INLINE void advance(const Params &p) {
    --left;
    if (WALKS) return;
    if (ONE_PASS && p.tiling.heads == 1) {
      if ((first += stride) == to) first = from, ++head;
    } else if (++head == first_head + p.problem.group) {
      head = first_head, first += stride;
    }
  }
};

// Calls `visit(walk, first head, heads)` for each run of the group's heads that take each step together.
// Neighbouring items share their queries in the L2 cache only if they reach them at about the same time.
// Where each starts further on than the last, that needs one head after another.
template <class Visit>
INLINE void for_each_walk(const Params &p, const Work &work, Visit visit) {
  const KeyUnit unit(p, work);
  auto [begin, end] = queries_of(p, work);
  if (p.tiling.splits > 1 && begin < end) {
    const int share = 128 * ceil_div(ceil_div(end, 128) - begin / 128, p.tiling.splits);
    begin = begin / 128 * 128 + share * unit.split, end = min(begin + share, end);
  }
  const int group = p.problem.group, first_head = unit.head * group;
  Walk<KEYS> walk(p, work, first_head, 0, begin, end);
  const int heads = group > 1 && p.extras.group_shares_tiles && !walk.is_staggered() ? group : 1;
  NO_UNROLL for (int head = first_head; head < first_head + group; head += heads) {
    if (!p.extras.group_shares_tiles && head > first_head) walk = Walk<KEYS>(p, work, head, 0, begin, end);
    visit(walk, head, heads);
  }
}

INLINE int count_steps(const Params &p, const Work &work) {
  int count = 0;
  for_each_walk(p, work, [&](const auto &walk, int, int heads) { count += heads * walk.count(); });
  return count;
}
