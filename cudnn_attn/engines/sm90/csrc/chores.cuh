// The chores of a one-pass backward, as each role does them. turn.cuh says what they are.
// Their operands come through the ring of q and dout.

#pragma once

#include "key_loader.cuh"
#include "query_gradient.cuh"
#include "turn.cuh"

struct OnePassControl : QueryGradientControl {
  Barrier wanted;       // the next turn
  Barrier chores_done;  // by the consumers

  INLINE void init() { QueryGradientControl::init(), wanted.init(1), chores_done.init(4 * WARPGROUPS); }
};

using OnePassMemory = KeyItemMemory<WARPGROUPS, OnePassControl, WorkQueue<Turn, 2>>;

INLINE void zero_sums(const Params &p, const Share &share) {
  constexpr int LINES = BLOCK / 32;  // of a block's LSEs, which the consumers will soon read
  const auto prefetch_lses = [&](const Work &queries, int head, int row) {
    row += lane() % LINES * 32;
    if (row < share.q_len) prefetch_to_l2(p.tensors.lse + p.problem.lse.of(queries.entry, share.q_start + row, head));
  };
  share.for_each_block(p, prefetch_lses, lane() / LINES, 32 / LINES);
  share.for_each_block(p, [&](const Work &queries, int head, int row) {
    float4 *const first = reinterpret_cast<float4 *>(Piece{0}.in_global(p, queries, head, row)) + lane();
    _Pragma("unroll 8") for (int i = 0; i < BLOCK * HEAD_SIZE / 4; i += 32) first[i] = {};
  });
}

// For the producer's last warp. It also announces the statistics, which spares the consumers a fence.
INLINE void draw_turns(const Params &p, OnePassMemory &memory) {
  TurnDrawer drawer{p};
  NO_UNROLL for (Ring ring(memory.queue.barriers);; ring.advance()) {
    Barrier &full = ring.wait_empty();
    Turn &turn = memory.queue.items[ring.stage()];
    while (!drawer.draw(turn)) {
      if (drawer.is_done()) return turn.start = -1, full.arrive_as_warp();
    }
    full.arrive_as_warp();
    NO_UNROLL for (int i = CHORES - PREPARATIONS; i < CHORES; ++i) {
      if (turn.shares[i].duty == Share::PREPARE) zero_sums(p, turn.shares[i]);
    }
    memory.own.chores_done.wait(ring.stage()), fence_async_proxy_in_global(), __syncwarp();
    const Share &share = turn.shares[min(lane() / 2, CHORES)];
    if (share.duty == Share::PREPARE) count_up(lane() % 2 ? &share.progress(p).done : &share.progress(p).prepared);
    memory.own.wanted.wait(ring.stage());
  }
}

// The next turn is drawn while so many of an item's steps are left to load.
constexpr int STEPS_TO_DRAW = 3;

INLINE void load_turns(const Params &p, OnePassMemory &memory) {
  KeyLoader<OnePassMemory> loader{p, memory};
  auto &rows = loader.rows;
  NO_UNROLL for (Ring ring(memory.queue.barriers); ring.wait_full(), memory.queue.items[ring.stage()].is_left(); ring.advance()) {
    const Turn &turn = memory.queue.items[ring.stage()];
    const Share &own = turn.own();
    fence_async_proxy_in_global();
    NO_UNROLL for (int i = 0; i < CHORES; ++i) {
      const Share &share = turn.shares[i];
      if (!share.duty) continue;
      share.for_each_block(p, [&](const Work &queries, int head, int row) {
        if (share.duty == Share::PREPARE) return loader.load_rows(queries, p.out, head, row);
        const PieceValues *const sums = Piece{0}.in_global(p, queries, head, row);
        Barrier &full = rows.expect(2 * sizeof(PieceValues));
        load_bytes(&memory.q[rows.stage()], sums, sizeof(PieceValues), full);
        load_bytes(&memory.dout[rows.stage()], sums + 1, sizeof(PieceValues), full), rows.advance();
      });
    }
    if (!own.duty) {
      memory.own.wanted.arrive();
      continue;
    }
    loader.load_keys(turn);
    if (own.duty == Share::ATTEND_ONCE_PREPARED) {
      while (published(&own.progress(p).prepared) < own.count) continue;
      fence_async_proxy_in_global();
    }
    loader.load_steps<STEPS_TO_DRAW>(turn, [&] { memory.own.wanted.arrive(); });
  }
}

// The consumers' part.
INLINE void find_statistics(const Params &p, OnePassMemory &memory, Ring<STAGES> &rows, const Share &share) {
  constexpr int LANES = 128 * WARPGROUPS / BLOCK;  // that share a row
  // The last term is 0. It keeps the compiler from holding the addresses in registers across the items.
  const u32 thread = threadIdx.x - 128 + (share.first >> 31), own = thread / LANES;
  share.for_each_block(p, [&](const Work &queries, int head, int row) {
    RowStatistics statistics = RowStatistics::start(p, queries, head, row + own);
    const auto &out = memory.q[rows.stage()], &dout = memory.dout[rows.stage()];
    float sum = 0;
    rows.wait_full();
    UNROLL for (int i = 0; i < HEAD_SIZE / 8; i += LANES) {  // both tiles are swizzled alike
      sum += dot(out.slabs[i / 8][own][(thread + i) % 8], dout.slabs[i / 8][own][(thread + i) % 8]);
    }
    UNROLL for (int step = 1; step < LANES; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    __syncwarp(), rows.release(), statistics.delta += sum;
    if (thread % LANES == 0) statistics.store(p, queries, head, row + own);
  });
}

INLINE void round_sums(const Params &p, OnePassMemory &memory, Ring<STAGES> &rows, const Share &share, Piece piece) {
  const Problem &problem = p.problem;
  share.for_each_block(p, [&](const Work &queries, int head, int row) {
    const auto &sums = reinterpret_cast<const PieceValues &>((piece.number ? memory.dout : memory.q)[rows.stage()]);
    float dq[32];
    rows.wait_full();
    UNROLL for (int i = 0; i < 32; i += 4) {
      const float4 four = sums.of_threads[i / 4][threadIdx.x % 128];
      dq[i] = four.x, dq[i + 1] = four.y, dq[i + 2] = four.z, dq[i + 3] = four.w;
    }
    row += piece.first_row();
    const i64 offset = problem.dq.of(queries.entry, share.q_start + row, head) + piece.first_column();
    const Destination to = {offset, problem.dq.token, share.q_len - row, problem.d - piece.first_column()};
    to.store(p.tensors.dq, dq, {problem.scale, problem.scale});
    __syncwarp(), rows.release();
  });
}

INLINE void do_chores(const Params &p, OnePassMemory &memory, Ring<STAGES> &rows, const Turn &turn, int number) {
  NO_UNROLL for (int i = 0; i < CHORES; ++i) {
    const Share &share = turn.shares[i];
    if (share.duty == Share::PREPARE) find_statistics(p, memory, rows, share);
    if (share.duty == Share::ROUND) round_sums(p, memory, rows, share, {number});
  }
  memory.own.chores_done.arrive_as_warp();
}
