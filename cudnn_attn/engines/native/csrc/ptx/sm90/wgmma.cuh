// wgmma, m64nNk16 or in eight bits m64nNk32, with N / 2 accumulators in each thread.

#pragma once

#include "../base.cuh"

// An smem matrix descriptor, with the 128-byte swizzle and 1024 bytes for each 8 rows.
struct SmemDescriptor {
  static constexpr u32 OFFSET = CLUSTER > 1 ? 0x3ffff : ~0u;  // above it, an address has the CTA's rank
  u32 low;

  INLINE SmemDescriptor(const void *start, u32 slab_bytes)
      : low((smem_address(start) & OFFSET) >> 4 | slab_bytes >> 4 << 16) {}
  INLINE u64 after(u32 bytes) const { return u64(0x40000040) << 32 | low + (bytes >> 4); }
};

// A descriptor with no swizzle, whose 16 columns are the same 8 twice. Its rows are 16 bytes apart, and its
// groups of 8 rows `step` bytes.
INLINE u64 doubled_columns(const void *start, u32 step) {
  return u64(step >> 4) << 32 | smem_address(start) >> 4;
}

// Keeps the compiler from moving accesses to these registers across a wgmma that uses them.
template <int N>
INLINE void fence_registers(float (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N>
INLINE void fence_registers(u32 (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING commit groups, after which these registers may be accessed.
template <int PENDING, class... Registers>
INLINE void wgmma_wait(Registers &...registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (fence_registers(registers), ...);
}

// A register of an e4m3 A operand. The numbers saturate.
INLINE u32 pack_fp8(const float (&x)[4]) {
  u32 four;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return four;
}

// Inline assembly must list each register, by number in its text and again as an operand.
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_32 NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_56 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_72 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_80 NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_88 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_96 NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_104 NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_112 NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_120 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_128 NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define BOUND "+f"
#define EIGHT(i)                                                                                    \
  BOUND(d[i]), BOUND(d[i + 1]), BOUND(d[i + 2]), BOUND(d[i + 3]), BOUND(d[i + 4]), BOUND(d[i + 5]), \
      BOUND(d[i + 6]), BOUND(d[i + 7])
#define BOUND_8 EIGHT(0)
#define BOUND_16 BOUND_8, EIGHT(8)
#define BOUND_24 BOUND_16, EIGHT(16)
#define BOUND_32 BOUND_24, EIGHT(24)
#define BOUND_40 BOUND_32, EIGHT(32)
#define BOUND_48 BOUND_40, EIGHT(40)
#define BOUND_56 BOUND_48, EIGHT(48)
#define BOUND_64 BOUND_56, EIGHT(56)
#define BOUND_72 BOUND_64, EIGHT(64)
#define BOUND_80 BOUND_72, EIGHT(72)
#define BOUND_88 BOUND_80, EIGHT(80)
#define BOUND_96 BOUND_88, EIGHT(88)
#define BOUND_104 BOUND_96, EIGHT(96)
#define BOUND_112 BOUND_104, EIGHT(104)
#define BOUND_120 BOUND_112, EIGHT(112)
#define BOUND_128 BOUND_120, EIGHT(120)

#define WGMMA(N, COUNT, TYPE) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TEXT(TYPE) "." TEXT(TYPE) " {" NAMES_##COUNT "}, "
#define WGMMA_IF(N, COUNT, ADD) "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n" WGMMA(N, COUNT, OPERAND)

// d = a * b, plus d if `add`. An smem operand is K-major, or MN-major with ACROSS. The second form takes `a`
// from registers. The third is in bf16 whatever OPERAND is, and always accumulates.
#define DEFINE_WGMMA(N, COUNT, A, B, C, D, E, F, G)                                                          \
  template <int ACROSS>                                                                                      \
  INLINE void wgmma(float (&d)[COUNT], u64 a, u64 b, int add) {                                              \
    asm volatile(WGMMA_IF(N, COUNT, C) "%" #A ", %" #B ", add, 1, 1, %" #D ", %" #D "; }"                    \
                 : BOUND_##COUNT                                                                             \
                 : "l"(a), "l"(b), "r"(add), "n"(ACROSS));                                                   \
  }                                                                                                          \
  template <int ACROSS>                                                                                      \
  INLINE void wgmma(float (&d)[COUNT], const u32 *a, u64 b, int add) {                                       \
    asm volatile(WGMMA_IF(N, COUNT, F) "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #E ", add, 1, 1, %" #G      \
                                       "; }"                                                                 \
                 : BOUND_##COUNT                                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(ACROSS));               \
  }                                                                                                          \
  INLINE void wgmma_bf16(float (&d)[COUNT], u64 a, u64 b) {                                                  \
    asm volatile(WGMMA(N, COUNT, bf16) "%" #A ", %" #B ", 1, 1, 1, 0, 0;" : BOUND_##COUNT : "l"(a), "l"(b)); \
  }

DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

// The same in eight bits, where an smem operand is always K-major: e4m3 into floats, or int8 into integers.
#define WGMMA_8(N, COUNT, ADD, TYPES)         \
  "{ .reg .pred add; setp.ne.b32 add, %" #ADD \
  ", 0;\n"                                    \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32." TYPES " {" NAMES_##COUNT "}, "
#define DEFINE_WGMMA_8(SUM, TYPES, SIGNS, N, COUNT, A, B, C, D, E, F)                                   \
  INLINE void wgmma_8(SUM(&d)[COUNT], u64 a, u64 b, int add) {                                          \
    asm volatile(WGMMA_8(N, COUNT, C, TYPES) "%" #A ", %" #B ", add" SIGNS "; }"                        \
                 : BOUND_##COUNT                                                                        \
                 : "l"(a), "l"(b), "r"(add));                                                           \
  }                                                                                                     \
  INLINE void wgmma_8(SUM(&d)[COUNT], const u32 *a, u64 b, int add) {                                   \
    asm volatile(WGMMA_8(N, COUNT, F, TYPES) "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #E ", add" SIGNS \
                                             "; }"                                                      \
                 : BOUND_##COUNT                                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));                       \
  }

DEFINE_WGMMA_8(float, "f32.e4m3.e4m3", ", 1, 1", 32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA_8(float, "f32.e4m3.e4m3", ", 1, 1", 64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA_8(float, "f32.e4m3.e4m3", ", 1, 1", 80, 40, 40, 41, 42, 43, 44, 45)
DEFINE_WGMMA_8(float, "f32.e4m3.e4m3", ", 1, 1", 128, 64, 64, 65, 66, 67, 68, 69)
#undef BOUND
#define BOUND "+r"
DEFINE_WGMMA_8(u32, "s32.s8.s8", "", 32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA_8(u32, "s32.s8.s8", "", 64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA_8(u32, "s32.s8.s8", "", 80, 40, 40, 41, 42, 43, 44, 45)
DEFINE_WGMMA_8(u32, "s32.s8.s8", "", 128, 64, 64, 65, 66, 67, 68, 69)
