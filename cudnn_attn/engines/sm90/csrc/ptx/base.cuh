// Types and attributes. NVRTC has no standard headers.

#pragma once

#include "../../../../kernels/csrc/common.cuh"

using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE __int_as_float(0x7f800000)

// ELEMENT is bf16 or f16, as PTX spells them.
#define QUOTED(name) #name
#define TEXT(name) QUOTED(name)
enum class Format { bf16, f16 };
constexpr bool IS_BF16 = Format::ELEMENT == Format::bf16;
using Element = unsigned short;

INLINE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
