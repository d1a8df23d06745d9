// dK and dV of a KV work tile, and with IS_FUSED its share of dQ. Each warpgroup takes 64 keys.

#include "fused_dq.cuh"
#include "q_blocks.cuh"

using Keys = Resident<0, HEAD_DIM>;
using Values = Resident<1, HEAD_DIM>;

// After dV, dP takes fewer registers.
constexpr bool HAS_LATE_DP = IS_FUSED;

struct SharedStorage : QStages {
#if IS_FUSED
  FusedDq<WARPGROUPS>::Storage dq;
#endif
  Keys::Storage k[WARPGROUPS];
  Values::Storage v[WARPGROUPS];
};

INLINE void differentiate(const Params &p, SharedStorage &smem, const KvWorkTile &work) {
  const int tile = warpgroup(), down = uniform(warp_row());
  const PaddedRows padded(p, work);
  const ColumnMask band(p, work, work.start + 64 * tile);
  auto k = load_keys<Keys>(smem.k[tile], p, work, false, band.key);
  auto v = load_keys<Values>(smem.v[tile], p, work, true, band.key);
  const Dropout<KEYS> dropout(p, work, band.key);
  float dk[HEAD_DIM / 2] = {}, dv[HEAD_DIM / 2] = {};
#if IS_FUSED
  FusedDq<WARPGROUPS> dq{smem.dq, smem.k, padded};
#endif
  const auto prologue = [&] {
    k.arrange();
    v.arrange();
  };
  over_q_blocks(p, work, padded, smem, prologue, [&](const Block &block, int stage, auto load_next) {
    u32 dscores[BLOCK / 4] = {};
    if (!band.hides(block.first, down, 16)) {
      const Scores<KEYS> rule(p, work, block.head, band.key);
      const MaskAndBias<KEYS> mask_and_bias = rule.mask_and_bias(band.key, block);
      const RowStats *const stats = smem.stats[stage] + thread_column();
      float scores[BLOCK / 2], dprobs[BLOCK / 2];
      u32 probs[BLOCK / 4];
      gemm_nt(scores, k, smem.q[stage]);
      load_next();
      if (!HAS_LATE_DP) gemm_nt(dprobs, v, smem.dout[stage]);
      exponentiate(scores, probs, rule, mask_and_bias, band, block.first, stats);
      const KeptBits kept = dropout.of_block(block.head, block.first);
      kept.zero(probs);
      warp_gemm_nn(dv, probs, smem.dout[stage]);
      if (HAS_LATE_DP) gemm_nt(dprobs, v, smem.dout[stage]);
      kept.scale(dprobs);
      find_dscores(dscores, scores, dprobs, stats);
      warp_gemm_nn(dk, dscores, smem.q[stage]);
    } else {
      load_next();
    }
#if IS_FUSED
    dq.hand_over(dscores, tile, stage);
    dq.advance(p, block, stage);
#endif
  });
  store_dkv(p, work, band.key, true, dv);
  store_dkv(p, work, band.key, false, dk);
#if IS_FUSED
  dq.finish(p);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    backward_dkv(const __grid_constant__ Params p) {
  if (blockIdx.x < count_kv_work_tiles(p))
    differentiate(p, smem_storage<SharedStorage>(), kv_work_tile(p, blockIdx.x));
  clear_dkv_padding(p);
}
