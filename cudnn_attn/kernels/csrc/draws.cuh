// Dropout's random numbers, which depend only on `rng` and a weight's place. dropout.py has the same in
// PyTorch.
//
// Five rounds of Philox2x32 give the 15-bit draws of two queries, 8 apart, by two keys, 8 apart. One thread
// holds all four, whether an accumulator's rows are queries or keys.

#pragma once

#include "common.cuh"

struct DropoutParams {
  const i64 *rng;
  unsigned bump;  // in both halves: what takes a draw to 2^15 just when its weight is kept
  float gain;     // 1 / (1 - p)
};

// One step of SplitMix64.
__device__ __forceinline__ unsigned long long mix(unsigned long long x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Those of one sequence.
struct Draws {
  unsigned queries, keys, philox_key;  // the counters of query 0 and key 0, and the key of head 0

  Draws() = default;
  __device__ __forceinline__ Draws(const DropoutParams &p, i64 sequence) {
    const unsigned long long seed = mix(mix(mix(p.rng[0]) + p.rng[1]) + sequence);
    queries = seed;
    keys = seed >> 32;
    philox_key = queries ^ keys;
  }

  // Bit 3 of `query` and of `key` is 0. Word x is for that query, and y for the one 8 further on. Bit 15 is
  // set if the weight of `key` is kept, and bit 31 if that of the key 8 further on is.
  __device__ __forceinline__ uint2 kept(const DropoutParams &p, unsigned head, int query, int key) const {
    unsigned x = queries + query, y = keys + key;
#pragma unroll
    for (int round = 0; round < 5; ++round) {
      const unsigned long long product = x * 0xD256D193ull;
      x = unsigned(product >> 32) ^ y ^ (philox_key + head * 0x9E3779B9);
      y = product;
    }
    return {(x & 0x7fff7fff) + p.bump, (y & 0x7fff7fff) + p.bump};
  }
};
