// Reads 16-byte words, and does nothing with them. No decode kernel can take less time.

struct Words {
  const uint4 *first;
  long long count;
  unsigned *sink;
};

extern "C" __global__ void __launch_bounds__(THREADS) only_read(const __grid_constant__ Words p) {
  uint4 words[DEPTH] = {};
  for (int i = 0; i < DEPTH; ++i) {
    const long long at = (blockIdx.x * (long long)DEPTH + i) * THREADS + threadIdx.x;
    if (at < p.count) words[i] = __ldcg(p.first + at);
  }
  unsigned sum = 0;
  for (const uint4 x : words) sum ^= x.x ^ x.y ^ x.z ^ x.w;
  if (sum == 0x9e3779b9) *p.sink = sum;  // so that the compiler keeps the loads
}
