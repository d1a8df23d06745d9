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
  const void *cos, *sin;               // contiguous (positions, pairs); null with no RoPE
  const float *k_scale, *v_scale;      // of an FP8 cache; may be null
  i64 k_scale_stride, v_scale_stride;  // from head to head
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
  const float *const scale = which == 0 ? p.k_scale : which == 1 ? p.v_scale : nullptr;
  const float over = scale ? 1 / scale[head * (which == 0 ? p.k_scale_stride : p.v_scale_stride)] : 1;
  for (int first = threadIdx.x % 32; first < x.d; first += 4 * 32) {
    float held[4];  // so that four reads are under way before the first write
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int e = first + 32 * n;
      held[n] = real && e < x.d ? read(from, e, x.from_dtype) : 0;
      if (!real || e >= 2 * pairs) continue;
      const bool second = a.interleaved ? e % 2 : e >= pairs;
      const int step = a.interleaved ? 1 : pairs, pair = a.interleaved ? e / 2 : e - second * pairs;
      const float other = read(from, second ? e - step : e + step, x.from_dtype);
      held[n] = held[n] * read(p.cos, angles + pair, a.dtype) +
                (second ? other : -other) * read(p.sin, angles + pair, a.dtype);
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (first + 32 * n < x.d) write(to, first + 32 * n, x.to_dtype, held[n] * over);
    }
  }
}
