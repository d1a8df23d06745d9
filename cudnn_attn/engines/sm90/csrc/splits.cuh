// The work of a serving step. params.py declares the same structs.
//
// The rows of a tile are a sequence's queries, each with all the heads of a group. An item is one such
// tile for one key head, and one split of the keys that it sees.

#pragma once

#include "listing.cuh"

struct SplitSequence : Sequence {
  int splits, first_partial;  // `first_tile` and `first_partial` are its places in the two lists
};

// A stretch of the tickets, whose first items are bound by the tensor cores and whose others by memory.
// The blocks take the two kinds evenly mixed, so that both are busy at once.
struct Mixture {
  u32 first, count;
  u32 share;  // of the first kind, in 2^-32 and rounded up

  INLINE static Mixture of(u32 first, u32 computing, u32 streaming) {
    const u32 count = computing + streaming;
    return {first, count, computing && streaming ? u32(((u64(computing) << 32) - 1) / count + 1) : 0};
  }

  INLINE u32 ticket(u32 drawn) const {
    const u32 within = drawn - first, before = __umulhi(within, share);
    if (within >= count) return drawn;
    return __umulhi(within + 1, share) > before ? first + before : drawn + __umulhi(count, share) - before;
  }
};

struct SplitLists {
  struct Counts {
    u32 tickets, partials;
    Mixture mixture;
  } *counts;
  SplitSequence *of_items;     // an entry for each tile and split, those with the most keys first
  SplitSequence *of_partials;  // the same for the sequences that are split
};

// How sequences are cut into items.
struct SplitRule {
  int rows, group, key_heads;   // `rows` are a tile's
  int block, widest;            // keys in a block, and that a tile can see
  int slots;                    // blocks that run at once, or a decode's ranges
  int shortest, most_partials;  // blocks of keys in a split, and entries in `of_partials`

  INLINE int tiles(const Sequence &x) const { return ceil_div(x.q_len * group, rows); }
  INLINE int blocks(const Sequence &x) const { return x.q_len ? max(ceil_div(min(x.kv_len, widest), block), 1) : 0; }

  // How many blocks of keys an item may have, given the batch's sums. Few tiles are cut so that the
  // items just fill the GPU once. Many are cut only if the longest would leave most of it waiting.
  INLINE u32 limit(float all_tiles, float all_blocks, float longest) const {
    const float work = all_blocks * key_heads, items = all_tiles * key_heads, fair = __fdividef(work, slots);
    const float wanted = 2 * items <= slots ? __fdividef(work, slots - items) : longest <= 1.4f * fair ? longest : fair / 2;
    // A split sequence has fewer than twice `blocks / limit` entries.
    return ceilf(fminf(fmaxf(fmaxf(wanted, shortest), __fdividef(2 * all_blocks, most_partials)), 1e9f));
  }

  INLINE SplitSequence split(const Sequence &x, u32 limit) const { return {x, max(ceil_div(blocks(x), limit), 1)}; }
};

// One number, or one for each key head. It is 1 when `data` is null.
struct CacheScale {
  const float *data;
  i64 stride;

  INLINE float of(int key_head) const { return data ? data[key_head * stride] : 1; }
};

// Which of a sequence's last `drafts` keys each of its last `drafts` queries sees.
struct Tree {
  const bool *visible;
  const int *depths;  // contiguous (b or 1, drafts); null without HAS_DEPTHS
  i64 drafts, sequence_stride, row_stride, column_stride;

  // How far a token's position is behind its slot, which is one of `length`.
  INLINE int lag(const Sequence &sequence, int slot, int length) const {
    const u32 draft = slot - length + int(drafts);
    return draft < drafts ? draft - depths[(sequence_stride ? sequence.number * drafts : 0) + draft] : 0;
  }

  // The least position of a query that is a draft. The search ends at a root.
  INLINE int first_position(const Sequence &sequence) const {
    const int root = sequence.q_len - int(drafts);
    int least = sequence.q_len;
    NO_UNROLL for (int slot = max(root, 0); slot < sequence.q_len && least > root; ++slot) {
      least = min(least, slot - lag(sequence, slot, sequence.q_len));
    }
    return least;
  }
};

// k or v. Both steps count units of bytes, so that 32 bits tell where a token is.
struct Cache {
  char *data;
  i64 head_stride, page_step;  // outside a pool, a page is a batch entry
  u32 unit, token_step;
};

struct ServingParams {
  Params common;
  Rows q;
  Cache k, v;
  SeqlenInfo seqs;
  SplitRule rule;
  SplitLists lists;  // absent in a small step
  CacheScale k_scale, v_scale;
  Tree tree;
  float *partial_outs, *partial_lses;  // by entry of `of_partials`, key head and row
  i64 partial_rows;
  u64 *flags;  // see decode.cu
  u64 ready;
};

// A small step has at most 32 sequences, and a block for each item. A kernel that listed them would
// take a fifth of its time, so any warp finds the entries itself, with a sequence in each lane.
struct SmallStep {
  SplitSequence own;
  int past_entry;

  SmallStep() = default;
  INLINE SmallStep(const ServingParams &p) {
    const SeqlenInfo &seqs = p.seqs;
    const auto largest = [](int start) { return scan_in_warp(start, [](int a, int b) { return max(a, b); }); };
    const Span q = seqs.q.span_with(lane(), seqs.count, largest), kv = seqs.kv.span_with(lane(), seqs.count, largest, q.len);
    const Sequence x = sequence_of(seqs, lane(), q, kv);
    const int tiles = p.rule.tiles(x), blocks = p.rule.blocks(x);
    const u32 all_tiles = __reduce_add_sync(~0u, tiles), all_blocks = __reduce_add_sync(~0u, tiles * blocks);
    own = p.rule.split(x, p.rule.limit(all_tiles, all_blocks, __reduce_max_sync(~0u, blocks)));
    past_entry = scan_in_warp(tiles * own.splits, [](int a, int b) { return a + b; });
    own.first_tile = own.first_partial = past_entry - tiles * own.splits;
  }

  INLINE u32 entries() const { return __shfl_sync(~0u, past_entry, 31); }
  INLINE int owner_of(int entry) const { return __popc(__ballot_sync(~0u, past_entry <= entry)); }
  INLINE SplitSequence entry(int number) const { return of_lane(own, owner_of(number)); }

  // For padding.cuh.
  INLINE void write(const Schedule &schedule, const SeqlenInfo &seqs) const {
    if (lane() < seqs.count) schedule.begin[lane()] = own.q_start, schedule.end[lane()] = own.q_start + own.q_len;
    *schedule.header = {0, has_padding(seqs, seqs.q, __reduce_add_sync(~0u, own.q_len))};
  }
};

// One entry of a list, for one key head.
struct SplitTile {
  int first_row, split;
  i64 partial;  // the first row of its partial results
  int partial_step;  // from one split's to the next's

  // `number` counts the sequence's entries, with the last tile first.
  INLINE SplitTile(const ServingParams &p, const SplitSequence &sequence, u32 number, int key_head) {
    const int rows = p.common.tiling.tokens, tiles = ceil_div(sequence.q_len * p.common.problem.group, rows);
    split = number / tiles, first_row = (tiles - 1 - (number - split * tiles)) * rows;
    partial = (i64(sequence.first_partial + number) * p.common.tiling.units + key_head) * p.partial_rows;
    partial_step = tiles * p.common.tiling.units * p.partial_rows;
  }
};

// A row of a tile, in q and in the results.
struct PackedRow {
  int query, head;

  PackedRow() = default;
  INLINE PackedRow(const Problem &problem, int key_head, u32 row)
      : query(problem.over_group(row)), head((key_head - query) * problem.group + row) {}
};
