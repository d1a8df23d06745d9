// The forward's consumer mainloop, over KV blocks in descending order.

#pragma once

#include "../../common/softmax.cuh"
#include "../../score/dots_to_scores.cuh"
#include "../../score/dropout.cuh"
#include "../gemm.cuh"
#include "../warp_roles.cuh"

#ifndef FEW_ROWS  // see serving/mainloop_few_rows.cuh
#define FEW_ROWS 0
#endif
constexpr int WIDTH = HEAD_DIM_V / (FEW_ROWS ? 4 : SLICES);  // of a warp's output

// A stage of K or V is a whole block, but in mainloop_wide.cuh.
#define IN_CHUNKS (HEAD_DIM == 512 && !HAS_SCALES && !IS_FP8 && !V_IN_K)
#if IN_CHUNKS
constexpr int K_COLUMNS = 128, V_COLUMNS = WIDTH, V_STAGES = SLICES, READING_WARPS = 4 * CLUSTER;
#else
constexpr int K_COLUMNS = stored(HEAD_DIM), READING_WARPS = 4 * WARPGROUPS;
#ifdef V_STAGES  // V has eight bits too; see serving/mainloop_fp8.cuh
constexpr int V_COLUMNS = stored(HEAD_DIM_V);
#else
constexpr int V_COLUMNS = HEAD_DIM_V, V_STAGES = STAGES;
#endif
#endif

// ptxas overlaps a few of a block's exponentials with the previous block's PV GEMM. With plain scores,
// overlapping most of them is faster at head_dim 128, and none at 256 or with three consumers.
constexpr bool HAS_TERMS = HAS_TABLE || HAS_ALIBI || HAS_BIAS || HAS_SCORE_MOD;
constexpr bool OVERLAPS_MOST = !HAS_TERMS && HEAD_DIM == 128 && WARPGROUPS == 2;
constexpr bool OVERLAPS_NONE =
    !HAS_TERMS && !HAS_MASK && !HAS_SOFTCAP && (HEAD_DIM == 256 || WARPGROUPS == 3);

// A consumer's share of a work tile, and its side of the pipelines. `SharedStorage` has the tiles `q`, `k`
// and `values()`, their barriers, and `fence_tiles`, which makes the loaded tiles visible to wgmma.
template <class SharedStorage, int VALUE_STAGES>
struct ConsumerPipelines {
  SharedStorage &smem;
  const int tile, first_column;
  Pipeline<TILE_STAGES> q{smem.q_barriers};
  Pipeline<STAGES> k{smem.k_barriers};
  Pipeline<VALUE_STAGES> v;

  INLINE ConsumerPipelines(SharedStorage &smem, int number, PipelineBarriers<VALUE_STAGES> &of_values)
      : smem(smem), tile(number / SLICES), first_column(number % SLICES * WIDTH), v(of_values) {}

  // The second term is 0. It keeps the compiler from holding a wide tile's many descriptors in registers.
  INLINE auto &queries() const { return smem.q[q.stage() + (HEAD_DIM > 256) * (k.steps / 256)][tile]; }

  // Releases the stages of a work tile in which this consumer has no row. It still takes any `turns`.
  template <class... Turns>
  INLINE void skip(int count, const Turns &...turns) {
    q.wait_full();
    q.release();
    NO_UNROLL
    for (int n = 0; n < count; ++n) {
      k.wait_full();
      k.release();
      if (n > 0) ((turns.wait(), turns.pass()), ...);
      v.wait_full();
      v.release();
    }
  }
};

template <class SharedStorage>
struct Consumer : ConsumerPipelines<SharedStorage, STAGES> {
  using Base = ConsumerPipelines<SharedStorage, STAGES>;
  using Base::smem, Base::first_column, Base::q, Base::k, Base::v, Base::queries;
  const PingPong<> ping_pong;

  INLINE Consumer(SharedStorage &smem, int number) : Base(smem, number, smem.v_barriers), ping_pong(number) {}

  INLINE void skip(int count) { Base::skip(count, ping_pong); }

  // Accumulates P V in `out`. `finish` gets the softmax while the last GEMM runs.
  template <class Blocks, class Band, class Rule, class AnySoftmax, class Finish>
  INLINE void mainloop(float (&out)[WIDTH / 2], const Blocks &blocks, const Band &band, const Rule &rule,
                       AnySoftmax softmax, Finish finish) {
    const float factors[] = {softmax_factor(rule, 0), softmax_factor(rule, 1)};
    const int row = band.rows.row;
    const Dropout<QUERIES> dropout(rule.p, rule.work, row);
    float scores[BLOCK / 2];
#if IS_INT8
    u32 dots[BLOCK / 2];
#else
    auto &dots = scores;
#endif
    u32 probs[BLOCK / 4];
    int stray = 0;

    // The last block releases Q.
    const auto finish_block = [&](int n, KvBlock block, bool at_edge, const ColumnBias &bias,
                                  const MaskAndBias<QUERIES> &mask_and_bias) {
      k.release();
      if (at_edge && n == 0) q.release();
      UNROLL
      for (int i = 0; i < BLOCK / 2 * IS_INT8; ++i) scores[i] = int(dots[i]);
      softmax.scale_dots(scores, at_edge);
      finish_scores(scores, rule, band, block, at_edge, bias, mask_and_bias, stray);
    };
    // Issues block n's QK GEMM and the previous block's PV GEMM together, and then computes its P.
    const auto step = [&](int n, bool at_edge) {
      if (at_edge || !Blocks::IS_SPARSE) k.wait_full();
      KvBlock block = blocks.at(n, k.stage());
      block.masked &= at_edge;
      const ColumnBias bias = rule.column_bias(block.first);
      softmax.load_scales(block);
      if (STAGES > 2) v.wait_full();
      SharedStorage::fence_tiles();
      MaskAndBias<QUERIES> mask_and_bias;
      if (HAS_TABLE) mask_and_bias = rule.mask_and_bias(row, block);
      ping_pong.wait();
      gemm_qk(dots, queries(), smem.k[k.stage()]);
      if (!HAS_TABLE) mask_and_bias = rule.mask_and_bias(row, block);
      // With two stages, V may still be in flight, so it is awaited after the QK GEMM is issued.
      if (STAGES <= 2) {
        v.wait_full();
        SharedStorage::fence_tiles();
      }
      gemm_nn(out, probs, smem.values(v.stage()), first_column);
      ping_pong.pass();
      wgmma_wait<OVERLAPS_NONE ? 0 : 1>(dots);
      finish_block(n, block, at_edge, bias, mask_and_bias);
      if (OVERLAPS_MOST) finish_before_next_wait(v, scores);
      wgmma_wait<0>(out, probs);
      v.release();
      softmax.step(probs, scores, factors, out);
      dropout.zero(probs, rule.head, block.first);
    };

    int n = blocks.count - 1;
    q.wait_full();
    k.wait_full();
    SharedStorage::fence_tiles();
    gemm_qk(dots, queries(), smem.k[k.stage()]);
    const KvBlock last = blocks.at(n, k.stage());
    const ColumnBias bias = rule.column_bias(last.first);
    softmax.load_scales(last);
    const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(row, last);
    const int2 inner = softmax.needs_every_block_checked() ? int2{}
                       : Blocks::IS_SPARSE && !HIDES_LATE  ? int2{1, blocks.count}
                                                           : band.inner_blocks(blocks);
    wgmma_wait<0>(dots);
    finish_block(n, last, true, bias, mask_and_bias);
    softmax.start(probs, scores, factors);
    dropout.zero(probs, rule.head, last.first);
    // A sparse block is known only once its stage is full.
    const auto next_is_unmasked = [&] {
      if constexpr (Blocks::IS_SPARSE) {
        k.wait_full();
        const KvBlock block = blocks.at(n, k.stage());
        return bool(!block.masked & band.shows_all(block));
      }
      return true;
    };
    NO_UNROLL
    while (n-- > 0) {
      NO_UNROLL
      for (; n >= inner.x && n < inner.y && next_is_unmasked(); --n) step(n, false);
      step(n, true);
    }
    v.wait_full();
    SharedStorage::fence_tiles();
    gemm_nn(out, probs, smem.values(v.stage()), first_column);
    finish(softmax);
    wgmma_wait<0>(out, probs);
    v.release();
    if constexpr (CHECKS_INDICES) rule.p.extras.program.report(stray);
  }
};
