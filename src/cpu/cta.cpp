#include "cpu/cta.h"

#include <algorithm>
#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/limits.h"

namespace ferry::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kIeeeFloatMode = 0x1f80;
uint64_t swap_float_mode(uint64_t mode) {
  const uint64_t previous = _mm_getcsr();
  _mm_setcsr(static_cast<unsigned>(mode));
  return previous;
}
// Streaming stores are the one kind that a later release does not order.
void drain_streaming_stores() { _mm_sfence(); }
#elif defined(__aarch64__)
constexpr uint64_t kIeeeFloatMode = 0;
uint64_t swap_float_mode(uint64_t mode) {
  uint64_t previous = 0;
  asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(previous) : "r"(mode));
  return previous;
}
void drain_streaming_stores() {}
#else
#error "Ferry's CPU back end needs x86-64 or AArch64"
#endif

void copy_scales(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                 const RowFormat& format) {
  const int size = format.scale_bytes;
  if (from_step == size && to_step == size) {
    std::memcpy(to, from, static_cast<size_t>(format.scales) * size);
    return;
  }
  for (int i = 0; i < format.scales; ++i) std::memcpy(to + i * to_step, from + i * from_step, size);
}

}  // namespace

IeeeArithmetic::IeeeArithmetic() : callers_mode_(swap_float_mode(kIeeeFloatMode)) {}

IeeeArithmetic::~IeeeArithmetic() { swap_float_mode(callers_mode_); }

void Cta::fence() {
#ifndef FERRY_SANITIZED  // ThreadSanitizer refuses fences.
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

void Cta::scatter(const ScatterJobs& jobs) {
  // A small batch's rows are best left in the cache, until there are more than it keeps.
  constexpr int64_t kCachedBytes = int64_t{6} << 20;
  const RowFormat& format = jobs.format;
  std::array<std::byte*, kMaxTopk + 1> rows;  // NOLINT(*-member-init): filled before each use.
  for (int job = 0; job < jobs.count; ++job) {
    const std::span targets(jobs.to + ptrdiff_t{job} * jobs.fanout, jobs.fanout);
    int count = 0;
    for (const RowRef to : targets) {
      if (to.region >= 0) rows[count++] = jobs.regions[to.region].row(to.row);
    }
    if (count == 0) continue;

    Region source = jobs.regions[jobs.from[job].region];
    int row = jobs.from[job].row;
    if (jobs.quantize != FERRY_QUANTIZE_NONE) {
      std::byte* staged = setup_.workspace->quantized.data();
      setup_.kernels->quantize(source.row(row), format.bytes, jobs.quantize, source.global_scale(),
                               staged);
      source = {staged, 0, staged + format.bytes, 0, format.scale_bytes, 0, 0, 1};
      row = 0;
    }
    written_ += int64_t{count} * format.bytes;
    const bool streaming = jobs.throughput || written_ * setup_.count > kCachedBytes;
    setup_.kernels->copy(source.row(row), rows.data(), count, format.bytes, streaming);
    if (format.scales == 0) continue;
    for (const RowRef to : targets) {
      if (to.region < 0) continue;
      const Region& target = jobs.regions[to.region];
      copy_scales(source.row_scales(row), source.scale_step, target.row_scales(to.row),
                  target.scale_step, format);
    }
  }
  drain_streaming_stores();
}

void Cta::copy(const CopyJobs& jobs) const {
  const RowFormat& format = jobs.format;
  for (const Copy& row : std::span(jobs.copies, jobs.count)) {
    setup_.kernels->copy(row.from, &row.to, 1, format.bytes, /*streaming=*/false);
    if (format.scales == 0) continue;
    copy_scales(row.from + format.bytes, sizeof(uint32_t), row.to_scales, jobs.scale_step, format);
  }
}

void Cta::gather(const GatherJobs& jobs) const {
  for (int job = 0; job < jobs.count; ++job) {
    if (jobs.to[job] == nullptr) continue;
    Term* terms = jobs.terms + ptrdiff_t{job} * jobs.fanin;
    const Term* end = std::remove_if(terms, terms + jobs.fanin,
                                     [](const Term& term) { return term.row == nullptr; });
    setup_.kernels->sum(terms, static_cast<int>(end - terms), jobs.to[job], jobs);
  }
  drain_streaming_stores();
}

}  // namespace ferry::cpu
