// Dropout on a fragment whose rows are along AXIS. Its first query is a multiple of 16, and its first key
// even.
//
// The forward zeroes P after the row sum has taken it, and applies the gain in its epilogue. The backward
// does the same for dV, and scales dP before it subtracts delta.

#pragma once

#include "../schedule/work_tile.cuh"

INLINE float dropout_gain(const Params &p) { return HAS_DROPOUT ? p.extras.dropout.gain : 1; }

// Which of a block's weights a backward keeps. Pair `n` of the packed P has bit `n % 16` of a word's halves.
struct KeptBits {
  float gain;
  u32 words[(BLOCK + 63) / 64];

  INLINE void zero(u32 (&probs)[BLOCK / 4]) const {
    UNROLL
    for (int n = 0; n < BLOCK / 4 * HAS_DROPOUT; ++n)
      probs[n] &= prmt(words[n / 16] << 7 - n % 8, 0, n % 16 < 8 ? 0xaa88 : 0xbb99);
  }

  INLINE void scale(float (&dprobs)[BLOCK / 2]) const {
    UNROLL
    for (int bit = 0; bit < 32 * HAS_DROPOUT * ((BLOCK + 63) / 64);
         ++bit) {  // in this order, R2P tests several
      const int i = bit / 32 * 32 + bit % 16 * 2 + bit % 32 / 16;
      if (i >= BLOCK / 2) continue;
      if (!(words[bit / 32] >> bit % 32 & 1)) dprobs[i] = 0;
      dprobs[i] *= gain;
    }
  }
};

template <Axis AXIS>
struct Dropout {
  const DropoutParams &params;
  Draws draws;  // from this thread's first query and key on

  // When the rows are keys, the warp draws 8 x 8 matrices whose rows are queries, and transposes their bits.
  INLINE Dropout(const Params &p, const WorkTile &work, int row) : params(p.extras.dropout) {
    if (!HAS_DROPOUT) return;
    draws = Draws(params, work.sequence.number);
    (AXIS == QUERIES ? draws.queries : draws.keys) += row + warp_row();
    draws.queries += lane() / 4;
    draws.keys += thread_column();
  }

  // The draws for pair `n`, before any transposition. The columns start at token `first`.
  INLINE u32 of_pair(int head, int first, int n) const {
    const uint2 four = AXIS == QUERIES ? draws.of(head, 0, first + n / 2 * 8)
                                       : draws.of(head, first + n / 4 * 16, n % 2 * 8);
    return (AXIS == QUERIES ? n : n / 2) % 2 ? four.y : four.x;
  }

  INLINE void zero(u32 (&probs)[BLOCK / 4], int head, int first) const {
    static_assert(AXIS == QUERIES);
    UNROLL
    for (int n = 0; n < BLOCK / 4 * HAS_DROPOUT; ++n)
      probs[n] &= below_threshold(params, of_pair(head, first, n)) ^ params.flip;
  }

  INLINE KeptBits of_block(int head, int first) const {
    KeptBits found = {params.gain};
    if (!HAS_DROPOUT) return found;
    UNROLL
    for (int n = 0; n < BLOCK / 4; ++n)
      found.words[n / 16] |= below_threshold(params, of_pair(head, first, n)) & 0x10001 << n % 16;
    for (u32 &word : found.words) word = (AXIS == KEYS ? movmatrix(word) : word) ^ params.flip;
    return found;
  }
};
