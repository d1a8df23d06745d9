// MLA's mainloop for a tile of 16 rows, where three quarters of each wgmma would be padding.
//
// The first consumer computes K Q^T, whose 64 rows are a block's keys, and passes it on through smem. Each
// warp of the second then runs the softmax of all 16 rows, and a quarter of the PV GEMM on mma.sync.

#pragma once

#include "../../common/warp_gemm.cuh"
#include "../fwd/mainloop.cuh"

struct SharedDots {
  float of_rows[16][BLOCK + 8];  // padded against bank conflicts
  PipelineBarriers<1> barriers;

  INLINE void init() { barriers.init(128, 4); }
};

template <class SharedStorage>
struct FewRowsConsumer : ConsumerPipelines<SharedStorage, STAGES> {
  using Base = ConsumerPipelines<SharedStorage, STAGES>;
  using Base::smem, Base::q, Base::k, Base::queries;
  const int first_column = threadIdx.x / 32 % 4 * WIDTH;  // of this warp, and not of the consumer
  Pipeline<1> handed{smem.handed.barriers};

  INLINE FewRowsConsumer(SharedStorage &smem) : Base(smem, 0, smem.v_barriers) {}

  // The first consumer's side.
  INLINE void hand_over_dots(int count) {
    q.wait_full();
    NO_UNROLL
    for (int n = 0; n < count; ++n) {
      float dots[8];
      k.wait_full();
      SharedStorage::fence_tiles();
      over_k_steps<HEAD_DIM / 16>(smem.k[k.stage()], queries(), [&](u64 keys, u64 queries, int i) {
        wgmma<0>(dots, keys, queries, i > 0);
      });
      wgmma_commit();
      Mbarrier &full = handed.wait_empty();
      wgmma_wait<0>(dots);
      UNROLL
      for (int i = 0; i < 8; ++i)
        smem.handed.of_rows[thread_column() + column_of(i)][thread_row() + 8 * half_of(i)] = dots[i];
      full.arrive();
      handed.advance();
      k.release();
    }
    q.release();
  }

  INLINE void take_dots(float (&dots)[BLOCK / 2]) {
    handed.wait_full();
    UNROLL
    for (int i = 0; i < BLOCK / 2; i += 2) {
      const float &first = smem.handed.of_rows[lane() / 4 + 8 * half_of(i)][thread_column() + column_of(i)];
      const float2 pair = reinterpret_cast<const float2 &>(first);
      dots[i] = pair.x;
      dots[i + 1] = pair.y;
    }
    __syncwarp();
    handed.release();
  }

  // The second consumer's side, as `Consumer`'s.
  template <class Band, class Rule, class Finish>
  INLINE void mainloop(float (&out)[WIDTH / 2], const KvBlockRange &blocks, const Band &band,
                       const Rule &rule, Softmax softmax, Finish finish) {
    int stray = 0;
    q.wait_full();
    q.release();
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n) {
      float scores[BLOCK / 2];
      u32 probs[BLOCK / 4];
      const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(0, blocks[n]);
      k.wait_full();
      take_dots(scores);
      finish_scores<true>(scores, rule, band, blocks[n], true, {}, mask_and_bias, stray);
      softmax.step(probs, scores, {LOG2_E / UNIT, LOG2_E / UNIT}, out);
      warp_gemm_nn(out, probs, smem.k[k.stage()], first_column);
      k.release_after_loads();
    }
    finish(softmax);
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }
};
