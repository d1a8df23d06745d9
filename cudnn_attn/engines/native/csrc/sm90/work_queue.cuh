// How a persistent CTA's producer hands work to its consumers.

#pragma once

#include "../schedule/block_sparse.cuh"
#include "pipeline.cuh"

// Each work tile stays in smem until it is done, which saves the consumers registers.
template <class Work = WorkTile, int COUNT = 4>
struct WorkQueue {
  Work tiles[COUNT];
  PipelineBarriers<COUNT> barriers;
#if CLUSTER > 1
  u32 tickets[COUNT];
  Mbarrier sent[COUNT];
#endif

  INLINE void init() {
    barriers.init();
#if CLUSTER > 1
    for (Mbarrier &each : sent) each.init(1);
#endif
  }

  // The ticket that follows the work tile in this stage. A cluster's first CTA draws it for both.
  INLINE u32 next_ticket(const Params &p, u32 count, const Pipeline<COUNT> &pipeline) {
    // One is drawn after each work tile, so the last wraps the counter around to 0.
    const auto draw = [&] { return gridDim.x / CLUSTER + atomicInc(p.counter, count - 1); };
#if CLUSTER > 1
    const int stage = pipeline.stage();
    if (rank_in_cluster()) {
      sent[stage].arrive_expecting(sizeof(u32));
      sent[stage].wait(pipeline.parity());
      return tickets[stage];
    }
    const u32 ticket = draw();
    store_async(&tickets[stage], 1, ticket, sent[stage]);
    return ticket;
#else
    return draw();
#endif
  }

  // For the producer: calls `find(work, ticket)` and `load(work)` for each of the `count` work tiles that
  // this CTA takes, and then ends the queue.
  template <class Find, class Load>
  INLINE void produce_each(const Params &p, u32 count, Find find, Load load) {
    Pipeline pipeline(barriers);
    for (u32 ticket = blockIdx.x / CLUSTER; ticket < count; pipeline.advance()) {
      Mbarrier &full = pipeline.wait_empty();
      Work &work = tiles[pipeline.stage()];
      find(work, ticket);
      full.arrive();
      load(work);
      ticket = next_ticket(p, count, pipeline);
    }
    Mbarrier &full = pipeline.wait_empty();
    tiles[pipeline.stage()].start = -1;
    full.arrive();
  }

  // For a consumer.
  template <class Consume>
  INLINE void consume_each(Consume consume) {
    for (Pipeline pipeline(barriers); pipeline.wait_full(), tiles[pipeline.stage()].is_left();
         pipeline.release()) {
      consume(tiles[pipeline.stage()]);
      __syncwarp();
    }
  }
};

// Like `Pipeline::expect`. It also tells the consumers which block the producer is about to load.
INLINE Mbarrier &expect_block(const Pipeline<STAGES> &pipeline, u32 bytes, StageBlocks &blocks,
                              const Block &block) {
  Mbarrier &full = pipeline.wait_empty();
  if (IS_BLOCK_SPARSE) blocks.of_stages[pipeline.stage()] = block;
  full.arrive_expecting(bytes);
  return full;
}
