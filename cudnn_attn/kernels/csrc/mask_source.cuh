// A `Mask` on the GPU, as toggles or as patterns, and the map of a mask's or a bias's tiles.
//
// A tile is 64 x 64, and its bits are laid out as the tensor cores hold scores. Each of four warps has
// 16 rows. Lane `l` has the rows `l / 4` and 8 below it, and of every 8 columns the pair from
// `l % 4 * 2` on. Its bit `4 * n + 2 * half + e` is for row `half` and for element `e` of pair `n`.

#pragma once

#include "common.cuh"

// One plane for each batch entry and head, of which either may be shared.
struct Planes {
  int batch, heads, group, rows, keys;  // `group` is how many of the query's heads share one

  __device__ int query_tiles() const { return (rows + 63u) / 64; }
  __device__ int key_tiles() const { return (keys + 63u) / 64; }
  __device__ int of(int entry, int head) const {
    return (batch > 1 ? entry * heads : 0) + (heads > 1 ? unsigned(head) / group : 0);
  }
};

struct MaskSource {
  const int *data;           // masks/toggles.py's `at`, or masks/tiled.py's `index`
  const unsigned *patterns;  // null for toggles
  Planes planes;
  int width;  // toggles in a line, a multiple of 4; or how many patterns there are
  int by_row, causal;

  // This lane's bits in warp `part`, for the tile that starts at this query and key. With TRANSPOSED the
  // rows are keys. The whole warp calls it. Beyond the mask's lengths the bits mean nothing.
  template <bool TRANSPOSED>
  __device__ __forceinline__ unsigned bits(int plane, int query, int key, int part) const {
    if (patterns) return of_pattern<TRANSPOSED>(plane, query, key, part);
    const int row = (TRANSPOSED ? key : query) + 16 * part, column = TRANSPOSED ? query : key;
    unsigned shown = by_row != TRANSPOSED ? along(plane, row, column) : across(plane, row, column);
    if (causal && key >= query) {
      const int diagonal = row + threadIdx.x % 32 / 4 + !TRANSPOSED - column;
      const unsigned right = from_column(diagonal) | from_column(diagonal + 8) << 2;
      shown &= TRANSPOSED ? right : ~right;
    }
    return shown;
  }

  template <bool TRANSPOSED>
  __device__ __forceinline__ unsigned of_pattern(int plane, int query, int key, int part) const {
    const int down = planes.query_tiles(), over = planes.key_tiles(), lane = threadIdx.x % 32;
    const unsigned number = __ldg(data + (i64(plane) * down + min(query / 64, down - 1)) * over + min(key / 64, over - 1));
    const unsigned *const words = patterns + 128ull * min(number, width - 1u);
    if (!TRANSPOSED) return __ldg(words + 32 * part + lane);
    // The warp's 16 keys are one byte of each word.
    const unsigned char *const bytes = reinterpret_cast<const unsigned char *>(words + lane % 4 * 8 + lane / 8) + part;
    unsigned by_element[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) by_element[i % 2] |= unsigned(__ldg(bytes + 128 * (i / 2) + 16 * (i % 2))) << 8 * (i / 2);
    const int odd = lane / 4 % 2;
    const unsigned x = (by_element[0] >> odd & 0x55555555) | (by_element[1] >> odd & 0x55555555) << 1;
    return (x & 0xc3c3c3c3) | (x >> 2 & 0x0c0c0c0c) | (x << 2 & 0x30303030);
  }

  // The bits of the lane's first row, from a column of the tile on.
  __device__ __forceinline__ static unsigned from_column(int column) {
    const unsigned own = max(min(column - int(threadIdx.x % 4 * 2), 64), 0);
    return __funnelshift_lc(0, ~0u, own / 8 * 4 + min(own % 8, 2)) & 0x33333333;
  }

  // The exclusive or of `from(toggle - first)`, over the toggles that matter to `count` places of a line.
  template <class From>
  __device__ __forceinline__ unsigned flips(int plane, int line, int first, int count, From from) const {
    const int lines = by_row ? planes.rows : planes.keys, size = by_row ? planes.keys : planes.rows;
    const int4 *const fours = reinterpret_cast<const int4 *>(data + (i64(plane) * lines + min(line, lines - 1)) * width);
    const int past = min(first + count, size);
    int i = 0;
#pragma unroll 1
    for (int end = width > 8 ? width / 4 : 0; end - i > 1;) {  // any four toggles before `first` cancel
      const int middle = (i + end) / 2;
      (__ldg(&fours[middle].x) <= first ? i : end) = middle;
    }
    unsigned flipped = 0;
    int4 four;
#pragma unroll 1
    do {
      four = __ldg(fours + i);
      const int toggles[] = {four.x, four.y, four.z, four.w};
      for (const int at : toggles) flipped ^= at < past ? from(at - first) : 0;
    } while (four.w < past && ++i < width / 4);
    return flipped;
  }

  // When the toggles run along the rows.
  __device__ __forceinline__ unsigned along(int plane, int row, int column) const {
    row += threadIdx.x % 32 / 4;
    const auto from = [](int at) { return from_column(at); };
    return ~(flips(plane, row, column, 64, from) | flips(plane, row + 8, column, 64, from) << 2);
  }

  // When they run down the columns. Each lane finds two columns, and hands them to the others.
  __device__ __forceinline__ unsigned across(int plane, int row, int column) const {
    const int lane = threadIdx.x % 32;
    const auto from = [](int at) { return 0xffffu << max(at, 0) & 0xffff; };
    const unsigned own = flips(plane, column + 2 * lane, row, 16, from) | flips(plane, column + 2 * lane + 1, row, 16, from) << 16;
    unsigned hidden = 0;
#pragma unroll
    for (int pair = 7; pair >= 0; --pair) {
      const unsigned four = __shfl_sync(~0u, own, 4 * pair + lane % 4) >> lane / 4 & 0x01010101;
      hidden = __funnelshift_l(four * (1 << 28 | 1 << 13 | 1 << 22 | 1 << 7), hidden, 4);  // gathers them at the top
    }
    return ~hidden;
  }
};

// Two bits for each tile, along each line of tiles in both directions. It is absent when `words` is null.
struct TileMap {
  struct alignas(8) Word {
    unsigned shown;  // some score is visible
    unsigned plain;  // all are, and a bias adds 0 to them
  } *words;
  Planes planes;

  // The line of tiles that holds a query, or with BY_KEY a key.
  template <bool BY_KEY>
  __device__ Word *line(int plane, int token) const {
    const int down = planes.query_tiles(), over = planes.key_tiles();
    const int in_row = (over + 31u) / 32, in_column = (down + 31u) / 32;
    Word *const first = words + plane * (i64(down) * in_row + i64(over) * in_column);
    return BY_KEY ? first + i64(down) * in_row + i64(token / 64u) * in_column : first + i64(token / 64u) * in_row;
  }
};

// The tile that this warp takes, in a kernel with a warp for each.
struct WarpTile {
  int plane, query, key;

  __device__ static i64 own() { return i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32; }
  __device__ static i64 count(const Planes &x) { return i64(x.batch) * x.heads * x.query_tiles() * x.key_tiles(); }

  __device__ WarpTile(const Planes &planes, unsigned number) {
    const unsigned over = planes.key_tiles(), down = planes.query_tiles();
    key = number % over * 64, query = number / over % down * 64, plane = number / over / down;
  }
};
