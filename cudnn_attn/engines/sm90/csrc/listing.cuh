// What the kernels that list a batch's items share. One block makes a list.

#pragma once

#include "params.cuh"

// Entries of a list are sorted only into classes of length, four to each power of 2, the longest first.
struct Classes {
  static constexpr int COUNT = 128;
  int next[COUNT];

  INLINE void clear() {
    if (threadIdx.x < COUNT) next[threadIdx.x] = 0;
  }

  // Counts entries. After `accumulate`, the same calls return their places.
  INLINE int add(int length, int entries) {
    return entries ? atomicAdd(&next[COUNT - 1 - ((__float_as_uint(length + 1) >> 21) - 127 * 4)], entries) : 0;
  }

  // Returns the count of all.
  INLINE int accumulate() {
    __syncthreads();
    i64 all = 0;
    const int own = threadIdx.x < COUNT ? next[threadIdx.x] : 0, past = running_sum(own, all);
    if (threadIdx.x < COUNT) next[threadIdx.x] = past - own;
    __syncthreads();
    return all;
  }
};

// Calls `visit(sequence)` in every thread, for one sequence after another. Those past the end are empty.
struct Sequences {
  const SeqlenInfo &seqs;
  Sequence own;
  bool is_read = false;  // with no more sequences than threads, each thread keeps its own

  template <class Visit>
  INLINE void for_each(Visit visit) {
    const int count = seqs.count;
    int carry_q = 0, carry_kv = 0;
    NO_UNROLL for (int i = threadIdx.x; i - int(threadIdx.x) < count; i += THREADS) {
      if (!is_read) {
        const Span q = seqs.q.span(i, count, carry_q), kv = seqs.kv.span(i, count, carry_kv);
        const int entry = seqs.kv.packed || i >= count ? 0 : clamp(seqs.kv_batch_index.at(i, i), 0, seqs.table.pages - 1);
        own = {i, entry, int(q.start), int(q.len), int(kv.start), int(kv.len)};
      }
      visit(own);
    }
    is_read = count <= THREADS;
  }
};

// Each thread of a warp writes its entry so many times, from `first` on.
template <class Entry>
INLINE void repeat_entry(Entry *list, const Entry &entry, int first, int count) {
  constexpr int FEW = 8;  // a thread writes so many alone, and its warp any more
  for (int n = 0; n < min(count, FEW); ++n) list[first + n] = entry;
  for (u32 longer = __ballot_sync(~0u, count > FEW); longer; longer &= longer - 1) {
    const auto of_owner = [&](int x) { return __shfl_sync(~0u, x, __ffs(longer) - 1); };
    int fields[sizeof(Entry) / 4];
    memcpy(fields, &entry, sizeof(Entry));
    for (int &field : fields) field = of_owner(field);
    Entry owners;
    memcpy(&owners, fields, sizeof(Entry));
    for (int n = of_owner(first) + FEW + lane(), past = of_owner(first + count); n < past; n += 32) list[n] = owners;
  }
}
