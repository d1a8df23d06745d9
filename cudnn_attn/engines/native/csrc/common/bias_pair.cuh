// A bias is in q's dtype, or with HAS_WIDE_BIAS in fp32. Kernels hold it in pairs of adjacent keys.

#pragma once

#include "../ptx/copy.cuh"
#include "../ptx/math.cuh"

#if HAS_WIDE_BIAS
using BiasElement = u32;

INLINE float widen_bias(BiasElement x) { return __uint_as_float(x); }

struct BiasPair {
  u32 x, y;

  INLINE static BiasPair of(BiasElement first, BiasElement second) { return {first, second}; }
  INLINE static BiasPair load(const BiasElement *from) {
    const uint2 both = __ldg(reinterpret_cast<const uint2 *>(from));
    return {both.x, both.y};
  }
  INLINE u32 bits() const { return x | y; }
  INLINE float operator[](int i) const { return widen_bias(i ? y : x); }
  INLINE BiasPair of_lane(int lane) const { return {__shfl_sync(~0u, x, lane), __shfl_sync(~0u, y, lane)}; }

  // Within the warp's 8 x 8 matrix, 16 bits at a time.
  INLINE BiasPair transposed() const {
    const u32 lows = movmatrix(__byte_perm(x, y, 0x5410)), highs = movmatrix(__byte_perm(x, y, 0x7632));
    return {__byte_perm(lows, highs, 0x5410), __byte_perm(lows, highs, 0x7632)};
  }
};
#else
using BiasElement = Element;

INLINE float widen_bias(BiasElement x) { return widen(x); }

struct BiasPair {
  u32 both;

  INLINE static BiasPair of(BiasElement first, BiasElement second) { return {first | u32(second) << 16}; }
  INLINE static BiasPair load(const BiasElement *from) {
    return {__ldg(reinterpret_cast<const u32 *>(from))};
  }
  INLINE u32 bits() const { return both; }
  INLINE float operator[](int i) const { return widen(both >> 16 * i); }
  INLINE BiasPair of_lane(int lane) const { return {__shfl_sync(~0u, both, lane)}; }
  INLINE BiasPair transposed() const { return {movmatrix(both)}; }
};
#endif
