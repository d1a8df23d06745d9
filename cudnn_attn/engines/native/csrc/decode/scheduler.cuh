// Decode's stream-K scheduler.
//
// A tile is 16 rows of one sequence, and in one step each team takes one of its KV blocks. The steps of all
// tiles are concatenated and cut into equal ranges, and a CTA takes one range of one KV head. TILE_OVERHEAD
// empty steps between two tiles account for the epilogue and the prologue.

#pragma once

#include "team.cuh"

struct DecodeTile : PackGqaWork {
  KvBlockRange blocks;
  int first_step, past_step;
  MaskLine line;  // null unless all the rows share it

  // A sequence's first tile. Its other tiles have the same KV blocks.
  INLINE DecodeTile(const ServingParams &p, const Sequence &x, int key_head, int first) {
    sequence = x;
    start = 0;
    unit = key_head;
    locate(p.common);
    unmasked = narrow_to_mask(p.common, *this, 0, x.q_len);
    const bool shares_line = HAS_MASK && p.common.extras.group_shares_tiles && x.q_len <= 64;
    line = shares_line ? MaskLine(p.common, *this, key_head * p.common.problem.group, 0) : MaskLine{};
    blocks = kv_blocks_of(p, *this, 0, x.q_len);
    first_step = first;
    past_step = first + ceil_div(blocks.count, TEAMS);
  }

  INLINE int rows(const Problem &problem) const { return min(sequence.q_len * problem.group - start, ROWS); }

  // It is empty in an empty tile of the mask.
  INLINE KvBlock block(int step) const {
    KvBlock found = blocks[(step - first_step) * TEAMS + team()];
    if (HAS_MASK && line.words && found.first < found.past && !line.tile_of(found.first).x) found.past = 0;
    return found;
  }
};

// The whole batch's lengths, which each CTA computes for itself in smem.
struct DecodeList {
  int begin[MOST_SEQUENCES], end[MOST_SEQUENCES];  // of the queries
  int kv_entry[MOST_SEQUENCES], kv_start[MOST_SEQUENCES], kv_len[MOST_SEQUENCES], first_step[MOST_SEQUENCES];
  Schedule::Header header;

  // Returns the count of steps.
  INLINE int fill(const ServingParams &p) {
    i64 sums = 0;  // the running count of queries, and in the upper 32 bits of steps
    Sequences<>{p.seqs}.for_each([&](const Sequence &x) {
      const int tiles = ceil_div(x.q_len * p.common.problem.group, ROWS), i = x.number;
      const int steps = tiles * (DecodeTile(p, x, 0, 0).past_step + TILE_OVERHEAD);
      first_step[i] = (running_sum(i64(steps) << 32 | x.q_len, sums) >> 32) - steps;
      begin[i] = x.q_start;
      end[i] = x.q_start + x.q_len;
      kv_entry[i] = x.kv_entry;
      kv_start[i] = x.kv_start;
      kv_len[i] = x.kv_len;
    });
    if (threadIdx.x == 0) header.has_padding = has_padding(p.seqs, p.seqs.q, u32(sums));
    __syncthreads();
    return max(int(sums >> 32) - TILE_OVERHEAD, 0);
  }

  // The tile that contains this step, or the next tile if the step is empty. The search starts at sequence
  // `i`.
  INLINE DecodeTile tile_at(const ServingParams &p, int step, int key_head, int i) const {
    step += TILE_OVERHEAD;
    NO_UNROLL
    for (int passed = 32; passed == 32; i += passed) {
      const int later = i + 1 + lane();
      passed = __popc(__ballot_sync(~0u, later < p.common.problem.sequences && first_step[later] <= step));
    }
    DecodeTile tile(p, {i, kv_entry[i], begin[i], end[i] - begin[i], kv_start[i], kv_len[i]}, key_head,
                    first_step[i]);
    NO_UNROLL
    for (const int steps = tile.past_step - tile.first_step + TILE_OVERHEAD;
         tile.first_step + steps <= step;) {
      tile.start += ROWS;
      tile.first_step += steps;
      tile.past_step += steps;
    }
    return tile;
  }
};
static_assert(MOST_SEQUENCES % THREADS == 0);

struct Range {
  int number, key_head;
  int steps;  // in each range but the last
  int first, past;

  // One CTA combines all of a tile's partials, so beyond some number of ranges more of them are slower.
  INLINE Range(const ServingParams &p, int all_steps) : number(blockIdx.x / p.common.tiling.units) {
    key_head = blockIdx.x - number * p.common.tiling.units;
    const float squared = float(all_steps) * int(p.partial_rows) * (1.f / 128);
    steps = max(ceil_div(all_steps, p.rule.slots), __float2int_rn(squared * rsqrtf(squared)));
    first = min(number * steps, all_steps);
    past = min(first + steps, all_steps);
  }
};
