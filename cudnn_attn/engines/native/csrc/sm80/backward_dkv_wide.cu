// backward_dkv.cu for head_dim over 128, where dK and dV together are too much for a thread's registers.
//
// Both warpgroups take the same 64 keys. The first has K, and computes P and dV. The second has V, and
// computes dP, dS and dK. Each warp of the first hands P to its twin through smem.

#include "fused_dq.cuh"
#include "q_blocks.cuh"

constexpr int WIDTH = HEAD_DIM / SLICES;
using KeysOrValues = Resident<TILE_STAGES, HEAD_DIM>;

struct SharedStorage : QStages {
#if IS_FUSED
  InSmem<HEAD_DIM>::Storage k;
  FusedDq<1>::Storage dq;
#endif
  float4 factors[BLOCK / 8][128];
  KeysOrValues::Storage none;
};

INLINE void differentiate(const Params &p, SharedStorage &smem, const KvWorkTile &work) {
  const bool has_dk = warpgroup();
  const int twins = 1 + threadIdx.x / 32 % 4, thread = threadIdx.x % 128;  // their barrier
  const PaddedRows padded(p, work);
  const ColumnMask band(p, work, work.start);
  auto own = load_keys<KeysOrValues>(smem.none, p, work, has_dk, band.key);
  const int first_column = work.slice() * WIDTH;
  const Dropout<KEYS> dropout(p, work, band.key);
  float sums[WIDTH / 2] = {};
#if IS_FUSED
  if (!has_dk) load_keys<InSmem<HEAD_DIM>>(smem.k, p, work, false, band.key);
  FusedDq<1> dq{smem.dq, &smem.k, padded};
#endif
  const auto prologue = [&] { own.arrange(); };
  over_q_blocks(p, work, padded, smem, prologue, [&](const Block &block, int stage, auto load_next) {
    const RowStats *const stats = smem.stats[stage] + thread_column();
    float dots[BLOCK / 2];
    u32 left[BLOCK / 4];
    gemm_nt(dots, own, has_dk ? smem.dout[stage] : smem.q[stage]);
    load_next();
    if (!has_dk) {
      const Scores<KEYS> rule(p, work, block.head, band.key);
      exponentiate(dots, left, rule, rule.mask_and_bias(band.key, block), band, block.first, stats);
      UNROLL
      for (int i = 0; i < BLOCK / 8; ++i) smem.factors[i][thread] = four_of(dots, i);
      named_barrier_sync(twins, 64);
      dropout.of_block(block.head, block.first).zero(left);
    } else {
      float factors[BLOCK / 2];
      dropout.of_block(block.head, block.first).scale(dots);
      named_barrier_sync(twins, 64);
      UNROLL
      for (int i = 0; i < BLOCK / 8; ++i) set_four(factors, i, smem.factors[i][thread]);
      find_dscores(left, factors, dots, stats);
#if IS_FUSED
      dq.hand_over(left, 0, stage);
#endif
    }
    warp_gemm_nn(sums, left, has_dk ? smem.q[stage] : smem.dout[stage], first_column);
#if IS_FUSED
    dq.advance(p, block, stage);
#endif
  });
  store_dkv(p, work, band.key, !has_dk, sums);
#if IS_FUSED
  dq.finish(p);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    backward_dkv_wide(const __grid_constant__ Params p) {
  if (blockIdx.x < count_kv_work_tiles(p))
    differentiate(p, smem_storage<SharedStorage>(), kv_work_tile(p, blockIdx.x));
  clear_dkv_padding(p);
}
