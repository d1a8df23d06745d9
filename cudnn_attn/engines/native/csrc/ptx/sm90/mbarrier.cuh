// Hopper's mbarrier, with transaction counts.

#pragma once

#include "../base.cuh"

// A phase completes when all arrivals have come, and all the bytes that they expected.
struct Mbarrier {
  u64 state;

  INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(this)), "r"(arrivals));
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(this)) : "memory");
  }
  INLINE void arrive_for(u32 threads) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(this)), "r"(threads)
                 : "memory");
  }
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }
  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN; }" ::"r"(smem_address(this)),
        "r"(parity)
        : "memory");
  }
};

// The thread arrives once its earlier cp.async copies are done.
INLINE void cp_async_arrive(Mbarrier &done) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(&done)) : "memory");
}
