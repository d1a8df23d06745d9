// Finds keys in a cache, through its page table if it has one.

#pragma once

#include "gather.cuh"
#include "packed_tile.cuh"

// The key of a block that this lane finds. Its page is asked for a block ahead, so `rows` need not wait.
struct KeyPlace {
  u32 token;  // or NO_ROW
  int page, upper_half;

  // Its rows in k and in v.
  INLINE uint2 rows(const ServingParams &p) const {
    const PageTable &table = p.seqs.table;
    int given = page;
    if (int(table.entries.wide)) given = clamp(i64(upper_half) << 32 | u32(page), -1, 0x7fffffff);
    const u32 safe = max(min(given, int(table.pages) - 1), 0), missing = int(token) >> 31;
    if (__builtin_expect(safe != given, false)) table.bad_entry.report(given);
    return {safe * u32(p.k.page_step) + token * p.k.token_step | missing, safe * u32(p.v.page_step) + token * p.v.token_step | missing};
  }
};

// For one sequence and key head. So many LANES copy a row.
template <int LANES>
struct KeyFinder {
  const char *entries;
  u32 entry_bytes;
  int entry, first_token;
  NumberedRows keys, values;

  INLINE KeyFinder(const ServingParams &p, const Work &work) : entry(work.sequence.kv_entry), first_token(work.sequence.kv_start) {
    const PageTable &table = p.seqs.table;
    const int bytes = table.entries.wide ? 8 : 4;
    entries = static_cast<const char *>(table.entries.data) + work.sequence.number * table.row_stride * bytes;
    entry_bytes = int(table.entries.stride) * bytes;
    keys = {p.k.data + work.unit * p.k.head_stride, p.k.unit}, values = {p.v.data + work.unit * p.v.head_stride, p.v.unit};
  }

  INLINE KeyPlace find(const ServingParams &p, KeyBlock block) const {
    const int key = block.first + Pieces<BLOCK, LANES>::row_to_find(), size = p.seqs.table.size;
    KeyPlace place = {key < block.past ? u32(first_token + key & size - 1) : NO_ROW, entry, 0};
    const int *const words = reinterpret_cast<const int *>(entries + u64(u32(key) >> __popc(size - 1) % 32) * entry_bytes);
    if (size && key < block.past) place.page = __ldg(words);
    if (int(p.seqs.table.entries.wide) && key < block.past) place.upper_half = __ldg(words + 1);
    return place;
  }
};
