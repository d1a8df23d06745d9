// The two kernels around a decode step. The first cuts the visible keys into slots of like size,
// which cuDNN takes as a batch with one query each. The second merges the slots' results.
//
// Every query of a sequence sees all of a slot's keys or none. Most slots are "pieces" of the keys
// that they all see. Each sequence also has a fixed number of "extras": its sink tokens, its keys
// up to the first page boundary, and one for each key at the edges of the band.

struct Extras {
  i64 sinks, head, left, right;

  __device__ int count() const { return sinks + head + left + right; }
};

struct Sequence {
  int start, queries, first_piece, pieces;
};

struct Addresses {
  int *table;            // (slots, width)
  i64 batch, token;      // strides, in the units of the graph's pages
};

struct Plan {
  int *lens_q, *lens_kv, *seen_by;  // for each slot; the last has a bit for each query
  Sequence *sequences;
  uint4 *folded;  // (slots, heads, most, chunks): the queries of each slot
  Addresses k, v;
  Rows queries;
  i64 heads, most, chunks;  // `most` queries; a longer sequence is left out
  i64 count, width, wave;   // `wave` slots fill the GPU once
  Extras extras;
  i64 sink_tokens, low, high, floating;
  Side q, kv;
  Column kv_batch_index;
  PageTable table;
};

struct Keys {
  Span q, kv;
  i64 shift, begin, aligned, end;  // all queries see `begin` to `end`; pieces start at `aligned`

  __device__ i64 first(const Plan &p, i64 t) const { return clamp(t + shift + p.low, 0, kv.len); }
  __device__ i64 past(const Plan &p, i64 t) const { return clamp(t + shift + p.high + 1, 0, kv.len); }
};

__device__ Keys keys_of(const Plan &p, i64 i, int &carry_q, int &carry_kv) {
  Keys s = {p.q.span(i, p.count, carry_q), p.kv.span(i, p.count, carry_kv)};
  if (s.q.len > p.most) s.q.len = 0;
  if (s.q.len == 0) s.kv.len = 0;
  s.shift = p.floating ? s.kv.len - s.q.len : 0;
  s.begin = s.first(p, s.q.len - 1);
  s.end = max(s.past(p, 0), s.begin);
  const i64 page = max(p.table.size, 1LL);
  s.aligned = min((s.begin + page - 1) & -page, s.end);
  return s;
}

constexpr int SHORTEST_PIECE = 256;

// Each block works out the whole plan, and then fills in one slot of it.
extern "C" __global__ void __launch_bounds__(THREADS) plan_slots(const __grid_constant__ Plan p) {
  struct Slot {
    int sequence, q_start, queries, kv_start, begin, length, seen_by;
  };
  __shared__ Slot slot;
  if (threadIdx.x == 0) slot = {};

  constexpr int ONE = 40;  // the sum counts sequences above this bit, and their keys below
  i64 sum = 0;
  int longest = 0, carry_q = 0, carry_kv = 0;
  Keys s;
  for (i64 base = 0; base < p.count; base += THREADS) {
    s = keys_of(p, base + threadIdx.x, carry_q, carry_kv);
    const i64 body = s.end - s.aligned;
    running_sum(body ? body + (1LL << ONE) : 0, sum);
    running_max(body, longest);
  }
  // Like lengths run as one wave. Unlike ones are cut finer, so that none is left to run alone.
  const i64 total = sum & ((1LL << ONE) - 1);
  const bool alike = 4 * longest * (sum >> ONE) <= 5 * total;

  const int extras = p.extras.count(), extra = blockIdx.x - (gridDim.x - p.count * extras);
  i64 used = carry_q = carry_kv = 0;
  for (i64 base = 0; base < p.count; base += THREADS) {
    const i64 i = base + threadIdx.x;
    if (p.count > THREADS) s = keys_of(p, i, carry_q, carry_kv);
    const int body = s.end - s.aligned, multiple = max(p.table.size, 64LL);
    int size = 0, pieces = 0;
    if (body) {
      const int share = alike ? body * p.wave / total : (2 * body * p.wave + total - 1) / total;
      pieces = max(min(share, body / SHORTEST_PIECE), 1);
      size = ((body + pieces - 1) / pieces + multiple - 1) & -multiple;
      pieces = (body - 1) / size + 1;
    }
    const int first = running_sum(pieces, used) - pieces;
    if (i >= p.count) continue;
    if (blockIdx.x == 0) p.sequences[i] = {(int)s.q.start, (int)s.q.len, first, pieces};

    i64 begin = 0, end = 0;
    if (const int piece = blockIdx.x - first; 0 <= piece && piece < pieces) {
      begin = s.aligned + (i64)piece * size, end = min(begin + size, s.end);
    } else if (extra >= 0 && extra / extras == i) {
      int e = extra % extras;
      if (e < p.extras.sinks) {
        end = min(p.sink_tokens, s.first(p, 0));
      } else if ((e -= p.extras.sinks) < p.extras.head) {
        begin = s.begin, end = s.aligned;
      } else if ((e -= p.extras.head) < p.extras.left) {
        begin = s.first(p, 0) + e, end = min(begin + 1, s.begin);
      } else {
        begin = s.end + e - p.extras.left, end = min(begin + 1, s.past(p, s.q.len - 1));
      }
    }
    if (begin >= end) continue;
    int seen_by = 0;
    for (int t = 0; t < s.q.len; ++t) {
      seen_by |= (begin < s.past(p, t) && (begin >= s.first(p, t) || begin < p.sink_tokens)) << t;
    }
    slot = {(int)i, (int)s.q.start, (int)s.q.len, (int)s.kv.start, (int)begin, (int)(end - begin), seen_by};
  }
  __syncthreads();

  const i64 mine = blockIdx.x;
  if (threadIdx.x == 0) {
    p.lens_q[mine] = slot.length > 0, p.lens_kv[mine] = slot.length, p.seen_by[mine] = slot.seen_by;
  }
  // The graph's pages overlap, so one can start at any key. A slot that starts inside a real page
  // ends there too. cuDNN reads entries a little ahead, so those repeat the last.
  const i64 page = p.table.size, last = page ? max(slot.length - 1, 0) / (int)page : 0;
  for (i64 j = threadIdx.x; j < (page ? min(p.width, last + 2 + 256 / (int)page) : 1); j += THREADS) {
    i64 entry = 0, key = 0;
    if (slot.length && page) {
      entry = p.table.at(slot.sequence, slot.begin / (int)page + min(j, last));
      key = slot.begin & (page - 1);
    } else if (slot.length) {
      entry = clamp(p.kv_batch_index.at(slot.sequence, slot.sequence), 0, p.table.pages - 1);
      key = slot.kv_start + slot.begin;
    }
    p.k.table[mine * p.width + j] = entry * p.k.batch + key * p.k.token;
    p.v.table[mine * p.width + j] = entry * p.v.batch + key * p.v.token;
  }
  if (!slot.length) return;
  const int chunks = p.chunks, most = p.most, all = p.heads * most * chunks;
  const char *const queries = p.queries.data + slot.sequence * p.queries.batch_stride;
#pragma unroll 4
  for (int i = threadIdx.x; i < all; i += THREADS) {
    const int head = i / chunks / most, t = i / chunks % most;
    const char *const row = queries + (slot.q_start + t) * p.queries.token_stride + head * p.queries.head_stride;
    p.folded[mine * all + i] = t < slot.queries ? __ldg((const uint4 *)row + i % chunks) : uint4{};
  }
}

struct Merge {
  Rows out, lse;  // `lse.data` may be null
  const Elements<8> *parts;
  const float *lses;
  const int *seen_by;
  const Sequence *sequences;
  i64 heads, most, chunks, count, slots, extras, ways, bf16;
};

struct Sum {
  float top, total, values[8];

  __device__ void add(const Sum &other) {
    if (other.top == HIDDEN) return;
    const float new_top = fmaxf(top, other.top);
    const float mine = __expf(top - new_top), theirs = __expf(other.top - new_top);
    top = new_top, total = total * mine + other.total * theirs;
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = values[e] * mine + other.values[e] * theirs;
  }
};

// Sixteen lanes span a head, and `ways` such groups share its slots.
extern "C" __global__ void __launch_bounds__(THREADS) merge_slots(const __grid_constant__ Merge p) {
  __shared__ Sum sums[THREADS];
  const int ways = p.ways, heads = p.heads, most = p.most;
  const int lane = threadIdx.x % 16, way = threadIdx.x / 16 % ways;
  const int row = (blockIdx.x * (THREADS / 16) + threadIdx.x / 16) / ways;
  const int i = row / (heads * most), head = row / most % heads, t = row % most;
  const Sequence s = i < p.count ? p.sequences[i] : Sequence{};
  const int first_extra = p.slots - (p.count - i) * p.extras;
  const bool real = t < s.queries;
  for (int base = 0; base < p.chunks; base += 16) {
    const int chunk = base + lane, parts = real && chunk < p.chunks ? s.pieces + p.extras : 0;
    Sum sum = {HIDDEN};
#pragma unroll 4
    for (int n = way; n < parts; n += ways) {
      const int slot = n < s.pieces ? s.first_piece + n : first_extra + n - s.pieces;
      const i64 at = ((i64)slot * heads + head) * most + t;
      const Elements<8> x = p.parts[at * p.chunks + chunk];
      const float lse = p.lses[at];
      Sum part = {p.seen_by[slot] >> t & 1 ? lse : HIDDEN, 1};
#pragma unroll
      for (int e = 0; e < 8; ++e) part.values[e] = x.get(e, p.bf16);
      sum.add(part);
    }
    for (int step = ways / 2; step; step /= 2) {
      sums[threadIdx.x] = sum;
      __syncthreads();
      if (way < step) sum.add(sums[threadIdx.x + 16 * step]);
      __syncthreads();
    }
    if (way || !real || chunk >= p.chunks) continue;
    auto address = [&](const Rows &rows) {
      return rows.data + i * rows.batch_stride + (s.start + t) * rows.token_stride + head * rows.head_stride;
    };
    const float share = sum.total == 0 ? 0 : 1 / sum.total;
    Elements<8> x;
#pragma unroll
    for (int e = 0; e < 8; ++e) x.set(e, p.bf16, sum.values[e] * share);
    ((Elements<8> *)address(p.out))[chunk] = x;
    if (chunk == 0 && p.lse.data) *(float *)address(p.lse) = sum.top + logf(sum.total);
  }
}
