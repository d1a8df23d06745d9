// What the blocks of a one-pass backward tell one another. backward.py reserves its memory.

#pragma once

#include "params.cuh"

struct Progress {
  u32 items, preparations;  // tickets that have been drawn
  struct alignas(8) OfHeads {
    u32 prepared;  // shares of their queries
    u32 done;      // the same, and the items whose terms are in dq's sums, once for each consumer
  };
  alignas(128) OfHeads of_heads[1];  // for each sequence and head. A group uses that of its first head

  INLINE static Progress &of(const Params &p) { return *reinterpret_cast<Progress *>(p.counter); }
};
