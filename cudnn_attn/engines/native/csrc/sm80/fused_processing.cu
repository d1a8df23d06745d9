// The kernels before and after the fused backward. A CTA takes one Q work tile.

#include "dq_accum.cuh"
#include "q_rows.cuh"

// Finds the row statistics, and zeroes the dQ accumulator.
extern "C" __global__ void __launch_bounds__(THREADS) preprocess(const __grid_constant__ Params p) {
  if (blockIdx.x >= count_work_tiles<QUERIES>(p)) return;
  const WorkTile work = work_tile<QUERIES>(p, blockIdx.x);
  const QTile rows(p, work, warpgroup());
  if (rows.row >= work.sequence.q_len) return;
  RowStats stats[2];
  find_stats(stats, p, work, rows, true);
  float4 *const sums =
      reinterpret_cast<float4 *>(PaddedRows(p, work).dq_sums(p, rows.head, rows.row + warp_row()) - lane());
  UNROLL
  for (int i = 0; i < used(HEAD_DIM) / 8; ++i) sums[32 * i + lane()] = {};
}

INLINE void convert(const Params &p, const WorkTile &work) {
  const QTile rows(p, work, warpgroup());
  if (rows.row + warp_row() >= work.sequence.q_len) return;
  const float *const sums = PaddedRows(p, work).dq_sums(p, rows.head, rows.row + warp_row());
  float dq[HEAD_DIM / 2] = {};
  UNROLL
  for (int i = 0; i < used(HEAD_DIM) / 2; ++i) dq[i] = sums[32 * i];
  rows.in(p.problem.dq, work, 0, p.problem.d).store(p.tensors.dq, dq, {p.problem.scale, p.problem.scale});
}

// Scales the accumulator, and converts it to 16 bits.
extern "C" __global__ void __launch_bounds__(THREADS) postprocess(const __grid_constant__ Params p) {
  if (blockIdx.x < count_work_tiles<QUERIES>(p)) convert(p, work_tile<QUERIES>(p, blockIdx.x));
  clear_dq_padding(p);
}
