// Reads and clamps the lengths of a padded or packed batch, and lists its tiles, those of long
// sequences first. Each block makes one list, of queries or of keys.

#include "params.cuh"

struct Listing {
  Schedule schedule;
  i64 by_keys, tokens;  // in a tile
};

struct Listings {
  Listing sides[3];
  SeqlenInfo seqs;
};

// Lengths are sorted only into classes, four to each power of 2. The longest are in class 0.
constexpr int CLASSES = 128;

INLINE int class_of(int length) { return CLASSES - 1 - ((__float_as_uint(length + 1) >> 21) - 127 * 4); }

extern "C" __global__ void __launch_bounds__(THREADS) schedule(const __grid_constant__ Listings p) {
  __shared__ int next_tile[CLASSES];
  __shared__ u64 real_tokens;
  const bool by_keys = p.sides[blockIdx.x].by_keys;
  const Schedule &schedule = p.sides[blockIdx.x].schedule;
  const Side &side = by_keys ? p.seqs.kv : p.seqs.q;
  const int count = p.seqs.count, tokens = p.sides[blockIdx.x].tokens;
  if (threadIdx.x < CLASSES) next_tile[threadIdx.x] = 0;
  if (threadIdx.x == 0) real_tokens = 0;
  __syncthreads();

  Span q, kv;
  NO_UNROLL for (int pass = 0; pass < 2; ++pass) {  // the first counts each class's tiles
    int carry_q = 0, carry_kv = 0;
    NO_UNROLL for (int i = threadIdx.x; i - int(threadIdx.x) < count; i += THREADS) {
      if (pass == 0 || count > THREADS) q = p.seqs.q.span(i, count, carry_q), kv = p.seqs.kv.span(i, count, carry_kv);
      const Span own = by_keys ? kv : q;
      const int tiles = ceil_div(own.len, tokens);
      const int first_tile = tiles ? atomicAdd(&next_tile[class_of(by_keys ? q.len : kv.len)], tiles) : 0;
      if (pass == 0) {
        if (tiles) atomicAdd(&real_tokens, own.len);
        if (i < count) schedule.begin[i] = own.start, schedule.end[i] = own.start + own.len;
        continue;
      }
      const int entry = side.packed || i >= count ? 0 : clamp(p.seqs.kv_batch_index.at(i, i), 0, p.seqs.table.pages - 1);
      const int fields[] = {i, entry, int(q.start), int(q.len), int(kv.start), int(kv.len), first_tile};
      constexpr int FEW = 8;  // a thread writes so many entries alone, and its warp any more
      for (int n = 0; n < min(tiles, FEW); ++n) {
        schedule.of_tiles[first_tile + n] = {i, entry, fields[2], fields[3], fields[4], fields[5], first_tile};
      }
      for (u32 longer = __ballot_sync(~0u, tiles > FEW); longer; longer &= longer - 1) {
        const auto of_owner = [&](int x) { return __shfl_sync(~0u, x, __ffs(longer) - 1); };
        const Sequence sequence = {of_owner(fields[0]), of_owner(fields[1]), of_owner(fields[2]), of_owner(fields[3]),
                                   of_owner(fields[4]), of_owner(fields[5]), of_owner(fields[6])};
        const int all = of_owner(tiles);
        for (int n = FEW + lane(); n < all; n += 32) schedule.of_tiles[sequence.first_tile + n] = sequence;
      }
    }
    if (pass == 1) return;
    __syncthreads();
    i64 all_tiles = 0;
    const int own = threadIdx.x < CLASSES ? next_tile[threadIdx.x] : 0, past = running_sum(own, all_tiles);
    if (threadIdx.x < CLASSES) next_tile[threadIdx.x] = past - own;
    if (threadIdx.x == 0) *schedule.header = {int(all_tiles), i64(real_tokens) < side.rows * (side.packed ? 1 : count)};
    __syncthreads();
  }
}
