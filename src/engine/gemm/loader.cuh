// A GEMM's loader: one thread that takes pairs of tiles, and copies their operands to the stages.
#pragma once

#include "engine/gemm/pipeline.cuh"

namespace ferry::cuda::gemm {

// hopper.cu gives their dimensions. Each block loads its own columns of `b`, and half of the
// rows of `a` for both. A map fixes its box, so `a` has one for each height of a tile.
struct TensorMaps {
  CUtensorMap b;
  CUtensorMap a[256 / kRowStep];
};

template <class Shape>
class Loader {
  using Memory = SharedMemory<Shape>;

 public:
  __device__ __forceinline__ Loader(const GemmCall& call, const TensorMaps& maps, Memory& memory)
      : call_(call), maps_(maps), memory_(memory) {}

  __device__ __forceinline__ void run() {
    if (rank_ == 0) return lead();
    ptx::let_next_kernel_start();
    memory_.for_each_pair([&](const TilePair& pair) { load(pair, [] {}); });
  }

 private:
  // The next index is taken this many steps early: late enough to share the last tiles out well,
  // and early enough to hide the atomic.
  static constexpr int kLookAhead = 3;

  // Clusters take pairs from a counter, so none is held up by an SM that another kernel has.
  __device__ __forceinline__ void lead() {
    await_rows(1);
    TileOrder order(call_, Shape::kMostRows, Shape::kRowUnit);
    int index = take_index();
    for (RingPosition<Memory::kQueueSlots> at;; at.advance()) {
      const TilePair pair = order.at(index);
      if (pair.expert >= 0) await_rows(pair.rows.end());
      announce(pair, at.slot);
      if (pair.expert < 0) break;
      load(pair, [&] { index = take_index(); });
    }
    // The last cluster to run out of pairs keeps the launch from ending, and the next from
    // starting, until the one before has ended. So a rank never has two that wait for peers.
    const uint32_t clusters = gridDim.x / kBlocksInCluster;
    if (ptx::add_acq_rel_gpu(&call_.counter->ended, 1) == clusters - 1) {
      *call_.counter = {};
      ptx::wait_for_previous_kernel();
    }
    ptx::let_next_kernel_start();
  }

  [[nodiscard]] __device__ __forceinline__ int take_index() const {
    return static_cast<int>(atomicAdd(&call_.counter->next, 1));
  }

  // Pairs with the releases in dispatch/pulled.h. The announcement passes that on to the cluster's
  // other warps.
  __device__ __forceinline__ void await_rows(uint64_t end) {
    if (ready_ >= end) return;
    spin_until([&] {
      ready_ = kAllRowsReady;
#pragma unroll
      for (int i = 0; i < kMaxPullers; i += 2) {
        const ulonglong2 two = ptx::load_relaxed_gpu(call_.rows_ready + i);
        ready_ = min(ready_, static_cast<uint64_t>(min(two.x, two.y)));
      }
      return ready_ >= end;
    });
    ptx::fence_acq_rel_gpu();
  }

  __device__ __forceinline__ void announce(const TilePair& pair, int slot) const {
    const uint32_t place = ptx::shared_address(&memory_.queue[slot]);
    for (int rank = 0; rank < kBlocksInCluster; ++rank) {
      const uint32_t barrier = ptx::in_block(memory_.announced[slot].address(), rank);
      const uint32_t to = ptx::in_block(place, rank);
      ptx::mbarrier_expect_remote(barrier, sizeof pair);
      ptx::store_remote(to, {pair.expert, pair.first_column_tile, pair.rows.begin, pair.rows.count},
                        barrier);
      ptx::store_remote(to + 16, {pair.depth.begin, pair.depth.count, 0, 0}, barrier);
    }
  }

  template <class NearTheEnd>
  __device__ __forceinline__ void load(const TilePair& pair, NearTheEnd near_the_end) {
    const int steps = Shape::steps(pair);
    const int rows = Shape::padded_rows(pair);
    const int column_tile = pair.first_column_tile + rank_;
    const int first_row = pair.rows.begin + rank_ * rows / 2;
    const CUtensorMap& map_of_a = maps_.a[rows / kRowStep - 1];
    // A weight gradient's last step ends with the expert's rows. So its first may begin at a
    // negative depth, which is outside the tensors and reads as zeros.
    int depth = pair.depth.count - steps * Shape::kStageDepth;
    // The rows were acquired by ordinary loads, which this orders before the copies.
    if (call_.start == GemmCall::kBesideDispatch) ptx::fence_proxy_global();
    for (int left = steps; left > 0; --left, depth += Shape::kStageDepth, at_.advance()) {
      if (left == min(steps, kLookAhead)) near_the_end();
      auto& stage = memory_.stages[at_.slot];
      const uint32_t loaded = memory_.loaded[at_.slot].address();
      memory_.used[at_.slot].wait(at_.parity ^ 1);
      ptx::mbarrier_expect(loaded, sizeof stage.b + rows * Shape::kRowBytes);
      ptx::load_box(ptx::shared_address(stage.b), maps_.b, box_of_b(pair, column_tile, depth),
                    loaded);
      ptx::load_box_for_both(ptx::shared_address(stage.a) + rank_ * rows / 2 * Shape::kRowBytes,
                             map_of_a, box_of_a(pair, first_row, depth), loaded);
    }
  }

  static __device__ __forceinline__ int4 box_of_a(const TilePair& pair, int row, int depth) {
    if (Shape::kOfWeights) return {0, depth, row / kGemmBlock, pair.depth.begin};
    return {depth, row, 0, 0};
  }
  static __device__ __forceinline__ int4 box_of_b(const TilePair& pair, int tile, int depth) {
    if (Shape::kAcrossB)
      return {0, depth, 2 * tile, Shape::kOfWeights ? pair.depth.begin : pair.expert};
    if (Shape::kOfGates) return {depth, tile * Shape::kBlock, 0, pair.expert};
    return {depth, 0, 2 * tile, pair.expert};
  }

  const GemmCall& call_;
  const TensorMaps& maps_;
  Memory& memory_;
  int rank_ = static_cast<int>(ptx::rank_in_cluster());
  RingPosition<Shape::kStages> at_;
  uint64_t ready_ = call_.start == GemmCall::kBesideDispatch ? 0 : kAllRowsReady;
};

}  // namespace ferry::cuda::gemm
