// Dropout on a fragment whose rows are along AXIS. Its first row and column are multiples of 16.
//
// The forward zeroes P after the row sum has taken it, and applies the gain in its epilogue. The backward
// does the same for dV, and scales dP before it subtracts delta.

#pragma once

#include "../schedule/work_tile.cuh"

INLINE float dropout_gain(const Params &p) { return HAS_DROPOUT ? p.extras.dropout.gain : 1; }

template <Axis AXIS>
struct Dropout {
  const DropoutParams &params;
  Draws draws;  // from this thread's first row and column on

  INLINE Dropout(const Params &p, const WorkTile &work, int row) : params(p.extras.dropout) {
    if (!HAS_DROPOUT) return;
    draws = Draws(params, work.sequence.number);
    (AXIS == QUERIES ? draws.queries : draws.keys) += row + thread_row();
    (AXIS == QUERIES ? draws.keys : draws.queries) += thread_column();
  }

  // The word that has register `i`'s bit. Four registers share each call of the generator.
  INLINE u32 word(int head, int first, int i) const {
    const int column = first + (column_of(i) & ~8);
    const uint2 four = draws.kept(params, head, AXIS == QUERIES ? 0 : column, AXIS == QUERIES ? column : 0);
    return (AXIS == QUERIES ? half_of(i) : column_of(i) & 8) ? four.y : four.x;
  }
  static constexpr bool is_in_bit_31(int i) { return AXIS == QUERIES ? column_of(i) & 8 : half_of(i); }

  // The columns start at token `first`.
  INLINE void zero(u32 (&probs)[BLOCK / 4], int head, int first) const {
    UNROLL
    for (int i = 0; i < BLOCK / 2 * HAS_DROPOUT; i += 2)
      probs[i / 2] &= prmt(word(head, first, i), word(head, first, i + 1), is_in_bit_31(i) ? 0xffbb : 0xdd99);
  }

  INLINE void scale(float (&dprobs)[BLOCK / 2], int head, int first) const {
    UNROLL
    for (int i = 0; i < BLOCK / 2 * HAS_DROPOUT; ++i) {
      const u32 kept = prmt(word(head, first, i), 0, is_in_bit_31(i) ? 0xbbbb : 0x9999);
      dprobs[i] *= __uint_as_float(kept & __float_as_uint(params.gain));
    }
  }
};
