// Row-wise passes over an attention output and its LSE. Eight lanes share each head of each row.

#include "common.cuh"

#define LANES 8

// A contiguous output, as rows of `d` elements over three outer axes.
struct Output {
  i64 rows, middle, inner, d, bf16;
};

// A number for each of those rows. The strides are in elements.
struct Statistic {
  float *data;
  i64 outer, middle, inner;

  __device__ float &at(const Output &o, i64 row) const {
    const i64 above = row / o.inner;
    return data[above / o.middle * outer + above % o.middle * middle + row % o.inner * inner];
  }
};

struct Merge {
  Output o;
  i64 wide;  // `out` is in fp32
  void *out;
  const short *other;  // null for values of 0
  Statistic lse, other_lse;
};

template <int N>
struct alignas(4 * N) Floats {
  float values[N];
  __device__ float get(int i, bool) const { return values[i]; }
  __device__ void set(int i, bool, float x) { values[i] = x; }
};

// A part with no share reaches nothing, whatever it holds.
template <template <int> typename Sums, int N>
__device__ void mix(const Merge &p, i64 row, float mine, float theirs) {
  Sums<N> *const out = (Sums<N> *)p.out + row * (p.o.d / N);
  for (int i = threadIdx.x % LANES; i < p.o.d / N; i += LANES) {
    Sums<N> x = {};
    Elements<N> y = {};
    if (mine != 0) x = out[i];
    if (p.other && theirs != 0) y = ((const Elements<N> *)(p.other + row * p.o.d))[i];
#pragma unroll
    for (int e = 0; e < N; ++e) {
      x.set(e, p.o.bf16, x.get(e, p.o.bf16) * mine + y.get(e, p.o.bf16) * theirs);
    }
    out[i] = x;
  }
}

// Merges another part's output and LSE into these.
extern "C" __global__ void __launch_bounds__(THREADS) merge_states(const Merge p) {
  const i64 row = ((i64)blockIdx.x * THREADS + threadIdx.x) / LANES;
  float *const lse = row < p.o.rows ? &p.lse.at(p.o, row) : nullptr;
  const float a = lse ? *lse : HIDDEN, b = lse ? p.other_lse.at(p.o, row) : HIDDEN;
  __syncwarp();
  if (!lse || (b == HIDDEN && a != HIDDEN)) return;
  float mine = 0, theirs = 0;
  if (b != HIDDEN) {
    const float top = fmaxf(a, b), total = expf(a - top) + expf(b - top);
    mine = expf(a - top) / total;
    theirs = expf(b - top) / total;
    if (threadIdx.x % LANES == 0) *lse = top + logf(total);
  }
  if (p.wide && p.o.d % 4) return mix<Floats, 1>(p, row, mine, theirs);
  if (p.wide) return mix<Floats, 4>(p, row, mine, theirs);
  if (p.o.d % 8) return mix<Elements, 1>(p, row, mine, theirs);
  mix<Elements, 8>(p, row, mine, theirs);
}

struct SinkTerms {
  Output o;
  const short *out, *dout;
  Statistic terms, lse, dlse, sinks;  // `dlse.data` may be null
};

template <int N>
__device__ float dot(const SinkTerms &p, i64 row) {
  float sum = 0;
  for (int i = threadIdx.x % LANES; i < p.o.d / N; i += LANES) {
    const Elements<N> x = ((const Elements<N> *)(p.out + row * p.o.d))[i];
    const Elements<N> y = ((const Elements<N> *)(p.dout + row * p.o.d))[i];
#pragma unroll
    for (int e = 0; e < N; ++e) sum += x.get(e, p.o.bf16) * y.get(e, p.o.bf16);
  }
  return sum;
}

// Each row's part of the gradient of its head's sink logit.
extern "C" __global__ void __launch_bounds__(THREADS) sink_terms(const SinkTerms p) {
  const i64 row = ((i64)blockIdx.x * THREADS + threadIdx.x) / LANES;
  float delta = row >= p.o.rows ? 0 : p.o.d % 8 ? dot<1>(p, row) : dot<8>(p, row);
  for (int step = 1; step < LANES; step *= 2) delta += __shfl_xor_sync(~0u, delta, step);
  if (row >= p.o.rows || threadIdx.x % LANES) return;
  const float lse = p.lse.at(p.o, row), dlse = p.dlse.data ? p.dlse.at(p.o, row) : 0;
  p.terms.at(p.o, row) = lse == HIDDEN ? 0 : expf(p.sinks.at(p.o, row) - lse) * (dlse - delta);
}
