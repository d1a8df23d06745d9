// A serving step's scheduling kernel: checks the lengths, chooses each sequence's KV splits, and lists the
// work tiles.

#include "split_kv.cuh"

struct SplitListing {
  Schedule schedule;
  SplitLists lists;
  SeqlenInfo seqs;
  SplitRule rule;
};

struct Totals {
  u64 queries, tiles, blocks;
  u32 longest;
};

// In the order of the list. Only tiles of medium length are interleaved: long ones must start early, and
// short ones fill the tail.
enum Kind { LONG, COMPUTING, STREAMING, SHORT, KINDS };

INLINE u64 warp_sum(u64 x) {
  UNROLL
  for (int step = 1; step < 32; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    schedule_splits(const __grid_constant__ SplitListing p) {
  __shared__ LengthBuckets classes;
  __shared__ Totals of_warps[THREADS / 32];
  __shared__ u32 partials, of_kinds[KINDS];
  griddep_launch_dependents();
  classes.clear();
  if (threadIdx.x == 0) partials = 0;
  if (threadIdx.x < KINDS) of_kinds[threadIdx.x] = 0;
  const SplitRule &rule = p.rule;

  Sequences<> sequences{p.seqs};
  Totals totals = {};
  sequences.for_each([&](const Sequence &x) {
    totals.queries += x.q_len;
    totals.tiles += rule.tiles(x);
    totals.blocks += u64(rule.tiles(x)) * rule.blocks(x);
    totals.longest = max(totals.longest, rule.blocks(x));
    if (x.number < p.seqs.count) {
      p.schedule.begin[x.number] = x.q_start;
      p.schedule.end[x.number] = x.q_start + x.q_len;
    }
  });
  of_warps[threadIdx.x / 32] = {warp_sum(totals.queries), warp_sum(totals.tiles), warp_sum(totals.blocks),
                                __reduce_max_sync(~0u, totals.longest)};
  __syncthreads();
  totals = {};
  for (const Totals &x : of_warps) {
    totals = {totals.queries + x.queries, totals.tiles + x.tiles, totals.blocks + x.blocks,
              max(totals.longest, x.longest)};
  }

  const u32 limit = rule.limit(totals.tiles, totals.blocks, totals.longest);
  const float fair = __fdividef(totals.blocks * rule.key_heads, rule.slots);
  NO_UNROLL
  for (int pass = 0; pass < 2; ++pass) {  // a counting sort: count, then place
    sequences.for_each([&](const Sequence &x) {
      SplitSequence split = rule.split(x, limit);
      const int entries = rule.tiles(x) * split.splits;
      const int length = rule.blocks(x) / split.splits;
      const Kind kind = 3 * length > fair    ? LONG
                        : 32 * length < fair ? SHORT
                        : rule.tiles(x) > 1  ? COMPUTING
                                             : STREAMING;
      split.first_tile = classes.add(kind <= COMPUTING ? 32 * length : length, entries);
      if (pass == 0 && entries) atomicAdd(&of_kinds[kind], entries * rule.key_heads);
      if (pass == 0) return;
      if (split.splits > 1) split.first_partial = atomicAdd(&partials, entries);
      repeat_entry(p.lists.of_work_tiles, split, split.first_tile, entries);
      repeat_entry(p.lists.of_partials, split, split.first_partial, split.splits > 1 ? entries : 0);
    });
    if (pass == 1) break;
    const int entries = classes.accumulate();
    if (threadIdx.x == 0) *p.schedule.header = {entries, has_padding(p.seqs, p.seqs.q, totals.queries)};
  }
  __syncthreads();
  if (threadIdx.x == 0)
    *p.lists.counts = {0, partials,
                       Interleaving::of(of_kinds[LONG], of_kinds[COMPUTING], of_kinds[STREAMING])};
}
