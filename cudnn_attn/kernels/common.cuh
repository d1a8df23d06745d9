// What every kernel file starts with. A kernel takes one struct, which Python fills word by word,
// so every field is 64 bits wide and the two files list them in the same order.

using i64 = long long;

__device__ i64 clamp(i64 x, i64 least, i64 most) { return max(least, min(x, most)); }

// A 1-D int32 or int64 tensor, which is absent when `data` is null.
struct Column {
  const void *data;
  i64 stride, wide;

  __device__ i64 at(i64 i, i64 absent) const {
    if (!data) return absent;
    return wide ? ((const i64 *)data)[i * stride] : ((const int *)data)[i * stride];
  }
};

// The last of `count` ascending values that is at most `x`, or 0 if none is.
__device__ i64 last_at_most(const int *values, i64 count, i64 x) {
  i64 found = 0;
  while (count - found > 1) {
    const i64 middle = (found + count) / 2;
    (values[middle] <= x ? found : count) = middle;
  }
  return found;
}
