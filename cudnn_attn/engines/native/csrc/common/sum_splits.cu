// The reduction after a backward whose KV tiles were split: sums the fp32 partials of dK and dV in a fixed
// order, and converts them. Each split gets a CTA, which takes a share of its tile.

#include "dkv_epilogue.cuh"

INLINE void sum_share(const Params &p, const KvWorkTile &work) {
  const Problem &problem = p.problem;
  const QSplit &split = work.split;
  const Partials layout(p);
  const u32 fours = layout.row / 4, all = min(work.sequence.kv_len - work.start, p.tiling.tokens) * fours;
  const u32 share = ceil_div(all, split.count), past = min(share * (split.number + 1), all);
  const auto *const parts = reinterpret_cast<const float4 *>(layout.of_slot(p, split.slot - split.number));
  griddep_wait();
  NO_UNROLL
  for (u32 i = share * split.number + threadIdx.x; i < past; i += THREADS) {
    const int row = i / fours, within = 4 * (i - row * fours);
    const bool is_dv = within >= layout.of_dk;
    const int column = within - is_dv * layout.of_dk + work.slice() * Partials::WIDEST;
    if (column >= (is_dv ? problem.d_v : problem.d)) continue;
    float4 sum = {};
    _Pragma("unroll 4")
    for (int n = 0; n < split.count; ++n) {
      const float4 part = parts[n * p.tiling.tokens * fours + i];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const i64 offset = (is_dv ? problem.dv : problem.dk)
                           .of(work.entry, work.sequence.kv_start + work.start + row, work.key_head());
    Element *const to = (is_dv ? p.tensors.dv : p.tensors.dk) + offset + column;
    *reinterpret_cast<uint2 *>(to) = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_splits(const __grid_constant__ Params p) {
  NO_UNROLL
  for (u32 slot = blockIdx.x; slot < p.splits.counts->slots; slot += gridDim.x) {
    const QSplit split = p.splits.of_slots[slot];
    sum_share(p, {work_tile<KEYS>(p, split.ticket), split});
  }
  griddep_wait();
}
