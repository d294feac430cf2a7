// The shared memory of a GEMM's block, and the barriers through which its warps hand it on.
#pragma once

#include "cuda/ptx_gemm.cuh"
#include "cuda/quotient.cuh"
#include "engine/kernels/experts/tiles.h"
#include "engine/kernels/experts/vectors.h"

namespace ferry::cuda::gemm {

inline constexpr int kMathWarps = 8;  // Two warpgroups.
inline constexpr int kEpilogueWarps = 3;
inline constexpr int kLoaderWarp = kMathWarps + kEpilogueWarps;
inline constexpr int kThreads = 32 * (kLoaderWarp + 1);
inline constexpr int kBlocksInCluster = 2;
inline constexpr int kLineBytes = kGemmBlock * sizeof(Bf16);

inline constexpr unsigned kWholeWarp = 0xffffffff;
__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }
// The first lane's value, which the compiler may then keep in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
// The rank of the cluster's other block. Adding the lane keeps the compiler from rereading a slow
// special register in the math warps' loop.
__device__ __forceinline__ int other_block() {
  return uniform((static_cast<int>(ptx::rank_in_cluster()) ^ 1) + lane());
}

template <GemmCall::Kind kKindOfCall>
struct Shape {
  static constexpr GemmCall::Kind kKind = kKindOfCall;
  static constexpr bool kOfWeights = kKind == GemmCall::kWeightGradient;
  static constexpr bool kInFp8 = kKind == GemmCall::kGateUpInFp8 || kKind == GemmCall::kDownInFp8;
  static constexpr bool kOfGates = GemmCall{.kind = kKind}.of_gates();
  // A launch of gates may have the GEMM that follows too, whose stages and tiles are alike.
  static constexpr int kMostGemms = kOfGates ? 2 : 1;
  using Second = Shape<kInFp8 ? GemmCall::kDownInFp8 : GemmCall::kDown>;
  // Whether the operand's contiguous dimension is not the inner one.
  static constexpr bool kAcrossA = kOfWeights;
  static constexpr bool kAcrossB =
      !kInFp8 && kKind != GemmCall::kGateUp && kKind != GemmCall::kDown;

  static constexpr int kElementBytes = kInFp8 ? 1 : sizeof(Bf16);
  static constexpr int kBlock = kLineBytes / kElementBytes;  // A tile has two blocks of columns.
  // In bf16, the largest with which four stages fit beside a whole tile of products. In FP8 the
  // registers are the limit.
  static constexpr int kMostRows = kInFp8 ? 128 : kOfWeights ? 256 : 208;
  static constexpr int kRowUnit = kInFp8 ? 64 : kRowStep;  // A tile's time grows in such steps.
  static constexpr int kStageDepth = kOfWeights ? 48 : kBlock;
  static constexpr int kStages = kInFp8 ? 3 : 4;

  static constexpr int kRowBytes = kStageDepth * kElementBytes;  // Of `a` in a stage.
  static constexpr int kBlockBytes = kBlock * kRowBytes;

  // An empty expert's weight gradient takes one stage too, of zeros.
  static __device__ __forceinline__ int steps(const TilePair& pair) {
    return kOfWeights ? (max(pair.depth.count, 1) - 1) / kStageDepth + 1
                      : pair.depth.count / kStageDepth;
  }
  static __device__ __forceinline__ int gemm_of(const TilePair& pair) {
    return kMostGemms > 1 ? pair.gemm : 0;
  }
  // With so few rows the math warps mostly wait for weights, so they help with the epilogue. That
  // holds for all of an expert's tiles or for none, in both GEMMs.
  static __device__ __forceinline__ bool math_helps(const TilePair& pair) {
    return kOfGates && pair.down == 1 && pair.rows.count <= 128;
  }
  static __device__ __forceinline__ int padded_rows(const TilePair& pair) {
    return kOfWeights ? kMostRows : (pair.rows.count + kRowStep - 1) / kRowStep * kRowStep;
  }
};

// A GEMM waits only for its own warps and copies, for tiles that are under way, and for a dispatch
// that has heard from every peer and is copying rows. So only a fault of Ferry's can make a wait
// reach this deadline.
template <class Done>
__device__ __forceinline__ void spin_until(Done done) {
  constexpr uint64_t kDeadlineNs = 60'000'000'000;
  if (done()) return;
  uint64_t deadline = 0;
  for (uint32_t tries = 1; !done(); ++tries) {
    if (tries % 4096 != 0) continue;
    if (deadline == 0) deadline = ptx::nanoseconds() + kDeadlineNs;
    if (ptx::nanoseconds() > deadline) __trap();
  }
}

class Barrier {
 public:
  [[nodiscard]] __device__ __forceinline__ uint32_t address() const {
    return ptx::shared_address(&state_);
  }
  __device__ __forceinline__ void wait(uint32_t parity) const {
    spin_until([&] { return ptx::mbarrier_passed(address(), parity); });
  }
  // Does not sleep.
  [[nodiscard]] __device__ __forceinline__ bool passed(uint32_t parity) const {
    return ptx::mbarrier_test(address(), parity);
  }

 private:
  uint64_t state_;
};

// A position in a ring of buffers. The parity is that of the phase which fills the slot.
template <int kSlots>
struct RingPosition {
  int slot = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

// A kernel's argument.
template <class Shape>
struct Gemms {
  // hopper.cu gives their dimensions. Each block loads its own columns of `b`, and half of the
  // rows of `a` for both. A map fixes its box, so `a` has one for each height of a tile.
  struct Maps {
    CUtensorMap b;
    CUtensorMap a[Shape::kMostRows / kRowStep];
  };
  Maps maps[Shape::kMostGemms];
  GemmCall calls[Shape::kMostGemms];
  int count;
};

// Those of a stage in FP8.
struct alignas(8) StageScales {
  float blocks[2];
  float rows[kFp8Group];
};

template <class Shape>
struct alignas(1024) SharedMemory {
  // Every pair but the first two has a step, and its loader waits for both blocks' math warps,
  // which wait for their epilogues. So no reader is more than kStages + 5 pairs behind the one
  // being announced, and a slot of the queue needs no barrier to say that it is free.
  static constexpr int kQueueSlots = 16;
  static_assert(Shape::kStages + 5 < kQueueSlots);

  struct alignas(1024) Stage {
    std::byte b[2 * Shape::kBlockBytes];
    std::byte a[Shape::kMostRows * Shape::kRowBytes];
  };
  Stage stages[Shape::kStages];
  // A tile in bf16. Vector v of row r lies at v ^ r % 8, which spreads a column over the banks.
  std::byte products[Shape::kMostRows][2 * Shape::kBlock * sizeof(Bf16)];
  TilePair queue[kQueueSlots];
  StageScales scales[Shape::kInFp8 ? Shape::kStages : 1];

  Barrier announced[kQueueSlots];  // The first block's loader has put a pair there.
  Barrier loaded[Shape::kStages];  // The bytes from both blocks' loaders have landed.
  Barrier used[Shape::kStages];    // Both blocks' math warps have read the stage.
  Barrier multiplied;              // The math warps have written `products`.
  Barrier stored;                  // The epilogue warps have read their part of it.

  __device__ __forceinline__ void init_barriers() {
    for (const Barrier& barrier : announced) ptx::mbarrier_init(barrier.address(), 1);
    // In FP8, each lane of the loader arrives too, once its scales have landed.
    for (const Barrier& barrier : loaded)
      ptx::mbarrier_init(barrier.address(), Shape::kInFp8 ? 33 : 1);
    for (const Barrier& barrier : used)
      ptx::mbarrier_init(barrier.address(), kBlocksInCluster * kMathWarps);
    ptx::mbarrier_init(multiplied.address(), 32 * kMathWarps);
    ptx::mbarrier_init(stored.address(), 32 * kEpilogueWarps);
    ptx::fence_mbarrier_init();
  }

  // A math warp has read the stage. Both blocks' loaders write to it, so both must hear. `other` is
  // that block's rank.
  __device__ __forceinline__ void release(int slot, int other) const {
    if constexpr (Shape::kInFp8) __syncwarp();  // The other lanes have read its scales.
    if (!ptx::elect_one()) return;
    ptx::mbarrier_arrive(used[slot].address());
    ptx::mbarrier_arrive_remote(ptx::in_block(used[slot].address(), other));
  }

  // Calls body(pair) for each pair that this cluster takes.
  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) const {
    for (RingPosition<kQueueSlots> at;; at.advance()) {
      spin_until(
          [&] { return ptx::mbarrier_passed_in_cluster(announced[at.slot].address(), at.parity); });
      const TilePair pair = queue[at.slot];
      if (pair.expert < 0) return;
      body(pair);
    }
  }
};

}  // namespace ferry::cuda::gemm
