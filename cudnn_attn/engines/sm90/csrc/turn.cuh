// The turns of a block in a one-pass backward: a few chores, and then an item of keys.
//
// Before a group of heads has its first item, its queries are prepared: each row's statistics are found,
// and dq's sums are zeroed. After its last item, the sums are rounded into dq. As kernels of their own,
// these chores would leave the tensor cores idle while they waited for memory. Each item stands for an
// even share of its group's queries, so the tickets of the items also number the chores.
//
// A block waits only for tickets that a running block has drawn, so it needs no other block to start.

#pragma once

#include "key_item.cuh"
#include "progress.cuh"

// An item's share of the queries, and what is to be done with it.
struct alignas(16) Share {
  enum Duty { NONE, PREPARE, ROUND, ATTEND, ATTEND_ONCE_PREPARED } duty;
  int number, q_start, q_len, first_head;  // of the sequence and the group
  u32 first, past;                         // in blocks of queries of one head
  u32 count;                               // of the group's shares

  Share() = default;
  INLINE Share(const Params &p, const Work &work)
      : duty(NONE), number(work.sequence.number), q_start(work.sequence.q_start), q_len(work.sequence.q_len) {
    const KeyUnit unit(p, work);
    first_head = unit.head * p.problem.group, count = tiles_of<KEYS>(work.sequence, 128) * p.tiling.splits;
    const u32 blocks = ceil_div(q_len, BLOCK) * p.problem.group, size = ceil_div(blocks, count);
    first = (u32(work.start) / 128 * p.tiling.splits + unit.split) * size, past = min(first + size, blocks);
  }

  INLINE Progress::OfHeads &progress(const Params &p) const { return Progress::of(p).of_heads[number * p.problem.heads + first_head]; }

  // Calls `visit(queries, head, first row)` for each block, or for every `step`-th from `skipped` on.
  template <class Visit>
  INLINE void for_each_block(const Params &p, Visit visit, u32 skipped = 0, u32 step = 1) const {
    NO_UNROLL for (u32 i = first + skipped; i < past; i += step) {
      const u32 block = p.problem.over_group(i);
      const Work queries = {{number, 0, q_start, q_len}, p.problem.packed ? 0 : number};
      visit(queries, int(first_head + i - block * p.problem.group), int(block * BLOCK));
    }
  }
};

constexpr int CHORES = 3;
// A block prepares so many shares in one turn, and then none in as many turns less one. Blocks whose items are
// alike start their turns together, and would otherwise all wait for memory at once.
constexpr int PREPARATIONS = 2;

struct Turn : Work {
  Share shares[CHORES + 1];  // the last is the item's

  INLINE const Share &own() const { return shares[CHORES]; }
};

// Works out a block's turns, on a whole warp. That takes a thread microseconds, so each share has a lane.
// Any block may prepare a share. Each rounds its own shares, in their order, when it finds their group done.
struct TurnDrawer {
  const Params &p;
  const u32 count = count_items<KEYS>(p);
  u32 to_attend, to_round = blockIdx.x, preparations = 0, turns = blockIdx.x;
  bool needs_item = true;

  INLINE bool is_done() const { return !needs_item && to_attend >= count && to_round >= count; }

  // Returns whether the turn has any duty.
  INLINE bool draw(Turn &turn) {
    Progress &progress = Progress::of(p);
    const bool prepares = preparations < count && (!needs_item || ++turns % PREPARATIONS == 0);
    u32 ticket;
    if (lane() == 0 ? needs_item : lane() == 1 && prepares) {
      ticket = atomicAdd(lane() ? &progress.preparations : &progress.items, lane() ? PREPARATIONS : 1);
    }
    if (needs_item) to_attend = __shfl_sync(~0u, ticket, 0);
    if (prepares) preparations = __shfl_sync(~0u, ticket, 1) + PREPARATIONS;
    const bool rounds = lane() < CHORES - PREPARATIONS * prepares, attends = lane() == CHORES;
    ticket = rounds ? to_round + lane() * gridDim.x : attends ? to_attend : preparations - CHORES + lane();
    const bool exists = lane() <= CHORES && ticket < count;

    Share &share = turn.shares[min(lane(), CHORES)];
    const u32 *awaited = &progress.preparations;
    if (exists) {
      const Work work = item<KEYS>(p, ticket);
      share = Share(p, work);
      if (attends) static_cast<Work &>(turn) = work;
      awaited = rounds ? &share.progress(p).done : &share.progress(p).prepared;
    } else if (attends) {
      turn.start = 0;
    }
    const u32 reached = published(awaited), drawn = __shfl_sync(~0u, reached, 31);
    // An item that no query sees ends without waiting for its group's shares, so a rounding must wait for both.
    const bool is_reached = exists && reached >= share.count * (rounds ? WARPGROUPS + 1 : 1);
    const int rounded = __ffs(~__ballot_sync(~0u, rounds && is_reached)) - 1;
    // The item must wait for a later turn until all its group's shares are drawn. Splits are units of their own.
    const bool may_attend = exists && attends && drawn >= (p.tiling.splits > 1 ? count : turn.past_ticket);
    if (WALKS && may_attend) turn.steps = count_steps(p, turn);
    Share::Duty duty = exists && !rounds && !attends ? Share::PREPARE : lane() < rounded ? Share::ROUND : Share::NONE;
    if (may_attend) duty = is_reached ? Share::ATTEND : Share::ATTEND_ONCE_PREPARED;
    if (lane() <= CHORES) share.duty = duty;
    to_round += rounded * gridDim.x, needs_item = __any_sync(~0u, may_attend);
    return __any_sync(~0u, duty);
  }
};
