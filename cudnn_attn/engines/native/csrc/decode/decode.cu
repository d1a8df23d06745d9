// Decode, and any serving step with few rows, in one launch. decode/scheduler.cuh divides the work.
//
// Each warp streams KV blocks through its own cp.async pipeline, which keeps prefetching across tiles. An FP8
// cache is converted in registers.

#include "../common/padding.cuh"
#include "../kv/combine.cuh"
#include "../kv/token_scales.cuh"
#include "../score/dots_to_scores.cuh"
#include "../score/tree_mask.cuh"
#include "gemm.cuh"
#include "scheduler.cuh"

struct Stage {
#if V_IN_K || SHARES_ROWS
  union {
    KeyTile k;
    ValueTile v;
  };
#else
  KeyTile k;
  ValueTile v;
#endif
#if HEAD_DIM > 512
  RopeTile rope;
#endif
};

// A warp's result, in a tile's epilogue.
struct Output {
  float4 fours[ROWS][WIDTH / 4];

  INLINE float4 &four(int row, int number) { return fours[row][number ^ row % 8 * 2]; }
};

struct SharedStorage {
#if HEAD_DIM > 256
  struct {
    Stage cache;
  } stages[WARPS][STAGES];
  union {
    PartialDots dots;
    Output out;
  } scratch[WARPS];

  INLINE Output &out(int warp, int) { return scratch[warp].out; }
#else
  union {
    Stage cache;
    Output out;
  } stages[WARPS][STAGES];

  // It takes the stage that the warp has just consumed.
  INLINE Output &out(int warp, int stage) { return stages[warp][stage].out; }
#endif
  float lses[WARPS][ROWS];
  DecodeList list;
};

// Prefetches a warp's KV blocks, and reads the page table one block further ahead.
struct Loader {
  const ServingParams &p;
  SharedStorage &smem;
  const Range &range;
  int step, stage = 0;
  int loaded = 0;  // blocks that are in flight or in smem
  DecodeTile tile;
  KvLocator<SHARES_ROWS ? 4 : 8> finder;
  KvRow place;

  INLINE Loader(const ServingParams &p, SharedStorage &smem, const Range &range, const DecodeTile &first)
      : p(p),
        smem(smem),
        range(range),
        step(max(range.first, first.first_step)),
        tile(first),
        finder(p, tile),
        place(finder.find(p, tile.block(step))) {}

  INLINE void prefetch_queries() const {
    const u32 number = threadIdx.x / 4, line = threadIdx.x % 4;
    const char *const row =
        find_query(p.q, tile, PackGqaRow(p.common.problem, tile.unit, tile.start + number));
    if (row && number < ROWS && 64 * line < p.common.problem.d >> IS_FP8) prefetch_to_l2(row + 128 * line);
  }

  INLINE void load_next() {
    if (step < range.past && __any_sync(~0u, place.token != NO_ROW)) {
      auto &to = smem.stages[warp()][stage].cache;
      const auto [key, value] = place.rows(p);
      const auto load = [&](auto &tile, NumberedRows rows, u32 found, int d, bool is_values) {
        if constexpr (SHARES_ROWS) {
          gather_chunks<BLOCK, 64, 4>(rows, found, false, d, [&](int iteration, int) {
            return &tile.chunk(lane() / 4, first_chunk(is_values, lane() / 4) + lane() % 4) + 64 * iteration;
          });
        } else {
          const int first = slice() * WIDTH;  // in FP8, if it is not 0
          gather(tile, {rows.first + first, rows.unit}, found, false, (d - first) / IN_A_COLUMN);
        }
      };
      load(to.k, finder.keys, key, p.common.problem.d, false);
      if (!V_IN_K) load(to.v, finder.values, value, p.common.problem.d_v, true);
#if HEAD_DIM > 512
      const int column = ROPE_FROM + slice() * ROPE_WIDTH;
      cp_async(to.rope[GatherLayout<BLOCK, 8>::row_to_find()],
               finder.keys.first + u64(key) * finder.keys.unit + column,
               key != NO_ROW && column < p.common.problem.d);
#endif
    }
    cp_async_commit();
    ++loaded;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    const bool is_next = ++step == tile.past_step;
    step += is_next * TILE_OVERHEAD;
    if (step >= range.past) return;
    if (is_next) {
      tile = smem.list.tile_at(p, step, tile.unit, tile.sequence.number);
      finder = {p, tile};
      prefetch_queries();
    }
    place = finder.find(p, tile.block(step));
  }
};

// Calls `visit(row, column)` for each float4 of a tile's output, spread over the CTA's threads.
template <class Visit>
INLINE void for_each_four(const Problem &problem, const DecodeTile &tile, Visit visit) {
  NO_UNROLL
  for (u32 i = threadIdx.x; i < tile.rows(problem) * (HEAD_DIM_V / 4); i += THREADS) {
    if (const int column = 4 * i % HEAD_DIM_V; column < problem.d_v) visit(4 * i / HEAD_DIM_V, column);
  }
}

// Stream-K fix-up. A tile may span several CTAs' ranges. Each writes a partial result, and the last CTA
// combines them after its other work. So a CTA waits only for CTAs that were launched before it.
//
// A flag equals `ready` from when its CTA's partial is written until that is combined. `ready` is a random
// number, so the workspace needs no memset.
struct Partials {
  const ServingParams &p;
  const Range &range;

  INLINE u32 block_of(int number) const {
    return blockIdx.x + (number - range.number) * p.common.tiling.units;
  }
  INLINE u32 row_of(int number, bool goes_on, int row) const {
    return (2 * block_of(number) + goes_on) * u32(p.partial_rows) + row;
  }

  INLINE void store(const SplitCombiner &merged, bool goes_on, int row, int column) const {
    const u32 at = row_of(range.number, goes_on, row);
    *reinterpret_cast<float4 *>(p.partial_outs + at * p.common.problem.d_v + column) = merged.mean();
    if (column == 0) p.partial_lses[at] = merged.lse();
  }

  // A wide tile has few partials and many float4s for each thread, so the loads of several rows are in
  // flight.
  INLINE void merge_rows(const DecodeTile &tile, int first, int others) const {
    constexpr int FOURS = HEAD_DIM_V / 4, STEP = THREADS / FOURS, AT_ONCE = 8;
    const Problem &problem = p.common.problem;
    const int rows = tile.rows(problem), column = threadIdx.x % FOURS * 4;
    NO_UNROLL
    for (int start = threadIdx.x / FOURS; start < rows && column < problem.d_v; start += AT_ONCE * STEP) {
      SplitCombiner merged[AT_ONCE];
      NO_UNROLL
      for (int from = 0; from <= others; from += 3) {
        UNROLL
        for (int n = 0; n < AT_ONCE; ++n) {
          const int row = min(start + n * STEP, rows - 1);
          merged[n].add_some<3>(p, from, others + 1, column,
                                [&](int i) { return row_of(first + i, i < others, row); });
        }
      }
      UNROLL
      for (int n = 0; n < AT_ONCE; ++n) {
        if (const int row = start + n * STEP; row < rows)
          merged[n].store(p.common, tile.sequence, PackGqaRow(problem, tile.unit, tile.start + row), column);
      }
    }
  }

  INLINE void merge(const DecodeTile &tile) const {
    const int first = u32(tile.first_step) / range.steps, others = range.number - first;
    NO_UNROLL
    for (int i = threadIdx.x; i < others; i += THREADS) {
      u64 *const flag = p.flags + block_of(first + i);
      while (load_acquire(flag) != p.ready) continue;
      *flag = 0;
    }
    __syncthreads();
    if constexpr (IS_SLICED) return merge_rows(tile, first, others);
    constexpr int AT_ONCE = 17;  // so that the 33 ranges of 8 KV heads take two rounds
    for_each_four(p.common.problem, tile, [&](int row, int column) {
      SplitCombiner merged;
      merged.add_partials<AT_ONCE>(p, others + 1, column,
                                   [&](int i) { return row_of(first + i, i < others, row); });
      merged.store(p.common, tile.sequence, PackGqaRow(p.common.problem, tile.unit, tile.start + row),
                   column);
    });
  }
};

// The epilogue: combines the teams' results. `stage` is the one that was consumed last.
INLINE void finish_tile(const ServingParams &p, SharedStorage &smem, const Range &range,
                        const DecodeTile &tile, int stage) {
  const bool goes_on = tile.past_step > range.past, is_whole = tile.first_step >= range.first && !goes_on;
  __syncthreads();
  for_each_four(p.common.problem, tile, [&](int row, int column) {
    float4 outs[TEAMS];
    float lses[TEAMS];
    UNROLL
    for (int i = 0; i < TEAMS; ++i) {
      const int owner = i * TEAM_WARPS + IS_SLICED * column / WIDTH;
      outs[i] = smem.out(owner, stage).four(row, u32(column) % WIDTH / 4);
      lses[i] = smem.lses[owner][row];
    }
    SplitCombiner merged;
    merged.add(outs, lses);
    if (is_whole)
      merged.store(p.common, tile.sequence, PackGqaRow(p.common.problem, tile.unit, tile.start + row),
                   column);
    else
      Partials{p, range}.store(merged, goes_on, row, column);
  });
  __syncthreads();
  if (goes_on && threadIdx.x == 0) store_release(p.flags + blockIdx.x, p.ready);
}

INLINE void mainloop(const ServingParams &p, SharedStorage &smem, const Range &range) {
  DecodeTile tile = smem.list.tile_at(p, range.first, range.key_head, 0);
  if (tile.first_step >= range.past) return;
  const bool merges = tile.first_step < range.first && tile.past_step <= range.past;
  const DecodeTile first = tile;
  Loader loader(p, smem, range, tile);
  for (int step = loader.step, stage = STAGES - 1;;
       tile = smem.list.tile_at(p, step, tile.unit, tile.sequence.number)) {
    const PackGqaTile rows(p.common.problem, tile, tile.start, ROWS, lane() / 4);
    const bool has_sink = p.common.tensors.sink_logits && step == tile.first_step && team() == 0;
    float sinks[2];
    UNROLL
    for (int half = 0; half < 2; ++half)
      sinks[half] = has_sink ? p.common.tensors.sink_logits[rows.own[half].head] : -INFINITE;
    const float v_scale = HAS_SCALES ? p.v_scale.of(tile.unit) : 1;
    const Queries queries(p, tile, rows, tile.rows(p.common.problem));
    const PackGqaScores rule(p, tile, rows, queries.scales);
    const TreeMask band(p, tile, rows, rule);
    auto softmax = serving_softmax(p, tile);
    int stray = 0, buffer = 0;
    float out[WIDTH / 2] = {};
    NO_UNROLL
    for (; step < min(tile.past_step, range.past); ++step) {
      NO_UNROLL
      while (loader.loaded < STAGES) loader.load_next();
      --loader.loaded;
      if (HAS_TOKEN_SCALES) softmax.load_scales(tile.block(step));
      cp_async_wait<STAGES - 1>();
      __syncwarp();
      stage = stage == STAGES - 1 ? 0 : stage + 1;
      const KvBlock block = tile.block(step);
      if (block.first >= block.past) continue;
      auto &cache = smem.stages[warp()][stage].cache;
      const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(0, block);
      float scores[BLOCK / 2] = {};
      u32 probs[BLOCK / 4];
      queries.gemm_qk(scores, cache.k);
#if HEAD_DIM > 512
      queries.gemm_rope(scores, cache.rope);
#endif
#if HEAD_DIM > 256
      all_reduce(scores, buffer ^= 1, [&](int number) -> PartialDots & { return smem.scratch[number].dots; });
#endif
      softmax.scale_dots(scores);
      finish_scores<true>(scores, rule, band, block, true, {}, mask_and_bias, stray);
      softmax.step(probs, scores, {LOG2_E / UNIT, LOG2_E / UNIT}, out);
      gemm_pv(out, probs, cache.v);
      __syncwarp();
    }
    if constexpr (CHECKS_INDICES) p.common.extras.program.report(stray);
    if (IS_SLICED) sync_team();  // the output overwrites the partial q.k
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane() / 4 + 8 * half;
      if (8 * half >= tile.rows(p.common.problem)) break;
      rule.report_max_score(softmax, half);
      float factor;
      smem.lses[warp()][row] = softmax.finish(half, sinks[half], factor);
      store_output(out, half, factor * v_scale,
                   [&](int number) -> float4 & { return smem.out(warp(), stage).four(row, number); });
    }
    finish_tile(p, smem, range, tile, stage);
    if ((step += TILE_OVERHEAD) >= range.past) break;
  }
  if (merges) Partials{p, range}.merge(first);
}

// Prefetches the start of each row of the page table into L2 while the lengths are being read.
INLINE void prefetch_table(const SeqlenInfo &seqs) {
  const PageTable &table = seqs.table;
  const u32 number = lane() * gridDim.x + blockIdx.x, sequence = number % u32(seqs.count),
            entry = number / u32(seqs.count) * 16;
  if (entry * table.size >= seqs.kv.rows) return;
  const i64 at = sequence * table.row_stride + entry * table.entries.stride;
  prefetch_to_l2(static_cast<const int *>(table.entries.data) + (at << table.entries.wide));
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    decode(const __grid_constant__ ServingParams p) {
  SharedStorage &smem = smem_storage<SharedStorage>();
  if (warp() == WARPS - 1 && p.seqs.table.size) prefetch_table(p.seqs);
  DecodeList &list = smem.list;
  const Range range(p, list.fill(p));
  if (range.first < range.past) mainloop(p, smem, range);
  clear_padding(p.common, {&list.header, list.begin, list.end});
}
