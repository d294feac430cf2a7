// One job of a scatter, as a whole warp sees it, and the ways to copy it through registers.
#pragma once

#include "cuda/block.cuh"
#include "cuda/link_hooks.cuh"
#include "cuda/ptx.cuh"

namespace ferry::cuda {

// Calls f, in every lane, on the `own` row of each of eight lanes from `first`, where that is not
// null.
template <class F>
__device__ __forceinline__ void each_of_eight(const std::byte* own, int first, F f) {
  std::byte* rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i] = from_lane(own, first + i);
#pragma unroll
  for (std::byte* row : rows) {
    if (row != nullptr) f(row);
  }
}

class RowJob {
 public:
  __device__ __forceinline__ RowJob(const ScatterJobs& jobs, int job)
      : regions_(in_shared(jobs.regions)),
        to_(in_shared(jobs.to) + job * jobs.fanout),
        from_(in_shared(jobs.from) + job),
        fanout_(jobs.fanout) {
    unsigned seen = 0;
    each_own_target(
        [&](const Region& region, int row) { seen |= kAny | low_bits(region.row(row)); });
    seen_ = __reduce_or_sync(kAllLanes, seen);
  }

  [[nodiscard]] __device__ __forceinline__ bool empty() const { return seen_ == 0; }
  [[nodiscard]] __device__ __forceinline__ const Region& source() const {
    return regions_[from_->region];
  }
  [[nodiscard]] __device__ __forceinline__ const std::byte* source_row() const {
    return source().row(from_->row);
  }
  [[nodiscard]] __device__ __forceinline__ const std::byte* source_scales() const {
    return source().row_scales(from_->row);
  }
  // Whether the row's length, its source and all its targets are multiples of `unit`, at most 16.
  [[nodiscard]] __device__ __forceinline__ bool aligned(int bytes, unsigned unit) const {
    return ((seen_ | low_bits(source_row()) | bytes) & (unit - 1)) == 0;
  }

  // Calls f(region, row) for each destination, in one lane each.
  template <class F>
  __device__ __forceinline__ void each_own_target(F f) const {
#pragma unroll 1
    for (int k = lane_index(); k < fanout_; k += 32) {
      const RowRef to = to_[k];
      if (to.region >= 0) f(regions_[to.region], to.row);
    }
  }
  // The destination that has this lane's number, or null.
  [[nodiscard]] __device__ __forceinline__ const std::byte* lanes_row() const {
    const RowRef to = target(lane_index());
    return to.region >= 0 ? regions_[to.region].row(to.row) : nullptr;
  }
  // Calls f(row) for each destination, in every lane.
  template <class F>
  __device__ __forceinline__ void each_row(F f) const {
    each_address([](const Region& region, int row) { return region.row(row); },
                 [&](std::byte* row, int) { f(row); });
  }
  // The same unrolled, which is quicker when `f` is one instruction.
  template <class F>
  __device__ __forceinline__ void each_row_unrolled(F f) const {
#pragma unroll 1
    for (int first = 0; first < fanout_; first += 8) {
      const RowRef to = target(first + lane_index() % 8);
      const std::byte* own = to.region >= 0 ? regions_[to.region].row(to.row) : nullptr;
      each_of_eight(own, 0, f);
    }
  }
  // Calls f(scales, their step, i) for each destination in four lanes, which have i = 0 to 3.
  template <class F>
  __device__ __forceinline__ void each_scales(F f) const {
#pragma unroll 1
    for (int first = 0; first < fanout_; first += 8) {
      const RowRef to = target(first + lane_index() % 8);
      if (to.region < 0) continue;
      const Region& region = regions_[to.region];
      f(region.row_scales(to.row), region.scale_step, lane_index() / 8);
    }
  }
  // Calls f(scales, their step) for each destination, in every lane.
  template <class F>
  __device__ __forceinline__ void each_scales_together(F f) const {
    each_address([](const Region& region, int row) { return region.row_scales(row); },
                 [&](std::byte* scales, int k) { f(scales, regions_[to_[k].region].scale_step); });
  }

 private:
  template <class Address, class F>
  __device__ __forceinline__ void each_address(Address address, F f) const {
#pragma unroll 1
    for (int first = 0; first < fanout_; first += 32) {
      const RowRef to = target(first + lane_index());
      const std::byte* own = to.region >= 0 ? address(regions_[to.region], to.row) : nullptr;
      for (unsigned left = __ballot_sync(kAllLanes, to.region >= 0); left != 0; left &= left - 1) {
        const int lane = __ffs(static_cast<int>(left)) - 1;
        f(from_lane(own, lane), first + lane);
      }
    }
  }

  static constexpr unsigned kAny = 16;
  [[nodiscard]] __device__ __forceinline__ RowRef target(int k) const {
    return k < fanout_ ? to_[k] : RowRef::none();
  }
  static __device__ __forceinline__ unsigned low_bits(const std::byte* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % 16;
  }

  const Region* regions_;
  const RowRef* to_;
  const RowRef* from_;
  int fanout_;
  unsigned seen_;
};

// A row that has one destination, with the part of a RowJob's interface that copying needs.
struct SoleJob {
  Copy copy;

  [[nodiscard]] __device__ __forceinline__ const std::byte* source_row() const { return copy.from; }
  [[nodiscard]] __device__ __forceinline__ const std::byte* lanes_row() const {
    return lane_index() == 0 ? copy.to : nullptr;
  }
  template <class F>
  __device__ __forceinline__ void each_row(F f) const {
    f(copy.to);
  }
};

// A RowJob that has one destination, with its addresses worked out.
class OneTargetJob {
 public:
  __device__ __forceinline__ OneTargetJob(const ScatterJobs& jobs, int job) {
    const RowRef from = in_shared(jobs.from)[job];
    const RowRef to = in_shared(jobs.to)[job];
    if (to.region < 0) return;
    const Region* regions = in_shared(jobs.regions);
    copy_ = {regions[from.region].row(from.row), regions[to.region].row(to.row),
             regions[to.region].row_scales(to.row)};
    scale_step_ = regions[to.region].scale_step;
  }

  [[nodiscard]] __device__ __forceinline__ bool empty() const { return copy_.to == nullptr; }
  [[nodiscard]] __device__ __forceinline__ const std::byte* source_row() const {
    return copy_.from;
  }
  [[nodiscard]] __device__ __forceinline__ bool aligned(int bytes, unsigned unit) const {
    const auto addresses =
        reinterpret_cast<uintptr_t>(copy_.from) | reinterpret_cast<uintptr_t>(copy_.to);
    return ((addresses | bytes) & (unit - 1)) == 0;
  }
  template <class F>
  __device__ __forceinline__ void each_row(F f) const {
    f(copy_.to);
  }
  template <class F>
  __device__ __forceinline__ void each_row_unrolled(F f) const {
    f(copy_.to);
  }
  template <class F>
  __device__ __forceinline__ void each_scales(F f) const {
    if (lane_index() % 8 == 0) f(copy_.to_scales, scale_step_, lane_index() / 8);
  }

 private:
  Copy copy_{};
  int64_t scale_step_ = 0;
};

// Names a job's source and destinations to the hooks.
template <class Job>
__device__ __forceinline__ link_hooks::Access start_access(const Job& job, int bytes) {
  const bool writes = lane_index() < 31;
  return {writes ? job.lanes_row() : job.source_row(), bytes, writes};
}

inline constexpr int kLoadsInFlight = 8;
inline constexpr int kCopyPiece = kLoadsInFlight * 32 * sizeof(uint4);

// A warp copies kLoads values of type T a lane, from byte `begin` of the row, and not past `end`.
template <class T, int kLoads, class Job>
__device__ __forceinline__ void copy_piece(const Job& job, const std::byte* from, int begin,
                                           int end) {
  constexpr int kStride = 32 * sizeof(T);
  const int at = begin + lane_index() * static_cast<int>(sizeof(T));
  const link_hooks::Access access = start_access(job, min(end - begin, kLoads * kStride));
  T values[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (i * kStride >= end - at) continue;
    if constexpr (sizeof(T) == sizeof(uint4)) {
      values[i] = ptx::load_once(from + at + i * kStride);
    } else {
      values[i] = *reinterpret_cast<const T*>(from + at + i * kStride);
    }
  }
  access.await();
  job.each_row([&](std::byte* row) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kStride >= end - at) continue;
      if constexpr (sizeof(T) == sizeof(uint4)) {
        ptx::store_once(row + at + i * kStride, values[i]);
      } else {
        *reinterpret_cast<T*>(row + at + i * kStride) = values[i];
      }
    }
  });
}

// Copies all of bytes [begin, end).
template <class T, int kLoads = kLoadsInFlight, class Job>
__device__ __forceinline__ void copy_as(const Job job, int begin, int end) {
  const std::byte* from = job.source_row();
#pragma unroll 1
  for (; begin < end; begin += kLoads * 32 * static_cast<int>(sizeof(T)))
    copy_piece<T, kLoads>(job, from, begin, end);
}

inline __device__ __noinline__ void copy_unaligned(const RowJob job, int row_bytes, int begin,
                                                   int end) {
  if (job.aligned(row_bytes, 2)) {
    copy_as<uint16_t>(job, begin, end);
  } else {
    copy_as<uint8_t>(job, begin, end);
  }
}

inline constexpr int kScalesAtOnce = 64;

// Up to kScalesAtOnce of a row's scales from `first` on, loaded into a warp's registers.
template <class T = uint32_t>
class Scales {
 public:
  __device__ __forceinline__ Scales(const std::byte* from, int64_t step, int first, int count)
      : low_(first + lane_index()), count_(count) {
    if (low_ < count) values_[0] = *reinterpret_cast<const T*>(from + low_ * step);
    if (low_ + 32 < count) values_[1] = *reinterpret_cast<const T*>(from + (low_ + 32) * step);
  }
  __device__ __forceinline__ void store(std::byte* to, int64_t step) const {
    if (low_ < count_) *reinterpret_cast<T*>(to + low_ * step) = values_[0];
    if (low_ + 32 < count_) *reinterpret_cast<T*>(to + (low_ + 32) * step) = values_[1];
  }

 private:
  int low_;
  int count_;
  T values_[2] = {};
};

// A scale may be several values of type T.
template <class T>
__device__ __forceinline__ void copy_scales_as(const RowJob& job, const RowFormat& format) {
  const std::byte* from = job.source_scales();
  const int64_t from_step = job.source().scale_step;
#pragma unroll 1
  for (int at = 0; at < format.scale_bytes; at += sizeof(T)) {
#pragma unroll 1
    for (int first = 0; first < format.scales; first += kScalesAtOnce) {
      const Scales<T> scales(from + at, from_step, first, format.scales);
      job.each_scales_together([&](std::byte* to, int64_t step) { scales.store(to + at, step); });
    }
  }
}

__device__ __forceinline__ void copy_scales(const RowJob& job, const RowFormat& format) {
  if (format.scales == 0) return;
  if (format.scale_bytes % 4 == 0) {
    copy_scales_as<uint32_t>(job, format);
  } else {
    copy_scales_as<uint8_t>(job, format);
  }
}

}  // namespace ferry::cuda
