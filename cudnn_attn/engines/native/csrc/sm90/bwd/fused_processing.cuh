// Fused pre- and postprocessing: compute delta, and zero and convert the dQ accumulator. The operands come
// through the pipeline of Q and dO. sm90/bwd/fused_scheduler.cuh says when each is done.

#pragma once

#include "dq_writer.cuh"
#include "fused_scheduler.cuh"
#include "producer.cuh"

struct FusedBarriers : DqBarriers {
  Mbarrier wanted;           // the producer asks for the next `FusedWork`
  Mbarrier processing_done;  // the consumers have finished their pre- and postprocessing

  INLINE void init() {
    DqBarriers::init();
    wanted.init(1);
    processing_done.init(4 * WARPGROUPS);
  }
};

using FusedStorage = BwdStorage<WARPGROUPS, FusedBarriers, WorkQueue<FusedWork, 2>>;

INLINE void zero_dq_accum(const Params &p, const QChunk &chunk) {
  constexpr int LINES = BLOCK / 32;  // cache lines in a block's LSEs, which the consumers will soon read
  const auto prefetch_lses = [&](const WorkTile &queries, int head, int row) {
    row += lane() % LINES * 32;
    if (row < chunk.q_len)
      prefetch_to_l2(p.tensors.lse + p.problem.lse.of(queries.entry, chunk.q_start + row, head));
  };
  chunk.for_each_block(p, prefetch_lses, lane() / LINES, 32 / LINES);
  chunk.for_each_block(p, [&](const WorkTile &queries, int head, int row) {
    float4 *const first = reinterpret_cast<float4 *>(DqTile{0}.in_global(p, queries, head, row)) + lane();
    _Pragma("unroll 8")
    for (int i = 0; i < BLOCK * HEAD_DIM / 4; i += 32) first[i] = {};
  });
}

// For the producer's last warp. It also publishes the statistics, which spares the consumers a fence.
INLINE void schedule_fused_work(const Params &p, FusedStorage &smem) {
  FusedScheduler scheduler{p};
  NO_UNROLL
  for (Pipeline pipeline(smem.queue.barriers);; pipeline.advance()) {
    Mbarrier &full = pipeline.wait_empty();
    FusedWork &fused = smem.queue.tiles[pipeline.stage()];
    while (!scheduler.draw(fused)) {
      if (scheduler.is_done()) {
        fused.start = -1;
        return full.arrive_as_warp();
      }
    }
    full.arrive_as_warp();
    NO_UNROLL
    for (int i = MAX_CHUNKS - PREPROCESSED_CHUNKS; i < MAX_CHUNKS; ++i) {
      if (fused.chunks[i].task == QChunk::PREPROCESS) zero_dq_accum(p, fused.chunks[i]);
    }
    smem.own.processing_done.wait(pipeline.stage());
    fence_async_proxy_in_global();
    __syncwarp();
    const QChunk &chunk = fused.chunks[min(lane() / 2, MAX_CHUNKS)];
    if (chunk.task == QChunk::PREPROCESS)
      add_release(lane() % 2 ? &chunk.progress(p).done : &chunk.progress(p).preprocessed, 1);
    smem.own.wanted.wait(pipeline.stage());
  }
}

// The next `FusedWork` is scheduled when this many Q blocks are left to load.
constexpr int BLOCKS_TO_PREFETCH = 3;

INLINE void load_fused_work(const Params &p, FusedStorage &smem) {
  BwdProducer<FusedStorage> loader{p, smem};
  auto &rows = loader.rows;
  NO_UNROLL
  for (Pipeline pipeline(smem.queue.barriers);
       pipeline.wait_full(), smem.queue.tiles[pipeline.stage()].is_left(); pipeline.advance()) {
    const FusedWork &fused = smem.queue.tiles[pipeline.stage()];
    const QChunk &own = fused.own();
    fence_async_proxy_in_global();
    NO_UNROLL
    for (int i = 0; i < MAX_CHUNKS; ++i) {
      const QChunk &chunk = fused.chunks[i];
      if (!chunk.task) continue;
      chunk.for_each_block(p, [&](const WorkTile &queries, int head, int row) {
        if (chunk.task == QChunk::PREPROCESS) return loader.load_rows(queries, p.out, {row, 0, head});
        const DqAccumTile *const sums = DqTile{0}.in_global(p, queries, head, row);
        Mbarrier &full = rows.expect(2 * sizeof(DqAccumTile));
        bulk_load(&smem.q[rows.stage()], sums, sizeof(DqAccumTile), full);
        bulk_load(&smem.dout[rows.stage()], sums + 1, sizeof(DqAccumTile), full);
        rows.advance();
      });
    }
    if (!own.task) {
      smem.own.wanted.arrive();
      continue;
    }
    loader.load_keys(fused);
    if (own.task == QChunk::COMPUTE_ONCE_PREPROCESSED) {
      while (load_acquire(&own.progress(p).preprocessed) < own.count) continue;
      fence_async_proxy_in_global();
    }
    loader.load_q_blocks<BLOCKS_TO_PREFETCH>(fused, [&] { smem.own.wanted.arrive(); });
  }
}

// The consumers' part of the preprocessing.
INLINE void compute_delta(const Params &p, FusedStorage &smem, Pipeline<STAGES> &rows, const QChunk &chunk) {
  constexpr int LANES = 128 * WARPGROUPS / BLOCK;  // lanes that share a row
  // The last term is 0. It keeps the compiler from holding the addresses in registers across work tiles.
  const u32 thread = threadIdx.x - 128 + (chunk.first >> 31), own = thread / LANES;
  chunk.for_each_block(p, [&](const WorkTile &queries, int head, int row) {
    RowStats stats = RowStats::start(p, queries, head, row + own);
    const auto &out = smem.q[rows.stage()], &dout = smem.dout[rows.stage()];
    float sum = 0;
    rows.wait_full();
    UNROLL
    for (int i = 0; i < HEAD_DIM / 8; i += LANES) {  // both tiles are swizzled alike
      sum += dot(out.slabs[i / 8][own][(thread + i) % 8], dout.slabs[i / 8][own][(thread + i) % 8]);
    }
    UNROLL
    for (int step = 1; step < LANES; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    __syncwarp();
    rows.release();
    stats.delta += sum;
    if (thread % LANES == 0) stats.store(p, queries, head, row + own);
  });
}

INLINE void convert_dq(const Params &p, FusedStorage &smem, Pipeline<STAGES> &rows, const QChunk &chunk,
                       DqTile dq_tile) {
  const Problem &problem = p.problem;
  chunk.for_each_block(p, [&](const WorkTile &queries, int head, int row) {
    const auto &sums =
        reinterpret_cast<const DqAccumTile &>((dq_tile.number ? smem.dout : smem.q)[rows.stage()]);
    float dq[32];
    rows.wait_full();
    UNROLL
    for (int i = 0; i < 32; i += 4) {
      const float4 four = sums.of_threads[i / 4][threadIdx.x % 128];
      dq[i] = four.x;
      dq[i + 1] = four.y;
      dq[i + 2] = four.z;
      dq[i + 3] = four.w;
    }
    row += dq_tile.first_row();
    const i64 offset = problem.dq.of(queries.entry, chunk.q_start + row, head) + dq_tile.first_column();
    const GmemTile to = {offset, problem.dq.token, chunk.q_len - row, problem.d - dq_tile.first_column()};
    to.store(p.tensors.dq, dq, {problem.scale, problem.scale});
    __syncwarp();
    rows.release();
  });
}

INLINE void pre_and_postprocess(const Params &p, FusedStorage &smem, Pipeline<STAGES> &rows,
                                const FusedWork &fused, int number) {
  NO_UNROLL
  for (int i = 0; i < MAX_CHUNKS; ++i) {
    const QChunk &chunk = fused.chunks[i];
    if (chunk.task == QChunk::PREPROCESS) compute_delta(p, smem, rows, chunk);
    if (chunk.task == QChunk::POSTPROCESS) convert_dq(p, smem, rows, chunk, {number});
  }
  smem.own.processing_done.arrive_as_warp();
}
