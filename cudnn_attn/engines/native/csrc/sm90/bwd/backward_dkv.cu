// The dK/dV kernel for head_dim up to 128. Each consumer accumulates both for 64 keys, over a GQA group.
// With IS_FUSED it is the whole backward: it also adds dQ to an fp32 accumulator in gmem, and does the pre-
// and postprocessing.

#include "consumer.cuh"
#if IS_FUSED
#include "fused_processing.cuh"
#endif

// At head_dim 64 the softmax takes about as long as the GEMMs, and under a mask longer. A consumer holds the
// ping-pong barrier until it has computed P.
constexpr bool USES_PING_PONG = IS_FUSED && HEAD_DIM == 64 && !HAS_MASK;
// A lone consumer starts an iteration's first GEMM under the previous one's last.
constexpr bool OVERLAPS_ITERATIONS = WARPGROUPS == 1;

struct SharedStorage {
#if IS_FUSED
  DqStorage dq_writer;
  FusedStorage bwd;
#else
  BwdStorage<WARPGROUPS> bwd;
#endif
};

INLINE void consume(const Params &p, SharedStorage &smem, int number) {
  auto &bwd = smem.bwd;
  Pipeline keys(bwd.key_barriers);
  Pipeline rows(bwd.row_barriers), rows_before(bwd.row_barriers);
  const PingPong<USES_PING_PONG> ping_pong(number);
  StatsReader stats(bwd.stats);
#if IS_FUSED
  DqWriter dq_writer{smem.dq_writer, bwd.own, {number}};
#endif
  bwd.queue.consume_each([&](const auto &work) {
#if IS_FUSED
    pre_and_postprocess(p, bwd, rows, work, number);
    if (!work.own().task) return;
#endif
    const ColumnMask band(p, work, work.start + 64 * number);
    const Dropout<KEYS> dropout(p, work, band.key);
    auto &k = bwd.k[keys.stage()];
    auto &v = bwd.v[keys.stage()];
    QBlockIterator q_block(p, work);
#if IS_FUSED
    DqAccumTile *const dq_accum = dq_writer.dq_tile.in_global(p, work, 0, 0);
#endif
    keys.wait_full();
    clear_unseen_keys(p, work, band.key, number, k[number], v[number]);
    float dk[HEAD_DIM / 2] = {}, dv[HEAD_DIM_V / 2] = {};
    u32 dscores[BLOCK / 4] = {};
    const auto release_before = [&] {
      if (rows_before.steps != rows.steps) rows_before.release();
    };
    NO_UNROLL
    for (; q_block.left > 0; q_block.advance(p)) {
      rows.wait_full();
      q_block.read(bwd.steps, rows.stage());
      stats.wait_full();
      if (!IS_FUSED && !OVERLAPS_ITERATIONS && band.hides(q_block.first)) {
        rows.release();
        stats.release();
        continue;
      }
      const auto &q = bwd.q[rows.stage()];
      const auto &dout = bwd.dout[rows.stage()];
      float scores[BLOCK / 2], dprobs[BLOCK / 2];
      u32 probs[BLOCK / 4];
#if HAS_TABLE
      const MaskAndBias<KEYS> mask_and_bias(p, work, q_block.head, band.key, q_block);
#endif
      ping_pong.wait();
      stats.gemm_s(scores, k[number], q);
      if (OVERLAPS_ITERATIONS) {
        wgmma_wait<1>(dk, dv, dscores);
        release_before();
      }
#if !HAS_TABLE
      const MaskAndBias<KEYS> mask_and_bias(p, work, q_block.head, band.key, q_block);
#endif
      stats.gemm_dp(dprobs, v[number], dout);
      const Scores<KEYS> rule(p, work, q_block.head, band.key);
      const KeptBits kept = dropout.of_block(q_block.head, q_block.first);
      wgmma_wait<1>(scores);
      exponentiate(scores, probs, rule, mask_and_bias, band, q_block.first, stats);
      kept.zero(probs);
      if (BLOCK == 128) finish_before_next_wait(rows, scores, probs);
      wgmma_wait<0>(dprobs);
      stats.finish_dp(dprobs, kept);
      ping_pong.pass();
      UNROLL
      for (int i = 0; i < BLOCK / 2; ++i) scores[i] *= dprobs[i];
      round_to(dscores, scores);
      gemm_nn(dv, probs, dout);
#if IS_FUSED
      dq_writer.share(dscores);
      if (!dq_writer.lags()) {
        dq_writer.head = q_block.head;
        dq_writer.row = q_block.first;
      }
      dq_writer.start(k);
      gemm_nn(dk, dscores, q);
      wgmma_wait<1>(dq_writer.dq, dv, probs);
      dq_writer.hand_over(p.problem, work, dq_accum);
      if (dq_writer.lags()) {
        dq_writer.head = q_block.head;
        dq_writer.row = q_block.first;
      }
#else
      gemm_nn(dk, dscores, q);
#endif
      if (OVERLAPS_ITERATIONS) {
        wgmma_wait<1>(dv, probs);
        rows.advance();
      } else {
        wgmma_wait<0>(dk, dv, dscores);
        rows.release();
      }
    }
    if (OVERLAPS_ITERATIONS) {
      wgmma_wait<0>(dk, dv, dscores);
      release_before();
    }
#if IS_FUSED
    if (dq_writer.row >= 0) {
      dq_writer.start(k);
      wgmma_wait<0>(dq_writer.dq);
      dq_writer.hand_over(p.problem, work, dq_accum);
    }
#endif
    keys.release();
    store_dkv(p, work, band.key, false, dk);
    store_dkv(p, work, band.key, true, dv);
#if IS_FUSED
    dq_writer.announce(work.own().group(p), work.credit(p));
#endif
  });
#if IS_FUSED
  dq_writer.announce(-1, 0);
#endif
}

INLINE void produce(const Params &p, SharedStorage &smem) {
#if IS_FUSED
  load_fused_work(p, smem.bwd);
#else
  smem.bwd.produce(p);
#endif
}

// The work of the producer warps that issue no loads.
INLINE void assist(const Params &p, SharedStorage &smem) {
  fill_padding(p);
#if IS_FUSED
  const int number = threadIdx.x / 32 - 1;
  if (number == WARPGROUPS)
    schedule_fused_work(p, smem.bwd);
  else if (lane() == 0)
    smem.bwd.own.reduce_tiles(p, smem.dq_writer, number);
#endif
}

PERSISTENT_KERNEL backward_dkv(const __grid_constant__ Params p) {
  SharedStorage &smem = smem_storage<SharedStorage>();
  const auto init = [&] { smem.bwd.init(p); };
  const auto as_consumer = [&](int number) { consume(p, smem, number); };
  specialise(init, as_consumer, [&] { as_producer([&] { produce(p, smem); }, [&] { assist(p, smem); }); });
}
