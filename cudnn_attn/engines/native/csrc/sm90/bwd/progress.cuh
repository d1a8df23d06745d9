// The counters by which the fused backward's CTAs synchronise. backward.py reserves their memory.

#pragma once

#include "../../common/params.cuh"

struct Progress {
  u32 tiles, preprocessing;  // tickets taken so far
  struct alignas(8) OfHeads {
    u32 preprocessed;  // chunks
    u32 done;          // the same, plus each consumer's `FusedWork::credit` once its dQ has been reduced
  };
  alignas(128) OfHeads of_heads[1];  // for each sequence and head. A group uses that of its first head

  INLINE static Progress &of(const Params &p) { return *reinterpret_cast<Progress *>(p.counter); }
};
