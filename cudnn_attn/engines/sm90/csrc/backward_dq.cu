// The first of a backward's two kernels: dq for a tile of queries, summed in registers.

#include "learned.cuh"
#include "padding.cuh"
#include "products.cuh"
#include "query_item.cuh"
#include "roles.cuh"
#include "scores.cuh"
#include "statistics.cuh"

constexpr int WIDTH = HEAD_SIZE / SLICES;  // of a consumer's dq

// This kernel works out the rows' statistics. It loads the output by TMA where shared memory has room.
constexpr bool HAS_ROOM = HEAD_SIZE <= 128;

template <bool PRESENT>
struct Outputs {
  Tile<64, HEAD_SIZE_V> tiles[QUERY_TILES];
};
template <>
struct Outputs<false> {};

template <bool ROOM>
struct Memory {
  struct {
    Tile<64, HEAD_SIZE> q;
    Tile<64, HEAD_SIZE_V> dout;
  } rows[ITEM_STAGES][QUERY_TILES];
  struct {
    Tile<BLOCK, HEAD_SIZE> k;
    Tile<BLOCK, HEAD_SIZE_V> v;
  } keys[STAGES];
  Outputs<ROOM> out;
  RingBarriers<ITEM_STAGES> row_barriers;
  RingBarriers<STAGES> key_barriers;
  RingBarriers<1> out_barriers;
  WorkQueue<> queue;
  Steps steps;
};

template <bool ROOM>
INLINE void produce(const Params &p, Memory<ROOM> &shared) {
  Ring rows(shared.row_barriers);
  Ring keys(shared.key_barriers);
  Ring out(shared.out_barriers);
  const auto count_steps = [&](const Work &work) { return walk_over_keys(p, work).count(); };
  shared.queue.draw_each<QUERIES>(p, count_steps, [&](const Work &work) {
    Barrier &full = rows.expect(QUERY_TILES * (shared.rows[0][0].q.LOADED_BYTES + shared.rows[0][0].dout.LOADED_BYTES));
    UNROLL for (int i = 0; i < QUERY_TILES; ++i) {
      QueryTile(p, work, i).load(shared.rows[rows.stage()][i].q, p.q, work, full);
      QueryTile(p, work, i).load(shared.rows[rows.stage()][i].dout, p.dout, work, full);
    }
    rows.advance();
    if constexpr (ROOM) {
      Barrier &full = out.expect(QUERY_TILES * shared.out.tiles[0].LOADED_BYTES);
      UNROLL for (int i = 0; i < QUERY_TILES; ++i) QueryTile(p, work, i).load(shared.out.tiles[i], p.out, work, full);
      out.advance();
    }
    const int head = u32(QueryTile(p, work, 0).head) / p.problem.group;
    for_each_key_block(p, work, [&](KeyBlock block) {
      shared.steps.put(keys, block);
      Barrier &full = keys.expect(shared.keys[0].k.LOADED_BYTES + shared.keys[0].v.LOADED_BYTES);
      block.load(shared.keys[keys.stage()].k, p.k, work, head, full);
      block.load(shared.keys[keys.stage()].v, p.v, work, head, full), keys.advance();
    });
  });
}

// q and dout go into registers where there is room, and where their products would otherwise need all
// of shared memory's bandwidth.
constexpr bool HOLDS_ROWS = HEAD_SIZE == 128;

template <int DEPTH>
INLINE decltype(auto) left_operand(Tile<64, DEPTH> &tile) {
  if constexpr (HOLDS_ROWS) return Held(tile);
  else return tile;
}

INLINE void add_dots(RowStatistics (&statistics)[2], const Held<HEAD_SIZE_V> &a, const Held<HEAD_SIZE_V> &b) {
  float sums[2] = {};
  UNROLL for (int i = 0; i < used(HEAD_SIZE_V) / 4; ++i) sums[i % 2] += dot(a.pairs[i], b.pairs[i]);
  UNROLL for (int half = 0; half < 2; ++half) statistics[half].delta += quad_sum(sums[half]);
}

// Without that room, each quad reads its two rows of the output from global memory.
struct OutputRows {
  static constexpr int COUNT = used(HEAD_SIZE_V) / 32;
  uint4 eights[2][COUNT];

  INLINE OutputRows(const Params &p, const Work &work, const QueryTile &tile) {
    const Destination from = tile.in(p.problem.out, work, 8 * (lane() % 4), p.problem.d_v);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = thread_row() + 8 * half, columns = row < from.rows ? from.columns : 0;
      const auto *const first = reinterpret_cast<const uint4 *>(p.tensors.out + from.offset + row * from.row_stride);
      UNROLL for (int i = 0; i < COUNT; ++i) eights[half][i] = 32 * i < columns ? __ldg(first + 4 * i) : uint4{};
    }
  }

  INLINE void add_dots(RowStatistics (&statistics)[2], Tile<64, HEAD_SIZE_V> &dout) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      float sum = 0;
      UNROLL for (int i = 0; i < COUNT; ++i) sum += dot(eights[half][i], dout.chunk(thread_row() + 8 * half, 4 * i + lane() % 4));
      statistics[half].delta += quad_sum(sum);
    }
  }
};

template <bool ROOM>
INLINE void consume(const Params &p, Memory<ROOM> &shared, int number) {
  const int tile = number / SLICES, first_column = number % SLICES * WIDTH;
  Ring rows(shared.row_barriers);
  Ring keys(shared.key_barriers);
  Ring out(shared.out_barriers);
  shared.queue.consume_each([&](const Work &work) {
    const QueryTile mine(p, work, tile);
    const bool has_rows = mine.row < work.sequence.q_len;
    RowStatistics statistics[2];
    UNROLL for (int half = 0; half < 2; ++half) statistics[half] = RowStatistics::start(p, work, mine.head, mine.of_thread(half));
    if constexpr (!ROOM) {
      const OutputRows outputs(p, work, mine);
      rows.wait_full(), outputs.add_dots(statistics, shared.rows[rows.stage()][tile].dout);
    } else {
      rows.wait_full();
    }
    auto &&q = left_operand(shared.rows[rows.stage()][tile].q);
    auto &&dout = left_operand(shared.rows[rows.stage()][tile].dout);
    if constexpr (ROOM) out.wait_full(), add_dots(statistics, shared.out.tiles[tile], dout), out.release();
    if (HOLDS_ROWS) rows.release();

    const auto blocks = key_blocks_of(p, work, shared.steps);
    const RowBand band(p, work, mine);
    const Scores<QUERIES> rule(p, work, mine.head);
    float dq[WIDTH / 2] = {};
    CapturedSums captured;
    NO_UNROLL for (int n = blocks.count - 1; n >= 0; --n, keys.release()) {
      auto &[k, v] = shared.keys[keys.stage()];
      keys.wait_full();
      const KeyBlock block = blocks.at(n, keys.stage());
      if (!has_rows || band.hides(block)) continue;
      const ColumnBias bias = rule.column_bias(block.first);
      float scores[BLOCK / 2], powers[BLOCK / 2], dweights[BLOCK / 2];
      u32 dscores[BLOCK / 4];
      start_dots(scores, q, k), start_dots(dweights, dout, v);
      const Tables<QUERIES> tables = rule.tables(mine.row, block);
      wait_for<1>(scores), rule.cap(scores);
      if (!HIDES_LATE) band.apply(scores, block), tables.hide(scores);
      UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
        powers[i] = rule.of(scores[i], i, mine.row, block.first, HAS_SCORE_MOD ? -0.f : -statistics[half_of(i)].lse);
      }
      bias.add_to(powers), tables.add_to(powers, UNIT);
      if (HIDES_LATE) band.apply(powers, block), tables.hide(powers);
      if constexpr (HAS_SCORE_MOD || HAS_DBIAS) {
        wait_for<0>(dweights);
        UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
          const auto [lse, delta] = statistics[half_of(i)];
          const float plain = rule.weight(powers[i]), dweight = dweights[i] - delta;
          const float2 weight = HAS_SCORE_MOD ? rule.weigh_modified(powers[i], lse, lse == INFINITE, i, mine.row, block.first)
                                              : float2{plain, plain};
          if (SITES) captured.add(rule, powers[i], i, mine.row, block.first, first_column ? 0 : weight.x * dweight);
          powers[i] = weight.y * dweight, scores[i] = powers[i] * rule.cap_slope(scores[i]);
        }
        if (HAS_DBIAS && first_column == 0) add_to_dbias(p, work, mine.head, mine.row, block.first, powers);
      } else {
        UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] = rule.weight(powers[i]) * rule.cap_slope(scores[i]);
        if (HEAD_SIZE == 128) finish_before_next_wait(keys, scores);
        wait_for<0>(dweights);
        UNROLL for (int i = 0; i < BLOCK / 2; ++i) scores[i] *= dweights[i] - statistics[half_of(i)].delta;
      }
      round_to(dscores, scores);
      start_weighted_sum(dq, dscores, k, first_column), wait_for<0>(dq, dscores);
    }
    if (!HOLDS_ROWS) rows.release();
    if (SITES) captured.finish(rule);
    if (has_rows && thread_column() == 0) {
      UNROLL for (int half = 0; half < 2; ++half) statistics[half].store(p, work, mine.head, mine.of_thread(half));
    }
    mine.in(p.problem.dq, work, first_column, p.problem.d).store(p.tensors.dq, dq, {p.problem.scale, p.problem.scale});
  });
}

INLINE void fill_padding(const Params &p) {
  for_padding_rows(p, p.problem.rows, [&](int entry, int row) {
    clear_row(p.tensors.dq, p.problem.dq, entry, row, p.problem.heads, p.problem.d);
  });
}

PERSISTENT_KERNEL backward_dq(const __grid_constant__ Params p) {
  auto &shared = shared_memory<Memory<HAS_ROOM>>();
  if (threadIdx.x == 0) {
    prefetch(p.q.map), prefetch(p.k.map), prefetch(p.v.map), prefetch(p.dout.map);
    shared.row_barriers.init(), shared.key_barriers.init(), shared.out_barriers.init(), shared.queue.init();
    fence_async_proxy();
  }
  __syncthreads();
  if (const int number = consumer(); number >= 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, number);
  } else {
    as_producer([&] { produce(p, shared); }, [&] { fill_padding(p); });
  }
}
