// An accumulator fragment: 64 rows of fp32 in a warpgroup's registers, 16 for each warp.
//
// A thread holds two rows, 8 apart, and two adjacent columns of every 8. The four lanes of a quad share a
// row.

#pragma once

#include "../ptx/copy.cuh"
#include "../ptx/math.cuh"

INLINE int warp_row() { return threadIdx.x / 32 % 4 * 16; }
INLINE int thread_row() { return warp_row() + lane() / 4; }
INLINE int thread_column() { return threadIdx.x % 4 * 2; }

// Register `i` is in the thread's row `half_of(i)`, and `column_of(i)` to the right of its first column.
constexpr int half_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// Once packed to 16 bits, an accumulator has the layout of the next GEMM's A operand.
template <int N>
INLINE void round_to(u32 (&operand)[N], const float (&x)[2 * N]) {
  UNROLL
  for (int i = 0; i < N; ++i) operand[i] = pack(x[2 * i], x[2 * i + 1]);
}

// Register `i` of lane `j` changes places with register `j` of lane `i`.
INLINE void transpose_in_quad(u32 (&x)[4]) {
  UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 got = __shfl_xor_sync(~0u, upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? got : x[i];
      x[i + bit] = upper ? x[i + bit] : got;
    }
  }
}

// Scales the thread's row `half`, converts it to 16 bits, and stores its first `columns`.
template <int N>
INLINE void store_row(Element *row, const float (&x)[N], int half, float factor, bool is_real, int columns) {
  const int column = 4 * thread_column();
  UNROLL
  for (int group = 0; group < N / 16; ++group) {
    u32 pairs[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float *const pair = x + 16 * group + 4 * i + 2 * half;
      pairs[i] = pack(pair[0] * factor, pair[1] * factor);
    }
    transpose_in_quad(pairs);
    store_16_bytes_if(is_real && 32 * group + column < columns, row + column + 32 * group, pairs);
  }
}

// The same in fp32.
template <int N>
INLINE void store_row(float *row, const float (&x)[N], int half, float factor, bool is_real, int columns) {
  UNROLL
  for (int i = 2 * half; i < N; i += 4) {
    const int column = thread_column() + column_of(i);
    if (is_real && column < columns)
      *reinterpret_cast<float2 *>(row + column) = {x[i] * factor, x[i + 1] * factor};
  }
}

// The tile of a tensor in gmem that a fragment is stored to.
struct GmemTile {
  i64 offset, row_stride;  // in elements
  int rows, columns;

  template <class Number, int N>
  INLINE void store(Number *tensor, const float (&x)[N], const float (&factors)[2]) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row() + 8 * half;
      store_row(tensor + offset + row * row_stride, x, half, factors[half], row < rows, columns);
    }
  }
};
