// CUDA's built-in types and functions, as far as the kernels use them.

#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "threads.h"

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};
using int2 = Two<int>;
using uint2 = Two<unsigned>;
using float2 = Two<float>;
using int4 = Four<int>;
using uint4 = Four<unsigned>;
using float4 = Four<float>;

template <class To, class From>
To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  memcpy(&y, &x, sizeof(y));
  return y;
}

template <class A, class B, class C = decltype(A() + B())>
C min(A a, B b) {
  return C(a) < C(b) ? a : b;
}
template <class A, class B, class C = decltype(A() + B())>
C max(A a, B b) {
  return C(a) > C(b) ? a : b;
}

inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline int __float_as_int(float x) { return bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline double __longlong_as_double(long long x) { return bits_as<double>(x); }
inline int __float2int_rn(float x) { return x == x ? lrintf(x) : 0; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }

inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
  return (1ull * high << 32 | low) << min(by, 32) >> 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return __funnelshift_lc(low, high, by % 32); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned which) {
  unsigned found = 0;
  for (int i = 0; i < 4; ++i) found |= ((1ull * b << 32 | a) >> (which >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return found;
}

template <class T>
T __ldg(const T *from) {
  if (reinterpret_cast<size_t>(from) % sizeof(T)) emulator::fail("a load is misaligned");
  return *from;
}
inline unsigned __cvta_generic_to_shared(const void *at) { return static_cast<const char *>(at) - emulator::smem(); }

#define __ldcg __ldg

#define ATOMIC(NAME, RESULT)   \
  template <class T, class U>  \
  T NAME(T *at, U given) {     \
    const T old = *at, x = given; \
    *at = RESULT;              \
    return old;                \
  }
ATOMIC(atomicAdd, old + x)
ATOMIC(atomicOr, old | x)
ATOMIC(atomicMin, min(old, x))
ATOMIC(atomicMax, max(old, x))
inline int atomicCAS(int *at, int wanted, int x) {
  const int old = *at;
  if (old == wanted) *at = x;
  return old;
}

inline void __syncthreads() { emulator::barrier(0, 0, true); }
inline int __syncthreads_or(int vote) { return emulator::barrier(0, 0, true, vote); }
inline void __syncwarp() {
  emulator::collective(nullptr, [](void **) {});
}

// Every lane's value.
template <class T>
struct Lanes {
  T own, all[32];

  Lanes(unsigned mask, T x) : own(x) {
    if (~mask) emulator::fail("only whole warps are emulated");
    emulator::collective(this, [](void **lanes) {
      T all[32];
      for (int i = 0; i < 32; ++i) all[i] = static_cast<Lanes *>(lanes[i])->own;
      for (int i = 0; i < 32; ++i) memcpy(static_cast<Lanes *>(lanes[i])->all, all, sizeof(all));
    });
  }

  template <class Join>
  T reduced(Join join) const {
    T result = all[0];
    for (int i = 1; i < 32; ++i) result = join(result, all[i]);
    return result;
  }
};

template <class T>
T __shfl_sync(unsigned mask, T x, unsigned lane, int width = 32) {
  return Lanes<T>(mask, x).all[threadIdx.x % 32 / width * width + lane % width];
}
template <class T>
T __shfl_xor_sync(unsigned mask, T x, unsigned bits) {
  return __shfl_sync(mask, x, threadIdx.x ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T x, unsigned by) {
  return __shfl_sync(mask, x, threadIdx.x - (threadIdx.x % 32 >= by) * by);
}
template <class T>
T __reduce_add_sync(unsigned mask, T x) {
  return Lanes<T>(mask, x).reduced([](T a, T b) { return a + b; });
}
template <class T>
T __reduce_max_sync(unsigned mask, T x) {
  return Lanes<T>(mask, x).reduced([](T a, T b) { return max(a, b); });
}
inline unsigned __ballot_sync(unsigned mask, bool vote) { return __reduce_add_sync(mask, unsigned(vote) << threadIdx.x % 32); }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }
