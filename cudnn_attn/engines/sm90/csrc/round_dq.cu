// Comes after a backward of one pass: scales dq's fp32 sums, and rounds them into dq.

#include "dq_sums.cuh"
#include "padding.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) round_dq(const __grid_constant__ Params p) {
  const Problem &problem = p.problem;
  const Piece piece = {int(threadIdx.x / 128)};
  const int count = count_items<QUERIES>(p);
  for (u32 ticket = blockIdx.x; ticket < count; ticket += gridDim.x) {
    const Work work = item<QUERIES>(p, ticket);
    const PieceValues &sums = *piece.in_global(p, work, work.unit, work.start);
    float dq[32];
    UNROLL for (int i = 0; i < 8; ++i) {
      const float4 four = sums.of_threads[i][threadIdx.x % 128];
      dq[4 * i] = four.x, dq[4 * i + 1] = four.y, dq[4 * i + 2] = four.z, dq[4 * i + 3] = four.w;
    }
    const int row = work.start + piece.first_row();
    const i64 offset = problem.dq.of(work.entry, work.sequence.q_start + row, work.unit) + piece.first_column();
    const Destination to = {offset, problem.dq.token, work.sequence.q_len - row, problem.d - piece.first_column()};
    to.store(p.tensors.dq, dq, {problem.scale, problem.scale});
  }
  constexpr int WARPS = THREADS / 32;
  for_padding_rows(p, p.schedule, problem.rows, WARPS * blockIdx.x + threadIdx.x / 32, WARPS * gridDim.x, [&](int entry, int row) {
    clear_row(p.tensors.dq, problem.dq, entry, row, problem.heads, problem.d);
  });
}
