// A user's function of the score and its position. programs.py writes its statements, as PROGRAM.

#pragma once

#include "common.cuh"

struct Half {};
struct Brain {};

// Holds any size and stride of the captured tensors, and any offset into a gradient.
#ifdef FAR_LOADS
using Extent = i64;
#else
using Extent = int;
#endif

// Loads only an Extent's bytes. After a cast, NVRTC would still multiply by a stride in 64 bits.
__device__ __forceinline__ Extent extent_of(const i64 &wide) {
  Extent low;
  memcpy(&low, &wide, sizeof(low));
  return low;
}

struct Captured {
  const void *data;
  float *gradient;  // laid out alike, or null
  struct {
    i64 size, stride;
  } axes[5];

  // A negative index counts from the end, and any is then clamped.
  template <class... Index>
  __device__ i64 offset(Index... indices) const {
    i64 sum = 0;
    int axis = 0;
    const auto add = [&](auto index) {
      const decltype(index + Extent()) size = extent_of(axes[axis].size), zero = 0;
      sum += i64(Extent(max(min(index < 0 ? index + size : index, size - 1), zero))) *
             extent_of(axes[axis++].stride);
    };
    (add(indices), ...);
    return sum;
  }

  // An index that is past its axis, or else 0. See functions/strays.py.
  template <class... Index>
  __device__ int stray(Index... indices) const {
    int found = 0, axis = 0;
    const auto check = [&](auto index) {
      const Extent size = extent_of(axes[axis++].size);
      if (index < -size || index >= size)
        found = sizeof(index) > 4 ? int(clamp(i64(index), -0x7fffffff, 0x7fffffff)) : int(index);
    };
    (check(indices), ...);
    return found;
  }

  template <class Stored>
  __device__ auto at(i64 offset) const {
    return read(static_cast<const Stored *>(nullptr), offset);
  }

  template <class Stored>
  __device__ Stored read(const Stored *, i64 offset) const {
    return __ldg(static_cast<const Stored *>(data) + offset);
  }
  __device__ float read(const Half *, i64 offset) const {
    return Elements<1>{{at_16_bits(offset)}}.get(0, false);
  }
  __device__ float read(const Brain *, i64 offset) const {
    return Elements<1>{{at_16_bits(offset)}}.get(0, true);
  }
  __device__ unsigned short at_16_bits(i64 offset) const {
    return __ldg(static_cast<const unsigned short *>(data) + offset);
  }
};

struct Program {
  Captured tensors[17];
  struct {
    i64 bits;
  } numbers[24];
  Fault fault;

  // A whole warp calls this, and one of its lanes reports.
  __device__ void report(int stray) const {
    const unsigned lanes = __ballot_sync(~0u, stray != 0);
    if (lanes >> threadIdx.x % 32 == 1) fault.report(stray);
  }
};

// These follow PyTorch, but that an integer divisor of 0 counts as 1.
#define OPERATION    \
  template <class T> \
  __device__ __forceinline__ T
#define INTEGER_OPERATIONS(T, Unsigned) /* They wrap, which C++ promises only without a sign. */ \
  __device__ __forceinline__ T op_add(T a, T b) { return Unsigned(a) + Unsigned(b); }            \
  __device__ __forceinline__ T op_sub(T a, T b) { return Unsigned(a) - Unsigned(b); }            \
  __device__ __forceinline__ T op_mul(T a, T b) { return Unsigned(a) * Unsigned(b); }            \
  __device__ __forceinline__ T op_neg(T a) { return op_sub(T(0), a); }
using Unsigned64 = unsigned long long;
INTEGER_OPERATIONS(int, unsigned)
INTEGER_OPERATIONS(i64, Unsigned64)

OPERATION op_add(T a, T b) { return a + b; }
OPERATION op_sub(T a, T b) { return a - b; }
OPERATION op_neg(T a) { return -a; }
OPERATION op_abs(T a) { return a < 0 ? op_neg(a) : a; }
OPERATION op_minimum(T a, T b) { return a < b || a != a ? a : b; }
OPERATION op_maximum(T a, T b) { return a > b || a != a ? a : b; }
OPERATION op_bitwise_not(T a) { return sizeof(T) == 1 ? !a : ~a; }
OPERATION op_bitwise_left_shift(T a, T b) { return b < 0 || b >= 8 * T(sizeof(T)) ? 0 : Unsigned64(a) << b; }
OPERATION op_bitwise_right_shift(T a, T b) {
  return a >> (b < 0 || b >= 8 * T(sizeof(T)) ? 8 * sizeof(T) - 1 : b);
}
OPERATION op_fmod(T a, T b) { return b ? a % b : 0; }
OPERATION op_sigmoid(T a) { return 1 / (1 + exp(-a)); }
__device__ __forceinline__ bool op_mul(bool a, bool b) { return a && b; }

OPERATION op_pow(T base, T power) {
  if (power < 0) return base == 1 || base == -1 ? (power & 1 ? base : 1) : 0;
  T result = 1;
  for (; power; power >>= 1, base = op_mul(base, base)) result = power & 1 ? op_mul(result, base) : result;
  return result;
}

// A product is never fused with an addition.
#define FLOAT_OPERATIONS(T, multiply)                                      \
  __device__ __forceinline__ T op_mul(T a, T b) { return multiply(a, b); } \
  __device__ __forceinline__ T op_pow(T a, T b) { return pow(a, b); }      \
  __device__ __forceinline__ T op_fmod(T a, T b) { return fmod(a, b); }    \
  __device__ __forceinline__ T op_abs(T a) { return fabs(a); }             \
  __device__ __forceinline__ T op_floor_divide(T a, T b) { return floor_of_quotient(a, b); }

OPERATION floor_of_quotient(T a, T b) {
  const T rest = fmod(a, b), near = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  return b == 0 ? a / b : floor(near) + (near - floor(near) > T(0.5));
}
FLOAT_OPERATIONS(float, __fmul_rn)
FLOAT_OPERATIONS(double, __dmul_rn)

OPERATION op_remainder(T a, T b) {
  const T rest = op_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
OPERATION op_floor_divide(T a, T b) {
  const T rest = op_fmod(a, b);
  return (b ? a / b : a) - (rest != 0 && (rest < 0) != (b < 0));
}

// The number that a tensor of this type would hold.
template <class Stored, class T>
__device__ __forceinline__ T narrowed(T x) {
  return Stored(x);
}
template <>
__device__ __forceinline__ float narrowed<Half>(float x) {
  asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(x));
  return x;
}
template <>
__device__ __forceinline__ float narrowed<Brain>(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? x : __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

__device__ __forceinline__ float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Evaluated {
  float value, slope;  // the second is the derivative by the score
};

// Calls `add(site, gradient, offset, derivative)` for each load from a tensor that gets a gradient.
template <class Add>
__device__ __forceinline__ Evaluated evaluate(const Program &p, float v0, int v1, int v2, int v3, int v4,
                                              Add add) {
#ifdef PROGRAM
  PROGRAM
#else
  return {v0, 1};
#endif
}

__device__ __forceinline__ Evaluated evaluate(const Program &p, float score, int entry, int head, int query,
                                              int key) {
  return evaluate(p, score, entry, head, query, key, [](int, float *, i64, float) {});
}

#ifdef STRAYS
constexpr bool CHECKS_INDICES = true;
#else
constexpr bool CHECKS_INDICES = false;
#endif

// The index past its tensor that the result depends on, or 0. Its statements are STRAYS.
__device__ __forceinline__ int stray_of(const Program &p, float v0, int v1, int v2, int v3, int v4) {
#ifdef STRAYS
  STRAYS
#else
  return 0;
#endif
}
