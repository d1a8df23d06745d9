// The serving kernel, for prefill and mixed steps over any KV cache. A CTA takes one of kv/split_kv.cuh's
// work tiles, with Q in registers.
//
// SHARES warps take the same 16 rows. Each multiplies a share of Q's columns, they add up their scores
// through smem, and each accumulates a share of O's columns. With V_IN_K, V is the first columns of K, as in
// MLA.

#include "../kv/token_scales.cuh"
#include "../score/dots_to_scores.cuh"
#include "../score/tree_mask.cuh"
#include "gemm.cuh"

constexpr int WIDTH = HEAD_DIM_V / SHARES;
using Queries = InRegisters<HEAD_DIM, SHARES>;

// An FP8 block is staged as it is, and then converted into the one stage that the GEMMs read.
struct SharedStorage {
  SmemTile<BLOCK, HEAD_DIM> k[STAGES];
#if HAS_SCALES
  Fp8Tile<BLOCK, HEAD_DIM> fp8[2 - V_IN_K];
#endif
#if V_IN_K
  INLINE auto &values(int stage) { return k[stage]; }
#else
  SmemTile<BLOCK, HEAD_DIM_V> v[STAGES];
  INLINE auto &values(int stage) { return v[stage]; }
#endif
  float4 scores[SHARES > 1 ? THREADS / 32 : 1][BLOCK / 8][SHARES > 1 ? 32 : 1];
};

// Loads KV blocks in descending order, and reads the page table one block further ahead.
struct Loader {
  const ServingParams &p;
  SharedStorage &smem;
  const KvBlockRange &blocks;
  const KvLocator<HAS_SCALES ? 4 : 8> finder;
  KvRow place = finder.find(p, blocks[blocks.count - 1]);

  INLINE static bool is_loading() {
    return LOADING_WARPS == THREADS / 32 || threadIdx.x < 32 * LOADING_WARPS;
  }

  INLINE void load(int n) {
    if (n < 0 || !is_loading()) return;
    const auto [key, value] = place.rows(p);
    const bool has_all = blocks[n].has_all();
    const Problem &problem = p.common.problem;
    if (n > 0) place = finder.find(p, blocks[n - 1]);
#if HAS_SCALES
    smem.fp8[0].load<HEAD_DIM>(finder.keys, key, has_all, problem.d);
    if (!V_IN_K) smem.fp8[!V_IN_K].load<HEAD_DIM_V>(finder.values, value, has_all, problem.d_v);
#else
    gather(smem.k[n % STAGES], finder.keys, key, has_all, problem.d);
    if (!V_IN_K) gather(smem.values(n % STAGES), finder.values, value, has_all, problem.d_v);
#endif
    cp_async_commit();
  }

  // Waits for block `n`, and starts to load the next.
  INLINE void advance(int n) {
    cp_async_wait<0>();
    __syncthreads();
#if HAS_SCALES
    if (is_loading()) smem.fp8[0].widen_into(smem.k[0]);
    if (is_loading() && !V_IN_K) smem.fp8[!V_IN_K].widen_into(smem.values(0));
#endif
    load(n - 1);
    if (HAS_SCALES) __syncthreads();
  }
};

struct QueryRows {
  InGmem first, rope;

  INLINE QueryRows(const ServingParams &p, const WorkTile &work, const PackGqaTile &rows) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      first.rows[half] = find_query(p.q, work, rows.own[half]);
      first.columns[half] = first.rows[half] ? p.common.problem.d : 0;
      rope.rows[half] = find_query(p.q_rope, work, rows.own[half]);
      rope.columns[half] = first.columns[half] - ROPE_FROM;
    }
  }

  INLINE uint4 chunk(int half, int number) const {
    const bool is_rope = HEAD_DIM > ROPE_FROM && 8 * number >= ROPE_FROM;
    return is_rope ? rope.chunk(half, number - ROPE_FROM / 8) : first.chunk(half, number);
  }
};

// Over an FP8 cache it is converted to fp16, and `scales` are as for `PackGqaScores`.
INLINE Queries load_queries(const ServingParams &p, const WorkTile &work, const PackGqaTile &rows, int share,
                            float (&scales)[2]) {
  const QueryRows from(p, work, rows);
  Queries q(from, share);
  UNROLL
  for (int half = 0; half < 2 * HAS_SCALES; ++half) {
    QueryScale scale;
    UNROLL
    for (int n = 0; n < HEAD_DIM / 32; ++n) scale.see(from.chunk(half, own_chunk(n)));
    scales[half] = scale.settle(p.k_scale.of(work.unit));
    for (auto &two_steps : q.pairs) {
      for (u32 &pair : two_steps[half]) pair = scale.to_f16(pair);
    }
  }
  q.arrange();
  return q;
}

// In one order, so that all the warps get the same bits.
INLINE void add_shares(float (&scores)[BLOCK / 2], SharedStorage &smem) {
  const int warp = threadIdx.x / 32, first = warp / SHARES * SHARES;
  UNROLL
  for (int n = 0; n < BLOCK / 8; ++n) smem.scores[warp][n][lane()] = four_of(scores, n);
  named_barrier_sync(1 + warp / SHARES, 32 * SHARES);
  UNROLL
  for (int n = 0; n < BLOCK / 8; ++n) {
    float4 sum = {};
    UNROLL
    for (int share = 0; share < SHARES; ++share) {
      const float4 x = smem.scores[first + share][n][lane()];
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    set_four(scores, n, sum);
  }
}

INLINE void attend(const ServingParams &p, SharedStorage &smem, const SplitWorkTile &work) {
  const KvBlockRange blocks = work.kv_blocks(p);
  Loader loader{p, smem, blocks, {p, work}};
  loader.load(blocks.count - 1);
  const int first = uniform(threadIdx.x / 32 / SHARES * 16), share = threadIdx.x / 32 % SHARES;
  const bool has_rows = work.start + first < work.sequence.q_len * p.common.problem.group;
  const PackGqaTile rows(p.common.problem, work, work.start + first, 16, lane() / 4);
  float scales[2], out[WIDTH / 2] = {};
  const Queries q = load_queries(p, work, rows, share, scales);
  const PackGqaScores rule(p, work, rows, scales);
  const TreeMask band(p, work, rows, rule);
  const float factors[] = {softmax_factor(rule, 0), softmax_factor(rule, 1)};
  auto softmax = serving_softmax(p, work);
  int stray = 0;
  NO_UNROLL
  for (int n = blocks.count - 1; n >= 0; --n) {
    softmax.load_scales(blocks[n]);
    loader.advance(n);
    if (!has_rows) continue;
    const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(0, blocks[n]);
    float scores[BLOCK / 2];
    u32 probs[BLOCK / 4];
    gemm_nt<SHARES>(scores, q, smem.k[n % STAGES], share);
    if (SHARES > 1) add_shares(scores, smem);
    softmax.scale_dots(scores);
    finish_scores(scores, rule, band, blocks[n], true, {}, mask_and_bias, stray);
    softmax.step(probs, scores, factors, out);
    warp_gemm_nn(out, probs, smem.values(n % STAGES), share * WIDTH);
  }
  if constexpr (CHECKS_INDICES) p.common.extras.program.report(stray);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    rule.report_max_score(softmax, half);
    float factor;
    const float lse = softmax.finish(half, sink_of(p, work, rows.own[half]), factor);
    if (HAS_SCALES) factor *= p.v_scale.of(work.unit);
    store_results(p, work, rows.own[half], first + lane() / 4 + 8 * half, lse, [&](auto *row, bool is_real) {
      store_row(row + share * WIDTH, out, half, factor, is_real, p.common.problem.d_v - share * WIDTH);
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    serving(const __grid_constant__ ServingParams p) {
  const u32 key_heads = p.common.tiling.units;
  u32 ticket = blockIdx.x;
  SplitSequence sequence;
  if (p.lists.of_work_tiles) {
    if (ticket >= p.common.schedule.header->tiles * key_heads) return;
    ticket = p.lists.counts->mixture.ticket(ticket);
    sequence = p.lists.of_work_tiles[ticket / key_heads];
  } else {
    const InlineSchedule step(p, threadIdx.x < 32);
    if (ticket >= step.entries * key_heads) return;
    sequence = step.own;
  }
  attend(p, smem_storage<SharedStorage>(), split_work_tile(p, sequence, ticket));
}
