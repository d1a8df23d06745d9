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

// Like `__byte_perm`, but a selector's highest bit asks for its byte's sign in all eight bits.
INLINE u32 prmt(u32 a, u32 b, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selectors));
  return bytes;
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

// Converts eight e4m3 numbers to fp16. They come out divided by WIDENED_UNIT.
#if __CUDA_ARCH__ >= 890
constexpr float WIDENED_UNIT = 1;

INLINE uint4 widen_fp8(uint2 eight) {
  const auto two = [](u32 four, int half) {
    unsigned short halves[2];  // cvt can read either half of a register, which ptxas misses after a shift
    u32 pair;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
    return pair;
  };
  return {two(eight.x, 0), two(eight.x, 1), two(eight.y, 0), two(eight.y, 1)};
}
#else
// With no such cvt, the bits are moved to where fp16 has them, whose exponent's bias is larger by 8.
constexpr float WIDENED_UNIT = 256;

INLINE uint4 widen_fp8(uint2 eight) {
  const auto two = [](u32 four, u32 sign_extending) {
    u32 pair = prmt(four, 0, sign_extending) << 7 & 0xbf80bf80, overflown;
    // NaN has become 1.875. It alone overflows when multiplied by 35840, and infinity times 0 is NaN.
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(overflown) : "r"(pair), "r"(0x78607860));
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(overflown), "r"(0));
    return pair;
  };
  return {two(eight.x, 0x9180), two(eight.x, 0xb3a2), two(eight.y, 0x9180), two(eight.y, 0xb3a2)};
}
#endif

// Dot products of 2 and of 8 packed elements.
INLINE float dot(u32 a, u32 b) { return widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16); }
INLINE float dot(uint4 a, uint4 b) { return dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w); }
