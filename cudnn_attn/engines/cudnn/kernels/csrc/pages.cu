// The page tables of a prefill over a paged cache.

#include "../../../../kernels/csrc/common.cuh"

struct Pool {
  int *table;         // (declared, width)
  Rows pages, spare;  // `spare.data` may be null
  i64 chunks;
  i64 first, spare_first, spare_step;  // the graph's numbers for page 0 of each, and between spares
};

struct Stage {
  Pool pools[2];                // k and v
  const int *lens_q, *lens_kv;  // clamped, for all the declared sequences
  i64 width, heads, spares;     // `spares` pages for each sequence
  Band band;
  PageTable table;
};

// cuDNN reads whole tiles, and the arithmetic that hides their excess can keep a NaN. So a table
// names only pages whose keys are all seen, and spare pages with zeros for the others. Those stand
// for the last page, the one where the window starts and the one where the sink tokens end.
// A row of CTAs serves each sequence, half of them for each pool.
extern "C" __global__ void __launch_bounds__(THREADS) stage_pages(const __grid_constant__ Stage p) {
  const Pool &pool = p.pools[blockIdx.y % 2];
  const i64 i = blockIdx.x, page = p.table.size, length = p.lens_kv[i], sinks = p.band.sinks;
  const i64 begin = clamp(p.band.low + (p.band.per_sequence_offset ? length - p.lens_q[i] : 0), 0, length);
  const i64 last = max(length - 1, 0LL) / page, front = min(begin / page, last), back = sinks / page;
  const i64 thread = blockIdx.y / 2 * THREADS + threadIdx.x, threads = gridDim.y / 2 * THREADS;
  const int spares = !length || !pool.spare.data ? 0 : begin > sinks ? p.spares : 1;
  for (i64 j = thread; j < min(p.width, last + 2 + 512 / page); j += threads) {
    const bool unseen = sinks <= j * page && j < front;
    const int spare = j >= last || unseen ? 0 : j == front ? 1 : j == back ? 2 : spares;
    const i64 real = unseen ? (sinks ? 0 : front) : min(j, last);
    pool.table[i * p.width + j] = spare < spares ? pool.spare_first + (i * p.spares + spare) * pool.spare_step
                                                 : pool.first + (length ? p.table.at(i, real) : 0);
  }
  for (int spare = 0; spare < spares; ++spare) {
    const i64 entry = spare == 0 ? last : spare == 1 ? front : back;
    const bool is_seen = entry * page < length && (entry * page < sinks || entry >= front);
    const char *const from =
        pool.pages.data + p.table.at(i, min(entry, last), is_seen) * pool.pages.batch_stride;
    char *const to = pool.spare.data + (i * p.spares + spare) * pool.spare.batch_stride;
    for (i64 n = thread; n < page * p.heads * pool.chunks; n += threads) {
      const i64 row = n / pool.chunks, slot = row / p.heads, head = row % p.heads, key = entry * page + slot;
      const i64 at = slot * pool.pages.token_stride + head * pool.pages.head_stride + n % pool.chunks * 16;
      const bool seen = key < length && (key < sinks || key >= begin);
      *(uint4 *)(to + at) = seen ? *(const uint4 *)(from + at) : uint4{};
    }
  }
}
