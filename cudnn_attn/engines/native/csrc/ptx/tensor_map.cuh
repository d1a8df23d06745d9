// A CUtensorMap. It is plain data, so every architecture can have the same params.

#pragma once

#include "base.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};
