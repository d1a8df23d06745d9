// Barriers, fences, and handing registers from one warpgroup to another.

#pragma once

#include "base.cuh"

// An mbarrier. A phase ends when all its arrivals have come, and all the bytes that they announced.
struct Barrier {
  u64 state;

  INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_for(u32 threads) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
  }
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }
  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// True in one lane of a whole warp. The compiler then knows that what follows is uniform.
INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// Named barriers. Number 0 is `__syncthreads`.
INLINE void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
INLINE void signal_threads(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A flag in global memory. Whoever reads the new value also sees the writes that came before it.
INLINE void publish(u64 *flag, u64 value) { asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory"); }
INLINE u64 published(const u64 *flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// The same for a count.
INLINE void count_up(u32 *count) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory"); }
INLINE u32 published(const u32 *count) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// Comes between TMA's use of global memory and a thread's.
INLINE void fence_async_proxy_in_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Comes between this thread's writes to shared memory and their use by TMA or the tensor cores.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int COUNT>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A kernel that is launched to overlap with the one before it on the stream waits for that one's
// results, and lets the next one start early in turn.
INLINE void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
