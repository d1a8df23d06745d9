// What a kernel asks of threads.cpp.

#pragma once

struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, gridDim;

namespace emulator {

// Ends the launch, which returns this message.
[[noreturn]] void fail(const char *message);

// Once all of the warp's lanes are here, runs `operation` on what each has given.
void collective(void *own, void (*operation)(void **of_lanes));

// `threads` is 0 for the whole CTA. Returns whether any of them gave a `vote`.
bool barrier(int number, int threads, bool waits, bool vote = false);

// So many aligned bytes of dynamic smem.
char *smem(unsigned address = 0, unsigned bytes = 1);

// The 16 bytes hold NaN until the thread has waited for them. A null source gives zeros.
void copy_later(char *to, const void *from);
void commit_copies();
void await_copies(int pending);

}  // namespace emulator
