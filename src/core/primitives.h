// The contract between the kernels and a back end: a class that satisfies CtaBackEnd.
//
// A CTA is a thread block on CUDA, and one thread on the CPU. The kernels are written as if by one
// thread: all the threads of a CTA make the same calls with the same arguments, and only the bodies
// of loops differ between them. A member whose name ends in _sync, or that is marked "Syncs", ends
// in a barrier of the CTA.
#pragma once

#include <concepts>

#include "core/row_jobs.h"

namespace ferry {

// The warp at which a loop starts: iteration i goes to the i-th thread from there, wrapping around
// the CTA's 16 warps. A plain for_each starts at warp 0. Short loops between two barriers run at
// the same time if they start on different warps, which overlaps their loads.
enum class FirstWarp : uint8_t {};

// The most values that one `preload` can keep: one for each thread.
inline constexpr int kMaxPreloads = 512;

// What a CTA learns as it arrives at a counter of the whole launch. The counter's low half counts
// the CTAs, and its high half counts their flags.
struct GridArrival {
  bool last;
  bool flagged;

  static constexpr uint32_t share(bool flag) { return flag ? 0x10001 : 1; }
  static constexpr GridArrival at(uint32_t counter, int ctas) {
    return {static_cast<int>(counter & 0xffff) == ctas, counter > 0xffff};
  }
};

// Stands for a kernel's lambda in the concepts below.
template <class Result, class... Arguments>
struct Callback {
  FERRY_HOST_DEVICE Result operator()(Arguments... /*arguments*/) const { return Result(); }
};

// Loops over a CTA's threads, and what those threads do together on their scratch memory.
template <class Cta>
concept CtaLoops = requires(const Cta cta, FirstWarp warps, int n, Callback<void, int> body,
                            Callback<int, int> load, Callback<void, int, int> use,
                            Callback<bool, int> test, int* word, uint32_t* bits, int64_t* sums) {
  // This CTA's index among those of the launch, and their number.
  { cta.index() } -> std::same_as<int>;
  { cta.count() } -> std::same_as<int>;
  // The memory that its threads share.
  { cta.scratch() } -> std::same_as<std::byte*>;
  cta.barrier();

  // These call body(0) ... body(n - 1), spread over the threads.
  cta.for_each(n, body);
  cta.for_each_on(warps, n, body);
  cta.for_each_sync(n, body);
  // Calls use(i, load(i)) for each i < n, with several of a thread's loads in flight.
  cta.for_each_loaded_sync(n, load, use);
  // How such a `load` reads memory that may be a peer's.
  { cta.load_from_peer(n) } -> std::same_as<int>;
  // `preload` starts load(0) ... load(n - 1), so that they overlap a wait. `for_each_preloaded`
  // later calls use(i, load(i)) for the first n, on the same threads. A back end may put the loads
  // off until then, so what they read must not change in between. n <= kMaxPreloads.
  cta.for_each_preloaded(cta.preload(warps, n, load), n, use);
  // Whether test(i) holds for every i < n.
  { cta.all_of_sync(n, test) } -> std::same_as<bool>;
  // Whether every thread passes true. Syncs.
  { cta.sync_and(true) } -> std::same_as<bool>;

  // Atomic updates of scratch. `add` and `set_bits` return the value before.
  { cta.add(word, n) } -> std::same_as<int>;
  { cta.set_bits(bits, 1U) } -> std::same_as<uint32_t>;
  cta.min(word, n);
  cta.max(word, n);
  // Sets a word of scratch to 1. Several threads may do so at once.
  cta.set_flag(word);

  // stable_rank(keys, n, counters, bins, out) sets out[i] = counters[keys[i]]++ in the order of i,
  // skipping negative keys. Syncs, unless n is 0.
  cta.stable_rank(word, n, word, n, word);
  // scan(values, runs, length, sums) takes an exclusive prefix sum within each run of `length`
  // values, and stores each run's total in `sums`. Syncs.
  cta.scan(sums, n, n, sums);
};

// Ordering between CTAs, between ranks, and with the host. An epoch is a counter that only rises.
// `peer` is the rank that will wait for it, which a back end may have to wake.
template <class Cta>
concept CtaSignals = requires(const Cta cta, int peer, uint64_t& epoch, uint64_t value,
                              uint32_t& counter, const int32_t& raised, Callback<bool> flag) {
  // Waits until all of this CTA's writes have been performed, the row movers' included. Syncs.
  cta.complete_writes();
  // Follows complete_writes. The CTA that arrives last has acquired the writes of all the others,
  // and learns whether flag() was true in any of them. Syncs.
  { cta.arrive_last(counter, flag) } -> std::same_as<GridArrival>;

  // The rest are for a single thread to call.

  // Publishes, at system scope, all that this CTA did before its last barrier. The row movers'
  // writes need complete_writes first.
  cta.release(peer, epoch, value);
  // The same for an epoch that only this rank's CTAs wait for, which is cheaper.
  cta.release_to_ctas(epoch, value);
  // A release in two steps, so that one fence can serve several stores.
  cta.fence();
  cta.store_relaxed(peer, epoch, value);
  // The first step of release_to_ctas.
  cta.fence_for_ctas();
  // A fence that also keeps a store before a later load.
  cta.sequential_fence();
  { cta.acquire(epoch) } -> std::same_as<uint64_t>;
  // Acquires a counter that the caller's own kernel or thread raises, which wakes nobody.
  { cta.acquire_counter(raised) } -> std::same_as<int32_t>;
  { cta.load_relaxed(epoch) } -> std::same_as<uint64_t>;
  // Stores a word that the host may be reading. It orders nothing, and wakes nobody.
  cta.store_unordered(epoch, value);
  // Raises one of this rank's own epochs. True in the one caller that raised it.
  { cta.claim(epoch, value) } -> std::same_as<bool>;
  // A relaxed atomic addition in this rank's memory, which returns the value before.
  { cta.accumulate(epoch, value) } -> std::same_as<uint64_t>;
  // The same at system scope, for a counter that peers read.
  cta.accumulate_for_peers(epoch, value);
  // Wakes this rank's proxy thread, if that sleeps when it is idle.
  cta.wake_proxy();

  // A clock, in nanoseconds.
  { cta.now() } -> std::same_as<uint64_t>;
  // pause(most_ns) yields inside a spin loop. It is true when the deadline is worth checking.
  { typename Cta::Waiter(cta).pause(value) } -> std::same_as<bool>;
};

// All that reads or writes a row's bytes. row_jobs.h says what each kind of job does. The writes
// may still be on their way until complete_writes.
template <class Cta>
concept CtaRowMovers =
    requires(Cta cta, int n, std::byte* memory, const ScatterJobs& scatters,
             const GatherJobs& gathers, const FanJobs& fans, const CopyJobs& copies,
             const DotAndScaleJobs& dots, const RowFormat& format) {
      // For throughput. These four sync.
      cta.scatter(scatters);
      cta.gather(gathers);
      // Does two gathers of one type and row size, in either order or at once. It also calls
      // body(0) ... body(n - 1), on threads that the others do not wait for until the end.
      cta.gather_both(gathers, gathers, n, Callback<void, int>());
      // Does `scatter` and for_each_loaded_sync(n, load, use), in either order or at once.
      cta.scatter_overlapped(scatters, n, Callback<int, int>(), Callback<void, int, int>());

      // For latency.
      cta.fan_out(fans, /*cell_of=*/Callback<std::byte*, int, int>());
      cta.copy(copies);
      // gather_part(jobs, part, parts) adds this CTA's columns of sums that `parts` CTAs share. It
      // needs fanin <= kFewTerms, and rows of whole, aligned 16-byte vectors.
      cta.gather_part(gathers, n, n);
      cta.gather_part(gathers, n, n, /*rehearsed=*/true);

      // With copy_rows(count, width, bytes, describe), all the CTAs together make the copy
      // describe(job, k) for each job < count and k < width, unless its `to` is null. width <=
      // kFewTerms.
      cta.copy_rows(n, n, n, Callback<Copy, int, int>());
      // digest(n, format, locate, use) calls use(i, the hash of row locate(i)) in one thread, for
      // each row that is present. Syncs.
      cta.digest(n, format, Callback<Located, int>(), Callback<void, int, uint32_t>());
      cta.dot_and_scale(dots);
      cta.zero(memory, n);
    };

// What only makes a launch faster. A back end may do nothing in any of these.
template <class Cta>
concept CtaHints = requires(Cta cta, const std::byte* memory, int bytes) {
  // The memory is this device's own.
  cta.prefetch(memory, bytes);
  // rehearse_gather(warp, flat) has that warp run the code of a `rehearsed` gather_part on nothing.
  // A GEMM pushes that code out of every cache, and a launch behind one has time to fetch it.
  cta.rehearse_gather(FirstWarp{}, true);
  // No value that has been computed so far will be used again, so none need keep a register.
  cta.drop_cached_values();
  // Programmatic dependent launch. Until pdl_wait, the launch before may still be running, and only
  // scratch and `prefetch` are safe, unless that launch is known to be a GEMM. pdl_trigger lets the
  // next launch take SMs. Unless that is a GEMM which runs beside this launch, it must have no more
  // rows to move, and no peer to wait for.
  cta.pdl_wait();
  cta.pdl_trigger();
};

template <class Cta>
concept CtaBackEnd = CtaLoops<Cta> && CtaSignals<Cta> && CtaRowMovers<Cta> && CtaHints<Cta>;

}  // namespace ferry
