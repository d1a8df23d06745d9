// What the small kernels share. Each takes one struct, which kernels/structs.py and the kernel's own
// Python module declare again. The JIT checks that the two declarations agree.

#pragma once

using i64 = long long;

__device__ i64 clamp(i64 x, i64 least, i64 most) { return max(least, min(x, most)); }

// Hides how an address was computed, so that the compiler does not recompute it at each use.
template <class T>
__device__ __forceinline__ T *opaque(T *address) {
  asm("mov.b64 %0, %0;" : "+l"(address));
  return address;
}
__device__ __forceinline__ unsigned opaque(unsigned index) {
  asm("mov.b32 %0, %0;" : "+r"(index));
  return index;
}

// A 1-D int32 or int64 tensor, which is absent when `data` is null.
struct Column {
  const void *data;
  i64 stride, wide;

  __device__ i64 at(i64 i, i64 absent) const {
    if (!data) return absent;
    return wide ? ((const i64 *)data)[i * stride] : ((const int *)data)[i * stride];
  }
};

// Tells the host of a value that is out of range; see runtime/faults.py. The caller still clamps it.
struct Fault {
  i64 tagged;  // the address of a word of pinned host memory, with the fault's number in its low byte; or 0

  __device__ void report(int value, unsigned index = 0) const {
    if (!tagged) return;
    const unsigned low = (unsigned)tagged & 0xff | index << 8;
    asm volatile("{ .reg .b64 word; mov.b64 word, {%1, %2}; st.volatile.global.b64 [%0], word; }" ::"l"(
                     tagged & ~0xffLL),
                 "r"(low), "r"(value));
  }

  __device__ void report(i64 value, unsigned index = 0) const {
    report((int)clamp(value, -0x7fffffff, 0x7fffffff), index);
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

// `join` of the values of this lane and all before it, in the first LANES.
template <int LANES = 32, typename T, typename Combine>
__device__ T scan_in_warp(T value, Combine join) {
  for (int step = 1; step < LANES; step *= 2) {
    const T before = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value = join(value, before);
  }
  return value;
}

// The same over the threads of a CTA, and with `carry`, which then takes them all in.
template <typename T, typename Combine>
__device__ T scan(T value, T &carry, Combine join) {
  constexpr int WARPS = THREADS / 32;
  __shared__ T of_warps[WARPS];
  const int warp = threadIdx.x / 32;
  value = scan_in_warp(value, join);
  if (threadIdx.x % 32 == 31) of_warps[warp] = value;
  __syncthreads();
  const T so_far = join(carry, scan_in_warp<WARPS>(of_warps[threadIdx.x % 32 % WARPS], join));
  const T before = __shfl_sync(~0u, so_far, warp - 1);
  value = join(value, warp ? before : carry);
  carry = __shfl_sync(~0u, so_far, WARPS - 1);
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
struct SeqlenSide {
  Column starts, lens;
  i64 packed, rows, longest;
  Fault bad_start, bad_length, too_long;

  // Sequence `i` of `count`. Whatever the values are, spans lie inside the tensor and packed ones
  // never overlap. A value that has to be clamped is reported, if the sequence `is_used`.
  // The whole CTA calls this together, for ascending `i`.
  __device__ Span span(i64 i, i64 count, int &carry, bool is_used = true) const {
    return span_with(i, count, [&](int start) { return running_max(start, carry); }, is_used);
  }

  // `largest_so_far` is the running maximum over the sequences.
  template <class Scan>
  __device__ Span span_with(i64 i, i64 count, Scan largest_so_far, bool is_used = true) const {
    const bool real = i < count;
    const i64 given_start = packed || real ? starts.at(min(i, count), 0) : 0;
    const i64 given_end = packed ? starts.at(min(i + 1, count), 0) : rows;
    i64 start = clamp(given_start, 0, rows);
    if (packed) start = largest_so_far(start);
    const i64 end = clamp(given_end, start, rows);
    const i64 given_len = real ? lens.at(i, end - start) : 0,
              len = clamp(given_len, 0, min(end - start, longest));
    if (__builtin_expect((start != given_start || end != given_end || len != given_len) && real && is_used,
                         false)) {
      const bool is_start = start != given_start, is_bound = is_start || end != given_end;
      const Fault fault = is_bound                                   ? bad_start
                          : given_len < 0 || given_len > end - start ? bad_length
                                                                     : too_long;
      fault.report(is_start ? given_start : is_bound ? given_end : given_len, i + (is_bound && !is_start));
    }
    return {start, len};
  }
};

// The page table of a pool of `pages` pages. It is absent when `size`, the tokens in a page, is 0.
struct PageTable {
  Column entries;
  i64 row_stride, size, pages;
  Fault bad_entry;  // with no pages, it is that of `kv_batch_index`

  __device__ i64 given(i64 sequence, i64 entry) const {
    const Column flat = {entries.data, 1, entries.wide};
    return flat.at(sequence * row_stride + entry * entries.stride, 0);
  }

  // A page or a batch entry, clamped. One that `is_used` is reported if that changed it.
  __device__ i64 checked(i64 page, i64 sequence, bool is_used = true) const {
    const i64 safe = clamp(page, 0, pages - 1);
    if (__builtin_expect(safe != page && is_used, false)) bad_entry.report(page, sequence);
    return safe;
  }

  __device__ i64 at(i64 sequence, i64 entry, bool is_used = true) const {
    return checked(given(sequence, entry), sequence, is_used);
  }
};

// sequences/seqlen_info.py's, for `count` sequences.
struct SeqlenInfo {
  i64 count;
  SeqlenSide q, kv;
  Column kv_batch_index;
  PageTable table;  // with no pages, `table.pages` counts the batch entries of k

  // The batch entry of k and v that a sequence reads.
  __device__ i64 kv_entry(i64 i, bool is_used) const {
    return table.checked(kv_batch_index.at(i, min(i, table.pages - 1)), i, is_used);
  }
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
