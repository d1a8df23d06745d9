// Warp specialisation: a CTA is one producer warpgroup, and then WARPGROUPS consumer warpgroups.

#pragma once

#include "../ptx/sm90/cluster.cuh"
#include "../ptx/sm90/tma.cuh"
#include "../ptx/sm90/warp.cuh"
#include "../ptx/sync.cuh"

// A second consumer that only runs the PV GEMM can spare this many registers for the producer.
#ifndef SPARED_REGISTERS
#define SPARED_REGISTERS 0
#endif
constexpr int PRODUCER_REGISTERS = 65536 / CTAS_PER_SM / THREADS / 8 * 8 * (WARPGROUPS + 1) -
                                   WARPGROUPS * CONSUMER_REGISTERS + SPARED_REGISTERS;

#define PERSISTENT_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)

// The consumer's number, or -1 in the producer. The shuffle tells the compiler that it is uniform.
INLINE int consumer() { return __shfl_sync(~0u, threadIdx.x / 128, 0) - 1; }

// A kernel's body. One thread runs `init` on the barriers, and then each warpgroup takes its role.
template <class Init, class Consume, class Produce>
INLINE void specialise(Init init, Consume consume, Produce produce) {
  if (threadIdx.x == 0) {
    init();
    fence_async_proxy();
  }
  CLUSTER > 1 ? sync_cluster() : __syncthreads();
  if (const int number = consumer(); SPARED_REGISTERS && number == 1) {
    setmaxnreg_inc<CONSUMER_REGISTERS - SPARED_REGISTERS>();
    consume(1);
  } else if (number >= 0) {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(SPARED_REGISTERS ? 0 : number);
    if (CLUSTER > 1) sync_cluster();  // the other CTA may still arrive at this one's barriers
  } else {
    produce();
  }
}

// Runs `load` on one thread of the producer's first warp, and `fill` on its other three warps.
template <class Load, class Fill>
INLINE void as_producer(Load load, Fill fill) {
  setmaxnreg_dec<PRODUCER_REGISTERS>();
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) > 0) return fill();
  if (elect_one()) load();
}

INLINE void sync_warpgroup(int number) { named_barrier_sync(4 + number, 128); }

// Ping-pong scheduling: the consumers issue their GEMMs in rotation, so that one's softmax overlaps another's
// GEMMs.
template <bool IS_USED = (WARPGROUPS > 1)>
struct PingPong {
  int mine;

  INLINE PingPong(int number) : mine(number) {
    if (mine == WARPGROUPS - 1) pass();
  }
  INLINE void wait() const {
    if (IS_USED) named_barrier_sync(1 + mine, 256);
  }
  INLINE void pass() const {
    if (IS_USED) named_barrier_arrive(mine == WARPGROUPS - 1 ? 1 : 2 + mine, 256);
  }
};
