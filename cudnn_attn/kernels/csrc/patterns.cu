// Makes a tiled mask from a function, which is PROGRAM, or else from two masks.
//
// The first kernel numbers the distinct patterns of the partial tiles, and the second stores them. Where no
// count may be read back, each tile has room for a pattern, and `every_pattern` does it all.

#include "mask_source.cuh"
#include "program.cuh"

struct Patterns {
  int *index;
  unsigned *patterns;
  int *owners;  // a hash table of tiles, each plus 1, which starts as zeros. Its last entry counts the
                // patterns
  const signed char *known;  // for each tile 0 if it is empty, 1 if it is full, and else more. It may be null
  i64 table_size;
  Planes planes;
  int either;  // or both of `a` and `b`
  MaskSource a, b;
  Program program;
};

// This lane's words of a tile. `stray` gets any index of the function that is past its tensor.
__device__ __forceinline__ uint4 words_of(const Patterns &p, unsigned number, int &stray) {
  const WarpTile tile(p.planes, number);
  const int entry = tile.plane / p.planes.heads, head = tile.plane % p.planes.heads, lane = threadIdx.x % 32;
  uint4 words = {};
#pragma unroll 1
  for (int part = 0; part < 4; ++part) {
    unsigned bits = 0;
#ifdef PROGRAM
    if (part && tile.query + 16 * (part - 1) >= p.planes.rows - 1) {  // the last row again
      words = {words.y, words.z, words.w, words.w};
      continue;
    }
    constexpr int AT_ONCE = UNROLLED;
#pragma unroll AT_ONCE
    for (int i = 0; i < 32; ++i) {  // beyond the lengths, the last row and column repeat
      const int query = min(tile.query + 16 * part + lane / 4 + i / 2 % 2 * 8, p.planes.rows - 1);
      const int key = min(tile.key + i / 4 * 8 + lane % 4 * 2 + i % 2, p.planes.keys - 1);
      if (evaluate(p.program, 0, entry, head, query, key).value != 0) bits |= 1u << i;
      if (const int found = stray_of(p.program, 0, entry, head, query, key)) stray = found;
    }
#else
    const auto of = [&](const MaskSource &x) {
      return x.bits<false>(x.planes.of(entry, head), tile.query, tile.key, part);
    };
    bits = p.either ? of(p.a) | of(p.b) : of(p.a) & of(p.b);
#endif
    words = {words.y, words.z, words.w, bits};
  }
  return words;
}

__device__ unsigned hash_of(uint4 words) {
  unsigned long long sum = threadIdx.x % 32 + 1;
  const unsigned each[] = {words.x, words.y, words.z, words.w};
  for (const unsigned word : each) sum = (sum ^ sum >> 29) * 0x9e3779b97f4a7c15ull + word;
  unsigned hash = (sum ^ sum >> 29) * 0x9e3779b97f4a7c15ull >> 32;
  for (int step = 1; step < 32; step *= 2) hash += __shfl_xor_sync(~0u, hash, step);
  return hash;
}

// Whether this warp has a tile to look at.
__device__ bool is_unknown(const Patterns &p, i64 number) {
  if (number >= WarpTile::count(p.planes)) return false;
  const int known = p.known ? p.known[number] : 2;
  if (known < 2 && threadIdx.x % 32 == 0) p.index[number] = known == 1;
  return known >= 2;
}

// 0 if it is empty, 1 if it is full, and else 2.
__device__ int kind_of(uint4 x) {
  if (__all_sync(~0u, (x.x & x.y & x.z & x.w) == ~0u)) return 1;
  return __any_sync(~0u, x.x | x.y | x.z | x.w) ? 2 : 0;
}

__device__ void store_empty_and_full(const Patterns &p) {
  if (blockIdx.x == 0) p.patterns[threadIdx.x] = threadIdx.x < 128 ? 0 : ~0u;
}

__device__ void store(const Patterns &p, int pattern, uint4 words) {
  unsigned *const to = p.patterns + 128ull * pattern + threadIdx.x % 32;
  to[0] = words.x;
  to[32] = words.y;
  to[64] = words.z;
  to[96] = words.w;
}

extern "C" __global__ void __launch_bounds__(THREADS) every_pattern(const __grid_constant__ Patterns p) {
  const i64 number = WarpTile::own();
  store_empty_and_full(p);
  if (!is_unknown(p, number)) return;
  int stray = 0;
  const uint4 words = words_of(p, number, stray);
  const int kind = kind_of(words);
  if (kind == 2) store(p, 2 + number, words);
  if (threadIdx.x % 32 == 0) p.index[number] = kind == 2 ? 2 + number : kind;
  p.program.report(stray);
}

// A tile that is like an earlier one gets -1 less that one's number. A hash only proposes it.
extern "C" __global__ void __launch_bounds__(THREADS) number_patterns(const __grid_constant__ Patterns p) {
  const i64 number = WarpTile::own();
  if (!is_unknown(p, number)) return;
  const bool is_first_lane = threadIdx.x % 32 == 0;
  constexpr int PROBES = 4;
  uint4 own;
  unsigned hash;
  int found, tile = number, stray = 0;
#pragma unroll 1
  for (int probe = 0;; ++probe) {
    const uint4 x = words_of(p, tile, stray);
    if (probe == 0) {
      if ((found = kind_of(x)) < 2) break;
      own = x;
      hash = hash_of(x);
    } else if (__all_sync(~0u, x.x == own.x && x.y == own.y && x.z == own.z && x.w == own.w)) {
      found = -1 - tile;
      break;
    }
    tile = is_first_lane && probe < PROBES
               ? atomicCAS(p.owners + (hash + probe) % unsigned(p.table_size), 0, number + 1)
               : 0;
    if ((tile = __shfl_sync(~0u, tile, 0) - 1) >= 0) continue;
    if (is_first_lane) found = 2 + atomicAdd(p.owners + p.table_size, 1);
    break;
  }
  if (is_first_lane) p.index[number] = found;
  p.program.report(stray);
}

extern "C" __global__ void __launch_bounds__(THREADS) store_patterns(const __grid_constant__ Patterns p) {
  const i64 number = WarpTile::own();
  store_empty_and_full(p);
  if (number >= WarpTile::count(p.planes)) return;
  const int found = __shfl_sync(~0u, threadIdx.x % 32 ? 0 : p.index[number], 0);
  if (found < 0 && threadIdx.x % 32 == 0) p.index[number] = p.index[-1 - found];
  if (found < 2) return;
  int reported_before;
  store(p, found, words_of(p, number, reported_before));
}
