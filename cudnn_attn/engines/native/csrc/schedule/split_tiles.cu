// Splits the KV tiles of a backward that would leave the GPU idle, by their real size. It runs on one CTA.
//
// The tiles keep their order, which suits L2. One is split if it is longer than each resident CTA's share of
// the work that is left when it starts. So the splits get shorter toward the end, and the CTAs end together.

#include "kv_tile.cuh"

// Work is counted in Q blocks of one head.
static_assert(BLOCK == 64);
#ifndef X_SLACK
#define X_SLACK 1.15f
#define X_FLOOR 8
#endif
constexpr int TILE_OVERHEAD = 2, SHORTEST_SPLIT = 8;
constexpr float SLACK = X_SLACK;  // a short tail costs less than the partials that would avoid it

struct TileSize {
  KvWorkTile work;
  int blocks = 0;
  int first, past;  // the queries that see it, in units of 128

  INLINE TileSize(const Params &p, u32 ticket, u32 count) {
    if (ticket >= count) return;
    static_cast<WorkTile &>(work) = work_tile<KEYS>(p, ticket);
    work.unsplit(p, ticket);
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
};

// A tile is split over its heads first, which divides any mask evenly, and then over its queries.
struct Splitting {
  int of_heads = 1, of_queries = 1;

  INLINE Splitting(const Params &p, const TileSize &size, float limit) {
    if (size.blocks <= limit) return;
    const int wanted = ceilf(size.blocks / limit);
    of_heads = min(wanted, p.problem.group);
    of_queries = min(ceil_div(wanted, of_heads), size.past - size.first);
  }

  INLINE int count() const { return of_heads * of_queries; }

  INLINE QSplit split(const Params &p, const TileSize &size, int number, int first_slot) const {
    QSplit x = size.work.split;
    const int run = number % of_heads, range = number / of_heads, group = p.problem.group;
    const auto query = [&](i64 i) {
      return 128 * int(size.past - i * (size.past - size.first) / of_queries);
    };
    x.number = number;
    x.count = count();
    x.slot = first_slot + number;
    x.past_head = x.first_head + (run + 1) * group / of_heads;
    x.first_head += run * group / of_heads;
    if (of_queries > 1) {
      x.first_query = query(range + 1);
      x.past_query = min(query(range), x.past_query);
    }
    return x;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) split_tiles(const __grid_constant__ Params p) {
  const QSplits &lists = p.splits;
  const u32 count = count_work_tiles<KEYS>(p);
  const auto for_each_tile = [&](auto visit) {
    NO_UNROLL
    for (u32 ticket = threadIdx.x; ticket - threadIdx.x < count; ticket += THREADS)
      visit(TileSize(p, ticket, count), ticket < count);
  };
  i64 own = 0, total = 0;
  for_each_tile([&](const TileSize &size, bool exists) { own += exists * (size.blocks + TILE_OVERHEAD); });
  running_sum(own, total);

  const float share = 1.f / lists.resident;
  NO_UNROLL
  for (float shortest = fmaxf(total * share / X_FLOOR, SHORTEST_SPLIT);; shortest *= 1.5f) {
    i64 started = 0, listed = 0;  // the second has the slots in its upper half, and the tickets in its lower
    for_each_tile([&](const TileSize &size, bool exists) {
      const int cost = size.blocks + TILE_OVERHEAD;
      const i64 left = total - running_sum(cost, started) + cost;
      const Splitting how(p, size, fmaxf(SLACK * left * share, shortest));
      const i64 tickets = exists * how.count(), slots = tickets > 1 ? tickets : 0;
      const i64 past = running_sum(slots << 32 | tickets, listed);
      NO_UNROLL
      for (int i = 0; i < tickets && past >> 32 <= lists.most_slots; ++i) {
        const QSplit split = lists.of_tickets[u32(past) - tickets + i] =
            how.split(p, size, i, (past >> 32) - slots);
        if (slots) lists.of_slots[split.slot] = split;
      }
    });
    if (listed >> 32 > lists.most_slots) continue;
    if (threadIdx.x == 0) *lists.counts = {u32(listed), u32(listed >> 32)};
    return;
  }
}
