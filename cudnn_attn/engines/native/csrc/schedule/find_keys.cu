// Finds the range of keys that a key bias does not hide, so that a key-padding mask's tiles can be skipped.
// Each CTA takes one sequence.

#include "../common/params.cuh"

struct KeyBias {
  int2 *shown_keys;
  const BiasElement *bias;
  Strides strides;
  i64 keys;
};

extern "C" __global__ void __launch_bounds__(THREADS) find_keys(const __grid_constant__ KeyBias p) {
  __shared__ int2 shown;
  int first = p.keys, past = 0;
  if (threadIdx.x == 0) shown = {first, past};
  __syncthreads();
  for (int key = threadIdx.x; key < p.keys; key += THREADS) {
    if (widen_bias(p.bias[p.strides.of(blockIdx.x, key, 0)]) != -INFINITE) {
      first = min(first, key);
      past = key + 1;
    }
  }
  atomicMin(&shown.x, first);
  atomicMax(&shown.y, past);
  __syncthreads();
  if (threadIdx.x == 0) p.shown_keys[blockIdx.x] = shown;
}
