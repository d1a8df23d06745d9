// An item of queries, as the forward and the backward for dq take it, and the keys that it sees.

#pragma once

#include "mask.cuh"
#include "tile.cuh"
#include "walk.cuh"

// With head sizes over 256, the two consumers take the same rows and half of the columns each.
constexpr int SLICES = HEAD_SIZE > 256 ? 2 : 1, QUERY_TILES = WARPGROUPS / SLICES;

// One consumer's 64 rows. Within a group, consumers take the same rows of different heads.
struct QueryTile {
  int row, head;

  INLINE int last() const { return row + 63; }
  INLINE int of_thread(int half) const { return row + thread_row() + 8 * half; }

  INLINE QueryTile(const Params &p, const Work &work, int number) {
    const bool by_head = p.tiling.heads > 1;
    row = work.start + (by_head ? 0 : 64 * number);
    head = by_head ? work.unit * QUERY_TILES + number : work.unit;
  }

  template <int COLUMNS>
  INLINE void load(Tile<64, COLUMNS> &to, const Operand &from, const Work &work, Barrier &done) const {
    const Sequence &sequence = work.sequence;
    to.load(from, work.entry, head, sequence.q_start + row, sequence.q_start + sequence.q_len, done);
  }

  INLINE Destination in(const Strides &strides, const Work &work, int first_column, int d) const {
    const i64 offset = strides.of(work.entry, work.sequence.q_start + row, head) + first_column;
    return {offset, strides.token, work.sequence.q_len - row, d - first_column};
  }
};

struct KeyBlock : Step {
  template <int COLUMNS>
  INLINE void load(Tile<BLOCK, COLUMNS> &to, const Operand &from, const Work &work, int head, Barrier &done) const {
    const Sequence &sequence = work.sequence;
    to.load(from, sequence.kv_entry, head, sequence.kv_start + first, sequence.kv_start + past, done);
  }
};

// The blocks of the sink tokens, and then those of the band. They hold no key that is hidden from
// every row of the item. There is always one, though it may be empty.
struct KeyBlocks {
  int begin, end, sinks_end, sink_blocks, count;

  KeyBlocks() = default;
  INLINE KeyBlocks(const Params &p, const Work &work) : KeyBlocks(p, work, work.start, work.start + p.tiling.tokens) {}

  INLINE KeyBlocks(const Params &p, const Work &work, int first_query, int past_query) {
    end = max(min(min(past_query, work.sequence.q_len) + work.high, work.past_key), 0);
    begin = min(max(first_query + work.low, work.first_key), end);
    sinks_end = p.problem.sink_tokens;
    if (begin <= sinks_end) begin = sinks_end = 0;
    sink_blocks = ceil_div(sinks_end, BLOCK);
    count = max(sink_blocks + ceil_div(end - begin, BLOCK), 1);
  }

  // Keeps one of so many even shares of the band. The first has the sink tokens.
  INLINE void keep_share(int share, int shares) {
    const int keys = ceil_div(ceil_div(end - begin, BLOCK), shares) * BLOCK;
    begin = min(begin + share * keys, end), end = min(begin + keys, end);
    sink_blocks = share ? 0 : sink_blocks;
    count = max(sink_blocks + ceil_div(end - begin, BLOCK), 1);
  }

  INLINE KeyBlock operator[](int i) const {
    return i < sink_blocks ? KeyBlock{{i * BLOCK, sinks_end}} : KeyBlock{{begin + (i - sink_blocks) * BLOCK, end}};
  }

  INLINE KeyBlock at(int i, int) const { return (*this)[i]; }
};

// An item has several heads only if they share their maps.
INLINE Walk<QUERIES> walk_over_keys(const Params &p, const Work &work) {
  const KeyBlocks band(p, work);
  return {p, work, QueryTile(p, work, 0).head, band.sinks_end, band.begin, band.end};
}

// For the producer: calls `load` on each block of keys, from the last to the first.
template <class Load>
INLINE void for_each_key_block(const Params &p, const Work &work, Load load) {
  if constexpr (WALKS) {
    walk_over_keys(p, work).for_each([&](const Step &step) { load(KeyBlock{step}); });
    if (!work.steps) load(KeyBlock{});
  } else {
    const KeyBlocks blocks(p, work);
    NO_UNROLL for (int i = blocks.count - 1; i >= 0; --i) load(blocks[i]);
  }
}

// The same blocks as a consumer learns of them: each once its stage is full.
struct WalkedBlocks {
  const Steps &steps;
  int count;

  INLINE KeyBlock at(int, int stage) const { return {steps.of_stages[stage]}; }
};

INLINE auto key_blocks_of(const Params &p, const Work &work, const Steps &steps) {
  if constexpr (WALKS) return WalkedBlocks{steps, max(work.steps, 1)};
  else return KeyBlocks(p, work);
}

// The band, as one consumer's rows see it. Those are the queries from `row` to `last()`.
template <class Rows>
struct RowBand {
  const Rows &rows;
  int left, right;  // the first row's first key, and the one past its last
  int sink_tokens;

  INLINE RowBand(const Params &p, const Work &work, const Rows &own)
      : rows(own), left(own.row + work.low), right(own.row + work.high + 1), sink_tokens(p.problem.sink_tokens) {}

  INLINE int span() const { return rows.last() - rows.row; }

  INLINE bool hides(KeyBlock block) const {
    return block.first >= right + span() || (block.first + BLOCK <= left && block.first >= sink_tokens);
  }

  // The blocks from x up to y, of which every row sees every key. Block 0 is never among them.
  INLINE int2 inner_blocks(const KeyBlocks &blocks) const {
    const int first = ceil_div(max(left + span() - blocks.begin, 0), BLOCK);
    const int past = u32(max(min(right, blocks.end) - blocks.begin, 0)) / BLOCK;
    return {max(blocks.sink_blocks + first, 1), blocks.sink_blocks + past};
  }

  INLINE int2 inner_blocks(const WalkedBlocks &) const { return {}; }

  template <int N>
  INLINE void hide_right(float (&scores)[N], KeyBlock block) const {
    if (block.first + 2 * N > min(block.past, right)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        hide_from(scores, half, min(block.past, right + (rows.of_thread(half) - rows.row)) - block.first);
      }
    }
  }

  template <int N>
  INLINE void apply(float (&scores)[N], KeyBlock block) const {
    hide_right(scores, block);
    if (block.first < left + span()) {
      UNROLL for (int half = 0; half < 2; ++half) {
        hide_between(scores, half, sink_tokens - block.first, left + (rows.of_thread(half) - rows.row) - block.first);
      }
    }
  }
};
