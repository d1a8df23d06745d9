// Asynchronous GEMMs of whole tiles. `wgmma_wait` waits for them.

#pragma once

#include "../common/smem_tile.cuh"
#include "../ptx/sm90/tma.cuh"
#include "../ptx/sm90/warp.cuh"
#include "../ptx/sm90/wgmma.cuh"
#include "pipeline.cuh"

// Calls `issue(descriptor of A, of B, k)` for each k step of 32 bytes.
template <int STEPS, int ROWS, int COLUMNS, class Issue>
INLINE void over_k_steps(const SmemTile<64, COLUMNS> &a, const SmemTile<ROWS, COLUMNS> &b, Issue issue) {
  const SmemDescriptor left(&a, 16), right(&b, 16);
  wgmma_fence();
  UNROLL
  for (int k = 0; k < STEPS; ++k) {
    const u32 slab = k / 4, within = k % 4 * 32;
    issue(left.after(slab * a.SLAB_BYTES + within), right.after(slab * b.SLAB_BYTES + within), k);
  }
}

// result = A B^T, or with ADDS +=, with both in smem. `add_more` may issue more k steps in the same commit
// group.
template <bool ADDS = false, int ROWS, int DEPTH, class... AddMore>
INLINE void gemm_nt(float (&result)[ROWS / 2], const SmemTile<64, DEPTH> &a, const SmemTile<ROWS, DEPTH> &b,
                    AddMore... add_more) {
  over_k_steps<used(DEPTH) / 16>(
      a, b, [&](u64 left, u64 right, int k) { wgmma<0>(result, left, right, ADDS || k > 0); });
  (add_more(), ...);
  wgmma_commit();
}

// The QK GEMM. With IS_FP8 it is in e4m3, or into integers in int8.
template <class Sum, int ROWS, int COLUMNS>
INLINE void gemm_qk(Sum (&result)[ROWS / 2], const SmemTile<64, COLUMNS> &a,
                    const SmemTile<ROWS, COLUMNS> &b) {
  if constexpr (IS_FP8) {
    over_k_steps<HEAD_DIM / 32>(a, b,
                                [&](u64 left, u64 right, int k) { wgmma_8(result, left, right, k > 0); });
    wgmma_commit();
  } else {
    gemm_nt(result, a, b);
  }
}

// An A operand in registers. Pair `i` is in the thread's row `i % 2`.
template <int DEPTH>
struct RegisterOperand {
  u32 pairs[DEPTH / 4];

  INLINE RegisterOperand(SmemTile<64, DEPTH> &tile) {
    const int row = warp_row() + lane() % 16;
    UNROLL
    for (int k = 0; k < DEPTH / 16; ++k) ldmatrix(pairs + 4 * k, &tile.chunk(row, 2 * k + lane() / 16));
  }
};

template <bool ADDS = false, int ROWS, int DEPTH>
INLINE void gemm_nt(float (&result)[ROWS / 2], RegisterOperand<DEPTH> &a, const SmemTile<ROWS, DEPTH> &b) {
  const SmemDescriptor right(&b, 16);
  fence_registers(a.pairs);
  wgmma_fence();
  UNROLL
  for (int k = 0; k < used(DEPTH) / 16; ++k) {
    wgmma<0>(result, a.pairs + 4 * k, right.after(k / 4 * b.SLAB_BYTES + k % 4 * 32), ADDS || k > 0);
  }
  wgmma_commit();
}

// Q and dO, or Q and its tangent, are held in registers where they fit, and where their GEMMs would otherwise
// be bound by smem bandwidth.
constexpr bool HOLDS_ROWS = HEAD_DIM == 128;

template <int DEPTH>
INLINE decltype(auto) left_operand(SmemTile<64, DEPTH> &tile) {
  if constexpr (HOLDS_ROWS)
    return RegisterOperand(tile);
  else
    return tile;
}

// sum += P B, for as many columns of B as `sum` has, from `first_column` on.
template <int N, int ROWS, int COLUMNS>
INLINE void gemm_nn(float (&sum)[N], u32 (&probs)[ROWS / 4], const SmemTile<ROWS, COLUMNS> &b,
                    int first_column = 0) {
  const SmemDescriptor right(b.slabs[first_column / 64], b.SLAB_BYTES);
  auto &part = reinterpret_cast<float (&)[used(2 * N) / 2]>(sum);
  fence_registers(probs);
  fence_registers(sum);
  wgmma_fence();
  UNROLL
  for (int k = 0; k < ROWS / 16; ++k) wgmma<1>(part, probs + 4 * k, right.after(k * 2048), 1);
  wgmma_commit();
}

// result = A^T B, for one slab of each. B's rows are in two tiles.
template <int COLUMNS_A, int COLUMNS_B>
INLINE void gemm_tn(float (&result)[32], const SmemTile<128, COLUMNS_A> &a, int slab_a,
                    const SmemTile<64, COLUMNS_B> (&b)[2], int slab_b) {
  const SmemDescriptor left(a.slabs[slab_a], a.SLAB_BYTES), right(b[0].slabs[slab_b], b[0].SLAB_BYTES);
  wgmma_fence();
  UNROLL
  for (int k = 0; k < 8; ++k) {
    wgmma<1>(result, left.after(k * 2048), right.after(k / 4 * sizeof(b[0]) + k % 4 * 2048), k > 0);
  }
  wgmma_commit();
}

// ptxas hoists a `wgmma_wait` above the arithmetic that should overlap its GEMM. Waiting again on a full
// stage starts a new basic block, which keeps that arithmetic before the wait.
template <int COUNT, class... Registers>
INLINE void finish_before_next_wait(const Pipeline<COUNT> &full, Registers &...results) {
  (fence_registers(results), ...);
  full.wait_full();
}
