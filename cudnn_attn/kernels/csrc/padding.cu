// Where padded rows go when they are packed, and the copy that takes them there and back.

#include "common.cuh"

struct Sums {
  int *sums;  // `count + 1` of them, from 0
  Column lens;
  i64 count, longest, multiple, most;
  Fault bad_length, bad_sum;
};

// Running sums of the lengths, each clamped to `longest` and rounded up. One CTA runs it.
extern "C" __global__ void __launch_bounds__(THREADS) running_sums(const Sums p) {
  i64 carry = 0;
  if (threadIdx.x == 0) p.sums[0] = 0;
  for (i64 base = 0; base < p.count; base += THREADS) {
    const i64 i = base + threadIdx.x;
    const i64 given = i < p.count ? p.lens.at(i, 0) : 0, length = clamp(given, 0, p.longest);
    const i64 sum = running_sum((length + p.multiple - 1) / p.multiple * p.multiple, carry);
    if (i < p.count) p.sums[i + 1] = min(sum, p.most);
    if (length != given)
      p.bad_length.report(given, i);
    else if (i == p.count - 1 && sum > p.most)
      p.bad_sum.report(sum);
  }
}

struct Offsets {
  int *offsets;
  const int *sums;
  i64 tokens, count, max_len;
};

// Tokens past the last sequence count as one more, which lies outside the padded tensor.
extern "C" __global__ void __launch_bounds__(THREADS) padding_offsets(const Offsets p) {
  const i64 token = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (token >= p.tokens) return;
  const i64 sequence = last_at_most(p.sums, p.count + 1, token);
  p.offsets[token] = sequence * p.max_len - p.sums[sequence];
}

struct Invert {
  i64 *inverse;  // for each padded row, the offset to its token; filled beforehand for padding
  Column offsets;
  i64 tokens, rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) invert_offsets(const Invert p) {
  const i64 token = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (token >= p.tokens) return;
  const i64 row = token + p.offsets.at(token, 0);
  if (0 <= row && row < p.rows) p.inverse[row] = token - row;
}

struct Gather {
  void *to;
  const void *source;
  Column offsets;
  i64 rows, source_rows;
  i64 unit, units;  // a row is `units` pieces of `unit` bytes
};

constexpr int PER_THREAD = 4;

template <typename Unit>
__device__ void gather(const Gather &p) {
  const i64 first = (i64)blockIdx.x * THREADS * PER_THREAD + threadIdx.x, all = p.rows * p.units;
  Unit held[PER_THREAD] = {};
#pragma unroll
  for (int n = 0; n < PER_THREAD; ++n) {
    const i64 i = first + n * THREADS;
    if (i >= all) break;
    const i64 row = i / p.units, offset = p.offsets.at(row, 0);
    if (-row <= offset && offset < p.source_rows - row) {
      held[n] = __ldg((const Unit *)p.source + i + offset * p.units);
    }
  }
#pragma unroll
  for (int n = 0; n < PER_THREAD; ++n) {
    if (first + n * THREADS < all) ((Unit *)p.to)[first + n * THREADS] = held[n];
  }
}

// Row `r` of `to` becomes row `r + offsets[r]` of `source`, or zeros if there is none.
extern "C" __global__ void __launch_bounds__(THREADS) gather_rows(const Gather p) {
  switch (p.unit) {
    case 16: return gather<uint4>(p);
    case 8: return gather<uint2>(p);
    case 4: return gather<unsigned>(p);
    case 2: return gather<unsigned short>(p);
    default: return gather<unsigned char>(p);
  }
}
