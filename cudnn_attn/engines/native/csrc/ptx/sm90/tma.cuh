// TMA loads, bulk copies and reductions, and the proxy fences around them.

#pragma once

#include "../tensor_map.cuh"
#include "mbarrier.cuh"

INLINE void prefetch(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// It multicasts to the same tile and barrier in the cluster's first CTAS.
template <int CTAS>
INLINE void tma_load(void *to, const TensorMap &map, int c0, int c1, int c2, int c3, Mbarrier &done) {
#define TMA_LOAD(MODE, MASK)                                                                                 \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" MODE            \
               " [%0], [%1, {%2, %3, %4, %5}], [%6]" MASK ";" ::"r"(smem_address(to)),                       \
               "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(smem_address(&done)), "n"((1 << CTAS) - 1) \
               : "memory")
  if constexpr (CTAS > 1)
    TMA_LOAD(".multicast::cluster", ", %7");
  else
    TMA_LOAD("", "");
}

INLINE void bulk_load(void *to, const void *from, u32 bytes, Mbarrier &done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          smem_address(to)),
      "l"(from), "r"(bytes), "r"(smem_address(&done))
      : "memory");
}

// Adds fp32 numbers in smem to those in gmem, atomically and asynchronously.
INLINE void bulk_reduce_add(void *to, const void *from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(smem_address(from)), "r"(bytes)
      : "memory");
}

// Wait for this thread's bulk reductions. After the first of the two, their smem can be reused.
INLINE void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
INLINE void bulk_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders TMA's accesses to gmem with a thread's own.
INLINE void fence_async_proxy_in_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders this thread's own accesses to smem before those of TMA or wgmma.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
