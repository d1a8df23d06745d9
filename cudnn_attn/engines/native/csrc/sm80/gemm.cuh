// Tiles by cp.async, and one warp's GEMMs on mma.sync. A warp has 16 of its warpgroup's 64 rows.

#pragma once

#include "../common/warp_gemm.cuh"
#include "../schedule/work_tile.cuh"

template <bool FIRST, class A, class B>
struct Chosen {
  using Type = A;
};
template <class A, class B>
struct Chosen<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Chosen<FIRST, A, B>::Type;

// Tells the compiler that a warp's lanes agree on `x`, so that it may use uniform registers and branches.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
INLINE int warpgroup() { return WARPGROUPS > 1 ? uniform(threadIdx.x / 128) : 0; }

// One head's rows of a sequence. The operand has no tensor map, so its `offset` is its address.
struct GmemRows {
  const char *first;
  i64 stride;
  int d;

  INLINE GmemRows(const Operand &x, int entry, int start, int head, int d)
      : first(reinterpret_cast<const char *>(x.offset) + 16 * x.strides.of(entry, start, head)),
        stride(16 * x.strides.token),
        d(d) {}

  INLINE const char *row(int number) const { return first + number * stride; }
};

INLINE GmemRows query_rows(const Operand &x, const WorkTile &work, int head, int d) {
  return {x, work.entry, work.sequence.q_start, head, d};
}

// LOADERS threads copy rows into a tile, 8 threads to a row.
template <int LOADERS>
struct RowLoader {
  static constexpr int AT_ONCE = LOADERS / 8;
  const char *source;  // of this thread's first chunk of the sequence
  i64 stride;
  int columns;  // from that chunk on

  INLINE static u32 own_row() { return threadIdx.x % LOADERS / 8; }

  INLINE RowLoader(const GmemRows &from)
      : source(opaque(from.row(own_row()) + threadIdx.x % 8 * 16)),
        stride(from.stride),
        columns(from.d - threadIdx.x % 8 * 8) {}

  // COUNT rows from `top` on, of the tile that starts at row `first`, `offset` bytes further on. Rows that
  // are not real, and the columns past the head's, are zero-filled and not read.
  template <int COUNT, int ROWS, int COLUMNS, class IsReal>
  INLINE void load(SmemTile<ROWS, COLUMNS> &to, u32 top, u32 first, IsReal is_real, i64 offset = 0) const {
    const char *const start = source + offset + (first + top) * stride;
    UNROLL
    for (int down = 0; down < COUNT; down += AT_ONCE) {
      if (COUNT % AT_ONCE && own_row() + down >= COUNT) break;
      const u32 row = top + own_row() + down;
      const bool wanted = is_real(int(first + row));
      UNROLL
      for (int slab = 0; 64 * slab < used(COLUMNS); ++slab) {
        cp_async(&to.slabs[slab][row][threadIdx.x % 8 ^ row % 8], start + down * stride + 128 * slab,
                 wanted & 64 * slab < columns);
      }
    }
  }

  template <int COLUMNS>
  INLINE void load_block(SmemTile<BLOCK, COLUMNS> &to, int first, int past, i64 offset = 0) const {
    load<BLOCK>(to, 0, first, [&](int row) { return row < past; }, offset);
  }
};

// The A operand that stays for a whole work tile: 16 rows for each warp. There are three places for it.
// The constructors start to load it, and `arrange` comes before its first use.
template <int DEPTH>
struct InSmem {
  using Storage = SmemTile<64, DEPTH>;
  const Storage &tile;

  // Where warpgroups share a tile, only one `loads` it.
  template <class IsReal>
  INLINE InSmem(Storage &to, bool loads, const GmemRows &from, int first, IsReal is_real) : tile(to) {
    if (loads) RowLoader<32>(from).load<16>(to, warp_row(), first, is_real);
  }

  INLINE void arrange() {}

  INLINE void read(u32 (&a)[4], int step) const {
    ldmatrix(a, matrix_row(tile, warp_row() + lane() % 16, lane() / 16, 0, 2 * step));
  }
};

// It is read again for each block.
struct InGmem {
  struct Storage {};
  const char *rows[2];
  int columns[2];  // 0 in a row that is not real

  InGmem() = default;
  template <class IsReal>
  INLINE InGmem(Storage &, bool, const GmemRows &from, int first, IsReal is_real) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first + thread_row() + 8 * half;
      rows[half] = from.row(row);
      columns[half] = is_real(row) ? from.d : 0;
    }
  }

  INLINE void arrange() {}

  INLINE uint4 chunk(int half, int number) const {
    return 8 * number < columns[half] ? __ldg(reinterpret_cast<const uint4 *>(rows[half]) + number) : uint4{};
  }
};

// With PARTS > 1, it has only every PARTS-th 16 columns, from number `share` on.
template <int DEPTH, int PARTS = 1>
struct InRegisters {
  using Storage = InGmem::Storage;
  static constexpr int STEPS = used(DEPTH) / 16 / PARTS;
  u32 pairs[(STEPS + 1) / 2][2][4];  // for two k-steps, of each of the thread's rows

  template <class... Given>
  INLINE InRegisters(Storage &none, const Given &...given) : InRegisters(InGmem(none, given...), 0) {}

  // Each lane of a quad loads a whole chunk, and `arrange` then deals its pairs out.
  template <class From>
  INLINE InRegisters(const From &from, int share) {
    UNROLL
    for (int n = 0; n < STEPS; n += 2) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint4 x = from.chunk(half, 2 * (PARTS * (n + lane() % 4 / 2) + share) + lane() % 2);
        memcpy(pairs[n / 2][half], &x, sizeof(x));
      }
    }
  }

  INLINE void arrange() {
    UNROLL
    for (int n = 0; n < STEPS; n += 2) {
      transpose_in_quad(pairs[n / 2][0]);
      transpose_in_quad(pairs[n / 2][1]);
    }
  }

  INLINE void read(u32 (&a)[4], int step) const {
    UNROLL
    for (int i = 0; i < 4; ++i) a[i] = pairs[step / 2][i % 2][step % 2 * 2 + i / 2];
  }
};

// The first TILE_STAGES of a kernel's A operands are in smem, and the others in registers if they fit.
template <int NUMBER, int DEPTH>
using Resident =
    Either<(NUMBER < TILE_STAGES), InSmem<DEPTH>, Either<(DEPTH <= 256), InRegisters<DEPTH>, InGmem>>;

// dots += A B^T, over the columns that A has.
template <int PARTS = 1, class A, int DEPTH>
INLINE void add_gemm_nt(float (&dots)[BLOCK / 2], const A &left, const SmemTile<BLOCK, DEPTH> &right,
                        int share = 0) {
  static_assert(PARTS <= 4);
  UNROLL
  for (int step = 0; step < used(DEPTH) / 16 / PARTS; ++step) {
    u32 a[4], b[4];
    left.read(a, step);
    UNROLL
    for (int n = 0; n < BLOCK; n += 16) {
      ldmatrix(b, matrix_row(right, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 + 2 * share, n,
                             2 * PARTS * step));
      mma(dots + n / 2, a, b[0], b[1]);
      mma(dots + n / 2 + 4, a, b[2], b[3]);
    }
  }
}

template <int PARTS = 1, class A, int DEPTH>
INLINE void gemm_nt(float (&dots)[BLOCK / 2], const A &left, const SmemTile<BLOCK, DEPTH> &right,
                    int share = 0) {
  for (float &x : dots) x = 0;
  add_gemm_nt<PARTS>(dots, left, right, share);
}

// The order along head_dim is free, so a thread takes whole 16-byte chunks of both operands.
template <int DEPTH>
INLINE void gemm_nt(float (&dots)[BLOCK / 2], const InGmem &left, const SmemTile<BLOCK, DEPTH> &right) {
  for (float &x : dots) x = 0;
  _Pragma("unroll 4")
  for (int n = 0; n < DEPTH / 32; ++n) {
    const int chunk = own_chunk(n);
    const uint4 upper = left.chunk(0, chunk), lower = left.chunk(1, chunk);
    UNROLL
    for (int row = 0; row < BLOCK; row += 8)
      mma(dots + row / 2, upper, lower, *matrix_row(right, lane() / 4, chunk % 8, row, n / 2 * 8));
  }
}

// Fragments pass through smem four registers at a time.
INLINE float4 four_of(const float *x, int n) { return {x[4 * n], x[4 * n + 1], x[4 * n + 2], x[4 * n + 3]}; }
INLINE void set_four(float *x, int n, float4 four) { memcpy(x + 4 * n, &four, sizeof(four)); }
