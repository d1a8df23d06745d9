// Reads and clamps a serving step's lengths, chooses how to split each sequence's keys, and lists
// the items.

#include "listing.cuh"
#include "splits.cuh"

struct SplitPlan {
  Schedule schedule;
  SplitLists lists;
  SeqlenInfo seqs;
  int rows, group, key_heads;  // `rows` are a tile's
  int block, widest;           // keys in a block, and that a tile can see
  int slots;                   // blocks that run at once
  int shortest, most_partials;  // blocks of keys in a split, and entries in `of_partials`
};

struct Totals {
  u64 queries, tiles, blocks;
  u32 longest;

  // How many blocks of keys an item may have. Few tiles are cut so that the items just fill the GPU
  // once. Many are cut only if the longest would leave most of the GPU waiting for it.
  INLINE u32 limit(const SplitPlan &p) const {
    const float work = float(blocks) * p.key_heads, items = float(tiles) * p.key_heads, fair = work / p.slots;
    const float wanted = 2 * items <= p.slots ? work / (p.slots - items) : longest <= 1.4f * fair ? longest : fair / 2;
    // A split sequence has fewer than twice `blocks / limit` entries.
    return ceilf(fminf(fmaxf(fmaxf(wanted, p.shortest), 2.f * blocks / p.most_partials), 1e9f));
  }
};

INLINE u64 warp_sum(u64 x) {
  UNROLL for (int step = 1; step < 32; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS) plan_splits(const __grid_constant__ SplitPlan p) {
  __shared__ Classes classes;
  __shared__ Totals of_warps[THREADS / 32];
  __shared__ u32 partials;
  let_next_kernel_start(), classes.clear();
  if (threadIdx.x == 0) partials = 0;
  const auto tiles_of = [&](const Sequence &x) { return ceil_div(x.q_len * p.group, p.rows); };
  const auto blocks_of = [&](const Sequence &x) { return x.q_len ? max(ceil_div(min(x.kv_len, p.widest), p.block), 1) : 0; };

  Sequences sequences{p.seqs};
  Totals totals = {};
  sequences.for_each([&](const Sequence &x) {
    totals.queries += x.q_len, totals.tiles += tiles_of(x), totals.blocks += u64(tiles_of(x)) * blocks_of(x);
    totals.longest = max(totals.longest, blocks_of(x));
    if (x.number < p.seqs.count) p.schedule.begin[x.number] = x.q_start, p.schedule.end[x.number] = x.q_start + x.q_len;
  });
  of_warps[threadIdx.x / 32] = {warp_sum(totals.queries), warp_sum(totals.tiles), warp_sum(totals.blocks),
                                __reduce_max_sync(~0u, totals.longest)};
  __syncthreads(), totals = {};
  for (const Totals &x : of_warps) {
    totals = {totals.queries + x.queries, totals.tiles + x.tiles, totals.blocks + x.blocks, max(totals.longest, x.longest)};
  }

  const u32 limit = totals.limit(p);
  NO_UNROLL for (int pass = 0; pass < 2; ++pass) {  // the first counts each class's entries
    sequences.for_each([&](const Sequence &x) {
      SplitSequence split = {x, max(ceil_div(blocks_of(x), limit), 1)};
      const int entries = tiles_of(x) * split.splits;
      split.first_tile = classes.add(blocks_of(x) / split.splits, entries);
      if (pass == 0) return;
      if (split.splits > 1) split.first_partial = atomicAdd(&partials, entries);
      repeat_entry(p.lists.of_items, split, split.first_tile, entries);
      repeat_entry(p.lists.of_partials, split, split.first_partial, split.splits > 1 ? entries : 0);
    });
    if (pass == 1) break;
    const int entries = classes.accumulate();
    const Side &q = p.seqs.q;
    if (threadIdx.x == 0) *p.schedule.header = {entries, i64(totals.queries) < q.rows * (q.packed ? 1 : p.seqs.count)};
  }
  __syncthreads();
  if (threadIdx.x == 0) *p.lists.counts = {0, partials};
}
