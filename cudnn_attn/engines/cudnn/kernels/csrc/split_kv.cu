// Split-KV around a decode step. The first cuts the visible keys into splits of about one size,
// which cuDNN takes as a batch with one query each. The second merges the splits' results.
//
// Every query of a sequence sees all of a split's keys or none. Most splits are "pieces" of the keys
// that they all see. Each sequence also has a fixed number of "extras": its sink tokens, its keys
// up to the first page boundary, and one for each key at the edges of the band.
// A sequence with more queries than a split holds counts as several, its "shares".

#include "../../../../kernels/csrc/common.cuh"

struct Extras {
  i64 sinks, head, left, right;

  __device__ int count() const { return sinks + head + left + right; }
};

struct Sequence {
  int start, queries, first_piece, pieces;
};

struct Addresses {
  int *table;        // (splits, width)
  i64 batch, token;  // strides, in the units of the graph's pages
};

struct Plan {
  int *lens_q, *lens_kv, *seen_by;  // for each split; the last has a bit for each query
  Sequence *sequences;
  uint4 *folded;  // (splits, heads, most, chunks): the queries of each split
  Addresses k, v;
  Rows queries;
  i64 heads, most, shares;  // `most` queries in a share; a longer sequence than all hold is left out
  i64 chunks, width, wave;  // `wave` splits fill the GPU once
  Extras extras;
  Band band;
  SeqlenInfo seqs;
};

// Code size matters more here than speed: each decode step fetches the instructions anew.
struct Keys {
  int q_start, queries, kv_start, length;
  int left, right;          // the first query's first key, and the one past its last
  int begin, aligned, end;  // all queries see `begin` to `end`; pieces start at `aligned`

  __device__ int first(int t) const { return max(min(left + t, length), 0); }
  __device__ int past(int t) const { return max(min(right + t, length), 0); }
};

__device__ Keys keys_of(const Plan &p, int i, int &carry_q, int &carry_kv) {
  const int number = (unsigned)i / (unsigned)p.shares, before = (i - number * (int)p.shares) * p.most;
  const Span q = p.seqs.q.span(number, p.seqs.count, carry_q),
             kv = p.seqs.kv.span(number, p.seqs.count, carry_kv, q.len);
  const int queries = q.len > p.most * p.shares ? 0 : clamp(q.len - before, 0, p.most),
            length = queries ? kv.len : 0;
  const i64 shift = before + (p.band.per_sequence_offset ? length - q.len : 0);
  Keys s = {(int)q.start + before, queries, (int)kv.start, length};
  s.left = clamp(shift + p.band.low, -queries, length);
  s.right = clamp(shift + p.band.high + 1, -queries, length);
  s.begin = s.first(queries - 1);
  s.end = max(s.past(0), s.begin);
  const int page = max((int)p.seqs.table.size, 1);
  s.aligned = min((s.begin + page - 1) & -page, s.end);
  return s;
}

constexpr int TILE = 64, SHORTEST_PIECE = 256;

// Each CTA works out the whole plan, and then fills in one split of it.
extern "C" __global__ void __launch_bounds__(THREADS) plan_splits(const __grid_constant__ Plan p) {
  __shared__ struct {
    int sequence, q_start, queries, kv_start, begin, length, seen_by;
  } split;
  __shared__ struct {
    int sequences, tiles, longest;
  } all;
  if (threadIdx.x == 0) {
    split = {};
    all = {};
  }
  __syncthreads();

  const int mine = blockIdx.x, count = p.seqs.count * p.shares, page = p.seqs.table.size,
            extras = p.extras.count();
  const int extra = mine - (gridDim.x - count * extras);
  int used = 0;
  Keys s;
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    int carry_q = 0, carry_kv = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i - (int)threadIdx.x < count; i += THREADS) {
      if (pass == 0 || count > THREADS) s = keys_of(p, i, carry_q, carry_kv);
      const int body = s.end - s.aligned, tiles = (body + TILE - 1) / TILE;
      if (pass == 0) {
        if (body) {
          atomicAdd(&all.sequences, 1);
          atomicAdd(&all.tiles, tiles);
        }
        if (body) atomicMax(&all.longest, tiles);
        continue;
      }
      int size = 0, pieces = 0;
      if (body) {
        // Similar lengths fill the GPU once. Uneven ones are cut finer, so no split lags behind.
        const bool alike = (float)all.longest * all.sequences <= 1.25f * all.tiles;
        const float share = __fdividef(tiles * (float)p.wave, all.tiles);
        pieces = alike ? share * 1.000001f : ceilf(share * 1.99999f);
        pieces = max(min(pieces, body / SHORTEST_PIECE), 1);
        size = ((unsigned)(body - 1) / pieces + max(page, TILE)) & -max(page, TILE);
        pieces = (unsigned)(body - 1) / size + 1;
      }
      const int first = scan(pieces, used, [](int a, int b) { return a + b; }) - pieces;
      if (i >= count) continue;
      if (mine == 0) p.sequences[i] = {s.q_start, s.queries, first, pieces};

      int begin = 0, end = 0, e = extra - i * extras;
      if (first <= mine && mine < first + pieces) {
        begin = s.aligned + (mine - first) * size;
        end = begin + min(size, s.end - begin);
      } else if (e < 0 || e >= extras) {
        continue;
      } else if (e < p.extras.sinks) {
        end = min((int)p.band.sinks, s.first(0));
      } else if ((e -= p.extras.sinks) < p.extras.head) {
        begin = s.begin;
        end = s.aligned;
      } else if ((e -= p.extras.head) < p.extras.left) {
        begin = s.first(0) + e;
        end = min(begin + 1, s.begin);
      } else {
        begin = s.end + e - p.extras.left;
        end = min(begin + 1, s.past(s.queries - 1));
      }
      if (begin >= end) continue;
      // The queries that see it lie side by side.
      const int from = max(begin - s.right + 1, 0);
      const int to = begin < p.band.sinks ? s.queries : min(begin - s.left + 1, s.queries);
      const int seen_by = from < to ? (1 << to) - (1 << from) : 0;
      split = {i / (int)p.shares, s.q_start, s.queries, s.kv_start, begin, end - begin, seen_by};
    }
    __syncthreads();
  }

  if (threadIdx.x == 0) {
    p.lens_q[mine] = split.length > 0;
    p.lens_kv[mine] = split.length;
    p.seen_by[mine] = split.seen_by;
  }
  // Half of the warps write the tables while the others copy the queries, so their reads overlap.
  constexpr int HALF = THREADS / 2;
  if (threadIdx.x < HALF) {
    // The graph's pages overlap, so one can start at any key. A split that starts inside a real
    // page ends there too. cuDNN reads entries a little ahead, so those repeat the last.
    const int bits = __ffs(page) - 1, last = page ? max(split.length - 1, 0) >> bits : 0;
    const int entries = page ? min((int)p.width, last + 2 + (256 >> bits)) : 1;
#pragma unroll 2
    for (int j = threadIdx.x; j < entries; j += HALF) {
      int entry = 0, key = 0;
      if (split.length && page) {
        entry = p.seqs.table.at(split.sequence, (split.begin >> bits) + min(j, last));
        key = split.begin & (page - 1);
      } else if (split.length) {
        entry = p.seqs.kv_entry(split.sequence, true);
        key = split.kv_start + split.begin;
      }
      p.k.table[mine * p.width + j] = entry * (int)p.k.batch + key * (int)p.k.token;
      p.v.table[mine * p.width + j] = entry * (int)p.v.batch + key * (int)p.v.token;
    }
  } else {
    // An empty split gets zeros, so that cuDNN reads no uninitialised memory.
    // Sixteen lanes span a head, and each thread has four reads under way at once.
    const int chunks = p.chunks, heads = p.heads, most = p.most;
    const char *const queries = p.queries.data + split.sequence * p.queries.batch_stride;
#pragma unroll 1
    for (int t = 0; t < most; ++t) {
      const char *const row = queries + (split.q_start + t) * p.queries.token_stride;
#pragma unroll 1
      for (int chunk = threadIdx.x % 16; chunk < chunks; chunk += 16) {
#pragma unroll 1
        for (int base = (threadIdx.x - HALF) / 16 * 4; base < heads; base += HALF / 4) {
          uint4 held[4] = {};
          for (int n = 0; n < 4; ++n) {
            const char *const from = row + (base + n) * p.queries.head_stride;
            if (t < split.queries && base + n < heads) held[n] = __ldg((const uint4 *)from + chunk);
          }
          uint4 *const to = p.folded + (((i64)mine * heads + base) * most + t) * chunks + chunk;
          for (int n = 0; n < 4; ++n) {
            if (base + n < heads) to[n * most * chunks] = held[n];
          }
        }
      }
    }
  }
}

struct Merge {
  Rows out, lse;  // `lse.data` may be null
  const Elements<8> *parts;
  const float *lses;
  const int *seen_by;
  const Sequence *sequences;
  i64 heads, most, shares, chunks, count, splits, extras, ways, bf16;
};

struct Sum {
  float top, total, values[8];

  __device__ void add(const Sum &other) {
    if (other.top == HIDDEN) return;
    const float new_top = fmaxf(top, other.top);
    const float mine = __expf(top - new_top), theirs = __expf(other.top - new_top);
    top = new_top;
    total = total * mine + other.total * theirs;
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = values[e] * mine + other.values[e] * theirs;
  }
};

// Sixteen lanes span a head, and `ways` such groups share its splits.
extern "C" __global__ void __launch_bounds__(THREADS) combine_splits(const __grid_constant__ Merge p) {
  __shared__ Sum sums[THREADS];
  const int ways = p.ways, heads = p.heads, most = p.most;
  const int lane = threadIdx.x % 16, way = threadIdx.x / 16 % ways;
  const int row = (blockIdx.x * (THREADS / 16) + threadIdx.x / 16) / ways;
  const int i = row / (heads * most), head = row / most % heads, t = row % most;
  const Sequence s = i < p.count ? p.sequences[i] : Sequence{};
  const int first_extra = p.splits - (p.count - i) * p.extras;
  const bool real = t < s.queries;
#pragma unroll 1
  for (int base = 0; base < p.chunks; base += 16) {
    const int chunk = base + lane, parts = real && chunk < p.chunks ? s.pieces + p.extras : 0;
    Sum sum = {HIDDEN};
#pragma unroll 3
    for (int n = way; n < parts; n += ways) {
      const int split = n < s.pieces ? s.first_piece + n : first_extra + n - s.pieces;
      const i64 at = ((i64)split * heads + head) * most + t;
      const Elements<8> x = p.parts[at * p.chunks + chunk];
      const float lse = p.lses[at];
      Sum part = {p.seen_by[split] >> t & 1 ? lse : HIDDEN, 1};
#pragma unroll
      for (int e = 0; e < 8; ++e) part.values[e] = x.get(e, p.bf16);
      sum.add(part);
    }
#pragma unroll 1
    for (int step = ways / 2; step; step /= 2) {
      sums[threadIdx.x] = sum;
      __syncthreads();
      if (way < step) sum.add(sums[threadIdx.x + 16 * step]);
      __syncthreads();
    }
    if (way || !real || chunk >= p.chunks) continue;
    auto address = [&](const Rows &rows) {
      return rows.data + i / (int)p.shares * rows.batch_stride + (s.start + t) * rows.token_stride +
             head * rows.head_stride;
    };
    const float share = sum.total == 0 ? 0 : __fdividef(1, sum.total);
    Elements<8> x;
#pragma unroll
    for (int e = 0; e < 8; ++e) x.set(e, p.bf16, sum.values[e] * share);
    ((Elements<8> *)address(p.out))[chunk] = x;
    if (chunk == 0 && p.lse.data) *(float *)address(p.lse) = sum.top + __logf(sum.total);
  }
}
