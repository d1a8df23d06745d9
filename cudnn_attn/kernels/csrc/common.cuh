// What the small kernels share. Each takes one struct, which kernels/structs.py and the kernel's own
// Python module declare again. The JIT checks that the two declarations agree.

#pragma once

using i64 = long long;

__device__ i64 clamp(i64 x, i64 least, i64 most) { return max(least, min(x, most)); }

// A 1-D int32 or int64 tensor, which is absent when `data` is null.
struct Column {
  const void *data;
  i64 stride, wide;

  __device__ i64 at(i64 i, i64 absent) const {
    if (!data) return absent;
    return wide ? ((const i64 *)data)[i * stride] : ((const int *)data)[i * stride];
  }
};

// The last of `count` ascending values that is at most `x`, or 0 if none is.
__device__ i64 last_at_most(const int *values, i64 count, i64 x) {
  i64 found = 0;
  while (count - found > 1) {
    const i64 middle = (found + count) / 2;
    (values[middle] <= x ? found : count) = middle;
  }
  return found;
}

// `join` of the values of this lane and all before it.
template <typename T, typename Combine>
__device__ T scan_in_warp(T value, Combine join) {
  for (int step = 1; step < 32; step *= 2) {
    const T before = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value = join(value, before);
  }
  return value;
}

// The same over the threads of a block, and with `carry`, which then takes them all in.
template <typename T, typename Combine>
__device__ T scan(T value, T &carry, Combine join) {
  __shared__ T warps[THREADS / 32];
  value = scan_in_warp(value, join);
  if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = join(value, carry);
#pragma unroll 1
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    if (warp < threadIdx.x / 32) value = join(value, warps[warp]);
    carry = join(carry, warps[warp]);
  }
  __syncthreads();
  return value;
}

__device__ int running_max(int value, int &carry) {
  return scan(value, carry, [](int a, int b) { return max(a, b); });
}

__device__ i64 running_sum(i64 value, i64 &carry) {
  return scan(value, carry, [](i64 a, i64 b) { return a + b; });
}

struct Span {
  i64 start, len;
};

// The queries' or the keys' half of a batch.
struct Side {
  Column starts, lens;
  i64 packed, rows, longest;

  // Sequence `i` of `count`. Whatever the values are, spans lie inside the tensor and packed ones
  // never overlap. The whole block calls this together, for ascending `i`.
  __device__ Span span(i64 i, i64 count, int &carry) const {
    return span_with(i, count, [&](int start) { return running_max(start, carry); });
  }

  // `largest_so_far` is the running maximum over the sequences.
  template <class Scan>
  __device__ Span span_with(i64 i, i64 count, Scan largest_so_far) const {
    const bool real = i < count;
    i64 start = 0, end = rows;
    if (packed) {
      start = largest_so_far(clamp(starts.at(min(i, count), 0), 0, rows));
      end = clamp(starts.at(min(i + 1, count), 0), start, rows);
    } else if (real) {
      start = clamp(starts.at(i, 0), 0, rows);
    }
    const i64 room = min(end - start, longest);
    return {start, real ? clamp(lens.at(i, room), 0, room) : 0};
  }
};

// The page table of a pool of `pages` pages. It is absent when `size`, the tokens in a page, is 0.
struct PageTable {
  Column entries;
  i64 row_stride, size, pages;

  __device__ i64 given(i64 sequence, i64 entry) const {
    const Column flat = {entries.data, 1, entries.wide};
    return flat.at(sequence * row_stride + entry * entries.stride, 0);
  }

  __device__ i64 at(i64 sequence, i64 entry) const {
    return clamp(given(sequence, entry), 0, pages - 1);
  }
};

// sequences/seqlen_info.py's, for `count` sequences.
struct SeqlenInfo {
  i64 count;
  Side q, kv;
  Column kv_batch_index;
  PageTable table;  // with no pages, `table.pages` counts the batch entries of k
};

// Query `i` sees key `j` when `low <= j - i <= high`, and the first `sinks` keys need only `high`.
struct Band {
  i64 low, high, sinks;
  i64 per_sequence_offset;  // each sequence adds its `len_kv - len_q` to both bounds
};

// A tensor as rows of heads. Strides are in bytes; a packed tensor has a batch stride of 0.
struct Rows {
  char *data;
  i64 batch_stride, token_stride, head_stride;
};

// A vector of bf16 or fp16 numbers.
template <int N>
struct alignas(2 * N) Elements {
  unsigned short bits[N];

  __device__ float get(int i, bool bf16) const {
    if (bf16) return __uint_as_float((unsigned)bits[i] << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits[i]));
    return x;
  }

  __device__ void set(int i, bool bf16, float x) {
    if (bf16) {
#if __CUDA_ARCH__ >= 800
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits[i]) : "f"(x));
#else
      const unsigned wide = __float_as_uint(x);
      bits[i] = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits[i]) : "f"(x));
    }
  }
};

#define HIDDEN __int_as_float(0xff800000)
