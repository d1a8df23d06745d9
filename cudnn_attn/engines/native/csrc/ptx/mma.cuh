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
