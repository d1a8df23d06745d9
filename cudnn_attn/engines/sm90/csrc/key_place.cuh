// Finds keys in a cache, through its page table if it has one.

#pragma once

#include "gather.cuh"
#include "packed_tile.cuh"

// The key of a block that this lane finds. Its page is asked for a block ahead, so `in` need not wait.
struct KeyPlace {
  int token;  // or -1
  int page, upper_half;

  KeyPlace() = default;
  INLINE KeyPlace(const ServingParams &p, const Work &work, KeyBlock block) : page(work.sequence.kv_entry), upper_half(0) {
    const PageTable &table = p.seqs.table;
    const int key = block.first + Loading<BLOCK>().row_to_find();
    token = key >= block.past ? -1 : table.size ? key & int(table.size - 1) : work.sequence.kv_start + key;
    if (token < 0 || !table.size) return;
    const i64 entry = work.sequence.number * table.row_stride + (key >> __popc(table.size - 1)) * table.entries.stride;
    const int *const words = static_cast<const int *>(table.entries.data) + (entry << table.entries.wide);
    page = __ldg(words);
    if (table.entries.wide) upper_half = __ldg(words + 1);
  }

  INLINE const char *in(const ServingParams &p, const Rows &cache, int head) const {
    const i64 given = p.seqs.table.entries.wide ? i64(upper_half) << 32 | u32(page) : page;
    const i64 offset = clamp(given, 0, p.seqs.table.pages - 1) * cache.batch_stride + token * cache.token_stride;
    return token < 0 ? nullptr : cache.data + offset + head * cache.head_stride;
  }
};
