// How a persistent CTA's producer hands work to its consumers.

#pragma once

#include "../schedule/block_sparse.cuh"
#include "pipeline.cuh"

// Each work tile stays in smem until it is done, which saves the consumers registers.
template <class Work = WorkTile, int COUNT = 4>
struct WorkQueue {
  Work tiles[COUNT];
  PipelineBarriers<COUNT> barriers;

  INLINE void init() { barriers.init(); }

  // For the producer: calls `load` on each work tile that this CTA takes, and then ends the queue.
  template <Axis AXIS, class CountSteps, class Load>
  INLINE void produce_each(const Params &p, CountSteps count_blocks, Load load) {
    const u32 count = count_work_tiles<AXIS>(p);
    Pipeline pipeline(barriers);
    // One ticket is taken after each work tile, so the last wraps the counter around to 0.
    for (u32 ticket = blockIdx.x; ticket < count; ticket = gridDim.x + atomicInc(p.counter, count - 1)) {
      Mbarrier &full = pipeline.wait_empty();
      WorkTile &work = tiles[pipeline.stage()] = work_tile<AXIS>(p, ticket);
      if constexpr (IS_BLOCK_SPARSE) work.sparse_blocks = count_blocks(work);
      full.arrive();
      pipeline.advance();
      load(work);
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

// Tells the consumers which block the producer is about to load into this stage.
INLINE void publish_block(StageBlocks &blocks, const Pipeline<STAGES> &pipeline, const Block &block) {
  if (IS_BLOCK_SPARSE) {
    pipeline.wait_empty();
    blocks.of_stages[pipeline.stage()] = block;
  }
}
