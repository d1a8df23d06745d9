// Splits the KV tiles of a backward that would leave the GPU idle, by their real size. It runs on one CTA.
//
// The tiles keep their order, which suits L2. One is split if it is long beside the work that is left when it
// starts. So the splits get shorter toward the end, and the CTAs end together. In a dense batch the host
// knows the sizes, and splits.py chooses instead.

#include "kv_tile.cuh"

// Work is counted in Q blocks of one head.
static_assert(BLOCK == 64);
constexpr int TILE_OVERHEAD = 2, SHORTEST_SPLIT = 16;
// The bounds on a split, in units of one CTA's share of all the work.
constexpr float SHORTEST_SHARE = 1.f / 6, LONGEST_SHARE = 1.05f;
// The same in units of its share of the work that no CTA has started. Others are still busy with theirs.
constexpr float OF_THE_REST = 2.0f;

// A tile is split over its heads first, which divides any mask evenly, and then over its queries.
struct Splitting {
  int first_head, queries, blocks;
  int first, past;  // the queries that see the tile, in units of 128
  int of_heads, of_queries, in_range;
  u32 past_ticket, past_slot;

  INLINE void measure(const Params &p, u32 ticket) {
    KvWorkTile work = {work_tile<KEYS>(p, ticket)};
    work.unsplit(p, ticket);
    first_head = work.split.first_head;
    queries = work.sequence.q_len;
    int2 seen = queries_of(p, work);
    if constexpr (IS_BLOCK_SPARSE) {
      seen = {seen.y, seen.x};
      for_each_head_run(p, work, [&](const auto &blocks_of_head, int, int heads) {
        blocks_of_head.for_each_word([&](int word, auto x) {
          if (!x.shown) return;
          blocks += heads * __popc(x.shown);
          seen = {min(seen.x, 64 * (32 * word + __ffs(x.shown) - 1)),
                  max(seen.y, 64 * (32 * word + 32 - __clz(x.shown)))};
        });
      });
    } else {
      blocks = QBlockIterator(p, work).left;
    }
    first = seen.x / 128;
    past = ceil_div(seen.y, 128);
  }

  INLINE void keep_to(const Params &p, float limit) {
    of_heads = of_queries = 1;
    if (blocks <= limit) return;
    const float heads = __fdividef(limit * p.problem.group, blocks);
    of_heads = ceil_div(p.problem.group, max(int(heads), 1));
    if (heads >= 1) return;
    of_queries = ceil_div(past - first, max(int(heads * (past - first)), 1));
    in_range = ceil_div(past - first, of_queries);
  }

  INLINE void split_evenly(const QSplits &given, u32 ticket) {
    of_heads = of_queries = 1;
    if (!blocks || ticket < given.whole_tiles) return;
    of_heads = given.of_heads;
    in_range = ceil_div(past - first, given.of_queries);
    of_queries = ceil_div(past - first, in_range);
  }

  INLINE int count() const { return of_heads * of_queries; }

  INLINE QSplit split(const Params &p, u32 tile, u32 ticket) const {
    const u32 number = ticket + count() - past_ticket, range = number / of_heads, run = number % of_heads;
    const auto head = [&](u32 i) { return first_head + int(i * p.problem.group / of_heads); };
    QSplit x = {tile,      int(number),   count(), int(past_slot - count() + number),
                head(run), head(run + 1), 0,       queries};
    if (of_queries > 1) {
      const int end = 128 * (past - int(range) * in_range);
      x.first_query = max(end - 128 * in_range, 0);
      x.past_query = min(end, queries);
    }
    return x;
  }
};

// Each thread brings a tile, and writes any tile's split. `listed` counts the slots in its upper half, and
// the tickets in its lower.
INLINE void list_splits(const Params &p, Splitting own, u32 first_tile, bool exists, i64 &listed) {
  __shared__ Splitting of_threads[THREADS];
  const u32 first_ticket = listed;
  const i64 tickets = exists * own.count(),
            past = running_sum((tickets > 1) * tickets << 32 | tickets, listed);
  own.past_ticket = past;
  own.past_slot = past >> 32;
  of_threads[threadIdx.x] = own;
  __syncthreads();
  NO_UNROLL
  for (u32 ticket = first_ticket + threadIdx.x; ticket < u32(listed) && listed >> 32 <= p.splits.most_slots;
       ticket += THREADS) {
    int owner = 0;
    for (int step = THREADS / 2; step; step /= 2)
      owner += of_threads[owner + step - 1].past_ticket <= ticket ? step : 0;
    const QSplit split = p.splits.of_tickets[ticket] = of_threads[owner].split(p, first_tile + owner, ticket);
    if (split.count > 1) p.splits.of_slots[split.slot] = split;
  }
}

// A first pass sums the work. The second lists the splits, and is repeated with longer ones until they fit.
// The host's even splits need only the second, and always fit.
extern "C" __global__ void __launch_bounds__(THREADS) split_tiles(const __grid_constant__ Params p) {
  griddep_launch_dependents();
  const u32 count = count_work_tiles<KEYS>(p);
  const float share = __fdividef(1, p.splits.resident);
  float shortest = 0;
  i64 total = 0, listed;
  NO_UNROLL
  for (bool lists = p.splits.of_heads;; lists = true) {
    i64 started = listed = 0;
    NO_UNROLL
    for (u32 first = 0; first < count; first += THREADS) {
      const bool exists = first + threadIdx.x < count;
      Splitting own = {};
      if (exists) own.measure(p, first + threadIdx.x);
      const int cost = exists * (own.blocks + TILE_OVERHEAD);
      const i64 before = running_sum(cost, started) - cost;
      if (!lists) continue;
      const float longest = fminf(OF_THE_REST * (total - before), LONGEST_SHARE * total) * share;
      if (p.splits.of_heads) {
        own.split_evenly(p.splits, first + threadIdx.x);
      } else {
        own.keep_to(p, fmaxf(longest, shortest));
      }
      list_splits(p, own, first, exists, listed);
    }
    if (lists && listed >> 32 <= p.splits.most_slots) break;
    total = started;
    shortest = fmaxf(fmaxf(1.4f * shortest, SHORTEST_SHARE * total * share), SHORTEST_SPLIT);
  }
  if (threadIdx.x == 0) *p.splits.counts = {u32(listed), u32(listed >> 32)};
}
