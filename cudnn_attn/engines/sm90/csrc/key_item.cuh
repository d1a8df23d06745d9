// An item of keys, as the backwards for dk and dv take it, and the queries that see it.
//
// Their fragments have keys for rows, so that the weights are the left operand of dv's product.

#pragma once

#include "mask.cuh"
#include "padding.cuh"
#include "column_statistics.cuh"
#include "roles.cuh"
#include "scores.cuh"
#include "tile.cuh"

// With head sizes over 256, an item has half of the columns.
constexpr int SLICES = HEAD_SIZE > 256 ? 2 : 1;

struct KeyUnit {
  int head, split, slice;

  INLINE KeyUnit(const Params &p, const Work &work) {
    const u32 whole = u32(work.unit) / SLICES;
    head = whole / p.tiling.splits, split = whole - head * p.tiling.splits, slice = u32(work.unit) % SLICES;
  }
};

// Each block of BLOCK queries that sees the item, from the last to the first, for each head of the
// group. An item takes its split's share of them.
struct QuerySteps {
  int left, row, head, first_head;

  INLINE QuerySteps(const Params &p, const Work &work) {
    const KeyUnit unit(p, work);
    const int queries = work.sequence.q_len, past_key = min(work.start + p.tiling.tokens, work.past_key);
    const int begin = max(work.start - work.high, 0);
    const int end = work.start < p.problem.sink_tokens ? queries : min(past_key - work.low, queries);
    const int past_block = ceil_div(max(end, 0), BLOCK);
    left = begin < end && max(work.start, work.first_key) < past_key ? (past_block - begin / BLOCK) * p.problem.group : 0;
    row = (past_block - 1) * BLOCK, head = first_head = unit.head * p.problem.group;
    if (p.tiling.splits > 1) {
      const u32 share = ceil_div(left, p.tiling.splits), skipped = share * unit.split;
      left = min(left - int(skipped), int(share));
      row -= skipped / p.problem.group * BLOCK, head += skipped % p.problem.group;
    }
  }

  INLINE void advance(const Params &p) {
    --left;
    if (++head == first_head + p.problem.group) head = first_head, row -= BLOCK;
  }
};

// The band, as 64 keys see it.
struct ColumnBand {
  int key, top, bottom;  // the first key, its first query, and the one past its last
  int keys, sink_tokens;

  INLINE ColumnBand(const Params &p, const Work &work, int first)
      : key(first), top(first - work.high), bottom(first - work.low + 1), keys(work.past_key),
        sink_tokens(p.problem.sink_tokens) {}

  INLINE bool hides(int row) const {
    return key >= keys || row + BLOCK <= top || (row >= bottom + 63 && key >= sink_tokens);
  }

  INLINE void apply(float (&scores)[BLOCK / 2], int row) const {
    if (row < top + 63 || key + 64 > keys) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int own = thread_row() + 8 * half;
        hide_before(scores, half, key + own < keys ? top + own - row : BLOCK);
      }
    }
    if (row + BLOCK > bottom) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int own = thread_row() + 8 * half;
        hide_from(scores, half, key + own < sink_tokens ? BLOCK : bottom + own - row);
      }
    }
  }
};

// A key that no query sees may hold NaN, so consumer `number` zeroes it in these tiles.
template <class... Tiles>
INLINE void clear_unseen_keys(const Params &p, const Work &work, int first, int number, Tiles &...tiles) {
  const int past_seen = work.sequence.q_len + work.high, sinks = p.problem.sink_tokens;
  const int past = min(first + 64, work.sequence.kv_len);
  if (past <= past_seen && max(first, sinks) >= min(past, work.low)) return;
  const int row = threadIdx.x % 128 / 2, key = first + row;
  if (key >= past_seen || (key >= sinks && key < work.low)) {
    const auto clear_in = [&](auto &tile) {
      NO_UNROLL for (int i = threadIdx.x % 2; i < 8 * tile.SLABS; i += 2) tile.chunk(row, i) = {};
    };
    (clear_in(tiles), ...);
  }
  fence_async_proxy(), sync_warpgroup(number);
}

struct Nothing {
  INLINE void init() {}
};

// The tiles that every such kernel has. KEY_TILES is how many times 64 keys an item has. A kernel's
// own barriers go into the padding before the tiles.
template <int KEY_TILES, class Own = Nothing>
struct KeyItemMemory {
  // Not last: compute-sanitizer takes an operand with a stride of 0 for as long as a usual one.
  ColumnStatistics statistics;
  RingBarriers<ITEM_STAGES> key_barriers;
  RingBarriers<STAGES> row_barriers;
  WorkQueue<> queue;
  Own own;
  Tile<64, HEAD_SIZE> k[ITEM_STAGES][KEY_TILES];
  Tile<64, HEAD_SIZE_V> v[ITEM_STAGES][KEY_TILES];
  Tile<BLOCK, HEAD_SIZE> q[STAGES];
  Tile<BLOCK, HEAD_SIZE_V> dout[STAGES];

  INLINE void init(const Params &p) {
    prefetch(p.q.map), prefetch(p.k.map), prefetch(p.v.map), prefetch(p.dout.map);
    key_barriers.init(), row_barriers.init(), statistics.init(), queue.init(), own.init();
  }

  INLINE void produce(const Params &p) {
    Ring keys(key_barriers);
    Ring rows(row_barriers);
    Ring columns(statistics.barriers);
    queue.draw_each<KEYS>(p, [&](const Work &work) {
      const Sequence &sequence = work.sequence;
      const int head = KeyUnit(p, work).head;
      Barrier &full = keys.expect(sizeof(k[0]) + sizeof(v[0]));
      UNROLL for (int i = 0; i < KEY_TILES; ++i) {
        const int first = sequence.kv_start + work.start + 64 * i, past = sequence.kv_start + sequence.kv_len;
        k[keys.stage()][i].load(p.k, sequence.kv_entry, head, first, past, full);
        v[keys.stage()][i].load(p.v, sequence.kv_entry, head, first, past, full);
      }
      keys.advance();
      NO_UNROLL for (QuerySteps step(p, work); step.left > 0; step.advance(p), rows.advance()) {
        Barrier &full = rows.expect(sizeof(q[0]) + sizeof(dout[0]));
        const int first = sequence.q_start + step.row, past = sequence.q_start + sequence.q_len;
        q[rows.stage()].load(p.q, work.entry, step.head, first, past, full);
        dout[rows.stage()].load(p.dout, work.entry, step.head, first, past, full);
        statistics.load(columns, p.tensors.statistics + padded_row(p.problem, work, step.head, step.row));
      }
    });
  }
};

// From finished dot products: the weights, rounded, and in `scores` what dscores has them as.
INLINE void weigh(float (&scores)[BLOCK / 2], u32 (&weights)[BLOCK / 4], const Scores<KEYS> &rule,
                  const ColumnBand &band, int row, const StatisticsReader &statistics) {
  rule.cap(scores), band.apply(scores, row);
  UNROLL for (int i = 0; i < BLOCK / 2; i += 2) {
    float pair[2];
    UNROLL for (int j = 0; j < 2; ++j) {
      pair[j] = rule.weight(rule.of(statistics.less_lse(scores[i + j], i + j), i + j, row, band.key));
      scores[i + j] = pair[j] * rule.cap_slope(scores[i + j]);
    }
    weights[i / 2] = pack(pair[0], pair[1]);
  }
}

// Stores dk or dv for 64 keys, or this split's part of it.
template <int N>
INLINE void store_key_gradient(const Params &p, const Work &work, int first, void *tensor, const Strides &strides, int d,
                               const float (&gradient)[N], float factor) {
  const KeyUnit unit(p, work);
  const int first_column = unit.slice * 2 * N;
  const i64 offset = strides.of(work.entry, work.sequence.kv_start + first, unit.head) + first_column;
  const Destination to = {offset, strides.token, work.sequence.kv_len - first, d - first_column};
  if (p.tiling.splits == 1) return to.store(static_cast<Element *>(tensor), gradient, {factor, factor});
  const i64 entries = p.problem.packed ? 1 : p.problem.sequences, heads = p.problem.heads / p.problem.group;
  to.store(static_cast<float *>(tensor) + unit.split * entries * p.problem.keys * heads * d, gradient, {factor, factor});
}

INLINE void fill_padding(const Params &p) {
  if (p.tiling.splits > 1) return;  // partial sums start as zeros
  const int heads = p.tiling.units / SLICES;
  for_padding_rows(p, p.problem.keys, [&](int entry, int row) {
    clear_row(p.tensors.dk, p.problem.dk, entry, row, heads, p.problem.d);
    clear_row(p.tensors.dv, p.problem.dv, entry, row, heads, p.problem.d_v);
  });
}
