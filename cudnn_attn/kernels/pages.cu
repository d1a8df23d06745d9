// The page tables of a prefill over a paged cache.

struct Stage {
  int *k_table, *v_table;  // (declared, width)
  const int *lens_kv;      // clamped, for all the declared sequences
  i64 width;
  PageTable table;
  Rows v, spare;           // `spare.data` may be null
  i64 heads, chunks;
  i64 v_first, spare_first;  // the graph's numbers for page 0 of each
  i64 spare_step;
};

// cuDNN reads whole tiles of values and multiplies those past the length by 0, which keeps a NaN.
// So a sequence's last page of values is copied to a spare one with zeros in its tail, and every
// later entry of its table names that page. A row of blocks serves each sequence.
extern "C" __global__ void __launch_bounds__(THREADS) stage_pages(const Stage p) {
  const i64 i = blockIdx.x, page = p.table.size, length = p.lens_kv[i];
  const i64 last = max(length - 1, 0LL) / page, thread = blockIdx.y * THREADS + threadIdx.x;
  const i64 threads = gridDim.y * THREADS;
  for (i64 j = thread; j < min(p.width, last + 2 + 512 / page); j += threads) {
    const i64 entry = length ? p.table.at(i, min(j, last)) : 0;
    const bool copied = length && j >= last && p.spare.data;
    p.k_table[i * p.width + j] = entry;
    p.v_table[i * p.width + j] = copied ? p.spare_first + i * p.spare_step : p.v_first + entry;
  }
  if (!length || !p.spare.data) return;
  const char *const from = p.v.data + p.table.at(i, last) * p.v.batch_stride;
  char *const to = p.spare.data + i * p.spare.batch_stride;
  for (i64 n = thread; n < page * p.heads * p.chunks; n += threads) {
    const i64 row = n / p.chunks, key = row / p.heads;
    const i64 at = key * p.v.token_stride + row % p.heads * p.v.head_stride + n % p.chunks * 16;
    *(uint4 *)(to + at) = last * page + key < length ? *(const uint4 *)(from + at) : uint4{};
  }
}
