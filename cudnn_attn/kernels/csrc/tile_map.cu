// Finds which tiles of a mask or of a bias are empty, full or partial. The map starts as zeros.

#include "mask_source.cuh"

struct MaskTiles {
  TileMap map;
  MaskSource mask;
};

struct BiasTiles {
  TileMap map;
  Rows bias;   // its rows have an even number of elements, and start at multiples of a pair's size
  i64 hidden;  // the bits of -inf, twice if they are 16
  i64 is_wide;
};

// From what each lane has found in its part of the tile.
__device__ void mark(const TileMap &map, const WarpTile &tile, bool shown, bool plain) {
  shown = __any_sync(~0u, shown);
  plain = __all_sync(~0u, plain);
  const int lane = threadIdx.x % 32;
  if (lane == 0 && shown && WarpTile::own() % map.SAMPLE == 0) atomicAdd(map.sampled, 1);
  if (lane >= 2 || !shown) return;
  const int place = (lane ? tile.query : tile.key) / 64,
            words = lane ? map.words_in_line<true>() : map.words_in_line<false>();
  TileMap::Word *const line =
      lane ? map.line<true>(tile.plane, tile.key) : map.line<false>(tile.plane, tile.query);
  const unsigned long long bits = (1 | (unsigned long long)plain << 32) << place % 32;
  if (!atomicOr(reinterpret_cast<unsigned long long *>(line + 1 + place / 32), bits))
    atomicOr(&line->shown, map.run_of(place / 32, words));
}

extern "C" __global__ void __launch_bounds__(THREADS) map_mask(const __grid_constant__ MaskTiles p) {
  const i64 number = WarpTile::own();
  if (number >= WarpTile::count(p.map.planes)) return;
  const WarpTile tile(p.map.planes, number);
  if (p.mask.patterns) return mark(p.map, tile, p.mask.data[number] != 0, p.mask.data[number] == 1);
  if (p.mask.causal && tile.key > tile.query) return;
  unsigned any = 0, all = ~0u;
  for (int part = 0; part < 4; ++part) {  // in the direction that needs no shuffles
    const unsigned bits = p.mask.by_row ? p.mask.bits<false>(tile.plane, tile.query, tile.key, part)
                                        : p.mask.bits<true>(tile.plane, tile.query, tile.key, part);
    any |= bits;
    all &= bits;
  }
  mark(p.map, tile, any, all == ~0u);
}

// Sorts a mask's strips of 128 queries by the tiles that they show. A CTA takes a plane, and a thread a
// strip.
extern "C" __global__ void __launch_bounds__(THREADS) sort_strips(const __grid_constant__ TileMap map) {
  __shared__ int of_strips[THREADS];
  const int strips = map.planes.rows / 128, own = threadIdx.x, words = map.words_in_line<false>();
  const TileMap::Word *const upper = map.line<false>(blockIdx.x, 128 * own);
  int shown = 0, rank = 0;
  for (int i = 1; i < words && own < strips; ++i) shown += __popc(upper[i].shown | upper[words + i].shown);
  of_strips[own] = shown;
  __syncthreads();
  for (int i = 0; i < strips; ++i) rank += of_strips[i] + (i > own) > shown;
  if (own < strips) map.longest_first[blockIdx.x * strips + rank] = own;
}

extern "C" __global__ void __launch_bounds__(THREADS) map_bias(const __grid_constant__ BiasTiles p) {
  const Planes &planes = p.map.planes;
  if (WarpTile::own() >= WarpTile::count(planes)) return;
  const WarpTile tile(planes, WarpTile::own());
  const int key = min(tile.key + threadIdx.x % 32 * 2, (planes.keys - 1) & ~1);
  const char *const column = p.bias.data + tile.plane / planes.heads * p.bias.batch_stride +
                             tile.plane % planes.heads * p.bias.head_stride + (p.is_wide ? 4 : 2) * key;
  const unsigned hidden = p.hidden;
  unsigned shown = 0, added = 0;
  const auto read = [&](int row) {
    const auto *const pair = reinterpret_cast<const unsigned *>(
        column + min(tile.query + row, planes.rows - 1) * p.bias.token_stride);
    const unsigned first = __ldg(pair), second = p.is_wide ? __ldg(pair + 1) : first;
    shown |= first ^ hidden | second ^ hidden;
    added |= first | second;
  };
  read(0);
  if (!__any_sync(~0u, shown) || !__any_sync(~0u, added)) {  // one row shows that a learned bias is partial
#pragma unroll 21
    for (int row = 1; row < 64; ++row) read(row);
  }
  mark(p.map, tile, shown, !added);
}
