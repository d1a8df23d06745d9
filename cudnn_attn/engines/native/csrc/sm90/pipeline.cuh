// A multi-stage producer-consumer pipeline in smem, on full and empty mbarriers.

#pragma once

#include "../ptx/sm90/cluster.cuh"
#include "../ptx/sm90/tma.cuh"

template <int COUNT>
struct PipelineBarriers {
  Mbarrier full[COUNT], empty[COUNT];

  INLINE void init(int writers = 1, int reading_warps = 4 * WARPGROUPS) {
    for (int i = 0; i < COUNT; ++i) {
      full[i].init(writers);
      empty[i].init(reading_warps);
    }
  }
};

// One thread's pipeline state.
template <int COUNT>
struct Pipeline {
  PipelineBarriers<COUNT> &barriers;
  u32 steps = 0;  // modulo 2 * COUNT

  INLINE Pipeline(PipelineBarriers<COUNT> &smem) : barriers(smem) {}
  INLINE u32 stage() const { return steps % COUNT; }
  INLINE bool parity() const { return steps >= COUNT; }
  INLINE void advance() { steps = steps == 2 * COUNT - 1 ? 0 : steps + 1; }

  // The producer's side. The stage is full once the returned barrier has had its arrivals.
  INLINE Mbarrier &wait_empty() const {
    barriers.empty[stage()].wait(!parity());
    return barriers.full[stage()];
  }
  INLINE Mbarrier &expect(u32 bytes) const {
    Mbarrier &full = wait_empty();
    full.arrive_expecting(bytes);
    return full;
  }

  // The consumers' side.
  INLINE void wait_full() const { barriers.full[stage()].wait(parity()); }
  INLINE void release() {
    if (lane() == 0) barriers.empty[stage()].arrive();
    advance();
  }

  // For a stage that the producers of all the cluster's CTAs fill.
  INLINE void release_in_cluster() {
    if (CLUSTER == 1) return release();
    if (lane() < CLUSTER) arrive_in_cta(barriers.empty[stage()], lane());
    advance();
  }

  // For a stage that TMA fills and the warp has read with its own loads, and not only by wgmma. The arrival
  // does not wait for those, so without the fence the next TMA load could overtake them.
  INLINE void release_after_loads() {
    fence_async_proxy();
    __syncwarp();
    release();
  }
};
