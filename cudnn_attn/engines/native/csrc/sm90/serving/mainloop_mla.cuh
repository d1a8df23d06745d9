// MLA's mainloop, where V is the first columns of K and smem holds only two KV blocks.
//
// A block's two GEMMs end before the next one's start, so one stage is always free to load.

#pragma once

#include "../fwd/handover.cuh"
#include "../fwd/mainloop.cuh"

template <class SharedStorage>
struct MlaConsumer : Consumer<SharedStorage> {
  Handover handover;

  INLINE MlaConsumer(SharedStorage &smem, int number)
      : Consumer<SharedStorage>(smem, number), handover{smem.handed} {}

  template <class Band, class Rule, class Finish>
  INLINE void mainloop(float (&out)[WIDTH / 2], const KvBlockRange &blocks, const Band &band,
                       const Rule &rule, Softmax softmax, Finish finish) {
    SharedStorage &smem = this->smem;
    auto &q = this->q;
    auto &k = this->k;
    int stray = 0;
    q.wait_full();
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n) {
      u32 probs[BLOCK / 4];
      k.wait_full();
      SharedStorage::fence_tiles();
      if (this->first_column == 0) {
        float scores[BLOCK / 2];
        gemm_nt(scores, this->queries(), smem.k[k.stage()]);
        const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(0, blocks[n]);
        wgmma_wait<0>(scores);
        finish_scores<true>(scores, rule, band, blocks[n], true, {}, mask_and_bias, stray);
        softmax.step(probs, scores, {LOG2_E / UNIT, LOG2_E / UNIT}, out);
        handover.write(probs, softmax);
        handover.signal();
      } else {
        handover.take(probs, softmax, out);
      }
      if (n == 0) q.release();
      gemm_nn(out, probs, smem.k[k.stage()], this->first_column);
      wgmma_wait<0>(out, probs);
      k.release();
    }
    finish(softmax);
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }
};
