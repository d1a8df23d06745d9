// The varlen scheduling kernel: checks a batch's lengths and lists its tiles, those of long sequences first.
// Each CTA makes one list, of Q tiles or of KV tiles.

#include "varlen.cuh"

struct Listing {
  Schedule schedule;
  i64 by_keys, tokens;  // in a tile
  i64 is_stable;        // the order of the tiles decides their splits, and so the bits of dK and dV
};

struct Listings {
  Listing sides[2];
  SeqlenInfo seqs;
};

extern "C" __global__ void __launch_bounds__(THREADS) schedule(const __grid_constant__ Listings p) {
  __shared__ LengthBuckets classes;
  const bool by_keys = p.sides[blockIdx.x].by_keys;
  const Schedule &schedule = p.sides[blockIdx.x].schedule;
  const int count = p.seqs.count, tokens = p.sides[blockIdx.x].tokens;
  classes.clear();
  __syncthreads();

  Sequences<> sequences{p.seqs};
  i64 own_tokens = 0, real_tokens = 0;
  NO_UNROLL
  for (int pass = 0; pass < 2; ++pass) {  // a counting sort: count, then place
    sequences.for_each([&](Sequence sequence) {
      const int start = by_keys ? sequence.kv_start : sequence.q_start,
                length = by_keys ? sequence.kv_len : sequence.q_len;
      const int tiles = by_keys ? tiles_of<KEYS>(sequence, tokens) : tiles_of<QUERIES>(sequence, tokens);
      const int other = by_keys ? sequence.q_len : sequence.kv_len;
      const bool is_stable = pass == 1 && p.sides[blockIdx.x].is_stable;
      sequence.first_tile = is_stable ? classes.add_in_order(other, tiles) : classes.add(other, tiles);
      if (pass == 1) return repeat_entry(schedule.of_tiles, sequence, sequence.first_tile, tiles);
      own_tokens += length;
      if (sequence.number < count) {
        schedule.begin[sequence.number] = start;
        schedule.end[sequence.number] = start + length;
      }
    });
    if (pass == 1) return;
    running_sum(own_tokens, real_tokens);
    const int tiles = classes.accumulate();
    if (threadIdx.x == 0)
      *schedule.header = {tiles, has_padding(p.seqs, by_keys ? p.seqs.kv : p.seqs.q, real_tokens)};
  }
}
