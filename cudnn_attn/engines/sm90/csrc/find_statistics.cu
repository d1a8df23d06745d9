// Comes before a backward whose own kernels do not find the rows' statistics. An item is
// STATISTIC_ROWS queries of one head. It also zeroes dq's sums, if there are any.

#include "statistics.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) find_statistics(const __grid_constant__ Params p) {
  constexpr int LANES = 8, ROWS = THREADS / LANES;  // that share a row, and rows at a time
  const int count = count_items<QUERIES>(p);
  for (u32 ticket = blockIdx.x; ticket < count; ticket += gridDim.x) {
    const Work work = item<QUERIES>(p, ticket);
    RowStatistics statistics[STATISTIC_ROWS / ROWS];
    float sums[STATISTIC_ROWS / ROWS] = {};
    UNROLL for (int n = 0; n < STATISTIC_ROWS / ROWS; ++n) {
      const int row = work.start + n * ROWS + threadIdx.x / LANES;
      const i64 first = p.problem.out.of(work.entry, work.sequence.q_start + row, work.unit);
      statistics[n] = RowStatistics::start(p, work, work.unit, row);
      UNROLL for (int slab = 0; slab < (HEAD_SIZE_V + 63) / 64; ++slab) {
        const int column = 64 * slab + threadIdx.x % LANES * 8;
        const bool real = row < work.sequence.q_len && column < p.problem.d_v;
        const auto read = [&](const Element *x) { return real ? __ldg(reinterpret_cast<const uint4 *>(x + first + column)) : uint4{}; };
        sums[n] += dot(read(p.tensors.out), read(p.tensors.dout));
      }
    }
    if (p.tensors.dq_sums) {
      float *const first = p.tensors.dq_sums + padded_row(p.problem, work, work.unit, work.start) * HEAD_SIZE;
      UNROLL for (int i = 0; i < STATISTIC_ROWS * HEAD_SIZE / 4; i += THREADS) reinterpret_cast<float4 *>(first)[i + threadIdx.x] = {};
    }
    UNROLL for (int n = 0; n < STATISTIC_ROWS / ROWS; ++n) {
      const float four = quad_sum(sums[n]);
      statistics[n].delta += four + __shfl_xor_sync(~0u, four, 4);
      if (threadIdx.x % LANES == 0) statistics[n].store(p, work, work.unit, work.start + n * ROWS + threadIdx.x / LANES);
    }
  }
}
