// Starts products of whole tiles. `wait_for` ends them.

#pragma once

#include "ptx/wgmma.cuh"
#include "ring.cuh"
#include "tile.cuh"

// result = a * transpose(b): the dot product of each row of `a` with each row of `b`. `add_more` may
// add further products to it.
template <int ROWS, int DEPTH, class... AddMore>
INLINE void start_dots(float (&result)[ROWS / 2], const Tile<64, DEPTH> &a, const Tile<ROWS, DEPTH> &b,
                       AddMore... add_more) {
  const Descriptor left(&a, 16), right(&b, 16);
  begin_products();
  UNROLL for (int k = 0; k < used(DEPTH) / 16; ++k) {
    const u32 slab = k / 4, within = k % 4 * 32;
    wgmma<0>(result, left.after(slab * a.SLAB_BYTES + within), right.after(slab * b.SLAB_BYTES + within), k > 0);
  }
  (add_more(), ...), commit_products();
}

// A tile in registers, as a left operand. Pair `i` is in the thread's row `i % 2`.
template <int DEPTH>
struct Held {
  u32 pairs[DEPTH / 4];

  INLINE Held(Tile<64, DEPTH> &tile) {
    const int row = warp_row() + lane() % 16;
    UNROLL for (int k = 0; k < DEPTH / 16; ++k) load_matrices(pairs + 4 * k, &tile.chunk(row, 2 * k + lane() / 16));
  }
};

template <int ROWS, int DEPTH>
INLINE void start_dots(float (&result)[ROWS / 2], Held<DEPTH> &a, const Tile<ROWS, DEPTH> &b) {
  const Descriptor right(&b, 16);
  pin(a.pairs), begin_products();
  UNROLL for (int k = 0; k < used(DEPTH) / 16; ++k) {
    wgmma<0>(result, a.pairs + 4 * k, right.after(k / 4 * b.SLAB_BYTES + k % 4 * 32), k > 0);
  }
  commit_products();
}

// sum += weights * b, for as many columns of `b` as `sum` has, from `first_column` on.
template <int N, int ROWS, int COLUMNS>
INLINE void start_weighted_sum(float (&sum)[N], u32 (&weights)[ROWS / 4], const Tile<ROWS, COLUMNS> &b,
                               int first_column = 0) {
  const Descriptor right(b.slabs[first_column / 64], b.SLAB_BYTES);
  auto &part = reinterpret_cast<float(&)[used(2 * N) / 2]>(sum);
  pin(weights), pin(sum), begin_products();
  UNROLL for (int k = 0; k < ROWS / 16; ++k) wgmma<1>(part, weights + 4 * k, right.after(k * 2048), 1);
  commit_products();
}

// result = transpose(a) * b, for one slab of each. The rows of `b` are in two tiles.
template <int COLUMNS_A, int COLUMNS_B>
INLINE void start_column_dots(float (&result)[32], const Tile<128, COLUMNS_A> &a, int slab_a,
                              const Tile<64, COLUMNS_B> (&b)[2], int slab_b) {
  const Descriptor left(a.slabs[slab_a], a.SLAB_BYTES), right(b[0].slabs[slab_b], b[0].SLAB_BYTES);
  begin_products();
  UNROLL for (int k = 0; k < 8; ++k) {
    wgmma<1>(result, left.after(k * 2048), right.after(k / 4 * sizeof(b[0]) + k % 4 * 2048), k > 0);
  }
  commit_products();
}

// ptxas moves a `wait_for` above the arithmetic that should run under its product. Waiting again for a
// ring that is full starts a new basic block, which keeps these results before it.
template <int COUNT, class... Registers>
INLINE void finish_before_next_wait(const Ring<COUNT> &full, Registers &...results) {
  (pin(results), ...), full.wait_full();
}
