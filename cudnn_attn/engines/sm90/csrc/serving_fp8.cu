// A serving step of few rows over a cache in FP8, such as a decode step.
//
// Widening each tile in shared memory, as serving.cu does, takes longer than loading it. Here a tile
// has 16 rows, and each warp widens a quarter of each block's keys in its own registers. The products
// are in fp16, which one instruction widens two FP8 numbers to.

#include "cache_loader.cuh"
#include "ptx/mma.cuh"
#include "softmax.cuh"

constexpr int WARPS = 4, WARP_KEYS = BLOCK / WARPS, STEPS = HEAD_SIZE / 16;
static_assert(WARPGROUPS == 1 && WARP_KEYS == 32 && HEAD_SIZE == 128 && HEAD_SIZE_V == 128);

using CacheTile = Tile<BLOCK, HEAD_SIZE / 2>;

struct Shared {
  Tile<32, HEAD_SIZE> q[ITEM_STAGES][1];
  CacheTile k[STAGES], v[STAGES];
  float4 sums[2 * STEPS][32];  // of the warps so far
  float lses[WARPS][16];
  RingBarriers<ITEM_STAGES> q_barriers;
  RingBarriers<STAGES> k_barriers, v_barriers;
  WorkQueue<SplitWork> queue;
};

INLINE int warp() { return threadIdx.x / 32 % WARPS; }

// Of each 16 columns, a thread has four in a row, as it has of the keys. A power of 2 brings each row
// into the range of fp16.
struct Queries {
  u32 pairs[4 * STEPS];
  float scales[2];

  INLINE Queries(Tile<32, HEAD_SIZE> &tile) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float values[4 * STEPS], largest = 0;
      UNROLL for (int step = 0; step < STEPS; ++step) {
        const uint4 &chunk = tile.chunk(lane() / 4 + 8 * half, 2 * step + lane() % 4 / 2);
        const Elements<4> four = reinterpret_cast<const Elements<4> *>(&chunk)[lane() % 2];
        UNROLL for (int i = 0; i < 4; ++i) largest = fmaxf(largest, fabsf(values[4 * step + i] = four.get(i, IS_BF16)));
      }
      const int exponent = min(max(__float_as_int(quad_max(largest)) >> 23, 15), 254) - 14;
      const float up = __int_as_float(254 - exponent << 23);
      scales[half] = __int_as_float(exponent << 23);
      UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
        pairs[2 * i + half] = pack<Format::f16>(values[2 * i] * up, values[2 * i + 1] * up);
      }
    }
  }

  INLINE void find_dots(float (&dots)[WARP_KEYS / 2], CacheTile &k) const {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      u32 keys[4];  // of 8 each
      load_matrices(keys, &k.chunk(WARP_KEYS * warp() + lane(), step));
      UNROLL for (int i = 0; i < 4; ++i) mma(dots + 4 * i, pairs + 4 * step, fp8_to_f16(keys[i]), fp8_to_f16(keys[i] >> 16));
    }
    UNROLL for (int i = 0; i < WARP_KEYS / 2; ++i) dots[i] *= scales[half_of(i)];
  }
};

// Of each 16 columns, the even ones go to four sums and the odd ones to the next four.
INLINE void add_values(float (&out)[8 * STEPS], const u32 (&weights)[WARP_KEYS / 4], CacheTile &v) {
  UNROLL for (int step = 0; step < STEPS; ++step) {
    u32 values[4];  // two columns of two keys
    load_matrices<true>(values, &v.chunk(WARP_KEYS * warp() + lane(), step));
    for (u32 &four : values) four = __byte_perm(four, 0, 0x3120);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int odd = i % 2, keys = i / 2;
      mma(out + 8 * step + 4 * odd, weights + 4 * keys, fp8_to_f16(values[2 * keys] >> 16 * odd),
          fp8_to_f16(values[2 * keys + 1] >> 16 * odd));
    }
  }
}

// Gives the LSE over all the warps' keys, and makes `factor` this warp's share of the output.
INLINE void merge_lses(Shared &shared, float (&lses)[2], float (&factors)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) shared.lses[warp()][lane() / 4 + 8 * half] = lses[half];
  sync_warpgroup(0);
  UNROLL for (int half = 0; half < 2; ++half) {
    const float one = shared.lses[lane() % WARPS][lane() / 4 + 8 * half], top = fmaxf(quad_max(one), -1e37f);
    const float sum = quad_sum(__expf(one - top));
    factors[half] *= sum == 0 ? 0 : __fdividef(__expf(lses[half] - top), sum);
    lses[half] = top + __logf(sum);
  }
}

// Adds up the warps' outputs in a fixed order. Warp 0 ends with the sums, in the order of the columns.
INLINE void merge_outputs(Shared &shared, float4 (&fours)[2 * STEPS], const float (&out)[8 * STEPS], const float (&factors)[2]) {
  UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
    const float *const x = out + i / 2 * 8 + i % 2 * 2, factor = factors[i % 2];
    fours[i] = {x[0] * factor, x[4] * factor, x[1] * factor, x[5] * factor};
  }
  NO_UNROLL for (int turn = WARPS - 1; turn >= 0; --turn) {
    if (warp() == turn) {
      UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
        const float4 before = turn < WARPS - 1 ? shared.sums[i][lane()] : float4{};
        fours[i] = {fours[i].x + before.x, fours[i].y + before.y, fours[i].z + before.z, fours[i].w + before.w};
      }
      UNROLL for (int i = 0; i < 2 * STEPS && turn; ++i) shared.sums[i][lane()] = fours[i];
    }
    if (turn) sync_warpgroup(0);
  }
}

INLINE void store_four(float *to, float4 x) { *reinterpret_cast<float4 *>(to) = x; }
INLINE void store_four(Element *to, float4 x) { *reinterpret_cast<uint2 *>(to) = {pack(x.x, x.y), pack(x.z, x.w)}; }

INLINE void consume(const ServingParams &p, Shared &shared) {
  Ring q(shared.q_barriers);
  Ring k(shared.k_barriers), v(shared.v_barriers);
  shared.queue.consume_each([&](const SplitWork &work) {
    const KeyBlocks blocks = work.key_blocks(p.common);
    const PackedTile rows(p.common.problem, work, work.start, 16, lane() / 4);
    const TreeBand band(p, work, rows);
    const PackedScores rule(p, work, rows);
    const float v_scale = p.v_scale.of(work.unit);
    q.wait_full();
    const Queries queries(shared.q[q.stage()][0]);
    q.release();
    Softmax<Format::f16> softmax;
    float out[8 * STEPS] = {};
    NO_UNROLL for (int n = blocks.count - 1; n >= 0; --n) {
      const KeyBlock own = {{blocks[n].first + WARP_KEYS * warp(), blocks[n].past}};
      float scores[WARP_KEYS / 2] = {};
      u32 weights[WARP_KEYS / 4];
      k.wait_full(), queries.find_dots(scores, shared.k[k.stage()]), k.release();
      rule.cap(scores);
      UNROLL for (int i = 0; i < WARP_KEYS / 2; ++i) scores[i] = rule.of(scores[i], i, 0, own.first);
      band.apply(scores, own), softmax.step(weights, scores, 1, out);
      v.wait_full(), add_values(out, weights, shared.v[v.stage()]), v.release();
    }
    float lses[2], factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      lses[half] = softmax.finish(half, warp() ? -INFINITE : sink_of(p, work, rows.own[half]), factors[half]);
      factors[half] *= v_scale;
    }
    float4 fours[2 * STEPS];
    merge_lses(shared, lses, factors), merge_outputs(shared, fours, out, factors);
    UNROLL for (int half = 0; half < 2 && warp() == 0; ++half) {
      store_results(p, work, rows.own[half], lane() / 4 + 8 * half, lses[half], [&](auto *row, bool is_real) {
        UNROLL for (int step = 0; step < STEPS; ++step) {
          if (is_real && 16 * step < p.common.problem.d_v) store_four(row + 16 * step + lane() % 4 * 4, fours[2 * step + half]);
        }
      });
    }
  });
}

PERSISTENT_KERNEL serving_fp8(const __grid_constant__ ServingParams p) {
  serve<Shared>(p, [&](Shared &shared, int) { consume(p, shared); });
}
