// The kernel params. params.py declares the same structs.

#pragma once

#include "../../../../kernels/csrc/draws.cuh"
#include "../../../../kernels/csrc/mask_source.cuh"
#include "../../../../kernels/csrc/program.cuh"
#include "../ptx/copy.cuh"
#include "../ptx/sync.cuh"
#include "../ptx/tensor_map.cuh"
#include "bias_pair.cuh"
#include "fragment.cuh"

// The small kernels around a pass are compiled without these.
#ifndef HAS_MASK
#define HAS_MASK 0
#define HAS_TABLE 0
#define HAS_SCORE_MOD 0
#define HAS_DROPOUT 0
#define ALIGNS_BLOCKS 0
#endif
#ifndef HAS_TOKEN_SCALES
#define HAS_TOKEN_SCALES 0
#endif
// With IS_FP8, q has eight bits too. With IS_INT8 as well, q and k are those of sm90/fwd/quantize.cu.
#ifndef IS_FP8
#define IS_FP8 0
#define IS_INT8 0
#endif
constexpr bool IS_BLOCK_SPARSE = HAS_MASK || HAS_TABLE;  // see schedule/block_sparse.cuh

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

// x / divisor, with no division. `inverse` is (2^31 - 1) / divisor, and `x` is below 2^30.
INLINE u32 quotient(u32 x, int divisor, int inverse) {
  const u32 near = __umulhi(2 * x, inverse);
  return near + (x - near * divisor >= divisor);
}

// The params that depend only on the shapes and the options.
struct Problem {
  Strides out, lse, dq, dk, dv;
  i64 stats_rows;  // for each head; see common/row_stats.cuh
  int sequences, packed, rows, keys, heads, group, d, d_v;
  int low, high, origin, sink_tokens, per_sequence_offset;  // as in descriptor/band.py
  float scale, softcap;
  float factor;       // multiplies q.k, or with softcap its tanh, to give a score in base 2
  int group_inverse;  // (2^31 - 1) / group

  INLINE u32 over_group(u32 x) const { return quotient(x, group, group_inverse); }
};

// Pointers are null for the tensors that a pass lacks.
struct Tensors {
  Element *out;
  float *lse;
  const float *sink_logits, *slopes;
  i64 slopes_stride;  // between sequences
  const BiasElement *bias;
  Strides bias_strides;    // `token` is between keys in a key bias, and between rows in a full bias
  const int2 *shown_keys;  // see schedule/find_keys.cu
  const Element *dout;
  const float *dlse;
  Element *dq;
  Element *dk, *dv;
  struct PackedStats *stats;
  float *dq_accum;
  u32 *dq_turns;  // see sm90/bwd/dq_writer.cuh
};

// How the queries or the keys are divided into work tiles.
struct Tiling {
  int tokens;  // in a work tile
  int units;   // work tiles over the same tokens: heads, times any head_dim slices
  // Query heads that a work tile takes at once: 1, or one for each consumer. In the fused backward, those
  // that it interleaves
  int heads;
  int chunks;  // for each KV tile; see sm90/bwd/fused_scheduler.cuh
  int section_tiles, last_section_tiles;
  // In the fused backward, so many of a section's work tiles iterate over Q backwards, and the rest forwards
  u32 falling_tiles;
};

struct alignas(16) Sequence {
  int number, kv_entry, q_start, q_len, kv_start, kv_len;
  int first_tile, unused;  // the compiler would copy padding byte by byte
};

enum Axis { QUERIES, KEYS };

// A sequence with queries and no keys gets one KV tile, so that the fused backward writes its dQ.
template <Axis AXIS>
INLINE u32 tiles_of(const Sequence &x, int tokens) {
  return ceil_div(AXIS == QUERIES ? x.q_len : max(x.kv_len, x.q_len > 0), tokens);
}

// A varlen batch's tiles, as schedule/schedule.cu has sorted them. `header` is null for a dense batch.
struct Schedule {
  struct Header {
    int tiles, has_padding;
  } *header;
  int *begin, *end;    // each sequence's tokens on this side
  Sequence *of_tiles;  // an entry for each tile, those of long sequences first
};

// The share of a KV tile's query heads and queries that one work tile takes.
struct alignas(16) QSplit {
  u32 ticket;         // of the whole tile
  int number, count;  // among its splits
  int slot;           // of the fp32 partials, if there are several splits
  int first_head, past_head, first_query, past_query;
};

// A backward's KV work tiles, as schedule/split_tiles.cu has listed them. With no `counts`, none is split.
struct QSplits {
  struct Counts {
    u32 tickets, slots;
  } *counts;
  QSplit *of_tickets, *of_slots;
  float *partials;
  int resident, most_slots;  // CTAs at once, and the capacity of `partials`
  // The host's even split of each tile after the whole ones. With no `of_heads`, their real sizes decide.
  int whole_tiles, of_heads, of_queries;
};

// Of a forward in eight bits. A null pointer stands for 1.
struct Fp8Scales {
  const float *q, *k, *v;
  float2 *of_rows;   // with IS_INT8, laid out as the LSE: a query's scale, and its product with the mean key
  float *of_blocks;  // with IS_INT8, K's; see `block_slot`
};

INLINE float or_one(const float *scale) { return scale ? *scale : 1; }

// The params of a mask, a full bias, a score_mod, dropout, `max_scores` and FP8.
struct Extras {
  MaskSource mask;
  TileMap mask_tiles, bias_tiles;
  int group_shares_tiles;  // all heads of a GQA group have the same tile maps
  int dbias_entries;       // ANDed with a sequence's number, it gives its batch entry of `dbias`
  float *dbias;
  Strides dbias_strides;
  Program program;
  DropoutParams dropout;
  float *max_scores;  // laid out as the LSE, and -inf at first
  Fp8Scales scales;
};

// Which backward is faster depends on a mask's density, which only the GPU knows. So both are launched, and a
// kernel exits at once unless `mask_tiles.sampled` is in this range.
struct Gate {
  int least, most;
};

struct Params {
  Operand q, k, v, dout, out;
  Problem problem;
  Tensors tensors;
  Tiling tiling;
  Schedule schedule;
  QSplits splits;
  // The tile scheduler's ticket counter, zero before and after each kernel. In the fused backward, a
  // `Progress`
  u32 *counter;
  Gate gate;
  Extras extras;
};
