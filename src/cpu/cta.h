// The CPU's CTA: one thread. core/primitives.h says what each member means.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "core/primitives.h"
#include "core/system.h"
#include "cpu/rows.h"
#include "cpu/wait_queue.h"

namespace ferry::cpu {

// What a thread keeps from one operation to the next.
struct Workspace {
  std::vector<std::byte> scratch;
  std::vector<std::byte> quantized;  // Room for one quantised row with its scales.
};

struct CtaSetup {
  int index;
  int count;
  int rank;
  int spins;
  std::span<WaitQueue* const> wait_queues;  // By rank.
  const RowKernels* kernels;
  Workspace* workspace;
  const std::function<void()>* idle;  // Called between sleeps, or null.
  const std::function<void()>* wake_proxy;
};

// While it exists, its thread rounds to nearest and keeps subnormals, whatever the caller set.
class IeeeArithmetic {
 public:
  IeeeArithmetic();
  IeeeArithmetic(const IeeeArithmetic&) = delete;
  IeeeArithmetic& operator=(const IeeeArithmetic&) = delete;
  ~IeeeArithmetic();

 private:
  uint64_t callers_mode_;
};

class Cta {
 public:
  explicit Cta(const CtaSetup& setup) : setup_(setup) {}

  [[nodiscard]] int index() const { return setup_.index; }
  [[nodiscard]] int count() const { return setup_.count; }
  [[nodiscard]] std::byte* scratch() const { return setup_.workspace->scratch.data(); }

  template <class F>
  static void for_each_sync(int n, F f) {
    for (int i = 0; i < n; ++i) f(i);
  }
  template <class Load, class F>
  static void for_each_loaded_sync(int n, Load load, F f) {
    for (int i = 0; i < n; ++i) f(i, load(i));
  }
  template <class T>
  static T load_from_peer(const T& value) {
    return value;
  }
  template <class F>
  static void for_each(int n, F f) {
    for_each_sync(n, f);
  }
  template <class F>
  static void for_each_on(FirstWarp /*warps*/, int n, F f) {
    for_each_sync(n, f);
  }
  template <class Load>
  static Load preload(FirstWarp /*warps*/, int /*n*/, Load load) {
    return load;
  }
  template <class Load, class F>
  static void for_each_preloaded(Load preloaded, int n, F f) {
    for_each_loaded_sync(n, preloaded, f);
  }
  static bool sync_and(bool own) { return own; }
  static void barrier() {}
  template <class F>
  static bool all_of_sync(int n, F f) {
    bool holds = true;
    for (int i = 0; i < n; ++i) holds = f(i) && holds;
    return holds;
  }
  static int add(int* to, int value) { return std::exchange(*to, *to + value); }
  static uint32_t set_bits(uint32_t* to, uint32_t bits) { return std::exchange(*to, *to | bits); }
  static void min(int* to, int value) { *to = value < *to ? value : *to; }

  static void max(int* to, int value) { *to = value > *to ? value : *to; }

  static void set_flag(int* flag) { *flag = 1; }

  static void stable_rank(const int* keys, int n, int* counters, int /*bins*/, int* out) {
    for (int i = 0; i < n; ++i) {
      if (keys[i] >= 0) out[i] = counters[keys[i]]++;
    }
  }
  static void scan(int64_t* values, int runs, int length, int64_t* sums) {
    for (int run = 0; run < runs; ++run) {
      int64_t sum = 0;
      for (int i = 0; i < length; ++i) sum += std::exchange(*values++, sum);
      sums[run] = sum;
    }
  }

  void scatter(const ScatterJobs& jobs);
  template <class Load, class F>
  void scatter_overlapped(const ScatterJobs& jobs, int n, Load load, F f) {
    for_each_loaded_sync(n, load, f);
    scatter(jobs);
  }
  void gather(const GatherJobs& jobs) const;
  template <class F>
  void gather_both(const GatherJobs& first, const GatherJobs& second, int n, F f) const {
    for_each_sync(n, f);
    gather(first);
    gather(second);
  }
  template <class Describe>
  void copy_rows(int jobs, int width, int bytes, Describe describe) const {
    for (int job = index(); job < jobs && bytes > 0; job += count()) {
      for (int k = 0; k < width; ++k) {
        if (const Copy row = describe(job, k); row.to != nullptr)
          std::memcpy(row.to, row.from, bytes);
      }
    }
  }
  template <class CellOf>
  void fan_out(const FanJobs& jobs, CellOf cell_of) {
    std::array<Region, kFewTerms + 1> regions{jobs.source};
    std::array<RowRef, kFewTerms> to{};
    for (RowRef from{0, jobs.first}; from.row < jobs.first + jobs.count; ++from.row) {
      int count = 0;
      for (int k = 0; k < jobs.fanout; ++k) {
        std::byte* cell = cell_of(from.row, k);
        if (cell == nullptr) continue;
        to.at(count) = {count + 1, 0};
        regions.at(++count) = {cell, 0, cell + jobs.format.bytes, 0, sizeof(uint32_t), 0, 0, 1};
      }
      scatter({regions.data(), &from, to.data(), 1, count, jobs.format, jobs.quantize, false});
    }
  }
  void copy(const CopyJobs& jobs) const;
  void gather_part(const GatherJobs& jobs, int part, int /*parts*/,
                   bool /*rehearsed*/ = false) const {
    if (part == 0) gather(jobs);
  }
  template <class Locate, class Use>
  void digest(int count, const RowFormat& format, Locate locate, Use use) const {
    for (int i = 0; i < count; ++i) {
      if (const Located row = locate(i); row.present) use(i, setup_.kernels->digest(row, format));
    }
  }
  void dot_and_scale(const DotAndScaleJobs& jobs) const {
    const RowRange range = jobs.rows_of(index(), count());
    for (int64_t row = range.first; row < range.end; row += count())
      setup_.kernels->dot_and_scale(jobs, row);
  }
  static void zero(std::byte* to, int64_t bytes) {
    if (bytes > 0) std::memset(to, 0, bytes);
  }

  static void prefetch(const std::byte* /*from*/, int /*bytes*/) {}

  static void rehearse_gather(FirstWarp /*warp*/, bool /*flat*/) {}
  static void drop_cached_values() {}
  static void pdl_wait() {}
  static void pdl_trigger() {}

  // Scatter and gather drain their streaming stores themselves.
  static void complete_writes() {}
  template <class Flag>
  [[nodiscard]] GridArrival arrive_last(uint32_t& counter, Flag flag) const {
    const std::atomic_ref arrived(counter);
    const uint32_t own = GridArrival::share(flag());
    const GridArrival arrival = GridArrival::at(arrived.fetch_add(own) + own, count());
    if (arrival.last) arrived.store(0);
    return arrival;
  }

  // Every access to an epoch is sequentially consistent, so that a thread that is about to sleep
  // either sees the new value or is woken.
  void release(int peer, uint64_t& epoch, uint64_t value) const {
    std::atomic_ref(epoch).store(value);
    setup_.wait_queues[peer]->wake_all();
  }
  void release_to_ctas(uint64_t& epoch, uint64_t value) const {
    release(setup_.rank, epoch, value);
  }
  static void fence();
  static void fence_for_ctas() { fence(); }
  static void sequential_fence() { fence(); }
  void store_relaxed(int peer, uint64_t& epoch, uint64_t value) const {
    release(peer, epoch, value);
  }
  static uint64_t acquire(uint64_t& epoch) { return std::atomic_ref(epoch).load(); }
  static int32_t acquire_counter(const int32_t& counter) {
    return __atomic_load_n(&counter, __ATOMIC_ACQUIRE);
  }
  static uint64_t load_relaxed(uint64_t& epoch) { return acquire(epoch); }
  static void store_unordered(uint64_t& word, uint64_t value) {
    std::atomic_ref(word).store(value, std::memory_order_relaxed);
  }
  bool claim(uint64_t& epoch, uint64_t value) const {
    const bool raised = std::atomic_ref(epoch).exchange(value) != value;
    setup_.wait_queues[setup_.rank]->wake_all();
    return raised;
  }
  static uint64_t accumulate(uint64_t& counter, uint64_t value) {
    return std::atomic_ref(counter).fetch_add(value, std::memory_order_relaxed);
  }
  static void accumulate_for_peers(uint64_t& counter, uint64_t value) {
    std::atomic_ref(counter).fetch_add(value);
  }
  void wake_proxy() const { (*setup_.wake_proxy)(); }
  static uint64_t now() {
    return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  }

  class Waiter {
   public:
    explicit Waiter(const Cta& cta)
        : idle_(cta.setup_.idle),
          backoff_(*cta.setup_.wait_queues[cta.setup_.rank], cta.setup_.spins) {}
    bool pause(uint64_t most_ns = UINT64_MAX) {
      const std::chrono::nanoseconds longest(std::min<uint64_t>(most_ns, 20'000'000));
      if (!backoff_.pause(longest)) return false;
      if (idle_ != nullptr) (*idle_)();
      return true;
    }

   private:
    const std::function<void()>* idle_;
    Backoff backoff_;
  };

 private:
  const CtaSetup& setup_;
  int64_t written_ = 0;  // The bytes that scatter has written in this launch.
};
static_assert(CtaBackEnd<Cta>);

}  // namespace ferry::cpu
