// Turning a mask's toggles to the other axis, and packing a mask into bits.

#include "common.cuh"

struct Transpose {
  int *to;            // (planes, size, room)
  int *most;          // the most toggles that a line needs, or some number over `limit`
  const int *source;  // (planes, lines, width)
  i64 lines, width, size, room, limit;
  i64 causal, by_row;  // of `to`
};

// A thread walks one new line across the old ones. A line can only flip where an old line differs
// from the one before it, so the CTA first finds those that do so within its own lines.
extern "C" __global__ void __launch_bounds__(THREADS) transpose_toggles(const Transpose p) {
  __shared__ unsigned differing[THREADS / 32];
  const int lines = p.lines, width = p.width, blocks = (p.size + THREADS - 1) / THREADS;
  const int first = blockIdx.x % blocks * THREADS, past = first + THREADS;
  const int mine = first + threadIdx.x;
  const i64 plane = blockIdx.x / blocks;
  const int *const from = p.source + plane * lines * width;
  int *const to = p.to + (plane * p.size + mine) * p.room;

  // What lies above a causal diagonal is taken to be like the diagonal itself.
  const bool starts_late = p.causal && !p.by_row, ends_early = p.causal && p.by_row;
  const int begin = starts_late ? mine : 0;
  const int end = mine >= p.size ? 0 : ends_early ? min(mine + 1, lines) : lines;

  int count = 0;
  bool visible = true;
  for (int base = starts_late ? first : 0; base < (ends_early ? min(past, lines) : lines); base += THREADS) {
    const int line = base + threadIdx.x;
    bool differs = line < lines && (line == 0 || (starts_late && line < past));
    if (line < lines && !differs) {
      for (i64 i = (i64)line * width; i < (i64)(line + 1) * width; ++i) {
        const int a = __ldg(from + i - width), b = __ldg(from + i);
        differs |= a != b && min(a, b) < past && max(a, b) > first;
      }
    }
    const unsigned ballot = __ballot_sync(~0u, differs);
    if (threadIdx.x % 32 == 0) differing[threadIdx.x / 32] = ballot;
    if (!__syncthreads_or(differs)) continue;
    for (int warp = 0; warp < THREADS / 32; ++warp) {
      for (unsigned left = differing[warp]; left; left &= left - 1) {
        const int at = base + 32 * warp + __ffs(left) - 1;
        bool seen = true;
        for (int i = 0; i < width; ++i) seen ^= __ldg(from + (i64)at * width + i) <= mine;
        if (at < begin || at >= end || seen == visible) continue;
        if (count < p.room) to[count] = at == begin ? 0 : at;
        ++count;
        visible = seen;
      }
    }
    if (__syncthreads_or(count > p.limit)) break;
  }
  if (mine < p.size) {
    for (i64 i = count; i < p.room; ++i) to[i] = lines;
  }
  for (int step = 1; step < 32; step *= 2) count = max(count, __shfl_xor_sync(~0u, count, step));
  if (threadIdx.x % 32 == 0) atomicMax(p.most, count);
}

struct Pack {
  unsigned *words;
  const int *cu_mask_rows;
  const int *cu_tokens;  // where each sequence starts in a packed `mask`; else null
  Column lens_q, lens_kv;
  i64 count, max_q, max_kv, strips;
  i64 low, high;  // a bit needs `low <= column - row <= high`
  const char *mask;
  i64 mask_rows, batch_stride, row_stride;  // strides in bytes
  i64 size, aligned, value, significant;    // an element is valid if its significant bits are value
};

constexpr int TILE = 64, STRIP = 256, PIECE = 16;

// Which of the 16 elements at `from` are valid. Only the first `count` may be read.
template <typename Element>
__device__ unsigned valid_bits(const Pack &p, const Element *from, int count) {
  const unsigned value = p.value, significant = p.significant;
  unsigned bits = 0;
  if (!p.aligned || count < PIECE) {
    for (int i = 0; i < count; ++i) bits |= ((from[i] & significant) == value) << i;
    return bits;
  }
  constexpr int SIZE = sizeof(Element), PER_WORD = 4 / SIZE;
#pragma unroll
  for (int n = 0; n < SIZE; ++n) {
    const uint4 loaded = __ldg((const uint4 *)from + n);
    const unsigned words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int at = (4 * n + w) * PER_WORD;
      if constexpr (SIZE == 1) {  // the product gathers the four bytes' low bits
        bits |= (__vcmpeq4(words[w], value * 0x01010101u) & 0x01010101u) * 0x01020408u >> 24 << at;
      } else {
#pragma unroll
        for (int e = 0; e < PER_WORD; ++e) {
          bits |= ((words[w] >> 16 * e & significant) == value) << (at + e);
        }
      }
    }
  }
  return bits;
}

// A CTA reads 64 rows of 256 columns as plain bitmaps, and then shuffles them into four tiles.
extern "C" __global__ void __launch_bounds__(THREADS) pack_mask(const Pack p) {
  __shared__ __align__(8) unsigned short bitmap[TILE][STRIP / PIECE];
  const int top = blockIdx.x / (unsigned)p.strips * TILE;
  const int left = blockIdx.x % (unsigned)p.strips * STRIP;
  const i64 sequence = last_at_most(p.cu_mask_rows, p.count + 1, top);
  const bool real = sequence < p.count;
  i64 len_q = real ? clamp(p.lens_q.at(sequence, 0), 0, p.max_q) : 0;
  const i64 len_kv = real ? clamp(p.lens_kv.at(sequence, 0), 0, p.max_kv) : 0;
  const i64 start = p.cu_tokens ? p.cu_tokens[sequence] : 0;
  if (p.mask) len_q = min(len_q, p.mask_rows - start);

  const int piece = threadIdx.x % (STRIP / PIECE), column = left + piece * PIECE;
  const int first = top - p.cu_mask_rows[sequence], count = clamp(len_kv - column, 0, PIECE);
  constexpr int STEP = THREADS / (STRIP / PIECE);
  unsigned bits[TILE / STEP];
  auto fill = [&](auto of_row) {
#pragma unroll
    for (int n = 0; n < TILE / STEP; ++n) {
      const int row = first + n * STEP + threadIdx.x / (STRIP / PIECE);
      bits[n] = row < len_q ? of_row(row) : 0;
    }
  };
  auto read = [&](auto element) {
    const char *const corner = p.mask + sequence * p.batch_stride + start * p.row_stride;
    fill([&](int row) {
      return valid_bits(p, (const decltype(element) *)(corner + row * p.row_stride) + column, count);
    });
  };
  if (!p.mask) {
    fill([&](int row) {
      const int from = clamp(row + p.low - column, 0, count);
      const int to = clamp(row + p.high + 1 - column, from, count);
      return (1u << to) - (1u << from);
    });
  } else if (p.size == 1) {
    read((unsigned char)0);
  } else if (p.size == 2) {
    read((unsigned short)0);
  } else {
    read(0u);
  }
#pragma unroll
  for (int n = 0; n < TILE / STEP; ++n) {
    bitmap[n * STEP + threadIdx.x / (STRIP / PIECE)][piece] = bits[n];
  }
  __syncthreads();

  // A word holds two neighbouring columns out of every eight, from two rows that are eight apart.
  constexpr int WORDS = TILE * STRIP / 32;
  for (int i = threadIdx.x; i < WORDS; i += THREADS) {
    const int tile = i / 128, row = i % 128 / 32 * 16 + i % 32 / 4, shift = i % 4 * 2;
    auto pairs = [&](int of) {
      return ((const unsigned long long *)bitmap[of])[tile] >> shift & 0x0303030303030303ull;
    };
    unsigned long long x = pairs(row) | pairs(row + 8) << 2;
    x = (x | x >> 4) & 0x00ff00ff00ff00ffull;
    x = (x | x >> 8) & 0x0000ffff0000ffffull;
    p.words[(i64)blockIdx.x * WORDS + i] = x | x >> 16;
  }
}
