// A fragment's bits of a mask and its part of a full bias. Its rows are along AXIS.
//
// A mainloop finds the bits right after it issues the QK GEMM, since issuing the next GEMM blocks the warp. A
// bias comes from DRAM, so its loads may start before that.

#pragma once

#include "../schedule/block_sparse.cuh"

template <Axis AXIS>
struct MaskAndBias {
  u32 shown[(BLOCK + 63) / 64];
  BiasPair pairs[BLOCK / 4];  // with a query in each row
  bool masked, biased;

  MaskAndBias() = default;

  // The fragment has 64 rows from `row` on, and the block's tokens for columns.
  INLINE MaskAndBias(const Params &p, const WorkTile &work, int head, int row, const Block &block)
      : masked(HAS_MASK && block.masked), biased(HAS_TABLE && block.biased) {
    if constexpr (HAS_TABLE) {
      if (biased) read_bias(p, work, head, row, block.first);
    }
    if constexpr (HAS_MASK) {
      if (masked) read_mask(p.extras.mask, work, head, row, block.first);
    }
  }

  INLINE void read_mask(const MaskSource &mask, const WorkTile &work, int head, int row, int first) {
    const int plane = mask.planes.of(work.sequence.number, head), part = threadIdx.x / 32 % 4;
    if (AXIS == QUERIES)
      mask.find<false>(shown, plane, row, first & ~63, part);
    else
      mask.find<true>(shown, plane, first & ~63, row, part);
    if (BLOCK < 64) shown[0] >>= first % 64 / 2;
  }

  // Calls `visit(n, address, is_real)` for each pair of elements that this thread holds of a full bias.
  template <class T, class Visit>
  INLINE static void for_each_pair(T *bias, const Strides &strides, const WorkTile &work, int entry, int head,
                                   int row, int first, Visit visit) {
    const int query = (AXIS == QUERIES ? row + warp_row() : first) + lane() / 4;
    const int key = (AXIS == QUERIES ? first : row + warp_row()) + thread_column();
    T *const corner = opaque(bias + strides.of(entry, query, head) + key);
    const int rows = work.sequence.q_len - query, keys = work.sequence.kv_len - key;
    UNROLL
    for (int n = 0; n < BLOCK / 4; ++n) {
      const int down = 8 * (AXIS == QUERIES ? n % 2 : n / 2), over = 8 * (AXIS == QUERIES ? n / 2 : n % 2);
      visit(n, corner + down * strides.token + over, down < rows && over < keys);
    }
  }

  INLINE void read_bias(const Params &p, const WorkTile &work, int head, int row, int first) {
    for_each_pair(p.tensors.bias, p.tensors.bias_strides, work, work.sequence.number, head, row, first,
                  [&](int n, const BiasElement *from, bool is_real) {
                    pairs[n] = is_real ? BiasPair::load(from) : BiasPair{};
                  });
  }

  INLINE void add_to(float (&scores)[BLOCK / 2], float unit) const {
    if (!biased) return;
    UNROLL
    for (int i = 0; i < BLOCK / 2; i += 2) {
      const BiasPair pair = AXIS == QUERIES ? pairs[i / 2] : pairs[i / 2].transposed();
      scores[i] += pair[0] * unit;
      scores[i + 1] += pair[1] * unit;
    }
  }

  INLINE void hide(float (&scores)[BLOCK / 2]) const {
    if (!masked) return;
    UNROLL
    for (int i = 0; i < BLOCK / 2; ++i) {
      if (!(shown[i / 32] >> i % 32 & 1)) scores[i] = -INFINITE;
    }
  }
};
