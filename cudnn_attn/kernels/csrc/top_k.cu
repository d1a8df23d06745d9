// From the indices of top-k attention to what the attention kernels read: a list of each query's rows of K
// and V, or a tiled mask. A CTA takes one query and one head of the indices.

#include "common.cuh"

struct TopK {
  Rows indices;
  i64 step, count, heads;  // `step` is the stride along a query's `count` indices, in elements
  Band band;
  SeqlenInfo seqs;
  Fault stray, repeated;
  i64 finds_repeats;
};

constexpr int WARPS = THREADS / 32, ITEMS = 8;  // indices that a thread has in flight
constexpr int SEEN_WORDS = 4096;                // of the bitmap in smem that finds repeated keys

// The last sequence that starts at or before this row of a packed batch, by a warp's 32-way search.
__device__ i64 sequence_at(const SeqlenInfo &seqs, i64 row) {
  i64 first = 0;
  for (int left = seqs.count; left > 1;) {
    const int step = (left + 31) / 32, own = threadIdx.x % 32 * step;
    const bool has_begun = own < left && seqs.q.starts.at(first + own, 0) <= row;
    const int skipped = max(__popc(__ballot_sync(~0u, has_begun)) - 1, 0) * step;
    first += skipped;
    left = min(step, left - skipped);
  }
  return first;
}

struct Spans {
  Span q, kv;

  // Bounds that decrease are reported. Spans may then overlap, but they stay inside the tensors.
  __device__ static Spans of(const SeqlenInfo &seqs, i64 i) {
    const auto as_given = [](int start) { return start; };
    const Span q = seqs.q.span_with(i, seqs.count, as_given);
    return {q, seqs.kv.span_with(i, seqs.count, as_given, q.len)};
  }
};

struct Query {
  const TopK &p;
  int head, count;  // a padding row has no indices
  i64 sequence, position;
  Spans spans;
  const int *indices;
  bool is_real;

  __device__ Query(const TopK &p) : p(p) {
    const SeqlenInfo &seqs = p.seqs;
    // A packed sequence may have no row, and its lengths are checked all the same.
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; seqs.q.packed && i < seqs.count;
         i += (i64)gridDim.x * THREADS) {
      Spans::of(seqs, i);
    }
    const unsigned token = blockIdx.x / (unsigned)p.heads, entry = token / (unsigned)seqs.q.rows,
                   row = token - entry * seqs.q.rows;
    head = blockIdx.x - token * p.heads;
    sequence = seqs.q.packed ? sequence_at(seqs, row) : entry;
    spans = Spans::of(seqs, sequence);
    position = row - spans.q.start;
    is_real = position >= 0 && position < spans.q.len;
    count = is_real ? p.count : 0;
    const Rows &x = p.indices;
    indices = (const int *)(x.data + entry * x.batch_stride + row * x.token_stride + head * x.head_stride);
  }

  // This thread's keys among the ITEMS * THREADS from `first` on. Those that name none are negative.
  __device__ void load(int (&keys)[ITEMS], int first) const {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const int slot = first + i * THREADS + threadIdx.x;
      keys[i] = slot < count ? indices[slot * p.step] : -1;
    }
  }

  __device__ bool sees(int key) const {
    if (key >= spans.kv.len) p.stray.report(key, sequence);
    const i64 distance = key - position - (p.band.per_sequence_offset ? spans.kv.len - spans.q.len : 0);
    const bool is_in_band = distance <= p.band.high && (distance >= p.band.low || key < p.band.sinks);
    return key >= 0 && key < spans.kv.len && is_in_band;
  }

  // A list would weigh such a key twice, and a mask once.
  __device__ void report_repeats() const {
    __shared__ unsigned seen[SEEN_WORDS];
    if (!p.finds_repeats || !is_real) return;
    for (i64 base = 0; base < spans.kv.len; base += 32 * SEEN_WORDS) {
      const unsigned bits = min(spans.kv.len - base, 32LL * SEEN_WORDS);
      for (int word = threadIdx.x; 32 * word < bits; word += THREADS) seen[word] = 0;
      __syncthreads();
      for (int first = 0; first < count; first += ITEMS * THREADS) {
        int keys[ITEMS];
        load(keys, first);
#pragma unroll
        for (const int key : keys) {
          const unsigned bit = key - base;
          if (key >= 0 && bit < bits && atomicOr(&seen[bit / 32], 1u << bit % 32) >> bit % 32 & 1)
            p.repeated.report(key, sequence);
        }
      }
      __syncthreads();
    }
  }
};

struct RowLists {
  TopK top_k;
  int *rows;     // `width` for each CTA: the visible keys' rows, and then -1
  int *lengths;  // how many those are
  int *queries;  // 1 for a real query and 0 for padding, or null
  i64 width;
  i64 entry_step, token_step, head_step;  // in rows. An entry is a page or a batch entry
};

// A list's order depends only on the slots of its query's indices.
extern "C" __global__ void __launch_bounds__(THREADS) list_rows(const __grid_constant__ RowLists p) {
  __shared__ int of_warps[WARPS];
  const Query query(p.top_k);
  const SeqlenInfo &seqs = p.top_k.seqs;
  const unsigned page_size = seqs.table.size, warp = threadIdx.x / 32,
                 lanes_before = (1u << threadIdx.x % 32) - 1;
  const i64 entry = page_size || seqs.kv.packed ? 0 : seqs.kv_entry(query.sequence, query.is_real);
  const int origin = entry * p.entry_step + query.spans.kv.start * p.token_step + query.head * p.head_step;
  int *const list = p.rows + blockIdx.x * p.width;
  int length = 0;
  for (int first = 0; first < query.count; first += ITEMS * THREADS) {
    int keys[ITEMS], places[ITEMS], pages[ITEMS] = {}, in_warp = 0;
    query.load(keys, first);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const bool is_seen = query.sees(keys[i]);
      const unsigned lanes = __ballot_sync(~0u, is_seen);
      places[i] = is_seen ? in_warp + __popc(lanes & lanes_before) : -1;
      in_warp += __popc(lanes);
    }
    if (page_size) {  // all the loads are issued before any is checked
      i64 given[ITEMS];
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        const unsigned number = keys[i] / page_size;
        given[i] = places[i] < 0 ? 0 : seqs.table.given(query.sequence, number);
        keys[i] -= number * page_size;
      }
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) pages[i] = seqs.table.checked(given[i], query.sequence);
    }
    if (!lanes_before) of_warps[warp] = in_warp;
    __syncthreads();
    int start = length;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      if (other < warp) start += of_warps[other];
      length += of_warps[other];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (places[i] >= 0) list[start + places[i]] = origin + pages[i] * p.entry_step + keys[i] * p.token_step;
    }
  }
  for (int slot = length + threadIdx.x; slot < p.width; slot += THREADS) list[slot] = -1;
  if (threadIdx.x == 0) p.lengths[blockIdx.x] = length;
  if (threadIdx.x == 0 && p.queries) p.queries[blockIdx.x] = query.is_real;
  query.report_repeats();
}

// A tiled mask as in mask_source.cuh, which starts as zeros. Each tile has a pattern of its own.
struct TileBits {
  TopK top_k;
  int *index;
  unsigned *patterns;
  i64 down, over;  // tiles in a plane
};

extern "C" __global__ void __launch_bounds__(THREADS) mark_tiles(const __grid_constant__ TileBits p) {
  constexpr int TILE = 64, WORDS = 128;
  const Query query(p.top_k);
  if (blockIdx.x == 0 && threadIdx.x < WORDS) p.patterns[WORDS + threadIdx.x] = ~0u;
  const i64 heads = p.top_k.heads, down = query.position / TILE;
  // Packed sequences have room only for the rows of tiles that they reach.
  const i64 before =
      p.top_k.seqs.q.packed ? query.spans.q.start / TILE + query.sequence : query.sequence * p.down;
  const i64 first_pattern = 2 + ((before + down) * heads + query.head) * p.over;
  int *const tiles = p.index + ((query.sequence * heads + query.head) * p.down + down) * p.over;
  const int row = query.position % TILE;
  for (int first = 0; first < query.count; first += ITEMS * THREADS) {
    int keys[ITEMS];
    query.load(keys, first);
#pragma unroll
    for (const int key : keys) {
      if (!query.sees(key)) continue;
      const int over = key / TILE, column = key % TILE, word = row / 16 * 32 + row % 8 * 4 + column % 8 / 2;
      tiles[over] = first_pattern + over;
      atomicOr(p.patterns + (first_pattern + over) * WORDS + word,
               1u << column / 8 * 4 + row % 16 / 8 * 2 + column % 2);
    }
  }
  query.report_repeats();
}
