// Dropout's random numbers, which depend only on `rng` and a weight's place. dropout.py has the same in
// PyTorch.
//
// Five rounds of Philox2x32 give the 16-bit draws of two queries, 8 apart, by two adjacent keys, as one
// thread holds them. A draw is compared as an fp16 number, since one instruction off the busy integer pipe
// then takes two.

#pragma once

#include "common.cuh"

struct DropoutParams {
  const i64 *rng;
  // The rarer outcome is that of the draws below this fp16 number, which is in both halves. It cannot be the
  // commoner one, since 3% of the draws are NaN.
  unsigned threshold;
  unsigned flip;  // all ones if the rarer outcome is to be dropped, and else 0
  float gain;     // 1 / (1 - p)
  int unused;
};

// All ones in each such half.
__device__ __forceinline__ unsigned below_threshold(const DropoutParams &p, unsigned draws) {
  unsigned below;
  asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(below) : "r"(draws), "r"(p.threshold));
  return below;
}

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

  // Bit 3 of `query` and bit 0 of `key` are 0. Word x is for that query, and y for the one 8 further on. The
  // lower halves are for `key`.
  __device__ __forceinline__ uint2 of(unsigned head, int query, int key) const {
    unsigned x = queries + query, y = keys + key;
#pragma unroll
    for (int round = 0; round < 5; ++round) {
      const unsigned long long product = x * 0xD256D193ull;
      x = unsigned(product >> 32) ^ y ^ (philox_key + head * 0x9E3779B9);
      y = product;
    }
    return {x, y};
  }
};
