// Bulk copies by the tensor memory accelerator (TMA), a thread's own copies, and wide loads and stores.

#pragma once

#include "sync.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE void prefetch(const TensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void prefetch_to_l2(const void *line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

INLINE void load_box(void *to, const TensorMap &map, int c0, int c1, int c2, int c3, Barrier &done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(&done))
      : "memory");
}

INLINE void load_bytes(void *to, const void *from, u32 bytes, Barrier &done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// Starts adding fp32 numbers in shared memory to those in global memory, atomically.
INLINE void add_to_global(void *to, const void *from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// For this thread's additions. After the first, their shared memory is free.
INLINE void wait_until_additions_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
INLINE void wait_for_additions() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Starts copying 16 bytes to shared memory. Unless they are wanted, it writes zeros and reads nothing.
INLINE void copy_16_bytes(void *to, const void *from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// The thread arrives once all those copies are done.
INLINE void arrive_after_copies(Barrier &done) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&done)) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads or stores four 8 x 8 matrices. Each lane gives the address of one of their rows.
template <bool TRANSPOSED = false>
INLINE void load_matrices(u32 *x, const void *row) {
#define LOAD_MATRICES(MODE)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                    \
               : "r"(shared_address(row))                                          \
               : "memory")
  if (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}
INLINE void store_matrices(void *row, const u32 *x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(x[0]),
               "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// The compiler would split a store of four separate registers, and branch around it.
INLINE void store_16_bytes_if(bool wanted, void *to, const u32 (&x)[4]) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;\n"
      "@wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(int(wanted)));
}

// Each lane has a pair of an 8 x 8 matrix, and gets that of its transpose.
INLINE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Atomic additions in global memory, with no branch around them.
INLINE void add_if(bool wanted, float *to, float x) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted red.global.add.f32 [%0], %1; }" ::"l"(to), "f"(x),
               "r"(int(wanted)));
}
INLINE void add_pair_if(bool wanted, float *to, float x, float y) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(to),
               "f"(x), "f"(y), "r"(int(wanted)));
}
