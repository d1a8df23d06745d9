// A block is one producer warpgroup, then WARPGROUPS consumers. RESIDENTS blocks share a multiprocessor.

#pragma once

#include "ptx/sync.cuh"

constexpr int PRODUCER_REGISTERS = 65536 / RESIDENTS / THREADS / 8 * 8 * (WARPGROUPS + 1) - WARPGROUPS * CONSUMER_REGISTERS;

#define PERSISTENT_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS)

// The consumer's number, or -1 in the producer. The shuffle tells the compiler that it is uniform.
INLINE int consumer() { return __shfl_sync(~0u, threadIdx.x / 128, 0) - 1; }

// Runs `load` on one thread of the producer's first warp, and `fill` on its other three warps.
template <class Load, class Fill>
INLINE void as_producer(Load load, Fill fill) {
  shrink_registers<PRODUCER_REGISTERS>();
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) > 0) return fill();
  if (elect_one()) load();
}

INLINE void sync_warpgroup(int number) { sync_threads(4 + number, 128); }

// The consumers start their products in turn, so that one's softmax runs under another's products.
template <bool ARE_TAKEN = (WARPGROUPS > 1)>
struct Turns {
  int mine;

  INLINE Turns(int number) : mine(number) {
    if (mine == WARPGROUPS - 1) pass();
  }
  INLINE void wait() const {
    if (ARE_TAKEN) sync_threads(1 + mine, 256);
  }
  INLINE void pass() const {
    if (ARE_TAKEN) signal_threads(mine == WARPGROUPS - 1 ? 1 : 2 + mine, 256);
  }
};
