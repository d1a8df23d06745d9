// Decode's two GEMMs on mma.sync: one warp, 16 rows and one KV block, laid out as in common/fragment.cuh.

#pragma once

#include "../ptx/mma.cuh"
#include "team.cuh"

// An FP8 cache stays in FP8 in smem, with two elements in each 16-bit column.
constexpr int IN_A_COLUMN = HAS_SCALES ? 2 : 1, KEY_COLUMNS = KEY_WIDTH / IN_A_COLUMN,
              VALUE_COLUMNS = WIDTH / IN_A_COLUMN;
// Where a key and its value are 64 bytes each, they share a row of smem. Odd rows have V first, which avoids
// bank conflicts.
#define SHARES_ROWS (HAS_SCALES && HEAD_DIM == 64)
INLINE int first_chunk(bool is_values, int row) { return SHARES_ROWS ? 4 * ((row ^ is_values) & 1) : 0; }
INLINE int chunk_of_key(int n) { return SHARES_ROWS ? lane() % 4 : own_chunk(n); }
using KeyTile = SmemTile<BLOCK, KEY_COLUMNS>;
using ValueTile = SmemTile<BLOCK, VALUE_COLUMNS>;
using RopeTile = u32[BLOCK][ROPE_WIDTH / 4];

// Q in registers. A thread takes whole 16-byte chunks of K, and the same columns of Q.
struct Queries {
  static constexpr int CHUNKS = KEY_COLUMNS / 32;
  uint4 eights[2][CHUNKS * IN_A_COLUMN];
  uint2 ropes[2] = {};
  float scales[2];

  INLINE Queries(const ServingParams &p, const WorkTile &work, const PackGqaTile &rows, int count) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      for (uint4 &eight : eights[half]) eight = {};
      scales[half] = 1;
      if (8 * half >= count) continue;
      const uint4 *const row = reinterpret_cast<const uint4 *>(find_query(p.q, work, rows.own[half]));
      UNROLL
      for (int i = 0; i < CHUNKS * IN_A_COLUMN; ++i) {
        const int eight =
            slice() * KEY_WIDTH / 8 + chunk_of_key(i / IN_A_COLUMN) * IN_A_COLUMN + i % IN_A_COLUMN;
        if (row && 8 * eight < p.common.problem.d)
          eights[half][i] =
              IS_FP8 ? widen_fp8(__ldg(reinterpret_cast<const uint2 *>(row) + eight)) : __ldg(row + eight);
      }
      if (IS_FP8) {  // fp16 holds it exactly, and takes the sign of both scales
        const bool negates = (scales[half] = or_one(p.common.extras.scales.q)) * p.k_scale.of(work.unit) < 0;
        const u32 signs = negates ? 0x80008000 : 0;
        for (uint4 &x : eights[half]) x = {x.x ^ signs, x.y ^ signs, x.z ^ signs, x.w ^ signs};
        if (negates) scales[half] = -scales[half];
        continue;
      }
      if (!HAS_SCALES) continue;
      QueryScale scale;
      if constexpr (IS_SLICED) {
        const uint4 *const rope = reinterpret_cast<const uint4 *>(find_query(p.q_rope, work, rows.own[half]));
        UNROLL
        for (int i = 0; i < HEAD_DIM / 8; i += 4) {  // the team must agree on the row's scale
          const uint4 *const from = i < ROPE_FROM / 8 ? row + i : rope + (i - ROPE_FROM / 8);
          scale.see(row && 8 * (i + lane() % 4) < p.common.problem.d ? __ldg(from + lane() % 4) : uint4{});
        }
        const int column = slice() * ROPE_WIDTH + lane() % 4 * 4;
        if (HAS_ROPE && row && ROPE_FROM + column < p.common.problem.d)
          ropes[half] = __ldg(reinterpret_cast<const uint2 *>(rope) + column / 4);
      } else {
        for (const uint4 &eight : eights[half]) scale.see(eight);
      }
      scales[half] = scale.settle(p.k_scale.of(work.unit));
      for (uint4 &eight : eights[half]) scale.convert(eight);
      ropes[half] = {scale.to_f16(ropes[half].x), scale.to_f16(ropes[half].y)};
    }
  }

  INLINE void gemm_rope(float (&dots)[BLOCK / 2], const RopeTile &k) const {
    const u32 pairs[] = {ropes[0].x, ropes[1].x, ropes[0].y, ropes[1].y};
    UNROLL
    for (int key = 0; key < BLOCK; key += 16) {
      const uint4 wide = widen_fp8({k[key + lane() / 4][lane() % 4], k[key + 8 + lane() / 4][lane() % 4]});
      mma(dots + key / 2, pairs, wide.x, wide.y);
      mma(dots + key / 2 + 4, pairs, wide.z, wide.w);
    }
  }

  INLINE void gemm_qk(float (&dots)[BLOCK / 2], KeyTile &k) const {
    UNROLL
    for (int n = 0; n < CHUNKS; ++n) {
      UNROLL
      for (int key = 0; key < BLOCK; key += 8) {
        const uint4 x = k.chunk(key + lane() / 4, first_chunk(false, lane() / 4) + chunk_of_key(n));
        const auto add = [&](int i, uint4 eight) { mma(dots + key / 2, eights[0][i], eights[1][i], eight); };
        if (HAS_SCALES) {
          add(2 * n, widen_fp8({x.x, x.y}));
          add(2 * n + 1, widen_fp8({x.z, x.w}));
        } else
          add(n, x);
      }
    }
  }
};

// O += P V. In FP8, the even columns of each 16 go to four accumulators, and the odd ones to the next four.
INLINE void gemm_pv(float (&out)[WIDTH / 2], const u32 (&probs)[BLOCK / 4], ValueTile &v) {
  UNROLL
  for (int key = 0; key < BLOCK; key += 16) {
    UNROLL
    for (int n = 0; n < VALUE_COLUMNS / 8; n += 2) {
      u32 x[4];  // two chunks, each of 8 keys and of the next 8
      ldmatrix<true>(x, &v.chunk(key + lane() % 16, first_chunk(true, lane()) + n + lane() / 16));
      UNROLL
      for (int i = 0; i < 2; ++i) {
        float *const sums = out + 4 * IN_A_COLUMN * (n + i);
        if (HAS_SCALES) {
          const uint4 wide =
              widen_fp8({__byte_perm(x[2 * i], 0, 0x3120), __byte_perm(x[2 * i + 1], 0, 0x3120)});
          mma(sums, probs + key / 4, wide.x, wide.z);
          mma(sums + 4, probs + key / 4, wide.y, wide.w);
        } else {
          mma(sums, probs + key / 4, x[2 * i], x[2 * i + 1]);
        }
      }
    }
  }
}

// Scales and stores the thread's row `half`. `four(n)` is the destination of its n-th float4.
template <class Four>
INLINE void store_output(const float (&out)[WIDTH / 2], int half, float factor, Four four) {
  UNROLL
  for (int n = 0; n < VALUE_COLUMNS / 8; ++n) {
    const float *const x = out + 4 * IN_A_COLUMN * n + 2 * half;
    if constexpr (HAS_SCALES)
      four(4 * n + lane() % 4) = {x[0] * factor, x[4] * factor, x[1] * factor, x[5] * factor};
    else
      reinterpret_cast<float2 *>(&four(2 * n + lane() % 4 / 2))[lane() % 2] = {x[0] * factor, x[1] * factor};
  }
}
