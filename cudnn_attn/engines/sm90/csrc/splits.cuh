// The work of a serving step. params.py declares the same structs.
//
// The rows of a tile are a sequence's queries, each with all the heads of a group. An item is one such
// tile for one key head, and one split of the keys that it sees.

#pragma once

#include "params.cuh"

struct SplitSequence : Sequence {
  int splits, first_partial;  // `first_tile` and `first_partial` are its places in the two lists
};

struct SplitLists {
  struct Counts {
    u32 tickets, partials;
  } *counts;
  SplitSequence *of_items;     // an entry for each tile and split, those with the most keys first
  SplitSequence *of_partials;  // the same for the sequences that are split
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
  i64 drafts, sequence_stride, row_stride, column_stride;
};

struct ServingParams {
  Params common;
  Rows q, k, v;  // a pool's pages are its batch entries
  SeqlenInfo seqs;
  SplitLists lists;
  CacheScale k_scale, v_scale;
  Tree tree;
  float *partial_outs, *partial_lses;  // by entry of `of_partials`, key head and row
  i64 partial_rows;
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
      : query(row / problem.group), head((key_head - query) * problem.group + row) {}
};
