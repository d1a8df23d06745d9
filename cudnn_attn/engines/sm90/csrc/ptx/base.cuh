// Types and attributes. NVRTC has no standard headers.

#pragma once

#include "../../../../kernels/csrc/common.cuh"

using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE __int_as_float(0x7f800000)

// ELEMENT is bf16 or f16, as PTX spells them. The products are in OPERAND. Over a cache in FP8 that is
// f16, which one instruction widens two numbers to.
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

INLINE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }
INLINE int lane() { return threadIdx.x % 32; }
// The same address. The compiler can no longer take its sum apart, and add the terms again at each use.
INLINE const char *opaque(const char *address) {
  asm("mov.b64 %0, %0;" : "+l"(address));
  return address;
}
INLINE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// A kernel that has dynamic shared memory is compiled with its size.
#ifdef SHARED_BYTES
template <class Shared>
INLINE Shared &shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "these tiles do not fit in shared memory");
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Shared *>(bytes);
}
#endif
