// Buffers in shared memory that one side fills and the other empties, in a circle.

#pragma once

#include "ptx/sync.cuh"

template <int COUNT>
struct RingBarriers {
  Barrier full[COUNT], empty[COUNT];

  INLINE void init(int writers = 1, int reading_warps = 4 * WARPGROUPS) {
    for (int i = 0; i < COUNT; ++i) full[i].init(writers), empty[i].init(reading_warps);
  }
};

// One thread's place in a ring.
template <int COUNT>
struct Ring {
  RingBarriers<COUNT> &barriers;
  u32 steps = 0;  // modulo 2 * COUNT

  INLINE Ring(RingBarriers<COUNT> &shared) : barriers(shared) {}
  INLINE u32 stage() const { return steps % COUNT; }
  INLINE bool parity() const { return steps >= COUNT; }
  INLINE void advance() { steps = steps == 2 * COUNT - 1 ? 0 : steps + 1; }

  // The writer's side. The stage is full once the barrier that is returned has had its arrivals.
  INLINE Barrier &wait_empty() const {
    barriers.empty[stage()].wait(!parity());
    return barriers.full[stage()];
  }
  INLINE Barrier &expect(u32 bytes) const {
    Barrier &full = wait_empty();
    full.arrive_expecting(bytes);
    return full;
  }

  // The readers' side.
  INLINE void wait_full() const { barriers.full[stage()].wait(parity()); }
  INLINE void release() {
    if (lane() == 0) barriers.empty[stage()].arrive();
    advance();
  }
};
