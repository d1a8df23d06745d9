// What every kernel is told. params.py declares the same structs.

#pragma once

#include "../../../kernels/csrc/mask_source.cuh"
#include "../../../kernels/csrc/program.cuh"
#include "fragment.cuh"
#include "ptx/copy.cuh"

// Only the training kernels are compiled with these.
#ifndef HAS_MASK
#define HAS_MASK 0
#define HAS_TABLE 0
#define HAS_SCORE_MOD 0
#endif
constexpr bool WALKS = HAS_MASK || HAS_TABLE;  // see walk.cuh

// In elements. A packed tensor has a batch stride of 0.
struct Strides {
  i64 batch, token, head;

  INLINE i64 of(int entry, int row, int number) const { return entry * batch + row * token + number * head; }
};

// A tensor that TMA loads. Its strides are in units of 16 bytes.
struct Operand {
  TensorMap map;
  Strides strides;
  i64 offset;  // in bytes, from where the map starts
};

// What stays the same for as long as the shapes do.
struct Problem {
  Strides out, lse, dq, dk, dv;
  i64 statistic_rows;  // for each head; see statistics.cuh
  int sequences, packed, rows, keys, heads, group, d, d_v;
  int low, high, origin, sink_tokens, per_sequence_offset;  // as in descriptor/band.py
  float scale, softcap;
  float factor;  // from a dot product, or with softcap from its tanh, to a score in base 2
  int group_inverse;  // (2^31 - 1) / group

  // Quicker than a division. `x` is below 2^30.
  INLINE u32 over_group(u32 x) const {
    const u32 near = __umulhi(2 * x, group_inverse);
    return near + (x - near * group >= group);
  }
};

// Those that a pass lacks are null.
struct Tensors {
  Element *out;
  float *lse;
  const float *sink_logits, *slopes;
  i64 slopes_stride;  // from one sequence to the next
  const Element *bias;
  Strides bias_strides;    // `token` is from key to key in one row, and from row to row in a table
  const int2 *shown_keys;  // see find_keys.cu
  const Element *dout;
  const float *dlse;
  Element *dq;
  void *dk, *dv;  // with splits, each split's fp32 partial sums in turn
  struct StoredStatistics *statistics;
  float *dq_sums;
};

// How one side of the batch, the queries or the keys, is cut into items of work.
struct Tiling {
  int tokens;  // in a tile
  int units;   // items for each tile: heads, and parts of them
  int heads;   // in an item of queries: 1, or one for each consumer. In one pass, that take each step together
  int splits;  // items that share the rows that a tile of keys is seen by
  int section_items, last_section_items;
  u32 falling_items;  // in one pass, a section's later items meet their queries from the first to the last
};

struct alignas(16) Sequence {
  int number, kv_entry, q_start, q_len, kv_start, kv_len;
  int first_tile, unused;  // the compiler would copy padding byte by byte
};

enum Axis { QUERIES, KEYS };

// Queries with no keys get a tile of keys too, so that a backward of one pass writes their dq.
template <Axis AXIS>
INLINE u32 tiles_of(const Sequence &x, int tokens) {
  return ceil_div(AXIS == QUERIES ? x.q_len : max(x.kv_len, x.q_len > 0), tokens);
}

// A padded or packed batch, as schedule.cu has sorted it. It is absent for a dense one.
struct Schedule {
  struct Header {
    int tiles, has_padding;
  } *header;
  int *begin, *end;    // each sequence's tokens on this side
  Sequence *of_tiles;  // an entry for each tile, those of long sequences first
};

// What masks, bias tables and score_mods need.
struct Extras {
  MaskSource mask;
  TileMap mask_tiles, bias_tiles;
  i64 group_shares_tiles;  // all the heads of a group have the same maps
  float *dbias;
  Strides dbias_strides;
  Program program;
};

// Which backward is faster depends on a mask's density, which only the GPU knows. So both are launched,
// and a kernel has work only if `mask_tiles.sampled` is in this range.
struct Gate {
  int least, most;
};

struct Params {
  Operand q, k, v, dout, out;
  Problem problem;
  Tensors tensors;
  Tiling tiling;
  Schedule schedule;
  u32 *counter;  // of tickets: zero before and after each kernel. In one pass, see progress.cuh
  Gate gate;
  Extras extras;
};
