// Which attention weights dropout keeps, on the engines that hold a tile of them in memory.

#include "common.cuh"

using u64 = unsigned long long;

struct Keep {
  bool *kept;  // (batch, heads, rows, keys)
  const i64 *rng;
  const i64 *sequence, *position, *first_key;  // (batch, rows)
  i64 heads, rows, keys, threshold;
};

// One step of SplitMix64.
__device__ u64 mix(u64 x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// A CTA for each row of each head.
extern "C" __global__ void __launch_bounds__(THREADS) keep_weights(const Keep p) {
  const i64 line = blockIdx.x, head = line / p.rows % p.heads;
  const i64 row = line / p.rows / p.heads * p.rows + line % p.rows;
  u64 state = mix(mix(p.rng[0]) + p.rng[1]);
  state = mix(mix(mix(state + p.sequence[row]) + head) + p.position[row]);
  for (i64 key = threadIdx.x; key < p.keys; key += THREADS) {
    p.kept[line * p.keys + key] = (unsigned)mix(state + p.first_key[row] + key) >= p.threshold;
  }
}
