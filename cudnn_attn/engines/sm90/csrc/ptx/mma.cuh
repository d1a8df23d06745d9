// One warp's product of 16 x 16 and 16 x 8 numbers, all in registers.

#pragma once

#include "base.cuh"

// Adds it to the four sums, which are laid out as those of fragment.cuh are.
INLINE void mma(float *sums, const u32 *a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(OPERAND) "." TEXT(OPERAND) ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
