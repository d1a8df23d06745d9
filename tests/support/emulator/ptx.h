// A function for each `asm` statement of the kernels. It is named by the statement's instructions, and takes its
// operands in their order.

#pragma once

#include "cuda.h"

namespace ptx {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

inline float of_bf16(u16 x) { return __uint_as_float(u32(x) << 16); }
inline float of_f16(u16 x) { return bits_as<_Float16>(x); }
inline u16 to_f16(double x) { return bits_as<u16>(_Float16(x)); }
inline u16 to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float of_e4m3(unsigned char x) {
  return (x & 0x7f) == 0x7f ? NAN : 256 * of_f16((x & 0x80) << 8 | (x & 0x7f) << 7);
}

inline void cvt_f32_f16(float &to, u16 x) { to = of_f16(x); }
inline void cvt_rn_f16_f32(u16 &to, float x) { to = to_f16(x); }
inline void cvt_rn_bf16_f32(u16 &to, float x) { to = to_bf16(x); }
inline void cvt_rn_f16_f32_cvt_f32_f16(float &x) { x = of_f16(to_f16(x)); }
inline void cvt_rn_f16x2_f32(u32 &to, float high, float low) { to = to_f16(high) << 16 | to_f16(low); }
inline void cvt_rn_bf16x2_f32(u32 &to, float high, float low) { to = to_bf16(high) << 16 | to_bf16(low); }
inline void cvt_rn_f16x2_e4m3x2(u32 &to, u16 x) { cvt_rn_f16x2_f32(to, of_e4m3(x >> 8), of_e4m3(x)); }

inline void ex2_approx_ftz_f32(float &x) { x = x < -126 ? 0 : exp2f(x); }
inline void tanh_approx_f32(float &x) { x = tanhf(x); }
inline void min_NaN_f32(float &x) { x = x > 0 ? 0 : x; }
inline void mov_b32(u32 &) {}
inline void mov_b32(u16 &low, u16 &high, u32 x) { low = x, high = x >> 16; }
template <class T>
void mov_b64(T *&) {}

inline void fma_rn_f16x2(u32 &sum, u32 a, u32 b) {
  const auto half = [&](int at) { return to_f16(double(of_f16(a >> at)) * of_f16(b >> at) + of_f16(sum >> at)); };
  sum = half(16) << 16 | half(0);
}
inline void mul_rn_f16x2(u32 &to, u32 a, u32 b) { fma_rn_f16x2(to = 0x80008000, a, b); }

inline void set_lt_u32_f16x2(u32 &to, u32 a, u32 b) {
  to = (of_f16(a >> 16) < of_f16(b >> 16)) * 0xffff0000 | (of_f16(a) < of_f16(b)) * 0xffff;
}

// A selector's highest bit asks for the byte's sign in all eight bits.
inline void prmt_b32(u32 &to, u32 a, u32 b, u32 which) {
  to = __byte_perm(a, b, which);
  for (int i = 0; i < 4; ++i) {
    if (which >> 4 * i & 8) to = to >> 8 * i & 0x80 ? to | 0xffu << 8 * i : to & ~(0xffu << 8 * i);
  }
}

inline void prefetch_global_L2(const void *) {}
inline void red_global_add_f32(float *to, float x, int wanted) {
  if (wanted) *to += x;
}
inline void ld_global_L1_no_allocate_L2_128B_v4_b32(u32 &x, u32 &y, u32 &z, u32 &w, const void *from, int wanted) {
  const u32 *const words = static_cast<const u32 *>(from);
  if (wanted) x = words[0], y = words[1], z = words[2], w = words[3];
}
inline void st_global_v4_b32(void *to, u32 x, u32 y, u32 z, u32 w, int wanted) {
  if (wanted && reinterpret_cast<size_t>(to) % 16) emulator::fail("a store is misaligned");
  if (wanted) *static_cast<uint4 *>(to) = {x, y, z, w};
}
inline void mov_b64_st_volatile_global_b64(u64 to, u32 low, u32 high) { *reinterpret_cast<uint2 *>(to) = {low, high}; }
inline void st_release_gpu_global_b64(u64 *to, u64 x) { *to = x; }
inline void red_release_gpu_global_add_u32(u32 *count, u32 by) { *count += by; }
inline void ld_acquire_gpu_global_b64(u64 &to, const u64 *from) { to = *from; }
inline void ld_acquire_gpu_global_b32(u32 &to, const u32 *from) { to = *from; }

inline void bar_sync(int number, int threads) { emulator::barrier(number, threads, true); }
inline void bar_arrive(int number, int threads) { emulator::barrier(number, threads, false); }

inline void cp_async_cg_shared_global_L2_128B(u32 to, const void *from, int bytes) {
  emulator::copy_later(emulator::smem(to, 16), bytes ? from : nullptr);
}
inline void cp_async_commit_group() { emulator::commit_copies(); }
inline void cp_async_wait_group(int pending) { emulator::await_copies(pending); }

inline void movmatrix_sync_aligned_m8n8_trans_b16(u32 &pair) {
  const Lanes<u32> lanes(~0u, pair);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto at = [&](int i, int j) { return u16(lanes.all[4 * i + j / 2] >> j % 2 * 16); };
  pair = at(column + 1, row) << 16 | at(column, row);
}

template <bool TRANSPOSED>
void ldmatrix(u32 &x0, u32 &x1, u32 &x2, u32 &x3, u32 address) {
  struct Lane {
    const u16 *row;
    u32 *results[4];
  } own = {reinterpret_cast<const u16 *>(emulator::smem(address, 16)), {&x0, &x1, &x2, &x3}};
  emulator::collective(&own, [](void **given) {
    Lane **const lanes = reinterpret_cast<Lane **>(given);
    for (int lane = 0; lane < 32; ++lane) {
      for (int n = 0; n < 4; ++n) {
        const auto at = [&](int i, int j) { return TRANSPOSED ? lanes[8 * n + j]->row[i] : lanes[8 * n + i]->row[j]; };
        *lanes[lane]->results[n] = at(lane / 4, lane % 4 * 2 + 1) << 16 | at(lane / 4, lane % 4 * 2);
      }
    }
  });
}
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = ldmatrix<true>;

template <float WIDEN(u16)>
void mma(float &c0, float &c1, float &c2, float &c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  struct Lane {
    float *c[4];
    u32 a[4], b[2];
  } own = {{&c0, &c1, &c2, &c3}, {a0, a1, a2, a3}, {b0, b1}};
  emulator::collective(&own, [](void **given) {
    Lane **const lanes = reinterpret_cast<Lane **>(given);
    float a[16][16], b[8][16];
    for (int lane = 0; lane < 32; ++lane) {
      for (int e = 0; e < 2; ++e) {
        const int row = lane / 4, column = lane % 4 * 2 + e;
        for (int i = 0; i < 4; ++i) a[row + i % 2 * 8][column + i / 2 * 8] = WIDEN(lanes[lane]->a[i] >> 16 * e);
        for (int i = 0; i < 2; ++i) b[row][column + i * 8] = WIDEN(lanes[lane]->b[i] >> 16 * e);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float sum = 0;
        for (int k = 0; k < 16; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
        *lanes[lane]->c[i] += sum;
      }
    }
  });
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<of_bf16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<of_f16>;

}  // namespace ptx
