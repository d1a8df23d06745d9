// The reduction after a backward whose KV tiles were split over Q: sums the fp32 partials of dK and dV in a
// fixed order, and converts them.

#include "../ptx/math.cuh"

struct Gradient {
  uint2 *result;
  const float4 *parts;  // a whole tensor for each split
  i64 fours;            // its size in float4
};

struct Sums {
  Gradient dk, dv;
  i64 splits;
};

INLINE void add_up(const Gradient &gradient, int splits) {
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < gradient.fours; i += i64(gridDim.x) * THREADS) {
    float4 sum = {};
    for (int split = 0; split < splits; ++split) {
      const float4 part = __ldg(gradient.parts + split * gradient.fours + i);
      sum.x += part.x;
      sum.y += part.y;
      sum.z += part.z;
      sum.w += part.w;
    }
    gradient.result[i] = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_splits(const __grid_constant__ Sums p) {
  add_up(p.dk, p.splits);
  add_up(p.dv, p.splits);
}
