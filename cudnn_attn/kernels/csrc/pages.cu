// The page tables of a prefill over a paged cache.

#include "common.cuh"

struct Pool {
  int *table;        // (declared, width)
  Rows pages, spare;  // `spare.data` may be null
  i64 chunks;
  i64 first, spare_first, spare_step;  // the graph's numbers for page 0 of each, and between spares
};

struct Stage {
  Pool pools[2];       // k and v
  const int *lens_kv;  // clamped, for all the declared sequences
  i64 width, heads;
  PageTable table;
};

// cuDNN reads whole tiles, and the arithmetic that hides their excess can keep a NaN. So a
// sequence's last page is copied to a spare one with zeros in its tail, and every later entry of
// its table names that page. A row of blocks serves each sequence, half of them for each pool.
extern "C" __global__ void __launch_bounds__(THREADS) stage_pages(const __grid_constant__ Stage p) {
  const Pool &pool = p.pools[blockIdx.y % 2];
  const i64 i = blockIdx.x, page = p.table.size, length = p.lens_kv[i];
  const i64 last = max(length - 1, 0LL) / page, thread = blockIdx.y / 2 * THREADS + threadIdx.x;
  const i64 threads = gridDim.y / 2 * THREADS;
  const bool copied = length && pool.spare.data;
  for (i64 j = thread; j < min(p.width, last + 2 + 512 / page); j += threads) {
    const i64 entry = pool.first + (length ? p.table.at(i, min(j, last)) : 0);
    pool.table[i * p.width + j] = copied && j >= last ? pool.spare_first + i * pool.spare_step : entry;
  }
  if (!copied) return;
  const char *const from = pool.pages.data + p.table.at(i, last) * pool.pages.batch_stride;
  char *const to = pool.spare.data + i * pool.spare.batch_stride;
  for (i64 n = thread; n < page * p.heads * pool.chunks; n += threads) {
    const i64 row = n / pool.chunks, key = row / p.heads, head = row % p.heads;
    const i64 at = key * pool.pages.token_stride + head * pool.pages.head_stride + n % pool.chunks * 16;
    *(uint4 *)(to + at) = last * page + key < length ? *(const uint4 *)(from + at) : uint4{};
  }
}
