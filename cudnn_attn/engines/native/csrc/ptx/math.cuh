// Scalar and packed arithmetic, and conversions.

#pragma once

#include "base.cuh"

constexpr float LOG2_E = 1.4426950409f, LN_2 = 0.6931471806f;

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike `fminf`, it keeps NaN.
INLINE float at_most_zero(float x) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <Format FORMAT = Format::ELEMENT>
INLINE u32 pack(float low, float high) {
  u32 pair;
  if (FORMAT == Format::bf16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float widen(Element x) { return Elements<1>{{x}}.get(0, IS_BF16); }

template <Format FORMAT>
INLINE float rounded(float x) {
  return Elements<1>{{Element(pack<FORMAT>(x, 0))}}.get(0, FORMAT == Format::bf16);
}

// Converts eight e4m3 numbers to fp16.
INLINE uint4 widen_fp8(uint2 eight) {
  const auto two = [](unsigned short bytes) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
  };
  return {two(eight.x), two(eight.x >> 16), two(eight.y), two(eight.y >> 16)};
}

// Dot products of 2 and of 8 packed elements.
INLINE float dot(u32 a, u32 b) { return widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16); }
INLINE float dot(uint4 a, uint4 b) { return dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w); }
