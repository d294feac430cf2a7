// Turns every rank's counts into every row's address. All ranks hold all the counts, so each
// reaches the same layout, and the same verdict on every rank's capacity, with no further message.
#pragma once

#include "engine/kernels/dispatch/base.h"
#include "engine/kernels/sync/operation.h"

namespace ferry {

// Adds up `sources` counts that lie `stride` apart, calling f(source, the sum over earlier ones).
// The sum stops just past the limit, whatever a peer wrote.
template <class F>
FERRY_DEVICE_FN int32_t sum_counts(const int32_t* counts, int stride, int sources, F f) {
  uint64_t sum = 0;
  repeat_loaded(
      sources, [&](int source) { return counts[ptrdiff_t{source} * stride]; },
      [&](int source, uint32_t count) {
        f(source, static_cast<int32_t>(sum));
        sum += count;
      });
  return static_cast<int32_t>(std::min<uint64_t>(sum, kMaxRows + 1));
}

template <class Cta>
class Offsets : DispatchBase {
  static constexpr FirstWarp kBinWarps{0};  // Add up each bin's counts over the sources.
  static constexpr FirstWarp kIncomingWarps{
      14};  // Add up this rank's incoming rows, and check capacities.

 public:
  FERRY_DEVICE_FN Offsets(const Operation<Cta>& op, const DispatchBase& base)
      : DispatchBase(base), op_(op), cta_(op.cta) {}

  // Waits for the peers, and fills the scratch's total, base, incoming, start, rows and first.
  // `also` is as for Operation::agree.
  template <class Also>
  [[nodiscard]] FERRY_DEVICE_FN bool run(Also also) const {
    const bool agreed = op_.agree([&] {
      add_up_posts();
      also();
    });
    return agreed && lay_out();
  }

  // The two parts of `run`, for a caller that does the waiting and needs no explanation of an
  // overflow. A barrier must come between them.
  FERRY_DEVICE_FN void add_up_posts() const {
    cta_.for_each_on(kBinWarps, plan_.bins(),
                     [&](int bin) { add_up(bin, op_.own_mailbox().header); });
    cta_.for_each_on(kIncomingWarps, plan_.experts_per_rank + 1,
                     [&](int local) { add_up_incoming(local); });
  }
  [[nodiscard]] FERRY_DEVICE_FN bool all_fit() const {
    if (plan_.layout == FERRY_LAYOUT_EXPERT) pack_experts();
    return op_.scratch.summary.overflowed == 0;
  }

  // Between nodes, each peer's counts are the sums over the ranks that it carries. That is enough
  // to fill total, start and rows.
  [[nodiscard]] FERRY_DEVICE_FN bool run_on_sums() const {
    cta_.for_each_sync(plan_.bins(), [&](int bin) { add_up(bin, op_.everyone); });
    return lay_out();
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN bool lay_out() const {
    if (all_fit()) return true;
    op_.reject([&](Fault& fault) {
      if (call_.overflow != nullptr) fault.code = Fault::kOverflowed;
      for (int bin = 0; bin < plan_.bins() && fault.code == Fault::kNone; ++bin) {
        if (!has_capacity(bin)) continue;
        const int rank = rank_of(bin);
        const int64_t rows = masked() ? scratch_.total[bin] : scratch_.rows[rank];
        const int64_t capacity = op_.everyone[rank].capacity;
        if (fits(rows, capacity)) continue;
        const int local = masked() ? bin - rank * plan_.experts_per_rank : -1;
        fault = {
            capacity >= 0 ? Fault::kCapacity : Fault::kTooManyRows, rank, {rows, capacity, local}};
      }
    });
    return false;
  }

  [[nodiscard]] FERRY_DEVICE_FN bool masked() const { return plan_.layout == FERRY_LAYOUT_MASKED; }
  [[nodiscard]] FERRY_DEVICE_FN int rank_of(int bin) const {
    return bin < plan_.physical_experts() ? plan_.rank_of(bin) : bin - plan_.physical_experts();
  }
  // Whether a capacity limits this bin. In the masked layout capacities are for experts, and in the
  // others for ranks.
  [[nodiscard]] FERRY_DEVICE_FN bool has_capacity(int bin) const {
    return masked() == (bin < plan_.physical_experts());
  }
  static FERRY_DEVICE_FN bool fits(int64_t rows, int64_t capacity) {
    return rows <= kMaxRows && (capacity < 0 || rows <= capacity);
  }
  FERRY_DEVICE_FN void require_fit(int64_t rows, int64_t capacity) const {
    if (!fits(rows, capacity)) cta_.set_flag(&op_.scratch.summary.overflowed);
  }

  template <class F>
  FERRY_DEVICE_FN int32_t sum_sources(int bin, F f) const {
    return sum_counts(op_.own_counts() + bin, kMaxBins, context_.peers, f);
  }

  FERRY_DEVICE_FN void add_up(int bin, const Header* headers) const {
    const int rank = rank_of(bin);
    const int64_t capacity = headers[rank].capacity;
    int64_t base = 0;
    const int32_t total = sum_sources(bin, [&](int source, int32_t earlier) {
      if (source == me_) base = earlier;
    });
    if (bin >= plan_.physical_experts()) {
      scratch_.rows[rank] = total;
    } else if (masked()) {
      scratch_.start[bin] = (bin - rank * plan_.experts_per_rank) * (capacity & INT32_MAX);
      base += scratch_.start[bin];
    } else {
      const int alignment = call_.alignment;
      scratch_.start[bin] =
          total > 0 ? (quotient(total - 1, alignment) + int64_t{1}) * alignment : 0;
    }
    scratch_.total[bin] = total;
    scratch_.base[bin] = static_cast<int32_t>(base);
    if (has_capacity(bin)) require_fit(total, capacity);
  }

  // Finds where each source's rows begin in a local expert. One index past the last expert does the
  // same for the arrivals.
  FERRY_DEVICE_FN void add_up_incoming(int local) const {
    const bool arrivals = local == plan_.experts_per_rank;
    int32_t* to = arrivals ? op_.scratch.first : scratch_.incoming + local;
    const int step = arrivals ? 1 : plan_.experts_per_rank;
    const int32_t total = sum_sources(
        arrivals ? plan_.physical_experts() + me_ : me_ * plan_.experts_per_rank + local,
        [&](int source, int32_t earlier) { to[ptrdiff_t{source} * step] = earlier; });
    if (arrivals) to[plan_.ranks] = total;
  }

  // In the expert layout, each expert starts where the one before ends.
  FERRY_DEVICE_FN void pack_experts() const {
    int64_t* rows = scratch_.rows;
    cta_.scan(scratch_.start, plan_.ranks, plan_.experts_per_rank, rows);
    cta_.for_each_on(kIncomingWarps, plan_.ranks,
                     [&](int p) { require_fit(rows[p], op_.everyone[p].capacity); });
    cta_.for_each_sync(plan_.physical_experts(), [&](int physical_id) {
      scratch_.base[physical_id] =
          static_cast<int32_t>(scratch_.base[physical_id] + scratch_.start[physical_id]);
    });
  }

  const Operation<Cta>& op_;
  Cta& cta_;
};

}  // namespace ferry
