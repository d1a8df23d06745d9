// cp.async, ldmatrix, and predicated stores and atomics.

#pragma once

#include "base.cuh"

INLINE void prefetch_to_l2(const void *line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Copies 16 bytes to smem asynchronously. If not `wanted`, it zero-fills and reads nothing.
INLINE void cp_async(void *to, const void *from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices. Each lane gives the address of one row.
template <bool TRANSPOSED = false>
INLINE void ldmatrix(u32 *x, const void *row) {
#define LDMATRIX(MODE)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                           \
               : "r"(smem_address(row))                                                   \
               : "memory")
  if (TRANSPOSED)
    LDMATRIX(".trans");
  else
    LDMATRIX("");
}

// It bypasses L1, and gives zeros if not `wanted`.
INLINE uint4 load_16_bytes_if(bool wanted, const void *from) {
  uint4 x = {};
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;\n"
      "@wanted ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(from), "r"(int(wanted)));
  return x;
}

// In C++, the compiler would split this into four stores and branch around them.
INLINE void store_16_bytes_if(bool wanted, void *to, const u32 (&x)[4]) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;\n"
      "@wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(int(wanted)));
}

// Transposes an 8 x 8 matrix, of which each lane holds two elements.
INLINE u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Predicated atomic additions in gmem.
INLINE void add_if(bool wanted, float *to, float x) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted red.global.add.f32 [%0], %1; }" ::"l"(to),
      "f"(x), "r"(int(wanted)));
}
INLINE void add_pair_if(bool wanted, float *to, float x, float y) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(
          to),
      "f"(x), "f"(y), "r"(int(wanted)));
#else
  add_if(wanted, to, x);
  add_if(wanted, to + 1, y);
#endif
}
