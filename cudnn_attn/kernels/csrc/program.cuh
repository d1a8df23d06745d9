// A user's function of the score and its position. programs.py writes its statements, as PROGRAM.

#pragma once

#include "common.cuh"

struct Half {};
struct Brain {};

struct Captured {
  const void *data;
  float *gradient;  // laid out alike, or null
  struct {
    int size, stride;
  } axes[5];

  // A negative index counts from the end, and any is then clamped.
  template <class... Index>
  __device__ i64 offset(Index... indices) const {
    i64 sum = 0;
    int axis = 0;
    const auto add = [&](auto index) {
      const decltype(index) size = axes[axis].size, zero = 0;
      sum += i64(int(max(min(index < 0 ? index + size : index, size - 1), zero))) * axes[axis++].stride;
    };
    (add(indices), ...);
    return sum;
  }

  template <class Stored>
  __device__ auto at(i64 offset) const {
    return read(static_cast<const Stored *>(nullptr), offset);
  }

  template <class Stored>
  __device__ Stored read(const Stored *, i64 offset) const {
    return __ldg(static_cast<const Stored *>(data) + offset);
  }
  __device__ float read(const Half *, i64 offset) const { return Elements<1>{{at_16_bits(offset)}}.get(0, false); }
  __device__ float read(const Brain *, i64 offset) const { return Elements<1>{{at_16_bits(offset)}}.get(0, true); }
  __device__ unsigned short at_16_bits(i64 offset) const { return __ldg(static_cast<const unsigned short *>(data) + offset); }
};

struct Program {
  Captured tensors[8];
  struct {
    i64 bits;
  } numbers[24];
};

// These follow PyTorch, but that an integer divisor of 0 counts as 1.
#define OPERATION template <class T> __device__ __forceinline__ T
OPERATION op_abs(T a) { return a < 0 ? -a : a; }
OPERATION op_minimum(T a, T b) { return a < b || a != a ? a : b; }
OPERATION op_maximum(T a, T b) { return a > b || a != a ? a : b; }
OPERATION op_bitwise_not(T a) { return sizeof(T) == 1 ? !a : ~a; }
OPERATION op_bitwise_left_shift(T a, T b) { return b < 0 || b >= 8 * T(sizeof(T)) ? 0 : a << b; }
OPERATION op_bitwise_right_shift(T a, T b) { return a >> (b < 0 || b >= 8 * T(sizeof(T)) ? 8 * sizeof(T) - 1 : b); }
OPERATION op_fmod(T a, T b) { return b ? a % b : 0; }
__device__ __forceinline__ float op_fmod(float a, float b) { return fmodf(a, b); }
__device__ __forceinline__ float op_abs(float a) { return fabsf(a); }
__device__ __forceinline__ float op_sigmoid(float a) { return 1 / (1 + expf(-a)); }

OPERATION op_remainder(T a, T b) {
  const T rest = op_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
OPERATION op_floor_divide(T a, T b) {
  const T rest = op_fmod(a, b);
  return (b ? a / b : a) - (rest != 0 && (rest < 0) != (b < 0));
}
__device__ __forceinline__ float op_floor_divide(float a, float b) { return rintf((a - op_remainder(a, b)) / b); }

__device__ __forceinline__ float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Evaluated {
  float value, slope;  // the second is the derivative by the score
};

// Calls `add(site, gradient, offset, derivative)` for each load from a tensor that gets a gradient.
template <class Add>
__device__ __forceinline__ Evaluated evaluate(const Program &p, float v0, int v1, int v2, int v3, int v4, Add add) {
#ifdef PROGRAM
  PROGRAM
#else
  return {v0, 1};
#endif
}

__device__ __forceinline__ Evaluated evaluate(const Program &p, float score, int entry, int head, int query, int key) {
  return evaluate(p, score, entry, head, query, key, [](int, float *, i64, float) {});
}
