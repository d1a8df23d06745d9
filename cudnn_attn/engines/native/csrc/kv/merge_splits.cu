// The split-KV combine kernel: merges each row's partials by their LSEs, in a fixed order, and zeroes the
// padding rows. Each split gets some CTAs, which take a share of its tile.
//
// It is bound by the latency of each thread's dependent loads. So the whole grid shares the work, and several
// lanes share the splits of one float4.

#include "../common/padding.cuh"
#include "combine.cuh"

template <class T>
INLINE T load_from_l2(const T &from) {
  int fields[sizeof(T) / 4];
  UNROLL
  for (int i = 0; i < sizeof(T) / 4; ++i) fields[i] = __ldcg(reinterpret_cast<const int *>(&from) + i);
  T x;
  memcpy(&x, fields, sizeof(T));
  return x;
}

// `number` indexes the entries of `of_partials` and their KV heads.
INLINE void merge_share(const ServingParams &p, const SplitSequence &sequence, u32 number, u32 part,
                        u32 parts) {
  const Problem &problem = p.common.problem;
  const u32 key_heads = p.common.tiling.units, fours = problem.d_v / 4, splits = sequence.splits;
  const SplitTile tile(p, sequence, number / key_heads - sequence.first_partial, number % key_heads);
  const int all = min(sequence.q_len * problem.group - tile.first_row, p.common.tiling.tokens) * fours;
  const int share = ceil_div(all, splits * parts), first = share * (tile.split * parts + part),
            past = min(first + share, all);
  const int at_once = splits <= 8 ? 4 : 8,
            shift = min(32 - __clz((splits - 1) / at_once), 4);  // log2 of the lanes that share a float4
  const int own = threadIdx.x & (1 << shift) - 1, count = (splits - own - 1 >> shift) + 1;
  griddep_wait();
  NO_UNROLL
  for (int start = first + (threadIdx.x - lane() >> shift); start < past; start += THREADS >> shift) {
    const int i = start + (lane() >> shift), row = min(i, past - 1) / fours,
              column = min(i, past - 1) % fours * 4;
    const auto row_of = [&](int n) {
      return u32(tile.partial) + ((n << shift) + own - tile.split) * tile.partial_step + row;
    };
    SplitCombiner merged;
    at_once == 4 ? merged.add_partials<4>(p, count, column, row_of)
                 : merged.add_partials<8>(p, count, column, row_of);
    merged.join_lanes(1 << shift);
    if (i < past && !own)
      merged.store(p.common, sequence, PackGqaRow(problem, number % key_heads, tile.first_row + row), column);
  }
}

// The forward lets this kernel start once the lists are in L2, so only the partials need a wait.
extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    merge_splits(const __grid_constant__ ServingParams p) {
  const u32 key_heads = p.common.tiling.units, count = load_from_l2(p.lists.counts->partials) * key_heads;
  const u32 parts = max(gridDim.x / max(count, 1), 1);
  NO_UNROLL
  for (u32 i = blockIdx.x; i < count * parts; i += gridDim.x) {
    const u32 number = i / parts;
    const SplitSequence sequence = load_from_l2(p.lists.of_partials[number / key_heads]);
    if (sequence.splits > 1) merge_share(p, sequence, number, i % parts, parts);
  }
  griddep_wait();
  clear_padding(p.common, p.common.schedule);
}
