// Finds the first key that a bias of one row does not hide, and the one past the last, so that the
// tiles of a key-padding mask can be skipped. Each block takes one sequence.

#include "params.cuh"

struct KeyBias {
  int2 *shown_keys;
  const Element *bias;
  Strides strides;
  i64 keys;
};

extern "C" __global__ void __launch_bounds__(THREADS) find_keys(const __grid_constant__ KeyBias p) {
  __shared__ int2 shown;
  int first = p.keys, past = 0;
  if (threadIdx.x == 0) shown = {first, past};
  __syncthreads();
  for (int key = threadIdx.x; key < p.keys; key += THREADS) {
    if (widen(p.bias[p.strides.of(blockIdx.x, key, 0)]) != -INFINITE) first = min(first, key), past = key + 1;
  }
  atomicMin(&shown.x, first), atomicMax(&shown.y, past);
  __syncthreads();
  if (threadIdx.x == 0) p.shown_keys[blockIdx.x] = shown;
}
