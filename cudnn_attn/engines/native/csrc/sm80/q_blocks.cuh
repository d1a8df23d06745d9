// What the dK/dV kernels share: their mainloop over the Q blocks of a GQA group, and the softmax.
//
// They compute the transposed scores, with keys for rows, so that P and dS are the A operands of the next
// GEMMs.

#pragma once

#include "../common/dkv_epilogue.cuh"
#include "../common/padding.cuh"
#include "../common/row_stats.cuh"
#include "../score/column_mask.cuh"
#include "../score/dropout.cuh"
#include "../score/scores.cuh"
#include "dq_accum.cuh"
#include "mainloop.cuh"

static_assert(HEAD_DIM == HEAD_DIM_V);

struct QStages {
  SmemTile<BLOCK, HEAD_DIM> q[STAGES], dout[STAGES];
  alignas(16) RowStats stats[STAGES][BLOCK];
};

struct BandBlocks {
  const Params &p;
  QBlockIterator iterator;
  Block block = {};

  INLINE bool next() {
    block = iterator;
    const bool is_left = iterator.left > 0;
    iterator.advance(p);
    return is_left;
  }
};

// The split's heads one after another.
struct MaskedBlocks {
  const Params &p;
  const KvWorkTile &work;
  int head, last_head;
  SparseBlocks<KEYS> of_head;
  Block block = {};

  INLINE MaskedBlocks(const Params &p, const KvWorkTile &work)
      : p(p),
        work(work),
        head(work.split.first_head),
        last_head(work.split.past_head - 1),
        of_head(start()) {}

  INLINE BlockSparseIterator<KEYS> start() const {
    const int2 queries = queries_of(p, work);
    return {p, work, head, 0, queries.x, queries.y};
  }

  INLINE bool next() {
    NO_UNROLL
    while (!of_head.next()) {
      if (head++ == last_head) return false;
      of_head = start();
    }
    block = of_head.block;
    block.head = head;
    return true;
  }
};

// The `mainloop` over the Q blocks.
template <class Prologue, class Compute>
INLINE void over_q_blocks(const Params &p, const KvWorkTile &work, PaddedRows padded, QStages &stages,
                          Prologue prologue, Compute compute) {
  const RowLoader<THREADS> q(query_rows(p.q, work, 0, p.problem.d));
  const RowLoader<THREADS> dout(query_rows(p.dout, work, 0, p.problem.d_v));
  const auto load = [&](const Block &block, int stage, bool wanted) {
    const u32 head = block.head, row = 2 * threadIdx.x % BLOCK;
    const int past = wanted ? work.sequence.q_len : block.first;
    q.load_block(stages.q[stage], block.first, past, head * (16 * p.q.strides.head));
    dout.load_block(stages.dout[stage], block.first, past, head * (16 * p.dout.strides.head));
    const RowStats *const from = RowStats::unpacked(p) + padded.of(p, head, block.first + row);
    if (2 * threadIdx.x < BLOCK) cp_async(stages.stats[stage] + row, from, wanted);
  };
  // The fused backward has an SM to itself, so only its own first GEMM can hide the arithmetic of the loads.
  const auto visit = [&](const Block &block, int stage, auto load_next) {
    if (!IS_FUSED) load_next();
    compute(block, stage, [&] {
      if (IS_FUSED) load_next();
    });
  };
  if constexpr (IS_BLOCK_SPARSE)
    mainloop(MaskedBlocks(p, work), load, prologue, visit);
  else
    mainloop(BandBlocks{p, QBlockIterator(p, work)}, load, prologue, visit);
}

// 64 rows of K or of V, from key `first` on. One that no query sees may hold NaN, and is not read.
template <class Place>
INLINE Place load_keys(typename Place::Storage &to, const Params &p, const KvWorkTile &work, bool are_values,
                       int first) {
  const Sequence &x = work.sequence;
  const auto is_seen = [&](int key) {
    return key < min(x.kv_len, x.q_len + work.high) && (key < p.problem.sink_tokens || key >= work.low);
  };
  const int d = are_values ? p.problem.d_v : p.problem.d;
  const GmemRows from(are_values ? p.v : p.k, x.kv_entry, x.kv_start, work.key_head(), d);
  return Place(to, true, from, first, is_seen);
}

// From K Q^T, computes P packed in `probs`, and in `scores` the factor that turns dP - delta into dS. `stats`
// start at the thread's first column.
INLINE void exponentiate(float (&scores)[BLOCK / 2], u32 (&probs)[BLOCK / 4], const Scores<KEYS> &rule,
                         const MaskAndBias<KEYS> &mask_and_bias, const ColumnMask &band, int row,
                         const RowStats *stats) {
  float powers[BLOCK / 2];
  rule.cap(scores);
  UNROLL
  for (int i = 0; i < BLOCK / 2; ++i)
    powers[i] = rule.of(scores[i], i, row, band.key, HAS_SCORE_MOD ? -0.f : -stats[column_of(i)].lse);
  mask_and_bias.add_to(powers, UNIT);
  band.apply(powers, row);
  mask_and_bias.hide(powers);
  UNROLL
  for (int i = 0; i < BLOCK / 2; ++i) {
    const float lse = stats[column_of(i)].lse, plain = rule.prob(powers[i]);
    const float2 prob = HAS_SCORE_MOD ? rule.modified_prob(powers[i], lse, lse == INFINITE, i, row, band.key)
                                      : float2{plain, plain};
    powers[i] = prob.x;
    scores[i] = prob.y * rule.cap_slope(scores[i]);
  }
  round_to(probs, powers);
}

// From that factor and dP.
INLINE void find_dscores(u32 (&dscores)[BLOCK / 4], float (&factors)[BLOCK / 2],
                         const float (&dprobs)[BLOCK / 2], const RowStats *stats) {
  UNROLL
  for (int i = 0; i < BLOCK / 2; ++i) factors[i] *= dprobs[i] - stats[column_of(i)].delta;
  round_to(dscores, factors);
}

INLINE void clear_dkv_padding(const Params &p) {
  on_every_warp_for_padding_rows(p, p.schedule, p.problem.keys,
                                 [&](int entry, int row) { clear_dkv(p, entry, row); });
}
