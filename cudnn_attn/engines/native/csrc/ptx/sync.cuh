// Named barriers, release and acquire in gmem, and programmatic dependent launch.

#pragma once

#include "base.cuh"

// Named barriers. Number 0 is `__syncthreads`.
INLINE void named_barrier_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
INLINE void named_barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A flag in gmem. Whoever acquires the new value also sees the writes that came before it.
INLINE void store_release(u64 *flag, u64 value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
INLINE u64 load_acquire(const u64 *flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// The same for a counter.
INLINE void add_release(u32 *count, u32 by) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(count), "r"(by) : "memory");
}
INLINE u32 load_acquire(const u32 *count) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// Programmatic dependent launch: wait for the previous kernel's results, and let the next kernel start early.
// Before sm_90 launches do not overlap, so these do nothing.
INLINE void griddep_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void griddep_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
