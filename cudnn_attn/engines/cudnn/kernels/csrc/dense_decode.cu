// The page tables of a decode step over a dense cache.

#include "../../../../kernels/csrc/common.cuh"

struct Pages {
  int *table;  // rows of `pitch`: k's pages, v's pages, ones, and then one for each length
  i64 pitch, batch, heads, first_length;
  i64 k_batch, k_head, v_batch, v_head;  // strides, in pages
};

// Describes a dense cache as a paged one, with a sequence for each head of each batch entry.
// A spare sequence sees the very first key. Each CTA writes one row.
extern "C" __global__ void dense_pages(const Pages p) {
  const int row = blockIdx.x;
  for (i64 i = threadIdx.x; i < p.pitch; i += THREADS) {
    const bool real = i < p.batch * p.heads;
    const i64 entry = real ? i / p.heads : 0, head = real ? i % p.heads : 0;
    i64 value = real && row > 2 ? p.first_length + row - 3 : 1;
    if (row == 0) value = entry * p.k_batch + head * p.k_head;
    if (row == 1) value = entry * p.v_batch + head * p.v_head;
    p.table[row * p.pitch + i] = value;
  }
}
