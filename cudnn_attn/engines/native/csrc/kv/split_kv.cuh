// A serving step's params and its split-KV schedule. params.py declares the same structs.
//
// A work tile is one PackGQA tile, one KV head, and one split of the keys that the tile sees.

#pragma once

#include "../schedule/varlen.cuh"

constexpr int ROPE_FROM = 512;  // as in serving/kernels.py

struct SplitSequence : Sequence {
  int splits, first_partial;  // `first_tile` and `first_partial` are its offsets in the two lists
};

// A range of tickets whose first work tiles are compute-bound and whose others are memory-bound. It is
// permuted so that the two kinds alternate evenly, which keeps the tensor cores and the memory busy at once.
struct Interleaving {
  u32 first, count;
  u32 share;  // the compute-bound fraction, in units of 2^-32 and rounded up

  INLINE static Interleaving of(u32 first, u32 computing, u32 streaming) {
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
    Interleaving mixture;
  } *counts;
  // An entry for each tile and split, those with the most keys first. It is null with an `InlineSchedule`.
  SplitSequence *of_work_tiles;
  SplitSequence *of_partials;  // the same for at least the sequences that are split; null if none can be
};

// The heuristic for the number of KV splits.
struct SplitRule {
  int rows, group, key_heads;   // `rows` are a tile's
  int block, widest;            // keys in a KV block, and the most that a tile can see
  int slots;                    // resident CTAs, or in decode the number of ranges
  int shortest, most_partials;  // the fewest KV blocks in a split, and the capacity of `of_partials`

  INLINE int tiles(const Sequence &x) const { return ceil_div(x.q_len * group, rows); }
  INLINE int blocks(const Sequence &x) const {
    return x.q_len ? max(ceil_div(min(x.kv_len, widest), block), 1) : 0;
  }

  // The most KV blocks in a work tile, given the batch's totals. Few tiles are split so as to fill one wave.
  // Many are split only if the longest would leave a long tail.
  INLINE u32 limit(float all_tiles, float all_blocks, float longest, bool are_few = false) const {
    const float work = all_blocks * key_heads, work_tiles = all_tiles * key_heads,
                fair = __fdividef(work, slots);
    const float wanted = are_few || 2 * work_tiles <= slots ? __fdividef(work, slots - work_tiles)
                         : longest <= 1.4f * fair           ? longest
                                                            : fair / 2;
    // A split sequence has fewer than twice `blocks / limit` entries.
    return ceilf(fminf(fmaxf(fmaxf(wanted, shortest), __fdividef(2 * all_blocks, most_partials)), 1e9f));
  }

  INLINE SplitSequence split(const Sequence &x, u32 limit) const {
    return {x, max(ceil_div(blocks(x), limit), 1)};
  }
};

// An FP8 scale: one number, or one for each KV head, or with HAS_TOKEN_SCALES for each token too. It is 1
// when `data` is null.
struct CacheScale {
  const float *data;
  i64 page_stride;
  int token_stride, head_stride;

  // The factor of what `widen_fp8` gives, but for a token's own.
  INLINE float of(int key_head) const {
    return (data && !HAS_TOKEN_SCALES ? data[key_head * head_stride] : 1) * WIDENED_UNIT;
  }

  INLINE float of_token(u32 page, u32 token, int key_head) const {
    return data ? __ldg(data + page * page_stride + i64(token) * token_stride + i64(key_head) * head_stride)
                : 1;
  }
};

// Which of a sequence's last `drafts` keys each of its last `drafts` queries sees.
struct Tree {
  const bool *visible;
  const int *depths;  // contiguous (b or 1, drafts); null without HAS_DEPTHS
  i64 drafts, sequence_stride, row_stride, column_stride;

  // A token's slot minus its position, on the side that has `length` tokens.
  INLINE int lag(const Sequence &sequence, int slot, int length) const {
    const u32 draft = slot - length + int(drafts);
    return draft < drafts ? draft - depths[(sequence_stride ? sequence.number * drafts : 0) + draft] : 0;
  }

  // The least position of a query that is a draft. The search ends at a root.
  INLINE int first_position(const Sequence &sequence) const {
    const int root = sequence.q_len - int(drafts);
    int least = sequence.q_len;
    NO_UNROLL
    for (int slot = max(root, 0); slot < sequence.q_len && least > root; ++slot) {
      least = min(least, slot - lag(sequence, slot, sequence.q_len));
    }
    return least;
  }
};

// K or V. Both steps are in units of `unit` bytes, so that a row's number fits in 32 bits.
struct Cache {
  char *data;
  i64 head_stride, page_step;  // outside a pool, a page is a batch entry
  u32 unit, token_step;
};

struct ServingParams {
  Params common;
  Rows q, q_rope;  // the second has the columns from ROPE_FROM on
  Cache k, v;
  SeqlenInfo seqs;
  SplitRule rule;
  SplitLists lists;
  CacheScale k_scale, v_scale;
  Tree tree;
  float *partial_outs, *partial_lses;  // indexed by entry of `of_partials`, KV head and row
  int partial_rows;
  int page_inverse;  // for `quotient`
  u64 *flags;        // see decode/decode.cu
  u64 ready;
};

// For a step with few sequences and a CTA for each work tile. A scheduling kernel would take a fifth of its
// time, so each warp computes the schedule itself, with a sequence in each lane.
struct InlineSchedule {
  SplitSequence own = {};  // the sequence of this CTA's entry, if that is among the `entries`
  int entries;

  // One warp of each CTA `writes` its share of what merge_splits.cu reads.
  //
  // A first pass sums the work, and a second splits it. They run the same code, since a second copy of the
  // loop, or a jump over a part of it, would miss the instruction cache.
  INLINE InlineSchedule(const ServingParams &p, bool writes) {
    const Schedule &schedule = p.common.schedule;
    const int entry = blockIdx.x / p.common.tiling.units;
    const bool writes_totals = writes && blockIdx.x == 0;
    Sequences<32> sequences{p.seqs};
    u32 limit = 1 << 29, queries;
    NO_UNROLL
    for (int pass = 0; pass < 2; ++pass) {
      u32 all_tiles = 0, all_blocks = 0;
      entries = queries = 0;
      sequences.for_each([&](const Sequence &x) {
        SplitSequence split = p.rule.split(x, limit);
        const int tiles = p.rule.tiles(x),
                  past = entries + scan_in_warp(tiles * split.splits, [](int a, int b) { return a + b; });
        split.first_tile = split.first_partial = past - tiles * split.splits;
        if (const u32 begun = __ballot_sync(~0u, split.first_tile <= entry))
          own = of_lane(split, __popc(begun) - 1);
        entries = __shfl_sync(~0u, past, 31);
        queries += __reduce_add_sync(~0u, x.q_len);
        all_tiles += __reduce_add_sync(~0u, tiles);
        all_blocks += __reduce_add_sync(~0u, tiles * p.rule.blocks(x));
        if (writes_totals && x.number < p.seqs.count) {
          schedule.begin[x.number] = x.q_start;
          schedule.end[x.number] = x.q_start + x.q_len;
        }
      });
      limit = p.rule.limit(all_tiles, all_blocks, 0, true);
    }
    if (!writes || lane()) return;
    if (p.lists.of_partials && blockIdx.x == entry * p.common.tiling.units) p.lists.of_partials[entry] = own;
    if (!writes_totals) return;
    p.lists.counts->partials = p.lists.of_partials ? entries : 0;
    *schedule.header = {0, has_padding(p.seqs, p.seqs.q, queries)};
  }
};

// One entry of a list, for one KV head.
struct SplitTile {
  int first_row, split;
  i64 partial;       // the first row of its partial result
  int partial_step;  // rows between the partials of two splits

  // `number` indexes the sequence's entries, with the last tile first.
  INLINE SplitTile(const ServingParams &p, const SplitSequence &sequence, u32 number, int key_head) {
    const int rows = p.common.tiling.tokens, tiles = ceil_div(sequence.q_len * p.common.problem.group, rows);
    split = number / tiles;
    first_row = (tiles - 1 - (number - split * tiles)) * rows;
    partial = (i64(sequence.first_partial + number) * p.common.tiling.units + key_head) * p.partial_rows;
    partial_step = tiles * p.common.tiling.units * p.partial_rows;
  }
};

// A PackGQA row's query and head.
struct PackGqaRow {
  int query, head;

  PackGqaRow() = default;
  INLINE PackGqaRow(const Problem &problem, int key_head, u32 row)
      : query(problem.over_group(row)), head((key_head - query) * problem.group + row) {}
};
