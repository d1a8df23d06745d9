// The two kernels around a ragged cuDNN launch.

#include "common.cuh"

enum Follows : i64 { QUERIES, KEYS, INDEXED_KEYS };

struct Offsets {
  Follows follows;
  i64 batch_stride, token_stride;
};

enum SpanRow { LENS_Q, LENS_KV, STARTS_Q, BEGIN_Q, END_Q, BEGIN_KV, END_KV };

struct Prepare {
  int *spans;      // a row for each SpanRow
  i64 *offsets;    // a row for each tensor
  i64 pitch;       // the length of a row of either, in 64-bit words
  i64 declared;    // the graph's sequences, of which those past `seqs.count` are empty
  i64 skip_up_to;  // sequences with no more queries than this are left to another launch
  i64 longest_first;
  i64 cut_front;  // a sequence starts at the first key that some query sees
  Band band;
  SeqlenInfo seqs;
  i64 tensor_count;
  Offsets tensors[9];
};

// Turns the caller's lengths into cuDNN's lengths and ragged offsets, and finds the rows that take
// part: the queries that see some key, and the keys that some query sees. One CTA runs it.
extern "C" __global__ void __launch_bounds__(THREADS) prepare_ragged(const Prepare p) {
  int carry_q = 0, carry_kv = 0;
  for (i64 base = 0; base <= p.declared; base += THREADS) {
    const i64 i = base + threadIdx.x;
    Span q = p.seqs.q.span(i, p.seqs.count, carry_q), kv = p.seqs.kv.span(i, p.seqs.count, carry_kv, q.len);
    const i64 indexed = i < p.seqs.count ? p.seqs.kv_entry(i, q.len) : p.seqs.table.pages;

    const i64 shift = p.band.per_sequence_offset ? kv.len - q.len : 0, low = p.band.low + shift,
              high = p.band.high + shift;
    i64 begin_q = max(0LL, -high), end_q = min(q.len, kv.len - low);
    i64 begin_kv = max(0LL, low), end_kv = min(kv.len, q.len + high);
    if (begin_q >= end_q || begin_kv >= end_kv || q.len <= p.skip_up_to) {
      q.len = kv.len = begin_q = end_q = begin_kv = end_kv = 0;
    }
    // Keys that no query sees are left unread, where that moves no diagonal.
    if (!p.band.per_sequence_offset) kv.len = end_kv;
    if (p.cut_front) {
      kv.start += begin_kv;
      kv.len -= begin_kv;
      end_kv -= begin_kv;
      begin_kv = 0;
    }
    i64 slot = i;
    if (p.longest_first && p.seqs.count <= THREADS && base == 0) {
      __shared__ i64 sizes[THREADS];
      const i64 size = sizes[i] = q.len + kv.len;
      __syncthreads();
      if (i < p.seqs.count) {
        slot = 0;
        for (int j = 0; j < p.seqs.count; ++j) slot += sizes[j] > size || (sizes[j] == size && j < i);
      }
    }
    if (i > p.declared) continue;
    int *spans = p.spans + i;
    const i64 pitch = 2 * p.pitch;
    p.spans[LENS_Q * pitch + slot] = q.len;
    p.spans[LENS_KV * pitch + slot] = kv.len;
    spans[STARTS_Q * pitch] = q.start;
    spans[BEGIN_Q * pitch] = q.start + begin_q;
    spans[END_Q * pitch] = q.start + end_q;
    spans[BEGIN_KV * pitch] = kv.start + begin_kv;
    spans[END_KV * pitch] = kv.start + end_kv;

    const i64 batch = min(i, p.seqs.count);
#pragma unroll
    for (int t = 0; t < 9; ++t) {
      if (t >= p.tensor_count) break;
      const Offsets tensor = p.tensors[t];
      p.offsets[t * p.pitch + slot] =
          (tensor.follows == INDEXED_KEYS ? indexed : batch) * tensor.batch_stride +
          (tensor.follows == QUERIES ? q.start : kv.start) * tensor.token_stride;
    }
  }
}

struct Move {
  Rows to, origin;
  i64 packed, batches, rows, heads;  // of `to`
  i64 chunks;                        // 16-byte pieces in a head, or 0 for an LSE's one float
  const int *begin, *end;            // each sequence's rows in `to`; a null `begin` means 0
  const int *source;                 // the row of `origin` that goes to `begin`
  i64 count, hidden_lse;
};

struct Moves {
  Move moves[4];
};

constexpr int ROWS_PER_BLOCK = 64;

// Writes the rows outside every sequence: zeros, or `hidden_lse` infinities. With an `origin`, it also
// copies the rows inside; without one it leaves them as they are.
extern "C" __global__ void __launch_bounds__(THREADS) move_rows(const __grid_constant__ Moves all) {
  const Move &m = all.moves[blockIdx.y];
  const i64 first = (i64)blockIdx.x * ROWS_PER_BLOCK;
  const int rows = clamp(m.batches * m.rows - first, 0, ROWS_PER_BLOCK);
  __shared__ char *to[ROWS_PER_BLOCK];
  __shared__ const char *from[ROWS_PER_BLOCK];

  char *target = nullptr;
  if (threadIdx.x < rows) {
    const i64 batch = (first + threadIdx.x) / m.rows, row = (first + threadIdx.x) % m.rows;
    const i64 sequence = m.packed ? last_at_most(m.begin, m.count, row) : batch;
    const i64 begin = m.begin ? m.begin[sequence] : 0;
    const bool inside = begin <= row && row < m.end[sequence];
    const char *origin = nullptr;
    if (inside && m.origin.data) {
      origin = m.origin.data + sequence * m.origin.batch_stride +
               (m.source[sequence] + row - begin) * m.origin.token_stride;
    }
    if (origin || !inside) target = m.to.data + batch * m.to.batch_stride + row * m.to.token_stride;
    to[threadIdx.x] = target;
    from[threadIdx.x] = origin;
  }
  if (!__syncthreads_or(target != nullptr)) return;

  const int heads = m.heads, chunks = m.chunks;
  if (chunks == 0) {
    const float infinity = __int_as_float(0x7f800000), hidden = m.hidden_lse * infinity;
    const bool by_row = m.to.token_stride == sizeof(float);
    for (int i = threadIdx.x; i < rows * heads; i += THREADS) {
      const int row = by_row ? i % rows : i / heads, head = by_row ? i / rows : i % heads;
      if (!to[row]) continue;
      const float lse = from[row] ? *(const float *)(from[row] + head * m.origin.head_stride) : hidden;
      *(float *)(to[row] + head * m.to.head_stride) = lse == -infinity ? hidden : lse;
    }
    return;
  }
  for (int row = threadIdx.x / 32; row < rows; row += THREADS / 32) {
    uint4 *const into = (uint4 *)to[row];
    const uint4 *const origin = (const uint4 *)from[row];
    if (!into) continue;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < heads * chunks; i += 32) {
      const int head = i / chunks, chunk = i % chunks;
      into[head * (m.to.head_stride / 16) + chunk] =
          origin ? __ldg(origin + head * (m.origin.head_stride / 16) + chunk) : uint4{};
    }
  }
}
