// The first kernel of the split backward: delta and dQ for a Q tile, accumulated in registers.

#include "../../common/padding.cuh"
#include "../../score/dots_to_dscores.cuh"
#include "../gemm.cuh"
#include "../tma_blocks.cuh"
#include "../warp_roles.cuh"

constexpr int WIDTH = HEAD_DIM / SLICES;  // of a consumer's dQ

// Whether smem has room for O, which delta needs.
constexpr bool HAS_ROOM = HEAD_DIM <= 128;

template <bool PRESENT>
struct Outputs {
  SmemTile<64, HEAD_DIM_V> tiles[QUERY_TILES];
};
template <>
struct Outputs<false> {};

template <bool ROOM>
struct SharedStorage {
  struct {
    SmemTile<64, HEAD_DIM> q;
    SmemTile<64, HEAD_DIM_V> dout;
  } rows[TILE_STAGES][QUERY_TILES];
  struct {
    SmemTile<BLOCK, HEAD_DIM> k;
    SmemTile<BLOCK, HEAD_DIM_V> v;
  } keys[STAGES];
  Outputs<ROOM> out;
  PipelineBarriers<TILE_STAGES> row_barriers;
  PipelineBarriers<STAGES> key_barriers;
  PipelineBarriers<1> out_barriers;
  WorkQueue<> queue;
  StageBlocks steps;
};

template <bool ROOM>
INLINE void produce(const Params &p, SharedStorage<ROOM> &smem) {
  Pipeline rows(smem.row_barriers);
  Pipeline keys(smem.key_barriers);
  Pipeline out(smem.out_barriers);
  for_each_q_tile(p, smem.queue, [&](const WorkTile &work) {
    Mbarrier &full =
        rows.expect(QUERY_TILES * (smem.rows[0][0].q.LOADED_BYTES + smem.rows[0][0].dout.LOADED_BYTES));
    UNROLL
    for (int i = 0; i < QUERY_TILES; ++i) {
      load_q_tile(QTile(p, work, i), smem.rows[rows.stage()][i].q, p.q, work, full);
      load_q_tile(QTile(p, work, i), smem.rows[rows.stage()][i].dout, p.dout, work, full);
    }
    rows.advance();
    if constexpr (ROOM) {
      Mbarrier &full = out.expect(QUERY_TILES * smem.out.tiles[0].LOADED_BYTES);
      UNROLL
      for (int i = 0; i < QUERY_TILES; ++i)
        load_q_tile(QTile(p, work, i), smem.out.tiles[i], p.out, work, full);
      out.advance();
    }
    const KvSource source(p, work);
    for_each_kv_block(p, work, [&](KvBlock block) {
      Mbarrier &full =
          expect_block(keys, smem.keys[0].k.LOADED_BYTES + smem.keys[0].v.LOADED_BYTES, smem.steps, block);
      source.load(block, smem.keys[keys.stage()].k, p.k, full);
      source.load(block, smem.keys[keys.stage()].v, p.v, full);
      keys.advance();
    });
  });
}

INLINE void add_dots(RowStats (&stats)[2], const RegisterOperand<HEAD_DIM_V> &a,
                     const RegisterOperand<HEAD_DIM_V> &b) {
  float sums[2] = {};
  UNROLL
  for (int i = 0; i < used(HEAD_DIM_V) / 4; ++i) sums[i % 2] += dot(a.pairs[i], b.pairs[i]);
  UNROLL
  for (int half = 0; half < 2; ++half) stats[half].delta += quad_sum(sums[half]);
}

// With no room in smem, each quad reads its two rows of O from gmem.
struct OutputRows {
  static constexpr int COUNT = used(HEAD_DIM_V) / 32;
  uint4 eights[2][COUNT];

  INLINE OutputRows(const Params &p, const WorkTile &work, const QTile &tile) {
    const GmemTile from = tile.in(p.problem.out, work, 8 * (lane() % 4), p.problem.d_v);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row() + 8 * half, columns = row < from.rows ? from.columns : 0;
      const auto *const first =
          reinterpret_cast<const uint4 *>(p.tensors.out + from.offset + row * from.row_stride);
      UNROLL
      for (int i = 0; i < COUNT; ++i) eights[half][i] = 32 * i < columns ? __ldg(first + 4 * i) : uint4{};
    }
  }

  INLINE void add_dots(RowStats (&stats)[2], SmemTile<64, HEAD_DIM_V> &dout) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float sum = 0;
      UNROLL
      for (int i = 0; i < COUNT; ++i)
        sum += dot(eights[half][i], dout.chunk(thread_row() + 8 * half, 4 * i + lane() % 4));
      stats[half].delta += quad_sum(sum);
    }
  }
};

template <bool ROOM>
INLINE void consume(const Params &p, SharedStorage<ROOM> &smem, int number) {
  const int tile = number / SLICES, first_column = number % SLICES * WIDTH;
  Pipeline rows(smem.row_barriers);
  Pipeline keys(smem.key_barriers);
  Pipeline out(smem.out_barriers);
  smem.queue.consume_each([&](const WorkTile &work) {
    const QTile mine(p, work, tile);
    const bool has_rows = mine.row < work.sequence.q_len;
    RowStats stats[2];
    UNROLL
    for (int half = 0; half < 2; ++half)
      stats[half] = RowStats::start(p, work, mine.head, mine.of_thread(half));
    if constexpr (!ROOM) {
      const OutputRows outputs(p, work, mine);
      rows.wait_full();
      outputs.add_dots(stats, smem.rows[rows.stage()][tile].dout);
    } else {
      rows.wait_full();
    }
    auto &&q = left_operand(smem.rows[rows.stage()][tile].q);
    auto &&dout = left_operand(smem.rows[rows.stage()][tile].dout);
    if constexpr (ROOM) {
      out.wait_full();
      add_dots(stats, smem.out.tiles[tile], dout);
      out.release_after_loads();
    }
    if (HOLDS_ROWS) rows.release_after_loads();

    const auto blocks = kv_blocks_of(p, work, smem.steps);
    const RowMask band(p, work, mine);
    const Scores<QUERIES> rule(p, work, mine.head);
    const Dropout<QUERIES> dropout(p, work, mine.row);
    float dq[WIDTH / 2] = {};
    CapturedGrads captured;
    NO_UNROLL
    for (int n = blocks.count - 1; n >= 0; --n, keys.release()) {
      auto &[k, v] = smem.keys[keys.stage()];
      keys.wait_full();
      const KvBlock block = blocks.at(n, keys.stage());
      if (!has_rows || band.hides(block)) continue;
      const ColumnBias bias = rule.column_bias(block.first);
      float scores[BLOCK / 2], dprobs[BLOCK / 2];
      u32 dscores[BLOCK / 4];
      gemm_nt(scores, q, k);
      gemm_nt(dprobs, dout, v);
      const MaskAndBias<QUERIES> mask_and_bias = rule.mask_and_bias(mine.row, block);
      const KeptBits kept = dropout.of_block(mine.head, block.first);
      wgmma_wait<1>(scores);
      find_dscores(scores, dprobs, stats, rule, band, block, bias, mask_and_bias, kept, captured,
                   first_column, [&](bool are_probs_ready) {
                     if (are_probs_ready && HEAD_DIM == 128) finish_before_next_wait(keys, scores);
                     wgmma_wait<0>(dprobs);
                   });
      round_to(dscores, scores);
      gemm_nn(dq, dscores, k, first_column);
      wgmma_wait<0>(dq, dscores);
    }
    if (!HOLDS_ROWS) rows.release();
    if (SITES) captured.finish(rule);
    if (has_rows && thread_column() == 0) {
      UNROLL
      for (int half = 0; half < 2; ++half) stats[half].store(p, work, mine.head, mine.of_thread(half));
    }
    mine.in(p.problem.dq, work, first_column, p.problem.d)
        .store(p.tensors.dq, dq, {p.problem.scale, p.problem.scale});
  });
}

INLINE void fill_padding(const Params &p) {
  for_padding_rows(p, p.problem.rows, [&](int entry, int row) { clear_dq(p, entry, row); });
  griddep_wait();  // for schedule/split_tiles.cu, which runs beside this kernel
}

PERSISTENT_KERNEL backward_dq(const __grid_constant__ Params p) {
  auto &smem = smem_storage<SharedStorage<HAS_ROOM>>();
  const auto init = [&] {
    prefetch(p.q.map);
    prefetch(p.k.map);
    prefetch(p.v.map);
    prefetch(p.dout.map);
    smem.row_barriers.init();
    smem.key_barriers.init();
    smem.out_barriers.init();
    smem.queue.init();
  };
  const auto as_consumer = [&](int number) { consume(p, smem, number); };
  specialise(init, as_consumer, [&] { as_producer([&] { produce(p, smem); }, [&] { fill_padding(p); }); });
}
