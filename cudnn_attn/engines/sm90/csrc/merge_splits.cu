// Comes after a serving step's forward: merges each row's splits by their LSEs, in a fixed order, and
// clears the rows that belong to no sequence. The block of each split takes a share of its tile's rows.

#include "merged.cuh"
#include "padding.cuh"

// `number` counts the entries of `of_partials` and their key heads.
INLINE void merge_share(const ServingParams &p, const SplitSequence &sequence, u32 number) {
  const Problem &problem = p.common.problem;
  const u32 key_heads = p.common.tiling.units, fours = problem.d_v / 4;
  const SplitTile tile(p, sequence, number / key_heads - sequence.first_partial, number % key_heads);
  const int rows = min(sequence.q_len * problem.group - tile.first_row, p.common.tiling.tokens);
  const int share = ceil_div(rows, sequence.splits), past = min(share * (tile.split + 1), rows) * fours;
  wait_for_earlier_kernel();
  NO_UNROLL for (int i = share * tile.split * fours + threadIdx.x; i < past; i += THREADS) {
    const int row = i / fours, column = i % fours * 4;
    const auto row_of = [&](int split) { return u32(tile.partial) + (split - tile.split) * tile.partial_step + row; };
    Merged merged;
    if (sequence.splits <= 4) merged.add_partials<4>(p, sequence.splits, column, row_of);
    else merged.add_partials<16>(p, sequence.splits, column, row_of);
    merged.store(p.common, sequence, PackedRow(problem, number % key_heads, tile.first_row + row), column);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_splits(const __grid_constant__ ServingParams p) {
  const u32 key_heads = p.common.tiling.units;
  const bool is_small = !p.lists.counts;
  const SmallStep step = is_small ? SmallStep(p) : SmallStep();
  if (!is_small) wait_for_earlier_kernel();
  const u32 count = (is_small ? step.entries() : p.lists.counts->partials) * key_heads;
  NO_UNROLL for (u32 number = blockIdx.x; number < count; number += gridDim.x) {
    const SplitSequence sequence = is_small ? step.entry(number / key_heads) : p.lists.of_partials[number / key_heads];
    if (sequence.splits > 1) merge_share(p, sequence, number);
  }
  wait_for_earlier_kernel(), clear_padding(p.common, p.common.schedule);
}
