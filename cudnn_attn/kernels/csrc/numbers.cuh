// Elements of any of the dtypes that casts.py numbers.

#pragma once

#include "common.cuh"

enum Dtype : i64 { BF16, FP16, FP32, E4M3, E5M2 };

__device__ int size_of(Dtype dtype) { return dtype == FP32 ? 4 : dtype < FP32 ? 2 : 1; }

__device__ float decode(unsigned bits, Dtype dtype) {
  if (dtype == FP32) return __uint_as_float(bits);
#if __CUDA_ARCH__ >= 890
  if (dtype == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"((unsigned short)bits));
#else
  if (dtype == E4M3) {  // as an fp16 whose exponent's bias is larger by 8
    const Elements<1> moved = {
        {(unsigned short)(~bits & 0x7f ? (bits & 0x80) << 8 | (bits & 0x7f) << 7 : 0x7fff)}};
    return 256 * moved.get(0, false);
  }
#endif
  const Elements<1> x = {{(unsigned short)(dtype == E5M2 ? bits << 8 : bits)}};
  return x.get(0, dtype == BF16);
}

// For GPUs with no instruction for it. The format has MANTISSA bits, and rounds to the nearest even number.
template <int MANTISSA>
__device__ unsigned to_fp8(float x, float most) {
  constexpr int BIAS = (1 << 6 - MANTISSA) - 1, DROPPED = 23 - MANTISSA;
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), most);
  const unsigned bits = __float_as_uint(size), sign = __float_as_uint(x) >> 31 << 7;
  if (bits >> 23 <= 127 - BIAS) return sign | __float2int_rn(size * (1 << BIAS - 1 + MANTISSA));
  return sign | (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1) >> DROPPED) - (127 - BIAS << MANTISSA);
}

// FP8 saturates.
__device__ unsigned encode(float x, Dtype dtype) {
  if (dtype == FP32) return __float_as_uint(x);
  Elements<1> y = {};
  if (dtype < FP32) y.set(0, dtype == BF16, x);
#if __CUDA_ARCH__ >= 890
  if (dtype == E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y.bits[0]) : "f"(0.f), "f"(x));
  if (dtype == E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(y.bits[0]) : "f"(0.f), "f"(x));
#else
  if (dtype > FP32) return dtype == E4M3 ? to_fp8<3>(x, 448) : to_fp8<2>(x, 57344);
#endif
  return y.bits[0];
}

__device__ float read(const void *data, i64 i, Dtype dtype) {
  const int size = size_of(dtype);
  return decode(size == 4   ? ((const unsigned *)data)[i]
                : size == 2 ? ((const unsigned short *)data)[i]
                            : ((const unsigned char *)data)[i],
                dtype);
}

__device__ void write(void *data, i64 i, Dtype dtype, float x) {
  const unsigned bits = encode(x, dtype);
  const int size = size_of(dtype);
  if (size == 4) ((unsigned *)data)[i] = bits;
  if (size == 2) ((unsigned short *)data)[i] = bits;
  if (size == 1) ((unsigned char *)data)[i] = bits;
}
