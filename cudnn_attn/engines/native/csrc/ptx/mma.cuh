// mma.sync, m16n8k16.

#pragma once

#include "base.cuh"

// sums += a * b. The four sums are laid out as in common/fragment.cuh.
INLINE void mma(float *sums, const u32 *a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(OPERAND) "." TEXT(OPERAND) ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same over 32 columns in any order: a thread has the same 8 of its two rows of A, and of its row of B^T.
INLINE void mma(float *sums, const uint4 &upper, const uint4 &lower, const uint4 &b) {
  const u32 pairs[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
  mma(sums, pairs, b.x, b.y);
  mma(sums, pairs + 4, b.z, b.w);
}

// The n-th 16-byte chunk of a row that this thread takes for that. In this order, a swizzled tile has no bank
// conflicts.
INLINE int own_chunk(int n) { return n / 2 * 8 + lane() % 4 * 2 + n % 2; }
