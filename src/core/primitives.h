// What a back end gives the schedule: a Cta, and the tables of rows that a CTA moves.
//
// A CTA is a thread block on CUDA and one thread on the CPU. All its threads make the same calls,
// with the same arguments. Calls marked (b) end in a barrier of the CTA.
//
//   index(), count()     this CTA among those of the launch
//   scratch()            memory that its threads share
//   each(n, f)       (b) f(0) ... f(n - 1), spread over the threads
//   for_each_loaded_sync(n, load, f)
//                    (b) the same for f(i, load(i)), with several of a thread's loads in flight
//   spread(n, f)         each(n, f) with no barrier
//   beside(k, n, f)      the same, on other threads for each k from 1 to 5, so that tasks overlap
//   all(n, f)        (b) whether f holds for each
//   hold(k, n, load)     gives load(0) ... load(n - 1), n <= kMaxPreloads, to keep past barriers.
//   They are
//                        computed now or when they are used, so they must be the same throughout.
//   use(held, n, f)      f(i, load(i)) for the first n of them, on the threads of side k
//   unanimous(own)   (b) whether every thread passes true
//   barrier()        (b)
//   add(p, v), min(p, v), max(p, v), set_bits(p, v)
//                        atomic, on scratch. add and set_bits give the value before.
//   raise(flag)          sets a flag on scratch to 1. Several threads may.
//   number(keys, n, counters, bins, out)
//                    (b) out[i] = counters[keys[i]]++ in the order of i, skipping negative keys
//   scan(values, runs, length, sums)
//                    (b) an exclusive prefix sum within each run
//   scatter(jobs)    (b) see ScatterJobs. Its writes may still be on their way.
//   scatter_overlapped(jobs, n, load, f)
//                    (b) scatter(jobs) and for_each_loaded_sync(n, load, f), in any order or at
//                    once
//   gather(jobs)     (b) see GatherJobs
//   copy_rows(count, width, bytes, describe)
//                        all CTAs together copy describe(job, k), for job < count and k < width,
//                        unless its `to` is null. width <= kFewTerms.
//   fan_out(jobs, cell_of)        see FanJobs
//   copy(jobs)           see CopyJobs
//   gather_part(jobs, part, parts)
//                        this CTA's part of a gather that `parts` CTAs have. fanin <= kFewTerms,
//                        and the rows are whole, aligned vectors.
//   digest(n, format, locate, use)
//                    (b) use(i, the digest of row locate(i)), in one thread, for each that is
//                    present
//   weigh(jobs)          see DotAndScaleJobs
//   zero(p, bytes)
//   drop_cached_values()       a hint: nothing that was computed so far will be used again
//   pdl_wait()
//                        until then, the launch before may still be running. Only scratch and
//                        prefetch() are safe.
//   pdl_trigger()           a hint: this launch has no more rows to move, and no peer to wait for
//   complete()       (b) waits until all of the CTA's writes have been performed
//   meet(counter, flag)
//                    (b) follows complete(). The CTA that gets here last has acquired the work of
//                        all the others, and learns whether any of them raised flag().
//
// A single thread may call these:
//
//   release(peer, epoch, value)   publishes, at system scope, all that precedes the last barrier
//   fence(), store_relaxed(peer, epoch, value)    the same in two steps
//   acquire(epoch), load_relaxed(epoch)
//   claim(epoch, value)           raises a local epoch, and is true if this call did it
//   accumulate(counter, value)    a relaxed atomic sum. Gives the value before it.
//   nudge()                       wakes this rank's proxy, unless it polls
//   prefetch(p, bytes)            a hint, for this device's own memory
//   now()                         nanoseconds
//   Waiter(CTA).pause(most_ns)   yields inside a spin. True when the deadline is worth checking.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ferry/types.h"

// Marks code that is written once and compiled for each back end.
#ifdef __CUDACC__
#define FERRY_DEVICE_FN __device__ __forceinline__
#define FERRY_DEVICE_COLD __device__ __noinline__
#define FERRY_HOST_DEVICE __host__ __device__
#else
#define FERRY_DEVICE_FN inline
#define FERRY_DEVICE_COLD __attribute__((cold))
#define FERRY_HOST_DEVICE
#endif

namespace ferry {

// n / d, for n >= 0 and d > 0. A GPU has no integer division, and its stand-in for signed numbers
// is a chain of some twenty instructions.
constexpr int quotient(int n, int d) {
  return static_cast<int>(static_cast<unsigned>(n) / static_cast<unsigned>(d));
}

// The same in five, for an index into a table, the places or the ranks. Below 2^20, (n + 0.5) / d
// lies further from an integer than a product with the approximate reciprocal can err.
FERRY_HOST_DEVICE inline int small_quotient(int n, int d) {
#ifdef __CUDA_ARCH__
  constexpr float kUnits = 0x1p23F;  // Its last place is 1.
  const float half_up = __int_as_float(n | __float_as_int(kUnits)) - (kUnits - 0.5F);
  float reciprocal = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(static_cast<float>(d)));
  return __float_as_int(__fmaf_rz(half_up, reciprocal, kUnits)) & 0x7fffff;
#else
#ifdef FERRY_SANITIZED
  if (n < 0 || n >= 1 << 20) __builtin_trap();
#endif
  return n / d;
#endif
}

FERRY_DEVICE_FN int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// f(0) ... f(n - 1) in one thread, with the loads of several in flight together.
template <class F>
FERRY_DEVICE_FN void repeat(int n, F f) {
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
  for (int i = 0; i < n; ++i) f(i);
}

// The same for f(i, load(i)). Loads go together whatever n is, and f may store.
template <class Load, class F>
FERRY_DEVICE_FN void repeat_loaded(int n, Load load, F f) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int first = 0; first < n; first += 8) {
    // A GPU has too few predicates for eight conditional loads, and would make two trips.
    decltype(load(0)) batch[8];
    for (int i = 0; i < 8; ++i) batch[i] = load(first + i < n ? first + i : first);
    for (int i = 0; i < 8; ++i) {
      if (first + i < n) f(first + i, batch[i]);
    }
  }
}

// CTAs meet at a counter, whose low half counts them and whose high half counts their flags.
struct GridArrival {
  bool last;
  bool flagged;

  static constexpr uint32_t share(bool flag) { return flag ? 0x10001 : 1; }
  static constexpr GridArrival at(uint32_t counter, int ctas) {
    return {static_cast<int>(counter & 0xffff) == ctas, counter > 0xffff};
  }
};

// The most entries, jobs x fan-out or jobs x fan-in, in one table.
inline constexpr int kTableEntries = 2048;

// Where the rows of a tensor, or of a part of a window, lie. All distances are in bytes.
struct Region {
  std::byte* data;
  int64_t pitch;
  std::byte* scales;
  int64_t scale_pitch;  // From one row's scales to the next's.
  int64_t scale_step;   // From one scale of a row to the next.
  int64_t block_pitch;  // Column-major scales start afresh every `block_rows` rows, if that is > 0.
  int32_t block_rows;
  int32_t rows;

  [[nodiscard]] constexpr std::byte* row(int index) const { return data + index * pitch; }
  [[nodiscard]] FERRY_HOST_DEVICE std::byte* row_scales(int index) const {
    if (block_rows == 0) return scales + index * scale_pitch;
    const int block = quotient(index, block_rows);
    return scales + block * block_pitch + (index - block * block_rows) * scale_pitch;
  }
};

struct alignas(8) RowRef {
  int32_t region;  // Negative for no row.
  int32_t row;

  static constexpr RowRef none() { return {-1, 0}; }
};

// A row as it is written.
struct RowFormat {
  int32_t bytes;
  int32_t scales;
  int32_t scale_bytes;  // Of each.

  [[nodiscard]] constexpr int64_t total_bytes() const {
    return bytes + int64_t{scales} * scale_bytes;
  }
};

struct Located {
  bool present;
  const std::byte* data;
  const std::byte* scales;
  int64_t scale_step;
};

// Job j reads row from[j] once, and writes it to each of to[j * fanout ...].
struct ScatterJobs {
  const Region* regions;
  const RowRef* from;  // Read only for jobs that have a destination.
  const RowRef* to;
  int count;
  int fanout;
  RowFormat format;
  int quantize;  // FERRY_QUANTIZE_*. If set, the source holds `format.bytes` bf16 values.
  bool bulk;     // Throughput matters, not latency.
};

struct alignas(16) Term {
  enum Role : uint32_t {
    kOuter,  // Goes straight into the sum.
    kInner,  // Goes into a partial sum,
    kClose   // which this term ends: it is rounded to the rows' type and goes into the sum.
  };
  const std::byte* row;  // Null for no term.
  float weight;
  Role role;
};

// Job j adds terms[j * fanin ...] in order, in fp32 from zero, and writes the result to to[j].
// The back end may rearrange `terms`.
struct GatherJobs {
  Term* terms;
  std::byte* const* to;  // Null to skip a job.
  int count;
  int fanin;
  int dtype;
  int bytes;          // Of a row.
  bool streaming;     // Nobody will read the results soon.
  bool flat = false;  // Every role is known to be kOuter.
};

// The most terms of a sum, or cells of a row, in the primitives that are for latency.
inline constexpr int kFewTerms = 32;

// The most values that a CTA can hold.
inline constexpr int kMaxPreloads = 512;

// The next two are for latency as well. Their rows are whole, aligned vectors of 16 bytes, and
// their scales are words.

// Each of `rows` is read once, and written to cell_of(row, k) for each k < fanout that gives one.
struct FanJobs {
  const Region& source;
  int first;
  int count;
  int fanout;  // At most kFewTerms.
  RowFormat format;
  int quantize;  // As in ScatterJobs. A cell has the scales right after the row.
};

struct alignas(16) Copy {
  const std::byte* from;  // Its scales are right after it.
  std::byte* to;
  std::byte* to_scales;
};

struct CopyJobs {
  const Copy* copies;
  int count;
  RowFormat format;
  int64_t scale_step;  // At the destinations.
};

struct RowRange {
  int64_t first;
  int64_t end;
};

// For `count` rows from `first`, which all CTAs share: dots[j] is the dot product of rows j and
// others j (see kDotLanes), and row j then becomes a sum of one term, of weight weights[j].
struct DotAndScaleJobs {
  std::byte* rows;
  int64_t pitch;
  const std::byte* others;
  int64_t others_pitch;
  const float* weights;
  float* dots;  // Null for no dot products.
  int dtype;
  int bytes;  // Of a row.
  int first;
  int count;
  int earlier;  // Rows of this launch. Dealing goes on from there, so short runs spread too.

  // A worker takes every `workers`-th row.
  [[nodiscard]] constexpr RowRange rows_of(int worker, int workers) const {
    return {int64_t{first} + (worker + workers - earlier % workers) % workers,
            int64_t{first} + count};
  }
};

}  // namespace ferry
