// Clamps indices for PyTorch's indexing, and reports one that is out of range and used.

#include "common.cuh"

struct Indices {
  i64 *values;
  const bool *used;  // null if all are
  i64 count, least, most;
  Fault fault;
};

extern "C" __global__ void __launch_bounds__(THREADS) check_indices(const Indices p) {
  const i64 i = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (i >= p.count) return;
  const i64 given = p.values[i], safe = clamp(given, p.least, p.most);
  if (safe == given) return;
  p.values[i] = safe;
  if (!p.used || p.used[i]) p.fault.report(given, i);
}
