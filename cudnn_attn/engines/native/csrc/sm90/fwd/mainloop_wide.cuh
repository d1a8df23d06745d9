// The forward's consumer mainloop at head_dim 512, where smem holds only one block of K and one of V.
//
// Both are loaded and released in chunks of columns, so the next block streams in behind the GEMMs. A stage
// of K's pipeline is a quarter of a block, and one of V's is a consumer's half. The second consumer's PV GEMM
// runs under the first one's softmax. With so few rows the loads from L2 matter, and a CLUSTER halves them.

#pragma once

#include "handover.cuh"
#include "mainloop.cuh"

template <class SharedStorage>
struct WideConsumer {
  static constexpr int tile = 0;
  SharedStorage &smem;
  const int first_column;
  Pipeline<TILE_STAGES> q{smem.q_barriers};
  Pipeline<STAGES> k{smem.k_barriers}, k_read{smem.k_barriers};  // the next chunks to wait for and to release
  Pipeline<V_STAGES> v{smem.v_barriers};
  Handover handover{smem.handed};

  INLINE WideConsumer(SharedStorage &smem, int number) : smem(smem), first_column(number * WIDTH) {
    v.steps = number;
  }

  // Issues a block's QK GEMM, and releases all but its last chunk. It calls `meanwhile` under the first.
  template <class Meanwhile>
  INLINE void gemm_qk(float (&scores)[BLOCK / 2], Meanwhile meanwhile) {
    // The second term is 0. It keeps the compiler from holding Q's many descriptors in registers.
    const auto *const queries =
        reinterpret_cast<SmemTile<64, K_COLUMNS> *>(smem.q[q.stage() + k.steps / 256]);
    SharedStorage::fence_tiles();
    gemm_nt(scores, queries[0], smem.k[k.stage()]);
    k.advance();
    meanwhile();
    UNROLL
    for (int chunk = 1; chunk < HEAD_DIM / K_COLUMNS; ++chunk) {
      k.wait_full();
      SharedStorage::fence_tiles();
      gemm_nt<true>(scores, queries[chunk], smem.k[k.stage()]);
      k.advance();
      wgmma_wait<1>();
      k_read.release_in_cluster();
    }
  }

  INLINE void gemm_pv(float (&out)[WIDTH / 2], u32 (&probs)[BLOCK / 4]) {
    v.wait_full();
    SharedStorage::fence_tiles();
    gemm_nn(out, probs, smem.v[v.stage()]);
  }

  INLINE void release_values() {
    v.release_in_cluster();
    v.advance();  // past the other consumer's half
  }

  template <class Blocks, class Band, class Rule>
  INLINE void lead(float (&out)[WIDTH / 2], const Blocks &blocks, const Band &band, const Rule &rule,
                   Softmax &softmax) {
    const float factors[] = {softmax_factor(rule, 0), softmax_factor(rule, 1)};
    const int row = band.rows.row;
    const Dropout<QUERIES> dropout(rule.p, rule.work, row);
    float scores[BLOCK / 2];
    u32 probs[BLOCK / 4];
    int stray = 0;

    // Issues block n's QK GEMM and the previous block's PV GEMM, and then computes its P.
    const auto step = [&](int n, bool at_edge, bool is_first) {
      k.wait_full();
      const KvBlock block = blocks.at(n, k.stage());
      const ColumnBias bias = rule.column_bias(block.first);
      gemm_qk(scores, [&] {
        if (!is_first) handover.write(probs, softmax);
      });
      if (!is_first) gemm_pv(out, probs);
      const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(row, block);
      is_first ? wgmma_wait<0>(scores) : wgmma_wait<1>(scores);
      k_read.release_in_cluster();
      if (!is_first) handover.signal();
      if (at_edge && n == 0) q.release();
      finish_scores(scores, rule, band, block, at_edge, bias, mask_and_bias, stray);
      if (is_first) {
        softmax.start(probs, scores, factors);
      } else {
        wgmma_wait<0>(out, probs);
        release_values();
        softmax.step(probs, scores, factors, out);
      }
      dropout.zero(probs, rule.head, block.first);
    };

    int n = blocks.count - 1;
    const int2 inner = band.inner_blocks(blocks);
    step(n, true, true);
    NO_UNROLL
    while (n-- > 0) {
      NO_UNROLL
      for (; n >= inner.x && n < inner.y; --n) step(n, false, false);
      step(n, true, false);
    }
    handover.write(probs, softmax);
    handover.signal();
    gemm_pv(out, probs);
    wgmma_wait<0>(out, probs);
    release_values();
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }

  INLINE void follow(float (&out)[WIDTH / 2], int count, Softmax &softmax) {
    q.release();
    NO_UNROLL
    for (int n = 0; n < count; ++n) {
      u32 probs[BLOCK / 4];
      handover.take(probs, softmax, out);
      gemm_pv(out, probs);
      wgmma_wait<0>(out, probs);
      release_values();
    }
  }

  // As `Consumer`'s.
  template <class Blocks, class Band, class Rule, class Finish>
  INLINE void mainloop(float (&out)[WIDTH / 2], const Blocks &blocks, const Band &band, const Rule &rule,
                       Softmax softmax, Finish finish) {
    q.wait_full();
    if (first_column == 0)
      lead(out, blocks, band, rule, softmax);
    else
      follow(out, blocks.count, softmax);
    finish(softmax);
  }
};
