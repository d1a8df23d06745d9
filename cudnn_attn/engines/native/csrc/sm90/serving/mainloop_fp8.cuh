// The consumer mainloop for an FP8 q over an FP8 cache, with both GEMMs in e4m3.
//
// The tensor cores keep about 14 bits of an FP8 sum. So each block's PV GEMM starts from zero, and is then
// added to the fp32 accumulator. That leaves no registers to overlap a consumer's own GEMMs with its softmax:
// the other consumers' GEMMs do.

#pragma once

#include "../fwd/mainloop.cuh"
#include "handover_fp8.cuh"
#include "transpose.cuh"

#define HANDS_OVER (HEAD_DIM == 576)  // at 512, both consumers compute P

template <class SharedStorage>
struct Fp8Consumer : ConsumerPipelines<SharedStorage, TRANSPOSED_STAGES> {
  using Base = ConsumerPipelines<SharedStorage, TRANSPOSED_STAGES>;
  using Base::smem, Base::first_column, Base::q, Base::k, Base::v, Base::queries;
  static constexpr int PV_COLUMNS = 64, CHUNKS = WIDTH / PV_COLUMNS;
#if HANDS_OVER
  Fp8Handover handover{smem.handed};
#endif

  INLINE Fp8Consumer(SharedStorage &smem, int number) : Base(smem, number, smem.transposed_barriers) {}

  // While one chunk of columns is added, the next one's GEMM runs.
  INLINE void add_product(float (&out)[WIDTH / 2], u32 (&probs)[BLOCK / 8], const float (&weights)[2]) {
    v.wait_full();
    const char *const values = reinterpret_cast<const char *>(&smem.transposed[v.stage()]);
    const SmemDescriptor right(values + first_column / TransposedValues::ROWS * BLOCK, 16);
    float products[CHUNKS][PV_COLUMNS / 2];
    fence_registers(probs);
    UNROLL
    for (int chunk = -1; chunk < CHUNKS; ++chunk) {
      if (const int next = chunk + 1; next < CHUNKS) {
        if (next > 1) v.wait_full();  // as in `finish_before_next_wait`, or three chunks would be live
        wgmma_fence();
        UNROLL
        for (int n = 0; n < BLOCK / 32; ++n)
          wgmma_8(products[next], probs + 4 * n, right.after(next * PV_COLUMNS * 128 + 32 * n), n > 0);
        wgmma_commit();
      }
      if (chunk < 0) continue;
      chunk + 1 < CHUNKS ? wgmma_wait<1>(products[chunk]) : wgmma_wait<0>(products[chunk], probs);
      auto &part = reinterpret_cast<float (&)[PV_COLUMNS / 2]>(out[chunk * PV_COLUMNS / 2]);
      UNROLL
      for (int i = 0; i < PV_COLUMNS / 2; ++i)
        part[i] = fmaf(products[chunk][i], weights[half_of(i)], part[i]);
      fence_registers(part);
    }
    v.release();
  }

  template <class Blocks, class Band, class Rule, class Finish>
  INLINE void mainloop(float (&out)[WIDTH / 2], const Blocks &blocks, const Band &band, const Rule &rule,
                       Fp8Softmax softmax, Finish finish) {
    const float factor = softmax_factor(rule, 0);
    const int2 inner = band.inner_blocks(blocks);
    int stray = 0;
    q.wait_full();
#if HANDS_OVER
    NO_UNROLL
    for (int n = first_column ? blocks.count - 1 : -1; n >= 0; --n) {
      u32 probs[BLOCK / 8];
      handover.take(queries(), probs, softmax, out);
      if (n == 0) q.release();
      add_product(out, probs, softmax.weights);
    }
    if (first_column) return finish(softmax);
#endif
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n) {
      float scores[BLOCK / 2];
      u32 probs[BLOCK / 8];
      k.wait_full();
      SharedStorage::fence_tiles();
      gemm_qk(scores, queries(), smem.k[k.stage()]);
      const KvBlock block = blocks.at(n, k.stage());
      const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(band.rows.row, block);
      wgmma_wait<0>(scores);
      k.release();
      if (n == 0 && !HANDS_OVER) q.release();
      softmax.scale_dots(scores);
      finish_scores(scores, rule, band, block, n < inner.x || n >= inner.y, {}, mask_and_bias, stray);
      softmax.step(probs, scores, factor, out);
#if HANDS_OVER
      handover.give(queries(), probs, softmax, n == 0);
      __syncwarp();
      if (n == 0) q.release();
#endif
      add_product(out, probs, softmax.weights);
    }
    finish(softmax);
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }
};
