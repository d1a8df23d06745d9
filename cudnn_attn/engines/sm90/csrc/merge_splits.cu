// Comes after a serving step's forward: merges each row's splits by their LSEs, in a fixed order, and
// clears the rows that belong to no sequence. The block of each split takes a share of its tile's rows.

#include "padding.cuh"
#include "splits.cuh"

constexpr int WARPS = THREADS / 32;

// Four columns of one row, over the splits so far.
struct Merged {
  float4 out = {};
  float top = -1e37f, sum = 0;

  template <int N>
  INLINE void add(const float4 (&outs)[N], const float (&lses)[N]) {
    const float before = top;
    for (const float lse : lses) top = fmaxf(top, lse);
    const float kept = __expf(before - top);
    out = {out.x * kept, out.y * kept, out.z * kept, out.w * kept}, sum *= kept;
    UNROLL for (int i = 0; i < N; ++i) {
      const float weight = __expf(lses[i] - top);
      out.x += weight * outs[i].x, out.y += weight * outs[i].y, out.z += weight * outs[i].z, out.w += weight * outs[i].w;
      sum += weight;
    }
  }
};

// N splits are loaded at a time.
template <int N>
INLINE Merged merge(const ServingParams &p, i64 first, int step, int splits, int column) {
  Merged merged;
  NO_UNROLL for (int split = 0; split < splits; split += N) {
    float4 outs[N];
    float lses[N];
    UNROLL for (int i = 0; i < N; ++i) {
      const i64 row = first + i64(split + i) * step;
      const bool is_real = split + i < splits;
      lses[i] = is_real ? p.partial_lses[row] : -INFINITE;
      outs[i] = is_real ? *reinterpret_cast<const float4 *>(p.partial_outs + row * p.common.problem.d_v + column) : float4{};
    }
    merged.add(outs, lses);
  }
  return merged;
}

// `number` counts the entries of `of_partials` and their key heads.
INLINE void merge_share(const ServingParams &p, const SplitSequence &sequence, u32 number) {
  const Problem &problem = p.common.problem;
  const Tensors &tensors = p.common.tensors;
  const u32 key_heads = p.common.tiling.units, fours = problem.d_v / 4;
  const SplitTile tile(p, sequence, number / key_heads - sequence.first_partial, number % key_heads);
  const int rows = min(sequence.q_len * problem.group - tile.first_row, p.common.tiling.tokens);
  const int share = ceil_div(rows, sequence.splits), past = min(share * (tile.split + 1), rows) * fours;
  wait_for_earlier_kernel();
  NO_UNROLL for (int i = share * tile.split * fours + threadIdx.x; i < past; i += THREADS) {
    const int row = i / fours, column = i % fours * 4, entry = problem.packed ? 0 : sequence.number;
    const i64 first = tile.partial - i64(tile.split) * tile.partial_step + row;
    const Merged merged = sequence.splits <= 4 ? merge<4>(p, first, tile.partial_step, sequence.splits, column)
                                               : merge<16>(p, first, tile.partial_step, sequence.splits, column);
    const PackedRow at(problem, number % key_heads, tile.first_row + row);
    const float factor = merged.sum == 0 ? 0 : __frcp_rn(merged.sum);
    *reinterpret_cast<uint2 *>(tensors.out + problem.out.of(entry, sequence.q_start + at.query, at.head) + column) = {
        pack(merged.out.x * factor, merged.out.y * factor), pack(merged.out.z * factor, merged.out.w * factor)};
    if (tensors.lse && column == 0) {
      tensors.lse[problem.lse.of(entry, sequence.q_start + at.query, at.head)] = merged.top + __logf(merged.sum);
    }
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
  wait_for_earlier_kernel();
  for_padding_rows(p.common, p.common.problem.rows, WARPS * blockIdx.x + threadIdx.x / 32, WARPS * gridDim.x,
                   [&](int entry, int row) { clear_output(p.common, entry, row); });
}
