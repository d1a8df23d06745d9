// What either backward does once for each row of Q.

#pragma once

#include "../common/padding.cuh"
#include "../common/row_stats.cuh"
#include "../schedule/q_tile.cuh"
#include "gemm.cuh"

// The statistics of the thread's two rows. With `stores`, the dK/dV kernel gets them too.
INLINE void find_stats(RowStats (&stats)[2], const Params &p, const WorkTile &work, const QTile &rows,
                       bool stores) {
  const int d = p.problem.d_v;
  const GmemRows dout = query_rows(p.dout, work, rows.head, d), out = query_rows(p.out, work, rows.head, d);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = rows.of_thread(half), columns = row < work.sequence.q_len ? d : 0;
    float sum = 0;
    UNROLL
    for (int n = 0; n < used(HEAD_DIM_V); n += 32) {
      const int chunk = n / 8 + lane() % 4;
      const auto of = [&](const GmemRows &x) {
        return 8 * chunk < columns ? __ldg(reinterpret_cast<const uint4 *>(x.row(row)) + chunk) : uint4{};
      };
      sum += dot(of(dout), of(out));
    }
    stats[half] = RowStats::start(p, work, rows.head, row);
    stats[half].delta += quad_sum(sum);
    if (stores && rows.row < work.sequence.q_len && !thread_column())
      RowStats::unpacked(p)[padded_row(p.problem, work, rows.head, row)] = stats[half];
  }
}

INLINE void clear_dq_padding(const Params &p) {
  on_every_warp_for_padding_rows(p, p.schedule, p.problem.rows,
                                 [&](int entry, int row) { clear_dq(p, entry, row); });
}
