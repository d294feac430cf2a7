// CUDA's CTA: a thread block. core/primitives.h says what each member means.
#pragma once

#include "cuda/counting.cuh"
#include "cuda/digest.cuh"
#include "cuda/dot_and_scale.cuh"
#include "cuda/few_copies.cuh"
#include "cuda/few_sums.cuh"
#include "cuda/gather.cuh"
#include "cuda/quotient.cuh"
#include "cuda/scatter.cuh"

namespace ferry::cuda {

class Cta {
 public:
  // Every kernel reaches a barrier before it uses a primitive that reads block_state.
  __device__ __forceinline__ explicit Cta(const BlockSetup& setup) : tma_(setup.tma) {
    drop_cached_values();
    if (thread_ == kThreads / 2) block_state = {setup};
  }

  static FERRY_DEVICE_FN int index() { return static_cast<int>(blockIdx.x); }
  static FERRY_DEVICE_FN int count() { return static_cast<int>(gridDim.x); }
  FERRY_DEVICE_FN std::byte* scratch() const {
    return static_cast<std::byte*>(__cvta_shared_to_generic(scratch_));
  }

  template <class F>
  FERRY_DEVICE_FN void for_each(int n, F f) const {
#pragma unroll 1
    for (int i = static_cast<int>(thread_); i < n; i += kThreads) f(i);
  }
  template <class F>
  FERRY_DEVICE_FN void for_each_on(FirstWarp warps, int n, F f) const {
#pragma unroll 1
    for (int i = first_on(warps); i < n; i += kThreads) f(i);
  }
  template <class T>
  struct Preloaded {
    int index;
    T value;
  };
  template <class Load>
  FERRY_DEVICE_FN auto preload(FirstWarp warps, int n, Load load) const
      -> Preloaded<decltype(load(0))> {
    static_assert(kMaxPreloads <= kThreads);
    Preloaded<decltype(load(0))> held{first_on(warps), {}};
    if (held.index < n) held.value = load(held.index);
    return held;
  }
  template <class T, class F>
  static FERRY_DEVICE_FN void for_each_preloaded(const Preloaded<T>& held, int n, F f) {
    if (held.index < n) f(held.index, held.value);
  }
  static FERRY_DEVICE_FN bool sync_and(bool own) { return __syncthreads_and(own) != 0; }
  static FERRY_DEVICE_FN void barrier() { __syncthreads(); }
  template <class F>
  FERRY_DEVICE_FN void for_each_sync(int n, F f) const {
    for_each(n, f);
    __syncthreads();
  }
  template <class Load, class F>
  FERRY_DEVICE_FN void for_each_loaded_sync(int n, Load load, F f) const {
    for_each_loaded<kTableEntries / kThreads>(kThreads, n, load, f);
    __syncthreads();
  }
  template <class T>
  static FERRY_DEVICE_FN T load_from_peer(const T& value) {
    link_hooks::start_read(&value, sizeof value);
    return value;
  }
  template <class F>
  FERRY_DEVICE_FN bool all_of_sync(int n, F f) const {
    bool holds = true;
    for_each(n, [&](int i) { holds = f(i) && holds; });
    return sync_and(holds);
  }
  static FERRY_DEVICE_FN int add(int* to, int value) { return atomicAdd(to, value); }
  static FERRY_DEVICE_FN uint32_t set_bits(uint32_t* to, uint32_t bits) {
    return atomicOr(to, bits);
  }
  static FERRY_DEVICE_FN void min(int* to, int value) { atomicMin(to, value); }

  static FERRY_DEVICE_FN void max(int* to, int value) { atomicMax(to, value); }

  static FERRY_DEVICE_FN void set_flag(int* flag) { *static_cast<volatile int*>(flag) = 1; }

  static FERRY_DEVICE_FN void stable_rank(const int* keys, int n, int* counters, int bins,
                                          int* out) {
    cuda::stable_rank(keys, n, counters, bins, out);
  }
  static FERRY_DEVICE_FN void scan(int64_t* values, int runs, int length, int64_t* sums) {
    cuda::scan(values, runs, length, sums);
  }
  static FERRY_DEVICE_FN void scatter(const ScatterJobs& jobs) { cuda::scatter(jobs); }
  // A warp stalls until the copy engine has room for its bulk stores, so only other warps can work
  // while those drain. The first six warps start on the copies at once. The others run the loop and
  // then join in, since bulk copies go to whichever warp is free.
  template <class Load, class F>
  FERRY_DEVICE_FN void scatter_overlapped(const ScatterJobs& jobs, int n, Load load, F f) const {
    constexpr int kCopyingWarps = 6;  // Enough to keep the copy engine busy.
    const int width = goes_in_bulk(jobs) ? kThreads - 32 * kCopyingWarps : kThreads;
    if (static_cast<int>(thread_) >= kThreads - width) for_each_loaded<2>(width, n, load, f);
    cuda::scatter(jobs);
  }
  static FERRY_DEVICE_FN void gather(const GatherJobs& jobs) {
    list_live_jobs(jobs, 0);
    add_listed(jobs, [] {});
  }
  template <class F>
  FERRY_DEVICE_FN void gather_both(const GatherJobs& first, const GatherJobs& second, int n,
                                   F f) const {
    list_live_jobs(first, 0);
    list_live_jobs(second, kThreads / 2);
    add_listed(first, [&] { for_each_on(FirstWarp{kWarps - 1}, n, f); });
  }
  static FERRY_DEVICE_FN void dot_and_scale(const DotAndScaleJobs& jobs) {
    cuda::dot_and_scale(jobs);
  }

  template <class Describe>
  static FERRY_DEVICE_FN void copy_rows(int count, int width, int bytes, Describe describe) {
    cuda::copy_rows(count, width, bytes, describe);
  }

  template <class CellOf>
  static FERRY_DEVICE_FN void fan_out(const FanJobs& jobs, CellOf cell_of) {
    cuda::fan_out(jobs, cell_of);
  }
  static FERRY_DEVICE_FN void copy(const CopyJobs& jobs) { cuda::copy(jobs); }
  FERRY_DEVICE_FN void gather_part(const GatherJobs& jobs, int part, int parts,
                                   bool rehearsed = false) {
    cuda::gather_part(jobs, part, parts, rehearsed);
    drop_cached_values();  // Long sums take every register.
  }

  template <class Locate, class Use>
  static FERRY_DEVICE_FN void digest(int count, const RowFormat& format, Locate locate, Use use) {
    cuda::digest(count, format, locate, use);
  }

  static FERRY_DEVICE_FN void zero(std::byte* to, int64_t bytes) {
    const bool aligned = ((reinterpret_cast<intptr_t>(to) | bytes) & 15) == 0;
    const int unit = aligned ? 16 : 1;
    for (int64_t at = thread_index() * unit; at < bytes; at += kThreads * unit) {
      if (aligned) {
        ptx::store_once(to + at, {});
      } else {
        to[at] = std::byte{0};
      }
    }
  }

  static FERRY_DEVICE_FN void prefetch(const std::byte* from, int bytes) {
    if (((reinterpret_cast<uintptr_t>(from) | bytes) & 15) == 0 && bytes > 0)
      ptx::prefetch_to_l2(from, bytes);
  }

  FERRY_DEVICE_FN void rehearse_gather(FirstWarp warp, bool flat) const {
    if (first_on(warp) < 32) cuda::rehearse_unit(flat);
  }

  // Without this, the compiler keeps values for later code, and spills what the code before it
  // needs.
  FERRY_DEVICE_FN void drop_cached_values() {
    thread_ = ptx::in_register(threadIdx.x);
    scratch_ = ptx::in_register(ptx::shared_address(block_memory));
    __builtin_assume(thread_ < kThreads);
  }
  static FERRY_DEVICE_FN void pdl_wait() { ptx::wait_for_previous_kernel(); }
  static FERRY_DEVICE_FN void pdl_trigger() { ptx::let_next_kernel_start(); }

  // Each thread waits for its own bulk stores to be written, not merely read, and its proxy fence
  // orders them before its ordinary accesses. The barrier then puts all of the block's writes
  // before a release.
  FERRY_DEVICE_FN void complete_writes() const {
#if FERRY_HAS_TMA
    if (tma_) {
      ptx::bulk_wait_written();
      ptx::fence_proxy();
      link_hooks::await_writes();
    }
#endif
    __syncthreads();
  }

  // Each block's addition is a release at this GPU's scope, and the last block's addition acquires
  // them all. That block's own release at system scope is then cumulative over all their writes.
  template <class Flag>
  FERRY_DEVICE_FN GridArrival arrive_last(uint32_t& counter, Flag flag) const {
    if (thread_ == 0) {
      const uint32_t own = GridArrival::share(flag());
      const uint32_t sum = count() == 1 ? own : ptx::add_acq_rel_gpu(&counter, own) + own;
      block_state.arrival = GridArrival::at(sum, count());
      if (count() > 1 && block_state.arrival.last) counter = 0;
    }
    __syncthreads();
    return block_state.arrival;
  }

  static FERRY_DEVICE_FN void fence() {
    ptx::fence_acq_rel_sys();
    link_hooks::await_fence();
  }
  static FERRY_DEVICE_FN void fence_for_ctas() { ptx::fence_acq_rel_gpu(); }
  static FERRY_DEVICE_FN void sequential_fence() { ptx::fence_sc_sys(); }
  static FERRY_DEVICE_FN void store_relaxed(int /*peer*/, uint64_t& epoch, uint64_t value) {
    ptx::store_relaxed_sys(&epoch, value);
  }
  static FERRY_DEVICE_FN void release(int peer, uint64_t& epoch, uint64_t value) {
    fence();
    store_relaxed(peer, epoch, value);
  }
  static FERRY_DEVICE_FN void release_to_ctas(uint64_t& epoch, uint64_t value) {
    ptx::store_release_gpu(&epoch, value);
  }
  static FERRY_DEVICE_FN uint64_t acquire(uint64_t& epoch) { return ptx::load_acquire_sys(&epoch); }
  static FERRY_DEVICE_FN int32_t acquire_counter(const int32_t& counter) {
    return ptx::load_acquire_sys(&counter);
  }
  static FERRY_DEVICE_FN uint64_t load_relaxed(uint64_t& epoch) {
    return ptx::load_relaxed_sys(&epoch);
  }
  static FERRY_DEVICE_FN void store_unordered(uint64_t& word, uint64_t value) {
    *static_cast<volatile uint64_t*>(&word) = value;
  }
  static FERRY_DEVICE_FN bool claim(uint64_t& epoch, uint64_t value) {
    return atomicExch(reinterpret_cast<unsigned long long*>(&epoch), value) != value;
  }
  static FERRY_DEVICE_FN uint64_t accumulate(uint64_t& counter, uint64_t value) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(&counter), value);
  }
  static FERRY_DEVICE_FN void accumulate_for_peers(uint64_t& counter, uint64_t value) {
    atomicAdd_system(reinterpret_cast<unsigned long long*>(&counter), value);
  }
  static FERRY_DEVICE_FN void wake_proxy() {}
  static FERRY_DEVICE_FN uint64_t now() { return ptx::nanoseconds(); }

  class Waiter {
   public:
    __device__ __forceinline__ explicit Waiter(const Cta& /*CTA*/) {}
    // The caller's checks read host memory, so they come only every few hundred microseconds.
    FERRY_DEVICE_FN bool pause(uint64_t /*most_ns*/ = 0) { return ++spins_ % 1024 == 0; }

   private:
    uint32_t spins_ = 0;
  };

 private:
  // Runs on the last `width` threads. The values queue up in registers, so that `f` is compiled
  // only once.
  template <int kDepth, class Load, class F>
  FERRY_DEVICE_FN void for_each_loaded(int width, int n, Load load, F f) const {
#pragma unroll 1
    for (int i = static_cast<int>(thread_) - (kThreads - width); i < n;) {
      decltype(load(0)) queue[kDepth] = {};
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        if (i + k * width >= n) break;
        queue[k] = load(i + k * width);
      }
      link_hooks::await_reads();
#pragma unroll 1
      for (int used = 0; used < kDepth && i < n; ++used, i += width) {
        f(i, queue[0]);
#pragma unroll
        for (int k = 1; k < kDepth; ++k) queue[k - 1] = queue[k];
      }
    }
  }
  // This thread's first iteration of a loop that starts at that warp.
  [[nodiscard]] FERRY_DEVICE_FN int first_on(FirstWarp warps) const {
    const unsigned shift = (kThreads - 32 * static_cast<unsigned>(warps)) % kThreads;
    return static_cast<int>((thread_ + shift) % kThreads);
  }

  bool tma_;
  // Left to itself, the compiler rereads these two from slow special registers at every use.
  unsigned thread_ = 0;
  unsigned scratch_ = 0;
};
static_assert(CtaBackEnd<Cta>);

}  // namespace ferry::cuda
