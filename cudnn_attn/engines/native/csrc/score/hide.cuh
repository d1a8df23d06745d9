// Sets ranges of a fragment's columns to -inf.

#pragma once

#include "../common/fragment.cuh"

// In the thread's row `half`, the columns from `first` on.
template <int N>
INLINE void hide_from(float (&scores)[N], int half, int first) {
  first -= thread_column();
  UNROLL
  for (int i = 0; i < N; ++i) {
    if (half_of(i) == half && column_of(i) >= first) scores[i] = -INFINITE;
  }
}

template <int N>
INLINE void hide_between(float (&scores)[N], int half, int first, int past) {
  first -= thread_column();
  past -= thread_column();
  UNROLL
  for (int i = 0; i < N; ++i) {
    if (half_of(i) == half && column_of(i) >= first && column_of(i) < past) scores[i] = -INFINITE;
  }
}

template <int N>
INLINE void hide_before(float (&scores)[N], int half, int past) {
  past -= thread_column();
  UNROLL
  for (int i = 0; i < N; ++i) {
    if (half_of(i) == half && column_of(i) < past) scores[i] = -INFINITE;
  }
}
