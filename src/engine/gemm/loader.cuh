// A GEMM's loader: one warp that takes pairs of tiles, and copies their operands to the stages.
#pragma once

#include "engine/gemm/scheduler.cuh"

namespace ferry::cuda::gemm {

template <class Shape>
class Loader {
  using Memory = SharedMemory<Shape>;
  using Position = RingPosition<Shape::kStages>;

 public:
  __device__ __forceinline__ Loader(const Gemms<Shape>& gemms, Memory& memory)
      : gemms_(gemms), first_(gemms.calls[0]), memory_(memory) {}

  __device__ __forceinline__ void run() {
    if (rank_ == 0) return lead();
    ptx::let_next_kernel_start();
    if (first_.start == GemmCall::kAfterPrevious) ptx::wait_for_previous_kernel();
    memory_.for_each_pair([&](const TilePair& pair) {
      if (pair.rows.count > 0) load(pair, [] {});
    });
  }

 private:
  // The next index is taken this many steps early: late enough to share the last tiles out well,
  // and early enough to hide the atomic.
  static constexpr int kLookAhead = 3;

  // Clusters take pairs from a counter, so none is held up by an SM that another kernel has. The
  // second GEMM's come after the first's, so they wait only for tiles that a cluster has taken.
  __device__ __forceinline__ void lead() {
    int index = 0;
    const auto take_index = [&] {
      if (lane() == 0) index = static_cast<int>(atomicAdd(&first_.counter->next, 1));
    };
    take_index();
    if (first_.start == GemmCall::kAfterPrevious) {
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
    }
    // The announcements pass this acquire of the counts and weights on to the other warps.
    spin_until([&] { return dispatched(1); });
#pragma unroll 1
    for (int gemm = 0, first_index = 0; gemm < (two_gemms() ? 2 : 1); ++gemm) {
      Scheduler<Shape> scheduler(gemms_.calls[gemm], first_index);
      for (;;) {
        TilePair pair = scheduler.at(uniform(index));
        if (pair.expert < 0) break;
        pair.gemm = gemm;
        if (gemm > 0 && latest_.slot < 0) rehearse();
        announce(pair);
        load(pair, take_index);
      }
      first_index = scheduler.end();
    }
    announce({.expert = -1});
    if (last_to_end()) {
      // This keeps the launch from ending, and beside a collective the next from starting, until
      // the one before has ended. So a rank never has two that wait for peers.
      ptx::wait_for_previous_kernel();
      const int counted = two_gemms() ? first_.experts : 0;
      for (int expert = lane(); expert < counted; expert += 32) first_.finished_tiles[expert] = 0;
    }
    ptx::let_next_kernel_start();
  }

  // A cluster that starts with the second GEMM has to wait, and meanwhile runs both epilogues on
  // pairs with no rows. Their code would otherwise come from HBM, behind the weights, just when all
  // the clusters need it.
  __device__ __forceinline__ void rehearse() {
#pragma unroll 1
    for (int gemm = 0; gemm < Shape::kMostGemms; ++gemm) announce({.down = 1, .gemm = gemm});
  }

  [[nodiscard]] __device__ __forceinline__ bool two_gemms() const {
    return Shape::kMostGemms > 1 && gemms_.count > 1;
  }
  [[nodiscard]] __device__ __forceinline__ const GemmCall& call_of(const TilePair& pair) const {
    return gemms_.calls[Shape::gemm_of(pair)];
  }
  [[nodiscard]] __device__ __forceinline__ const auto& maps_of(const TilePair& pair) const {
    return gemms_.maps[Shape::gemm_of(pair)];
  }
  static __device__ __forceinline__ bool of_gates(const TilePair& pair) {
    return Shape::kOfGates && pair.gemm == 0;
  }

  [[nodiscard]] __device__ __forceinline__ bool last_to_end() const {
    // The other block's loader has polled for the last time once its copies have landed.
    if (two_gemms() && latest_.slot >= 0) memory_.loaded[latest_.slot].wait(latest_.parity);
    const uint32_t clusters = gridDim.x / kBlocksInCluster;
    const bool last =
        lane() == 0 && ptx::add_acq_rel_gpu(&first_.counter->ended, 1) == clusters - 1;
    if (last) *first_.counter = {};
    __syncwarp();  // Passes the acquire on to the other lanes.
    return __any_sync(kWholeWarp, last) != 0;
  }

  // Whether the rows before `end` are there. Pairs with the releases in dispatch/pulled.h.
  __device__ __forceinline__ bool dispatched(uint32_t end) {
    static_assert(kMaxPullers == 32);
    if (dispatched_ >= end) return true;
    const uint64_t own = ptx::load_acquire_gpu(first_.rows_ready + lane());
    dispatched_ =
        __reduce_min_sync(kWholeWarp, static_cast<uint32_t>(min(own, uint64_t{UINT32_MAX})));
    __syncwarp();
    return dispatched_ >= end;
  }

  // Whether the pair's rows of `a` are there. Pairs with the releases in count_finished.
  __device__ __forceinline__ bool has_rows(const TilePair& pair) {
    if (Shape::gemm_of(pair) == 0) return dispatched(pair.rows.end());
    if (pair.expert == finished_) return true;
    // The first GEMM cuts the expert's rows as this one does.
    const int across =
        kBlocksInCluster * ceil_div(first_.columns, kBlocksInCluster * Shape::kBlock);
    const int parts = kEpilogueWarps + (Shape::math_helps(pair) ? 1 : 0);
    const uint32_t count = ptx::load_acquire_gpu(first_.finished_tiles + pair.expert);
    if (__all_sync(kWholeWarp, count == pair.down * across * parts)) finished_ = pair.expert;
    return pair.expert == finished_;
  }

  __device__ __forceinline__ void announce(const TilePair& pair) {
    const int slot = announced_.slot;
    announced_.advance();
    if (lane() >= kBlocksInCluster) return;
    const uint32_t barrier = ptx::in_block(memory_.announced[slot].address(), lane());
    const uint32_t to = ptx::in_block(ptx::shared_address(&memory_.queue[slot]), lane());
    ptx::mbarrier_expect_remote(barrier, sizeof pair);
    ptx::store_remote(to, {pair.expert, pair.first_column_tile, pair.rows.begin, pair.rows.count},
                      barrier);
    ptx::store_remote(to + 16, {pair.depth.begin, pair.depth.count, pair.down, pair.gemm}, barrier);
  }

  template <class NearTheEnd>
  __device__ __forceinline__ void load(const TilePair& given, NearTheEnd near_the_end) {
    const TilePair pair{uniform(given.expert),
                        uniform(given.first_column_tile),
                        {uniform(given.rows.begin), uniform(given.rows.count)},
                        {uniform(given.depth.begin), uniform(given.depth.count)},
                        uniform(given.down),
                        uniform(given.gemm)};
    const int steps = Shape::steps(pair);
    if (ptx::elect_one()) ptx::prefetch_map(map_of_a(pair));
    // The weights need not wait for the rows.
    const int early = has_rows(pair) ? 0 : min(steps, Shape::kStages);
    Position ahead = at_;
#pragma unroll 1
    for (int step = 0; step < early; ++step, ahead.advance()) load_b(pair, step, ahead);
    spin_until([&] { return has_rows(pair); });
    // The rows were acquired by ordinary loads, which this orders before the copies.
    if (first_.start != GemmCall::kAfterPrevious || Shape::gemm_of(pair) > 0)
      ptx::fence_proxy_global();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.advance()) {
      if (step == max(steps - kLookAhead, 0)) near_the_end();
      if (step >= early) load_b(pair, step, at_);
      load_a(pair, step);
      if constexpr (Shape::kInFp8) load_scales(pair, step);
      latest_ = at_;
    }
  }

  // A weight gradient's last step ends with the expert's rows. So its first may begin at a negative
  // depth, which is outside the tensors and reads as zeros.
  static __device__ __forceinline__ int depth_of(const TilePair& pair, int step) {
    const int first = pair.depth.count - Shape::steps(pair) * Shape::kStageDepth;
    return (Shape::kOfWeights ? first : 0) + step * Shape::kStageDepth;
  }

  __device__ __forceinline__ void load_b(const TilePair& pair, int step, Position at) const {
    auto& stage = memory_.stages[at.slot];
    const uint32_t loaded = memory_.loaded[at.slot].address();
    memory_.used[at.slot].wait(at.parity ^ 1);
    if (!ptx::elect_one()) return;
    ptx::mbarrier_expect(loaded, sizeof stage.b + Shape::padded_rows(pair) * Shape::kRowBytes);
    // Weights that no other tile reads should not push the rest out of the cache.
    ptx::load_box(ptx::shared_address(stage.b), maps_of(pair).b,
                  box_of_b(pair, pair.first_column_tile + rank_, depth_of(pair, step)), loaded,
                  ptx::cache_policy(!Shape::kOfWeights && pair.down == 1));
  }

  __device__ __forceinline__ void load_a(const TilePair& pair, int step) const {
    if (!ptx::elect_one()) return;
    const int first = rank_ * Shape::padded_rows(pair) / 2;
    ptx::load_box_for_both(
        ptx::shared_address(memory_.stages[at_.slot].a) + first * Shape::kRowBytes, map_of_a(pair),
        box_of_a(pair, pair.rows.begin + first, depth_of(pair, step)),
        memory_.loaded[at_.slot].address());
  }

  // A block past the last column is never stored, so it borrows the last one's scale.
  __device__ __forceinline__ void load_scales(const TilePair& pair, int step) const {
    const GemmCall& call = call_of(pair);
    StageScales& to = memory_.scales[at_.slot];
    const int64_t pitch = Shape::steps(pair);
    const float* const of_rows = call.fp8.a_scales + (pair.rows.begin + lane()) * pitch + step;
#pragma unroll
    for (int row = 0; row < Shape::kMostRows; row += 32) {
      if (row + lane() < pair.rows.count)
        ptx::copy_word(&to.rows[row + lane()], of_rows + row * pitch);
    }
    const int tile = pair.first_column_tile + rank_;
    const int across = call.columns / kFp8Group;
    const int64_t block = of_gates(pair)
                              ? (int64_t{2} * pair.expert + lane()) * across + min(tile, across - 1)
                              : int64_t{pair.expert} * across + min(2 * tile + lane(), across - 1);
    if (lane() < 2) ptx::copy_word(&to.blocks[lane()], call.fp8.b_scales + block * pitch + step);
    ptx::mbarrier_arrive_after_words(memory_.loaded[at_.slot].address());
  }

  [[nodiscard]] __device__ __forceinline__ const CUtensorMap& map_of_a(const TilePair& pair) const {
    return maps_of(pair).a[Shape::padded_rows(pair) / kRowStep - 1];
  }
  static __device__ __forceinline__ int4 box_of_a(const TilePair& pair, int row, int depth) {
    if (Shape::kOfWeights) return {0, depth, row / kGemmBlock, pair.depth.begin};
    return {depth, row, 0, 0};
  }
  static __device__ __forceinline__ int4 box_of_b(const TilePair& pair, int tile, int depth) {
    if (Shape::kAcrossB)
      return {0, depth, 2 * tile, Shape::kOfWeights ? pair.depth.begin : pair.expert};
    if (of_gates(pair)) return {depth, tile * Shape::kBlock, 0, pair.expert};
    return {depth, 0, 2 * tile, pair.expert};
  }

  const Gemms<Shape>& gemms_;
  const GemmCall& first_;
  Memory& memory_;
  int rank_ = static_cast<int>(ptx::rank_in_cluster());
  RingPosition<Memory::kQueueSlots> announced_;
  Position at_;
  Position latest_{.slot = -1};  // The stage that was filled last.
  uint32_t dispatched_ = first_.start == GemmCall::kBesideDispatch ? 0 : UINT32_MAX;
  int finished_ = -1;  // The latest expert that the first GEMM was seen to have finished.
};

}  // namespace ferry::cuda::gemm
