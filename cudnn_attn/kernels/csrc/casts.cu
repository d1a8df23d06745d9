// Scaled casts to and from FP8, and the largest magnitude in a tensor.

#include "numbers.cuh"

struct Cast {
  void *to;  // null when only `amax` is wanted
  const void *source;
  const float *to_scale, *from_scale;  // each may be null
  int *amax;                           // the bits of a float that starts at 0; may be null
  i64 count;
  Dtype to_dtype, from_dtype;
};

constexpr int PER_THREAD = 8, ROUNDS = 2;

template <Dtype D>
struct alignas(D <= FP32 ? 16 : 8) Run {
  static constexpr int BITS = D == FP32 ? 32 : D < FP32 ? 16 : 8, EACH = 32 / BITS;
  unsigned words[PER_THREAD / EACH];
};

template <Dtype To, Dtype From>
__device__ void cast(const Cast &p) {
  const float times = p.from_scale ? *p.from_scale : 1, over = p.to_scale ? 1 / *p.to_scale : 1;
  float most = 0;
  auto convert = [&](float x) {
    x *= times;
    if (isfinite(x)) most = fmaxf(most, fabsf(x));
    return To >= E4M3 ? x * over : x;
  };
  const i64 first = (i64)blockIdx.x * THREADS * ROUNDS + threadIdx.x, runs = p.count / PER_THREAD;
  Run<From> from[ROUNDS];
#pragma unroll
  for (int n = 0; n < ROUNDS; ++n) {
    if (first + n * THREADS < runs) from[n] = ((const Run<From> *)p.source)[first + n * THREADS];
  }
#pragma unroll
  for (int n = 0; n < ROUNDS; ++n) {
    if (first + n * THREADS >= runs) break;
    Run<To> to = {};
#pragma unroll
    for (int e = 0; e < PER_THREAD; ++e) {
      const unsigned bits = from[n].words[e / Run<From>::EACH] >> e % Run<From>::EACH * Run<From>::BITS;
      const float x = convert(decode(bits & ~0u >> (32 - Run<From>::BITS), From));
      to.words[e / Run<To>::EACH] |= encode(x, To) << e % Run<To>::EACH * Run<To>::BITS;
    }
    if (p.to) ((Run<To> *)p.to)[first + n * THREADS] = to;
  }
  if (const i64 i = runs * PER_THREAD + threadIdx.x; blockIdx.x == 0 && i < p.count) {
    const float x = convert(read(p.source, i, From));
    if (p.to) write(p.to, i, To, x);
  }
  if (!p.amax) return;
  int bits = 0;
  running_max(__float_as_int(most), bits);
  if (threadIdx.x == 0 && bits > *p.amax) atomicMax(p.amax, bits);
}

template <Dtype To>
__device__ void cast_to(const Cast &p) {
  switch (p.from_dtype) {
    case BF16: return cast<To, BF16>(p);
    case FP16: return cast<To, FP16>(p);
    case FP32: return cast<To, FP32>(p);
    case E4M3: return cast<To, E4M3>(p);
    default: return cast<To, E5M2>(p);
  }
}

// Both tensors are contiguous and aligned. Only an FP8 result has a scale.
extern "C" __global__ void __launch_bounds__(THREADS) recast(const Cast p) {
  switch (p.to_dtype) {
    case BF16: return cast_to<BF16>(p);
    case FP16: return cast_to<FP16>(p);
    case FP32: return cast_to<FP32>(p);
    case E4M3: return cast_to<E4M3>(p);
    default: return cast_to<E5M2>(p);
  }
}
