// Runs before the fused backward: zeroes its counters and dQ's padding rows.

#include "../../common/padding.cuh"
#include "progress.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) init_fused(const __grid_constant__ Params p) {
  const Problem &problem = p.problem;
  const u32 thread = THREADS * blockIdx.x + threadIdx.x, threads = THREADS * gridDim.x;
  Progress &progress = Progress::of(p);
  if (thread == 0) progress.tiles = progress.preprocessing = 0;
  NO_UNROLL
  for (u32 i = thread; i < problem.sequences * problem.heads; i += threads) progress.of_heads[i] = {};
  NO_UNROLL
  for (i64 i = thread; p.tensors.dq_turns && i < problem.heads * problem.stats_rows / 32; i += threads)
    p.tensors.dq_turns[i] = 0;
  for_padding_rows(p, p.schedule, problem.rows, thread / 32, threads / 32,
                   [&](int entry, int row) { clear_dq(p, entry, row); });
  griddep_wait();  // for schedule/split_tiles.cu, which runs beside it
}
