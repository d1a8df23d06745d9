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

// The queries from x up to y, to which the band shows some key of the item.
INLINE int2 queries_of(const Params &p, const Work &work) {
  const int queries = work.sequence.q_len, past_key = min(work.start + p.tiling.tokens, work.past_key);
  const int end = work.start < p.problem.sink_tokens ? queries : min(past_key - work.low, queries);
  return {max(work.start - work.high, 0), max(work.start, work.first_key) < past_key ? max(end, 0) : 0};
}

// Each block of BLOCK queries that sees the item, from the last to the first, for each head of the
// group. An item takes its split's share of them. With WALKS, `read` gets each from the producer.
struct QuerySteps : Step {
  int left, first_head;

  INLINE QuerySteps(const Params &p, const Work &work) {
    if (WALKS) {
      left = work.steps;
      return;
    }
    const KeyUnit unit(p, work);
    const auto [begin, end] = queries_of(p, work);
    const int past_block = ceil_div(end, BLOCK);
    left = begin < end ? (past_block - begin / BLOCK) * p.problem.group : 0;
    first = (past_block - 1) * BLOCK, head = first_head = unit.head * p.problem.group;
    if (p.tiling.splits > 1) {
      const u32 share = ceil_div(left, p.tiling.splits), skipped = share * unit.split;
      left = min(left - int(skipped), int(share));
      first -= skipped / p.problem.group * BLOCK, head += skipped % p.problem.group;
    }
  }

  INLINE void read(const Steps &steps, int stage) {
    if (WALKS) static_cast<Step &>(*this) = steps.of_stages[stage];
  }

  INLINE void advance(const Params &p) {
    --left;
    if (!WALKS && ++head == first_head + p.problem.group) head = first_head, first -= BLOCK;
  }
};

// Calls `visit(walk, first head, heads)` for each run of the group's heads that take each step together.
// Neighbouring items share their queries in the L2 cache only if they reach them at about the same time.
// Where each starts further on than the last, that needs one head after another.
template <class Visit>
INLINE void for_each_walk(const Params &p, const Work &work, Visit visit) {
  const KeyUnit unit(p, work);
  auto [begin, end] = queries_of(p, work);
  if (p.tiling.splits > 1 && begin < end) {
    const int share = 128 * ceil_div(ceil_div(end, 128) - begin / 128, p.tiling.splits);
    begin = begin / 128 * 128 + share * unit.split, end = min(begin + share, end);
  }
  const int group = p.problem.group, first_head = unit.head * group;
  Walk<KEYS> walk(p, work, first_head, 0, begin, end);
  const int heads = group > 1 && p.extras.group_shares_tiles && !walk.is_staggered() ? group : 1;
  NO_UNROLL for (int head = first_head; head < first_head + group; head += heads) {
    if (!p.extras.group_shares_tiles && head > first_head) walk = Walk<KEYS>(p, work, head, 0, begin, end);
    visit(walk, head, heads);
  }
}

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
  Steps steps;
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
    const auto count_steps = [&](const Work &work) {
      int count = 0;
      for_each_walk(p, work, [&](const auto &walk, int, int heads) { count += heads * walk.count(); });
      return count;
    };
    queue.draw_each<KEYS>(p, count_steps, [&](const Work &work) {
      const Sequence &sequence = work.sequence;
      const int head = KeyUnit(p, work).head;
      Barrier &full = keys.expect(sizeof(k[0]) + sizeof(v[0]));
      UNROLL for (int i = 0; i < KEY_TILES; ++i) {
        const int first = sequence.kv_start + work.start + 64 * i, past = sequence.kv_start + sequence.kv_len;
        k[keys.stage()][i].load(p.k, sequence.kv_entry, head, first, past, full);
        v[keys.stage()][i].load(p.v, sequence.kv_entry, head, first, past, full);
      }
      keys.advance();
      const auto load = [&](const Step &step) {
        steps.put(rows, step);
        Barrier &full = rows.expect(sizeof(q[0]) + sizeof(dout[0]));
        const int first = sequence.q_start + step.first, past = sequence.q_start + sequence.q_len;
        q[rows.stage()].load(p.q, work.entry, step.head, first, past, full);
        dout[rows.stage()].load(p.dout, work.entry, step.head, first, past, full), rows.advance();
        statistics.load(columns, p.tensors.statistics + padded_row(p.problem, work, step.head, step.first));
      };
      if constexpr (WALKS) {
        for_each_walk(p, work, [&](const auto &walk, int first_head, int heads) {
          walk.for_each([&](Step step) {
            NO_UNROLL for (step.head = first_head; step.head < first_head + heads; ++step.head) load(step);
          });
        });
      } else {
        NO_UNROLL for (QuerySteps step(p, work); step.left > 0; step.advance(p)) load(step);
      }
    });
  }
};

// From finished dot products: the weights, rounded, and in `scores` what dscores has them as.
INLINE void weigh(float (&scores)[BLOCK / 2], u32 (&weights)[BLOCK / 4], const Scores<KEYS> &rule, const Tables<KEYS> &tables,
                  const ColumnBand &band, int row, const StatisticsReader &statistics) {
  float powers[BLOCK / 2];
  rule.cap(scores);
  if (!HIDES_LATE) band.apply(scores, row), tables.hide(scores);
  UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
    powers[i] = rule.of(HAS_SOFTCAP && !HAS_SCORE_MOD ? scores[i] - statistics.lse(i) : scores[i], i, row, band.key);
  }
  if (HIDES_LATE) tables.add_to(powers, UNIT), band.apply(powers, row), tables.hide(powers);
  UNROLL for (int i = 0; i < BLOCK / 2; i += 2) {
    float2 pair[2];
    UNROLL for (int j = 0; j < 2; ++j) {
      pair[j].x = pair[j].y = rule.weight(powers[i + j]);
      if constexpr (HAS_SCORE_MOD) {
        const float lse = statistics.lse(i + j);
        pair[j] = rule.weigh_modified(powers[i + j], lse * rule.p.problem.factor, lse >= 1e38f, i + j, row, band.key);
      }
      scores[i + j] = pair[j].y * rule.cap_slope(scores[i + j]);
    }
    weights[i / 2] = pack(pair[0].x, pair[1].x);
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
