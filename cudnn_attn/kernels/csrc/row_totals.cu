// Prepares a backward's rows whose LSE is too large for fp32 to hold its last term, the log of the row's sum.
//
// Such a row's LSE becomes its largest score, and its dout and dlse are divided by that sum instead.

#include "mask_source.cuh"
#include "program.cuh"

#ifdef PROGRAM
constexpr bool HAS_PROGRAM = true;
#else
constexpr bool HAS_PROGRAM = false;
#endif

struct Totals {
  Rows q, k, dout, lse, dlse;     // the last three are rewritten. `dlse` may be null
  Rows bias;                      // may be null
  i64 q_step, k_step, bias_step;  // bytes along their last axes
  i64 format, bias_format;
  i64 batches, heads, group, d, d_v;
  Band band;
  SeqlenInfo seqs;
  const int *starts_q, *lens_q, *starts_kv, *lens_kv;  // clamped; null in a dense batch
  const float *slopes;                                 // contiguous, or null
  i64 slopes_stride, origin;
  float scale, bias_scale, softcap;
  i64 caps_weights;  // the backward works in base 2, and lets no weight exceed 1
  MaskSource mask;   // may be null
  Program program;
};

enum : i64 { BF16, F16, F32 };

__device__ float number_at(const char *at, i64 format) {
  return format == F32 ? *(const float *)at : ((const Elements<1> *)at)->get(0, format == BF16);
}

__device__ char *row_of(const Rows &x, i64 entry, i64 token, i64 head) {
  return x.data + entry * x.batch_stride + token * x.token_stride + head * x.head_stride;
}

// On a whole warp, whose lanes take a key each.
__device__ void renormalise(const Totals &p, i64 entry, i64 head, i64 token) {
  const bool packed = p.seqs.q.packed;
  const i64 lane = threadIdx.x % 32,
            sequence = packed ? last_at_most(p.starts_q, p.seqs.count, token) : entry;
  const i64 query = token - (p.starts_q ? p.starts_q[sequence] : 0),
            queries = p.lens_q ? p.lens_q[sequence] : p.seqs.q.rows;
  const i64 first_key = p.starts_kv ? p.starts_kv[sequence] : 0,
            keys = p.lens_kv ? p.lens_kv[sequence] : p.seqs.kv.rows;
  char *const dout = row_of(p.dout, entry, token, head);
  float *const lse = (float *)row_of(p.lse, entry, token, head), *const dlse = (float *)row_of(p.dlse, entry,
                                                                                               token, head);
  const i64 size = p.format == F32 ? 4 : 2;
  bool matters = p.dlse.data && *dlse != 0;
  for (i64 i = lane; i < p.d_v; i += 32) matters |= number_at(dout + i * size, p.format) != 0;
  if (query < 0 || query >= queries || !__any_sync(~0u, matters)) return;

  const float given = *lse;
  const bool needs_dots =
      HAS_PROGRAM || (!p.caps_weights && given > -0x1p40f);  // beyond that, a bias absorbs any logit
  const i64 diagonal = query + (p.band.per_sequence_offset ? keys - queries : 0);
  const char *const q = row_of(p.q, entry, token, head), *const bias = row_of(p.bias, sequence, query, head);
  const float slope = p.slopes ? p.slopes[sequence * p.slopes_stride + head] : 0;
  float top = HIDDEN, total = 0;
  for (i64 key = lane; key < min(keys, diagonal + p.band.high + 1); key += 32) {
    if (key < diagonal + p.band.low && key >= p.band.sinks) continue;
    if (p.mask.data && !p.mask.shows(p.mask.planes.of(sequence, head), query, key)) continue;
    float score = 0;
    if (needs_dots) {
      const char *const k =
          row_of(p.k, packed ? 0 : p.seqs.kv_entry(sequence, false), first_key + key, head / p.group);
      for (i64 i = 0; i < p.d; ++i)
        score += number_at(q + i * p.q_step, p.format) * number_at(k + i * p.k_step, p.format);
      score *= p.scale;
      if (p.softcap) score = p.softcap * tanhf(score / p.softcap);
      score -= slope * abs(key - diagonal - p.origin);
    }
    if (p.bias.data) score += __fmul_rn(number_at(bias + key * p.bias_step, p.bias_format), p.bias_scale);
    if (score != HIDDEN) score = evaluate(p.program, score, sequence, head, query, key).value;
    if (score == HIDDEN) continue;
    const float highest = fmaxf(top, score);
    total = total * __expf(top - highest) + __expf(score - highest);
    top = highest;
  }
  float highest = top;
  for (int step = 16; step; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, step));
  total = top == HIDDEN ? 0 : total * __expf(top - highest);
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  if (!(fabsf(highest - given) <= 32 - given * 0x1p-20f)) return;  // the LSE is over other keys too

  for (i64 i = lane; i < p.d_v; i += 32) {
    const float share = number_at(dout + i * size, p.format) / total;
    if (p.format == F32)
      ((float *)dout)[i] = share;
    else
      ((Elements<1> *)dout)[i].set(0, p.format == BF16, share);
  }
  if (lane) return;
  // The change of base rounds, so an LSE that is a little too low gives the largest scores a weight of
  // exactly 1.
  *lse = p.caps_weights ? highest * (1 + 0x1p-20f) : highest;
  if (p.dlse.data) *dlse /= total;
}

// A thread looks at one row's LSE, and its warp mends the rows that need it.
extern "C" __global__ void __launch_bounds__(THREADS) row_totals(const __grid_constant__ Totals p) {
  const i64 rows = p.seqs.q.rows, own = (i64)blockIdx.x * THREADS + threadIdx.x;
  const float lse = own < p.batches * p.heads * rows ? ((const float *)p.lse.data)[own] : 0;
  const float least = p.caps_weights ? -0x1p26f : -0x1p16f;
  for (unsigned lanes = __ballot_sync(~0u, lse < least && lse != HIDDEN); lanes; lanes &= lanes - 1) {
    const i64 row = own - threadIdx.x % 32 + __ffs(lanes) - 1;
    renormalise(p, row / rows / p.heads, row / rows % p.heads, row % rows);
  }
}
