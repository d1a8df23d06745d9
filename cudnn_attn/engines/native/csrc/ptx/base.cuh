// Types and attributes. NVRTC has no standard headers.

#pragma once

#include "../../../../kernels/csrc/common.cuh"

using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE __int_as_float(0x7f800000)

// ELEMENT is bf16 or f16, as PTX spells them. The GEMMs are in OPERAND, which is f16 over an FP8 cache, since
// one cvt converts two e4m3 numbers to that.
#if HAS_SCALES
#define OPERAND f16
#else
#define OPERAND ELEMENT
#endif
#define QUOTED(name) #name
#define TEXT(name) QUOTED(name)
enum class Format { bf16, f16 };
constexpr bool IS_BF16 = Format::ELEMENT == Format::bf16;
using Element = unsigned short;

INLINE u32 smem_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// With a CLUSTER of 2, each CTA takes one of a work tile's two heads, and TMA multicasts K and V to both.
#ifndef CLUSTER
#define CLUSTER 1
#endif
INLINE int rank_in_cluster() { return blockIdx.x % CLUSTER; }

// A kernel that has dynamic smem is compiled with its size.
#ifdef SMEM_BYTES
template <class SharedStorage>
INLINE SharedStorage &smem_storage() {
  static_assert(sizeof(SharedStorage) <= SMEM_BYTES, "these tiles do not fit in shared memory");
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<SharedStorage *>(bytes);
}
#endif
