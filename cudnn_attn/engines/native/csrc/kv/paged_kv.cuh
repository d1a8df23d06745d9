// Looks up keys in a KV cache, through its page table if it has one.

#pragma once

#include "gather.cuh"
#include "pack_gqa.cuh"

// The key that this lane looks up. Its page is loaded one block ahead, so `rows` does not stall.
struct KvRow {
  u32 token;  // or NO_ROW
  int page, upper_half;

  INLINE u32 checked_page(const PageTable &table) const {
    int given = page;
    if (int(table.entries.wide)) given = clamp(i64(upper_half) << 32 | u32(page), -1, 0x7fffffff);
    const u32 safe = max(min(given, int(table.pages) - 1), 0);
    if (__builtin_expect(safe != given, false)) table.bad_entry.report(given);
    return safe;
  }

  // Its row numbers in K and in V.
  INLINE uint2 rows(const ServingParams &p) const {
    const u32 safe = checked_page(p.seqs.table), missing = int(token) >> 31;
    return {safe * u32(p.k.page_step) + token * p.k.token_step | missing,
            safe * u32(p.v.page_step) + token * p.v.token_step | missing};
  }
};

// For one sequence and KV head. LANES lanes copy one row.
template <int LANES>
struct KvLocator {
  const char *entries;
  u32 entry_bytes;
  int entry, first_token;
  NumberedRows keys, values;

  INLINE KvLocator(const ServingParams &p, const WorkTile &work)
      : entry(work.sequence.kv_entry), first_token(work.sequence.kv_start) {
    const PageTable &table = p.seqs.table;
    const int bytes = table.entries.wide ? 8 : 4;
    entries = static_cast<const char *>(table.entries.data) + work.sequence.number * table.row_stride * bytes;
    entry_bytes = int(table.entries.stride) * bytes;
    keys = {p.k.data + work.unit * p.k.head_stride, p.k.unit};
    values = {p.v.data + work.unit * p.v.head_stride, p.v.unit};
  }

  INLINE KvRow find(const ServingParams &p, KvBlock block) const {
    return find(p, block, block.first + GatherLayout<BLOCK, LANES>::row_to_find());
  }

  INLINE KvRow find(const ServingParams &p, KvBlock block, int key) const {
    const int size = p.seqs.table.size, number = quotient(key, size, p.page_inverse);
    KvRow place = {block.has(key) ? u32(first_token + key - number * size) : NO_ROW, entry, 0};
    const int *const words = reinterpret_cast<const int *>(entries + u64(u32(number)) * entry_bytes);
    if (size && block.has(key)) place.page = __ldg(words);
    if (int(p.seqs.table.entries.wide) && block.has(key)) place.upper_half = __ldg(words + 1);
    return place;
  }
};
