// Gathers rows of DeepSeek's FP8 latent cache, and converts them to bf16. A warp takes one row.

#include "numbers.cuh"

struct alignas(16) Fp8Row {
  struct alignas(16) {
    unsigned char bits[16];
  } latent[32];
  float scales[4];  // each of 128 columns
  Elements<8> rope[8];
};

struct LatentRows {
  Elements<8> *to;  // 72 for each entry of the lists
  const Fp8Row *cache;
  PageTable lists;  // of row numbers
  Column lengths;
  i64 width;
};

extern "C" __global__ void __launch_bounds__(THREADS) widen_latent_rows(const LatentRows p) {
  const i64 list = blockIdx.y, slot = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (slot >= min(p.width, p.lengths.at(list, 0))) return;
  const Fp8Row &row = p.cache[p.lists.at(list, slot)];
  Elements<8> *const to = p.to + (list * p.width + slot) * 72;
  const auto own = row.latent[lane];
  const float scale = row.scales[lane / 8];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Elements<8> wide;
#pragma unroll
    for (int i = 0; i < 8; ++i) wide.set(i, true, decode(own.bits[8 * half + i], E4M3) * scale);
    to[2 * lane + half] = wide;
  }
  if (lane < 8) to[64 + lane] = row.rope[lane];
}
