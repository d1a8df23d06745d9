// The dK/dV kernel for head_dim over 128, where one consumer's registers cannot hold both accumulators. Both
// consumers take the same 64 keys. The first computes P and dV. The second gets P through smem, and computes
// dK.

#include "consumer.cuh"

struct ProbBarriers : PipelineBarriers<2> {
  INLINE void init() { PipelineBarriers::init(128, 4); }
};

struct SharedStorage {
  float4 probs[2][BLOCK / 8][128];  // each thread's registers, for the same thread of the other consumer
  BwdStorage<1, ProbBarriers> bwd;
};

// The mainloop of both consumers. `add_step` adds one Q block's term to the gradient.
template <bool FOR_DK, int WIDTH, class AddStep>
INLINE void consume(const Params &p, SharedStorage &smem, AddStep add_step) {
  auto &bwd = smem.bwd;
  Pipeline keys(bwd.key_barriers);
  Pipeline rows(bwd.row_barriers);
  StatsReader stats(bwd.stats);
  bwd.queue.consume_each([&](const KvWorkTile &work) {
    const int first_column = work.slice() * WIDTH;
    const ColumnMask band(p, work, work.start);
    const Dropout<KEYS> dropout(p, work, work.start);
    QBlockIterator q_block(p, work);
    keys.wait_full();
    if (FOR_DK) clear_unseen_keys(p, work, work.start, 1, bwd.v[keys.stage()][0]);
    if (!FOR_DK) clear_unseen_keys(p, work, work.start, 0, bwd.k[keys.stage()][0]);
    float gradient[WIDTH / 2] = {};
    NO_UNROLL
    for (; q_block.left > 0; q_block.advance(p), rows.release()) {
      rows.wait_full();
      q_block.read(bwd.steps, rows.stage());
      stats.wait_full();
      add_step(gradient, work, band, dropout, q_block, stats, keys.stage(), rows.stage(), first_column);
    }
    keys.release();
    store_dkv(p, work, work.start, !FOR_DK, gradient);
  });
}

INLINE void sum_dv(const Params &p, SharedStorage &smem) {
  auto &bwd = smem.bwd;
  Pipeline<2> handed(bwd.own);
  consume<false, HEAD_DIM_V / SLICES>(
      p, smem,
      [&](auto &dv, const KvWorkTile &work, const ColumnMask &band, const Dropout<KEYS> &dropout,
          const QBlockIterator &q_block, StatsReader &stats, int keys, int rows, int first_column) {
        float scores[BLOCK / 2];
        u32 probs[BLOCK / 4];
        stats.gemm_s(scores, bwd.k[keys][0], bwd.q[rows]);
        const Scores<KEYS> rule(p, work, q_block.head, band.key);
        const MaskAndBias<KEYS> mask_and_bias = rule.mask_and_bias(band.key, q_block);
        const KeptBits kept = dropout.of_block(q_block.head, q_block.first);
        wgmma_wait<0>(scores);
        exponentiate(scores, probs, rule, mask_and_bias, band, q_block.first, stats);
        stats.finish();
        kept.zero(probs);
        gemm_nn(dv, probs, bwd.dout[rows], first_column);
        Mbarrier &full = handed.wait_empty();
        UNROLL
        for (int i = 0; i < BLOCK / 2; i += 4) {
          smem.probs[handed.stage()][i / 4][threadIdx.x % 128] = {scores[i], scores[i + 1], scores[i + 2],
                                                                  scores[i + 3]};
        }
        full.arrive();
        handed.advance();
        wgmma_wait<0>(dv, probs);
      });
}

INLINE void sum_dk(const Params &p, SharedStorage &smem) {
  auto &bwd = smem.bwd;
  Pipeline<2> handed(bwd.own);
  consume<true, HEAD_DIM / SLICES>(
      p, smem,
      [&](auto &dk, const KvWorkTile &, const ColumnMask &, const Dropout<KEYS> &dropout,
          const QBlockIterator &q_block, StatsReader &stats, int keys, int rows, int first_column) {
        float dprobs[BLOCK / 2];
        u32 dscores[BLOCK / 4];
        stats.gemm_dp(dprobs, bwd.v[keys][0], bwd.dout[rows]);
        const KeptBits kept = dropout.of_block(q_block.head, q_block.first);
        wgmma_wait<0>(dprobs);
        stats.finish_dp(dprobs, kept);
        handed.wait_full();
        UNROLL
        for (int i = 0; i < BLOCK / 2; i += 4) {
          const float4 four = smem.probs[handed.stage()][i / 4][threadIdx.x % 128];
          dprobs[i] *= four.x;
          dprobs[i + 1] *= four.y;
          dprobs[i + 2] *= four.z;
          dprobs[i + 3] *= four.w;
        }
        round_to(dscores, dprobs);
        gemm_nn(dk, dscores, bwd.q[rows], first_column);
        __syncwarp();
        handed.release();
        wgmma_wait<0>(dk, dscores);
      });
}

PERSISTENT_KERNEL backward_dkv_wide(const __grid_constant__ Params p) {
  SharedStorage &smem = smem_storage<SharedStorage>();
  const auto init = [&] { smem.bwd.init(p); };
  const auto as_consumer = [&](int number) { number == 0 ? sum_dv(p, smem) : sum_dk(p, smem); };
  specialise(init, as_consumer, [&] { as_producer([&] { smem.bwd.produce(p); }, [&] { fill_padding(p); }); });
}
