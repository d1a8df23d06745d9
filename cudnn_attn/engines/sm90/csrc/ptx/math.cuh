// Arithmetic on single numbers and pairs.

#pragma once

#include "base.cuh"

constexpr float LOG2_E = 1.4426950409f, LN_2 = 0.6931471806f;

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TEXT(ELEMENT) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float widen(Element x) { return Elements<1>{{x}}.get(0, IS_BF16); }

// Of two vectors of eight elements.
INLINE float dot(uint4 a, uint4 b) {
  const u32 x[] = {a.x, a.y, a.z, a.w}, y[] = {b.x, b.y, b.z, b.w};
  float sum = 0;
  UNROLL for (int i = 0; i < 4; ++i) sum += widen(x[i]) * widen(y[i]) + widen(x[i] >> 16) * widen(y[i] >> 16);
  return sum;
}
