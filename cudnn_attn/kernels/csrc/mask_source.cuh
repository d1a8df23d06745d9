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

  static constexpr unsigned FIRST_ROW = 0x33333333;  // a lane's bits of the upper of its two rows

  // This lane's bits in warp `part`, for N tiles side by side from this query and key on. With TRANSPOSED
  // the rows are keys. The whole warp calls it. Beyond the mask's lengths the bits mean nothing.
  template <bool TRANSPOSED, int N>
  __device__ __forceinline__ void find(unsigned (&shown)[N], int plane, int query, int key, int part) const {
    if (patterns) {
#pragma unroll
      for (int n = 0; n < N; ++n)
        shown[n] =
            of_pattern<TRANSPOSED>(plane, query + 64 * n * TRANSPOSED, key + 64 * n * !TRANSPOSED, part);
      return;
    }
    const int row = (TRANSPOSED ? key : query) + 16 * part, column = TRANSPOSED ? query : key;
    const bool cuts = causal && key + 64 * (N - 1) * !TRANSPOSED >= query;
    if (by_row != TRANSPOSED)
      along<!TRANSPOSED>(shown, plane, row, column, cuts);
    else
      across<TRANSPOSED>(shown, plane, row, column, cuts);
  }

  template <bool TRANSPOSED>
  __device__ __forceinline__ unsigned bits(int plane, int query, int key, int part) const {
    unsigned shown[1];
    find<TRANSPOSED>(shown, plane, query, key, part);
    return shown[0];
  }

  template <bool TRANSPOSED>
  __device__ __forceinline__ unsigned of_pattern(int plane, int query, int key, int part) const {
    const int down = planes.query_tiles(), over = planes.key_tiles(), lane = threadIdx.x % 32;
    const unsigned number =
        __ldg(data + (i64(plane) * down + min(query / 64, down - 1)) * over + min(key / 64, over - 1));
    const unsigned *const words = patterns + 128ull * min(number, width - 1u);
    if (!TRANSPOSED) return __ldg(words + 32 * part + lane);
    // The warp's 16 keys are one byte of each word.
    const unsigned char *const bytes =
        reinterpret_cast<const unsigned char *>(words + lane % 4 * 8 + lane / 8) + part;
    unsigned by_element[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      by_element[i % 2] |= unsigned(__ldg(bytes + 128 * (i / 2) + 16 * (i % 2))) << 8 * (i / 2);
    const int odd = lane / 4 % 2;
    const unsigned x = (by_element[0] >> odd & 0x55555555) | (by_element[1] >> odd & 0x55555555) << 1;
    return (x & 0xc3c3c3c3) | (x >> 2 & 0x0c0c0c0c) | (x << 2 & 0x30303030);
  }

  // This lane's bits of any one row, in the places of FIRST_ROW, for the tile from `key` on.
  __device__ __forceinline__ unsigned of_row(int plane, int query, int key) const {
    const int pair = threadIdx.x % 4;
    if (patterns) {
      const unsigned number =
          __ldg(data + (i64(plane) * planes.query_tiles() + query / 64) * planes.key_tiles() + key / 64);
      const unsigned *const words = patterns + 128ull * min(number, width - 1u);
      return __ldg(words + query % 64 / 16 * 32 + query % 8 * 4 + pair) >> query % 16 / 8 * 2 & FIRST_ROW;
    }
    const int4 *const lines =
        reinterpret_cast<const int4 *>(data + i64(plane) * (by_row ? planes.rows : planes.keys) * width);
    unsigned hidden = 0;
#pragma unroll 1
    for (int fours = width / 4, n = 0; n < fours; ++n) {
      if (by_row) {
        const int4 x = __ldg(lines + i64(query) * fours + n);
        hidden ^=
            from_column(x.x - key) ^ from_column(x.y - key) ^ from_column(x.z - key) ^ from_column(x.w - key);
        if (x.w >= min(key + 64, planes.keys)) break;
      } else {
#pragma unroll 4
        for (int i = 0; i < 16; ++i) {
          const int4 x =
              __ldg(lines + i64(min(key + i / 2 * 8 + 2 * pair + i % 2, planes.keys - 1)) * fours + n);
          hidden ^= unsigned(x.x <= query ^ x.y <= query ^ x.z <= query ^ x.w <= query) << i / 2 * 4 + i % 2;
        }
      }
    }
    return ~(causal ? hidden | from_column(query + 1 - key) : hidden) & FIRST_ROW;
  }

  // One score, for code that is not laid out as the tensor cores are.
  __device__ bool shows(int plane, int query, int key) const {
    if (patterns) {
      const unsigned number =
          data[(i64(plane) * planes.query_tiles() + query / 64) * planes.key_tiles() + key / 64];
      const unsigned word =
          patterns[128ull * min(number, width - 1u) + query % 64 / 16 * 32 + query % 8 * 4 + key % 8 / 2];
      return word >> key % 64 / 8 * 4 + query % 16 / 8 * 2 + key % 2 & 1;
    }
    const int *const toggles =
        data + (i64(plane) * (by_row ? planes.rows : planes.keys) + (by_row ? query : key)) * width;
    int passed = 0;
    while (passed < width && toggles[passed] <= (by_row ? key : query)) ++passed;
    return passed % 2 == 0 && !(causal && key > query);
  }

  // The bits of the lane's first row, from a column of the tile on.
  __device__ __forceinline__ static unsigned from_column(int column) {
    const unsigned own = max(min(column - int(threadIdx.x % 4 * 2), 64), 0);
    return __funnelshift_lc(0, ~0u, own / 8 * 4 + min(own % 8, 2)) & FIRST_ROW;
  }

  template <bool BY_ROW>
  __device__ __forceinline__ const int4 *toggles_of(int plane, int line) const {
    const int lines = BY_ROW ? planes.rows : planes.keys;
    const char *const first = opaque(reinterpret_cast<const char *>(data + i64(plane) * lines * width));
    return reinterpret_cast<const int4 *>(first + i64(unsigned(min(line, lines - 1))) * (4u * width));
  }

  // For each of N lines, whether it shows each of COUNT places. `place(n)` gives the line and the first
  // place. `cuts` is whether the diagonal of a causal mask may hide any. The lines' loads overlap.
  template <bool BY_ROW, int COUNT, int N, class Place>
  __device__ __forceinline__ void of_lines(unsigned (&shown)[N], int plane, bool cuts, Place place) const {
    const auto from = [&](int n, int at) { return __funnelshift_lc(0, ~0u, max(at - place(n).y, 0)); };
    // Returns whether later toggles may matter.
    const auto flip = [&](int n, int4 x) {
      shown[n] ^= from(n, x.x) ^ from(n, x.y) ^ from(n, x.z) ^ from(n, x.w);
      return x.w < min(place(n).y + COUNT, BY_ROW ? planes.keys : planes.rows);
    };
    const int4 *fours[N];
    bool more = false;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      shown[n] = ~0u;
      fours[n] = toggles_of<BY_ROW>(plane, place(n).x);
      more |= flip(n, __ldg(fours[n]));
    }
    if (__builtin_expect(__any_sync(~0u, more), false)) {
      const int last = width / 4 - 1;
      int next[N];
#pragma unroll
      for (int &number : next) number = 1;
      // A binary search, since any four toggles before the first place cancel.
#pragma unroll 1
      for (int step = last > 2 ? 1 << 31 - __clz(last) : 0; step; step /= 2) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const int later = min(next[n] + step, last);
          if (__ldg(&fours[n][later].x) <= place(n).y) next[n] = later;
        }
      }
      // With `while (true)` and a `break`, ptxas 13 keeps much of the whole kernel off the uniform datapath.
#pragma unroll 1
      do {
        more = false;
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const int4 x = next[n] <= last ? __ldg(fours[n] + next[n]) : int4{};
          more |= flip(n, x) & (next[n]++ < last);
        }
      } while (__any_sync(~0u, more));
    }
    if (!cuts) return;
#pragma unroll
    for (int n = 0; n < N; ++n) shown[n] &= BY_ROW ? ~from(n, place(n).x + 1) : from(n, place(n).x);
  }

  // A warp's bits are rearranged by swapping the binary digits of their positions. This swaps the digit of
  // value BIT, in a position within the word, with the digit of value LANE in the lane's number.
  template <int BIT, int LANE>
  __device__ __forceinline__ static unsigned swapped_with_lane(unsigned x) {
    const bool is_upper = threadIdx.x & LANE;
    const unsigned other = __shfl_xor_sync(~0u, x, LANE), kept = is_upper ? ~WITHOUT<BIT> : WITHOUT<BIT>;
    return (x & kept) | (__funnelshift_l(other, other, is_upper ? 32 - BIT : BIT) & ~kept);
  }

  // The same for two digits within the word.
  template <int HIGH, int LOW>
  __device__ __forceinline__ static unsigned swapped(unsigned x) {
    const unsigned differing = (x ^ x >> HIGH - LOW) & WITHOUT<HIGH> & ~WITHOUT<LOW>;
    return x ^ differing ^ differing << HIGH - LOW;
  }

  // The bits whose positions lack this digit.
  template <int DIGIT>
  static constexpr unsigned WITHOUT = ~0u / ((1 << DIGIT) + 1);

  // When the toggles run along the rows. Each lane finds 32 columns of one row.
  template <bool BY_ROW, int N>
  __device__ __forceinline__ void along(unsigned (&shown)[N], int plane, int row, int column,
                                        bool cuts) const {
    const int lane = threadIdx.x % 32;
    of_lines<BY_ROW, 32>(shown, plane, cuts, [&](int n) {
      return int2{row + lane / 4 + lane % 2 * 8, column + 64 * n + lane / 2 % 2 * 32};
    });
#pragma unroll
    for (unsigned &x : shown)
      x = swapped<16, 4>(__byte_perm(swapped_with_lane<4, 2>(swapped_with_lane<2, 1>(x)), 0, 0x3120));
  }

  // When they run down the columns. Each lane finds 16 rows of two columns.
  template <bool BY_ROW, int N>
  __device__ __forceinline__ void across(unsigned (&shown)[N], int plane, int row, int column,
                                         bool cuts) const {
    const int lane = threadIdx.x % 32, own = lane / 8 % 2 * 16 + lane / 16 * 8 + lane % 4 * 2 + lane / 4 % 2;
    unsigned of_columns[2 * N];
    of_lines<BY_ROW, 16>(of_columns, plane, cuts, [&](int n) { return int2{column + 32 * n + own, row}; });
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const unsigned x = __byte_perm(of_columns[2 * n], of_columns[2 * n + 1], 0x5410);
      shown[n] = swapped<8, 2>(swapped_with_lane<4, 16>(swapped_with_lane<2, 8>(swapped_with_lane<1, 4>(x))));
    }
  }
};

// Two bits for each tile, along each line of tiles in both directions. It is absent when `words` is null.
struct TileMap {
  struct alignas(8) Word {
    unsigned shown;  // some score is visible
    unsigned plain;  // all are, and a bias adds 0 to them
  } *words;
  unsigned *sampled;   // how many of every SAMPLE-th tile are shown
  int *longest_first;  // null, or for each plane its whole strips of 128 queries
  Planes planes;

  static constexpr int SAMPLE = 31;  // as in mask_tiles.py

  // A line starts with one more word, whose `shown` has a bit for each run of words that show a tile.
  template <bool BY_KEY>
  __device__ int words_in_line() const {
    return 1 + ((BY_KEY ? planes.query_tiles() : planes.key_tiles()) + 31u) / 32;
  }
  __device__ static unsigned run_of(int word, int words_in_line) {
    return 1u << (word >> 32 - __clz((words_in_line - 2) / 32));
  }

  // The line of tiles that holds a query, or with BY_KEY a key.
  template <bool BY_KEY>
  __device__ Word *line(int plane, int token) const {
    const i64 by_query = i64(planes.query_tiles()) * words_in_line<false>(),
              by_key = i64(planes.key_tiles()) * words_in_line<true>();
    return words + plane * (by_query + by_key) + BY_KEY * by_query +
           i64(token / 64u) * words_in_line<BY_KEY>();
  }
};

// The tile that this warp takes, in a kernel with a warp for each.
struct WarpTile {
  int plane, query, key;

  __device__ static i64 own() { return i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32; }
  __device__ static i64 count(const Planes &x) {
    return i64(x.batch) * x.heads * x.query_tiles() * x.key_tiles();
  }

  __device__ WarpTile(const Planes &planes, unsigned number) {
    const unsigned over = planes.key_tiles(), down = planes.query_tiles();
    key = number % over * 64;
    query = number / over % down * 64;
    plane = number / over / down;
  }
};
