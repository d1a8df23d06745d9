// What the varlen scheduling kernels share.

#pragma once

#include "../common/params.cuh"

// The buckets of a counting sort by length: four for each power of 2, the longest first.
struct LengthBuckets {
  static constexpr int COUNT = 128;
  int next[COUNT];

  INLINE void clear() {
    if (threadIdx.x < COUNT) next[threadIdx.x] = 0;
  }

  INLINE static int bucket_of(int length) {
    return COUNT - 1 - ((__float_as_uint(length + 1) >> 21) - 127 * 4);
  }

  // Counts entries. After `accumulate`, the same calls return their offsets.
  INLINE int add(int length, int entries) {
    return entries ? atomicAdd(&next[bucket_of(length)], entries) : 0;
  }

  // The same on the whole CTA, with a bucket's entries in the order of the threads.
  INLINE int add_in_order(int length, int entries) {
    __shared__ int2 of_threads[THREADS];
    const int bucket = bucket_of(length);
    of_threads[threadIdx.x] = {bucket, entries};
    __syncthreads();
    int offset = next[bucket];
    for (int i = 0; entries && i < threadIdx.x; ++i)
      offset += of_threads[i].x == bucket ? of_threads[i].y : 0;
    __syncthreads();
    add(length, entries);
    return offset;
  }

  // Turns the counts into offsets, and returns the total.
  INLINE int accumulate() {
    __syncthreads();
    i64 all = 0;
    const int own = threadIdx.x < COUNT ? next[threadIdx.x] : 0, past = running_sum(own, all);
    if (threadIdx.x < COUNT) next[threadIdx.x] = past - own;
    __syncthreads();
    return all;
  }
};

INLINE Sequence sequence_of(const SeqlenInfo &seqs, int i, Span q, Span kv) {
  const int entry = seqs.kv.packed || i >= seqs.count ? 0 : seqs.kv_entry(i, q.len);
  return {i, entry, int(q.start), int(q.len), int(kv.start), int(kv.len)};
}

INLINE bool has_padding(const SeqlenInfo &seqs, const SeqlenSide &side, i64 real_tokens) {
  return real_tokens < side.rows * (side.packed ? 1 : seqs.count);
}

// Shuffles a whole struct from another lane.
template <class T>
INLINE T of_lane(T x, int number) {
  int fields[sizeof(T) / 4];
  memcpy(fields, &x, sizeof(T));
  for (int &field : fields) field = __shfl_sync(~0u, field, number);
  memcpy(&x, fields, sizeof(T));
  return x;
}

// Calls `visit(sequence)` in every thread of the CTA, or of one warp, LANES sequences at a time. Those past
// the batch's end are empty.
template <int LANES = THREADS>
struct Sequences {
  const SeqlenInfo &seqs;
  Sequence own;
  bool is_read = false;  // with no more sequences than threads, a second pass reads nothing

  INLINE Span span(const SeqlenSide &side, int i, int &carry, bool is_used = true) const {
    if constexpr (LANES > 32) return side.span(i, seqs.count, carry, is_used);
    const auto largest_so_far = [&](int start) {
      start = scan_in_warp(max(start, carry), [](int a, int b) { return max(a, b); });
      carry = __shfl_sync(~0u, start, 31);
      return start;
    };
    return side.span_with(i, seqs.count, largest_so_far, is_used);
  }

  template <class Visit>
  INLINE void for_each(Visit visit) {
    const int count = seqs.count, thread = LANES > 32 ? threadIdx.x : lane();
    int carry_q = 0, carry_kv = 0;
    NO_UNROLL
    for (int first = 0; first < count; first += LANES) {
      if (!is_read) {
        const int i = first + thread;
        const Span q = span(seqs.q, i, carry_q), kv = span(seqs.kv, i, carry_kv, q.len);
        own = sequence_of(seqs, i, q, kv);
      }
      visit(own);
    }
    is_read = count <= LANES;
  }
};

// Each lane writes its entry `count` times, from `first` on.
template <class Entry>
INLINE void repeat_entry(Entry *list, const Entry &entry, int first, int count) {
  constexpr int FEW = 8;  // a lane writes this many alone, and the whole warp helps with the rest
  for (int n = 0; n < min(count, FEW); ++n) list[first + n] = entry;
  for (u32 longer = __ballot_sync(~0u, count > FEW); longer; longer &= longer - 1) {
    const Entry owners = of_lane(entry, __ffs(longer) - 1);
    const int2 range = of_lane(int2{first + FEW, first + count}, __ffs(longer) - 1);
    for (int n = range.x + lane(); n < range.y; n += 32) list[n] = owners;
  }
}
