// The fused backward's scheduler. In each iteration a CTA pre- or postprocesses a few chunks of Q, and then
// computes one KV tile.
//
// A GQA group's queries are preprocessed before its first KV tile, and postprocessed after its last. As
// separate kernels, these memory-bound steps would leave the tensor cores idle. Each KV tile stands for
// `Tiling::chunks` equal chunks of its group's queries, so the tiles' tickets also number the chunks.
//
// A CTA waits only for tickets that a running CTA has taken, so it cannot deadlock when only some are
// resident.

#pragma once

#include "../../schedule/kv_tile.cuh"
#include "progress.cuh"

// A chunk of queries that a KV tile stands for, and its task in this iteration.
struct alignas(16) QChunk {
  enum Task { NONE, PREPROCESS, POSTPROCESS, COMPUTE, COMPUTE_ONCE_PREPROCESSED } task;
  int number, q_start, q_len, first_head;  // of the sequence and the group
  u32 first, past;                         // in Q blocks of one head
  u32 count;                               // chunks in the group

  QChunk() = default;
  INLINE QChunk(const Params &p, const KvWorkTile &work, u32 part)
      : task(NONE), number(work.sequence.number), q_start(work.sequence.q_start), q_len(work.sequence.q_len) {
    first_head = work.key_head() * p.problem.group;
    count = tiles_of<KEYS>(work.sequence, 128) * p.tiling.chunks;
    const u32 blocks = ceil_div(q_len, BLOCK) * p.problem.group, size = ceil_div(blocks, count);
    first = (u32(work.start) / 128 * p.tiling.chunks + part) * size;
    past = min(first + size, blocks);
  }

  INLINE int group(const Params &p) const { return number * p.problem.heads + first_head; }
  INLINE Progress::OfHeads &progress(const Params &p) const { return Progress::of(p).of_heads[group(p)]; }

  // Calls `visit(queries, head, first row)` for each block, or for every `step`-th from `skipped` on.
  template <class Visit>
  INLINE void for_each_block(const Params &p, Visit visit, u32 skipped = 0, u32 step = 1) const {
    NO_UNROLL
    for (u32 i = first + skipped; i < past; i += step) {
      const u32 block = p.problem.over_group(i);
      const WorkTile queries = {{number, 0, q_start, q_len}, p.problem.packed ? 0 : number};
      visit(queries, int(first_head + i - block * p.problem.group), int(block * BLOCK));
    }
  }
};

constexpr int MAX_CHUNKS = 3;
// Every second iteration, a CTA preprocesses two chunks of Q. CTAs with equal tiles run in lockstep, and
// would otherwise all wait for memory at once.
constexpr int PREPROCESSED_CHUNKS = 2;

// What a whole KV tile adds to `Progress::OfHeads::done`, for each chunk and consumer. Its splits share that.
INLINE u32 credit_of_chunk(const Params &p) { return p.splits.most_slots + 1; }

struct FusedWork : KvWorkTile {
  QChunk chunks[MAX_CHUNKS + 1];  // the last belongs to this KV tile

  INLINE const QChunk &own() const { return chunks[MAX_CHUNKS]; }
  INLINE u32 credit(const Params &p) const {
    return split.number ? 1 : credit_of_chunk(p) * p.tiling.chunks - (split.count - 1);
  }
};

// Runs on a whole warp, with a lane for each chunk, since one thread would take microseconds. Any CTA may
// preprocess a chunk. Each postprocesses its own chunks, in order, once their group is done.
struct FusedScheduler {
  const Params &p;
  const u32 count = count_work_tiles<KEYS>(p) * p.tiling.chunks, tiles = count_kv_work_tiles(p);
  u32 next_compute, next_postprocess = blockIdx.x, preprocessing = 0, iterations = blockIdx.x;
  bool needs_tile = true;

  INLINE bool is_done() const { return !needs_tile && next_compute >= tiles && next_postprocess >= count; }

  // Returns whether the iteration has any task.
  INLINE bool draw(FusedWork &fused) {
    Progress &progress = Progress::of(p);
    const bool preprocesses =
        preprocessing < count && (!needs_tile || ++iterations % PREPROCESSED_CHUNKS == 0);
    u32 ticket;
    if (lane() == 0 ? needs_tile : lane() == 1 && preprocesses) {
      ticket =
          atomicAdd(lane() ? &progress.preprocessing : &progress.tiles, lane() ? PREPROCESSED_CHUNKS : 1);
    }
    if (needs_tile) next_compute = __shfl_sync(~0u, ticket, 0);
    if (preprocesses) preprocessing = __shfl_sync(~0u, ticket, 1) + PREPROCESSED_CHUNKS;
    const bool postprocesses = lane() < MAX_CHUNKS - PREPROCESSED_CHUNKS * preprocesses,
               computes = lane() == MAX_CHUNKS;
    ticket = postprocesses ? next_postprocess + lane() * gridDim.x
             : computes    ? next_compute
                           : preprocessing - MAX_CHUNKS + lane();
    const bool exists = lane() <= MAX_CHUNKS && ticket < (computes ? tiles : count);

    QChunk &chunk = fused.chunks[min(lane(), MAX_CHUNKS)];
    const u32 *awaited = &progress.preprocessing;
    if (exists) {
      const bool is_listed = computes && p.splits.counts;
      if (is_listed) fused.split = p.splits.of_tickets[ticket];
      const u32 tile = is_listed ? fused.split.ticket : computes ? ticket : ticket / p.tiling.chunks;
      const KvWorkTile work = {work_tile<KEYS>(p, tile)};
      chunk = QChunk(p, work, ticket - tile * p.tiling.chunks);
      if (computes) {
        static_cast<WorkTile &>(fused) = work;
        if (!is_listed) fused.unsplit(p, tile);
      }
      awaited = postprocesses ? &chunk.progress(p).done : &chunk.progress(p).preprocessed;
    } else if (computes) {
      fused.start = 0;
    }
    const u32 reached = load_acquire(awaited), drawn = __shfl_sync(~0u, reached, 31);
    // A KV tile that no query sees ends without waiting for the preprocessing, so postprocessing waits for
    // both.
    const bool is_reached =
        exists && reached >= chunk.count * (postprocesses ? WARPGROUPS * credit_of_chunk(p) + 1 : 1);
    const int rounded = __ffs(~__ballot_sync(~0u, postprocesses && is_reached)) - 1;
    // The KV tile is put off until some CTA has taken each of its group's chunks.
    const bool may_compute = exists && computes && drawn >= fused.past_ticket * p.tiling.chunks;
    if (IS_BLOCK_SPARSE && may_compute) fused.sparse_blocks = count_blocks(p, fused);
    QChunk::Task task = exists && !postprocesses && !computes ? QChunk::PREPROCESS
                        : lane() < rounded                    ? QChunk::POSTPROCESS
                                                              : QChunk::NONE;
    if (may_compute) task = is_reached ? QChunk::COMPUTE : QChunk::COMPUTE_ONCE_PREPROCESSED;
    if (lane() <= MAX_CHUNKS) chunk.task = task;
    next_postprocess += rounded * gridDim.x;
    needs_tile = __any_sync(~0u, may_compute);
    return __any_sync(~0u, task);
  }
};
