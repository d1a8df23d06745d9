// The warps that take one KV block together.
//
// Up to head_dim 256, a team is one warp. Above that, O no longer fits in one warp's registers, so each of 4
// warps takes a quarter of the columns of Q, K and V. They all-reduce q.k through smem, and each runs the
// softmax for itself.

#pragma once

#include "../kv/pack_gqa.cuh"

constexpr bool IS_SLICED = HEAD_DIM > 256, HAS_ROPE = HEAD_DIM > ROPE_FROM;
constexpr int TEAM_WARPS = IS_SLICED ? 4 : 1, WARPS = THREADS / 32, TEAMS = WARPS / TEAM_WARPS, ROWS = 16;
// A warp's columns. With HAS_ROPE, it also has ROPE_WIDTH of those of Q and K from ROPE_FROM on.
constexpr int KEY_WIDTH = IS_SLICED ? ROPE_FROM / TEAM_WARPS : HEAD_DIM, WIDTH = HEAD_DIM_V / TEAM_WARPS;
constexpr int ROPE_WIDTH = 16;
static_assert(!IS_SLICED || (HAS_SCALES && BLOCK == 32 && HEAD_DIM <= ROPE_FROM + TEAM_WARPS * ROPE_WIDTH));

INLINE int warp() { return threadIdx.x / 32; }
INLINE int team() { return warp() / TEAM_WARPS; }
INLINE int slice() { return warp() % TEAM_WARPS; }
INLINE void sync_team() { named_barrier_sync(1 + team(), 32 * TEAM_WARPS); }

// A warp's partial q.k. With two buffers, one barrier for each block is enough.
struct PartialDots {
  float4 fours[2][BLOCK / 8][32];
};

// `of_warp(n)` is the n-th warp's `PartialDots`.
template <class OfWarp>
INLINE void all_reduce(float (&dots)[BLOCK / 2], int buffer, OfWarp of_warp) {
  UNROLL
  for (int i = 0; i < BLOCK / 2; i += 4)
    of_warp(warp()).fours[buffer][i / 4][lane()] = {dots[i], dots[i + 1], dots[i + 2], dots[i + 3]};
  sync_team();
  UNROLL
  for (int i = 0; i < BLOCK / 2; i += 4) {
    // In this order, all four warps get the same bits.
    const auto read = [&](int other) { return of_warp(warp() ^ other).fours[buffer][i / 4][lane()]; };
    const float4 a = read(1), b = read(2), c = read(3);
    dots[i] = (dots[i] + a.x) + (b.x + c.x);
    dots[i + 1] = (dots[i + 1] + a.y) + (b.y + c.y);
    dots[i + 2] = (dots[i + 2] + a.z) + (b.z + c.z);
    dots[i + 3] = (dots[i + 3] + a.w) + (b.w + c.w);
  }
}
