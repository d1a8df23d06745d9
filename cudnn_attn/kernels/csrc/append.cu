// Writes new keys and values into a cache, and applies RoPE to keys and queries.

#include "numbers.cuh"

struct Operand {
  Rows source, to;  // with no addresses
  i64 heads, d;
  Dtype from_dtype, to_dtype;
};

struct Angles {
  i64 positions, pairs, interleaved;
  Dtype dtype;
};

// An FP8 cache's. `data` may be null.
struct Scale {
  float *data;
  i64 page_stride, token_stride, head_stride;
  i64 is_by_token;  // then it is found and written, and else it is read
};

struct Append {
  struct {
    Operand operands[3];  // k, v and q
    Angles angles;
  } layout;
  SeqlenInfo seqs;
  Column slots;  // each token's, which may be absent
  struct {
    Fault length, slot, position;
  } faults;
  char *k_cache, *v_cache, *rotated;
  const char *k, *v, *q;
  const void *cos, *sin;  // contiguous (positions, pairs); null with no RoPE
  Scale scales[2];        // of k and v
};

// A CTA finds where one new token goes, and each of its warps moves one head.
extern "C" __global__ void __launch_bounds__(THREADS) append_kv(const __grid_constant__ Append p) {
  __shared__ i64 found[5];  // the sequence, the position, the cache's row and room, and the length
  const i64 batch = blockIdx.x / p.seqs.q.rows, row = blockIdx.x % p.seqs.q.rows;
  if (threadIdx.x == 0) found[0] = -1;
  __syncthreads();
  SeqlenSide whole = p.seqs.kv;  // its spans are all the slots that a sequence has
  whole.lens.data = nullptr;
  const i64 past = p.seqs.q.packed ? p.seqs.count : batch + 1;
  int carry_q = 0, carry_kv = 0;
  for (i64 base = p.seqs.q.packed ? 0 : batch; base < past; base += THREADS) {
    const i64 i = base + threadIdx.x;
    const Span q = p.seqs.q.span(i, past, carry_q), room = whole.span(i, past, carry_kv, q.len);
    if (q.start <= row && row < q.start + q.len) {
      // An unclamped length, so that what overflows is dropped and moves onto no other slot.
      const i64 length = clamp(p.seqs.kv.lens.at(i, room.len), -(1LL << 40), 1LL << 40);
      found[0] = i;
      found[1] = length - q.len + row - q.start;
      found[2] = room.start;
      found[3] = room.len;
      found[4] = length;
    }
  }
  __syncthreads();

  int which = 0;
  i64 head = blockIdx.y * (THREADS / 32) + threadIdx.x / 32;
  while (which < 3 && head >= p.layout.operands[which].heads) head -= p.layout.operands[which++].heads;
  if (which == 3) return;
  const Operand &x = p.layout.operands[which];
  const bool real = found[0] >= 0;
  const i64 position = real ? found[1] : 0;
  i64 entry = batch, slot = row;
  if (which < 2) {
    if (!real) return;
    if (p.slots.data) {
      const i64 given = p.slots.at(blockIdx.x, 0),
                size = p.seqs.table.size ? p.seqs.table.size : p.seqs.kv.rows;
      if (given < 0) return;
      if (given >= size * p.seqs.table.pages) return p.faults.slot.report(given, blockIdx.x);
      entry = given / size;
      slot = given % size;
    } else if (position < 0 || position >= found[3]) {
      if (found[4]) p.faults.length.report(found[4], found[0]);  // a length of 0 marks an idle row
      return;
    } else if (p.seqs.table.size) {
      entry = p.seqs.table.given(found[0], position / p.seqs.table.size);
      slot = position % p.seqs.table.size;
    } else {
      entry = p.seqs.kv.packed ? 0 : p.seqs.kv_batch_index.at(found[0], found[0]);
      slot = found[2] + position;
    }
    if (p.seqs.table.checked(entry, found[0]) != entry) return;
  }
  const char *const from = (which == 0   ? p.k
                            : which == 1 ? p.v
                                         : p.q) +
                           batch * x.source.batch_stride + row * x.source.token_stride +
                           head * x.source.head_stride;
  char *const to = (which == 0   ? p.k_cache
                    : which == 1 ? p.v_cache
                                 : p.rotated) +
                   entry * x.to.batch_stride + slot * x.to.token_stride + head * x.to.head_stride;

  const Angles &a = p.layout.angles;
  const int pairs = which == 1 ? 0 : a.pairs;
  if (which == 0 && pairs && (position < 0 || position >= a.positions)) p.faults.position.report(position);
  const i64 angles = clamp(position, 0, a.positions - 1) * pairs;
  const auto element = [&](int e) {
    const float own = real && e < x.d ? read(from, e, x.from_dtype) : 0;
    if (!real || e >= 2 * pairs) return own;
    const bool second = a.interleaved ? e % 2 : e >= pairs;
    const int step = a.interleaved ? 1 : pairs, pair = a.interleaved ? e / 2 : e - second * pairs;
    const float other = read(from, second ? e - step : e + step, x.from_dtype);
    return own * read(p.cos, angles + pair, a.dtype) +
           (second ? other : -other) * read(p.sin, angles + pair, a.dtype);
  };
  float scale = 1;
  if (const Scale &given = p.scales[which % 2]; which < 2 && given.data) {
    float *const at =
        given.data + entry * given.page_stride + slot * given.token_stride + head * given.head_stride;
    if (given.is_by_token) {
      float most = 0;
      for (int e = threadIdx.x % 32; e < x.d; e += 32) {
        if (const float size = fabsf(element(e)); isfinite(size)) most = fmaxf(most, size);
      }
      for (int step = 1; step < 32; step *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, step));
      scale = fmaxf(most / 448, 0x1p-60f);
      if (threadIdx.x % 32 == 0) *at = scale;
    } else {
      scale = *at;
    }
  }
  const float over = 1 / scale;
  for (int first = threadIdx.x % 32; first < x.d; first += 4 * 32) {
    float held[4];  // so that four reads are under way before the first write
#pragma unroll
    for (int n = 0; n < 4; ++n) held[n] = element(first + 32 * n);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (first + 32 * n < x.d) write(to, first + 32 * n, x.to_dtype, held[n] * over);
    }
  }
}

// The same for 16-bit tokens that have only their slots, whose rows are aligned to 8 elements. A CTA takes
// one token, and a thread 8 elements at a time.
extern "C" __global__ void __launch_bounds__(THREADS) scatter_kv(const __grid_constant__ Append p) {
  const i64 given = p.slots.at(blockIdx.x, 0);
  if (given < 0) return;
  if (given >= p.seqs.kv.rows * p.seqs.table.pages) return p.faults.slot.report(given, blockIdx.x);
  const i64 entry = given / p.seqs.kv.rows, slot = given - entry * p.seqs.kv.rows;
  const unsigned rows = p.seqs.q.rows, batch = blockIdx.x / rows, row = blockIdx.x - batch * rows;
  const unsigned of_k = p.layout.operands[0].heads * p.layout.operands[0].d,
                 of_v = p.layout.operands[1].heads * p.layout.operands[1].d;
  for (unsigned i = 8 * threadIdx.x; i < of_k + of_v; i += 8 * THREADS) {
    const bool is_v = i >= of_k;
    const Operand &x = p.layout.operands[is_v];
    const unsigned head = (i - is_v * of_k) / unsigned(x.d), column = i - is_v * of_k - head * unsigned(x.d);
    const Elements<8> eight = *reinterpret_cast<const Elements<8> *>(
        (is_v ? p.v : p.k) + batch * x.source.batch_stride + row * x.source.token_stride +
        head * x.source.head_stride + 2 * column);
    char *const to = (is_v ? p.v_cache : p.k_cache) + entry * x.to.batch_stride + slot * x.to.token_stride +
                     head * x.to.head_stride;
    if (x.to_dtype != E4M3) {
      *reinterpret_cast<Elements<8> *>(to + 2 * column) = eight;
      continue;
    }
    const Scale &scale = p.scales[is_v];
    const float over = scale.data ? 1 / scale.data[head * scale.head_stride] : 1;
    unsigned words[2] = {};
#pragma unroll
    for (int e = 0; e < 8; ++e)
      words[e / 4] |= encode(eight.get(e, x.from_dtype == BF16) * over, E4M3) << e % 4 * 8;
    *reinterpret_cast<uint2 *>(to + column) = {words[0], words[1]};
  }
}
