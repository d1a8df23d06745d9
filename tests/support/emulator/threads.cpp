// Runs a grid on one CPU thread: a CTA at a time, with a fiber for each of its threads.
//
// A warp runs until a barrier stops it, and the warps' order alternates between CTAs. So a missing barrier
// shows as a wrong result.

#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 17;

struct Copy {
  char *to;
  const void *from;
  int group;
};

struct Thread {
  enum { RUNNING, AT_COLLECTIVE, AT_BARRIER, ENDED } state;
  jmp_buf resume;
  void (*operation)(void **);
  int barrier, groups;
  bool vote;
  std::deque<Copy> copies;
};

struct Barrier {
  int arrived, expected;
  bool vote;
};

Thread threads[MOST_THREADS];
void *given[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
alignas(1024) char shared[227 * 1024];
Barrier barriers[16];
jmp_buf scheduler, launcher;
const char *failure;
void (*kernel)(const void *);
const void *params;
int count, alive, fibers;
unsigned shared_bytes;

Thread &own() { return threads[threadIdx.x]; }

void yield() {
  if (!_setjmp(own().resume)) _longjmp(scheduler, 1);
}

void release_if_full(int number) {
  Barrier &barrier = barriers[number];
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : alive)) return;
  for (int i = 0; i < count; ++i) {
    if (threads[i].state != Thread::AT_BARRIER || threads[i].barrier != number) continue;
    threads[i].state = Thread::RUNNING;
    threads[i].vote = barrier.vote;
  }
  barrier = {};
}

void fiber() {
  for (;;) {
    yield();
    kernel(params);
    own().state = Thread::ENDED;
    --alive;
    release_if_full(0);
  }
}

[[gnu::noinline]] void make_fiber(int number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number], 0, STACK_BYTES};
  makecontext(&context, fiber, 0);
  threadIdx.x = number;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(int number) {
  threadIdx.x = number;
  if (!_setjmp(scheduler)) _longjmp(own().resume, 1);
}

// Returns whether it got any further.
bool run_warp(int first) {
  for (bool moved = false;;) {
    int together = 0;
    for (int i = first; i < first + 32; ++i) {
      if (threads[i].state == Thread::RUNNING) {
        resume(i);
        moved = true;
      }
      together += threads[i].state == Thread::AT_COLLECTIVE && threads[i].operation == threads[first].operation;
    }
    if (together < 32) return moved;
    threads[first].operation(given + first);
    for (int i = first; i < first + 32; ++i) threads[i].state = Thread::RUNNING;
  }
}

void run_cta() {
  memset(shared, 0xff, shared_bytes);
  for (Barrier &barrier : barriers) barrier = {};
  for (int i = 0; i < count; ++i) {
    threads[i].state = Thread::RUNNING;
    threads[i].copies.clear();
  }
  for (alive = count; alive;) {
    bool moved = false;
    for (int i = 0; i < count; i += 32) moved |= run_warp(blockIdx.x % 2 ? count - 32 - i : i);
    if (!moved) fail("a barrier or a warp collective waits for threads that never come");
  }
}

}  // namespace

void fail(const char *message) {
  failure = message;
  fibers = 0;
  _longjmp(launcher, 1);
}

void collective(void *own_part, void (*operation)(void **)) {
  given[threadIdx.x] = own_part;
  own().operation = operation;
  own().state = Thread::AT_COLLECTIVE;
  yield();
}

bool barrier(int number, int expected, bool waits, bool vote) {
  barriers[number] = {barriers[number].arrived + 1, expected, barriers[number].vote || vote};
  own().state = waits ? Thread::AT_BARRIER : Thread::RUNNING;
  own().barrier = number;
  release_if_full(number);
  if (waits) yield();
  return own().vote;
}

char *smem(unsigned address, unsigned bytes) {
  if (address % bytes || address >= shared_bytes) fail("an address in smem is misaligned or out of bounds");
  return shared + address;
}

void copy_later(char *to, const void *from) {
  if (reinterpret_cast<size_t>(from) % 16) fail("the source of a cp.async is misaligned");
  memset(to, 0xff, 16);
  own().copies.push_back({to, from, own().groups});
}

void commit_copies() { ++own().groups; }

void await_copies(int pending) {
  for (auto &copies = own().copies; !copies.empty() && copies[0].group < own().groups - pending; copies.pop_front())
    copies[0].from ? memcpy(copies[0].to, copies[0].from, 16) : memset(copies[0].to, 0, 16);
}

// `config` is a CUlaunchConfig. Returns null, or what went wrong.
extern "C" const char *launch(const unsigned *config, void (*entry)(const void *), const void *argument) {
  gridDim = {config[0], config[1]};
  count = config[3];
  shared_bytes = config[6];
  kernel = entry;
  params = argument;
  if (_setjmp(launcher)) return failure;
  while (fibers < count) make_fiber(fibers++);
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_cta();
  }
  return nullptr;
}

}  // namespace emulator
