// Quantises q and k for the forward in eight bits, reading each of them once.
//
// K loses its mean, which shifts all of a row's scores alike. Q and K are then rotated by a Hadamard matrix,
// which keeps q.k and spreads an outlier channel over 64. They become int8, with a scale for each query and
// for each KV block.

#include "../../../../../kernels/csrc/numbers.cuh"
#include "../../schedule/work_tile.cuh"

struct Quantizing {
  Params common;
  Rows q, k, to_q, to_k;
  Dtype dtype;
};

// A CTA takes a block of tokens, and a quad one token. A lane has 16 of every 64 columns.
constexpr int GROUPS = HEAD_DIM / 64, SAMPLES = 32;
using Row = float[GROUPS][16];

INLINE int column_in(int group) { return 64 * group + threadIdx.x % 4 * 16; }

INLINE char *row_of(const Rows &x, int entry, int token, int head) {
  return x.data + entry * x.batch_stride + token * x.token_stride + head * x.head_stride;
}

// Eight numbers from `column` on, or zeros.
template <Dtype DTYPE>
INLINE void load_eight(float *to, const char *row, int column, bool wanted) {
  constexpr int SIZE = DTYPE == FP32 ? 4 : 2;
  uint4 fours[SIZE / 2] = {};
  UNROLL
  for (int i = 0; i < SIZE / 2; ++i) {
    if (wanted) fours[i] = __ldg(reinterpret_cast<const uint4 *>(row + SIZE * column) + i);
  }
  const u32 *const words = &fours[0].x;
  UNROLL
  for (int i = 0; i < 8; ++i)
    to[i] = decode(SIZE == 4 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xffff, DTYPE);
}

template <Dtype DTYPE>
INLINE void load_row(Row &x, const char *row, int d) {
  UNROLL
  for (int i = 0; i < 2 * GROUPS; ++i) {
    const int column = column_in(i / 2) + i % 2 * 8;
    load_eight<DTYPE>(x[i / 2] + i % 2 * 8, row, column, column < d);
  }
}

// The keys that some query sees. The others may hold anything.
struct SeenKeys {
  int begin, end, sinks;

  INLINE SeenKeys(const Params &p, const WorkTile &work) {
    end = max(min(work.sequence.q_len + work.high, work.past_key), 0);
    begin = min(max(work.low, work.first_key), end);
    sinks = min(p.problem.sink_tokens, end);
  }

  INLINE bool has(int key) const { return key < sinks || (key >= begin && key < end); }
};

// Any vector is right that all of a sequence's CTAs agree on. So a sample's mean saves a pass over K.
template <Dtype DTYPE>
INLINE const float *mean_key(const Quantizing &p, const WorkTile &work, int key_head, float *sample) {
  const SeenKeys seen(p.common, work);
  UNROLL
  for (int i = threadIdx.x; i < SAMPLES * HEAD_DIM / 8; i += THREADS) {
    const int key = seen.begin + i64(seen.end - seen.begin) * (i / (HEAD_DIM / 8) * 2 + 1) / (2 * SAMPLES);
    const int column = 8 * i % HEAD_DIM;
    const char *const row = row_of(p.k, work.entry, work.sequence.kv_start + key, key_head);
    load_eight<DTYPE>(sample + 8 * i, row, column, key < seen.end && column < p.common.problem.d);
  }
  __syncthreads();
  UNROLL
  for (int column = threadIdx.x; column < HEAD_DIM; column += THREADS) {
    float sum = 0;
    UNROLL
    for (int i = 0; i < SAMPLES; ++i) sum += sample[i * HEAD_DIM + column];
    sample[column] = isfinite(sum) ? sum / SAMPLES : 0;
  }
  __syncthreads();
  return sample;
}

// It multiplies the norm by 8. The signs are a bent function's, so a constant row is spread evenly too.
INLINE void rotate(Row &row) {
  UNROLL
  for (auto &x : row) {
    UNROLL
    for (int i = 0; i < 16; ++i) x[i] = (i % 4 == 3) ^ (i / 4 == 3) ^ (threadIdx.x % 4 == 3) ? -x[i] : x[i];
    UNROLL
    for (int stage = 0; stage < 4; ++stage) {
      const int bit = 1 << stage;
      UNROLL
      for (int i = 0; i < 16; ++i) {
        if (i & bit) continue;
        const float low = x[i], high = x[i + bit];
        x[i] = low + high;
        x[i + bit] = low - high;
      }
    }
    UNROLL
    for (int bit = 1; bit <= 2; ++bit) {
      const float sign = threadIdx.x & bit ? -1 : 1;
      UNROLL
      for (float &own : x) own = fmaf(own, sign, __shfl_xor_sync(~0u, own, bit));
    }
  }
}

// Among a token's numbers, or those of the CTA. NaN and infinity count, and so reach the scale.
template <bool OF_CTA>
INLINE float largest(const Row &row) {
  u32 bits = 0;
  UNROLL
  for (const auto &group : row) {
    UNROLL
    for (const float x : group) bits = max(bits, __float_as_uint(x) & 0x7fffffff);
  }
  if (OF_CTA) {
    __shared__ u32 of_warps[THREADS / 32];
    of_warps[threadIdx.x / 32] = __reduce_max_sync(~0u, bits);
    __syncthreads();
    bits = __reduce_max_sync(~0u, of_warps[lane() % (THREADS / 32)]);
  } else {
    bits = max(bits, __shfl_xor_sync(~0u, bits, 1));
    bits = max(bits, __shfl_xor_sync(~0u, bits, 2));
  }
  return __uint_as_float(max(bits, __float_as_uint(1e-30f)));
}

INLINE u32 pack_int8(const float (&x)[4]) {
  const auto bits = [&](int i) { return __float_as_uint(x[i] + (3 << 22)); };  // rounded, in the lowest byte
  return prmt(prmt(bits(0), bits(1), 0x40), prmt(bits(2), bits(3), 0x40), 0x5410);
}

INLINE void store(char *to, bool is_real, const Row &x, float factor) {
  UNROLL
  for (int group = 0; group < GROUPS; ++group) {
    u32 words[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float *const four = x[group] + 4 * i;
      words[i] = pack_int8({four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor});
    }
    store_16_bytes_if(is_real, to + column_in(group), words);
  }
}

template <Dtype DTYPE>
INLINE void queries(const Quantizing &p, const WorkTile &work, float *sample) {
  const Problem &problem = p.common.problem;
  const int query = work.start + threadIdx.x / 4, token = work.sequence.q_start + query;
  const bool is_real = query < work.sequence.q_len;
  Row x;
  load_row<DTYPE>(x, row_of(p.q, work.entry, token, work.unit), is_real * problem.d);
  const float *const mean = mean_key<DTYPE>(p, work, problem.over_group(work.unit), sample);
  float offset = 0;
  UNROLL
  for (int i = 0; i < 16 * GROUPS; ++i) offset += x[i / 16][i % 16] * mean[column_in(i / 16) + i % 16];
  offset = quad_sum(offset);
  rotate(x);
  const float step = largest<false>(x) / 127;
  store(row_of(p.to_q, work.entry, token, work.unit), is_real, x, 1 / step);
  if (is_real && threadIdx.x % 4 == 0)
    p.common.extras.scales.of_rows[problem.lse.of(work.entry, token, work.unit)] = {step / 8, offset};
}

template <Dtype DTYPE>
INLINE void keys(const Quantizing &p, const WorkTile &work, float *sample) {
  const Problem &problem = p.common.problem;
  const int key = work.start + threadIdx.x / 4, token = work.sequence.kv_start + key;
  const bool is_real = key < work.sequence.kv_len, is_seen = SeenKeys(p.common, work).has(key);
  Row x;
  load_row<DTYPE>(x, row_of(p.k, work.entry, token, work.unit), is_seen * problem.d);
  const float *const mean = mean_key<DTYPE>(p, work, work.unit, sample);
  UNROLL
  for (int i = 0; i < 16 * GROUPS; ++i) x[i / 16][i % 16] -= is_seen ? mean[column_in(i / 16) + i % 16] : 0;
  rotate(x);
  const float step = largest<true>(x) / 127;
  store(row_of(p.to_k, work.entry, token, work.unit), is_real, x, 1 / step);
  if (is_real && threadIdx.x == 0)
    p.common.extras.scales.of_blocks[block_slot(p.common, work, work.unit) + work.start] = step / 8;
}

#define QUANTIZE(NAME, AXIS)                                                                  \
  extern "C" __global__ void __launch_bounds__(THREADS, HEAD_DIM <= 128 ? 1024 / THREADS : 1) \
      quantize_##NAME(const __grid_constant__ Quantizing p) {                                 \
    __shared__ __align__(16) float sample[SAMPLES * HEAD_DIM];                                \
    if (blockIdx.x >= count_work_tiles<AXIS>(p.common)) return;                               \
    const WorkTile work = work_tile<AXIS>(p.common, blockIdx.x);                              \
    if (p.dtype == BF16) NAME<BF16>(p, work, sample);                                         \
    if (p.dtype == FP16) NAME<FP16>(p, work, sample);                                         \
    if (p.dtype == FP32) NAME<FP32>(p, work, sample);                                         \
  }

QUANTIZE(queries, QUERIES)
QUANTIZE(keys, KEYS)
